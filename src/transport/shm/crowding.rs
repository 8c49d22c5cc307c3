//! Giving the core to a peer that has it too, and that a send waits for.
//!
//! Polling cannot bring such a peer's answer. Any other wait keeps the core, since a neighbour that computes would take
//! a whole time slice.

use std::time::{Duration, Instant};

use crate::transport::frame::Peer;

use super::{Shm, pair_of};

/// Polls that follow each other more slowly come from a program that works or yields between them.
const SPIN_GAP: Duration = Duration::from_micros(1);
/// A program may have a few queues to look at before it knows that it must wait.
const POLLS_BEFORE_YIELD: u8 = 3;
/// It is enough to know of a few such peers.
const MOST_AWAITED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Crowding {
    awaited: Vec<Peer>,
    last_idle_poll: Option<Instant>,
    spins: u8,
}

impl Shm {
    /// Tells peers which core this thread is on, and returns that.
    pub(crate) fn publish_core(&self) -> Option<u32> {
        let core = nix::sched::sched_getcpu().ok()? as u32;
        self.pool.view.doorbell.set_core(core);
        Some(core)
    }

    /// Says that something now waits for `peer` to take our frames.
    #[inline(never)]
    pub(crate) fn note_wait(&mut self, peer: Peer) {
        let core = self.publish_core();
        if core.is_none() || pair_of(&mut self.pairs, peer).and_then(|pair| pair.peers_core()) != core {
            return;
        }
        self.habits.note_shared_core();
        let awaited = &mut self.crowding.awaited;
        if !awaited.contains(&peer) {
            awaited.truncate(MOST_AWAITED - 1);
            awaited.push(peer);
        }
    }

    /// While this holds, polls must call [`Self::give_way_if_spinning`] first and [`Self::note_outcome`] last.
    #[inline]
    pub(crate) fn awaits_peer_on_core(&self) -> bool {
        !self.crowding.awaited.is_empty()
    }

    /// Returns true if it has yielded.
    pub(crate) fn give_way_if_spinning(&mut self, now: Instant) -> bool {
        let Self { crowding, pairs, .. } = self;
        let is_spinning = crowding.last_idle_poll.replace(now).is_some_and(|last| now - last < SPIN_GAP);
        crowding.spins = if is_spinning { crowding.spins.saturating_add(1) } else { 0 };
        let mut has_run = |peer: &mut Peer| {
            pair_of(pairs, *peer).is_none_or(|pair| pair.consumed() == pair.producer.sent())
        };
        while crowding.awaited.pop_if(&mut has_run).is_some() {}
        let must_yield = crowding.spins >= POLLS_BEFORE_YIELD && !crowding.awaited.is_empty();
        if must_yield {
            std::thread::yield_now();
        }
        must_yield
    }

    pub(crate) fn note_outcome(&mut self, has_worked: bool) {
        if has_worked {
            self.crowding.last_idle_poll = None;
        }
    }
}
