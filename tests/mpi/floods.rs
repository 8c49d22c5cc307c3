//! A sender that outruns its receiver: every message arrives, and neither rank grows without bound.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::mpi::{Layout, Mpi, Recipe, judged, number_in};
use rsfab_tests::{Finished, Stderr, compile_c, repo, trial};

use crate::{DISTANT_PAIR, PAIR};

const MOST_MEBIBYTES: u64 = 150;
/// The MPI has pools of its own, which keep some.
const MOST_KEPT_MEBIBYTES: u64 = 20;

/// What the program in `floods` prints for each rank. Memory is in MiB.
struct Report {
    checked: u64,
    before: u64,
    peak: u64,
    after: u64,
}

impl Report {
    fn of(job: &Finished, rank: usize) -> Result<Self> {
        let line = job.stdout.lines().find(|line| line.starts_with(&format!("rank={rank} ")));
        let line = line.with_context(|| format!("rank {rank} has not finished"))?;
        let field = |key| number_in(line, key);
        Ok(Self {
            checked: field("checked=")?,
            before: field("before=")?,
            peak: field("peak=")?,
            after: field("after=")?,
        })
    }
}

#[derive(Clone, Copy)]
enum Flood {
    Late { count: u64, bytes: u64, seconds: u64 },
    Sleeper { bytes: u64, seconds: u64 },
    LastFirst { count: u64, bytes: u64 },
}

impl Flood {
    fn arguments(self) -> String {
        match self {
            Self::Late { count, bytes, seconds } => format!("late {count} {bytes} {seconds}"),
            Self::Sleeper { bytes, seconds } => format!("sleeper {bytes} {seconds}"),
            Self::LastFirst { count, bytes } => format!("last_first {count} {bytes}"),
        }
    }

    fn judge(self, mpi: Mpi, job: &Finished) -> Result<()> {
        let (sender, receiver) = (Report::of(job, 0)?, Report::of(job, 1)?);
        let stderr = Stderr::parse(&job.stderr)?;
        let carried = stderr.stats.iter().map(|line| line.received_messages).max().unwrap_or(0);
        ensure!(carried >= receiver.checked, "rsfab carried only {carried} messages");
        let is_about_the_flood = |warning: &str| warning.contains("FI_RSFAB_UNEXPECTED_LIMIT");
        ensure!(stderr.warnings().all(is_about_the_flood), "rsfab gave a warning");
        ensure!(sender.peak.max(receiver.peak) < MOST_MEBIBYTES, "a rank held too much");
        match self {
            Self::Late { count, .. } | Self::LastFirst { count, .. } => {
                ensure!(receiver.checked == count, "messages are missing")
            }
            Self::Sleeper { .. } => {
                ensure!(receiver.checked > 1000, "that was no flood");
                // MVAPICH tells malloc to keep 32 MiB at the top of a heap.
                let may_keep = MOST_KEPT_MEBIBYTES + if mpi == Mpi::Mvapich { 32 } else { 0 };
                ensure!(receiver.after < receiver.before + may_keep, "the memory was kept");
            }
        }
        Ok(())
    }

    fn trial(self, mpi: Mpi, name: &str, recipe: Recipe, layout: Layout) -> Trial {
        trial(format!("{mpi}::floods::{name}"), move || {
            let sources = repo().join("tests/mpi/floods");
            let program = compile_c(&format!("floods-{mpi}"), mpi.compiler()?, &sources, &[])?;
            let job = mpi.launcher_by(recipe, layout)?.arg(program).args(self.arguments().split(' '));
            judged(job.run()?, |job| self.judge(mpi, job))
        })
    }
}

pub(crate) fn trials(mpi: Mpi, all: bool) -> Vec<Trial> {
    let tiny_for_a_sleeper = Flood::Sleeper { bytes: 8, seconds: 4 };
    let many_for_a_latecomer = Flood::Late { count: 150_000, bytes: 4096, seconds: 3 };
    let on_one_host = |flood: Flood, name| flood.trial(mpi, name, Recipe::AllTraffic, PAIR);
    let mut trials = Vec::new();
    if all || mpi == Mpi::Mpich {
        trials.extend([
            on_one_host(Flood::Late { count: 20_000, bytes: 4096, seconds: 12 }, "a_very_late_receiver"),
            on_one_host(many_for_a_latecomer, "a_late_receiver"),
        ]);
    }
    if all || mpi == Mpi::Open5 {
        trials.extend([
            on_one_host(tiny_for_a_sleeper, "a_sleeper"),
            on_one_host(Flood::LastFirst { count: 100_000, bytes: 8 }, "taken_last_first"),
            tiny_for_a_sleeper.trial(mpi, "a_sleeper_by_the_recipe", Recipe::Default, DISTANT_PAIR),
        ]);
    }
    if all {
        trials.push(many_for_a_latecomer.trial(
            mpi,
            "a_late_receiver_by_the_recipe",
            Recipe::Default,
            DISTANT_PAIR,
        ));
    }
    trials
}
