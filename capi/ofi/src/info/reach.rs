//! `FI_REMOTE_COMM`, where `FI_RSFAB_PATHS` allows no path between hosts.

use rsfab::settings::{Paths, Settings};

use crate::abi::*;

/// Launchers tell each rank the size of its job and how many of its ranks are on this host.
const RANK_COUNTS: [[&str; 2]; 2] =
    [["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], ["PMI_SIZE", "MPI_LOCALNRANKS"]];

/// Returns `caps` without `FI_REMOTE_COMM` if no other host can be reached, unless it is among those `asked` for.
///
/// Open MPI asks for it even in a job on one host, where shared memory is enough. So it is refused only to a job that
/// is known to span hosts.
pub(super) fn limit(caps: u64, asked: u64, settings: &Settings) -> Result<u64, String> {
    if settings.paths.intersects(Paths::NETWORK) {
        Ok(caps)
    } else if asked & FI_REMOTE_COMM == 0 {
        Ok(caps & !FI_REMOTE_COMM)
    } else if job_spans_hosts() {
        let cause = "this job spans hosts, and FI_RSFAB_PATHS allows no path between hosts";
        // The caller may go on with another provider, and say nothing.
        rsfab::warn_once!("rsfab is not offered: {cause}");
        Err(format!("caps: asked FI_REMOTE_COMM, but {cause}"))
    } else {
        Ok(caps)
    }
}

fn job_spans_hosts() -> bool {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    // Under `mpirun` the step that Slurm knows of is that of the launcher's daemons, so it is asked last.
    let by_ranks = RANK_COUNTS.into_iter().find_map(|[all, here]| Some(number(all)? > number(here)?));
    by_ranks.unwrap_or_else(|| number("SLURM_STEP_NUM_NODES").is_some_and(|hosts| hosts > 1))
}
