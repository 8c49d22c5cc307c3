//! Which thread a lock is biased to, and the mutex that all others take.

use std::sync::{Arc, TryLockError};

use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicPtr, AtomicU32, Isolated, Mutex, MutexGuard, Site};
use crate::sys::thread_id::ThreadId;

use super::seat::Seat;
use super::{IfHeld, LockError};

/// So many data calls in a row earn a thread the bias. Their mutex costs more than the `membarrier` that may end it.
pub(super) const CALLS_TO_EARN_BIAS: u32 = if cfg!(loom) { 2 } else { 1024 };
/// Further threads always take the mutex. Few programs get here, since a new thread often has the id of an ended one.
pub(super) const MOST_SEATS: usize = 256;

/// When a data call by a thread that is not the owner takes the bias.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    OnceEarned,
    AtOnce,
}

/// What the mutex guards.
pub(super) struct History {
    /// Each thread that has been the owner has one. An `Arc`, unlike a `Box`, may move while pointers to it are in use.
    seats: Vec<Arc<Seat>>,
    last_caller: ThreadId,
    calls_in_a_row: u32,
}

impl History {
    /// Counts a data call, and returns whether it has earned the bias.
    fn count_call(&mut self) -> bool {
        let caller = ThreadId::current();
        let earlier = if caller == self.last_caller { self.calls_in_a_row } else { 0 };
        (self.last_caller, self.calls_in_a_row) = (caller, (earlier + 1) % CALLS_TO_EARN_BIAS);
        self.calls_in_a_row == 0
    }

    fn callers_seat(&mut self) -> Option<&Arc<Seat>> {
        let index = self.seats.iter().position(|seat| seat.is_callers()).unwrap_or(self.seats.len());
        if index == self.seats.len() && index < MOST_SEATS {
            self.seats.push(Arc::new(Seat::spare()));
        }
        self.seats.get(index)
    }
}

pub(super) type Guard<'a> = MutexGuard<'a, History>;

/// A lock without its value.
pub(super) struct Bias {
    /// This is the owner's seat or, while there is no owner, the last one's. It changes only under the mutex, and only
    /// once that seat has been revoked.
    seat: Isolated<AtomicPtr<Seat>>,
    /// This counts the threads blocked on the mutex, which a visitor that only tries must not overtake for ever.
    queued: AtomicU32,
    mutex: Mutex<History>,
}

impl Bias {
    pub(super) fn to_caller() -> Self {
        let seat = Arc::new(Seat::first());
        Self {
            seat: Isolated(AtomicPtr::new(Arc::as_ptr(&seat).cast_mut())),
            queued: AtomicU32::new(0),
            mutex: Mutex::new(History { last_caller: seat.thread, calls_in_a_row: 0, seats: vec![seat] }),
        }
    }

    #[inline(always)]
    pub(super) fn seat(&self) -> &Seat {
        // SAFETY: it points to one of `History::seats`, which last as long as `self`.
        unsafe { &*self.seat.0.load(Site::LockFindSeat.order(Acquire)) }
    }

    #[inline(always)]
    pub(super) fn is_callers(&self) -> bool {
        let seat = self.seat();
        seat.is_callers() && !seat.is_revoked()
    }

    /// Returns true if the caller is the owner and has entered. It must then [`Self::leave`].
    #[inline(always)]
    pub(super) fn enter_at_once(&self) -> bool {
        self.seat().enter_at_once()
    }

    /// The seat cannot change while its thread is inside, so finding it again spares the work a register.
    #[inline(always)]
    pub(super) fn leave(&self) {
        // SAFETY: it points to one of `History::seats`, and to one that this thread has already used.
        unsafe { &*self.seat.0.load(Relaxed) }.leave();
    }

    /// Takes the lock for a data call. The caller must then [`Self::leave`], or with a guard
    /// [`Self::leave_and_unlock`].
    #[cold]
    #[inline(never)]
    pub(super) fn enter(&self, if_held: IfHeld, claim: Claim) -> Result<Option<Guard<'_>>, LockError> {
        self.check_vacancy(if_held)?;
        let seat = self.seat();
        if seat.is_callers() && seat.enter_with_fence() {
            return Ok(None);
        }
        // An owner waits even if it only tries, since a visitor soon leaves.
        let waits = claim == Claim::OnceEarned && self.is_callers();
        let mut history = self.lock_mutex(if waits { IfHeld::Wait } else { if_held })?;

        let seat = self.seat();
        let is_owner = self.is_callers();
        if !is_owner && !seat.is_revoked() {
            seat.revoke(if_held)?;
        }
        if (is_owner || claim == Claim::AtOnce || seat.is_unclaimed() || history.count_call())
            && let Some(own) = history.callers_seat()
        {
            own.take_over_from(seat);
            self.seat.0.store(Arc::as_ptr(own).cast_mut(), Site::LockOfferSeat.order(Release));
            history.calls_in_a_row = 0;
        }
        // An owner keeps the mutex too, so that the next visitor sleeps on it instead of spinning at a closed gate.
        Ok(Some(history))
    }

    #[inline(never)]
    pub(super) fn leave_and_unlock(&self, guard: Guard<'_>) {
        if self.is_callers() {
            self.leave();
        }
        drop(guard);
    }

    /// Runs `work` with the lock held, and leaves the bias as it is.
    pub(super) fn visit<R>(&self, if_held: IfHeld, work: impl FnOnce() -> R) -> Result<R, LockError> {
        if if_held == IfHeld::GiveUp && self.queued.load(Relaxed) != 0 {
            return Err(LockError::Busy);
        }
        self.check_vacancy(if_held)?;
        let _history = self.lock_mutex(if_held)?;
        let seat = self.seat();
        if seat.is_revoked() {
            return Ok(work());
        }
        let result = seat.close(if_held).map(|()| work());
        seat.reopen();
        result
    }

    pub(super) fn drop_fence(&self) {
        // The flag is cleared under the mutex, so that no visitor is relying on the owner's fence just now.
        if self.seat().may_drop_fence()
            && let Ok(_history) = self.mutex.try_lock()
            && self.seat().may_drop_fence()
        {
            self.seat().drop_fence();
        }
    }

    /// Spares a caller that only tries its `membarrier`, and an owner that is inside already an endless wait.
    fn check_vacancy(&self, if_held: IfHeld) -> Result<(), LockError> {
        let seat = self.seat();
        let cannot_wait = if_held == IfHeld::GiveUp || seat.is_callers();
        if cannot_wait && seat.is_occupied() { Err(LockError::Busy) } else { Ok(()) }
    }

    fn lock_mutex(&self, if_held: IfHeld) -> Result<Guard<'_>, LockError> {
        let guard = match self.mutex.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(_)) => return Err(LockError::Poisoned),
            Err(TryLockError::WouldBlock) if if_held == IfHeld::GiveUp => return Err(LockError::Busy),
            Err(TryLockError::WouldBlock) => {
                self.queued.fetch_add(1, Relaxed);
                let guard = self.mutex.lock();
                self.queued.fetch_sub(1, Relaxed);
                guard.map_err(|_| LockError::Poisoned)?
            }
        };
        self.seat().check_poison().map(|()| guard)
    }
}
