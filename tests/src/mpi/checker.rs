//! Runs the byte-checking program in `tests/mpi/c`.

use crate::{Job, compile_c, repo};
use anyhow::{Context, Result, ensure};

use super::layout::Layout;
use super::mpis::Mpi;
use super::traffic::{Traffic, judged};

fn sections_left_out(mpi: Mpi) -> &'static [&'static str] {
    match mpi {
        // 4.1.4's pml/cm ignores the offset of a contiguous send type, over any provider.
        Mpi::Open4 => &["alltoallw"],
        _ => &[],
    }
}

fn checker(mpi: Mpi, layout: Layout) -> Result<Job> {
    let sources = repo().join("tests/mpi/c");
    let program = compile_c(&format!("check-{mpi}"), mpi.compiler()?, &sources, &["-pthread"])?;
    Ok(mpi.launcher(layout)?.arg(program))
}

/// Every rank must pass, and must have had from rsfab at least the bytes that it verified. Returns their sum.
fn run(mpi: Mpi, layout: Layout, arguments: &[&str]) -> Result<u64> {
    judged(checker(mpi, layout)?.args(arguments).run()?, |job| {
        let reports: Vec<_> =
            job.stdout.lines().filter_map(|line| line.strip_prefix("passed pid=")).collect();
        let ranks = layout.ranks();
        ensure!(reports.len() == ranks, "{} of {ranks} ranks passed", reports.len());
        let traffic = Traffic::of(job, layout)?;
        let mut total = 0;
        for report in reports {
            let (pid, bytes) = report.split_once(" verified_bytes=").context("a report is cut short")?;
            let bytes = bytes.parse()?;
            ensure!(bytes > 0, "pid {pid} verified nothing");
            traffic.expect_received(pid.parse()?, bytes)?;
            total += bytes;
        }
        traffic.expect_total(total).map(|()| total)
    })
}

pub fn all(mpi: Mpi, layout: Layout) -> Result<u64> {
    let without = sections_left_out(mpi).iter().flat_map(|section| ["--without", section]);
    run(mpi, layout, &without.collect::<Vec<_>>())
}

/// One section, even if [`all`] leaves it out.
pub fn section(mpi: Mpi, layout: Layout, name: &str) -> Result<()> {
    run(mpi, layout, &[name]).map(drop)
}

/// The recipes must leave an MPI no other transport to fall back on.
pub fn fails_without_the_plugin(mpi: Mpi) -> Result<()> {
    let empty = tempfile::tempdir()?;
    let job = checker(mpi, Layout::OneHost { ranks: 2 })?
        .arg("blocking")
        .env("FI_PROVIDER_PATH", empty.path())
        .run()?;
    ensure!(!job.status.success() && !job.stdout.contains("section blocking"), "the job started: {job}");
    Ok(())
}
