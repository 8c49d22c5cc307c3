use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::thread;

use rustix::thread::{MembarrierCommand, membarrier};

use super::bias::{CALLS_TO_EARN_BIAS, MOST_SEATS};
use super::*;

/// Makes a lock that this thread has entered. It keeps its fence only where `membarrier` is refused.
fn owned<T>(value: T) -> Lock<T> {
    let lock = Lock::new(value);
    if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
        lock.drop_fence();
    }
    lock.enter(|_| ()).unwrap();
    lock
}

fn unbiased() -> Lock<()> {
    let lock = owned(());
    elsewhere(|| lock.enter(|()| ())).unwrap();
    lock
}

fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Makes data calls, and returns whether the caller is then the owner.
fn owns_after(lock: &Lock<()>, calls: u32) -> bool {
    (0..calls).for_each(|_| lock.enter(|()| ()).unwrap());
    lock.is_owned_by_caller()
}

#[test]
fn a_panic_poisons_every_way_in() {
    for lock in [owned(()), unbiased()] {
        assert!(catch_unwind(AssertUnwindSafe(|| lock.enter(|()| panic!("on purpose")))).is_err());
        let check = || {
            assert_eq!(lock.enter_at_once(|()| ()), None);
            let results = [lock.enter(|()| ()), lock.try_adopt(|()| ()), lock.try_visit(|()| ())];
            assert_eq!(results, [Err(LockError::Poisoned); 3]);
        };
        check();
        elsewhere(check);
    }
}

#[test]
fn the_first_data_call_takes_the_bias_from_the_maker() {
    let lock = Lock::new(());
    lock.visit(|()| ()).unwrap();
    assert!(lock.is_owned_by_caller());
    assert!(elsewhere(|| !lock.is_owned_by_caller() && owns_after(&lock, 1)));
    assert!(!owns_after(&lock, 1));
}

#[test]
fn only_an_unbroken_run_of_calls_earns_the_bias() {
    let lock = unbiased();
    assert!(!owns_after(&lock, CALLS_TO_EARN_BIAS - 1));
    assert!(!elsewhere(|| owns_after(&lock, 1)));
    assert!(!owns_after(&lock, CALLS_TO_EARN_BIAS - 1));
    elsewhere(|| lock.visit(|()| ())).unwrap();
    assert!(owns_after(&lock, 1));
}

#[test]
fn a_visit_or_a_refused_call_leaves_the_bias() {
    let lock = owned(());
    elsewhere(|| lock.visit(|()| ()).and(lock.try_visit(|()| ()))).unwrap();
    assert_eq!(elsewhere(|| lock.enter_at_once(|()| ())), None);
    let tries = || [lock.try_enter(|()| ()), lock.try_adopt(|()| ()), lock.try_visit(|()| ())];
    assert_eq!(lock.enter(|()| elsewhere(tries)), Ok([Err(LockError::Busy); 3]));
    assert!(lock.is_owned_by_caller());
}

#[test]
fn a_nested_call_is_refused() {
    let assert_refuses = |lock: &Lock<()>| {
        assert_eq!(lock.enter_at_once(|()| ()), None);
        assert_eq!([lock.try_adopt(|()| ()), lock.try_visit(|()| ())], [Err(LockError::Busy); 2]);
    };
    for lock in [Lock::new(()), owned(()), unbiased()] {
        lock.visit(|()| assert_refuses(&lock)).unwrap();
        lock.enter(|()| assert_refuses(&lock)).unwrap();
    }
    let lock = owned(());
    assert_eq!(lock.enter(|()| [lock.enter(|()| ()), lock.visit(|()| ())]), Ok([Err(LockError::Busy); 2]));
}

#[test]
fn threads_beyond_the_last_seat_take_the_mutex() {
    const THREADS: usize = MOST_SEATS + 8;
    let (lock, turn, end) = (owned(0), Mutex::new(()), Barrier::new(THREADS));
    let adopt = || {
        let turn = turn.lock().unwrap();
        let is_owner = lock.try_adopt(|entries| *entries += 1).is_ok() && lock.is_owned_by_caller();
        drop(turn);
        // A thread that ended would pass its id on.
        end.wait();
        is_owner
    };
    let owners = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(adopt)).collect();
        threads.into_iter().map(|thread| usize::from(thread.join().unwrap())).sum::<usize>()
    });
    assert_eq!(owners, MOST_SEATS - 1);
    assert_eq!(lock.try_adopt(|entries| *entries), Ok(THREADS));
    assert!(lock.is_owned_by_caller());
}

#[test]
fn no_update_is_lost_while_the_bias_moves() {
    let lock = owned(0_u64);
    let count = |entries: &mut u64| {
        let before = std::hint::black_box(*entries);
        // This lets threads overlap even on one core.
        if before.is_multiple_of(4099) {
            thread::yield_now();
        }
        *entries = before + 1;
    };
    let call = |random: &mut fastrand::Rng| match random.u32(..2000) {
        0 => lock.visit(count).is_ok(),
        1 => lock.try_visit(count).is_ok(),
        2 => lock.try_adopt(count).is_ok(),
        3..500 => lock.try_enter(count).is_ok(),
        500..1000 => lock.enter(count).is_ok(),
        _ => lock.enter_at_once(count).is_some(),
    };
    let admitted = thread::scope(|scope| {
        let threads = [1, 2, 3, 4]
            .map(fastrand::Rng::with_seed)
            .map(|mut random| scope.spawn(move || (0..300_000).filter(|_| call(&mut random)).count() as u64));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert_eq!(lock.visit(|entries| *entries), Ok(admitted));
}
