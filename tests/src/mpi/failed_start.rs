//! Jobs that must fail before the checker's first section.
//!
//! Open MPI 5's launcher kills the other ranks when one fails. If one of them was still talking to it, PMIx 5.0.8 then
//! locks an object that it has freed, and the launcher never exits. On a busy machine that happens to a few jobs in a
//! hundred, with or without rsfab. So under that MPI the ranks themselves are watched.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::checker;
use super::layout::Layout;
use super::mpis::Mpi;
use crate::{Finished, Job, program};

/// How long the launcher may take to exit, or to start another rank, while no rank is alive.
const LAUNCHER_GRACE: Duration = Duration::from_secs(10);

/// Runs the job that `launching` makes, and requires that it fails before any rank reaches the section `blocking`.
/// `launching` is given the program that each rank must run, which needs no arguments.
pub fn expect(mpi: Mpi, launching: impl FnOnce(&Path) -> Result<Job>) -> Result<Finished> {
    let ranks = Ranks::new(&checker::program(mpi)?)?;
    let job = launching(&ranks.file("program"))?;
    let mut job = if mpi == Mpi::Open5 { job.run_until(ranks.watch())? } else { job.run()? };
    job.stdout += &ranks.output("stdout");
    job.stderr += &ranks.output("stderr");
    ensure!(!job.status.success() && !job.stdout.contains("section blocking"), "the job ran: {job}");
    Ok(job)
}

/// The recipes for all traffic must leave an MPI no other transport to fall back on.
pub fn without_the_plugin(mpi: Mpi) -> Result<()> {
    let empty = tempfile::tempdir()?;
    let launcher = mpi.launcher(Layout::OneHost { ranks: 2 })?.env("FI_PROVIDER_PATH", empty.path());
    expect(mpi, |program| Ok(launcher.arg(program))).map(drop)
}

/// A folder with a program that runs the checker. Each rank writes its output there, where a stuck launcher cannot
/// lose it, and holds a shared lock on the file `alive` until it ends.
struct Ranks {
    folder: TempDir,
}

impl Ranks {
    fn new(checker: &Path) -> Result<Self> {
        let ranks = Self { folder: tempfile::tempdir()? };
        let quoted = |path: &Path| shell_words::quote(&path.to_string_lossy()).into_owned();
        let [flock, checker] = [&program("flock")?, checker].map(quoted);
        let [alive, stdout, stderr] = ["alive", "stdout", "stderr"].map(|name| quoted(&ranks.file(name)));
        let line =
            format!("exec {flock} --shared --no-fork {alive} {checker} blocking >>{stdout} 2>>{stderr}");
        fs::write(ranks.file("program"), format!("#!/bin/sh\n{line}\n"))?;
        fs::set_permissions(ranks.file("program"), PermissionsExt::from_mode(0o700))?;
        Ok(ranks)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// It is empty if no rank was started.
    fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.file(name)).unwrap_or_default()).into_owned()
    }

    /// The first rank creates the file, so this is false until one has started.
    fn have_ended(&self) -> bool {
        File::open(self.file("alive")).is_ok_and(|file| file.try_lock().is_ok())
    }

    /// Returns a test of whether the launcher has outlived the ranks. A rank that hangs keeps it false, and so still
    /// meets the job's watchdog.
    fn watch(&self) -> impl FnMut() -> bool {
        let mut last_alive = Instant::now();
        move || {
            if !self.have_ended() {
                last_alive = Instant::now();
            }
            last_alive.elapsed() > LAUNCHER_GRACE
        }
    }
}
