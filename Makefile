# Each target installs the Debian packages that it lacks. docs/testing.md describes them.

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
BINDIR = $(DESTDIR)$(PREFIX)/bin

.PHONY: build install demo lint test test-full bench
.NOTPARALLEL:

build:
	@scripts/install-deps build
	cargo build --locked --release -p pvisor

install: build
	@scripts/install "$(CARGO_TARGET_DIR)/release/pvisor" "$(BINDIR)"

demo: install
	@scripts/demo "$(BINDIR)/pvisor"

lint:
	@scripts/lint

test: lint
	@scripts/test

test-full: lint
	@scripts/test --full

bench: build
	@scripts/bench $(BENCH_FLAGS) $(BENCH)
