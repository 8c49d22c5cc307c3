//! Whether lanes or the single copy are faster to one peer, where the sender is there to help.
//!
//! That depends on the processor, on how far apart the two cores are, and on whether the buffers are in a cache. Between
//! AMD cores that share a cache, lanes win at every size. Between chiplets the single copy can win an exchange. So both
//! are timed as they are used, and now and then a run of messages goes the slower way, to see if it still is.

use crate::bulk::single_copy::ledger::{Costs, Ledger, SizeClass};

/// A trial is long enough for a few buffers to be used twice, since the single copy gains from that.
const TRIAL_MESSAGES: std::ops::RangeInclusive<usize> = 2..=32;
const TRIAL_BYTES: usize = 8 << 20;
/// So many times a trial's length passes before the first. That grows until trials take under 1% of the messages,
/// and does so at once if one way is clearly faster.
const FIRST_REST: usize = 4;
const LONGEST_REST: usize = 256;
/// The frames that steer a single copy take this long, and its system call is timed without them.
const OFFER_PICOSECONDS: u64 = 2_000_000;
/// A sample costs up to 2 µs, which is about 1% of copying this much twice.
pub(super) const BYTES_PER_SAMPLE: usize = 2 << 20;

/// Picks the transfers that are timed, beginning with the first.
#[derive(Debug, Default)]
pub(super) struct Sampler {
    bytes_left: usize,
}

impl Sampler {
    pub(super) fn picks(&mut self, len: usize) -> bool {
        let left = self.bytes_left.checked_sub(len);
        self.bytes_left = left.unwrap_or(BYTES_PER_SAMPLE);
        left.is_none()
    }
}

#[derive(Clone, Copy, Debug)]
struct Schedule {
    /// So many messages have left since the last trial.
    sent: usize,
    rest: usize,
    /// During a trial this says which way is tried.
    tries_single_copy: Option<bool>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { sent: 0, rest: FIRST_REST, tries_single_copy: None }
    }
}

/// The sender's side of one session's trials. The receiver's costs are in the [`Ledger`].
#[derive(Debug, Default)]
pub(super) struct Trials {
    pub into_lane: Costs,
    schedules: [Schedule; SizeClass::COUNT],
}

impl Trials {
    /// Returns true if the next message is to go by the single copy.
    pub(super) fn choose(&mut self, len: usize, is_exchange: bool, ledger: &Ledger) -> bool {
        let class = SizeClass::of(len);
        let by_single_copy =
            ledger.single_copy().get(class).map(|cost| cost + OFFER_PICOSECONDS / len as u64);
        let costs = self.by_lane(class, is_exchange, ledger).zip(by_single_copy);
        let is_faster = costs.is_some_and(|(by_lane, by_single_copy)| by_single_copy < by_lane);
        let trial = (TRIAL_BYTES / len).clamp(*TRIAL_MESSAGES.start(), *TRIAL_MESSAGES.end());
        let schedule = &mut self.schedules[class.index()];
        schedule.sent += 1;
        if schedule.sent > trial * (schedule.rest + 1) {
            let is_clear = costs.is_some_and(|(one, other)| one.abs_diff(other) > one.min(other) / 4);
            let rest = if is_clear { LONGEST_REST } else { LONGEST_REST.min(4 * schedule.rest) };
            *schedule = Schedule { rest, ..Schedule::default() };
        } else if schedule.sent > trial * schedule.rest {
            return *schedule.tries_single_copy.get_or_insert(!is_faster);
        }
        is_faster
    }

    fn by_lane(&self, class: SizeClass, is_exchange: bool, ledger: &Ledger) -> Option<u64> {
        let (into, out) = (self.into_lane.get(class)?, ledger.out_of_lane().get(class)?);
        // A lane's two copies overlap, unless each core has one of each to make.
        let by_lane = if is_exchange { into + out } else { into.max(out) };
        // Its frames add about a quarter to them.
        Some(by_lane + by_lane / 4)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    const LEN: usize = 256 << 10;

    /// Sends on a made-up host, where each copy of a lane takes 10 µs. Returns the share that went by the single copy.
    fn share(trials: &mut Trials, ledger: &Ledger, single_copy_microseconds: u64, is_exchange: bool) -> f64 {
        const MESSAGES: u32 = 100_000;
        let note = |costs: &Costs, time| costs.note(SizeClass::of(LEN), Duration::from_micros(time), LEN);
        let mut by_single_copy = 0;
        for _ in 0..MESSAGES {
            if trials.choose(LEN, is_exchange, ledger) {
                by_single_copy += 1;
                note(ledger.single_copy(), single_copy_microseconds);
            } else {
                note(&trials.into_lane, 10);
                note(ledger.out_of_lane(), 10);
            }
        }
        f64::from(by_single_copy) / f64::from(MESSAGES)
    }

    #[test]
    fn nearly_all_goes_the_faster_way_and_a_change_is_followed() {
        let (trials, ledger) = (&mut Trials::default(), &Ledger::default());
        assert!(share(trials, ledger, 30, true) < 0.01);
        assert!(share(trials, ledger, 15, false) < 0.01);
        assert!(share(trials, ledger, 15, true) > 0.99);
        assert!(share(trials, ledger, 30, true) < 0.01);
        assert!(share(trials, ledger, 5, false) > 0.9);
    }
}
