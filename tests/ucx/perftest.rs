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
const ATOMICS: [&str; 2] = ["ucp_fadd", "ucp_cswap"];
/// These call UCT itself, with each of its ways to pass the data.
const BARE_TESTS: [(&str, &str, &[&str]); 6] = [
    ("am_bw", "100", &["short", "shortiov", "bcopy"]),
    ("am_bw", "33024", &["zcopy"]),
    ("put_bw", "100", &["short", "bcopy", "zcopy"]),
    ("get", "100", &["bcopy"]),
    ("get", "100000", &["zcopy"]),
    ("fadd", "8", &["short"]),
];
const MODES: [(&str, &[&str]); 3] =
    [("polling", &[]), ("sleeping", &["-E", "sleep"]), ("handling_errors", &["-e"])];

fn run(ucx: Ucx, path: &str, arguments: &[&str]) -> Result<()> {
    // The server takes a fixed port.
    namespaces()?;
    let job = Job::new(repo().join("tests/ucx/both-ends")).arg(ucx.program("ucx_perftest")?).args(arguments);
    let job = ucx.load(job)?.args(["-w", "1", "-n", &ITERATIONS.to_string()]).env("FI_RSFAB_PATHS", path);
    // UCX takes longer to install its memory hooks than a test takes to run. Without them UCP registers each message
    // anew, and the other programs keep them.
    let mut job = job.env("UCX_MEM_EVENTS", "no");
    // UCP's later protocols have no atomics with error handling, on any transport.
    if ucx >= Ucx::FIRST_MODERN
        && arguments.contains(&"-e")
        && arguments.iter().any(|word| ATOMICS.contains(word))
    {
        job = job.env("UCX_PROTO_ENABLE", "n");
    }
    let job = job.timeout(Duration::from_secs(30)).run()?.success()?;
    let is_quiet = expect_traffic(&job, path, ITERATIONS)?.is_empty() && !job.stdout.contains("UCX  ");
    ensure!(is_quiet, "rsfab or UCX gave a warning: {job}");
    Ok(())
}

pub(crate) fn trials(ucx: Ucx) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (path, device) in [("shm", "memory"), ("udp", "network")] {
        trials.extend(MODES.map(|(mode, flags)| {
            trial(format!("{ucx}::perftest::{mode}::{path}"), move || {
                TESTS
                    .iter()
                    .try_for_each(|(test, size)| run(ucx, path, &[&["-t", test, "-s", size], flags].concat()))
            })
        }));
        trials.push(trial(format!("{ucx}::perftest::without_ucp::{path}"), move || {
            for (test, size, layouts) in BARE_TESTS {
                for layout in layouts {
                    run(ucx, path, &["-t", test, "-x", "rsfab", "-d", device, "-s", size, "-D", layout])?;
                }
            }
            Ok(())
        }));
    }
    trials
}
