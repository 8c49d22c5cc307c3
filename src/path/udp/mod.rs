//! The UDP path: one socket, as a wire for the datagram protocol.

mod interfaces;
mod wire;

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::error::{Doing, Error, Result};
use crate::settings::Settings;
use crate::sys::udp::UdpSocket;

use super::name::Name;
pub use interfaces::Interfaces;
pub use wire::UdpWire;

/// Opens the socket, at `address` if the application has chosen one, and completes `name` with it.
pub fn open(
    name: Name,
    address: Option<SocketAddr>,
    interfaces: &Interfaces,
    settings: &Settings,
) -> Result<(UdpWire, Name)> {
    let has_ipv6 = interfaces.addresses().any(|ip| ip.is_ipv6());
    let any: IpAddr = if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = bind(address.unwrap_or((any, 0).into()), settings, name.id())?;
    let port = socket.port().doing("read a socket's port")?;
    let name = match address.map(|address| address.ip()) {
        None => name.listening(port, interfaces.addresses()),
        Some(ip) if ip.is_unspecified() => {
            let loopback = if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            let own = interfaces.addresses().find(|own| own.is_ipv4() == ip.is_ipv4());
            name.at((own.unwrap_or(loopback), port).into())
        }
        Some(ip) => name.at((ip, port).into()),
    };
    Ok((UdpWire::new(socket), name))
}

/// Binds to `address`, or if its port is 0 to a free one that the settings allow.
fn bind(address: SocketAddr, settings: &Settings, seed: u64) -> Result<UdpSocket> {
    let Some(ports) = settings.ports.clone().filter(|_| address.port() == 0) else {
        return UdpSocket::bind(address).map_err(|source| Error::System {
            action: format!("bind a UDP socket to {address}").into(),
            source,
        });
    };
    // From a random start, so that the ranks of a host do not all try the same ports in turn.
    for port in ports.clone().cycle().skip(seed as usize % ports.len()).take(ports.len()) {
        match UdpSocket::bind((address.ip(), port).into()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return bound.doing("bind a UDP socket to a port of FI_RSFAB_PORTS"),
        }
    }
    let action = format!(
        "find a free port in FI_RSFAB_PORTS={}-{}; each endpoint needs one",
        ports.start(),
        ports.end()
    );
    Err(Error::System { action: action.into(), source: rustix::io::Errno::ADDRINUSE.into() })
}
