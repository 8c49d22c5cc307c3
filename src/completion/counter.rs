//! A count of completions.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::signal::Signal;

/// How an operation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    Failure,
}

/// Counts successes and failures apart. Only the holder of the domain's lock changes it; anyone may read it.
#[derive(Debug)]
pub struct Counter {
    /// They are indexed by [`Outcome`].
    counts: [AtomicU64; 2],
    rewinds: AtomicU64,
    signal: Arc<Signal>,
}

impl Counter {
    /// Each change fires `signal`.
    pub fn new(signal: Arc<Signal>) -> Self {
        Self { counts: Default::default(), rewinds: 0.into(), signal }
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

    /// Returns how often the application has lowered a count. After that, one that equals an earlier one may be news.
    pub fn rewinds(&self) -> u64 {
        self.rewinds.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add_one(&self, outcome: Outcome) {
        let count = &self.counts[outcome as usize];
        count.store(count.load(Relaxed).wrapping_add(1), Release);
        self.signal.notify();
    }

    pub(crate) fn update(&self, outcome: Outcome, change: impl FnOnce(u64) -> u64) {
        let count = &self.counts[outcome as usize];
        let old = count.load(Relaxed);
        let new = change(old);
        if new < old {
            self.rewinds.fetch_add(1, Relaxed);
        }
        count.store(new, Release);
        self.signal.notify();
    }
}
