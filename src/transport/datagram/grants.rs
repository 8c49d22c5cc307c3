//! Divides the receive buffer among the peers that are sending bulk, so that an incast does not overrun it.

use super::packet::WINDOW_UNIT;
use super::{MILLISECOND, Time};

const PERIOD: Time = 16 * MILLISECOND;

/// Counts the sessions that have sent bulk lately, over all the endpoints that share the buffer.
#[derive(Debug, Default)]
pub(super) struct Grants {
    period: u32,
    senders_now: usize,
    senders_before: usize,
}

impl Grants {
    /// Notes a datagram from a peer that last sent bulk in `last_period`.
    #[inline]
    pub(super) fn note(&mut self, now: Time, last_period: &mut u32, is_bulk: bool) {
        let period = (now / PERIOD + 1) as u32;
        if period != self.period {
            self.senders_before = if period == self.period.wrapping_add(1) { self.senders_now } else { 0 };
            self.senders_now = 0;
            self.period = period;
        }
        if is_bulk && std::mem::replace(last_period, period) != period {
            self.senders_now += 1;
        }
    }

    /// Returns each peer's grant, as a header states it.
    pub(super) fn window(&self, capacity: usize) -> u16 {
        let senders = self.senders_now.max(self.senders_before).max(1);
        (capacity / WINDOW_UNIT / senders).min(u16::MAX.into()) as u16
    }
}
