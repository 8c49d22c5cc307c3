//! Other people's programs, as the MPIs ship them: IMB with Intel MPI, and OSU with MVAPICH.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use anyhow::{Result, ensure};
use rsfab_tests::Finished;
use rsfab_tests::mpi::{Layout, Mpi, Traffic, judged};

pub(crate) const PAIR: Layout = Layout::OneHost { ranks: 2 };
const LONGEST: u64 = 1 << 20;
const ITERATIONS: u64 = 4;

/// Runs a program on `mpi`, whichever MPI of the same ABI it was linked with.
fn run_on(mpi: Mpi, layout: Layout, program: &Path, arguments: &str) -> Result<Finished> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    for soname in ["libmpi.so.0", "libmpi.so.12"] {
        symlink(mpi.file("lib/libmpi.so")?, folder.path().join(soname))?;
    }
    // A copy escapes the relative rpath that leads back to the program's own MPI.
    let copy = folder.path().join("benchmark");
    fs::copy(program, &copy)?;
    let libraries = env::join_paths([folder.path(), &mpi.file("lib")?])?;
    mpi.launcher(layout)?.env("LD_LIBRARY_PATH", libraries).arg(copy).args(arguments.split(' ')).run()
}

/// One of Intel's benchmark programs.
#[derive(Clone, Copy)]
pub(crate) struct Imb {
    pub(crate) name: &'static str,
    benchmarks: u64,
}

pub(crate) const IMB: [Imb; 3] = [
    Imb { name: "mpi1", benchmarks: 19 },
    Imb { name: "nbc", benchmarks: 13 },
    Imb { name: "rma", benchmarks: 26 },
];

impl Imb {
    pub(crate) fn run(self, mpi: Mpi, layout: Layout) -> Result<()> {
        /// Barriers and single-element atomics move next to nothing.
        const WITHOUT_PAYLOAD: u64 = 4;
        let Self { name, benchmarks } = self;
        let program = Mpi::Intel.file(&format!("bin/IMB-{}", name.to_uppercase()))?;
        let arguments = format!("-iter {ITERATIONS} -iter_policy off -msglog 0:{}", LONGEST.ilog2());
        judged(run_on(mpi, layout, &program, &arguments)?, |job| {
            let started = job.stdout.matches("# Benchmarking ").count() as u64;
            ensure!(started == benchmarks, "{started} of {benchmarks} benchmarks ran");
            ensure!(job.stdout.contains("All processes entering MPI_Finalize"), "it did not finish");
            // Each of the rest moves the longest message at least once per iteration.
            Traffic::of(job, layout)?.expect_total((benchmarks - WITHOUT_PAYLOAD) * ITERATIONS * LONGEST)
        })
    }
}

/// An OSU benchmark that can validate its data.
#[derive(Clone, Copy)]
pub(crate) struct Osu {
    folder: &'static str,
    pub(crate) name: &'static str,
}

pub(crate) const OSU: [Osu; 20] = [
    Osu::point_to_point("latency"),
    Osu::point_to_point("bw"),
    Osu::point_to_point("bibw"),
    Osu::point_to_point("mbw_mr"),
    Osu::point_to_point("multi_lat"),
    Osu::collective("allgather"),
    Osu::collective("allgatherv"),
    Osu::collective("allreduce"),
    Osu::collective("alltoall"),
    Osu::collective("alltoallv"),
    Osu::collective("alltoallw"),
    Osu::collective("bcast"),
    Osu::collective("gather"),
    Osu::collective("gatherv"),
    Osu::collective("iallreduce"),
    Osu::collective("ialltoall"),
    Osu::collective("reduce"),
    Osu::collective("reduce_scatter"),
    Osu::collective("scatter"),
    Osu::collective("scatterv"),
];

impl Osu {
    const fn point_to_point(name: &'static str) -> Self {
        Self { folder: "pt2pt", name }
    }

    const fn collective(name: &'static str) -> Self {
        Self { folder: "collective", name }
    }

    pub(crate) fn run(self, mpi: Mpi) -> Result<()> {
        let Self { folder, name } = self;
        let program = Mpi::Mvapich.file(&format!("libexec/osu-micro-benchmarks/mpi/{folder}/osu_{name}"))?;
        let arguments = format!("--validation -i {ITERATIONS} -x 1 -m 1:{LONGEST}");
        judged(run_on(mpi, PAIR, &program, &arguments)?, |job| {
            let rows = job.stdout.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_digit()));
            let rows: Vec<_> = rows.collect();
            ensure!(rows.iter().all(|row| row.ends_with("Pass")), "validation failed");
            let finished = rows.last().is_some_and(|row| row.starts_with(&format!("{LONGEST} ")));
            ensure!(finished, "it stopped before the longest message");
            Traffic::of(job, PAIR)?.expect_total(ITERATIONS * LONGEST)
        })
    }
}
