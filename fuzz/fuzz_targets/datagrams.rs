//! The decoder and the protocol engine, on the datagrams that a script damages.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| rsfab_sim::mangle::run(script));
