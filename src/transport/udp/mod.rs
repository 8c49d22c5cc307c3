//! The UDP path: sockets on one port, as a wire for the datagram protocol.
//!
//! There is one socket, unless `FI_RSFAB_IFACE` chooses several addresses. Then each has its own.

mod interfaces;
mod wire;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::sys::process::random_word;
use crate::sys::udp::{UdpSocket, is_refusal};

use super::name::Name;
pub use interfaces::Interfaces;
pub use wire::UdpWire;

/// Those that IANA keeps for private use, for when the kernel cannot pick one for us.
const DYNAMIC_PORTS: RangeInclusive<u16> = 49152..=65535;
const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// Sockets on one port, each with its address and subnet.
struct Bound {
    sockets: Vec<(UdpSocket, IpNet)>,
    port: u16,
}

/// Opens the sockets, at `address` if the application has chosen one, and completes `name` with them.
pub fn open(
    name: Name,
    address: Option<SocketAddr>,
    interfaces: &Interfaces,
    settings: &Settings,
) -> Result<(UdpWire, Name)> {
    let bind = |places: &[IpNet]| bind(places, address.map_or(0, |address| address.port()), settings);
    let (bound, name) = match address.map(|address| address.ip()) {
        None if interfaces.is_narrowed() => {
            // A peer can call only at those that the name has room for.
            let listed: Vec<IpAddr> =
                name.listening(0, interfaces.addresses()).addresses().map(|at| at.ip()).collect();
            let bound = bind(&interfaces.places(|ip| listed.contains(&ip), Ipv4Addr::LOCALHOST.into()))?;
            let name = name.listening(bound.port, bound.addresses()).confined();
            (bound, name)
        }
        None => {
            let dual = interfaces.addresses().any(|ip| ip.is_ipv6()).then(|| bind(&[ANY_IPV6.into()]));
            let bound = dual.filter(|dual| !dual.as_ref().is_err_and(is_refused));
            let has_ipv6 = bound.is_some();
            let bound = bound.unwrap_or_else(|| bind(&[ANY_IPV4.into()]))?;
            let name =
                name.listening(bound.port, interfaces.addresses().filter(|ip| has_ipv6 || ip.is_ipv4()));
            (bound, name)
        }
        Some(any) if any.is_unspecified() => {
            let loopback =
                if any.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            let is_of_family = |own: &IpAddr| own.is_ipv4() == any.is_ipv4();
            let (bound, own) = if interfaces.is_narrowed() {
                let bound = bind(&interfaces.places(|own| is_of_family(&own), loopback))?;
                let own = bound.addresses().next();
                (bound, own)
            } else {
                (bind(&[any.into()])?, interfaces.addresses().find(is_of_family))
            };
            let name = name.at((own.unwrap_or(loopback), bound.port).into());
            (bound, name)
        }
        Some(ip) => {
            let bound = bind(&[ip.into()])?;
            let name = name.at((ip, bound.port).into());
            (bound, name)
        }
    };
    Ok((UdpWire::new(bound.sockets), name))
}

/// Whether this process may not use such a socket at all.
pub fn is_refused(error: &Error) -> bool {
    matches!(error, Error::System { source, .. } if is_refusal(source))
}

/// Binds to `port` at each of `places`, or if it is 0 to a free one that the settings allow.
fn bind(places: &[IpNet], port: u16, settings: &Settings) -> Result<Bound> {
    let failed = |source| {
        let addresses: Vec<String> =
            places.iter().map(|at| SocketAddr::new(at.addr(), port).to_string()).collect();
        Error::System { action: format!("bind a UDP socket to {}", addresses.join(" and ")).into(), source }
    };
    match settings.ports.clone() {
        _ if port != 0 => Bound::at(places, port).map_err(failed),
        Some(ports) => {
            let action = format!(
                "find a free port in FI_RSFAB_PORTS={}-{}; each endpoint needs one",
                ports.start(),
                ports.end()
            );
            Bound::within(places, ports).map_err(|source| match source.kind() {
                ErrorKind::AddrInUse => Error::System { action: action.into(), source },
                _ => Error::System { action: "bind a UDP socket to a port of FI_RSFAB_PORTS".into(), source },
            })
        }
        // The kernel's pick may be taken at another of the addresses, or we may not be told what it is.
        None => Bound::at(places, 0).or_else(|_| Bound::within(places, DYNAMIC_PORTS)).map_err(failed),
    }
}

impl Bound {
    fn at(places: &[IpNet], mut port: u16) -> io::Result<Self> {
        let (mut sockets, mut first_error) = (Vec::new(), None);
        for &place in places {
            match UdpSocket::bind((place.addr(), port).into()) {
                Ok(socket) => {
                    port = if port == 0 { socket.port()? } else { port };
                    sockets.push((socket, place));
                }
                // An IPv6 address may still be tentative, or its whole family denied.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable || is_refusal(&error) => {
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        first_error.filter(|_| sockets.is_empty()).map_or(Ok(Self { sockets, port }), Err)
    }

    fn within(places: &[IpNet], ports: RangeInclusive<u16>) -> io::Result<Self> {
        // From a random start, so that the ranks of a host do not all try the same ports in turn.
        let (start, count) = (random_word()? as usize % ports.len(), ports.len());
        let mut tries = ports.cycle().skip(start).take(count).map(|port| Self::at(places, port));
        tries
            .find(|tried| !tried.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse))
            .unwrap_or(Err(rustix::io::Errno::ADDRINUSE.into()))
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.sockets.iter().map(|(_, place)| place.addr())
    }
}
