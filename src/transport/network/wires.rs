//! The socket and the rails as one wire, so that a session can try them all and keep what answers.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::progress::HelperHandle;
use crate::settings::{Paths, Shortcut};
use crate::transport::datagram::packet::{Header, Packet, SAFE_MTU};
use crate::transport::datagram::{Carrier, Event, Route, Sent, SourcePort, Time, Wire};
use crate::transport::name::Name;
use crate::transport::tcp::Outlets;
use crate::transport::udp::{Interfaces, UdpWire};
use crate::transport::verbs::{Rail, RailNumber, UdRoute, Verbs};

pub(crate) const UDP: Carrier = Carrier::Basic;
pub(crate) const VERBS: Carrier = Carrier::Preferred;

/// The kernel passes a burst on no faster than this, whatever the link.
const HOST_MEGABITS: u32 = 16_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Udp(SocketAddr),
    Ud(UdRoute),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(address) => address.fmt(f),
            Self::Ud(address) => address.fmt(f),
        }
    }
}

/// The datagram engine's wire. A datagram for a carrier that is not open counts as lost.
pub(crate) struct Wires {
    pub udp: Option<UdpWire>,
    pub verbs: Option<Verbs>,
    pub outlets: Outlets,
    pub tcp: Shortcut,
    pub interfaces: Interfaces,
    /// The transport's name, which lacks an id.
    pub name: Name,
    /// Delay is a sign of congestion over UDP.
    pub heeds_delay: bool,
    pub helper: Arc<HelperHandle>,
    /// The network handles these once the engine has returned.
    pub events: Vec<Event<Address>>,
}

impl Wires {
    /// Returns a rail if it is open.
    #[inline]
    pub(super) fn rail(&mut self, number: RailNumber) -> Option<&mut Rail> {
        self.verbs.as_mut()?.rail_mut(number)
    }
}

impl Wire for Wires {
    type Address = Address;

    #[inline]
    fn carrier(address: &Address) -> Carrier {
        if matches!(address, Address::Ud(_)) { VERBS } else { UDP }
    }

    fn path(carrier: Carrier) -> Paths {
        if carrier == VERBS { Paths::VERBS } else { Paths::UDP }
    }

    fn advice(carrier: Carrier) -> &'static str {
        match carrier {
            VERBS => "on another fabric? FI_RSFAB_DEVICE, FI_RSFAB_GID and FI_RSFAB_PKEY choose it",
            UDP => {
                "does a firewall drop UDP? FI_RSFAB_PORTS and FI_RSFAB_IFACE choose the ports and the network"
            }
        }
    }

    #[inline]
    fn send(&mut self, to: Address, from: SourcePort, packets: &[Packet<'_>]) -> Sent {
        match to {
            Address::Udp(to) => self.udp.as_mut().map_or(Sent::Taken, |udp| udp.send(to, from, packets)),
            Address::Ud(to) if self.verbs.as_mut().is_none_or(|verbs| verbs.send(to, packets)) => Sent::Taken,
            Address::Ud(_) => Sent::NoRoom,
        }
    }

    fn circuit_use(&self) -> Shortcut {
        self.tcp
    }

    fn send_by_circuit(&mut self, header: &Header, body: &[u8]) -> bool {
        self.outlets.send(header, body)
    }

    #[inline]
    fn time_after_send(&self, _: Time) -> Time {
        self.helper.alarm.now()
    }

    fn mtu(&mut self, to: Address) -> usize {
        match to {
            Address::Udp(to) => self.udp.as_mut().map_or(SAFE_MTU, |udp| udp.mtu(to)),
            Address::Ud(route) => self.verbs.as_ref().map_or(SAFE_MTU, |verbs| verbs.port(route.rail).mtu),
        }
    }

    fn long_mtu(&mut self, to: Address, bytes: &[u8]) -> usize {
        let Address::Ud(route) = to else { return 0 };
        self.rail(route.rail).map_or(0, |rail| rail.long_mtu(route.to, bytes))
    }

    fn introduction(&self, room: usize) -> Vec<u8> {
        self.verbs.as_ref().map(|verbs| verbs.listing(room)).unwrap_or_default()
    }

    fn megabits(&mut self, to: Address) -> Option<u32> {
        let Address::Udp(to) = to else { return None };
        self.heeds_delay.then(|| self.interfaces.megabits(to).min(HOST_MEGABITS))
    }

    fn is_translated(&self, name: &Name, address: Address) -> bool {
        let Address::Udp(at) = address else { return false };
        let may_be_its_own = at.ip().is_loopback()
            || name.addresses().any(|own| own.ip() == at.ip())
            || name.omits_addresses() && self.interfaces.address_beside(at).is_some();
        at.port() != name.port() || !may_be_its_own
    }

    fn listing(&self, to: Address, room: usize) -> Vec<u8> {
        if let Address::Udp(to) = to { self.interfaces.listing(&self.name, to, room) } else { Vec::new() }
    }

    fn routes(&self, name: &Name, listing: &[u8]) -> Vec<Route<Address>> {
        let routes = self.interfaces.routes(name, listing).into_iter();
        routes
            .filter(|route| self.udp.as_ref().is_some_and(|udp| udp.can_reach(route.address)))
            .map(|Route { address, rank, megabits, interfaces }| Route {
                address: Address::Udp(address),
                rank,
                megabits,
                interfaces,
            })
            .collect()
    }

    fn notify(&mut self, event: Event<Address>) {
        self.events.push(event);
    }
}
