//! Device memory: on the stand-in driver, or with `RSFAB_TEST_GPU=1` on the host's GPUs.

mod doctor;
mod mpi;

use std::process::ExitCode;

use anyhow::Result;
use rsfab_tests::provider::{Program, scenarios};
use rsfab_tests::run_suite;

const SCENARIOS_AT_ONCE: usize = 4;

fn main() -> Result<ExitCode> {
    let mut trials = scenarios::with_device_memory(&Program::build()?)?;
    trials.extend(doctor::trials());
    trials.extend(mpi::trials());
    Ok(run_suite(trials, SCENARIOS_AT_ONCE))
}
