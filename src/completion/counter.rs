//! A count of completions.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sys::signal::Signal;
use crate::sys::sync::{AtomicU64, fence};

/// How an operation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    Failure,
}

/// Counts successes and failures apart. Only the holder of an engine's lock changes it; anyone may read it.
#[derive(Debug)]
pub struct Counter {
    /// They are indexed by [`Outcome`].
    counts: [AtomicU64; 2],
    rewinds: AtomicU64,
    has_many_producers: AtomicBool,
    signal: Arc<Signal>,
}

impl Counter {
    /// Each change fires `signal`.
    pub fn new(signal: Arc<Signal>) -> Self {
        Self { counts: Default::default(), rewinds: 0.into(), has_many_producers: false.into(), signal }
    }

    /// Lets several threads change it at once from now on. The caller holds the lock of the only engine that has
    /// changed it, and no other has the counter yet.
    pub(crate) fn allow_many_producers(&self) {
        self.has_many_producers.store(true, Relaxed);
    }

    pub(crate) fn has_many_producers(&self) -> bool {
        self.has_many_producers.load(Relaxed)
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.counts[outcome as usize].load(Acquire)
    }

    pub fn successes(&self) -> u64 {
        self.count(Outcome::Success)
    }

    pub fn failures(&self) -> u64 {
        self.count(Outcome::Failure)
    }

    /// Returns a number that rises whenever the application lowers a count. After that, a count that equals an earlier
    /// one may be news.
    pub fn rewinds(&self) -> u64 {
        self.rewinds.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add_one(&self, outcome: Outcome) {
        let count = &self.counts[outcome as usize];
        if self.has_many_producers.load(Relaxed) {
            add_one_atomically(count);
        } else {
            count.store(count.load(Relaxed).wrapping_add(1), Release);
        }
        self.signal.notify();
    }

    /// It calls `change` again if another producer gets in between.
    pub(crate) fn update(&self, outcome: Outcome, change: impl Fn(u64) -> u64) {
        _ = self.counts[outcome as usize].fetch_update(Release, Relaxed, |old| {
            let new = change(old);
            // Whoever sees the lower count must also see the rewind.
            if new < old {
                self.rewinds.fetch_add(1, Relaxed);
            }
            Some(new)
        });
        self.signal.notify();
    }
}

#[cold]
#[inline(never)]
fn add_one_atomically(count: &AtomicU64) {
    count.fetch_add(1, Release);
    // A waiter need not take this producer's lock, so the count must be there before the signal is looked at.
    fence(SeqCst);
}
