//! The handshake between a lock's owner and any other thread.
//!
//! The owner says that it is inside and then reads `gate`; the other closes `gate` and then looks inside. That needs a fence
//! on both sides, and `membarrier` lets the other thread run the owner's for it.

use crate::hint::unlikely;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sys::sync::{
    AtomicU32, AtomicUsize, Isolated, Site, fence, heavy_barrier, is_weakened, light_barrier, yield_now,
};
use crate::sys::thread_id::ThreadId;

use super::{IfHeld, LockError};

/// The holder of the mutex is inside, or about to be.
const CLOSED: u32 = 1;
/// `membarrier` is not available, or not yet, so the owner runs a real fence.
const FENCED: u32 = 2;
/// A holder panicked, and may have left the value half changed.
const POISONED: u32 = 4;
/// `membarrier` has been refused after all, so [`FENCED`] stays.
const REFUSED: u32 = 8;
/// The thread has lost the bias. Only it can clear this.
const REVOKED: u32 = 16;
/// No data call has come yet. This sends the maker's first one to the mutex, where it is noticed.
const UNCLAIMED: u32 = 32;

/// No thread has this id.
const INSIDE: usize = 0;

/// One thread's way past the mutex of one lock.
///
/// A thread may find that it is the owner, lose its core, and step inside long after it has lost the bias. So a seat
/// is never given to another thread, and never freed before its lock.
pub(super) struct Seat {
    pub thread: ThreadId,
    /// This holds the flags above. While it is 0, the thread may enter with no more ado. Only the holder of the mutex
    /// changes it, but for [`POISONED`].
    gate: AtomicU32,
    /// This is [`INSIDE`] while the thread holds the lock or is about to look at the gate, and otherwise its id. So one
    /// test keeps out both other threads and a second call of its own. It has its own cache line, so that other threads
    /// can ask whose seat this is without slowing the owner.
    outside: Isolated<AtomicUsize>,
}

/// These are for the seat's own thread.
impl Seat {
    /// Makes the seat of a new lock.
    pub(super) fn first() -> Self {
        Self::with_gate(FENCED | UNCLAIMED)
    }

    /// Makes a seat for [`Self::take_over_from`].
    pub(super) fn spare() -> Self {
        Self::with_gate(REVOKED)
    }

    fn with_gate(gate: u32) -> Self {
        let thread = ThreadId::current();
        Self { thread, gate: AtomicU32::new(gate), outside: Isolated(AtomicUsize::new(thread.to_bits())) }
    }

    /// Any thread may try this. A callback or a signal handler of the seat's own does not get in a second time.
    #[inline(always)]
    pub(super) fn enter_at_once(&self) -> bool {
        if self.outside.0.load(Relaxed) != ThreadId::current().to_bits() {
            unlikely();
            return false;
        }
        self.outside.0.store(INSIDE, Relaxed);
        light_barrier();
        self.stay_unless(u32::MAX)
    }

    /// The thread must not be inside.
    pub(super) fn enter_with_fence(&self) -> bool {
        const OBSTACLES: u32 = !(FENCED | REFUSED);
        if self.has(OBSTACLES) {
            return false;
        }
        self.outside.0.store(INSIDE, Relaxed);
        if !is_weakened(Site::LockFence) {
            fence(SeqCst);
        }
        self.stay_unless(OBSTACLES)
    }

    #[inline(always)]
    fn stay_unless(&self, obstacles: u32) -> bool {
        let is_open = self.gate.load(Site::LockEnter.order(Acquire)) & obstacles == 0;
        if !is_open {
            unlikely();
            self.leave();
        }
        is_open
    }

    /// Opens the gate and enters. The caller holds the mutex, and `previous` is this seat or has been revoked.
    pub(super) fn take_over_from(&self, previous: &Self) {
        self.outside.0.store(INSIDE, Relaxed);
        self.gate.store(previous.gate.load(Relaxed) & (FENCED | REFUSED), Relaxed);
    }

    #[inline(always)]
    pub(super) fn leave(&self) {
        self.outside.0.store(self.thread.to_bits(), Site::LockLeave.order(Release));
    }
}

/// These are for the holder of the mutex.
impl Seat {
    /// Keeps the seat's thread out until [`Self::reopen`], and checks that it has left.
    pub(super) fn close(&self, if_held: IfHeld) -> Result<(), LockError> {
        match self.gate.fetch_or(CLOSED, Relaxed) & FENCED {
            _ if self.is_callers() || is_weakened(Site::LockBarrier) => {}
            0 if heavy_barrier() => {}
            0 => _ = self.gate.fetch_or(FENCED | REFUSED, SeqCst),
            _ => fence(SeqCst),
        }
        while self.outside.0.load(Site::LockObserve.order(Acquire)) == INSIDE {
            if if_held == IfHeld::GiveUp {
                return Err(LockError::Busy);
            }
            yield_now();
        }
        self.check_poison()
    }

    pub(super) fn reopen(&self) {
        self.gate.fetch_and(!CLOSED, Site::LockReopen.order(Release));
    }

    /// Keeps the seat's thread out until it takes over again.
    pub(super) fn revoke(&self, if_held: IfHeld) -> Result<(), LockError> {
        self.close(if_held).inspect_err(|_| self.reopen())?;
        self.gate.fetch_or(REVOKED, Relaxed);
        Ok(())
    }

    pub(super) fn drop_fence(&self) {
        self.gate.fetch_and(!FENCED, SeqCst);
    }
}

impl Seat {
    #[inline(always)]
    pub(super) fn is_callers(&self) -> bool {
        self.thread == ThreadId::current()
    }

    #[inline(always)]
    pub(super) fn is_revoked(&self) -> bool {
        self.has(REVOKED)
    }

    pub(super) fn is_unclaimed(&self) -> bool {
        self.has(UNCLAIMED)
    }

    /// For any thread but the seat's own, this is only a hint.
    pub(super) fn is_occupied(&self) -> bool {
        !self.is_revoked() && self.outside.0.load(Relaxed) == INSIDE
    }

    pub(super) fn may_drop_fence(&self) -> bool {
        self.gate.load(Relaxed) & (FENCED | REFUSED) == FENCED
    }

    /// The caller holds the lock, by either way. The gate never opens again, so anyone may show its thread as outside.
    pub(super) fn poison(&self) {
        self.gate.fetch_or(POISONED, SeqCst);
        self.outside.0.store(self.thread.to_bits(), Release);
    }

    pub(super) fn check_poison(&self) -> Result<(), LockError> {
        if self.has(POISONED) { Err(LockError::Poisoned) } else { Ok(()) }
    }

    #[inline(always)]
    fn has(&self, flags: u32) -> bool {
        self.gate.load(Relaxed) & flags != 0
    }
}
