//! A lock that is biased to one thread, which then pays no atomic read-modify-write and no fence.
//!
//! That thread is the *owner*. A *data call* is one that is worth a bias, such as a send or a poll. Any other is a
//! *visit*, such as a control call or the helper thread's.

mod bias;
mod seat;
#[cfg(all(test, not(loom)))]
mod tests;

use crate::error::Error;

use super::sync::UnsafeCell;
use bias::{Bias, Claim, Guard};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockError {
    Busy,
    Poisoned,
}

/// This is for the calls that wait for the lock, which find it busy only if their own thread holds it.
impl From<LockError> for Error {
    #[cold]
    fn from(error: LockError) -> Self {
        Self::BadState(match error {
            LockError::Busy => "this call has interrupted another on the same domain or port",
            LockError::Poisoned => {
                "an internal error, printed earlier, has made this domain or port unusable"
            }
        })
    }
}

/// A mutex that is biased to the thread which uses it, while only one does.
///
/// Any thread may call any method. Each runs a closure on the value, and a panic in one poisons the lock for good. It
/// is not re-entrant: a nested call fails or waits for ever.
///
/// The thread that makes it is the owner until the first data call, whose thread takes over. A data call by any other
/// ends the bias, for one `membarrier`. All then take the mutex, until one has made [`bias::CALLS_TO_EARN_BIAS`] data
/// calls in a row.
pub(crate) struct Lock<T> {
    bias: Bias,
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
struct Unwinding<'a>(&'a Bias);

impl Drop for Unwinding<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.seat().poison();
    }
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { bias: Bias::to_caller(), value: UnsafeCell::new(value) }
    }

    /// Whether the lock is biased to this thread, even if it needs a fence or has a visitor. That can end at any time.
    #[inline(always)]
    pub(crate) fn is_owned_by_caller(&self) -> bool {
        self.bias.is_callers()
    }

    /// Spares all owners their fence from now on. The process must have registered for `membarrier`.
    pub(crate) fn drop_fence(&self) {
        self.bias.drop_fence();
    }

    /// Takes the lock for a data call.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.enter_with(IfHeld::Wait, Claim::OnceEarned, work)
    }

    /// As [`Self::enter`], but it returns `None` unless the caller is the owner and its gate is open. With no slow path
    /// in it, the fast path's `work` is compiled without a call or a guard around it. Other threads write nothing that
    /// the owner reads.
    #[inline(always)]
    pub(crate) fn enter_at_once<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !self.bias.enter_at_once() {
            return None;
        }
        // SAFETY: past the open gate no other thread is inside.
        let result = unsafe { self.run(work) };
        self.bias.leave();
        Some(result)
    }

    /// As [`Self::enter`], but gives up if the lock is held. The owner still waits, since a visitor soon leaves.
    #[inline(always)]
    pub(crate) fn try_enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.enter_with(IfHeld::GiveUp, Claim::OnceEarned, work)
    }

    /// Gives up if the lock is held, and otherwise makes the caller the owner at once. If the lock has had
    /// [`bias::MOST_SEATS`] other owners, `work` still runs, and the lock is left without one.
    pub(crate) fn try_adopt<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.enter_with(IfHeld::GiveUp, Claim::AtOnce, work)
    }

    #[inline(always)]
    fn enter_with<R>(
        &self,
        if_held: IfHeld,
        claim: Claim,
        work: impl FnOnce(&mut T) -> R,
    ) -> Result<R, LockError> {
        let guard: Option<Guard<'_>> =
            if self.bias.enter_at_once() { None } else { self.bias.enter(if_held, claim)? };
        // SAFETY: either the caller is the owner and inside, or it holds the mutex and there is no owner.
        let result = unsafe { self.run(work) };
        match guard {
            None => self.bias.leave(),
            Some(guard) => self.bias.leave_and_unlock(guard),
        }
        Ok(result)
    }

    /// Takes the lock and leaves its bias alone. If another thread is the owner, that costs a system call.
    pub(crate) fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.visit_with(IfHeld::Wait, work)
    }

    /// As [`Self::visit`], but gives up if the lock is held or waited for.
    pub(crate) fn try_visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        self.visit_with(IfHeld::GiveUp, work)
    }

    fn visit_with<R>(&self, if_held: IfHeld, work: impl FnOnce(&mut T) -> R) -> Result<R, LockError> {
        // SAFETY: the mutex keeps other threads out, and the closed gate the owner.
        self.bias.visit(if_held, || unsafe { self.run(work) })
    }

    /// # Safety
    /// The caller holds the lock.
    #[inline(always)]
    unsafe fn run<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let unwinding = Unwinding(&self.bias);
        // SAFETY: the lock is held.
        let result = self.value.with_mut(|value| work(unsafe { &mut *value }));
        std::mem::forget(unwinding);
        result
    }
}
