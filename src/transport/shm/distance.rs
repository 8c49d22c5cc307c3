//! Whether a peer shares our cache, which decides how a long payload is best written.
//!
//! Between cores that do not, as on two sockets or two chiplets, each line that is written must first be taken back from
//! the reader, and then fetched by it. Writing past the cache is four times as fast there, and half as fast between
//! neighbours. Ranks move, and the topology that a virtual machine reports need not be true, so it is measured.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::sys::span::SpanMut;
use crate::transport::frame::Payload;

use super::ring::Ring;

/// Shorter payloads gain less than the fence after them costs.
pub(super) const LEAST_UNCACHED: usize = 1 << 10;
/// Fetching a line from a cache that is shared takes 20 to 70 ns, and from another about as long as from memory.
const FAR: Duration = Duration::from_nanos(80);
const MOST_VOTES: i8 = 3;
/// So many long payloads go between trials while the trials agree, since one costs about as much as a small message.
const SETTLED_INTERVAL: u8 = 255;
/// So many go between trials that disagree.
const UNSETTLED_INTERVAL: u8 = 8;

/// What the trials of one session have found.
#[derive(Debug, Default)]
pub(super) struct Distance {
    /// It is above 0 for a peer that is far.
    votes: i8,
    until_trial: u8,
    last_beacon: u32,
}

impl Distance {
    /// Call it for each long payload.
    #[inline(always)]
    pub(super) fn is_far(&mut self, ring: &Ring) -> bool {
        match self.until_trial.checked_sub(1) {
            Some(left) => self.until_trial = left,
            None => self.hold_trial(ring),
        }
        self.votes > 0
    }

    #[cold]
    fn hold_trial(&mut self, ring: &Ring) {
        // The clock waits for the loads before it.
        let [start, before] = [Instant::now(), Instant::now()];
        let beacon = black_box(ring.beacon());
        let fetch = before.elapsed().saturating_sub(before - start);
        // Unless the peer has written it since, it came from our own cache.
        if std::mem::replace(&mut self.last_beacon, beacon) != beacon {
            self.vote(fetch > FAR);
        }
        self.until_trial = if self.votes.abs() == MOST_VOTES { SETTLED_INTERVAL } else { UNSETTLED_INTERVAL };
    }

    fn vote(&mut self, is_far: bool) {
        self.votes = (self.votes + if is_far { 1 } else { -1 }).clamp(-MOST_VOTES, MOST_VOTES);
    }
}

/// A payload that is written past the cache.
pub(super) struct Uncached<'a, P> {
    pub payload: &'a mut P,
    pub scratch: &'a mut [u8],
}

impl<P: Payload> Payload for Uncached<'_, P> {
    fn most(&self) -> usize {
        self.payload.most()
    }

    fn write(&mut self, room: SpanMut<'_>) -> usize {
        self.payload.write_by(room, self.scratch, |mut room, bytes| {
            if bytes.len() < LEAST_UNCACHED { room.fill(bytes) } else { room.fill_past_cache(bytes) }
        })
    }
}
