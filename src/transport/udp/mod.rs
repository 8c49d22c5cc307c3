//! The UDP path: sockets on one port, as a wire for the datagram protocol.
//!
//! There is one socket, unless `FI_RSFAB_IFACE` chooses several addresses. Then each has its own.

mod interfaces;
mod listing;
mod wire;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::sys::process::random_word;
use crate::sys::tcp::TcpPort;
use crate::sys::udp::is_refusal;

use super::name::Name;
pub(super) use interfaces::Interfaces;
pub use interfaces::first_card;
pub(super) use listing::octets;
use wire::Listener;
pub(super) use wire::UdpWire;

/// IANA keeps these for private use. They are for when the kernel cannot pick one for us.
const DYNAMIC_PORTS: RangeInclusive<u16> = 49152..=65535;
const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// Sockets on one port.
struct Bound {
    sockets: Vec<Listener>,
    port: u16,
}

/// Opens the sockets, at `address` if the application has chosen one, and completes `name` with them.
pub(super) fn open(
    name: &mut Name,
    address: Option<SocketAddr>,
    interfaces: &Interfaces,
    settings: &Settings,
) -> Result<UdpWire> {
    let bind = |networks: &[IpNet]| {
        bind(networks, address.map_or(0, |address| address.port()), interfaces, settings)
    };
    let bound = match address.map(|address| address.ip()) {
        None if interfaces.is_narrowed() => {
            // A peer can call only at those that the name has room for.
            let listed: Vec<IpAddr> =
                name.listening(0, interfaces.addresses()).addresses().map(|at| at.ip()).collect();
            let bound =
                bind(&interfaces.listening_networks(|ip| listed.contains(&ip), Ipv4Addr::LOCALHOST.into()))?;
            *name = name.listening(bound.port, bound.addresses()).confined();
            bound
        }
        None => {
            let dual = interfaces.addresses().any(|ip| ip.is_ipv6()).then(|| bind(&[ANY_IPV6.into()]));
            let bound = dual.filter(|dual| !dual.as_ref().is_err_and(is_refused));
            let has_ipv6 = bound.is_some();
            let bound = bound.unwrap_or_else(|| bind(&[ANY_IPV4.into()]))?;
            *name = name.listening(bound.port, interfaces.addresses().filter(|ip| has_ipv6 || ip.is_ipv4()));
            bound
        }
        Some(any) if any.is_unspecified() => {
            let loopback =
                if any.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            let is_of_family = |own: &IpAddr| own.is_ipv4() == any.is_ipv4();
            let (bound, own) = if interfaces.is_narrowed() {
                let bound = bind(&interfaces.listening_networks(|own| is_of_family(&own), loopback))?;
                let own = bound.addresses().next();
                (bound, own)
            } else {
                (bind(&[any.into()])?, interfaces.addresses().find(is_of_family))
            };
            *name = name.at((own.unwrap_or(loopback), bound.port).into());
            bound
        }
        Some(ip) => {
            let bound = bind(&[ip.into()])?;
            *name = name.at((ip, bound.port).into());
            bound
        }
    };
    Ok(UdpWire::new(bound.sockets))
}

/// Opens the TCP port whose closing shows peers that this process has ended, at each address of `udp`. Under
/// `FI_RSFAB_PORTS` it has the UDP port's number. Returns the number too.
pub(super) fn open_witness_port(udp: &UdpWire, settings: &Settings) -> io::Result<(Vec<TcpPort>, u16)> {
    let mut number =
        udp.addresses().next().filter(|_| settings.ports.is_some()).map_or(0, |address| address.port());
    let mut ports = Vec::new();
    for mut address in udp.addresses() {
        address.set_port(number);
        let port = TcpPort::listen(address, udp.dscp())?;
        number = port.number()?;
        ports.push(port);
    }
    Ok((ports, number))
}

/// Whether this process may not use such a socket at all.
pub(super) fn is_refused(error: &Error) -> bool {
    matches!(error, Error::System { source, .. } if is_refusal(source))
}

/// Binds to `port` at each of `networks`, or if it is 0 to a free one that the settings allow.
fn bind(networks: &[IpNet], port: u16, interfaces: &Interfaces, settings: &Settings) -> Result<Bound> {
    let failed = |source| {
        let addresses: Vec<String> =
            networks.iter().map(|at| SocketAddr::new(at.addr(), port).to_string()).collect();
        Error::System { action: format!("bind a UDP socket to {}", addresses.join(" and ")).into(), source }
    };
    match settings.ports.clone() {
        _ if port != 0 => Bound::at(networks, interfaces, port).map_err(failed),
        Some(ports) => {
            let action = format!(
                "find a free port in FI_RSFAB_PORTS={}-{}; each domain needs one, and each endpoint with a socket address",
                ports.start(),
                ports.end()
            );
            Bound::within(networks, interfaces, ports).map_err(|source| match source.kind() {
                ErrorKind::AddrInUse => Error::System { action: action.into(), source },
                _ => Error::System { action: "bind a UDP socket to a port of FI_RSFAB_PORTS".into(), source },
            })
        }
        // The kernel's pick may be taken at another of the addresses, or we may not be told what it is.
        None => Bound::at(networks, interfaces, 0)
            .or_else(|_| Bound::within(networks, interfaces, DYNAMIC_PORTS))
            .map_err(failed),
    }
}

impl Bound {
    fn at(networks: &[IpNet], interfaces: &Interfaces, mut port: u16) -> io::Result<Self> {
        let mut sockets = Vec::new();
        let mut first_error = None;
        for &network in networks {
            match Listener::bind(
                interfaces.own_socket(network.addr(), port),
                network,
                interfaces.contested_interface(network),
            ) {
                Ok(listener) => {
                    port = listener.address().port();
                    sockets.push(listener);
                }
                // An IPv6 address may still be tentative, or its whole family denied.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable || is_refusal(&error) => {
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        match first_error {
            Some(error) if sockets.is_empty() => Err(error),
            _ => Ok(Self { sockets, port }),
        }
    }

    fn within(networks: &[IpNet], interfaces: &Interfaces, ports: RangeInclusive<u16>) -> io::Result<Self> {
        // The start is random, so that the ranks of a host do not all try the same ports in turn.
        let count = ports.len();
        let start = random_word()? as usize % count;
        let mut tries =
            ports.cycle().skip(start).take(count).map(|port| Self::at(networks, interfaces, port));
        tries
            .find(|tried| !tried.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse))
            .unwrap_or(Err(rustix::io::Errno::ADDRINUSE.into()))
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.sockets.iter().map(|listener| listener.address().ip())
    }
}
