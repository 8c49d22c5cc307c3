//! A count of completions. Only the holder of the domain's lock changes it; anyone may read it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::signal::Signal;

#[derive(Debug)]
pub struct Counter {
    /// Successes, then failures.
    counts: [AtomicU64; 2],
    pub signal: Arc<Signal>,
}

impl Counter {
    pub fn new(signal: Arc<Signal>) -> Self {
        Self { counts: Default::default(), signal }
    }

    pub fn successes(&self) -> u64 {
        self.counts[0].load(Acquire)
    }

    pub fn failures(&self) -> u64 {
        self.counts[1].load(Acquire)
    }

    #[inline]
    pub(crate) fn add_one(&self, failures: bool) {
        self.change(failures, |count| count.wrapping_add(1));
    }

    #[inline]
    pub(crate) fn change(&self, failures: bool, change: impl FnOnce(u64) -> u64) {
        let count = &self.counts[usize::from(failures)];
        count.store(change(count.load(Relaxed)), Release);
        self.signal.notify();
    }
}
