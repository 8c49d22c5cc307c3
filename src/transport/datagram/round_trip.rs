//! How long a link takes to answer.

use super::{MICROSECOND, MILLISECOND, Time, ack_delay};

/// However long a peer or a link has been away, traffic resumes within this time of its return.
pub(super) const MAX_PROBE_INTERVAL: Time = 500 * MILLISECOND;

/// Returns a duration in the 32 bits that a session keeps it in.
pub(super) fn narrow(time: Time) -> u32 {
    time.try_into().unwrap_or(u32::MAX)
}

/// A running estimate of the round trip and of its variation, as TCP's, and the least time that the network has taken.
#[derive(Debug)]
pub(super) struct RoundTrip {
    smoothed: u32,
    variation: u32,
    /// It is 0 until both hosts have told their own delays from the network's.
    base: u32,
}

impl Default for RoundTrip {
    fn default() -> Self {
        Self { smoothed: narrow(100 * MICROSECOND), variation: narrow(50 * MICROSECOND), base: 0 }
    }
}

impl RoundTrip {
    pub(super) fn smoothed(&self) -> Time {
        self.smoothed.into()
    }

    /// Returns the network's round trip when its queues are empty, or 0 if that is not known.
    pub(super) fn base(&self) -> Time {
        self.base.into()
    }

    /// Takes the `whole` time from a send to the reading of its answer, and the part of it that was `in_network`.
    pub(super) fn sample(&mut self, whole: Time, in_network: Option<Time>) {
        if let Some(time) = in_network.map(|time| narrow(time).max(1)) {
            if self.base == 0 {
                self.smoothed = self.smoothed.max(time);
                self.base = time;
            }
            self.base = self.base.min(time);
        }
        // A peer that was computing answers late, which says nothing of the network. A real rise still gets through.
        let time = narrow(whole.min(4 * self.smoothed() + ack_delay::LEAST).max(in_network.unwrap_or(0)));
        self.variation =
            narrow((3 * Time::from(self.variation) + Time::from(self.smoothed.abs_diff(time))) / 4);
        self.smoothed = narrow((7 * self.smoothed() + Time::from(time)) / 8);
    }

    /// Returns how long to wait for the next probe, if the answer may be `held` back. `jitter` keeps senders that lost together from retrying together.
    pub(super) fn probe_interval(&self, unanswered: u8, held: Time, jitter: u64) -> Time {
        let base = self.smoothed()
            + (4 * Time::from(self.variation)).max(ack_delay::LEAST / 2)
            + held.max(ack_delay::LEAST);
        // The second probe is as quick as the first, since one lost probe is no sign of congestion.
        let interval = (base << unanswered.saturating_sub(1).min(16)).min(MAX_PROBE_INTERVAL);
        if unanswered == 0 {
            interval
        } else {
            interval - (jitter.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % (interval / 4)
        }
    }
}
