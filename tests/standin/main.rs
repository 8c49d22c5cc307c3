//! The verbs path on stand-in adapters, which refuse what the manual pages forbid.

use std::process::ExitCode;

use anyhow::Result;
use rsfab_tests::provider::{Program, scenarios};
use rsfab_tests::run_suite;

/// Many scenarios only wait for a timer, so more run at once than a small machine has processors.
const SCENARIOS_AT_ONCE: usize = 4;

fn main() -> Result<ExitCode> {
    let trials = scenarios::on_the_standin(&Program::build()?)?;
    Ok(run_suite(trials, SCENARIOS_AT_ONCE))
}
