//! How a sender gets the attention of a receiver that is not polling its ring.
//!
//! A sender checks the receiver's [`Interest`] without a fence, so it can miss a change that races with its send.
//! The bell is therefore a hint, and the receiver also rereads quiet rings by itself.
#![allow(unsafe_code)]

use crate::sys::segment::Shareable;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated, Site};
use crate::transport::frame::Peer;

use super::ring::Ring;

/// Peers share a bell when their indices are equal modulo this.
pub(crate) const BELLS: usize = 63;
const ARMED: u64 = 1 << BELLS;

/// What a ring's consumer wants the bell rung for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// It is polling the ring.
    None,
    /// It wants to hear of new frames.
    Frames,
    /// It also wants to hear of progress on the opposite ring, since it sleeps with frames unconsumed there.
    FramesAndRoom,
}

impl Interest {
    pub(crate) fn declare(self, ring: &Ring) {
        ring.notes.0.interest.store(self as u32, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn is_covered_by(self, ring: &Ring) -> bool {
        ring.notes.0.interest.load(Relaxed) >= self as u32
    }
}

/// A transport's bells, and whether it is armed. They share one word, so that ringing and arming are ordered without
/// a fence.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Doorbell {
    bells: AtomicU64,
    /// One more than the number of the core on which it was last polled.
    core: Isolated<AtomicU32>,
}

// SAFETY: it is atomics only.
unsafe impl Shareable for Doorbell {}

impl Doorbell {
    /// Rings the bell of the session that has the index `sender` at the receiver. Returns true if the caller must now
    /// wake the receiver.
    pub(crate) fn ring(&self, sender: Peer) -> bool {
        let before = self.bells.fetch_or(1 << (sender % BELLS), Site::BellRing.order(Release));
        before & ARMED != 0 && self.bells.fetch_and(!ARMED, Relaxed) & ARMED != 0
    }

    #[inline(always)]
    pub(crate) fn has_rung(&self) -> bool {
        self.bells.load(Relaxed) & !ARMED != 0
    }

    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.bells.load(Relaxed) & ARMED != 0
    }

    /// Takes the bells that have rung, a bit for each.
    pub(crate) fn answer(&self) -> u64 {
        self.bells.fetch_and(ARMED, Site::BellHear.order(Acquire)) & !ARMED
    }

    /// Has the next ring wake the receiver. That must poll once more afterwards, for the bells rung before.
    pub(crate) fn arm(&self) {
        self.bells.fetch_or(ARMED, Relaxed);
    }

    pub(crate) fn core(&self) -> Option<u32> {
        self.core.0.load(Relaxed).checked_sub(1)
    }

    pub(crate) fn set_core(&self, core: u32) {
        if self.core() != Some(core) {
            self.core.0.store(core.wrapping_add(1), Relaxed);
        }
    }

    pub(crate) fn disarm(&self) {
        if self.is_armed() {
            self.bells.fetch_and(!ARMED, Relaxed);
        }
    }
}
