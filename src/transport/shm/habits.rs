//! What the application does while its long sends wait for their receivers.
//!
//! Lanes need the sender's core. Whether that will be free is not known when a message is posted, so it is taken to be as
//! it was for the last few. Time is passed in, so that tests can make it up.

use std::time::{Duration, Instant};

use crate::transport::frame::Peer;

use super::ring::LANES;

/// A shorter pause costs less than the single copy's system call and the timer interrupts of an ordinary host.
const LEAST_ABSENCE: Duration = Duration::from_micros(10);
/// A pause must also be long enough for a single copy to have finished, which moves about this much in a microsecond.
const BYTES_PER_MICROSECOND: usize = 8 << 10;
/// An application that has polled for this long is waiting, and watching slows its polls.
const LONGEST_WATCH: Duration = Duration::from_millis(1);
const MOST_VOTES: u8 = 6;

/// It differs from one poll to the next.
pub(crate) type PollNumber = u16;

/// Whether something has lately been so. It takes two votes to become so, and up to four to stop.
#[derive(Clone, Copy, Debug, Default)]
struct Votes(u8);

impl Votes {
    fn cast(&mut self, is_so: bool) {
        self.0 = if is_so { MOST_VOTES.min(self.0 + 2) } else { self.0.saturating_sub(1) };
    }

    fn is_so(self) -> bool {
        self.0 >= MOST_VOTES / 2
    }

    fn is_settled(self) -> bool {
        self.0 == 0 || self.0 == MOST_VOTES
    }
}

/// Whether long sends to one peer come several at a time. Sent eagerly, those outrun the peer's receives, and each then
/// costs an allocation and a third copy.
#[derive(Debug, Default)]
pub(super) struct Bursts {
    last_send: Option<PollNumber>,
    was_in_burst: bool,
}

impl Bursts {
    /// Notes a send that is posted after `poll`. The first one after a burst is taken to begin another.
    pub(super) fn is_alone(&mut self, poll: PollNumber) -> bool {
        let is_in_burst = self.last_send.replace(poll) == Some(poll);
        !std::mem::replace(&mut self.was_in_burst, is_in_burst) && !is_in_burst
    }
}

/// It lasts from the post of a long send until the first answer.
#[derive(Debug)]
struct Watch {
    /// It has polled for so long. The time for copying what has come meanwhile does not count.
    polled_for: Duration,
    /// The application was last known to be polling then.
    last_seen: Instant,
    posted_bytes: usize,
    /// So many times the destination has changed, which is about the number of lanes that the sends need.
    peers: usize,
    last_peer: Peer,
    is_exchange: bool,
}

impl Watch {
    /// Returns about how long the single copy would take for all that has been posted.
    fn patience(&self) -> Duration {
        LEAST_ABSENCE + Duration::from_micros((self.posted_bytes / BYTES_PER_MICROSECOND) as u64)
    }
}

/// One transport's record of its application.
#[derive(Debug, Default)]
pub(super) struct Habits {
    watch: Option<Watch>,
    cannot_help: Votes,
    exchanges: Votes,
    is_answered_soon: Votes,
    /// The last long receive began after this poll.
    last_receive: Option<PollNumber>,
}

impl Habits {
    /// Whether the application computes, sleeps or loses its core while its sends wait, or has more of them than lanes.
    pub(super) fn cannot_help(&self) -> bool {
        self.cannot_help.is_so()
    }

    /// Whether it receives long messages while it sends them, so that its core has two copies to make in any case.
    pub(super) fn exchanges(&self) -> bool {
        self.exchanges.is_so()
    }

    /// Whether its exchanges find their receives posted, every time. A rendezvous would then only make both cores wait.
    pub(super) fn is_in_step(&self) -> bool {
        self.watch.is_none()
            && self.is_settled()
            && self.exchanges()
            && self.is_answered_soon.is_so()
            && !self.cannot_help()
    }

    fn is_settled(&self) -> bool {
        [self.cannot_help, self.exchanges, self.is_answered_soon].into_iter().all(Votes::is_settled)
    }

    /// Returns the last peer that a send has gone to, during a watch.
    pub(super) fn watched_peer(&self) -> Option<Peer> {
        Some(self.watch.as_ref()?.last_peer)
    }

    /// While this holds, each poll must call [`Self::note_poll`] first and [`Self::note_work`] last.
    #[inline]
    pub(super) fn wants_polls(&self) -> bool {
        self.watch.is_some()
    }

    /// Once the votes are settled, only a send that `is_sample` is watched.
    pub(super) fn note_send(
        &mut self,
        peer: Peer,
        len: usize,
        is_sample: bool,
        poll: PollNumber,
        now: impl FnOnce() -> Instant,
    ) {
        if let Some(watch) = &mut self.watch {
            watch.posted_bytes = watch.posted_bytes.saturating_add(len);
            watch.peers += usize::from(std::mem::replace(&mut watch.last_peer, peer) != peer);
            if watch.peers > LANES {
                self.end_watch(true);
            }
        } else if is_sample || !self.is_settled() {
            let is_exchange = self.last_receive.take() == Some(poll);
            self.watch = Some(Watch {
                polled_for: Duration::ZERO,
                last_seen: now(),
                posted_bytes: len,
                peers: 1,
                last_peer: peer,
                is_exchange,
            });
        }
    }

    pub(super) fn note_receive(&mut self, poll: PollNumber) {
        self.last_receive = Some(poll);
        self.note_exchange();
    }

    pub(super) fn note_exchange(&mut self) {
        if let Some(watch) = &mut self.watch {
            watch.is_exchange = true;
        }
    }

    pub(super) fn note_poll(&mut self, now: Instant) {
        let Some(watch) = &mut self.watch else { return };
        let pause = now - std::mem::replace(&mut watch.last_seen, now);
        watch.polled_for += pause;
        if pause > watch.patience() {
            self.end_watch(true);
        } else if watch.polled_for > LONGEST_WATCH {
            self.end_watch(false);
        }
    }

    /// The time that a poll spends on its own work is no pause.
    #[inline]
    pub(super) fn note_work(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(watch) = &mut self.watch {
            watch.last_seen = now();
        }
    }

    pub(super) fn note_answer(&mut self) {
        self.end_watch(false);
    }

    /// Says that a receiver is on this very core, so that only one of the two can copy at a time.
    pub(super) fn note_shared_core(&mut self) {
        self.end_watch(true);
    }

    fn end_watch(&mut self, cannot_help: bool) {
        if let Some(watch) = self.watch.take() {
            self.cannot_help.cast(cannot_help);
            self.exchanges.cast(watch.is_exchange);
            self.is_answered_soon.cast(!cannot_help && watch.polled_for <= watch.patience());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    /// Sends `count` times to `peers` peers, and polls `pause` microseconds after each batch.
    fn run(habits: &mut Habits, count: usize, peers: usize, pause: u64) {
        let start = Instant::now();
        for _ in 0..count {
            (0..peers).for_each(|peer| habits.note_send(peer, LEN, true, 0, || start));
            habits.note_poll(start + Duration::from_micros(pause));
            habits.note_answer();
        }
    }

    #[test]
    fn a_sender_cannot_help_once_it_has_twice_been_away_for_longer_than_a_copy() {
        let habits = &mut Habits::default();
        run(habits, 10, 1, 100);
        run(habits, 1, 1, 500);
        assert!(!habits.cannot_help());
        run(habits, 1, 1, 500);
        assert!(habits.cannot_help());
        run(habits, 10, 1, 500);
        run(habits, 4, 1, 0);
        assert!(!habits.cannot_help());
    }

    #[test]
    fn a_sender_cannot_help_more_peers_than_it_has_lanes() {
        let habits = &mut Habits::default();
        run(habits, 10, LANES, 0);
        assert!(!habits.cannot_help());
        run(habits, 2, LANES + 1, 0);
        assert!(habits.cannot_help());
    }

    #[test]
    fn exchanges_are_in_step_only_while_their_answers_come_soon() {
        let (habits, start) = (&mut Habits::default(), Instant::now());
        for (polls, is_in_step) in [(1, true), (500, false), (1, true)] {
            for _ in 0..MOST_VOTES {
                habits.note_send(0, LEN, true, 0, || start);
                habits.note_exchange();
                (0..polls).for_each(|poll| habits.note_poll(start + Duration::from_micros(poll)));
                habits.note_answer();
            }
            assert_eq!((habits.is_in_step(), habits.cannot_help()), (is_in_step, false));
        }
    }

    #[test]
    fn a_receive_makes_an_exchange_unless_a_poll_comes_between() {
        for is_exchange in [false, true] {
            let habits = &mut Habits::default();
            for _ in 0..3 {
                habits.note_receive(if is_exchange { 0 } else { PollNumber::MAX });
                run(habits, 1, 1, 0);
            }
            assert_eq!(habits.exchanges(), is_exchange);
        }
    }

    #[test]
    fn sends_in_bursts_are_not_alone() {
        let mut bursts = Bursts::default();
        let alone = [1, 2, 2, 2, 3, 3, 4, 5].map(|poll| bursts.is_alone(poll));
        assert_eq!(alone, [true, true, false, false, false, false, false, true]);
    }
}
