//! What a seed decides before a trial starts.

use std::time::Duration;

use fastrand::Rng;

/// How the processes take their turns, and how far the peers can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Free,
    /// A process does all that it can before and after each call, and a path that refuses one frame refuses all. The
    /// general path then has nothing to do that the fast one leaves for later, so the two must agree exactly.
    Lockstep,
    /// A script takes the turns and damages frames, so nothing is known of what should arrive.
    Hostile,
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub seed: u64,
    pub pace: Pace,
    pub ranks: usize,
    /// The applications make so many calls, or bursts of calls, in all.
    pub actions: usize,
    /// On average, so many of those come between two ticks.
    pub actions_per_tick: u32,
    pub tick: Duration,
    pub unexpected_limit: usize,
    pub longest_payload: usize,
    /// Endpoints close, processes die and sessions break while the traffic goes on.
    pub has_losses: bool,
    pub has_fences: bool,
    /// A call of the bulk layer fails so many times in a hundred.
    pub bulk_fault_percent: u8,
    /// So many pieces of bulk work in a hundred are carried out, and never acknowledged.
    pub lost_acknowledgement_percent: u8,
    /// In so many ticks of a hundred, a bulk connection is renewed. A path changes a fifth as often.
    pub renewal_percent: u8,
    /// Every pair has a bulk layer, most calls are reads and writes, and many acknowledgements are lost.
    pub favours_rma: bool,
    /// Reads and writes take effect in the order of posting.
    pub keeps_order: bool,
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub(super) fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

impl Plan {
    pub(super) fn new(seed: u64, pace: Pace) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let is_hostile = pace == Pace::Hostile;
        let plan = Self {
            seed,
            pace,
            ranks: if is_hostile { 2 } else { pick(rng, &[2, 2, 3, 3, 4, 5]) },
            actions: rng.usize(30..400),
            actions_per_tick: pick(rng, &[1, 2, 5, 20]),
            tick: Duration::from_millis(pick(rng, &[5, 20, 50])),
            unexpected_limit: pick(rng, &[4 << 10, 64 << 10, 512 << 10, 64 << 20]),
            longest_payload: if is_hostile { 80_000 } else { pick(rng, &[9000, 80_000, 80_000, 600_000]) },
            has_losses: !is_hostile && rng.bool(),
            has_fences: rng.bool(),
            bulk_fault_percent: pick(rng, &[0, 0, 3, 20]),
            lost_acknowledgement_percent: pick(rng, &[0, 0, 3, 20]),
            renewal_percent: pick(rng, &[0, 0, 1, 5]),
            favours_rma: one_in(rng, 4),
            keeps_order: one_in(rng, 4),
        };
        if !plan.favours_rma {
            return plan;
        }
        // The calls are spread over several seconds, so that most find a connection, or come between two.
        Self {
            actions_per_tick: 1,
            tick: Duration::from_millis(50),
            bulk_fault_percent: plan.bulk_fault_percent.min(3),
            lost_acknowledgement_percent: 15,
            ..plan
        }
    }
}
