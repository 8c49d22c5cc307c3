//! Which rings a poll reads, so that idle peers cost it nothing.

use crate::transport::frame::Peer;

use super::doorbell::{BELLS, Doorbell, Interest};

/// Every so many polls, one quiet ring is read in case its bell was lost.
const POLLS_PER_GLANCE: u32 = if cfg!(loom) { 2 } else { 64 };
/// A ring that is idle for one period asks for the bell, and is dropped after one more, its grace period.
const POLLS_PER_PERIOD: u32 = if cfg!(loom) { 2 } else { 1024 };
/// Reading this many idle rings costs less than a bell adds to one message.
const ALWAYS_POLLED: usize = if cfg!(loom) { 0 } else { 4 };

pub trait Rings {
    /// One more than the highest peer.
    fn bound(&self) -> usize;
    /// False for a peer without a ring.
    fn has_frame(&self, peer: Peer) -> bool;
    /// Hands over the ring's frames. True if there were any.
    fn drain(&mut self, peer: Peer) -> bool;
    fn declare(&mut self, peer: Peer, interest: Interest);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heat {
    Busy,
    Idle,
    /// Has asked for the bell.
    Leaving,
}

#[derive(Debug, Default)]
pub struct PollSet {
    polled: Vec<(Peer, Heat)>,
    polls: u32,
    next_glance: Peer,
}

impl PollSet {
    /// True if any frame was handed over.
    #[inline(always)]
    pub fn poll(&mut self, doorbell: &Doorbell, rings: &mut impl Rings) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if doorbell.has_rung() || self.polls.is_multiple_of(POLLS_PER_GLANCE) {
            self.revise(doorbell, rings);
        }
        let mut any = false;
        for (peer, heat) in &mut self.polled {
            if rings.drain(*peer) {
                if *heat == Heat::Leaving {
                    rings.declare(*peer, Interest::None);
                }
                *heat = Heat::Busy;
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
        if self.polls.is_multiple_of(POLLS_PER_GLANCE) && rings.bound() > self.polled.len() {
            self.next_glance = (self.next_glance + 1) % rings.bound();
            self.admit_if_ready(self.next_glance, rings);
        }
        if self.polls.is_multiple_of(POLLS_PER_PERIOD) && self.polled.len() > ALWAYS_POLLED {
            self.cool(rings);
        }
    }

    fn cool(&mut self, rings: &mut impl Rings) {
        self.polled.retain_mut(|(peer, heat)| {
            match heat {
                Heat::Busy => *heat = Heat::Idle,
                Heat::Idle => {
                    rings.declare(*peer, Interest::Frames);
                    *heat = Heat::Leaving;
                }
                Heat::Leaving => return rings.has_frame(*peer),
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

    /// For a new ring, whose interest is still [`Interest::None`].
    pub fn admit(&mut self, peer: Peer) {
        self.polled.push((peer, Heat::Busy));
    }

    pub fn remove(&mut self, peer: Peer) {
        self.polled.retain(|(polled, _)| *polled != peer);
    }

    /// Has the next poll read every ring that holds a frame.
    pub fn admit_all_ready(&mut self, rings: &mut impl Rings) {
        (0..rings.bound()).for_each(|peer| self.admit_if_ready(peer, rings));
    }

    /// Asks every sender for the bell. True if some had not been asked, and so may miss it just now.
    pub fn ask_for_bells(&mut self, rings: &mut impl Rings) -> bool {
        let mut asked = false;
        for (peer, heat) in self.polled.iter_mut().filter(|(_, heat)| *heat != Heat::Leaving) {
            rings.declare(*peer, Interest::Frames);
            *heat = Heat::Leaving;
            asked = true;
        }
        asked
    }
}
