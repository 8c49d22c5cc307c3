//! A thread that waits for a completion, as `Poller::wait` does, never sleeps through one or through an interruption.

use std::sync::Arc;

use loom::sync::atomic::AtomicBool;

use crate::completion::{Completion, CompletionQueue, Flags, Read, Readers};
use crate::sys::lock::Lock;
use crate::sys::signal::Armed;
use crate::sys::sync::Ordering::Relaxed;

use super::lock::Mode;
use super::{explore, explore_reaching, spawn};

const CONTEXT: u64 = 7;

struct Domain {
    lock: Arc<Lock<()>>,
    queue: CompletionQueue,
    /// This stands in for the queue's own flag, which loom does not see.
    interrupted: AtomicBool,
}

impl Domain {
    fn new(mode: Mode) -> Arc<Self> {
        let readers = if mode == Mode::Unbiased { Readers::Many } else { Readers::One };
        let queue = CompletionQueue::new(readers, Arc::default());
        Arc::new(Self { lock: mode.lock(()), queue, interrupted: AtomicBool::new(false) })
    }

    /// Pushes a completion, as the helper thread does.
    fn complete(&self) {
        self.lock.visit(|()| self.queue.push(Completion::bare(CONTEXT, Flags::SEND))).unwrap();
    }

    fn interrupt(&self) {
        self.interrupted.store(true, Relaxed);
        self.queue.interrupt();
    }

    fn has_outcome(&self) -> bool {
        let mut entry = None;
        match self.queue.read(1, |_, completion| entry = Some(completion)) {
            Read::Empty => self.interrupted.load(Relaxed),
            read => {
                assert_eq!((read, entry), (Read::Entries(1), Some(Completion::bare(CONTEXT, Flags::SEND))));
                true
            }
        }
    }

    /// Takes the steps before a sleep, and returns `None` if they found an outcome.
    fn prepare_sleep(&self) -> Option<Armed> {
        let armed = self.queue.signal.arm();
        self.lock.enter(|()| ()).unwrap();
        (!self.has_outcome()).then_some(armed)
    }
}

/// Compares the futex word once all threads are done, so that a lost wake-up is an assertion and not an endless wait.
/// The first waiter is the thread that made the lock.
fn assert_no_wake_up_is_lost(mode: Mode, waiters: usize, event: fn(&Domain)) {
    explore_reaching("a sleeper", move || {
        let domain = Domain::new(mode);
        let waker = spawn(&domain, event);
        let others: Vec<_> = (1..waiters).map(|_| spawn(&domain, Domain::prepare_sleep)).collect();
        let mut sleepers = Vec::from_iter(domain.prepare_sleep());
        sleepers.extend(others.into_iter().filter_map(|waiter| waiter.join().unwrap()));
        waker.join().unwrap();
        assert!(!sleepers.contains(&domain.queue.signal.arm()), "a wake-up was lost");
        !sleepers.is_empty()
    });
}

#[test]
fn a_completion_is_found_or_wakes() {
    for mode in [Mode::Unbiased, Mode::Fenced, Mode::Membarrier] {
        assert_no_wake_up_is_lost(mode, 1, Domain::complete);
    }
}

#[test]
pub(super) fn an_interruption_is_found_or_wakes() {
    assert_no_wake_up_is_lost(Mode::Membarrier, 1, Domain::interrupt);
}

#[test]
fn arming_again_does_not_hide_a_wake_up_from_another_waiter() {
    assert_no_wake_up_is_lost(Mode::Unbiased, 2, Domain::interrupt);
}

/// The futex orders nothing, so a woken thread may see no outcome at first. It must not need a second wake-up.
#[test]
fn a_woken_waiter_finds_its_outcome() {
    for event in [Domain::complete, Domain::interrupt] {
        explore(move || {
            let domain = Domain::new(Mode::Membarrier);
            let waker = spawn(&domain, event);
            if let Some(armed) = domain.prepare_sleep() {
                domain.queue.signal.wait(armed, None);
                assert!(domain.has_outcome() || domain.prepare_sleep().is_none(), "it slept again");
            }
            waker.join().unwrap();
        });
    }
}
