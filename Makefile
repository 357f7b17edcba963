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
	scripts/run-tests

lint:
	scripts/install-prerequisites lint
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets --bench '*' -- -D warnings
	target/tools/python/bin/ruff check tests/sdk tests/dashboard
	target/tools/python/bin/ruff format --check tests/sdk tests/dashboard
	cd api/dashboard && biome ci --error-on-warnings && tsc
	shellcheck .ci/run images/recipes/*.sh packaging/debian/p* $$(grep -rlE '^#!.*sh$$' scripts)

# Starts, commands and stops. SLIPWAY_BENCH_FIRECRACKER names a Firecracker binary to compare with.
bench: build
	target/release/slipway bench --output target/bench

# The block store's hot paths.
.PHONY: bench-library
bench-library:
	scripts/install-prerequisites test
	cargo bench --package slipway-blockstore

# The block store beside qemu-nbd and restic. CASES picks some of its parts.
.PHONY: bench-store
bench-store:
	scripts/install-prerequisites bench-store
	cargo bench --workspace --bench store -- $(CASES)

# The seeded tests of hostile input, for longer, and from a new seed unless SEED gives one.
SEED := $(shell date +%s)
fuzz:
	scripts/install-prerequisites test
	SLIPWAY_FUZZ_SEED=$(SEED) SLIPWAY_FUZZ_CASES=20000 SLIPWAY_FUZZ_ROUNDS=1000000 \
		FUZZ_SEED=$(SEED) FUZZ_ROUNDS=100000 \
		cargo test --release --workspace -- --nocapture fuzz random_damage mangled_replies
	PROPTEST_RNG_SEED=$(SEED) PROPTEST_CASES=50000 SLIPWAY_POWER_CUT_SEEDS=100 \
		cargo test --release --workspace -- format::tests store::index store::startup power_cut

# Cold starts and hydration from S3, beside qemu-nbd and restic. CASES picks some of them.
.PHONY: bench-bucket
bench-bucket:
	scripts/install-prerequisites bench-bucket
	cargo bench --workspace --bench bucket -- $(CASES)

# Starts from a named snapshot ten recipes deep, beside starts from its image.
.PHONY: bench-recipes
bench-recipes: build
	scripts/bench-recipes

# A guest's download and upload beside Firecracker with a tap, and a public URL beside a forwarded port.
.PHONY: bench-network
bench-network: build
	scripts/install-prerequisites test
	cargo build --release --workspace --example inside
	scripts/bench-network

# A start with the jail, beside one without.
.PHONY: bench-jail
bench-jail:
	scripts/install-prerequisites run
	cargo test --release --workspace --test jail-cost -- --nocapture

# A Debian package, and a bundle of the kernel and images, in target/dist.
.PHONY: dist test-dist
dist: build
	scripts/install-prerequisites dist
	scripts/build-dist target/release/slipway target/dist

# Those two on a clean Debian with systemd and no network. It takes root, or sudo.
test-dist: dist
	scripts/test-dist target/dist

# Boat's client and the table of routes against a home on PostgreSQL, with real guests.
.PHONY: test-postgresql
test-postgresql:
	scripts/install-prerequisites test
	TEST_ON_POSTGRESQL=1 cargo test --release --workspace --test e2e -- --test-threads 3 sdk:: teams:: postgres::

# The API with 100,000 sandboxes on record, and its copies beside the raw channel. CASES picks some of them.
.PHONY: bench-api
bench-api: build
	scripts/install-prerequisites test
	cargo build --release --workspace --example inside --example raw-channel
	scripts/bench-api $(CASES)

# A command through another host, a resume on another host, and the load on the database and the bucket.
.PHONY: bench-fleet
bench-fleet:
	scripts/install-prerequisites test
	cargo bench --workspace --bench fleet -- $(CASES)

# Random lifecycle calls, kills and cuts on two hosts, from a new seed unless SEED gives one.
.PHONY: soak
STEPS := 200
soak:
	scripts/install-prerequisites test
	cargo bench --workspace --bench fleet -- soak $(SEED) $(STEPS)
