//! Runs the GPCNeT-shaped job on each seed given (1 to 3 if none is), and prints a table of the slowdowns.

use anyhow::{Context, Result};
use rsfab_sim::gpcnet::{self, Load, MEASUREMENTS, Measurement, Outcome, Signals};

const SIGNALS: [(Signals, &str); 3] =
    [(Signals::Loss, "Loss"), (Signals::Delay, "Delay"), (Signals::DelayAndEcn, "Delay and ECN")];

fn main() -> Result<()> {
    let seeds: Result<Vec<u64>, _> = std::env::args().skip(1).map(|seed| seed.parse()).collect();
    let seeds = seeds.context("usage: gpcnet [SEED...]")?;
    println!(
        "Simulated time for one exchange with both ring neighbours, in µs: quiet → congested (slowdown).\n"
    );
    println!(
        "| Seed | Test | Signals | Mean | 99th percentile | Congestors' Gbit/s | Dropped at the start | Dropped later |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for seed in if seeds.is_empty() { (1..=3).collect() } else { seeds } {
        for measurement in MEASUREMENTS {
            let replay = || format!("seed {seed} failed; replay it with: make simulate SEEDS={seed}");
            print_rows(seed, measurement).with_context(replay)?;
        }
    }
    Ok(())
}

fn print_rows(seed: u64, measurement: Measurement) -> Result<()> {
    let quiet = |signals| gpcnet::run(seed, measurement, Load::Quiet, signals);
    let (quiet_by_loss, quiet_by_delay) = (quiet(Signals::Loss)?, quiet(Signals::Delay)?);
    let outcomes = std::thread::scope(|scope| {
        let runs = SIGNALS.map(|(signals, _)| {
            scope.spawn(move || gpcnet::run(seed, measurement, Load::Congested, signals))
        });
        runs.map(|run| run.join().expect("the simulation has panicked"))
    });
    let outcomes = outcomes.into_iter().collect::<Result<Vec<Outcome>>>()?;
    for (congested, (signals, name)) in outcomes.iter().zip(SIGNALS) {
        let quiet = if signals == Signals::Loss { quiet_by_loss } else { quiet_by_delay };
        println!(
            "| {seed} | {} | {name} | {} | {} | {:.0} ({:.0}%) | {:.1}% | {:.2}% |",
            measurement.name,
            slowdown(quiet.mean, congested.mean),
            slowdown(quiet.percentile_99, congested.percentile_99),
            congested.gigabits,
            100.0 * congested.gigabits / outcomes[0].gigabits,
            100.0 * congested.dropped_at_start,
            100.0 * congested.dropped_later,
        );
    }
    Ok(())
}

fn slowdown(quiet: u64, congested: u64) -> String {
    let [quiet, congested] = [quiet, congested].map(|nanoseconds| nanoseconds as f64 / 1000.0);
    format!("{quiet:.1} → {congested:.1} ({:.1}x)", congested / quiet)
}
