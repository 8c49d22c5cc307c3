//! Waking the helper thread of a peer that owes an answer and is not polling.
//!
//! By itself that thread notices within two ticks that its application is away, which is far too late for a read or a
//! write. Waking it costs the peer some 20 µs of its core, so that is done only for one that has stood still for a while.

use std::time::{Duration, Instant};

/// It is ten times what a wake-up costs, and longer than a peer that polls takes to copy a lane.
const PATIENCE: Duration = Duration::from_micros(200);
/// After a wake-up, reads and writes go by the single copy until they have used up so much credit. What they lose
/// if the peer is back is then about what another wait would.
const CREDIT: usize = 1 << 23;
/// The system call costs as much as copying this many bytes.
const CREDIT_PER_OPERATION: usize = 32 << 10;

/// What a reminder has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Wake,
    Nothing,
}

/// One session's record of its peer standing still.
#[derive(Debug, Default)]
pub(super) struct Reminder {
    position: u64,
    /// The peer has been at that position since then.
    since: Option<Instant>,
    has_woken: bool,
    credit: usize,
}

impl Reminder {
    /// `position` changes with all that the peer does.
    pub(super) fn step(&mut self, position: u64, now: Instant) -> Step {
        if std::mem::replace(&mut self.position, position) != position {
            (self.since, self.has_woken) = (None, false);
        }
        if self.has_woken {
            Step::Nothing
        } else if now - *self.since.get_or_insert(now) < PATIENCE {
            Step::Wait
        } else {
            (self.has_woken, self.credit) = (true, CREDIT);
            Step::Wake
        }
    }

    /// Returns true if the peer has been away lately, so that a read or a write of `len` bytes should do without it.
    pub(super) fn spend_credit(&mut self, len: usize) -> bool {
        let has_credit = self.credit > 0;
        self.credit = self.credit.saturating_sub(len.saturating_add(CREDIT_PER_OPERATION));
        has_credit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_woken_once_at_each_position_where_it_stands_still() {
        let (mut reminder, start) = (Reminder::default(), Instant::now());
        let steps = [(1, 0), (2, 150), (2, 300), (2, 350), (2, 9000), (3, 9000), (3, 9200)]
            .map(|(position, time)| reminder.step(position, start + Duration::from_micros(time)));
        use Step::{Nothing, Wait, Wake};
        assert_eq!(steps, [Wait, Wait, Wait, Wake, Nothing, Wait, Wake]);
        assert_eq!((0..100).filter(|_| reminder.spend_credit(1 << 20)).count(), 8);
    }
}
