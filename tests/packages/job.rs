//! The MPI job that every kind of installation must carry.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rsfab_tests::mpi::{Layout, Mpi, Traffic, checker, judged};
use rsfab_tests::{Job, plugin_dir};
use serde::Deserialize;

const LAUNCHER: &str = "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca plm isolated -n 2";

/// How Open MPI reaches rsfab.
#[derive(Clone, Copy)]
pub(crate) enum Through {
    Libfabric,
    Ucx,
}

#[derive(Deserialize)]
struct Recipe {
    variables: BTreeMap<String, String>,
}

/// Returns the recipe of `rsfab env` for all traffic, as `NAME=VALUE` words.
///
/// Finding the plugins is the installation's job, so variables that name a file or folder are left out.
fn recipe(through: Through) -> Result<Vec<String>> {
    let command = Job::new(plugin_dir().join("rsfab")).args(["env", "openmpi4", "--json", "--all-traffic"]);
    let command = match through {
        Through::Libfabric => command,
        Through::Ucx => command.arg("--ucx"),
    };
    let recipe: Recipe = serde_json::from_str(&command.run()?.success()?.stdout)?;
    let variables = recipe.variables.iter().filter(|(_, value)| !value.contains('/'));
    Ok(variables.map(|(name, value)| format!("{name}={value}")).collect())
}

pub(crate) fn checker() -> Result<PathBuf> {
    checker::program(Mpi::Open4)
}

/// Appends the job to `start`. Fails unless rsfab's own counts show that it carried both ranks' data.
pub(crate) fn is_carried(start: Job, through: Through, checker: &Path) -> Result<()> {
    let job = start.args(["env", "FI_RSFAB_STATS=1"]).args(recipe(through)?);
    let job = job.args(LAUNCHER.split(' ')).arg(checker).arg("nonblocking");
    judged(job.run()?, |job| Traffic::of(job, Layout::OneHost { ranks: 2 })?.expect_total(1 << 20))
}
