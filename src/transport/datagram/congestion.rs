//! How much may be in flight, and how long to wait for its acknowledgement.

use super::{ACK_DELAY, MICROSECOND, MILLISECOND, Time};

const FIRST_WINDOW: usize = 64 << 10;
/// This fills 100 Gbit/s at a round trip of 80 µs.
pub(super) const MAX_WINDOW: usize = 1 << 20;
/// However long a peer or a link has been away, traffic resumes within this time of its return.
pub(super) const MAX_PROBE_INTERVAL: Time = 500 * MILLISECOND;

/// How much the network is thought to take. It follows slow start, and then additive increase and multiplicative
/// decrease.
#[derive(Debug)]
pub(super) struct CongestionWindow {
    bytes: u32,
    threshold: u32,
    /// How many bytes have been acknowledged since the last increase.
    credit: u32,
}

impl Default for CongestionWindow {
    fn default() -> Self {
        Self { bytes: FIRST_WINDOW as u32, threshold: MAX_WINDOW as u32, credit: 0 }
    }
}

impl CongestionWindow {
    pub(super) fn bytes(&self) -> usize {
        self.bytes as usize
    }

    pub(super) fn grow(&mut self, acknowledged: usize, segment: usize) {
        if self.bytes < self.threshold {
            self.bytes = (self.bytes + acknowledged as u32).min(self.threshold);
            return;
        }
        self.credit += acknowledged as u32;
        if self.credit >= self.bytes {
            self.credit = 0;
            self.bytes = (self.bytes() + segment).min(MAX_WINDOW) as u32;
        }
    }

    /// Call it once for each round trip with loss.
    pub(super) fn shrink(&mut self, segment: usize) {
        self.bytes = (self.bytes() * 7 / 10).max(2 * segment) as u32;
        self.threshold = self.bytes;
    }

    /// Call it after a pause, when what was learnt about the network is stale.
    pub(super) fn restart(&mut self) {
        self.threshold = self.threshold.max(self.bytes);
        self.bytes = self.bytes.min(FIRST_WINDOW as u32);
    }
}

/// A running estimate of the round trip and of its variation, as TCP's.
#[derive(Debug)]
pub(super) struct RoundTrip {
    pub smoothed: Time,
    variation: Time,
}

impl Default for RoundTrip {
    fn default() -> Self {
        Self { smoothed: 100 * MICROSECOND, variation: 50 * MICROSECOND }
    }
}

impl RoundTrip {
    pub(super) fn sample(&mut self, time: Time) {
        // A peer that was computing answers late, which says nothing of the network. A real rise still gets through.
        let time = time.min(4 * self.smoothed + ACK_DELAY);
        self.variation = (3 * self.variation + self.smoothed.abs_diff(time)) / 4;
        self.smoothed = (7 * self.smoothed + time) / 8;
    }

    /// Returns how long to wait for the next probe. `jitter` keeps senders that lost together from retrying together.
    pub(super) fn probe_interval(&self, unanswered: u8, jitter: u64) -> Time {
        let base = self.smoothed + (4 * self.variation).max(ACK_DELAY / 2) + ACK_DELAY;
        // The second probe is as quick as the first, since one lost probe is no sign of congestion.
        let interval = (base << unanswered.saturating_sub(1).min(16)).min(MAX_PROBE_INTERVAL);
        if unanswered == 0 {
            interval
        } else {
            interval - (jitter.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % (interval / 4)
        }
    }
}
