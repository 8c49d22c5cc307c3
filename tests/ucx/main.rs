//! The built UCX transport, in each supported UCX and under real programs.

// Only the layouts are read here; the plugin uses the rest.
#[allow(dead_code, unused_imports)]
#[path = "../../capi/uct/src/abi/mod.rs"]
mod abi;
mod clients;
mod layouts;
mod loading;
mod perftest;
mod programs;
mod versions;

use std::process::ExitCode;

use libtest_mimic::Trial;
use rsfab_tests::mpi::{Layout, Mpi, checker};
use rsfab_tests::{run_suite, trial, trial_alone};
use versions::Ucx;

/// Most of the programs are short, and wait for a timer or for each other to start.
const JOBS_AT_ONCE: usize = 3;

/// Their ranks spin on the cores that they are bound to.
fn mpi_jobs(ucx: Ucx, mpi: Mpi) -> [Trial; 3] {
    let pair = Layout::OneHost { ranks: 2 };
    let lossy = Layout::TwoHosts { ranks_on_each: 2, loss_percent: 1 };
    [
        trial_alone(format!("{ucx}::mpi::checker"), move || checker::all(mpi, pair).map(drop)),
        trial_alone(format!("{ucx}::mpi::threads"), move || checker::section(mpi, pair, "threads")),
        trial_alone(format!("{ucx}::mpi::checker_on_two_hosts_with_loss"), move || {
            checker::all(mpi, lossy).map(drop)
        }),
    ]
}

fn main() -> ExitCode {
    let mut trials =
        vec![trial("another_version_is_refused_in_one_line", loading::another_version_is_refused)];
    for ucx in Ucx::all() {
        trials.extend(layouts::trials(ucx).chain(programs::trials(ucx)));
        trials.push(trial(format!("{ucx}::is_listed"), move || loading::is_listed(ucx)));
        if ucx.runs_everything() {
            trials.extend([
                trial(format!("{ucx}::unasked_it_is_silent"), move || loading::unasked_it_is_silent(ucx)),
                trial(format!("{ucx}::the_opt_in_brings_it"), move || loading::the_opt_in_brings_it(ucx)),
                trial(format!("{ucx}::a_bad_setting_fails_ucp"), move || {
                    loading::a_bad_setting_fails_ucp(ucx)
                }),
                trial(format!("{ucx}::a_worker_has_one_port_for_all_cards"), move || {
                    loading::a_worker_has_one_port_for_all_cards(ucx)
                }),
            ]);
            trials.extend(perftest::trials(ucx));
        }
        trials.extend(ucx.open_mpi().into_iter().flat_map(|mpi| mpi_jobs(ucx, mpi)));
    }
    trials.extend(clients::trials());
    run_suite(trials, JOBS_AT_ONCE)
}
