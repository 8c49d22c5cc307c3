//! Divides the receive buffer among the peers that are sending bulk, so that an incast does not overrun it.

use super::packet::WINDOW_UNIT;
use super::{MILLISECOND, Time};

const PERIOD: Time = 16 * MILLISECOND;

#[derive(Debug, Default)]
pub struct Grants {
    period: u32,
    /// In this period and in the one before.
    senders: [usize; 2],
}

impl Grants {
    /// Notes a datagram from a peer that last sent bulk in `last_period`.
    #[inline]
    pub fn note(&mut self, now: Time, last_period: &mut u32, is_bulk: bool) {
        let period = (now / PERIOD + 1) as u32;
        if period != self.period {
            self.senders = [0, if period == self.period.wrapping_add(1) { self.senders[0] } else { 0 }];
            self.period = period;
        }
        if is_bulk && std::mem::replace(last_period, period) != period {
            self.senders[0] += 1;
        }
    }

    /// Each peer's grant, as a header states it.
    pub fn window(&self, capacity: usize) -> u16 {
        let senders = self.senders[0].max(self.senders[1]).max(1);
        (capacity / WINDOW_UNIT / senders).min(u16::MAX.into()) as u16
    }
}
