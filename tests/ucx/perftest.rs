//! `ucx_perftest` between two processes.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::{Job, namespaces, repo, trial};

use crate::versions::{Ucx, expect_traffic};

const ITERATIONS: u64 = 100;
/// With a size that takes one frame, or many.
const TESTS: [(&str, &str); 9] = [
    ("tag_lat", "8"),
    ("tag_bw", "100000"),
    ("ucp_am_lat", "5000"),
    ("ucp_am_bw", "100000"),
    ("stream_bw", "20000"),
    ("ucp_put_bw", "20000"),
    ("ucp_get", "20000"),
    ("ucp_fadd", "8"),
    ("ucp_cswap", "8"),
];
const MODES: [(&str, &[&str]); 3] =
    [("polling", &[]), ("sleeping", &["-E", "sleep"]), ("handling_errors", &["-e"])];

/// 1.22 has atomics with error handling only on hardware that does them, and so not on its own `tcp` either.
fn is_possible(ucx: Ucx, mode: &str, test: &str) -> bool {
    !(ucx == Ucx::Conda && mode == "handling_errors" && matches!(test, "ucp_fadd" | "ucp_cswap"))
}

fn run(ucx: Ucx, path: &str, arguments: &[&str]) -> Result<()> {
    // The server takes a fixed port.
    namespaces()?;
    let job = Job::new(repo().join("tests/ucx/both-ends")).arg(ucx.program("ucx_perftest")?).args(arguments);
    let job = ucx.load(job)?.args(["-w", "1", "-n", &ITERATIONS.to_string()]).env("FI_RSFAB_PATHS", path);
    // UCX 1.22 takes longer to install its memory hooks than a test takes to run. rsfab registers no memory with UCX,
    // and the other programs keep the hooks.
    let job = job.env("UCX_MEM_EVENTS", "no");
    let job = job.timeout(Duration::from_secs(30)).run()?.success()?;
    let is_quiet = expect_traffic(&job, path, ITERATIONS)?.is_empty() && !job.stdout.contains("UCX  ");
    ensure!(is_quiet, "rsfab or UCX gave a warning: {job}");
    Ok(())
}

pub(crate) fn trials(ucx: Ucx) -> impl Iterator<Item = Trial> {
    [("shm", "memory"), ("udp", "network")].into_iter().flat_map(move |(path, device)| {
        let through_ucp = MODES.map(|(mode, flags)| {
            trial(format!("{ucx}::perftest::{mode}::{path}"), move || {
                TESTS
                    .iter()
                    .filter(|(test, _)| is_possible(ucx, mode, test))
                    .try_for_each(|(test, size)| run(ucx, path, &[&["-t", test, "-s", size], flags].concat()))
            })
        });
        let bare = trial(format!("{ucx}::perftest::without_ucp::{path}"), move || {
            let layouts = ["short", "shortiov", "bcopy"];
            layouts.iter().try_for_each(|layout| {
                run(ucx, path, &["-t", "am_bw", "-x", "rsfab", "-d", device, "-s", "100", "-D", layout])
            })
        });
        let mut trials = Vec::from(through_ucp);
        // Without UCP, 1.13 insists on memory registration.
        if ucx == Ucx::Conda {
            trials.push(bare);
        }
        trials
    })
}
