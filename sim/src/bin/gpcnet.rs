//! Runs the GPCNeT-shaped job on each seed given (1 to 5 if none is), and prints a table of the slowdowns.

use anyhow::{Context, Result};
use rsfab_sim::gpcnet::{self, Load, MEASUREMENTS};

fn main() -> Result<()> {
    let seeds: Result<Vec<u64>, _> = std::env::args().skip(1).map(|seed| seed.parse()).collect();
    let seeds = seeds.context("usage: gpcnet [SEED...]")?;
    println!(
        "Simulated time for one exchange with both ring neighbours, in µs: quiet → congested (slowdown).\n"
    );
    println!("| Seed | Test | Mean | 99th percentile | Datagrams | Dropped by switches | Resent |");
    println!("|---|---|---|---|---|---|---|");
    for seed in if seeds.is_empty() { (1..=5).collect() } else { seeds } {
        for measurement in MEASUREMENTS {
            let run = |load| {
                let replay = || format!("seed {seed} failed; replay it with: make simulate SEEDS={seed}");
                gpcnet::run(seed, measurement, load).with_context(replay)
            };
            let quiet = run(Load::Quiet)?;
            let congested = run(Load::Congested)?;
            println!(
                "| {seed} | {} | {} | {} | {} | {} | {} |",
                measurement.name,
                slowdown(quiet.mean, congested.mean),
                slowdown(quiet.percentile_99, congested.percentile_99),
                congested.totals.datagrams,
                congested.totals.queue_overflows,
                congested.totals.resent,
            );
        }
    }
    Ok(())
}

fn slowdown(quiet: u64, congested: u64) -> String {
    let [quiet, congested] = [quiet, congested].map(|nanoseconds| nanoseconds as f64 / 1000.0);
    format!("{quiet:.1} → {congested:.1} ({:.1}x)", congested / quiet)
}
