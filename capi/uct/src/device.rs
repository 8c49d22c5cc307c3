//! The transport's devices, and the settings that each stands for.
//!
//! UCP takes one estimate of speed for each device, so shared memory and the network are kept apart; and on one host the
//! network is then never polled. The network cards are devices too, since programs and UCP itself ask for them by name.

use std::ffi::c_uint;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use rsfab::api::host;
use rsfab::settings::{DeviceChoice, InterfaceChoice, NamePattern, Paths, Selection, Settings};

use crate::abi::{DEVICE_TYPE_NET, DEVICE_TYPE_SHM};

/// UCP has room for 64 devices of all its transports.
const MOST_CARDS: usize = 32;
/// `UCT_DEVICE_NAME_MAX` counts the final zero too.
const LONGEST_NAME: usize = 31;

/// What UCX lists as a device of the transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    Memory,
    /// It stands for all the cards, among which rsfab chooses.
    Network,
    /// An IP interface, such as `eth0`.
    Ip(String),
    /// A port of an RDMA adapter, such as `mlx5_0:1`.
    Rdma {
        adapter: String,
        port: u8,
    },
}

fn rdma_ports(settings: &Settings) -> impl Iterator<Item = Device> {
    let adapters = if settings.paths.contains(Paths::VERBS) { host::verbs_device_names().ok() } else { None };
    let allowed = adapters.into_iter().flatten().filter(|adapter| settings.verbs.allows(adapter, None));
    allowed
        .flat_map(|adapter| host::verbs_ports(&adapter).unwrap_or_default())
        .filter(|port| port.is_active && settings.verbs.allows(&port.device, Some(port.number)))
        .map(|port| Device::Rdma { adapter: port.device, port: port.number })
}

impl Device {
    /// [`Self::Network`] comes before the cards, so that UCP opens it first.
    pub(crate) fn all_of(settings: &Settings) -> Vec<Self> {
        let mut devices = Vec::from_iter(settings.paths.contains(Paths::SHM).then_some(Self::Memory));
        if settings.paths.intersects(Paths::NETWORK) {
            devices.push(Self::Network);
            let interfaces = host::interface_names().unwrap_or_default().into_iter().map(Self::Ip);
            let has_own_name = |card: &Self| {
                let name = card.to_string();
                name.len() <= LONGEST_NAME
                    && [Self::Memory, Self::Network].iter().all(|own| own.to_string() != name)
            };
            devices.extend(rdma_ports(settings).chain(interfaces).filter(has_own_name).take(MOST_CARDS));
        }
        devices
    }

    pub(crate) fn kind(&self) -> c_uint {
        if *self == Self::Memory { DEVICE_TYPE_SHM } else { DEVICE_TYPE_NET }
    }

    pub(crate) fn is_card(&self) -> bool {
        matches!(self, Self::Ip(_) | Self::Rdma { .. })
    }

    /// Returns the settings for the device's port. A card narrows only what rsfab's own settings have left open.
    pub(crate) fn settings(&self, all: &Settings) -> Settings {
        let mut own = Settings { paths: all.paths & Paths::NETWORK, ..all.clone() };
        match self {
            Self::Memory => {
                // UCP chooses a device from the addresses alone and never changes its mind. So UDP stays, for the peers
                // that turn out to share no memory.
                own.paths = all.paths - Paths::VERBS;
                // A firewall lets only a few ports through, so they are all left to the other devices.
                if own.ports.take().is_some() {
                    let loopback = InterfaceChoice::Subnet(IpAddr::from(Ipv4Addr::LOCALHOST).into());
                    own.interfaces = Selection::Only(vec![loopback]);
                }
            }
            Self::Network => {}
            Self::Ip(name) => {
                if own.paths.contains(Paths::UDP) && own.verbs.devices.is_empty() {
                    own.paths = Paths::UDP;
                }
                if !matches!(own.interfaces, Selection::Only(_)) {
                    own.interfaces = Selection::Only(vec![InterfaceChoice::Name(NamePattern::exactly(name))]);
                }
            }
            Self::Rdma { adapter, port } => {
                own.verbs.devices =
                    vec![DeviceChoice { pattern: NamePattern::exactly(adapter), port: Some(*port) }];
            }
        }
        own
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => formatter.write_str("memory"),
            Self::Network => formatter.write_str("network"),
            Self::Ip(name) => formatter.write_str(name),
            Self::Rdma { adapter, port } => write!(formatter, "{adapter}:{port}"),
        }
    }
}
