//! What a connection, which the protocol owns, shares with the pool that opened it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Only the holder of the domain's lock touches it.
#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub(super) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(super) fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Status {
    /// The pool wants the connection ended, though nothing is wrong with it.
    pub is_retired: Flag,
    /// The adapter has stopped one of its queue pairs.
    pub has_failed: Flag,
}

impl Status {
    #[inline]
    pub(super) fn is_ending(&self) -> bool {
        self.is_retired.get() | self.has_failed.get()
    }
}
