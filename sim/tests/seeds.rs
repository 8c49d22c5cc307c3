//! Runs the trials. `SIM_SEEDS=7` or `SIM_SEEDS=0..5000` chooses others than the usual.

use std::ops::Range;

use rsfab_sim::trial::{self, MARATHON_PERIOD, Totals};

const USUAL_SEEDS: Range<u64> = 0..400;

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIM_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("SIM_SEEDS should be like 7 or 0..5000");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn run_all(seeds: impl IntoIterator<Item = u64>) -> Vec<Totals> {
    let (mut passed, mut failed) = (Vec::new(), Vec::new());
    for seed in seeds {
        match std::panic::catch_unwind(|| trial::run(seed))
            .unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked")))
        {
            Ok(totals) => passed.push(totals),
            Err(error) => {
                eprintln!("seed {seed} failed: {error:#}");
                eprintln!(
                    "replay it with: SIM_SEEDS={seed} cargo test -p rsfab-sim --test seeds every_seed\n"
                );
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    passed
}

#[test]
fn every_seed_delivers_everything_and_closes() {
    if let Some(seeds) = chosen_seeds() {
        run_all(seeds);
        return;
    }
    let totals = run_all(USUAL_SEEDS);
    let often = |count: fn(&Totals) -> u64| totals.iter().filter(|totals| count(totals) > 0).count() >= 10;
    assert!(often(|totals| totals.resent) && often(|totals| totals.corrupt), "the faults seldom struck");
    assert!(often(|totals| totals.queue_overflows), "switch queues seldom filled");
    assert!(often(|totals| totals.buffer_overflows), "receive buffers seldom filled");
    let mut marathons = totals.iter().step_by(MARATHON_PERIOD as usize);
    assert!(
        marathons.all(|totals| totals.datagrams > 70_000),
        "a marathon was too short to wrap its serials"
    );
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run_all(1..20), run_all(1..20));
}
