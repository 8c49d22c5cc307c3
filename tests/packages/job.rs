//! The MPI job that every kind of installation must carry.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rsfab_tests::mpi::{Layout, Mpi, Traffic, judged};
use rsfab_tests::{Job, compile_c, repo};

pub const OVER_LIBFABRIC: &str = "-x FI_PROVIDER=rsfab --mca pml cm --mca mtl ofi --mca osc pt2pt";
pub const OVER_UCX: &str =
    "-x UCX_TLS=rsfab,self --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
const LAUNCHER: &str = "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca plm isolated --mca btl self \
     -x FI_RSFAB_STATS=1 -n 2";

pub fn checker() -> Result<PathBuf> {
    compile_c("check-packages", Mpi::Open4.compiler()?, &repo().join("tests/mpi/c"), &["-pthread"])
}

/// Appends the job to `start`. Fails unless rsfab's own counts show that it carried both ranks' data.
pub fn is_carried(start: Job, transport: &str, checker: &Path) -> Result<()> {
    let job = start.args(LAUNCHER.split(' ')).args(transport.split(' ')).arg(checker).arg("nonblocking");
    judged(job.run()?, |job| Traffic::of(job, Layout::OneHost { ranks: 2 })?.expect_total(1 << 20))
}
