//! Installs rsfab in each of the ways that users do, and runs a job from there.

mod job;
mod licences;
mod manual;
mod prefix;
mod root;
mod system;
mod unasked;

use std::path::Path;
use std::process::ExitCode;

use rsfab_tests::{Missing, repo, run_suite, trial};

/// Many of the tests wait for an MPI launcher.
const TESTS_AT_ONCE: usize = 3;

/// The repository, unless it came as an archive.
fn checkout() -> Result<&'static Path, Missing> {
    if repo().join(".git").exists() { Ok(repo()) } else { Err(Missing("a git checkout".to_owned())) }
}

fn main() -> ExitCode {
    let mut trials = vec![
        trial("deb::carries_a_job_and_leaves_nothing", system::deb_carries_a_job_and_leaves_nothing),
        trial("install::module_carries_a_job", prefix::module_carries_a_job_without_the_checkout),
        trial("install::module_gives_ucx_the_transport", prefix::module_gives_ucx_the_transport),
        trial("install::module_leaves_ucx_its_own", prefix::module_leaves_ucx_its_own),
        trial("install::module_hides_no_provider", prefix::module_hides_no_provider),
        trial("install::destdir_stages_and_uninstall_clears", prefix::destdir_stages_and_uninstall_clears),
        trial("install::a_bad_prefix_is_refused", prefix::a_bad_prefix_is_refused),
        trial("manual::lists_every_setting", manual::lists_every_setting),
        trial("deb::lintian_finds_no_error", system::lintian_finds_no_error),
        trial("rpm::rpmlint_finds_no_error", system::rpmlint_finds_no_error),
        trial("rpm::carries_a_job", system::rpm_carries_a_job),
        trial("licences::copyleft_is_refused", licences::copyleft_is_refused),
    ];
    trials.extend(unasked::trials());
    run_suite(trials, TESTS_AT_ONCE)
}
