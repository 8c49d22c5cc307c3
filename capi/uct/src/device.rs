//! The two devices, and their addresses. UCP takes one estimate of speed for each, so shared memory and the network
//! are kept apart; and on one host the network is then never polled.

use std::ffi::c_uint;
use std::net::{IpAddr, Ipv4Addr};

use rsfab::api::{Description, Name};
use rsfab::settings::{InterfaceChoice, Paths, Selection, Settings};

use crate::abi::{DEVICE_TYPE_NET, DEVICE_TYPE_SHM};

/// A name's magic and version go in the device address, whose length is the same in every wire version. So a peer of
/// another version is refused as such, whatever the length of its names.
const NAME_IN_DEVICE: usize = 4;
pub(crate) const DEVICE_ADDRESS_LEN: usize = NAME_IN_DEVICE + 1;
pub(crate) const INTERFACE_ADDRESS_LEN: usize = Name::LEN - NAME_IN_DEVICE;

pub(crate) const INCOMPLETE_ADDRESS: &str = "an rsfab address needs both its parts";

/// What UCX lists as a device of the transport. Each has an interface of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    Memory,
    Network,
}

/// The speed by which UCP chooses among devices. Times are in seconds, and the bandwidth in bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub overhead: f64,
    pub latency: f64,
    pub bandwidth: f64,
}

impl Device {
    pub(crate) fn all_of(settings: &Settings) -> impl Iterator<Item = Self> {
        [Self::Memory, Self::Network].into_iter().filter(|device| settings.paths.intersects(device.paths()))
    }

    pub(crate) fn name(self) -> &'static str {
        if self == Self::Memory { "memory" } else { "network" }
    }

    pub(crate) fn kind(self) -> c_uint {
        if self == Self::Memory { DEVICE_TYPE_SHM } else { DEVICE_TYPE_NET }
    }

    pub(crate) fn paths(self) -> Paths {
        if self == Self::Memory { Paths::SHM } else { Paths::NETWORK }
    }

    /// Returns the settings for the device's port. UCP chooses a device from the addresses alone and never changes its
    /// mind, so the memory device keeps UDP for the peers that turn out to share no memory.
    pub(crate) fn settings(self, all: &Settings) -> Settings {
        let fallback = if self == Self::Memory { Paths::UDP } else { Paths::empty() };
        let own = Settings { paths: all.paths & (self.paths() | fallback), ..all.clone() };
        if self == Self::Network || all.ports.is_none() {
            return own;
        }
        // A firewall lets only a few ports through, so they are all left to the network device.
        let loopback = InterfaceChoice::Subnet(IpAddr::from(Ipv4Addr::LOCALHOST).into());
        Settings { ports: None, interfaces: Selection::Only(vec![loopback]), ..own }
    }

    /// Shared memory and UDP are as `make bench` finds them, where a message costs two overheads and the latency.
    /// Verbs has not been timed: it gets a usual latency for UD, and the port's rate up to what the copies allow.
    pub(crate) fn estimate(self, description: &Description) -> Estimate {
        match (self, description.verbs_gigabits) {
            (Self::Memory, _) => Estimate { overhead: 10e-9, latency: 75e-9, bandwidth: 16e9 },
            (Self::Network, None) => Estimate { overhead: 1.5e-6, latency: 3e-6, bandwidth: 2e9 },
            (Self::Network, Some(gigabits)) => Estimate {
                overhead: 150e-9,
                latency: 1e-6,
                bandwidth: (f64::from(gigabits.max(1)) * 1e9 / 8.).min(8e9),
            },
        }
    }
}

/// How peers reach an interface. UCX carries it in two parts, the device's address and the interface's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub name: Name,
    /// This says that the interface's process has the memory device too.
    pub has_memory: bool,
}

impl Address {
    pub(crate) fn device_part(&self) -> Vec<u8> {
        [&self.name.bytes()[..NAME_IN_DEVICE], &[self.has_memory.into()]].concat()
    }

    pub(crate) fn interface_part(&self) -> &[u8] {
        &self.name.bytes()[NAME_IN_DEVICE..]
    }

    /// # Safety
    /// Each pointer is null, or is to an address that an interface of this transport gave out.
    pub(crate) unsafe fn read(device: *const u8, interface: *const u8) -> Result<Self, String> {
        if device.is_null() || interface.is_null() {
            return Err(INCOMPLETE_ADDRESS.into());
        }
        // SAFETY: both lengths are part of the wire format.
        let (device, interface) = unsafe {
            (
                device.cast::<[u8; DEVICE_ADDRESS_LEN]>().read(),
                interface.cast::<[u8; INTERFACE_ADDRESS_LEN]>().read(),
            )
        };
        let name = Name::parse(&[&device[..NAME_IN_DEVICE], &interface].concat());
        let name =
            name.inspect_err(|error| rsfab::warn_once!("{error}")).map_err(|error| error.to_string())?;
        Ok(Self { name, has_memory: device[NAME_IN_DEVICE] != 0 })
    }

    /// Checks that this interface, which is on `device`, should be used for `peer`. The error is the reason why not.
    pub(crate) fn reaches(&self, device: Device, peer: &Self) -> Result<(), String> {
        if device == Device::Network
            && self.has_memory
            && peer.has_memory
            && self.name.is_neighbour_of(&peer.name)
        {
            // If both devices reached the peer, UCP would spread long messages over the two.
            Err("the memory device reaches this peer".into())
        } else if device == Device::Memory && !self.name.is_neighbour_of(&peer.name) {
            Err("on another host, or another user's".into())
        } else if self.name.paths_to(&peer.name).is_empty() {
            Err("no path in common".into())
        } else {
            Ok(())
        }
    }
}
