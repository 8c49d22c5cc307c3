//! An endpoint of any kind, on the frames that a script damages and forges.
#![no_main]

use std::alloc::System;

use rsfab_sim::engine::hostile;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, hostile::HEAP_LIMIT);

libfuzzer_sys::fuzz_target!(|script: &[u8]| hostile::run(script));
