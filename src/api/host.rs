//! Questions about this host's network, RDMA devices and GPUs, which need no open domain.

use std::io;
use std::net::{IpAddr, SocketAddr};

pub use crate::sys::cuda::{Gpu, check_for_gpu, gpus, is_loaded as is_cuda_loaded};
pub use crate::sys::interfaces::socket_address;
pub use crate::sys::verbs::{Gid, VerbsPort, device_names as verbs_device_names, query_ports as verbs_ports};
pub use crate::transport::has_verbs_device;

/// Returns the local address that the kernel's route to `destination` starts from. It sends nothing.
pub fn source_address_for(destination: SocketAddr) -> io::Result<IpAddr> {
    let (source, _largest_payload) = crate::sys::udp::route(None, destination)?;
    Ok(source)
}
