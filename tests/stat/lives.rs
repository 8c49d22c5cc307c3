//! Finding the right process, as processes fork, end and live in namespaces.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::stage::{column, processes, processes_once, same, says, signal, start, stat};

pub(crate) fn a_forked_child(subject: &str) -> Result<()> {
    let [parent, child] = start(subject)?;
    let both = Value::from(processes("")?);
    same(&column(&both, "own_pid"), json!([parent, child]))?;
    ensure!(both[0]["endpoints"] != both[1]["endpoints"], "the child reports its parent's endpoints");
    // The child keeps the parent's socket open, with nobody to answer.
    signal(parent, Signal::KILL)?;
    same(&processes_once("", |all| all.len() == 1)?[0]["pid"], json!(child))?;
    says(stat(&parent.to_string()), 3, &["there is no process"])
}

pub(crate) fn pid_namespaces(subject: &str) -> Result<()> {
    for _ in 0..2 {
        start::<1>(&format!("unshare --pid --fork env {subject}"))?;
    }
    let both = processes("")?;
    same(&column(&both.clone().into(), "own_pid"), json!([1, 1]))?;
    for process in both {
        same(&processes(&process["pid"].to_string())?.into(), json!([process]))?;
    }
    let mut from_inside = std::process::Command::new("unshare");
    from_inside.args(["--pid", "--fork", "--mount-proc"]).arg(crate::stage::command_file()).arg("stat");
    says(from_inside, 0, &["Process 1 of another PID namespace"])
}

pub(crate) fn absences(subject: &str) -> Result<()> {
    let [pid] = start(&format!("unshare --net env FI_RSFAB_PATHS=shm {subject}"))?;
    says(stat(""), 3, &["none of your processes"])?;
    says(stat(&pid.to_string()), 3, &["another network namespace: run nsenter"])?;
    says(stat(&std::process::id().to_string()), 3, &["does not use rsfab"])?;
    says(stat("4000000"), 3, &["there is no process 4000000"])?;
    says(stat("--limit 10001"), 2, &["--limit"])
}

pub(crate) fn a_watch(subject: &str) -> Result<()> {
    let [pid] = start(subject)?;
    for is_reader_first in [true, false] {
        let mut watch =
            stat(&format!("{pid} --watch --interval 20ms --json")).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(watch.stdout.take().context("no pipe")?).lines();
        for _ in 0..3 {
            let report: Value = serde_json::from_str(&lines.next().context("the watch has ended")??)?;
            same(&column(&report["processes"], "pid"), json!([pid]))?;
        }
        if is_reader_first {
            drop(lines);
        } else {
            signal(pid, Signal::KILL)?;
            lines.try_for_each(|line| line.map(drop))?;
        }
        ensure!(watch.wait()?.success(), "the watch failed");
    }
    Ok(())
}
