//! The whole engine, on a transport and a bulk layer in memory. `docs/simulation.md` says what is checked.
//!
//! | Layer | Files |
//! |---|---|
//! | The machine | `memory`, `network`, `transport`, `bulk` |
//! | Processes with endpoints on it | `plan`, `cluster` |
//! | What should happen | `model` |
//! | Applications | `trial` for endpoints that match tags, `active` for active messages, `connections` for hubs |
//! | A peer that breaks the protocol | `hostile` |
//!
//! A check that fails panics.

mod active;
mod bulk;
mod cluster;
mod connections;
pub mod coverage;
pub mod hostile;
mod memory;
mod model;
mod network;
mod plan;
#[cfg(test)]
mod tests;
mod transport;
mod trial;

use active::ActiveTrial;
use cluster::Application;
pub use cluster::Report;
use connections::ConnectionTrial;
use plan::{Pace, Plan};
use trial::Trial;

/// One seed in so many is for active messages.
const ACTIVE_PERIOD: u64 = 8;

/// Runs a seed with the timing left to chance. Most seeds use the fast paths, as applications do.
pub fn run(seed: u64) -> Vec<Report> {
    let plan = Plan::new(seed, Pace::Free);
    if seed % 5 == 4 { run_plan::<false>(plan) } else { run_plan::<true>(plan) }
}

/// Runs a seed of applications that use connections.
pub fn run_connections(seed: u64) -> Vec<Report> {
    ConnectionTrial::new(Plan::new(seed, Pace::Free)).run()
}

/// Runs a seed with the fast paths and without, and checks that the applications see no difference.
pub fn compare_paths(seed: u64) {
    let fast = run_plan::<true>(Plan::new(seed, Pace::Lockstep));
    let general = run_plan::<false>(Plan::new(seed, Pace::Lockstep));
    for index in 0..fast.len().max(general.len()) {
        assert_eq!(fast.get(index), general.get(index), "the fast path (left) differs from the general one");
    }
}

fn run_plan<const FAST: bool>(plan: Plan) -> Vec<Report> {
    if plan.seed % ACTIVE_PERIOD == ACTIVE_PERIOD - 1 {
        ActiveTrial::<FAST>::new(plan).run()
    } else {
        Trial::<FAST>::new(plan).run()
    }
}
