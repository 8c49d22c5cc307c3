# make              build the plugins and the rsfab command into target/release
# make install      install them under PREFIX=, with a module file; make uninstall removes them
# make packages     write a deb, an RPM and a source archive to target/packages
# make demo         run a two-rank Open MPI job over rsfab, on one host and between two pretend ones
# make test         run rsfab's own tests, and a short part of the conformance suites
# make conformance  run fabtests, MPI suites and applications; SUITES= and PATHS= select
# make bench        compare rsfab with other providers, and write the figures into the docs; SUITES= selects
# make bench-modelled  time rsfab on a modelled 200 Gbit/s adapter, with one rail and with two
# make simulate     run a congested 1,504-rank job on a simulated network
# make fuzz         fuzz the datagram protocol and the engine; FUZZ_SECONDS= says for how long
# make soak         run twenty minutes of mixed traffic with loss and dying peers
# make test-gpu     run the tests of device memory on this host's GPUs, and time it there
# make test-packages  build both packages from the source archive with no network, and test those
# make lint         check formatting and run the linters
#
# All but the first two install what they lack: see scripts/setup.

.PHONY: build install uninstall packages demo test test-gpu test-packages conformance bench bench-modelled simulate fuzz soak lint clean

build:
	@scripts/check-build-needs
	cargo build --release
	ln -sf libuct_rsfab.so target/release/libuct_rsfab.so.0

# Paths reach the script through the environment and unexpanded, so spaces, quotes and dollars stay text.
paths := $(foreach name,PREFIX DESTDIR LIBDIR MODULEFILE ZSHDIR BUILT,$(if $(value $(name)),$(name)))
$(foreach name,$(paths),$(eval override export $(name) := $$(value $(name))))

# Under sudo there may be no cargo, and then what make has built is installed.
install: $(if $(BUILT),,$(if $(shell command -v cargo || test -e target/release/rsfab || echo none),build))
	@packaging/install install

uninstall:
	@packaging/install uninstall

packages:
	@scripts/setup packages
	@$(if $(BUILT),true,$(MAKE) --no-print-directory build)
	BUILT="$${BUILT:-target/release}" packaging/build target/packages

demo:
	@scripts/setup demo
	@$(MAKE) --no-print-directory build
	@scripts/demo

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	scripts/test

test-gpu:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	scripts/test-gpu

test-packages:
	@scripts/setup test
	@$(if $(BUILT),true,$(MAKE) --no-print-directory build)
	unshare --map-root-user --net env --unset BUILT packaging/build target/packages
	RSFAB_PACKAGES="$$PWD/target/packages" RSFAB_PLUGIN_DIR="$$(realpath "$${BUILT:-target/release}")" \
		cargo test -p rsfab-tests --test packages

conformance:
	@scripts/setup conformance
	@$(MAKE) --no-print-directory build
	conformance/run $(if $(SUITES),--suite $(SUITES)) $(if $(PATHS),--path $(PATHS))

comma := ,

bench:
	@scripts/setup bench
	@$(MAKE) --no-print-directory build
	bench/run --write $(if $(SUITES),--suites $(subst $() ,$(comma),$(strip $(SUITES))))

bench-modelled:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	bench/modelled

simulate:
	@scripts/check-build-needs
	cargo run --release -p rsfab-sim --bin gpcnet -- $(SEEDS)

fuzz:
	@scripts/setup fuzz
	fuzz/run

soak:
	@scripts/setup test
	@$(MAKE) --no-print-directory build
	RSFAB_TEST_SECONDS=$${RSFAB_TEST_SECONDS:-1200} cargo test -p rsfab-tests --test provider soak::

lint:
	@scripts/setup lint
	@scripts/lint

clean:
	cargo clean
