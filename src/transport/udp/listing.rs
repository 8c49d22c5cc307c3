//! How a transport tells a peer of all its addresses, and how it ranks the ways to a peer's. A name has room for only a
//! few addresses, and says nothing of their links.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::sys::udp;
use crate::transport::datagram::Route;
use crate::transport::name::Name;

use super::interfaces::{Interfaces, Offered};

/// No more of a peer's routes are tried.
const MOST_ROUTES: usize = 48;

/// One of a peer's addresses, as a response lists it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct ListedAddress {
    address: [u8; 16],
    /// This is 0 if it is not known.
    interface: U32,
    megabits: U32,
}

impl ListedAddress {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.address).to_canonical()
    }
}

/// Returns an address as the wire carries it.
pub(crate) fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Interfaces {
    /// Lists where the transport with the name `own` listens, for the peer at `to`, as far as that fits in `room` bytes.
    pub(crate) fn listing(&self, own: &Name, to: SocketAddr, room: usize) -> Vec<u8> {
        let listens_at = |ip: IpAddr| own.listens_everywhere() || own.addresses().any(|at| at.ip() == ip);
        let mut offered: Vec<&Offered> =
            self.chosen.iter().filter(|one| listens_at(one.network.addr())).collect();
        let most = room / size_of::<ListedAddress>();
        if offered.len() > most {
            offered.sort_by_key(|one| !one.is_neighbour(to));
        }
        let listed = offered.iter().take(most).map(|one| ListedAddress {
            address: octets(one.network.addr()),
            interface: one.index.into(),
            megabits: one.megabits.into(),
        });
        listed.collect::<Vec<ListedAddress>>().as_bytes().to_vec()
    }

    /// Returns the ways to `peer`, best first. Its `listing` may be empty.
    pub(crate) fn routes(&self, peer: &Name, listing: &[u8]) -> Vec<Route<SocketAddr>> {
        // An address that the application has given is used as it is.
        if peer.socket().is_some() {
            return Vec::new();
        }
        let mut listed = <[ListedAddress]>::ref_from_bytes(listing).unwrap_or_default().to_vec();
        // The listing may be from a time when a link was down.
        for address in peer.addresses().map(|at| octets(at.ip())) {
            if listed.iter().all(|known| known.address != address) {
                listed.push(ListedAddress { address, interface: U32::ZERO, megabits: U32::MAX_VALUE });
            }
        }
        let foreign = listed.iter().filter(|theirs| !self.is_own(theirs.ip()));
        let sockets = foreign
            .flat_map(|theirs| self.scoped((theirs.ip(), peer.port()).into()).map(move |to| (to, theirs)));
        let mut ways: Vec<(SocketAddr, &Offered, &ListedAddress)> = sockets
            .take(MOST_ROUTES)
            .filter_map(|(to, theirs)| Some((to, self.towards(to)?, theirs)))
            .collect();
        if self.is_narrowed() && ways.iter().any(|(to, own, _)| own.is_neighbour(*to)) {
            ways.retain(|(to, own, _)| own.is_neighbour(*to));
        }
        let speed = |own: &Offered, theirs: &ListedAddress| own.megabits.min(theirs.megabits.get());
        ways.sort_by_key(|&(to, own, theirs)| {
            (own.preference, Reverse(speed(own, theirs)), !own.is_neighbour(to))
        });
        let route = |(rank, (address, own, theirs)): (u8, (SocketAddr, &Offered, &ListedAddress))| Route {
            address,
            rank,
            megabits: speed(own, theirs),
            interfaces: (theirs.interface != 0 && speed(own, theirs) > 0)
                .then(|| (own.index, theirs.interface.get())),
        };
        (0..).zip(ways).map(route).collect()
    }

    /// Returns the chosen address that datagrams to `to` leave from, if there is a way.
    fn towards(&self, to: SocketAddr) -> Option<&Offered> {
        let routed = udp::route(None, to).ok().map(|(source, _)| source);
        let by_route =
            self.chosen.iter().find(|own| Some(own.network.addr()) == routed && own.is_in_scope(to));
        // Sockets that are bound to the chosen addresses can have routes of their own.
        let bound =
            || self.chosen.iter().min_by_key(|own| !own.is_neighbour(to)).filter(|_| self.is_narrowed());
        by_route.or_else(bound)
    }
}
