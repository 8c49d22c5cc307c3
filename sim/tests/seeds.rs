//! Runs the trials. `SIM_SEEDS=7` or `SIM_SEEDS=0..5000` chooses others than the usual.

use std::ops::Range;

use rsfab_sim::seeds;
use rsfab_sim::trial::{self, MARATHON_PERIOD, Totals};

const USUAL_SEEDS: Range<u64> = 0..400;

fn run_all(seeds: Range<u64>) -> Vec<Totals> {
    seeds::run_all("seeds every_seed", seeds, trial::run)
}

#[test]
fn every_seed_delivers_everything_and_closes() {
    if let Some(seeds) = seeds::chosen() {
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
