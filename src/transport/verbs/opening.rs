//! Opening the verbs path, or saying why not.

use std::io;
use std::sync::Arc;

use ipnet::IpNet;
use rustix::thread::{CapabilitySet, capabilities};

use crate::progress::HelperHandle;
use crate::settings::{Paths, Settings, VerbsSettings};
use crate::sys::process::{Resource, soft_limit};
use crate::sys::verbs::{self, Adapter, DatagramReceiver, GRH_LEN, Membership, VerbsPort};
use crate::warn_once;

use super::choice::{Choice, Placement, choose, choose_partition};
use super::routes::Handles;
use super::{Rail, Verbs};

/// The pools of a transport take at most these many datagrams, whatever the size of the job.
const MOST_RECEIVES: usize = 1024;
const MOST_SENDS: usize = 256;
/// With less, one burst would overrun them.
const LEAST_POOLS: usize = 512 << 10;
/// Launchers number the ranks of a host in these.
const LOCAL_RANKS: [&str; 4] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"];

/// Whether endpoints are likely to have the verbs path.
pub fn has_device(settings: &Settings) -> bool {
    settings.paths.contains(Paths::VERBS)
        && verbs::device_names().is_ok_and(|names| names.iter().any(|name| settings.verbs.allows(name, None)))
}

/// Returns half of what may be pinned, to leave some for transfers and for other libraries.
fn pool_budget() -> usize {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    soft_limit(Resource::RLIMIT_MEMLOCK).filter(|_| !is_exempt).map_or(usize::MAX, |limit| limit as usize / 2)
}

fn placement() -> Placement {
    let local_rank = LOCAL_RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
    Placement { numa_node: verbs::own_numa_node(), number: local_rank.unwrap_or(std::process::id() as usize) }
}

enum OpenError {
    /// Nothing is wrong, as on any healthy host without RDMA.
    Absent(String),
    Fault(String),
}

impl Verbs {
    /// `networks` are the host's IP networks.
    pub(crate) fn open(
        settings: &VerbsSettings,
        networks: &[IpNet],
        helper: &HelperHandle,
    ) -> Option<(Self, DatagramReceiver)> {
        match Self::open_best(settings, networks, helper) {
            Ok(opened) => return Some(opened),
            Err(OpenError::Absent(reason)) if settings.devices.is_empty() => {
                log::info!("no verbs path: {reason}")
            }
            Err(OpenError::Absent(reason) | OpenError::Fault(reason)) => {
                warn_once!("process {} cannot use verbs: {reason}", std::process::id());
            }
        }
        None
    }

    fn open_best(
        settings: &VerbsSettings,
        networks: &[IpNet],
        helper: &HelperHandle,
    ) -> Result<(Self, DatagramReceiver), OpenError> {
        let absent = |error| {
            OpenError::Absent(format!("libibverbs or the kernel's RDMA support is missing ({error})"))
        };
        let names = verbs::device_names().map_err(absent)?;
        if names.is_empty() {
            return Err(OpenError::Absent("this host has no RDMA device with datagrams".to_owned()));
        }
        let mut ports = Vec::<VerbsPort>::new();
        let mut fault = None;
        for name in names.iter().filter(|name| settings.allows(name, None)) {
            match verbs::query_ports(name) {
                Ok(found) => ports.extend(found),
                Err(error) => {
                    fault = Some(format!(
                        "cannot open {name}: {error}; check access to /dev/infiniband, and that rdma-core is 35 or later"
                    ))
                }
            }
        }
        loop {
            // An adapter without a cable is no fault: many hosts have one.
            let choice =
                choose(&ports, networks, settings, placement()).map_err(|reason| match fault.take() {
                    Some(fault) => OpenError::Fault(fault),
                    None if ports.iter().any(|port| port.is_active) => OpenError::Fault(reason),
                    None => OpenError::Absent(reason),
                })?;
            let port = choice.port.clone();
            match Self::open_port(choice, settings, helper) {
                Ok(opened) => return Ok(opened),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied
                    ) =>
                {
                    return Err(OpenError::Fault(format!(
                        "{} cannot pin its buffers: {}",
                        port.device,
                        verbs::memory_limit()
                    )));
                }
                Err(error) => {
                    fault = Some(format!("cannot open a datagram queue on {}: {error}", port.device))
                }
            }
            ports.retain(|other| *other != port);
        }
    }

    fn open_port(
        Choice { port, gid }: Choice<'_>,
        settings: &VerbsSettings,
        helper: &HelperHandle,
    ) -> io::Result<(Self, DatagramReceiver)> {
        let budget =
            Some(pool_budget()).filter(|&budget| budget >= LEAST_POOLS).ok_or(io::ErrorKind::OutOfMemory)?;
        let adapter = Adapter::open(&port.device)?;
        let keys = adapter.partition_keys(port.number)?;
        let partition_index = choose_partition(&keys, settings.partition).ok_or_else(|| {
            let keys: Vec<u16> = keys.into_iter().filter(|&key| key << 1 != 0).collect();
            io::Error::other(format!("FI_RSFAB_PKEY is not among its partitions {keys:04x?}"))
        })?;
        let membership = Membership { port: port.number, is_ethernet: port.is_ethernet, partition_index };
        let slots = budget / (port.mtu + GRH_LEN.next_power_of_two());
        let deepest = adapter.deepest_queue();
        let sends = (slots / 3).min(MOST_SENDS).min(deepest);
        let receives = (slots - sends).min(MOST_RECEIVES).min(deepest);
        let is_ipv4 = gid.is_roce_v2 && gid.value.to_ipv4_mapped().is_some();
        let config = verbs::DatagramConfig { membership, mtu: port.mtu, is_ipv4, sends, receives };
        let (sender, receiver) = verbs::open_datagrams(&adapter, config)?;
        helper.add_descriptor(adapter.events());
        helper.add_oneshot(adapter.notifications());
        receiver.arm();
        let rail = Arc::new(Rail {
            adapter,
            port: port.clone(),
            gid: gid.value,
            gid_index: gid.index.into(),
            membership,
            settings: settings.clone(),
        });
        log::info!(
            "verbs on {rail}, GID {} ({}), MTU {}, {receives} receives",
            gid.index,
            gid.value,
            port.mtu
        );
        // Acknowledgements and short datagrams take whole buffers too.
        let receive_capacity = receives * port.mtu / 2;
        Ok((
            Self { sender, handles: Handles::default(), rail, is_port_down: false, receive_capacity },
            receiver,
        ))
    }
}
