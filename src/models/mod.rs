//! Loom models of the code that ships. [`weakened`] shows that they notice each missing ordering.

mod completion_ring;
mod doorbell;
mod gate;
mod lock;
mod producers;
mod shm_ring;
mod signal;
mod weakened;

use std::cell::Cell;
use std::sync::Arc;

use loom::thread::{self, JoinHandle};

std::thread_local! {
    static WAS_REACHED: Cell<bool> = const { Cell::new(false) };
}

/// Runs every execution of `model` that has at most three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(model);
}

/// As [`explore`], and some execution must return true, so that the model cannot pass by missing its point.
fn explore_reaching(case: &str, model: impl Fn() -> bool + Send + Sync + 'static) {
    WAS_REACHED.set(false);
    explore(move || {
        if model() {
            WAS_REACHED.set(true);
        }
    });
    assert!(WAS_REACHED.get(), "no execution had {case}");
}

/// Shares through the standard `Arc`, since loom's would order threads when it is dropped.
fn spawn<T: 'static, R: 'static>(shared: &Arc<T>, work: impl FnOnce(&T) -> R + 'static) -> JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

fn spin_until(mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        thread::yield_now();
    }
}
