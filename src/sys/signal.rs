//! Wakes threads that wait for a completion, at the cost of one load when none does.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Doing, Result};

use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{Futex, Site};

/// The word's lowest bit. The others count wake-ups.
const ARMED: u32 = 1;

/// A waiter arms the signal, takes and leaves the lock that producers hold, checks its condition, and only then
/// waits. The lock orders the arming before the check of any later producer.
#[derive(Debug, Default)]
pub struct Signal {
    futex: Futex,
    /// For an application that waits in its own event loop.
    descriptor: Option<OwnedFd>,
    /// The other end, where the host refuses an `eventfd` and the descriptor is a pipe.
    pipe: Option<OwnedFd>,
}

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

    /// Readable from a wake-up until the next [`Self::arm_descriptor`].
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

    /// Returns once there has been a wake-up since `armed`, or on timeout, or spuriously. True if a Unix signal
    /// has interrupted it.
    pub fn wait(&self, armed: Armed, timeout: Option<Duration>) -> bool {
        self.futex.wait(armed.0, timeout)
    }

    /// For a producer that holds the lock.
    #[inline(always)]
    pub fn notify(&self) {
        if self.is_armed() {
            self.wake();
        }
    }

    /// For any thread.
    #[cold]
    pub fn wake(&self) {
        let disarm = |word: u32| Some((word | ARMED).wrapping_add(1));
        _ = self.futex.word.fetch_update(Site::SignalWake.order(Release), Relaxed, disarm);
        self.futex.wake_all();
        self.pipe
            .as_ref()
            .or(self.descriptor.as_ref())
            .map(|writer| rustix::io::write(writer, &1u64.to_ne_bytes()));
    }
}
