//! The command, and the MPIs as a user has them: on `PATH`, with no recipe.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Finished, Hosts, Job, plugin_dir, program, repo};
use serde_json::Value;

const WATCHDOG: Duration = Duration::from_secs(90);

/// It is built beside the plugins.
pub(crate) fn command() -> Result<PathBuf> {
    let command = plugin_dir().join("rsfab");
    ensure!(command.exists(), "{} is not built: run make", command.display());
    Ok(command)
}

pub(crate) fn rsfab() -> Result<Job> {
    Ok(Job::new(command()?).timeout(WATCHDOG))
}

pub(crate) fn mpi_folder(mpi: Mpi) -> Result<PathBuf> {
    Ok(match mpi {
        Mpi::Open4 => program("mpiexec.openmpi")?.with_file_name(""),
        _ => mpi.file("bin")?,
    })
}

/// What loading the MPI's module would do.
pub(crate) fn with_module(job: Job, mpi: Mpi) -> Result<Job> {
    let job = job.env("PATH", format!("{}:{}", mpi_folder(mpi)?.display(), env::var("PATH")?));
    Ok(match mpi {
        Mpi::Intel => job.env("I_MPI_ROOT", mpi.file("")?).env("LD_LIBRARY_PATH", mpi.file("lib")?),
        _ => job,
    })
}

/// Runs a shell line on host-a, after `setup` has run on host-c. `$RSFAB` is the command, and `$AGENT` stands for ssh.
pub(crate) fn on_three_hosts(setup: &str, line: &str) -> Result<Job> {
    let start = r#"ip netns exec host-c sh -c "$0" &&
        exec ip netns exec host-a unshare --uts sh -c "hostname host-a || exit; $1""#;
    let job = Hosts::on_a_switch(3).around(Job::new("sh").args(["-c", start, setup, line]))?;
    Ok(job.env("RSFAB", command()?).env("AGENT", repo().join("scripts/on-host")).timeout(WATCHDOG))
}

/// The start of a shell line that puts `each` ranks on each of `hosts`.
pub(crate) fn launcher(mpi: Mpi, hosts: &[&str], each: usize) -> String {
    let slots: Vec<_> = hosts.iter().map(|host| format!("{host}:{each}")).collect();
    let open_mpi = format!("--allow-run-as-root --bind-to none -H {}", slots.join(","));
    let flags = match mpi {
        Mpi::Open4 => format!(r#"--mca plm_rsh_agent "$AGENT" --mca plm_rsh_no_tree_spawn 1 {open_mpi}"#),
        Mpi::Open5 => format!(r#"--prtemca plm_ssh_agent "$AGENT" {open_mpi}"#),
        _ => format!(r#"-launcher rsh -launcher-exec "$AGENT" -hosts {} -ppn {each}"#, hosts.join(",")),
    };
    format!("I_MPI_PIN=0 mpiexec {flags} -n {}", hosts.len() * each)
}

pub(crate) fn expect(job: &Finished, status: i32, phrases: &[&str]) -> Result<()> {
    ensure!(job.status.code() == Some(status), "expected status {status}: {job}");
    for phrase in phrases {
        ensure!(job.stdout.contains(phrase) || job.stderr.contains(phrase), "expected {phrase:?}: {job}");
    }
    Ok(())
}

/// A launcher may add its own remarks after the report.
pub(crate) fn report(job: &Finished) -> Result<Value> {
    let first = serde_json::Deserializer::from_str(&job.stdout).into_iter().next();
    first.and_then(Result::ok).with_context(|| format!("no JSON: {job}"))
}

pub(crate) fn entries<'a>(report: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> {
    report[list].as_array().into_iter().flatten()
}
