# make              build the plugins into target/release
# make demo         run a two-rank Open MPI job over rsfab, on one host and between two pretend ones
# make test         run rsfab's own tests, and a short part of the conformance suites
# make conformance  run fabtests, MPI suites and applications; SUITES= and PATHS= select
# make bench        compare rsfab with other providers
# make simulate     run a congested 1,504-rank job on a simulated network
# make lint         check formatting and run the linters
#
# All but the first install what they lack: see scripts/setup.

.PHONY: build demo test conformance bench simulate lint clean

build:
	@scripts/check-build-needs
	cargo build --release
	ln -sf libuct_rsfab.so target/release/libuct_rsfab.so.0

demo:
	@scripts/setup demo
	@$(MAKE) --no-print-directory build
	@scripts/demo

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	cargo test --workspace --no-fail-fast
	RUSTFLAGS="--cfg loom" cargo test --release --lib --target-dir target/loom -p rsfab models
	conformance/run --suite unit multinode alltoallw --path shm

conformance:
	@scripts/setup conformance
	@$(MAKE) --no-print-directory build
	conformance/run $(if $(SUITES),--suite $(SUITES)) $(if $(PATHS),--path $(PATHS))

bench:
	@scripts/setup bench
	@$(MAKE) --no-print-directory build
	bench/run

simulate:
	@scripts/check-build-needs
	cargo run --release -p rsfab-sim --bin gpcnet -- $(SEEDS)

lint:
	@scripts/setup lint
	@scripts/lint

clean:
	cargo clean
