# Each target installs the Debian packages that it lacks. docs/testing.md describes them.

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
BINDIR = $(DESTDIR)$(PREFIX)/bin
PROGRAMS = pvisor containerd-shim-pvisor-v2

.PHONY: build install deb demo lint test test-full bench
.NOTPARALLEL:

build:
	@scripts/install-deps build
	cargo build --locked --release $(PROGRAMS:%=-p %)

install: build
	@scripts/install "$(BINDIR)" $(PROGRAMS:%="$(CARGO_TARGET_DIR)/release/%")

deb: build
	@packaging/deb

demo: install
	@scripts/demo "$(BINDIR)/pvisor"

lint:
	@scripts/limit 1500 scripts/lint

test: lint
	@scripts/test

test-full: lint
	@scripts/test --full

bench: build
	@scripts/bench $(BENCH_FLAGS) $(BENCH)
