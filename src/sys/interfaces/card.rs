//! What the kernel says of a network card, for callers that place their work near it.

use std::ffi::CStr;
use std::path::Path;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::sys::verbs::{Gid, VerbsPort};

use super::{ethtool, ioctl, link, request_for};

/// An RDMA port or an IP interface that is up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub name: String,
    pub driver: Option<String>,
    pub pci: Option<PciAddress>,
    /// This is a MAC address, or the GID of an RDMA port.
    pub address: Option<String>,
    /// This names the kind of link, such as `Ethernet`.
    pub network: Option<&'static str>,
    /// This is 0 if it is not known.
    pub mtu: usize,
    pub megabits: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Parses an address such as `0000:3b:00.1`.
    fn parse(text: &str) -> Option<Self> {
        let [domain, bus, device, function] = text.split([':', '.']).collect::<Vec<_>>()[..] else {
            return None;
        };
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        Some(Self {
            domain: u16::from_str_radix(domain, 16).ok()?,
            bus: byte(bus)?,
            device: byte(device)?,
            function: byte(function)?,
        })
    }

    /// MPICH aborts on an address that hwloc does not know, so one counts only if it is where hwloc looks.
    fn visible(text: &str) -> Option<Self> {
        Self::parse(text).filter(|_| Path::new("/sys/bus/pci/devices").join(text).exists())
    }
}

/// This is ethtool's `struct ethtool_drvinfo`.
#[repr(C)]
#[derive(Default)]
struct DriverInfo {
    command: u32,
    driver: [u8; 32],
    versions: [[u8; 32]; 2],
    bus: [u8; 32],
    rest: [u32; 16],
}

const ETHTOOL_GDRVINFO: u32 = 3;
const _: () = assert!(size_of::<DriverInfo>() == 196);

fn text_in(field: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(field).ok()?.to_str().ok().filter(|text| !text.is_empty())
}

impl Card {
    /// Leaves out whatever the kernel will not say.
    pub(crate) fn of_interface(name: &str) -> Self {
        // An address's label, such as `eth0:1`, starts with its interface's name.
        let name = name.split(':').next().unwrap_or(name);
        let mut card = Self { name: name.to_owned(), megabits: link(name).megabits, ..Self::default() };
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let Ok(socket) = socket else { return card };

        let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, ..Default::default() };
        // SAFETY: the structure starts with a command that fills no more than it.
        if unsafe { ethtool(&socket, name, &mut info) } {
            card.driver = text_in(&info.driver).map(String::from);
            card.pci = text_in(&info.bus).and_then(PciAddress::visible);
        }
        if let Some(answer) = ioctl(&socket, libc::SIOCGIFMTU, request_for(name)) {
            // SAFETY: every request starts as zeros, so each member of its union is initialised.
            card.mtu = unsafe { answer.ifr_ifru.ifru_mtu } as usize;
        }
        if let Some(answer) = ioctl(&socket, libc::SIOCGIFHWADDR, request_for(name)) {
            // SAFETY: as above.
            let hardware = unsafe { answer.ifr_ifru.ifru_hwaddr };
            match hardware.sa_family {
                libc::ARPHRD_ETHER => {
                    let bytes = hardware.sa_data.map(|byte| format!("{:02x}", byte as u8));
                    card.address = Some(bytes[..6].join(":"));
                    card.network = Some("Ethernet");
                }
                // Its address is longer than the answer has room for.
                libc::ARPHRD_INFINIBAND => card.network = Some("InfiniBand"),
                _ => {}
            }
        }
        card
    }

    pub(crate) fn of_port(port: &VerbsPort, gid: Gid) -> Self {
        let facts = std::fs::read_to_string(port.folder.join("device/uevent")).unwrap_or_default();
        let fact = |prefix| facts.lines().find_map(|line| line.strip_prefix(prefix));
        Self {
            name: port.device.clone(),
            driver: fact("DRIVER=").map(String::from),
            pci: fact("PCI_SLOT_NAME=").and_then(PciAddress::visible),
            address: Some(gid.value.to_string()),
            network: Some(if port.is_ethernet { "Ethernet" } else { "InfiniBand" }),
            mtu: port.mtu,
            megabits: port.gigabits.checked_mul(1000).filter(|&megabits| megabits > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PciAddress;

    #[test]
    fn only_an_address_that_fits_is_parsed() {
        let expected = PciAddress { domain: 0x10, bus: 0x3b, device: 0x1f, function: 1 };
        assert_eq!(PciAddress::parse("0010:3b:1f.1"), Some(expected));
        for other in ["", "tap", "N/A", "usb-0000:00:14.0-1", "10000:01:00.0"] {
            assert_eq!(PciAddress::parse(other), None, "{other}");
        }
    }
}
