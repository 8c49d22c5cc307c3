//! The one switch between the real synchronisation primitives and loom's, so that the code that ships is the code
//! that is modelled.

#[cfg(loom)]
pub(crate) use model::*;
#[cfg(not(loom))]
pub(crate) use real::*;
pub(crate) use std::sync::atomic::Ordering;

use super::span::{Span, SpanMut, prefetch_for_write};

/// An ordering or a fence that a model can weaken, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    RingPublish,
    RingRead,
    RingRelease,
    RingReuse,
    BytesRelease,
    BytesReuse,
    BellRing,
    BellHear,
    GateClose,
    GateEnter,
    GateLeave,
    GateObserve,
    QueuePublish,
    QueueRead,
    QueueRelease,
    QueueReuse,
    QueueGrow,
    LockLeave,
    LockObserve,
    LockReopen,
    LockEnter,
    LockBarrier,
    LockFence,
    LockOfferSeat,
    LockFindSeat,
    SignalWake,
    SignalArm,
}

impl Site {
    /// Returns `ordering`, unless a model has weakened this site.
    #[inline(always)]
    pub(crate) fn order(self, ordering: Ordering) -> Ordering {
        if is_weakened(self) { Ordering::Relaxed } else { ordering }
    }
}

/// Bytes that threads or processes hand to each other under some atomic's protection.
#[repr(C)]
pub(crate) struct SharedBytes<const LEN: usize> {
    bytes: std::cell::UnsafeCell<[u8; LEN]>,
    #[cfg(loom)]
    lines: Vec<UnsafeCell<()>>,
}

// SAFETY: the bytes are reachable only through spans, which tolerate other writers.
unsafe impl<const LEN: usize> Sync for SharedBytes<LEN> {}

impl<const LEN: usize> Default for SharedBytes<LEN> {
    fn default() -> Self {
        Self {
            bytes: [0; LEN].into(),
            #[cfg(loom)]
            lines: (0..LEN.div_ceil(64)).map(|_| UnsafeCell::new(())).collect(),
        }
    }
}

impl<const LEN: usize> SharedBytes<LEN> {
    /// Returns the range for reading, or `None` if any of it lies outside.
    #[inline(always)]
    pub(crate) fn read(&self, offset: usize, len: usize) -> Option<Span<'_>> {
        (offset.checked_add(len)? <= LEN).then(|| {
            #[cfg(loom)]
            self.lines[offset / 64..(offset + len).div_ceil(64)].iter().for_each(|line| line.with(|_| ()));
            // SAFETY: the range lies inside the array.
            unsafe { Span::new(self.bytes.get().cast::<u8>().add(offset), len) }
        })
    }

    #[inline]
    pub(crate) fn prefetch_for_write(&self, offset: usize, len: usize) {
        (offset..offset + len)
            .step_by(64)
            .for_each(|at| prefetch_for_write(self.bytes.get().cast::<u8>().wrapping_add(at)));
    }

    /// Returns the range for writing, cut short where it leaves the array.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, len: usize) -> SpanMut<'_> {
        let end = offset.saturating_add(len).min(LEN);
        #[cfg(loom)]
        self.lines[offset / 64..end.div_ceil(64)].iter().for_each(|line| line.with_mut(|_| ()));
        // SAFETY: `end` lies inside the array, which no reference covers.
        unsafe { SpanMut::new(self.bytes.get().cast(), end) }.skip(offset)
    }
}

/// Keeps a value off its neighbours' cache lines, and off the line that is prefetched beside them.
///
/// This is part of the layout that processes share, so it cannot be crossbeam's `CachePadded`, which is not `repr(C)`
/// and may change its alignment in any release.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Isolated<T>(pub T);

#[cfg(not(loom))]
mod real {
    pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
    pub(crate) use std::sync::{Mutex, MutexGuard};
    pub(crate) use std::thread::yield_now;
    use std::time::Duration;

    use rustix::thread::{MembarrierCommand, futex, membarrier};

    #[inline(always)]
    pub(crate) fn is_weakened(_: super::Site) -> bool {
        false
    }

    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(value.into())
        }

        #[inline(always)]
        pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }

    /// Reads a word that only a `contended` reader may see being overwritten.
    #[inline(always)]
    pub(crate) fn load_word(word: &AtomicU64, _contended: bool) -> u64 {
        word.load(super::Ordering::Relaxed)
    }

    /// Acts as a full fence when paired with [`heavy_barrier`].
    #[inline(always)]
    pub(crate) fn light_barrier() {
        std::sync::atomic::compiler_fence(super::Ordering::SeqCst);
    }

    /// Runs a fence on every thread of the process, which must have registered for `membarrier`. It returns false if a
    /// filter installed since then refuses the call, and has then waited until the other threads' earlier stores show.
    pub(crate) fn heavy_barrier() -> bool {
        // A running core drains its stores within microseconds, and switching threads is a fence.
        const DRAIN_TIME: Duration = Duration::from_millis(20);
        let has_run = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        if !has_run {
            fence(super::Ordering::SeqCst);
            std::thread::sleep(DRAIN_TIME);
            fence(super::Ordering::SeqCst);
        }
        has_run
    }

    #[derive(Debug, Default)]
    pub(crate) struct Futex {
        pub word: AtomicU32,
    }

    impl Futex {
        /// Sleeps while the word equals `expected`. It may return early, and returns true if a Unix signal made it.
        pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) -> bool {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            futex::wait(&self.word, futex::Flags::PRIVATE, expected, timeout.as_ref())
                == Err(rustix::io::Errno::INTR)
        }

        pub(crate) fn wake_all(&self) {
            _ = futex::wake(&self.word, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
}

#[cfg(loom)]
mod model {
    use std::cell::Cell;
    use std::time::Duration;

    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
    pub(crate) use loom::sync::{Mutex, MutexGuard};
    pub(crate) use loom::thread::yield_now;

    use super::{Ordering, Site};

    std::thread_local! {
        /// Loom runs all of a model's threads on the test's own thread.
        pub static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
    }

    pub(crate) fn is_weakened(site: Site) -> bool {
        WEAKENED.get() == Some(site)
    }

    /// Loom never lets a load see a later store, as a weak processor may; it does report the race that allows it.
    pub(crate) fn load_word(word: &AtomicU64, contended: bool) -> u64 {
        // SAFETY: loom's atomics are simulated, and it panics on a racing store.
        if contended { word.load(Ordering::Relaxed) } else { unsafe { word.unsync_load() } }
    }

    loom::lazy_static! {
        static ref BARRIERS: AtomicU32 = AtomicU32::new(0);
    }

    /// Loom has no `membarrier`. One shared word orders the two barriers, and lends a plain fence nothing.
    pub(crate) fn light_barrier() {
        BARRIERS.fetch_add(1, Ordering::AcqRel);
    }

    pub(crate) fn heavy_barrier() -> bool {
        light_barrier();
        fence(Ordering::SeqCst);
        true
    }

    #[derive(Debug, Default)]
    pub(crate) struct Futex {
        pub word: AtomicU32,
    }

    impl Futex {
        /// Spins, so that the model lends no ordering that a futex does not promise.
        pub(crate) fn wait(&self, expected: u32, _: Option<Duration>) -> bool {
            while self.word.load(Ordering::Relaxed) == expected {
                yield_now();
            }
            false
        }

        pub(crate) fn wake_all(&self) {}
    }
}
