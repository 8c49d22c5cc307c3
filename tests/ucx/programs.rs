//! The scenarios in `c`, which use UCP as an application does.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::{Job, compile_c, repo, trial, wrapped};

use crate::versions::{Ucx, expect_traffic};

/// With the words that each of rsfab's warnings must contain, if there is to be any.
const SCENARIOS: [(&str, Option<&str>); 9] = [
    ("a_peer_dies_before_it_answers", Some("died")),
    ("a_peer_closes_before_it_answers", None),
    ("a_goodbye_taken_while_away_fails_no_close", None),
    ("a_killed_peer_reaches_the_error_handler", Some("died")),
    ("a_killed_peer_wakes_a_sleeper", Some("died")),
    ("a_silent_peer_times_out", Some("FI_RSFAB_PEER_TIMEOUT")),
    ("an_absent_receiver_holds_back_its_sender", None),
    ("completed_sends_survive_exit", Some("without closing")),
    ("sleepers_miss_no_wake_up", None),
];

fn run(ucx: Ucx, scenario: &str, path: &str, warning: Option<&str>) -> Result<()> {
    let flags = ucx.compiler_flags()?;
    let flags: Vec<&str> = flags.iter().map(String::as_str).chain(["-lucp", "-lucs"]).collect();
    let program = compile_c(&ucx.to_string(), Job::new("cc"), &repo().join("tests/ucx/c"), &flags)?;
    let job = ucx
        .load(wrapped(program)?.arg(scenario))?
        .env("FI_RSFAB_PATHS", path)
        .timeout(Duration::from_secs(30))
        .run()?
        .success()?;
    let said = expect_traffic(&job, path, 1)?;
    let is_as_expected = match warning {
        Some(words) => {
            !said.is_empty() && said.iter().all(|line| line.contains("(pid ") && line.contains(words))
        }
        None => said.is_empty(),
    };
    ensure!(is_as_expected, "expected the warning {warning:?}: {job}");
    Ok(())
}

pub(crate) fn trials(ucx: Ucx) -> impl Iterator<Item = Trial> {
    let fallback = trial(format!("{ucx}::refused_memory_falls_back"), move || {
        run(ucx, "refused_memory_falls_back", "udp", Some("ulimit -f"))
    });
    let on_each_path = SCENARIOS.into_iter().flat_map(move |(scenario, warning)| {
        ["shm", "udp"].map(|path| {
            trial(format!("{ucx}::{scenario}::{path}"), move || run(ucx, scenario, path, warning))
        })
    });
    on_each_path.chain([fallback])
}
