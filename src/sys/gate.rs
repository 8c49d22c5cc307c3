//! How a process ends a peer's copying of its memory, without the peer's help.
//!
//! The kernel lets a peer copy any of our memory at any time. So the peer says in shared memory that it is about to, and
//! then looks whether it still may. We first say that it may not, and then look whether it is copying. At least one of
//! the two sees the other's word.

use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU64, Site, fence};

/// The guard of one process's memory against one peer. Each opening has a *pass*, which is a random number other than 0.
/// So neither a key from an earlier opening nor garbage is taken for the present one.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Gate {
    open_for: AtomicU64,
    pub(super) entered_with: AtomicU64,
}

fn fence_at(site: Site) {
    if site.order(SeqCst) == SeqCst {
        fence(SeqCst);
    }
}

impl Gate {
    /// The owner calls this before it tells the peer of any address.
    pub(crate) fn open(&self, pass: u64) {
        self.open_for.store(pass, Relaxed);
    }

    /// The owner's memory is its own again once [`Self::is_entered`] is false after this.
    pub(crate) fn close(&self, pass: u64) {
        _ = self.open_for.compare_exchange(pass, 0, Relaxed, Relaxed);
        fence_at(Site::GateClose);
    }

    pub(crate) fn is_entered(&self, pass: u64) -> bool {
        self.entered_with.load(Site::GateObserve.order(Acquire)) == pass
    }

    /// This is only a hint.
    pub(crate) fn is_empty(&self) -> bool {
        self.entered_with.load(Relaxed) == 0
    }

    /// Returns whether the peer may copy. Either way it must call [`Self::leave`].
    pub(crate) fn enter(&self, pass: u64) -> bool {
        self.entered_with.store(pass, Release);
        fence_at(Site::GateEnter);
        self.open_for.load(Relaxed) == pass
    }

    pub(crate) fn leave(&self) {
        self.entered_with.store(0, Site::GateLeave.order(Release));
    }
}
