//! The provider from outside: the built plugin, loaded by real libfabric cores, between real processes.
//!
//! Most tests are scenarios of the C program in `harness/` and `scenarios/`. A failure prints the command
//! that repeats it.

mod asking;
mod loading;
mod settings;

use std::process::ExitCode;

use anyhow::Result;
use rsfab_tests::provider::{Program, scenarios};
use rsfab_tests::run_suite;

/// Many scenarios only wait for a timer, so more run at once than a small machine has processors.
const SCENARIOS_AT_ONCE: usize = 6;

fn main() -> Result<ExitCode> {
    let program = Program::build()?;
    let mut trials = loading::trials(&program);
    trials.extend(asking::trials());
    trials.extend(settings::trials(&program));
    trials.extend(scenarios::on_this_host(&program)?);
    Ok(run_suite(trials, SCENARIOS_AT_ONCE))
}
