//! A completion queue. The holder of an engine's lock produces; readers need no lock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, PoisonError};

use crate::error::Failure;
use crate::sys::signal::Signal;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::transport::name::Name;

use super::ring::GrowingRing;
use super::{Completion, Flags};

/// The entry of an operation that has failed.
#[derive(Clone, Debug)]
pub struct Failed {
    pub completion: Completion,
    /// So many bytes did not fit the receive.
    pub overflow: u64,
    pub failure: Failure,
    /// It is given with [`Fault::UnknownSender`](crate::error::Fault::UnknownSender).
    pub sender: Option<Box<Name>>,
}

impl Failed {
    pub fn new(completion: Completion, failure: Failure) -> Self {
        Self { completion, overflow: 0, failure, sender: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    Entries(usize),
    Empty,
    /// [`CompletionQueue::read_failure`] must take the next entry.
    FailureNext,
}

/// How many threads may read a queue at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readers {
    One,
    Many,
}

/// Completions in the order in which they came, failures included. It grows instead of overrunning.
///
/// Bind it to an endpoint, poll the domain, and call [`Self::read`]. When that says that a failure is next,
/// [`Self::read_failure`] takes it.
pub struct CompletionQueue {
    ring: GrowingRing<7>,
    /// These are the details of the entries marked [`Flags::FAILED`], in their order. Where there are many
    /// producers, its mutex also gives them their turns at the ring.
    failures: Mutex<VecDeque<Failed>>,
    has_many_producers: AtomicBool,
    /// It is twice the number of interruptions, plus one while the last has ended no read.
    interruptions: AtomicU64,
    pub signal: Arc<Signal>,
}

#[inline(always)]
fn is_failure(entry: &[u64; 7]) -> bool {
    entry[1] & u64::from(Flags::FAILED.bits()) != 0
}

#[inline(always)]
fn entry_of(completion: &Completion) -> [u64; 7] {
    let &Completion { context, flags, len, buffer, data, tag, source } = completion;
    [context, flags.bits().into(), len, buffer, data, tag, source]
}

impl CompletionQueue {
    /// Each entry fires `signal`.
    pub fn new(readers: Readers, signal: Arc<Signal>) -> Self {
        let ring = GrowingRing::new(readers == Readers::Many);
        Self {
            ring,
            failures: Mutex::default(),
            has_many_producers: false.into(),
            interruptions: 0.into(),
            signal,
        }
    }

    /// Lets several threads push at once from now on. The caller holds the lock of the only engine that has pushed, and
    /// no other has the queue yet.
    pub(crate) fn allow_many_producers(&self) {
        self.has_many_producers.store(true, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn push(&self, completion: Completion) {
        // Each branch makes its own entry, so that only the call's goes by way of the stack.
        if self.has_many_producers.load(Relaxed) {
            self.push_in_turn(entry_of(&completion));
        } else {
            self.ring.push(entry_of(&completion));
        }
        self.signal.notify();
    }

    #[cold]
    #[inline(never)]
    fn push_in_turn(&self, entry: [u64; 7]) {
        let _turn = self.failures();
        self.ring.push(entry);
    }

    pub(crate) fn push_failure(&self, failed: Failed) {
        let mut failures = self.failures();
        failures.push_back(failed);
        self.ring.push(entry_of(&Completion::bare(0, Flags::FAILED)));
        drop(failures);
        self.signal.notify();
    }

    #[inline(always)]
    pub fn waiting(&self) -> usize {
        self.ring.len()
    }

    /// Gives `put` up to `most` successes with their index. It may be given an index again, which replaces the entry.
    #[inline(always)]
    pub fn read(&self, most: usize, mut put: impl FnMut(usize, Completion)) -> Read {
        let mut stopped_at = None;
        let taken = self.ring.pop(
            most,
            #[inline(always)]
            |index, entry| {
                stopped_at = is_failure(&entry).then_some(index);
                let [context, flags, len, buffer, data, tag, source] = entry;
                let flags = Flags::from_bits_retain(flags as u32);
                if stopped_at.is_none() {
                    put(index, Completion { context, flags, len, buffer, data, tag, source });
                }
                stopped_at.is_none()
            },
        );
        match (taken, stopped_at) {
            (0, Some(0)) => Read::FailureNext,
            (0, _) => Read::Empty,
            _ => Read::Entries(taken),
        }
    }

    /// Takes the next entry, if it is a failure.
    pub fn read_failure(&self) -> Option<Failed> {
        let mut failures = self.failures();
        (self.ring.pop(1, |_, entry| is_failure(&entry)) == 1).then(|| failures.pop_front()).flatten()
    }

    /// Ends the blocking reads under way, or else the next.
    pub fn interrupt(&self) {
        _ = self.interruptions.fetch_update(Relaxed, Relaxed, |count| Some((count | 1) + 2));
        self.signal.wake();
    }

    /// Returns a test of whether a blocking read that starts now has been interrupted.
    pub fn interruption(&self) -> impl Fn() -> bool {
        let start = self.interruptions.load(Relaxed) & !1;
        move || {
            let is_interrupted = self.interruptions.load(Relaxed) != start;
            if is_interrupted {
                self.interruptions.fetch_and(!1, Relaxed);
            }
            is_interrupted
        }
    }

    fn failures(&self) -> MutexGuard<'_, VecDeque<Failed>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
