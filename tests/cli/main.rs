//! The built `rsfab` command: `doctor`, `check`, `compare` and `env`.

mod check;
mod compare;
mod doctor;
mod exports;
mod jobs;
mod rig;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{run_suite, trial};

/// The jobs move little data, and spend most of their time waiting for launchers and timeouts.
const JOBS_AT_ONCE: usize = 3;

fn describes_itself() -> Result<()> {
    for (arguments, expected) in [
        (&["man"][..], ".SS doctor"),
        (&["man"], ".SS compare"),
        (&["completions", "bash"], "--partners"),
        (&["completions", "bash"], "--rounds"),
        (&["--version"], "rsfab 0."),
    ] {
        let job = rig::rsfab()?.args(arguments).run()?.success()?;
        ensure!(job.stdout.contains(expected), "no {expected}: {job}");
    }
    rig::expect(&rig::rsfab()?.args(["env", "lam"]).run()?, 2, &["mvapich"])
}

fn main() -> ExitCode {
    let mut trials = vec![
        trial("describes_itself", describes_itself),
        trial("doctor::proves_a_healthy_host", doctor::proves_a_healthy_host),
        trial("doctor::names_bad_and_misspelt_settings", doctor::names_bad_and_misspelt_settings),
        trial("doctor::names_a_broken_plugin_and_path", doctor::names_a_broken_plugin_and_path),
        trial("check::as_server_and_client", check::as_server_and_client),
        trial("check::says_what_it_lacks", check::says_what_it_lacks),
        trial("check::names_a_firewalled_host", check::names_a_firewalled_host),
        trial("check::names_a_slow_host_that_differs", check::names_a_slow_host_that_differs),
        trial("check::names_a_host_without_an_endpoint", check::names_a_host_without_an_endpoint),
        trial("compare::writes_a_report_under_a_launcher", compare::writes_a_report_under_a_launcher),
        trial("compare::outlives_broken_providers", compare::outlives_broken_providers),
        trial("compare::fails_if_rsfab_does", compare::fails_if_rsfab_does),
        trial("compare::names_hosts_with_different_libraries", compare::names_hosts_with_different_libraries),
        trial("compare::refuses_bad_usage", compare::refuses_bad_usage),
        trial("env::ucx_sends_by_rdma_where_there_is_some", exports::ucx_sends_by_rdma_where_there_is_some),
        trial("env::undo_keeps_later_changes", exports::undo_keeps_later_changes),
        trial("env::joins_the_users_own_list", jobs::join_the_users_own_list),
        trial("env::joins_the_sites_list", jobs::join_the_sites_list),
        trial("env::leaves_every_x_alone", jobs::leave_every_x_alone),
        trial("env::passes_variables_without_a_file", jobs::pass_variables_without_a_file),
        trial("env::outlasts_an_unset_variable", jobs::outlast_an_unset_variable),
        trial("env::follows_the_lists_delimiter", jobs::follow_the_lists_delimiter),
        trial("env::refuses_bad_usage_and_settings", exports::refuses_bad_usage_and_settings),
        trial("env::sees_through_a_wrapper", exports::sees_through_a_wrapper),
        trial("env::runs_ompi_info_only_if_needed", exports::runs_ompi_info_only_if_needed),
        trial("env::finds_and_quotes_an_installed_plugin", exports::finds_and_quotes_an_installed_plugin),
    ];
    for mpi in Mpi::ALL {
        trials.extend([
            trial(format!("doctor::starts_{mpi}"), move || doctor::starts(mpi)),
            trial(format!("check::under_{mpi}"), move || check::under(mpi)),
            trial(format!("env::suffices_for_{mpi}"), move || jobs::exports_suffice(mpi, "")),
            trial(format!("env::fails_rather_than_moves_{mpi}"), move || jobs::fail_rather_than_move(mpi)),
            trial(format!("env::is_not_needed_by_{mpi}"), move || jobs::the_provider_alone_works(mpi)),
        ]);
    }
    for mpi in [Mpi::Open4, Mpi::Open5] {
        trials.extend([
            trial(format!("env::suffices_through_ucx_for_{mpi}"), move || {
                jobs::exports_suffice(mpi, "--ucx")
            }),
            trial(format!("env::suffices_without_ucx_for_{mpi}"), move || {
                jobs::go_around_a_ucx_that_refuses(mpi)
            }),
        ]);
    }
    for mpi in [Mpi::Open4, Mpi::Open5, Mpi::Mpich] {
        trials.push(trial(format!("doctor::finds_wrong_results_of_{mpi}"), move || {
            doctor::finds_wrong_results(mpi)
        }));
    }
    for shell in ["sh", "bash"] {
        trials.push(trial(format!("env::repeats_and_undoes_in_{shell}"), move || {
            exports::repeat_and_undo(shell)
        }));
    }
    run_suite(trials, JOBS_AT_ONCE)
}
