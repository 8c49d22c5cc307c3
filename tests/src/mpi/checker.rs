//! Runs the byte-checking program in `tests/mpi/c`.

use std::path::PathBuf;

use crate::{Finished, compile_c, repo};
use anyhow::{Result, ensure};

use super::layout::Layout;
use super::mpis::Mpi;
use super::recipes::Recipe;
use super::traffic::{Traffic, judged, number_in};

pub fn program(mpi: Mpi) -> Result<PathBuf> {
    compile_c(&format!("check-{mpi}"), mpi.compiler()?, &repo().join("tests/mpi/c"), &["-pthread"])
}

/// What a rank prints when it has passed.
struct Report {
    pid: u64,
    verified_bytes: u64,
    remote_bytes: u64,
}

impl Report {
    fn parse(line: &str) -> Result<Self> {
        let field = |key| number_in(line, key);
        Ok(Self {
            pid: field("pid=")?,
            verified_bytes: field("verified_bytes=")?,
            remote_bytes: field("remote_bytes=")?,
        })
    }
}

/// Every rank must pass, and must have had from rsfab at least the bytes that it verified: under the recipes for all
/// traffic those from every other rank, and otherwise those from other hosts. Returns their sum.
pub fn judge(job: Finished, mpi: Mpi, recipe: Recipe, layout: Layout) -> Result<u64> {
    judged(job, |job| {
        let reports = job.stdout.lines().filter_map(|line| line.strip_prefix("passed "));
        let reports = reports.map(Report::parse).collect::<Result<Vec<_>>>()?;
        let ranks = layout.ranks();
        ensure!(reports.len() == ranks, "{} of {ranks} ranks passed", reports.len());
        let mut traffic = Traffic::on_paths(job, layout, &recipe.paths(mpi, layout))?;
        if recipe != Recipe::AllTraffic {
            traffic = traffic.between_hosts();
        }
        let mut total = 0;
        for Report { pid, verified_bytes, remote_bytes } in reports {
            ensure!(verified_bytes > 0, "pid {pid} verified nothing");
            let bytes = if recipe == Recipe::AllTraffic { verified_bytes } else { remote_bytes };
            traffic.expect_received(pid, bytes)?;
            total += bytes;
        }
        traffic.expect_total(total).map(|()| total)
    })
}

fn run(mpi: Mpi, recipe: Recipe, layout: Layout, arguments: &[&str]) -> Result<Finished> {
    mpi.launcher_by(recipe, layout)?.arg(program(mpi)?).args(arguments).run()
}

/// With all traffic through rsfab.
pub fn all(mpi: Mpi, layout: Layout) -> Result<u64> {
    all_by(Recipe::AllTraffic, mpi, layout)
}

/// Every section but the known faults.
pub fn all_by(recipe: Recipe, mpi: Mpi, layout: Layout) -> Result<u64> {
    let without = Vec::from_iter(recipe.known_faults(mpi).iter().flat_map(|section| ["--without", section]));
    judge(run(mpi, recipe, layout, &without)?, mpi, recipe, layout)
}

/// One section, even if [`all`] leaves it out.
pub fn section(mpi: Mpi, layout: Layout, name: &str) -> Result<()> {
    sections(mpi, layout, &[name]).map(drop)
}

pub fn section_by(recipe: Recipe, mpi: Mpi, layout: Layout, name: &str) -> Result<()> {
    judge(run(mpi, recipe, layout, &[name])?, mpi, recipe, layout).map(drop)
}

/// Runs only the named sections, with all traffic through rsfab. Returns the bytes that they verified.
pub fn sections(mpi: Mpi, layout: Layout, names: &[&str]) -> Result<u64> {
    judge(run(mpi, Recipe::AllTraffic, layout, names)?, mpi, Recipe::AllTraffic, layout)
}

/// Shows that each section can fail, and that none is left out without need.
pub fn finds_the_known_faults(recipe: Recipe, mpi: Mpi) -> Result<()> {
    for section in recipe.known_faults(mpi) {
        let job = run(mpi, recipe, Layout::OneHost { ranks: 2 }, &[section])?;
        let has_started = job.stdout.contains(&format!("section {section}")) || job.stderr.contains(section);
        ensure!(has_started && !job.status.success(), "{section} did not fail: {job}");
    }
    Ok(())
}
