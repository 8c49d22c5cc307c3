//! Running the suites' C programs under a checker such as valgrind.

use std::env;
use std::ffi::OsStr;

use anyhow::{Context, Result};

use crate::Job;

/// A job for `program`, after the words of `RSFAB_TEST_WRAPPER` if that is set.
pub fn wrapped(program: impl AsRef<OsStr>) -> Result<Job> {
    let line = env::var("RSFAB_TEST_WRAPPER").unwrap_or_default();
    let words = shell_words::split(&line).context("RSFAB_TEST_WRAPPER is not a command line")?;
    Ok(match words.split_first() {
        Some((wrapper, options)) => Job::new(wrapper).args(options).arg(program),
        None => Job::new(program),
    })
}
