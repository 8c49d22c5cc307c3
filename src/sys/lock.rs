//! A lock that can be biased to one side, which then pays no atomic read-modify-write and no fence.
//!
//! The *owner* is the application, whose calls never overlap. A *visitor* is any other thread, such as the helper
//! thread. The owner sets `inside` and then reads `gate`; a visitor closes `gate` and then reads `inside`. That needs a
//! fence on both sides, and `membarrier` lets the visitor run the owner's for it.

use std::sync::TryLockError;

use crate::error::Error;

use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{
    AtomicBool, AtomicU32, Mutex, Site, UnsafeCell, fence, heavy_barrier, is_weakened, light_barrier,
    yield_now,
};

/// A visitor is inside, or about to be.
const CLOSED: u32 = 1;
/// `membarrier` is not available, or not yet, so the owner runs a real fence.
const FENCED: u32 = 2;
/// A holder panicked, and may have left the value half changed.
const POISONED: u32 = 4;
/// `membarrier` has been refused after all, so [`FENCED`] stays.
const REFUSED: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockError {
    Busy,
    Poisoned,
}

/// This is for the calls that wait for the lock, which fail only if it is poisoned.
impl From<LockError> for Error {
    #[cold]
    fn from(_: LockError) -> Self {
        Self::BadState("an internal error, printed earlier, has made this domain or port unusable")
    }
}

/// The promise that calls of [`Lock::enter`] and [`Lock::try_enter`] never overlap.
#[derive(Debug)]
pub struct Serialized(());

impl Serialized {
    /// # Safety
    /// The caller keeps that promise for the lock that this is given to.
    pub unsafe fn promise() -> Self {
        Self(())
    }

    /// Loom reports a broken promise as a race, before the value is touched.
    #[cfg(loom)]
    pub fn checked_by_loom() -> Self {
        Self(())
    }
}

/// A mutex that can be biased to its owner.
///
/// The application calls [`Self::enter`], and any other thread [`Self::visit`]. Each runs a closure on the value. The
/// lock is not re-entrant, and a panic in a closure poisons it for good. Without a bias it is a plain mutex.
pub(crate) struct Lock<T> {
    biased: bool,
    /// The owner holds the lock, or is about to look at the gate.
    inside: AtomicBool,
    /// This holds the flags above. While it is 0, the owner may enter with no more ado.
    gate: AtomicU32,
    /// This counts the threads blocked on `visitors`, which [`Lock::try_visit`] must not overtake for ever.
    queued: AtomicU32,
    visitors: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

/// What a call does if another thread holds the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfHeld {
    GiveUp,
    Wait,
}

/// A guard that poisons the lock if it is dropped, as it is only by a panic.
struct Unwinding<'a, T>(&'a Lock<T>);

impl<T> Drop for Unwinding<'_, T> {
    #[cold]
    fn drop(&mut self) {
        self.0.gate.fetch_or(POISONED, SeqCst);
        self.0.inside.store(false, Release);
    }
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T, bias: Option<Serialized>) -> Self {
        Self {
            biased: bias.is_some(),
            inside: AtomicBool::new(false),
            gate: AtomicU32::new(FENCED),
            queued: AtomicU32::new(0),
            visitors: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn is_biased(&self) -> bool {
        self.biased
    }

    /// Spares the owner its fence from now on. The process must have registered for `membarrier`.
    pub(crate) fn drop_fence(&self) {
        // The flag is cleared under the mutex, so that no visitor is relying on the owner's fence just now.
        let may_drop = || self.gate.load(Relaxed) & (FENCED | REFUSED) == FENCED;
        if may_drop()
            && let Ok(_visiting) = self.visitors.try_lock()
            && may_drop()
        {
            self.gate.fetch_and(!FENCED, SeqCst);
        }
    }

    /// Takes the lock as its owner. If there is no bias, any thread may call this.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.enter_with(IfHeld::Wait, work)
    }

    /// As [`Self::enter`], but it returns `None` unless the lock is biased and its gate is open. With no slow path in
    /// it, the fast path's `work` is compiled without a call or a guard around it.
    #[inline(always)]
    pub(crate) fn enter_at_once<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !self.biased {
            return None;
        }
        // SAFETY: past the open gate no visitor is inside.
        let result = self.finds_gate_open().then(
            #[inline(always)]
            || unsafe { self.run(work) },
        );
        self.inside.store(false, Site::LockLeave.order(Release));
        result
    }

    /// As [`Self::enter`], but without a bias it gives up if another thread holds the lock. An owner still waits, since
    /// a visitor soon leaves.
    #[inline(always)]
    pub(crate) fn try_enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.enter_with(if self.biased { IfHeld::Wait } else { IfHeld::GiveUp }, work)
    }

    #[inline(always)]
    fn enter_with<R>(&self, if_held: IfHeld, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        let guard = if self.biased && (self.finds_gate_open() || self.pass_gate_with_fence()) {
            None
        } else {
            Some(self.lock_visitors(if_held)?)
        };
        // SAFETY: past the gate no visitor is inside. Holding the mutex no visitor is either, and no other owner.
        let result = unsafe { self.run(work) };
        match guard {
            None => self.inside.store(false, Site::LockLeave.order(Release)),
            Some(guard) => drop(guard),
        }
        Ok(result)
    }

    #[inline(always)]
    fn finds_gate_open(&self) -> bool {
        self.inside.store(true, Relaxed);
        light_barrier();
        self.gate.load(Site::LockEnter.order(Acquire)) == 0
    }

    #[cold]
    fn pass_gate_with_fence(&self) -> bool {
        if !is_weakened(Site::LockFence) {
            fence(SeqCst);
        }
        let open = self.gate.load(Site::LockEnter.order(Acquire)) & !(FENCED | REFUSED) == 0;
        if !open {
            self.inside.store(false, Site::LockLeave.order(Release));
        }
        open
    }

    /// Takes the lock from any thread, at any time. On a biased lock that costs a system call.
    pub(crate) fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.visit_with(IfHeld::Wait, work)
    }

    /// As [`Self::visit`], but gives up if the lock is held or waited for.
    pub(crate) fn try_visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        if self.queued.load(Relaxed) != 0 || self.inside.load(Relaxed) {
            return Err(LockError::Busy);
        }
        self.visit_with(IfHeld::GiveUp, work)
    }

    fn visit_with<R>(&self, if_held: IfHeld, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        let _visiting = self.lock_visitors(if_held)?;
        // SAFETY: the mutex keeps other visitors out, and the closed gate the owner.
        let result = self.close_gate(if_held).map(|()| unsafe { self.run(work) });
        self.gate.fetch_and(!CLOSED, Site::LockReopen.order(Release));
        result
    }

    /// Keeps the owner out, and checks that it has left. The caller holds `visitors`.
    fn close_gate(&self, if_held: IfHeld) -> Result<(), LockError> {
        if !self.biased {
            return Ok(());
        }
        match self.gate.fetch_or(CLOSED, Relaxed) & FENCED {
            _ if is_weakened(Site::LockBarrier) => {}
            0 if heavy_barrier() => {}
            0 => _ = self.gate.fetch_or(FENCED | REFUSED, SeqCst),
            _ => fence(SeqCst),
        }
        while self.inside.load(Site::LockObserve.order(Acquire)) {
            if if_held == IfHeld::GiveUp {
                return Err(LockError::Busy);
            }
            yield_now();
        }
        self.check_poison()
    }

    #[inline(never)]
    fn lock_visitors(&self, if_held: IfHeld) -> Result<impl Sized, LockError> {
        let guard = match self.visitors.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(_)) => return Err(LockError::Poisoned),
            Err(TryLockError::WouldBlock) if if_held == IfHeld::GiveUp => return Err(LockError::Busy),
            Err(TryLockError::WouldBlock) => {
                self.queued.fetch_add(1, Relaxed);
                let guard = self.visitors.lock();
                self.queued.fetch_sub(1, Relaxed);
                guard.map_err(|_| LockError::Poisoned)?
            }
        };
        self.check_poison().map(|()| guard)
    }

    fn check_poison(&self) -> Result<(), LockError> {
        if self.gate.load(Relaxed) & POISONED == 0 { Ok(()) } else { Err(LockError::Poisoned) }
    }

    /// # Safety
    /// The caller holds the lock.
    #[inline(always)]
    unsafe fn run<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let unwinding = Unwinding(self);
        // SAFETY: the lock is held.
        let result = self.value.with_mut(|value| work(unsafe { &mut *value }));
        std::mem::forget(unwinding);
        result
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn a_panic_poisons_both_ways_in() {
        // SAFETY: one thread uses the lock.
        for bias in [None, Some(unsafe { Serialized::promise() })] {
            let lock = Lock::new((), bias);
            assert!(catch_unwind(AssertUnwindSafe(|| lock.enter(|()| panic!("on purpose")))).is_err());
            assert_eq!(lock.enter(|()| ()), Err(LockError::Poisoned));
            assert_eq!(lock.visit(|()| ()), Err(LockError::Poisoned));
        }
    }
}
