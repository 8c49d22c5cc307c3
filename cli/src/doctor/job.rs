//! A job of two ranks on this host, which shows whether an MPI takes rsfab and gives right results over it.

use std::env;

use anyhow::{Context, Result};

use crate::exports::{self, Changes, Choice, Shell};
use crate::findings::Findings;
use crate::mpi::Mpi;
use crate::probe::{Probe, STATS_MARK};
use crate::sys::mpi::RANKS;

const SET_UP: &str = "eval \"$(rsfab env)\"";

/// What it took for the MPI to run over rsfab.
#[derive(PartialEq)]
pub(super) enum Needs {
    Nothing,
    Recipe,
}

struct Outcome {
    opened_rsfab: bool,
    wrong_results: Vec<String>,
}

/// Runs a job under `mpi`, and returns `None` if it cannot be made to use rsfab. `is_default` says that this is the MPI
/// which `mpiexec` runs, and so the one that the environment is taken to be set up for.
pub(super) fn examine(mpi: &Mpi, is_default: bool, findings: &mut Findings) -> Option<Needs> {
    let title = format!("{} {} ({})", mpi.kind.title(), mpi.version, mpi.launcher.display());
    if is_default && asks_for_rsfab() {
        match run(mpi, Changes::new()) {
            Ok(Outcome { opened_rsfab: true, wrong_results }) => {
                for wrong in wrong_results {
                    findings.fault(format!("under {title}, as it is set up, {wrong}"), SET_UP);
                }
                return Some(Needs::Nothing);
            }
            Ok(_) => findings.warn(format!("{title}, as it is set up, opens no rsfab endpoint"), SET_UP),
            Err(error) => {
                findings.fault(format!("{title}, as it is set up, does not run: {error:#}"), SET_UP)
            }
        }
    }
    let recipe =
        Shell::read().and_then(|shell| exports::changes_for(mpi.kind, Some(mpi), Choice::default(), &shell));
    let problem = match recipe.and_then(|changes| run(mpi, changes)) {
        Ok(Outcome { opened_rsfab: true, wrong_results }) => {
            for wrong in wrong_results {
                findings.fault(
                    format!("under {title}, with the exports of `rsfab env`, {wrong}"),
                    "unset your own settings of that MPI, or use another release of it",
                );
            }
            return Some(Needs::Recipe);
        }
        Ok(_) => "it started, but opened no rsfab endpoint".to_owned(),
        Err(error) => format!("{error:#}"),
    };
    findings.fault(
        format!("{title} does not run over rsfab: {problem}"),
        "use a build of it with libfabric support, or take it off PATH; FI_LOG_LEVEL=warn shows what it asks for",
    );
    None
}

fn asks_for_rsfab() -> bool {
    let names_it = |list: String| !list.starts_with('^') && list.to_lowercase().contains("rsfab");
    ["FI_PROVIDER", "I_MPI_OFI_PROVIDER", "UCX_TLS"]
        .into_iter()
        .filter_map(|name| env::var(name).ok())
        .any(names_it)
}

fn run(mpi: &Mpi, changes: Changes) -> Result<Outcome> {
    let library = mpi.own_library().context("its library is not in the launcher's prefix")?;
    let probe = Probe::new("mpi", Some(&library)).changed(changes).env("FI_RSFAB_STATS", "1");
    let (wrong_results, output) = probe.launched_by(mpi.launcher_on_this_host(RANKS))?.run()?;
    Ok(Outcome { opened_rsfab: output.contains(STATS_MARK), wrong_results })
}
