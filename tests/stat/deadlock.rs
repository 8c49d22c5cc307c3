//! Real MPI jobs that will never end.

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::stage::{column, processes, processes_once, same, says, signal, start, stat};

/// Returns the PIDs by rank.
fn deadlock(subject: &str, is_stuck: impl Fn(&Value) -> bool) -> Result<[u32; 2]> {
    start::<2>(subject)?;
    let is_stuck = |rank: &Value| rank["endpoints"].as_array().is_some_and(|all| all.iter().any(&is_stuck));
    let ranks = Value::from(processes_once("", |ranks| ranks.iter().all(is_stuck))?);
    same(&column(&ranks, "rank"), json!([0, 1]))?;
    Ok(serde_json::from_value(column(&ranks, "pid"))?)
}

fn has_all_posted(endpoint: &Value) -> bool {
    let ignores = column(&endpoint["receives"]["oldest"], "ignore");
    endpoint["unexpected"]["total"] == 2
        && ignores.as_array().into_iter().flatten().flat_map(Value::as_str).count() == 2
}

pub(crate) fn shows_the_tags(subject: &str) -> Result<()> {
    for (pid, other) in deadlock(subject, has_all_posted)?.into_iter().zip([1, 0]) {
        says(
            stat(&pid.to_string()),
            0,
            &[
                &format!(r"rank {other} \d+ on \S+ shm"),
                &format!(r"rank {other} 4 B 0x\w*2a 0x\w+ a matching send tag 42 in MPI_COMM_WORLD"),
                r"anyone 4 B 0x\w+ 0x\w+ a matching send MPI_ANY_TAG in communicator \d+\n",
                &format!(
                    r"(?s)Unexpected.*rank {other} 4 B 0x\w*29 - a matching receive tag 41 in MPI_COMM_WORLD"
                ),
                &format!(
                    r"(?s)Blocked sends: 1.*rank {other} 1 MiB 0x\w*413 - a matching receive tag 1043 in MPI_COMM_WORLD"
                ),
            ],
        )?;
        // Open MPI 5 has a second endpoint, for one-sided operations.
        let lists = column(&processes(&pid.to_string())?[0]["endpoints"], "unexpected");
        let first = lists
            .as_array()
            .into_iter()
            .flatten()
            .find_map(|list| list["oldest"].get(0))
            .context("none is unexpected")?;
        same(
            &first["mpi"],
            json!({"tag": 41, "communicator": 0, "source": other, "purpose": "point_to_point"}),
        )?;
    }
    Ok(())
}

pub(crate) fn a_stopped_rank(subject: &str) -> Result<()> {
    let [running, stopped] = deadlock(subject, has_all_posted)?;
    signal(stopped, Signal::STOP)?;
    processes_once(&running.to_string(), |all| {
        all[0]["endpoints"][0]["peers"][0]["silence_ms"].as_u64() >= Some(500)
    })?;
    says(stat(""), 1, &[r"rank 1 .* shm .* \d+\.\ds\n", "tag 42", "rank 1\n Problem: it is stopped"])?;
    signal(stopped, Signal::CONT)?;
    says(stat(&stopped.to_string()), 0, &["tag 42"])
}

pub(crate) fn under_ucx(subject: &str) -> Result<()> {
    deadlock(subject, |endpoint| endpoint["totals"]["shm"]["received_messages"].as_u64() >= Some(2))?;
    says(
        stat(""),
        0,
        &[r"\(UCX\), peers: 1", r"rank 0 \d+ on \S+ shm", r"rank 1 \d+ on \S+ shm", "kept by UCX"],
    )
}
