//! Making tests, and running a suite of them.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::RwLock;

use anyhow::Result;
use libtest_mimic::{Arguments, Completion, Trial};

/// The kind of a [`trial_alone`]. `scripts/test` selects by it, to keep other suites away from these tests too.
const ALONE: &str = "alone";

/// A suite's tests share it, and a [`trial_alone`] has it to itself.
static MACHINE: RwLock<()> = RwLock::new(());

/// What a test needs and this machine lacks. Returned from a [`trial`], it skips the test.
#[derive(Clone, Debug, thiserror::Error)]
#[error("missing: {0}")]
pub struct Missing(pub String);

/// A test that may run beside others.
///
/// It is visibly skipped if `body` returns [`Missing`], except that with `CI=true` it fails.
pub fn trial(name: impl Into<String>, body: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    skippable(name.into(), || {
        let _shared = MACHINE.read();
        body()
    })
}

/// As [`trial`], for a test that would starve others or be starved by them, such as one whose processes spin.
pub fn trial_alone(name: impl Into<String>, body: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    let trial = skippable(name.into(), || {
        let _exclusive = MACHINE.write();
        body()
    });
    trial.with_kind(ALONE)
}

/// Runs the tests that the command line selects, in their order and `at_once` at a time.
pub fn run_suite(mut trials: Vec<Trial>, at_once: usize) -> ExitCode {
    // The others would otherwise queue up behind each of these.
    trials.sort_by_key(|trial| trial.kind() == ALONE);
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(at_once);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn skippable(name: String, body: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    Trial::ignorable_test(name, move || match body() {
        Ok(()) => Ok(Completion::Completed),
        Err(error) if error.is::<Missing>() && !in_ci => Ok(Completion::ignored_with(format!("{error:#}"))),
        Err(error) => Err(format!("{error:#}").into()),
    })
}

/// Whether `RSFAB_EXHAUSTIVE=1` asks for the runs that only repeat others on a further path, core or size.
pub fn is_exhaustive() -> bool {
    env::var_os("RSFAB_EXHAUSTIVE").is_some_and(|value| value == "1")
}

/// A program on `PATH`, or in `sbin`, which an ordinary user's `PATH` leaves out.
pub fn program(name: &str) -> Result<PathBuf, Missing> {
    which::which(name)
        .or_else(|_| which::which_in(name, Some("/usr/sbin:/sbin"), "/"))
        .map_err(|_| Missing(format!("the program {name}")))
}
