//! A minimal Debian with Open MPI, which a test may change.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rsfab_tests::{Job, Missing, namespaces, repo, tool};
use rustix::process::geteuid;
use tempfile::TempDir;

pub(crate) struct Root(TempDir);

impl Root {
    pub(crate) fn new() -> Result<Self> {
        ensure!(geteuid().is_root(), Missing("root's rights, to install a package".to_owned()));
        namespaces()?;
        tool("clean-root/.installed")?;
        let root = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
        for folder in ["upper/mnt", "work", "root"] {
            fs::create_dir_all(root.0.path().join(folder))?;
        }
        symlink(tool("clean-root")?, root.0.path().join("lower"))?;
        // As on any real host. Open MPI would otherwise ask a name server.
        let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
        fs::create_dir(root.changes().join("etc"))?;
        fs::write(root.changes().join("etc/hosts"), format!("127.0.0.1 localhost {host}"))?;
        let trial = root.job().arg("true").run()?;
        ensure!(trial.status.success(), Missing(format!("overlay mounts ({})", trial.stderr.trim())));
        Ok(root)
    }

    /// What is put here appears in the root.
    pub(crate) fn changes(&self) -> PathBuf {
        self.0.path().join("upper")
    }

    /// Copies a file in, and returns its path there.
    pub(crate) fn bring(&self, file: &Path) -> Result<PathBuf> {
        let inside = Path::new("mnt").join(file.file_name().context("not a file")?);
        fs::copy(file, self.changes().join(&inside))?;
        Ok(Path::new("/").join(inside))
    }

    /// Awaits `NAME=VALUE` words, which are all its environment, and a command.
    pub(crate) fn job(&self) -> Job {
        Job::new(repo().join("tests/packages/enter")).arg(self.0.path())
    }

    pub(crate) fn unprivileged_job(&self) -> Job {
        self.job().args(["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env"])
    }

    pub(crate) fn files(&self) -> Result<BTreeSet<String>> {
        let listing = self.job().args(["find", "/", "-xdev"]).run()?.success()?;
        Ok(listing.stdout.lines().map(str::to_owned).collect())
    }
}
