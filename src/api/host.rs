//! Questions about this host's network, RDMA devices and GPUs, which need no open domain.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::sys::interfaces::{self, is_link_local};

pub use crate::sys::cuda::{Gpu, check_for_gpu, gpus, is_loaded as is_cuda_loaded};
pub use crate::sys::interfaces::{Card, PciAddress, socket_address};
pub use crate::sys::udp::Dscp;
pub use crate::sys::verbs::{Gid, VerbsPort, device_names as verbs_device_names, query_ports as verbs_ports};
pub use crate::transport::{has_verbs_device, ip_card, rdma_card};

/// Returns the local address that the kernel's route to `destination` starts from. It sends nothing.
pub fn source_address_for(destination: SocketAddr) -> io::Result<IpAddr> {
    let (source, _largest_payload) = crate::sys::udp::route(None, destination)?;
    Ok(source)
}

/// Names the interfaces that are up, and have an address that leads further than their link. Loopback is among them.
pub fn interface_names() -> io::Result<Vec<String>> {
    let mut all = interfaces::list()?;
    all.retain(|interface| interface.is_up() && !is_link_local(interface.network.addr()));
    let mut names: Vec<String> = all.into_iter().map(|interface| interface.name).collect();
    names.sort_unstable();
    names.dedup();
    Ok(names)
}
