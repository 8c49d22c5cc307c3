//! Opening the verbs path, or saying why not.

use std::io;
use std::sync::Arc;

use ipnet::IpNet;

use crate::progress::HelperHandle;
use crate::settings::{Paths, Settings, VerbsSettings};
use crate::sys::interfaces::{self, Card};
use crate::sys::udp::Dscp;
use crate::sys::verbs::{self, Adapter, Arena, Circuit, Costs, DatagramConfig, GRH_LEN, Gid, VerbsPort};
use crate::warn_once;

use super::choice::{Choice, Placement, rank_ports};
use super::{MOST_RAILS, Place, Rail, Verbs};

/// A rail's pools take at most so many bytes of payload, whatever the size of the job.
const RECEIVE_POOL: usize = 4 << 20;
const SEND_POOL: usize = 1 << 20;
const MOST_RECEIVES: usize = 4096;
/// The arena has at most this length, and so have the receives that a rail's circuits share.
const EXTRA_POOL: usize = 4 << 20;
/// With less, one burst would overrun a pool.
const LEAST_POOL: usize = 512 << 10;
/// A second rail is kept open only if the pools of both leave most of the budget to transfers.
const BUDGET_FOR_TWO: usize = 32 << 20;
/// Launchers number the ranks of a host in these.
const LOCAL_RANKS: [&str; 4] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"];

/// Whether endpoints are likely to have the verbs path.
pub fn has_device(settings: &Settings) -> bool {
    settings.paths.contains(Paths::VERBS)
        && verbs::device_names().is_ok_and(|names| names.iter().any(|name| settings.verbs.allows(name, None)))
}

/// Describes the port that a transport would try first, if this thread opened one now. It opens each allowed device.
pub fn first_card(settings: &Settings) -> Option<Card> {
    if !settings.paths.contains(Paths::VERBS) {
        return None;
    }
    let names = verbs::device_names().ok()?;
    let allowed = names.iter().filter(|name| settings.verbs.allows(name, None));
    let ports: Vec<VerbsPort> =
        allowed.flat_map(|name| verbs::query_ports(name).unwrap_or_default()).collect();
    if ports.is_empty() {
        return None;
    }
    let networks: Vec<IpNet> = interfaces::list().unwrap_or_default().iter().map(|own| own.network).collect();
    let Choice { port, gid } = rank_ports(&ports, &networks, &settings.verbs, placement()).ok()?.choices[0];
    Some(Card::of_port(port, gid))
}

/// Returns half of what may be pinned, to leave some for transfers and for other libraries.
fn pool_budget() -> usize {
    verbs::pinning_limit().map_or(usize::MAX, |limit| limit / 2)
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

/// What each rail of a transport is opened with.
pub(super) struct Setup {
    pub settings: VerbsSettings,
    pub dscp: Option<Dscp>,
    pub helper: Arc<HelperHandle>,
    pub arena: Option<Arc<Arena>>,
    /// So many bytes may be pinned for a rail's UD queue pair.
    datagram_budget: usize,
    /// So many may be pinned for the arena, and as many for circuits. It is 0 if there are to be neither.
    extra_budget: usize,
}

impl Setup {
    fn new(settings: &Settings, dscp: Option<Dscp>, helper: Arc<HelperHandle>) -> Self {
        let budget = pool_budget();
        let datagram_budget = (budget / 2).max(budget.min(LEAST_POOL));
        let extra_budget = ((budget - datagram_budget) / 2).min(EXTRA_POOL);
        // An adapter may read a resend from the arena after its bytes have been replaced. The receiver has those already
        // and ignores them, but they would fail its checksum.
        let extra_budget = if extra_budget < LEAST_POOL || settings.verify { 0 } else { extra_budget };
        let arena = (extra_budget > 0).then(|| Arena::new(extra_budget).ok()).flatten();
        Self { settings: settings.verbs.clone(), dscp, helper, arena, datagram_budget, extra_budget }
    }

    pub(super) fn datagram_config(
        &self,
        adapter: &Adapter,
        port: &VerbsPort,
        gid: Gid,
    ) -> io::Result<DatagramConfig> {
        if self.datagram_budget < LEAST_POOL {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let slots = self.datagram_budget / (port.mtu + GRH_LEN.next_power_of_two());
        let deepest = adapter.deepest_queue();
        let sends = (slots / 3).min(SEND_POOL / port.mtu).min(deepest);
        let receives = (slots - sends).min(RECEIVE_POOL / port.mtu).min(MOST_RECEIVES).min(deepest);
        let circuit_receives = (self.extra_budget / Circuit::MTU)
            .min(adapter.deepest_shared_queue())
            .min(adapter.deepest_completion_queue() - receives);
        Ok(DatagramConfig {
            port: port.number,
            is_ethernet: port.is_ethernet,
            mtu: port.mtu,
            is_ipv4: gid.is_roce_v2 && gid.value.to_ipv4_mapped().is_some(),
            sends,
            receives,
            circuit_receives,
        })
    }
}

impl Verbs {
    /// `networks` are the host's IP networks. If it returns the path, its first rail is open.
    pub(crate) fn open(
        settings: &Settings,
        networks: &[IpNet],
        dscp: Option<Dscp>,
        helper: &Arc<HelperHandle>,
    ) -> Option<Self> {
        match Self::open_best(settings, networks, dscp, helper) {
            Ok(opened) => return Some(opened),
            Err(OpenError::Absent(reason)) if settings.verbs.devices.is_empty() => {
                log::info!("no verbs path: {reason}")
            }
            Err(OpenError::Absent(reason) | OpenError::Fault(reason)) => {
                warn_once!("process {} cannot use verbs: {reason}", std::process::id());
            }
        }
        None
    }

    fn open_best(
        settings: &Settings,
        networks: &[IpNet],
        dscp: Option<Dscp>,
        helper: &Arc<HelperHandle>,
    ) -> Result<Self, OpenError> {
        let absent = |error| {
            OpenError::Absent(format!("libibverbs or the kernel's RDMA support is missing ({error})"))
        };
        let names = verbs::device_names().map_err(absent)?;
        if names.is_empty() {
            return Err(OpenError::Absent(
                "this host has no InfiniBand, RoCE or Omni-Path device".to_owned(),
            ));
        }
        let mut ports = Vec::<VerbsPort>::new();
        let mut fault = None;
        for name in names.iter().filter(|name| settings.verbs.allows(name, None)) {
            match verbs::query_ports(name) {
                Ok(found) => ports.extend(found),
                Err(error) => {
                    fault = Some(format!(
                        "cannot open {name}: {error}; check access to /dev/infiniband, and that rdma-core is 35 or later"
                    ))
                }
            }
        }
        let setup = Setup::new(settings, dscp, helper.clone());
        loop {
            // An adapter without a cable is no fault: many hosts have one.
            let ranking = rank_ports(&ports, networks, &settings.verbs, placement()).map_err(|reason| {
                match fault.take() {
                    Some(fault) => OpenError::Fault(fault),
                    None if ports.iter().any(|port| port.is_active) => OpenError::Fault(reason),
                    None => OpenError::Absent(reason),
                }
            })?;
            let Choice { port, gid } = ranking.choices[0];
            match Rail::open(port, gid, &[], &setup) {
                Ok(first) => {
                    let kept = if pool_budget() < BUDGET_FOR_TWO {
                        1
                    } else {
                        ranking.equals.min(settings.verbs.rails)
                    };
                    return Ok(Self::around(first, &ranking.choices, kept, networks, setup));
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied
                    ) =>
                {
                    let reason = format!("{} cannot pin its buffers: {}", port.device, verbs::memory_limit());
                    return Err(OpenError::Fault(reason));
                }
                Err(error) => {
                    fault = Some(format!("cannot open a datagram queue on {}: {error}", port.device))
                }
            }
            let failed = port.clone();
            ports.retain(|other| *other != failed);
        }
    }

    /// Makes the path around its first rail, and opens the others that are to be kept open.
    fn around(
        first: Box<Rail>,
        choices: &[Choice<'_>],
        kept: usize,
        networks: &[IpNet],
        setup: Setup,
    ) -> Self {
        let place = |choice: &Choice<'_>| Place {
            port: choice.port.clone(),
            gid: choice.gid,
            subnet: choice.subnet(networks),
            rail: None,
            rest_ticks: 0,
            unused_ticks: 0,
            is_needed: false,
        };
        let mut places: Vec<Place> = choices.iter().take(MOST_RAILS).map(place).collect();
        places[0].rail = Some(first);
        let mut verbs = Self { places, kept, setup, past_costs: Costs::default() };
        for number in verbs.numbers().take(kept) {
            verbs.open_rail(number);
        }
        verbs
    }

    pub(crate) fn arena(&self) -> Option<Arc<Arena>> {
        self.setup.arena.clone()
    }
}
