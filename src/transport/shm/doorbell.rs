//! How a sender gets the attention of a receiver that is not polling its ring.
//!
//! A sender checks the receiver's [`Interest`] without a fence, so it can miss a change that races with its send.
//! The bell is therefore a hint, and the receiver also rereads quiet rings by itself.
#![allow(unsafe_code)]

use crate::sys::segment::Shareable;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU64, Site};
use crate::transport::frame::Peer;

use super::ring::Ring;

/// Peers share a bell when their indices are equal modulo this.
pub const BELLS: usize = 63;
const ASLEEP: u64 = 1 << BELLS;

/// What a ring's consumer wants the bell rung for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// It is polling the ring.
    None,
    Frames,
    /// Also for progress on the opposite ring, since it sleeps with frames unconsumed there.
    FramesAndRoom,
}

impl Interest {
    pub fn declare(self, ring: &Ring) {
        ring.notes.0.interest.store(self as u32, Relaxed);
    }

    #[inline(always)]
    pub fn is_covered_by(self, ring: &Ring) -> bool {
        ring.notes.0.interest.load(Relaxed) >= self as u32
    }
}

/// One word for the bells and the sleep flag, so that ringing and dozing are ordered without a fence.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Doorbell(AtomicU64);

// SAFETY: one atomic.
unsafe impl Shareable for Doorbell {}

impl Doorbell {
    /// `ringer` is the sender's index at the receiver. True if this sender must now wake the receiver.
    pub fn ring(&self, ringer: Peer) -> bool {
        let before = self.0.fetch_or(1 << (ringer % BELLS), Site::BellRing.order(Release));
        before & ASLEEP != 0 && self.0.fetch_and(!ASLEEP, Relaxed) & ASLEEP != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.load(Relaxed) & !ASLEEP != 0
    }

    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.0.load(Relaxed) & ASLEEP != 0
    }

    /// Takes the bells that have rung, a bit for each.
    pub fn answer(&self) -> u64 {
        self.0.fetch_and(ASLEEP, Site::BellHear.order(Acquire)) & !ASLEEP
    }

    /// The receiver must poll once more after falling asleep, for the bells rung before.
    pub fn set_asleep(&self, asleep: bool) {
        if asleep {
            self.0.fetch_or(ASLEEP, Relaxed);
        } else if self.is_asleep() {
            self.0.fetch_and(!ASLEEP, Relaxed);
        }
    }
}
