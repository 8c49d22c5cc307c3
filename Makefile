# make         build the plugin into target/release
# make demo    run a two-rank Open MPI job over rsfab
# make test    run every test
# make bench   compare rsfab with other providers
# make lint    check formatting and run the linters
#
# All but the first install what they lack: see scripts/setup.

.PHONY: build demo test bench lint clean

build:
	@scripts/check-build-needs
	cargo build --release

demo:
	@scripts/setup demo
	@$(MAKE) --no-print-directory build
	@scripts/demo

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	cargo test --workspace --no-fail-fast
	RUSTFLAGS="--cfg loom" cargo test --release --lib --target-dir target/loom -p rsfab models

bench:
	@scripts/setup bench
	@$(MAKE) --no-print-directory build
	bench/run

lint:
	@scripts/setup lint
	@scripts/lint

clean:
	cargo clean
