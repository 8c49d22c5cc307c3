//! Which rings a poll reads, so that idle peers cost it nothing.

use crate::transport::frame::Peer;

use super::doorbell::{BELLS, Doorbell, Interest};

/// Every so many polls, one quiet ring is read in case its bell was lost.
const POLLS_PER_SPOT_CHECK: u32 = if cfg!(loom) { 2 } else { 64 };
/// A ring that is idle for one period asks for the bell, and is dropped after one more, its grace period. A period is at
/// least the time between spot checks, and lasts for so many reads of a ring: many rings do not stay in the cache.
const READS_PER_PERIOD: usize = if cfg!(loom) { 1 } else { 1024 };
/// Reading this many idle rings costs less than a bell adds to one message.
const ALWAYS_POLLED: usize = if cfg!(loom) { 0 } else { 4 };

/// The inbound rings that a [`PollSet`] chooses among.
pub(crate) trait Rings {
    /// Returns one more than the highest peer.
    fn bound(&self) -> usize;
    /// Returns false for a peer without a ring.
    fn has_frame(&self, peer: Peer) -> bool;
    fn declare(&mut self, peer: Peer, interest: Interest);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Busy,
    Idle,
    /// The ring has asked for the bell, and is in its grace period.
    Leaving,
}

/// The rings that every poll reads. A ring enters when it is new or its bell rings, and leaves after it has been idle.
#[derive(Debug, Default)]
pub(crate) struct PollSet {
    polled: Vec<(Peer, Activity)>,
    polls: u32,
    /// The reads of this period, beyond those of the rings that would be polled anyway.
    reads: usize,
    next_spot_check: Peer,
}

impl PollSet {
    /// Calls `drain` for each ring in the set, which hands over that ring's frames and says whether there were any.
    /// Returns true if any ring had some.
    #[inline(always)]
    pub(crate) fn poll<R: Rings>(
        &mut self,
        doorbell: &Doorbell,
        rings: &mut R,
        mut drain: impl FnMut(&mut R, Peer) -> bool,
    ) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if doorbell.has_rung() || self.polls.is_multiple_of(POLLS_PER_SPOT_CHECK) {
            self.revise(doorbell, rings);
        }
        let mut any = false;
        for (peer, activity) in &mut self.polled {
            if drain(rings, *peer) {
                if *activity == Activity::Leaving {
                    rings.declare(*peer, Interest::None);
                }
                *activity = Activity::Busy;
                any = true;
            }
        }
        any
    }

    #[inline(never)]
    fn revise(&mut self, doorbell: &Doorbell, rings: &mut impl Rings) {
        let mut bells = if doorbell.has_rung() { doorbell.answer() } else { 0 };
        while bells != 0 {
            for peer in (bells.trailing_zeros() as usize..rings.bound()).step_by(BELLS) {
                self.admit_if_ready(peer, rings);
            }
            bells &= bells - 1;
        }
        if self.polls.is_multiple_of(POLLS_PER_SPOT_CHECK) && rings.bound() > self.polled.len() {
            self.next_spot_check = (self.next_spot_check + 1) % rings.bound();
            self.admit_if_ready(self.next_spot_check, rings);
        }
        if self.polls.is_multiple_of(POLLS_PER_SPOT_CHECK) && self.polled.len() > ALWAYS_POLLED {
            self.reads += POLLS_PER_SPOT_CHECK as usize * (self.polled.len() - ALWAYS_POLLED);
            if self.reads >= READS_PER_PERIOD {
                self.reads = 0;
                self.drop_idle(rings);
            }
        }
    }

    fn drop_idle(&mut self, rings: &mut impl Rings) {
        self.polled.retain_mut(|(peer, activity)| {
            match activity {
                Activity::Busy => *activity = Activity::Idle,
                Activity::Idle => {
                    rings.declare(*peer, Interest::Frames);
                    *activity = Activity::Leaving;
                }
                Activity::Leaving => return rings.has_frame(*peer),
            }
            true
        });
    }

    fn admit_if_ready(&mut self, peer: Peer, rings: &mut impl Rings) {
        if rings.has_frame(peer) && self.polled.iter().all(|(polled, _)| *polled != peer) {
            rings.declare(peer, Interest::None);
            self.admit(peer);
        }
    }

    /// Adds a new ring, whose interest is still [`Interest::None`].
    pub(crate) fn admit(&mut self, peer: Peer) {
        self.polled.push((peer, Activity::Busy));
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        self.polled.retain(|(polled, _)| *polled != peer);
    }

    /// Has the next poll read every ring that holds a frame.
    pub(crate) fn admit_all_ready(&mut self, rings: &mut impl Rings) {
        for peer in 0..rings.bound() {
            self.admit_if_ready(peer, rings);
        }
    }

    /// Asks every sender for the bell. Returns true if some had not been asked, and so may miss it just now.
    pub(crate) fn ask_for_bells(&mut self, rings: &mut impl Rings) -> bool {
        let mut asked = false;
        for (peer, activity) in self.polled.iter_mut().filter(|(_, activity)| *activity != Activity::Leaving)
        {
            rings.declare(*peer, Interest::Frames);
            *activity = Activity::Leaving;
            asked = true;
        }
        asked
    }
}
