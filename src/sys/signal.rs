//! Wakes threads that wait for a completion, at the cost of one load when none does.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Doing, Result};

use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{Futex, Site};

/// This bit of the futex word says that a thread may be waiting. The other bits count wake-ups.
const ARMED: u32 = 1;

/// Wakes the threads that wait for a queue or a counter.
///
/// A waiter calls [`Self::arm`], takes and leaves the lock that producers hold, checks its condition, and only then
/// calls [`Self::wait`]. A producer calls [`Self::notify`] under that lock. The lock orders the arming before the check
/// of any later producer.
#[derive(Debug, Default)]
pub struct Signal {
    futex: Futex,
    /// An application that waits in its own event loop polls this descriptor.
    descriptor: Option<OwnedFd>,
    /// Where the host refuses an `eventfd`, the descriptor is a pipe and this is its writing end.
    pipe: Option<OwnedFd>,
}

/// The futex word as it was when the signal was armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Armed(u32);

impl Signal {
    pub fn with_descriptor() -> Result<Self> {
        let (descriptor, pipe) = match eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK) {
            Ok(descriptor) => (descriptor, None),
            Err(_) => pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
                .map(|(reader, writer)| (reader, Some(writer)))
                .doing("open a wait descriptor")?,
        };
        Ok(Self { futex: Futex::default(), descriptor: Some(descriptor), pipe })
    }

    /// Returns a descriptor that is readable from a wake-up until the next [`Self::arm_descriptor`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    pub fn arm_descriptor(&self) {
        // One read empties an `eventfd`, but a pipe keeps every wake-up.
        let mut room = [0; 64];
        while self.descriptor().is_some_and(|descriptor| rustix::io::read(descriptor, &mut room) == Ok(64)) {}
        self.arm();
    }

    pub fn arm(&self) -> Armed {
        Armed(self.futex.word.fetch_or(ARMED, Site::SignalArm.order(Acquire)) | ARMED)
    }

    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.futex.word.load(Relaxed) & ARMED != 0
    }

    /// Sleeps until there has been a wake-up since `armed`, or until the timeout. It may also return for no reason. It
    /// returns true if a Unix signal has interrupted it.
    pub fn wait(&self, armed: Armed, timeout: Option<Duration>) -> bool {
        self.futex.wait(armed.0, timeout)
    }

    /// Wakes the waiters, if there may be any. The caller holds the lock.
    #[inline(always)]
    pub fn notify(&self) {
        if self.is_armed() {
            self.wake();
        }
    }

    /// Wakes the waiters. Any thread may call this, with or without the lock.
    #[cold]
    pub fn wake(&self) {
        let disarm = |word: u32| Some((word | ARMED).wrapping_add(1));
        _ = self.futex.word.fetch_update(Site::SignalWake.order(Release), Relaxed, disarm);
        self.futex.wake_all();
        if let Some(writer) = self.pipe.as_ref().or(self.descriptor.as_ref()) {
            _ = rustix::io::write(writer, &1u64.to_ne_bytes());
        }
    }
}
