//! The provider from outside: the built plugin, loaded by real libfabric cores, between real processes.
//!
//! Most tests are scenarios of the C program in `harness/` and `scenarios/`. A failure prints the command
//! that repeats it.

mod asking;
mod loading;
mod settings;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use rsfab_tests::provider::{Program, scenarios};

/// Many scenarios only wait for a timer, so more run at once than a small machine has processors.
const SCENARIOS_AT_ONCE: usize = 6;

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(SCENARIOS_AT_ONCE);
    let program = Program::build()?;
    let mut trials = loading::trials(&program);
    trials.extend(asking::trials());
    trials.extend(settings::trials(&program));
    trials.extend(scenarios::trials(&program, false)?);
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
