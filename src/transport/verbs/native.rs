//! Fabrics that have a provider of their own, which is faster there than rsfab.

use crate::settings::{Paths, Settings};
use crate::sys::verbs::efa_device;

use super::Verbs;

/// Launchers number the ranks of a job in these.
const RANKS: [&str; 5] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];

/// Returns what to tell the user at the first contact between hosts, if this host has such a fabric. Only a job's first
/// rank says it, and not if the settings show that the user knows.
pub(crate) fn native_provider_notice(verbs: Option<&Verbs>, settings: &Settings) -> Option<String> {
    let is_first_rank = RANKS.iter().find_map(|name| std::env::var(name).ok()).is_none_or(|rank| rank == "0");
    if !is_first_rank || !settings.paths.contains(Paths::VERBS) || !settings.verbs.devices.is_empty() {
        return None;
    }
    let Some(port) = verbs.map(|verbs| verbs.port(0)) else {
        return efa_device().map(|device| {
            format!(
                "{device} is an EFA adapter, which rsfab cannot use, so traffic between hosts goes by UDP. The native \
                 provider is FI_PROVIDER=efa. FI_RSFAB_PATHS=^verbs silences this"
            )
        });
    };
    // The kernel calls them hfi1_0 and so on, and rdma-core's rule for udev renames them by their slots.
    ["hfi", "opa"].iter().any(|start| port.device.starts_with(start)).then(|| {
        format!(
            "{port} is an Omni-Path port, on which verbs takes a system call for every send. The native providers are \
             FI_PROVIDER=opx and psm2. FI_RSFAB_DEVICE={} silences this",
            port.device
        )
    })
}
