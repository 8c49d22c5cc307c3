//! The socket and the UD queue pair as one wire, so that first contact can try both and keep what answers.

use std::fmt;
use std::net::SocketAddr;

use crate::transport::datagram::packet::{Packet, SAFE_MTU};
use crate::transport::datagram::{Carrier, News, Wire};
use crate::transport::name::UdAddress;
use crate::transport::udp::UdpWire;
use crate::transport::verbs::Verbs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Udp(SocketAddr),
    Ud(UdAddress),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(address) => address.fmt(f),
            Self::Ud(address) => address.fmt(f),
        }
    }
}

pub struct Wires {
    pub udp: Option<UdpWire>,
    pub verbs: Option<Verbs>,
    pub news: Vec<News<Address>>,
}

impl Wire for Wires {
    type Address = Address;

    #[inline]
    fn carrier(address: &Address) -> Carrier {
        if matches!(address, Address::Ud(_)) { Carrier::Verbs } else { Carrier::Udp }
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
            Address::Ud(_) => self.verbs.as_ref().map_or(SAFE_MTU, |verbs| verbs.place.port.mtu),
        }
    }

    fn tell(&mut self, news: News<Address>) {
        self.news.push(news);
    }
}
