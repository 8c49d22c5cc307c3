//! The paths, and the devices, interfaces and limits under them.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use rsfab::api::host;
use rsfab::settings::{Paths, Settings, in_environment};
use serde::Serialize;

use super::section;
use crate::findings::Findings;
use crate::limits::Limits;
use crate::measure::{Figures, path_names};
use crate::output;
use crate::probe::{PathProof, Probe};
use crate::status_line::StatusLine;
use crate::sys::interfaces::{self, Interface};

/// Each of the engine's sockets asks for buffers of this size.
const SOCKET_BUFFER: u64 = 4 << 20;
/// This much locked memory covers an endpoint's pools, and a few transfers by RDMA.
const ENOUGH_LOCKED_MEMORY: u64 = 64 << 20;

#[derive(Serialize)]
pub(super) struct Network {
    paths: Vec<PathEntry>,
    rdma_ports: Vec<RdmaPort>,
    interfaces: Vec<Interface>,
    /// These two are the addresses and the GID that an endpoint gives its peers.
    offered_addresses: Vec<IpAddr>,
    offered_gid: Option<IpAddr>,
    limits: Limits,
}

#[derive(Serialize)]
struct PathEntry {
    name: String,
    state: &'static str,
    figures: Option<Figures>,
}

/// The outcome of trying one path within this host.
enum PathState {
    /// `FI_RSFAB_PATHS` leaves it out.
    Off,
    /// The host lacks what it needs.
    Absent,
    Failed,
    Works(Figures),
}

impl PathEntry {
    fn new(name: String, state: PathState) -> Self {
        match state {
            PathState::Off => Self { name, state: "off", figures: None },
            PathState::Absent => Self { name, state: "absent", figures: None },
            PathState::Failed => Self { name, state: "failed", figures: None },
            PathState::Works(figures) => Self { name, state: "works", figures: Some(figures) },
        }
    }
}

#[derive(Serialize)]
struct RdmaPort {
    name: String,
    is_active: bool,
    link: &'static str,
    gigabits: u32,
    mtu: usize,
    lid: u16,
    gids: Vec<Gid>,
}

#[derive(Serialize)]
struct Gid {
    index: u8,
    value: IpAddr,
    is_roce_v2: bool,
}

pub(super) fn examine(findings: &mut Findings, status_line: &StatusLine) -> Result<Network> {
    let mut network = Network {
        paths: Vec::new(),
        rdma_ports: rdma_ports(findings),
        interfaces: interfaces::list()?,
        offered_addresses: Vec::new(),
        offered_gid: None,
        limits: Limits::read(),
    };
    let only_paths = Settings::read(|name| in_environment(name).filter(|_| name == "PATHS"));
    let allowed = only_paths.map_or(Paths::all(), |settings| settings.paths);
    for path in [Paths::SHM, Paths::VERBS, Paths::UDP] {
        let name = path_names(path);
        status_line.show(format_args!("moving data over {name}"));
        let state = if allowed.contains(path) { network.prove(path, findings) } else { PathState::Off };
        network.paths.push(PathEntry::new(name, state));
    }
    if network.paths.iter().all(|path| matches!(path.state, "off" | "absent")) {
        findings.fault("FI_RSFAB_PATHS allows no path that this host has", "unset FI_RSFAB_PATHS");
    }
    network.examine_limits(findings);
    Ok(network)
}

fn rdma_ports(findings: &mut Findings) -> Vec<RdmaPort> {
    let devices = host::verbs_device_names().unwrap_or_default();
    let in_kernel =
        Path::new("/sys/class/infiniband").read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if devices.is_empty() && in_kernel {
        findings.warn(
            "the kernel has an RDMA device, but libibverbs offers none with datagrams",
            "unless it is iWARP or EFA, install rdma-core with its providers, and give access to /dev/infiniband",
        );
    }
    // A device that cannot be opened is reported by the proof of its path.
    let ports = devices.iter().flat_map(|device| host::verbs_ports(device).unwrap_or_default());
    let described = ports.map(|port| RdmaPort {
        name: format!("{}:{}", port.device, port.number),
        is_active: port.is_active,
        link: if port.is_ethernet { "Ethernet" } else { "InfiniBand" },
        gigabits: port.gigabits,
        mtu: port.mtu,
        lid: port.lid,
        gids: Vec::from_iter(port.gids.iter().map(|gid| Gid {
            index: gid.index,
            value: gid.value.to_canonical(),
            is_roce_v2: gid.is_roce_v2,
        })),
    });
    described.collect()
}

fn cure_for(path: Paths) -> &'static str {
    match path {
        Paths::SHM => "allow memfd_create and abstract Unix sockets, or leave shm out of FI_RSFAB_PATHS",
        Paths::UDP => {
            "correct FI_RSFAB_IFACE or FI_RSFAB_PORTS if named; else bring lo up and let UDP pass on it"
        }
        _ => {
            "correct what is named, and try the port with ibv_ud_pingpong; or leave verbs out of FI_RSFAB_PATHS"
        }
    }
}

impl Network {
    /// Moves verified data over one path, in a child process.
    fn prove(&mut self, path: Paths, findings: &mut Findings) -> PathState {
        let name = path_names(path);
        if path == Paths::VERBS && host::verbs_device_names().unwrap_or_default().is_empty() {
            if in_environment("DEVICE")
                .is_some_and(|device| !["", "any"].contains(&device.to_lowercase().trim()))
            {
                findings.fault(
                    "FI_RSFAB_DEVICE is set, but this host has no RDMA device",
                    "unset FI_RSFAB_DEVICE",
                );
            }
            return PathState::Absent;
        }
        let proof = match Probe::new("path", None).env("FI_RSFAB_PATHS", &name).run::<PathProof>() {
            Ok((proof, _)) => proof,
            Err(error) => {
                findings.fault(format!("the {name} path does not work: {error:#}"), cure_for(path));
                return PathState::Failed;
            }
        };
        self.offered_gid = self.offered_gid.or(proof.offered_gid);
        if path == Paths::UDP {
            self.offered_addresses = proof.offered_addresses;
            if self.offered_addresses.is_empty() {
                findings.warn(
                    "UDP cannot reach other hosts: only loopback is up",
                    "give an interface an address",
                );
            }
        }
        match (&proof.figures, proof.warnings.first()) {
            (Some(_), _) => {
                for warning in proof.warnings {
                    findings.warn(warning, cure_for(path));
                }
            }
            (None, Some(reason)) => {
                findings.fault(reason, cure_for(path));
                return PathState::Failed;
            }
            (None, None) => findings.warn(
                "no RDMA port is active and has a GID that fits, so other hosts are reached by UDP",
                "check the cable, the subnet manager, the port's address and FI_RSFAB_GID",
            ),
        }
        proof.figures.map_or(PathState::Absent, PathState::Works)
    }

    fn examine_limits(&self, findings: &mut Findings) {
        let Limits { locked_memory, rmem_max, wmem_max } = self.limits;
        if let Some(limit) =
            locked_memory.filter(|&limit| limit < ENOUGH_LOCKED_MEMORY && !self.rdma_ports.is_empty())
        {
            findings.warn(
                format!(
                    "only {} of memory can be locked, so large transfers may be copied",
                    output::bytes(limit)
                ),
                "set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity for slurmd",
            );
        }
        let needs_udp = self.offered_gid.is_none() && !self.offered_addresses.is_empty();
        if let Some(limit) = rmem_max.min(wmem_max).filter(|&limit| limit < SOCKET_BUFFER && needs_udp) {
            findings.warn(
                format!("socket buffers are limited to {}, which caps UDP's bandwidth", output::bytes(limit)),
                format!("sysctl -w net.core.rmem_max={SOCKET_BUFFER} net.core.wmem_max={SOCKET_BUFFER}"),
            );
        }
    }
}

impl Display for Network {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let word = |condition, yes: &str, no: &str| if condition { yes } else { no }.to_owned();
        let paths = self.paths.iter().map(|path| {
            let figures = path.figures.as_ref();
            let latency = figures.map(|figures| format!("{:.2} us", figures.latency_us));
            let bandwidth = figures.map(|figures| format!("{:.0} MB/s", figures.bandwidth_mb_s));
            [path.name.clone(), path.state.into(), latency.unwrap_or_default(), bandwidth.unwrap_or_default()]
        });
        section(out, ["PATH", "STATE", "LATENCY", "BANDWIDTH (within this host)"], paths)?;

        let ports = self.rdma_ports.iter().map(|port| {
            let state = word(port.is_active, "active", "down");
            let rate = format!("{} Gb/s", port.gigabits);
            [port.name.clone(), state, port.link.into(), rate, port.mtu.to_string(), port.lid.to_string()]
        });
        section(out, ["RDMA PORT", "STATE", "LINK", "RATE", "MTU", "LID"], ports)?;
        let gids = self.rdma_ports.iter().flat_map(|port| port.gids.iter().map(move |gid| (port, gid)));
        let gids = gids.map(|(port, gid)| {
            let kind = word(gid.is_roce_v2, "RoCE v2", if port.lid == 0 { "RoCE v1" } else { "InfiniBand" });
            let offered = word(self.offered_gid == Some(gid.value), "yes", "no");
            [port.name.clone(), gid.index.to_string(), gid.value.to_string(), kind, offered]
        });
        section(out, ["RDMA PORT", "INDEX", "GID", "TYPE", "OFFERED"], gids)?;

        let interfaces = self.interfaces.iter().map(|Interface { name, address, is_up, mtu }| {
            let mtu = mtu.map(|mtu| mtu.to_string()).unwrap_or_default();
            let offered = word(self.offered_addresses.contains(address), "yes", "no");
            [name.clone(), word(*is_up, "up", "down"), address.to_string(), mtu, offered]
        });
        section(out, ["INTERFACE", "STATE", "ADDRESS", "MTU", "OFFERED"], interfaces)?;
        section(out, ["LIMIT", "VALUE"], self.limits.described().map(|(name, value)| [name.into(), value]))
    }
}
