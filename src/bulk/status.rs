//! What a connection, which the protocol owns, shares with the pool that opened it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::interface::Alert;
use super::route::MOST_ROUTES;

/// Only the holder of the shard's lock touches it.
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
    /// Either side is renewing or evicting it.
    pub must_drain: Flag,
    /// One of its ports is gone, its work is stuck while it drains, or the adapter has stopped one of its queue pairs.
    pub must_end: Flag,
    /// It has been used since the pool's last tick.
    pub was_used: Flag,
    /// Work that it has posted has yet to finish.
    pub has_work: Flag,
    /// Some work has finished since the pool's last tick.
    pub has_finished_work: Flag,
    /// The peer has a region's key, and its work on that leaves no trace here.
    pub has_unseen_use: Flag,
    /// For each route that it was opened with, this says whether the peer did not offer that one.
    pub is_queue_gone: [Flag; MOST_ROUTES],
}

impl Status {
    #[inline]
    pub(super) fn alert(&self) -> Option<Alert> {
        if self.must_end.get() { Some(Alert::End) } else { self.must_drain.get().then_some(Alert::Drain) }
    }
}
