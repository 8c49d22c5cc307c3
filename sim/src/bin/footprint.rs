//! Prints a table of the memory per rank in jobs of 1,000 and 10,000 ranks.

use std::alloc::System;

use anyhow::Result;
use cap::Cap;
use rsfab_sim::footprint::{self, Footprint};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

fn main() -> Result<()> {
    println!("| Ranks | Rank | Peers | Busy, KiB | Idle, KiB | Idle, bytes a peer |");
    println!("|---|---|---|---|---|---|");
    for ranks in [1_000, 10_000] {
        let outcome = footprint::run(ranks, || HEAP.allocated())?;
        for (name, Footprint { peers, busy, idle }) in [("Usual", outcome.others), ("Hub", outcome.hub)] {
            let kib = |bytes| bytes as f64 / 1024.0;
            println!(
                "| {ranks} | {name} | {peers} | {:.1} | {:.1} | {} |",
                kib(busy),
                kib(idle),
                idle / peers
            );
        }
    }
    Ok(())
}
