//! How long a session's datagrams may be. A hop that takes less than both ends says so by ICMP, or stays silent.

use super::packet::SAFE_MTU;
use super::{MILLISECOND, Time};

/// Below this, headers would leave no room for data.
pub(super) const LEAST_MTU: usize = 256;
/// Datagrams fall through these sizes while they vanish. The last crosses any IPv4 link.
const STEPS: [usize; 3] = [SAFE_MTU, 1024, 512];
/// So many rounds in which large datagrams were lost and none arrived show a hop with a smaller MTU, if they take this
/// long. A full queue also drops large datagrams and passes small ones, but it drains sooner.
const BLACK_HOLE_ROUNDS: u8 = 10;
const BLACK_HOLE_TIME: Time = 50 * MILLISECOND;
/// How long until the full MTU is tried again, which also waits for a pause.
const RETRY_AFTER: Time = 60_000 * MILLISECOND;

#[derive(Debug)]
pub(super) struct PathMtu {
    /// When the ceiling was lowered, or the first of `lost_rounds` was found.
    since: Time,
    /// The two ends take datagrams of this length.
    pub of_route: u16,
    /// The wire takes them this long for now, which may be more.
    pub of_wire: u16,
    /// No hop on the way is known to take less.
    ceiling: u16,
    /// In so many rounds, datagrams longer than `suspected` were lost and none arrived.
    lost_rounds: u8,
    suspected: u16,
    /// The ceiling is a guess, by which nothing has arrived yet.
    is_on_trial: bool,
    /// Data has arrived under a guessed ceiling, and the user has yet to be told.
    pub has_found_black_hole: bool,
}

impl PathMtu {
    pub(super) fn new(mtu: usize) -> Self {
        Self {
            since: 0,
            of_route: mtu as u16,
            of_wire: mtu as u16,
            ceiling: u16::MAX,
            lost_rounds: 0,
            suspected: 0,
            is_on_trial: false,
            has_found_black_hole: false,
        }
    }

    #[inline]
    pub(super) fn get(&self) -> usize {
        self.of_wire.min(self.ceiling).into()
    }

    /// Returns the next smaller step, if a datagram of this length would not pass it.
    #[inline]
    fn step_under(&self, len: usize) -> Option<usize> {
        STEPS.into_iter().find(|&step| step < len.min(self.get()))
    }

    #[inline]
    pub(super) fn note_arrival(&mut self, len: usize) {
        if self.lost_rounds > 0 || self.is_on_trial {
            self.weigh_arrival(len);
        }
    }

    fn weigh_arrival(&mut self, len: usize) {
        if len > self.suspected.into() {
            self.lost_rounds = 0;
        }
        if self.step_under(len) == self.step_under(usize::MAX) {
            self.has_found_black_hole |= std::mem::take(&mut self.is_on_trial);
        }
    }

    /// Takes the loss of the oldest datagram in flight, which has this length.
    pub(super) fn note_loss(&mut self, now: Time, len: usize) {
        let Some(step) = self.step_under(len) else { return };
        if self.lost_rounds == 0 {
            self.since = now;
            self.suspected = step as u16;
        }
        self.suspected = self.suspected.min(step as u16);
        self.lost_rounds = self.lost_rounds.saturating_add(1);
        if self.lost_rounds >= BLACK_HOLE_ROUNDS && now >= self.since + BLACK_HOLE_TIME {
            self.lower(now, step);
            self.is_on_trial = true;
        }
    }

    pub(super) fn lower(&mut self, now: Time, mtu: usize) {
        if mtu < self.get() {
            self.ceiling = mtu.max(LEAST_MTU) as u16;
            self.since = now;
            self.lost_rounds = 0;
            self.is_on_trial = false;
        }
    }

    /// Call it after a pause.
    pub(super) fn restart(&mut self, now: Time) {
        self.lost_rounds = 0;
        if now >= self.since + RETRY_AFTER {
            self.ceiling = u16::MAX;
            self.is_on_trial = false;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn chance_losses_of_any_length_lower_nothing() {
        for len in [600, 1100, 1300, 1472] {
            let mut mtu = PathMtu::new(1472);
            for round in 0..100 {
                mtu.note_loss(round * BLACK_HOLE_TIME, len);
                mtu.note_arrival(len);
            }
            assert_eq!(mtu.get(), 1472, "{len}");
        }
    }

    #[test]
    fn a_black_hole_is_reported_only_once_shorter_data_arrives() {
        let mut mtu = PathMtu::new(1472);
        for round in 0..2 * Time::from(BLACK_HOLE_ROUNDS) {
            mtu.note_loss(round * BLACK_HOLE_TIME, mtu.get());
            mtu.note_arrival(100);
        }
        assert!(mtu.get() == 1024 && !mtu.has_found_black_hole);
        mtu.note_arrival(1024);
        assert!(mtu.has_found_black_hole);
    }
}
