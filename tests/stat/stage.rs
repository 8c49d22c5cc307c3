//! Runs each case again as a process of its own, under the watchdog and in new namespaces. So it sees only the
//! processes that it has started, and all of them end with it.

use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use rsfab_tests::mpi::{Layout, Mpi};
use rsfab_tests::{Job, Missing, compile_c, namespaces, plugin_dir, program, repo};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;

const PERFORM: &str = "--perform";

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// `c/subject.c`, in this state.
    Own(&'static str),
    Deadlock(Mpi),
}

pub(crate) struct Case {
    pub name: String,
    pub subject: Subject,
    /// It is given the subject's command line.
    pub check: fn(&str) -> Result<()>,
}

impl Subject {
    pub(crate) fn job(self) -> Result<Job> {
        match self {
            Self::Own(state) => {
                Job::new(compile("subject", "tests/stat/c/subject.c")?).arg(state).over_rsfab()
            }
            Self::Deadlock(mpi) => {
                let source = repo().join("tests/stat/c/deadlock.c");
                let deadlock = compile_c(&format!("deadlock-{mpi}"), mpi.compiler()?, &source, &[])?;
                Ok(mpi.launcher(Layout::OneHost { ranks: 2 })?.arg(deadlock))
            }
        }
    }
}

pub(crate) fn compile(name: &str, source: &str) -> Result<PathBuf> {
    let compiler = Job::new(program("cc")?).arg("-I").arg(repo().join("capi/ofi/include"));
    compile_c(name, compiler, &repo().join(source), &["-lfabric"])
}

impl Case {
    pub(crate) fn stage(&self) -> Result<()> {
        ensure!(command_file().exists(), "{} is not built: run make", command_file().display());
        if self.name.contains("another_user") && !geteuid().is_root() {
            return Err(Missing("root, to act as two users".to_owned()).into());
        } else if self.name.contains("lossy") {
            program("nft")?;
        }
        let job = Job::new(&namespaces()?[0]).args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
        let job = job.arg(env::current_exe()?).args([PERFORM, &self.name, &self.subject.job()?.to_string()]);
        // Open MPI names its files by PID, and every namespace has the same ones.
        let scratch = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
        job.env("TMPDIR", scratch.path()).timeout(Duration::from_secs(60)).run()?.success().map(drop)
    }
}

pub(crate) fn perform_if_asked(cases: &[Case]) -> Option<ExitCode> {
    let [_, flag, name, subject] = &env::args().collect::<Vec<_>>()[..] else { return None };
    let outcome = (cases.iter().find(|case| flag == PERFORM && case.name == *name)?.check)(subject);
    Some(
        outcome.inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    )
}

/// Returns the PIDs that the subject's `N` processes have for themselves, lowest first, once all are ready.
pub(crate) fn start<const N: usize>(subject: &str) -> Result<[u32; N]> {
    let mut child =
        Command::new("sh").args(["-c", &format!("exec env {subject}")]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    let mut pids: Vec<u32> =
        lines.by_ref().filter_map(|line| line.strip_prefix("ready ")?.trim().parse().ok()).take(N).collect();
    thread::spawn(move || (lines.count(), child.wait()));
    pids.sort_unstable();
    pids.try_into().ok().context("the subject ended before it was ready")
}

pub(crate) fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(pid.try_into()?).context("PID 0")?, signal)?)
}

pub(crate) fn command_file() -> PathBuf {
    plugin_dir().join("rsfab")
}

pub(crate) fn stat(arguments: &str) -> Command {
    let mut command = Command::new(command_file());
    command.arg("stat").args(arguments.split_whitespace());
    command
}

/// Returns all that it prints, which also goes into the report of a failure.
pub(crate) fn run(mut command: Command, status: i32) -> Result<String> {
    let output = command.output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("{command:?}\n{text:.4000}");
    ensure!(output.status.code() == Some(status), "{command:?} ended with {}, not {status}", output.status);
    Ok(text)
}

/// With runs of spaces made one, so that the columns' widths do not matter.
pub(crate) fn says(command: Command, status: i32, patterns: &[&str]) -> Result<()> {
    let text = regex::Regex::new(" +")?.replace_all(&run(command, status)?, " ").into_owned();
    for pattern in patterns {
        ensure!(regex::Regex::new(pattern)?.is_match(&text), "nothing matches {pattern}");
    }
    Ok(())
}

/// The processes that `--json` lists, as soon as they are `wanted`. The watchdog bounds the wait.
pub(crate) fn processes_once(arguments: &str, wanted: impl Fn(&[Value]) -> bool) -> Result<Vec<Value>> {
    loop {
        let output = stat(arguments).arg("--json").output()?;
        let report: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        let processes = report["processes"].as_array().context("no list of processes")?;
        if wanted(processes) {
            return Ok(processes.clone());
        }
        println!("not yet: {:.2000}", report.to_string());
        thread::sleep(Duration::from_millis(100));
    }
}

pub(crate) fn processes(arguments: &str) -> Result<Vec<Value>> {
    processes_once(arguments, |_| true)
}

/// One field of each object of a list.
pub(crate) fn column(list: &Value, field: &str) -> Value {
    list.as_array().into_iter().flatten().map(|entry| entry[field].clone()).collect()
}

#[track_caller]
pub(crate) fn same(found: &Value, expected: Value) -> Result<()> {
    ensure!(*found == expected, "{}: found {found}, not {expected}", std::panic::Location::caller());
    Ok(())
}
