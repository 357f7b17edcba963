export PATH := $(CURDIR)/target/tools/usr/bin:$(PATH):/usr/sbin

.PHONY: run build test lint bench fuzz

# Installs what is missing, builds slipway, and runs a first command in a sandbox.
run: build
	target/release/slipway run -- uname -a

build:
	scripts/install-prerequisites run
	cargo build --release --workspace

test:
	scripts/install-prerequisites test
	cargo test --release --workspace

lint:
	scripts/install-prerequisites lint
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets -- -D warnings
	shellcheck .ci/run images/recipes/*.sh $$(grep -rlE '^#!.*sh$$' scripts)

bench:
	scripts/install-prerequisites test
	cargo bench --workspace

# Far more seeded cases than the tests run.
fuzz:
	SLIPWAY_FUZZ_CASES=20000 cargo test --release -p slipway-vmm --lib fuzz -- --nocapture
