//! Tests that need something the machine may lack.

use std::env;
use std::path::PathBuf;

use libtest_mimic::{Completion, Trial};

/// What a test needs and this machine lacks. Returned from a [`trial`], it skips the test.
#[derive(Clone, Debug, thiserror::Error)]
#[error("missing: {0}")]
pub struct Missing(pub String);

/// A test that is visibly skipped if `body` returns [`Missing`], except that with `CI=true` it fails.
pub fn trial(name: impl Into<String>, body: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Trial {
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    Trial::ignorable_test(name, move || match body() {
        Ok(()) => Ok(Completion::Completed),
        Err(error) if error.is::<Missing>() && !in_ci => Ok(Completion::ignored_with(format!("{error:#}"))),
        Err(error) => Err(format!("{error:#}").into()),
    })
}

/// A program on `PATH`, or in `sbin`, which an ordinary user's `PATH` leaves out.
pub fn program(name: &str) -> Result<PathBuf, Missing> {
    which::which(name)
        .or_else(|_| which::which_in(name, Some("/usr/sbin:/sbin"), "/"))
        .map_err(|_| Missing(format!("the program {name}")))
}
