//! `rsfab stat` and the libfabric extension, on real processes.

mod access;
mod deadlock;
mod extension;
mod lives;
mod queues;
mod stage;

use std::process::ExitCode;

use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Core, run_suite, trial};
use stage::{Case, Subject};

fn cases() -> Vec<Case> {
    let own = |name: &str, state, check| Case { name: name.to_owned(), subject: Subject::Own(state), check };
    let mpi = |name: &str, mpi, check| Case { name: name.to_owned(), subject: Subject::Deadlock(mpi), check };
    let mut cases = vec![
        own("queues::are_listed_oldest_first_with_totals", "stuck", queues::are_listed),
        own("queues::a_lossy_peer_has_resends_and_a_round_trip", "stuck", queues::a_lossy_peer),
        own("queues::a_held_lock_is_reported_as_busy", "busy", queues::a_held_lock),
        own("access::another_user_is_refused", "idle", access::another_user_is_refused),
        own("access::slow_and_bad_callers_hold_up_nobody", "stuck", access::slow_and_bad_callers),
        own("access::an_answer_is_not_trusted", "idle", access::an_answer_is_not_trusted),
        own("lives::a_forked_child_answers_for_itself", "forked", lives::a_forked_child),
        own("lives::equal_pids_of_two_namespaces_are_told_apart", "idle", lives::pid_namespaces),
        own("lives::an_absent_process_is_explained", "idle", lives::absences),
        own("lives::a_watch_ends_with_the_process", "idle", lives::a_watch),
        mpi("deadlock::a_stopped_rank_is_named_and_silent", Mpi::Open4, deadlock::a_stopped_rank),
        mpi("deadlock::under_ucx_shows_the_peers", Mpi::Open4OnUcx, deadlock::under_ucx),
    ];
    cases.extend(
        Mpi::ALL.map(|one| mpi(&format!("deadlock::shows_the_tags::{one}"), one, deadlock::shows_the_tags)),
    );
    cases
}

fn main() -> ExitCode {
    if let Some(code) = stage::perform_if_asked(&cases()) {
        return code;
    }
    let mut trials: Vec<_> =
        cases().into_iter().map(|case| trial(case.name.clone(), move || case.stage())).collect();
    trials.push(trial("extension::structures_can_grow_and_misuse_is_refused", extension::edges));
    trials.extend(
        Core::ALL.map(|core| trial(format!("extension::example::{core}"), move || extension::example(core))),
    );
    // Deadlocked ranks spin, so jobs side by side would starve each other.
    run_suite(trials, 1)
}
