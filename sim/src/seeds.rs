//! Runs a test on many seeds. `SIM_SEEDS=7` or `SIM_SEEDS=0..5000` chooses others than the usual.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::LazyLock;

/// `SIM_TRACE=1` prints each call, frame and completion of the engine's trials.
pub static IS_TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SIM_TRACE").is_some());

#[macro_export]
macro_rules! trace {
    ($($message:tt)*) => {
        if *$crate::seeds::IS_TRACING {
            eprintln!($($message)*);
        }
    };
}

/// Returns the seeds that the user has asked for, if any.
pub fn chosen() -> Option<Range<u64>> {
    let text = std::env::var("SIM_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("SIM_SEEDS should be like 7 or 0..5000");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs every seed, and then panics if any has failed. `test` is what selects the caller after `cargo test --test`.
pub fn run_all<T>(
    test: &str,
    seeds: impl IntoIterator<Item = u64>,
    run: impl Fn(u64) -> anyhow::Result<T> + RefUnwindSafe,
) -> Vec<T> {
    let mut passed = Vec::new();
    let mut failed = Vec::new();
    for seed in seeds {
        match std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked"))) {
            Ok(outcome) => passed.push(outcome),
            Err(error) => {
                eprintln!("seed {seed} failed: {error:#}");
                eprintln!("replay it with: SIM_SEEDS={seed} cargo test -p rsfab-sim --test {test}\n");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    passed
}
