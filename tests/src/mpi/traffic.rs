//! Proof that a job's bytes went through rsfab: an MPI can select a provider and then send it nothing.

use std::collections::HashSet;

use crate::{Finished, PathStats, Stderr, check_paths};
use anyhow::{Context, Result, ensure};

use super::layout::Layout;

/// What rsfab counted between the ranks of one job.
pub struct Traffic(Vec<PathStats>);

impl Traffic {
    /// Fails unless rsfab warned of nothing, and every rank both sent and received on each of its paths.
    pub fn of(job: &Finished, layout: Layout) -> Result<Self> {
        Self::on_paths(job, layout, layout.paths())
    }

    /// As [`Self::of`], for a job that gives rsfab only some of its layout's paths.
    pub fn on_paths(job: &Finished, layout: Layout, paths: &[&str]) -> Result<Self> {
        let stderr = Stderr::parse(&job.stderr)?;
        ensure!(stderr.warnings().count() == 0, "rsfab gave a warning");
        check_paths(&job.stderr, "any", layout.link())?;
        let mut stats = stderr.stats;
        stats.retain(|line| paths.contains(&line.path.as_str()));
        let ranks = layout.ranks();
        for &path in paths {
            let active = stats
                .iter()
                .filter(|line| line.path == path && line.sent_bytes > 0 && line.received_bytes > 0);
            let active = active.map(|line| line.pid).collect::<HashSet<_>>().len();
            ensure!(active == ranks, "{active} of {ranks} ranks used rsfab's {path} path");
        }
        Ok(Self(stats))
    }

    pub fn between_hosts(mut self) -> Self {
        self.0.retain(|line| line.path != "shm");
        self
    }

    pub fn expect_total(&self, bytes: u64) -> Result<()> {
        let sent: u64 = self.0.iter().map(|line| line.sent_bytes).sum();
        let received: u64 = self.0.iter().map(|line| line.received_bytes).sum();
        // The target of RDMA by a remote key takes no part in it, and so cannot count the bytes.
        let perhaps_unseen: u64 = self.0.iter().map(|line| line.rdma_sent_bytes).sum();
        let counts_all_sent = self.0.iter().all(|line| line.path != "verbs");
        ensure!(
            received + perhaps_unseen >= bytes && (sent >= bytes || !counts_all_sent),
            "the job moved at least {bytes} bytes, but rsfab sent {sent} and received {received}"
        );
        Ok(())
    }

    /// A rank cannot count what others write to it by a remote key, so all their RDMA is put down to it.
    pub fn expect_received(&self, pid: u64, bytes: u64) -> Result<()> {
        let share =
            |line: &PathStats| if line.pid == pid { line.received_bytes } else { line.rdma_sent_bytes };
        let received: u64 = self.0.iter().map(share).sum();
        ensure!(received >= bytes, "pid {pid} got {bytes} bytes, but only {received} through rsfab");
        Ok(())
    }
}

/// Runs `judge` on a job that succeeded, adding the job's command and output to any complaint.
pub fn judged<T>(job: Finished, judge: impl FnOnce(&Finished) -> Result<T>) -> Result<T> {
    let job = job.success()?;
    judge(&job).map_err(|error| anyhow::anyhow!("{error:#}\n{job}"))
}

/// The number after `key`, such as `pid=`, in a line that a rank has printed.
pub fn number_in(line: &str, key: &str) -> Result<u64> {
    let value = line.split(' ').find_map(|field| field.strip_prefix(key));
    Ok(value.with_context(|| format!("no {key} in {line:?}"))?.parse()?)
}
