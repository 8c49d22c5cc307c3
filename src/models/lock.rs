//! The lock admits one thread at a time, and each sees the work of the last. Loom reports any overlap as a race.

use std::sync::Arc;

use crate::sys::lock::{Lock, LockError};
use crate::sys::sync::light_barrier;

use super::{explore, explore_reaching, spawn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Unbiased,
    Fenced,
    Membarrier,
}

impl Mode {
    /// Makes a lock whose owner, if it has one, is the calling thread.
    pub(super) fn lock<T: 'static>(self, value: T) -> Arc<Lock<T>> {
        // The first barrier creates the state that they share, which would order the threads if one of them did it.
        light_barrier();
        let lock = Arc::new(Lock::new(value));
        if self != Self::Fenced {
            lock.drop_fence();
        }
        lock.enter(|_| ()).unwrap();
        if self == Self::Unbiased {
            spawn(&lock, |lock| lock.enter(|_| ()).unwrap()).join().unwrap();
        }
        lock
    }
}

/// One thread's use of the lock, which returns how often it got in.
type Role = fn(&Lock<u32>) -> u32;

fn count(entries: &mut u32) -> u32 {
    *entries += 1;
    1
}

fn unless_busy(result: Result<u32, LockError>) -> u32 {
    assert_ne!(result, Err(LockError::Poisoned));
    result.unwrap_or(0)
}

const ENTER: Role = |lock| lock.enter(count).unwrap();
const ENTER_TWICE: Role = |lock| ENTER(lock) + ENTER(lock);
const ENTER_AT_ONCE: Role = |lock| lock.enter_at_once(count).unwrap_or(0);
const TRY_ENTER: Role = |lock| unless_busy(lock.try_enter(count));
const TRY_ADOPT: Role = |lock| unless_busy(lock.try_adopt(count));
/// Under loom two calls in a row earn the bias, so the third can use it.
const EARN_BIAS: Role = |lock| ENTER_TWICE(lock) + ENTER_AT_ONCE(lock);
const VISIT: Role = |lock| lock.visit(count).unwrap();
const TRY_VISIT: Role = |lock| unless_busy(lock.try_visit(count));
const DROP_FENCE: Role = |lock| {
    lock.drop_fence();
    0
};

/// Returns how often the threads got in. The first role is that of the owner, or of the last one.
fn contend(mode: Mode, roles: &[Role]) -> u32 {
    let lock = mode.lock(0);
    let threads: Vec<_> = roles[1..].iter().map(|role| spawn(&lock, *role)).collect();
    let admitted = roles[0](&lock) + threads.into_iter().map(|thread| thread.join().unwrap()).sum::<u32>();
    assert_eq!(lock.try_visit(|entries| *entries), Ok(admitted));
    admitted
}

#[test]
pub(super) fn a_fenced_owner_and_a_visitor_take_turns() {
    explore(|| assert_eq!(contend(Mode::Fenced, &[ENTER_TWICE, VISIT]), 3));
}

#[test]
pub(super) fn an_unfenced_owner_and_a_visitor_take_turns() {
    explore(|| assert_eq!(contend(Mode::Membarrier, &[ENTER_TWICE, VISIT]), 3));
}

#[test]
fn the_fence_is_dropped_at_any_moment() {
    explore(|| assert_eq!(contend(Mode::Fenced, &[ENTER, VISIT, DROP_FENCE]), 2));
}

#[test]
fn a_trying_visitor_gives_way_to_the_owner() {
    for mode in [Mode::Fenced, Mode::Membarrier] {
        for (case, admitted) in [("a refused visit", 1), ("a visit", 2)] {
            explore_reaching(case, move || contend(mode, &[ENTER, TRY_VISIT]) == admitted);
        }
    }
}

#[test]
fn a_trying_owner_waits_for_a_visitor() {
    explore(|| assert_eq!(contend(Mode::Membarrier, &[TRY_ENTER, VISIT]), 2));
}

#[test]
fn the_owner_cannot_enter_at_once_during_a_visit() {
    for (case, admitted) in [("a refused owner", 1), ("an entry at once", 2)] {
        explore_reaching(case, move || contend(Mode::Membarrier, &[ENTER_AT_ONCE, VISIT]) == admitted);
    }
    explore(|| assert_eq!(contend(Mode::Fenced, &[ENTER_AT_ONCE, VISIT]), 1));
}

#[test]
fn two_visitors_and_the_owner_take_turns() {
    explore_reaching("all three get in", || contend(Mode::Membarrier, &[ENTER, VISIT, TRY_VISIT]) == 3);
}

#[test]
fn without_a_bias_any_thread_may_enter() {
    explore_reaching("all three get in", || contend(Mode::Unbiased, &[ENTER, TRY_ENTER, VISIT]) == 3);
}

#[test]
fn a_second_thread_enters_while_the_owner_does() {
    for mode in [Mode::Fenced, Mode::Membarrier] {
        explore(move || assert_eq!(contend(mode, &[ENTER_TWICE, ENTER]), 3));
    }
}

#[test]
fn a_second_thread_that_only_tries_gives_way_to_the_owner() {
    for role in [TRY_ENTER, TRY_ADOPT] {
        for (case, admitted) in [("a refusal", 2), ("an entry", 3)] {
            explore_reaching(case, move || contend(Mode::Membarrier, &[ENTER_TWICE, role]) == admitted);
        }
    }
}

#[test]
fn two_threads_race_for_a_new_lock() {
    explore(|| {
        light_barrier();
        let lock = Arc::new(Lock::new(0));
        lock.drop_fence();
        let other = spawn(&lock, ENTER_TWICE);
        assert_eq!(ENTER_TWICE(&lock) + other.join().unwrap(), lock.visit(|entries| *entries).unwrap());
    });
}

/// The old owner may stall between finding its seat and setting its flag, until the new one is inside.
#[test]
fn a_stale_owner_does_not_hide_the_new_one() {
    const STALL_THEN_VISIT: Role = |lock| ENTER_AT_ONCE(lock) + VISIT(lock);
    const ADOPT_THEN_ENTER: Role = |lock| TRY_ADOPT(lock) + ENTER_AT_ONCE(lock);
    for (role, admitted) in [(ADOPT_THEN_ENTER, 3), (EARN_BIAS, 4)] {
        explore_reaching("a new owner", move || {
            contend(Mode::Membarrier, &[STALL_THEN_VISIT, role]) == admitted
        });
    }
}

#[test]
fn the_last_owner_earns_the_bias_back() {
    for role in [ENTER, VISIT] {
        explore_reaching("an entry at once", move || contend(Mode::Unbiased, &[EARN_BIAS, role]) == 4);
    }
}

#[test]
fn the_fence_is_dropped_while_the_bias_moves() {
    explore_reaching("an adoption", || contend(Mode::Fenced, &[ENTER, TRY_ADOPT, DROP_FENCE]) == 2);
}

#[test]
pub(super) fn a_new_seat_is_seen_whole() {
    explore_reaching("both get in", || contend(Mode::Membarrier, &[|_| 0, TRY_ADOPT, TRY_VISIT]) == 2);
}
