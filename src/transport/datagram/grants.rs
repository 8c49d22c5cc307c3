//! Divides the receive buffers among the peers that are sending, so that an incast does not overrun them.

use super::packet::{Header, WINDOW_UNIT};
use super::{MILLISECOND, Time};

const PERIOD: Time = 16 * MILLISECOND;
/// An idle peer keeps its grant however many others come later, so there are always taken to be so many.
const LEAST_SESSIONS: usize = 16;

/// What a carrier's receive buffers offer to data. Acknowledgements and probes need room beside it.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    Bytes(usize),
    /// Each datagram takes a whole slot, however short it is.
    Slots(usize),
}

/// How much a peer may have in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    /// It counts datagrams if there is an idle window, and otherwise units of [`WINDOW_UNIT`] bytes.
    window: u16,
    /// A sender that has paused no longer counts among those who share the slots, and starts again with this.
    idle_window: u8,
    /// So many peers share the receiver.
    pub senders: u8,
}

impl Grant {
    #[inline]
    pub(super) fn of(header: &Header) -> Self {
        Self { window: header.window.get(), idle_window: header.idle_window, senders: header.senders }
    }

    #[inline]
    pub(super) fn stated_in(self, header: Header) -> Header {
        Header { window: self.window.into(), idle_window: self.idle_window, senders: self.senders, ..header }
    }

    #[inline]
    pub(super) fn bytes(self) -> usize {
        if self.counts_slots() { usize::MAX } else { usize::from(self.window) * WINDOW_UNIT }
    }

    #[inline]
    pub(super) fn counts_slots(self) -> bool {
        self.idle_window != 0
    }

    /// It is never 0, so that no window closes.
    #[inline]
    pub(super) fn datagrams(self) -> usize {
        if self.counts_slots() { self.window.max(1).into() } else { usize::MAX }
    }

    pub(super) fn after_pause(self) -> Self {
        let most = if self.counts_slots() { self.idle_window.into() } else { u16::MAX };
        Self { window: self.window.min(most), ..self }
    }
}

/// Counts the sessions that have sent much lately by one carrier, over all the endpoints that share its buffers.
#[derive(Debug, Default)]
pub(super) struct Grants {
    period: u32,
    senders_now: usize,
    senders_before: usize,
}

impl Grants {
    /// Notes a datagram from a peer that was last counted in `last_period`. It `counts` if it takes much of the buffers.
    #[inline]
    pub(super) fn note(&mut self, now: Time, last_period: &mut u32, counts: bool) {
        let period = (now / PERIOD + 1) as u32;
        if period != self.period {
            self.senders_before = if period == self.period.wrapping_add(1) { self.senders_now } else { 0 };
            self.senders_now = 0;
            self.period = period;
        }
        if counts && std::mem::replace(last_period, period) != period {
            self.senders_now += 1;
        }
    }

    /// Returns each peer's grant, when so many `sessions` could begin to send at once.
    #[inline]
    pub(super) fn grant(&self, capacity: Capacity, sessions: usize) -> Grant {
        let senders = self.senders_now.max(self.senders_before).max(1);
        let (window, idle_window) = match capacity {
            Capacity::Bytes(bytes) => (bytes / WINDOW_UNIT / senders, 0),
            Capacity::Slots(slots) => {
                ((slots / senders).max(2), (slots / 2 / sessions.max(LEAST_SESSIONS)).max(1))
            }
        };
        Grant {
            window: window.min(u16::MAX.into()) as u16,
            idle_window: idle_window.min(u8::MAX.into()) as u8,
            senders: senders.min(u8::MAX.into()) as u8,
        }
    }
}
