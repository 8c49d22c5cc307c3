//! The lock admits one thread at a time, and each sees the work of the last. Loom reports any overlap as a race.

use std::sync::Arc;

use crate::sys::lock::{Lock, LockError, Serialized};
use crate::sys::sync::light_barrier;

use super::{explore, explore_reaching, spawn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Unbiased,
    Fenced,
    Membarrier,
}

impl Mode {
    pub(super) fn lock<T>(self, value: T) -> Lock<T> {
        // The first barrier creates the state that they share, which would order the threads if one of them did it.
        light_barrier();
        let lock = Lock::new(value, (self != Self::Unbiased).then(Serialized::checked_by_loom));
        if self == Self::Membarrier {
            lock.drop_fence();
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
const VISIT: Role = |lock| lock.visit(count).unwrap();
const TRY_VISIT: Role = |lock| unless_busy(lock.try_visit(count));
const DROP_FENCE: Role = |lock| {
    lock.drop_fence();
    0
};

/// Returns how often the threads got in.
fn contend(mode: Mode, roles: &[Role]) -> u32 {
    let lock = Arc::new(mode.lock(0));
    let threads: Vec<_> = roles.iter().map(|role| spawn(&lock, *role)).collect();
    let admitted = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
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
            explore_reaching(case, move || contend(mode, &[TRY_VISIT, ENTER]) == admitted);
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
