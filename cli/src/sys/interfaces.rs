//! This host's network interfaces.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};
use nix::net::if_::InterfaceFlags;
use rsfab::api::host::socket_address;
use serde::Serialize;

/// One address of an interface. An interface with several appears once for each.
#[derive(Serialize)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub is_up: bool,
    pub mtu: Option<u32>,
}

pub(crate) fn list() -> Result<Vec<Interface>> {
    let entries = nix::ifaddrs::getifaddrs().context("cannot list the network interfaces")?;
    let described = entries.filter_map(|entry| {
        Some(Interface {
            address: socket_address(entry.address?)?.ip(),
            is_up: entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING),
            mtu: mtu(&entry.interface_name),
            name: entry.interface_name,
        })
    });
    Ok(described.collect())
}

/// Asks the kernel for an interface's MTU. /sys would describe the network namespace of whoever mounted it.
fn mtu(interface: &str) -> Option<u32> {
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the request is plain data, its name keeps a final zero, and the call fills in the member that is read.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (place, byte) in request.ifr_name.iter_mut().zip(interface.bytes().take(libc::IFNAMSIZ - 1)) {
            *place = byte as libc::c_char;
        }
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}
