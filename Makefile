# Each target installs the Debian packages that it lacks. docs/testing.md describes them.

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
FUZZ_SECONDS ?= 600
FUZZ_JOBS ?= 1
BINDIR = $(DESTDIR)$(PREFIX)/bin
PROGRAMS = pvisor containerd-shim-pvisor-v2

.PHONY: build install deb demo lint test test-full fuzz bench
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

fuzz:
	@scripts/fuzz --seconds $(FUZZ_SECONDS) --jobs $(FUZZ_JOBS) $(FUZZ)

bench: build
	@scripts/bench $(BENCH_FLAGS) $(BENCH)
