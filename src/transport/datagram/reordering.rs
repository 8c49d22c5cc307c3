//! How far one datagram may overtake another before that counts as lost. As in TCP's RACK, the allowance is learnt from
//! resends that prove needless.

use super::round_trip::narrow;
use super::{MICROSECOND, MILLISECOND, Time};

const LEAST_ALLOWANCE: Time = 10 * MICROSECOND;
/// The allowance is at most this much more than two round trips, or real losses would wait too long.
const MOST_BEYOND: Time = 2 * MILLISECOND;
/// It is halved after so many rounds of loss in which no resend was needless.
const TRUE_ROUNDS: u8 = 16;

#[derive(Debug, Default)]
pub(super) struct Reordering {
    /// It is 0 while the network is thought to keep the order.
    allowance: u32,
    /// So many of the last round's losses have not been shown to be false.
    presumed_lost: u16,
    true_rounds: u8,
    /// The allowance has been raised for this round.
    has_widened: bool,
}

impl Reordering {
    #[inline]
    pub(super) fn allowance(&self) -> Time {
        self.allowance.into()
    }

    pub(super) fn begin_round(&mut self) {
        self.presumed_lost = 0;
        self.has_widened = false;
        self.true_rounds += 1;
        if self.true_rounds == TRUE_ROUNDS {
            self.true_rounds = 0;
            self.allowance = if self.allowance() > LEAST_ALLOWANCE { self.allowance / 2 } else { 0 };
        }
    }

    pub(super) fn note_losses(&mut self, count: u16) {
        self.presumed_lost = self.presumed_lost.saturating_add(count);
    }

    /// Takes the news that so many datagrams were not lost after all. Returns true if none of the round was.
    pub(super) fn note_false_losses(&mut self, count: u16, round_trip: Time) -> bool {
        // Without a loss, it is the network that duplicates.
        if self.presumed_lost == 0 {
            return false;
        }
        if !std::mem::replace(&mut self.has_widened, true) {
            let wider = (2 * self.allowance()).max(round_trip / 4).max(LEAST_ALLOWANCE);
            self.allowance = narrow(wider.min(2 * round_trip + MOST_BEYOND));
            self.true_rounds = 0;
        }
        self.presumed_lost = self.presumed_lost.saturating_sub(count);
        self.presumed_lost == 0
    }
}
