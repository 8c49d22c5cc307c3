//! The socket and the rails as one wire, so that a session can try them all and keep what answers.

use std::fmt;
use std::net::SocketAddr;

use crate::settings::Paths;
use crate::transport::datagram::packet::{Packet, SAFE_MTU};
use crate::transport::datagram::{Carrier, Event, Wire};
use crate::transport::udp::UdpWire;
use crate::transport::verbs::{Rail, RailNumber, UdRoute, Verbs};

pub(crate) const UDP: Carrier = Carrier::Basic;
pub(crate) const VERBS: Carrier = Carrier::Preferred;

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
    fn send(&mut self, to: Address, packets: &[Packet<'_>]) -> bool {
        match to {
            Address::Udp(to) => self.udp.as_mut().is_none_or(|udp| udp.send(to, packets)),
            Address::Ud(to) => self.verbs.as_mut().is_none_or(|verbs| verbs.send(to, packets)),
        }
    }

    fn mtu(&mut self, to: Address) -> usize {
        match to {
            Address::Udp(to) => UdpWire::mtu(to),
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

    fn notify(&mut self, event: Event<Address>) {
        self.events.push(event);
    }
}
