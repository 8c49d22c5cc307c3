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

/// Runs the job that `launching` makes from the checker's path, and requires that it fails before the
/// section `blocking`, which the job must name.
pub fn expect(mpi: Mpi, launching: impl FnOnce(&Path) -> Job) -> Result<Finished> {
    let checker = checker::program(mpi)?;
    let job = match mpi {
        Mpi::Open5 | Mpi::Open5OnUcx => {
            let ranks = Ranks::running(&checker)?;
            let job = launching(&ranks.program()).run_until(ranks.watch())?;
            ensure!(ranks.lock_file().exists(), "no rank was started: {job}");
            job
        }
        _ => launching(&checker).run()?,
    };
    ensure!(!job.status.success() && !job.stdout.contains("section blocking"), "the job ran: {job}");
    Ok(job)
}

/// The recipes for all traffic must leave an MPI no other transport to fall back on.
pub fn without_the_plugin(mpi: Mpi) -> Result<()> {
    let empty = tempfile::tempdir()?;
    let launcher = mpi.launcher(Layout::OneHost { ranks: 2 })?.env("FI_PROVIDER_PATH", empty.path());
    expect(mpi, |checker| launcher.arg(checker).arg("blocking")).map(drop)
}

/// A folder with a wrapper for the ranks' program. It holds a shared lock on a file there until the rank ends.
struct Ranks {
    folder: TempDir,
}

impl Ranks {
    fn running(wrapped: &Path) -> Result<Self> {
        let ranks = Self { folder: tempfile::tempdir()? };
        let [flock, lock, wrapped] = [&program("flock")?, &ranks.lock_file(), wrapped]
            .map(|path| shell_words::quote(&path.to_string_lossy()).into_owned());
        fs::write(
            ranks.program(),
            format!("#!/bin/sh\nexec {flock} --shared --no-fork {lock} {wrapped} \"$@\"\n"),
        )?;
        fs::set_permissions(ranks.program(), PermissionsExt::from_mode(0o700))?;
        Ok(ranks)
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("program")
    }

    fn lock_file(&self) -> PathBuf {
        self.folder.path().join("lock")
    }

    /// The first rank creates the file, so this is false until one has started.
    fn have_ended(&self) -> bool {
        File::open(self.lock_file()).is_ok_and(|file| file.try_lock().is_ok())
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
