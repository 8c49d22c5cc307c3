//! How a transport tells its peers of its rails. A name has room only for the first.

use std::net::Ipv6Addr;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::sys::verbs::VerbsPort;
use crate::transport::name::{Name, UdAddress};

use super::{MOST_RAILS, RailNumber, Verbs};

/// Its port takes only packets that carry a GID.
const NEEDS_GIDS: u8 = 1;
/// It is listed though it is down, since it is one of those that are kept open.
const DOWN: u8 = 2;
/// Long transfers are striped over it and the first.
const SECOND: u8 = 4;

/// One of a peer's rails, as an introduction lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct ListedRail {
    gid: [u8; 16],
    lid: U16,
    queue: U32,
    number: RailNumber,
    flags: u8,
}

impl ListedRail {
    fn new(number: RailNumber, address: UdAddress, flags: u8) -> Self {
        Self {
            gid: address.gid.octets(),
            lid: address.lid.into(),
            queue: address.queue.into(),
            number,
            flags,
        }
    }

    /// Returns the first rail of an endpoint, as it was when the endpoint got its name.
    pub(crate) fn in_name(name: &Name) -> Option<Self> {
        Some(Self::new(0, name.queue()?, if name.needs_gids() { NEEDS_GIDS } else { 0 }))
    }

    pub(crate) fn parse_all(body: &[u8]) -> Box<[Self]> {
        let listed = <[Self]>::ref_from_bytes(body).unwrap_or_default().iter().take(MOST_RAILS);
        listed.filter(|rail| usize::from(rail.number) < MOST_RAILS).copied().collect()
    }

    pub(crate) fn number(&self) -> RailNumber {
        self.number
    }

    pub(crate) fn is_second(&self) -> bool {
        self.flags & SECOND != 0
    }

    pub(crate) fn address(&self) -> UdAddress {
        UdAddress { gid: self.gid.into(), lid: self.lid.get(), queue: self.queue.get() }
    }

    pub(crate) fn port_id(&self) -> u64 {
        port_id(self.gid.into())
    }

    /// Whether `address` names this rail's queue pair. One that a packet came from may lack the GID.
    pub(crate) fn is_at(&self, address: UdAddress) -> bool {
        let own = self.address();
        (own.queue, own.lid) == (address.queue, address.lid) && (own.lid != 0 || own.gid == address.gid)
    }

    /// Returns how a port with this GID addresses the rail, or `None` if that is down or on another kind of fabric.
    pub(super) fn address_from(&self, port: &VerbsPort, gid: Ipv6Addr) -> Option<UdAddress> {
        let theirs = self.address();
        let kind = |lid: u16, gid: Ipv6Addr| (lid == 0, gid.to_ipv4_mapped().is_some());
        let prefix = |gid: Ipv6Addr| gid.to_bits() >> 64;
        // Another InfiniBand subnet is reached by the LID of a router, which only the subnet manager could tell.
        let is_in_reach = port.is_ethernet || prefix(theirs.gid) == prefix(gid);
        let is_by_lid = !port.needs_gids && self.flags & NEEDS_GIDS == 0;
        (self.flags & DOWN == 0 && is_in_reach && kind(theirs.lid, theirs.gid) == kind(port.lid, gid))
            .then_some(UdAddress {
                gid: if is_by_lid { Ipv6Addr::UNSPECIFIED } else { theirs.gid },
                ..theirs
            })
    }
}

/// Returns what both ends of a route know a port by.
pub(super) fn port_id(gid: Ipv6Addr) -> u64 {
    (gid.to_bits() >> 64) as u64 ^ gid.to_bits() as u64
}

impl Verbs {
    /// Lists the rails for an introduction, as far as they fit in `room` bytes.
    pub(crate) fn listing(&self, room: usize) -> Vec<u8> {
        let listed = (0..).zip(&self.places).filter_map(|(number, place)| {
            let is_up = self.is_up(number);
            let queue = place.rail.as_ref().map_or(0, |rail| rail.address().queue);
            let flags = u8::from(place.port.needs_gids) * NEEDS_GIDS
                + u8::from(!is_up) * DOWN
                + u8::from(number == 1 && self.has_second_rail()) * SECOND;
            let address = UdAddress { gid: place.gid.value, lid: place.port.lid, queue };
            (is_up || usize::from(number) < self.kept).then(|| ListedRail::new(number, address, flags))
        });
        listed.take(room / size_of::<ListedRail>()).collect::<Vec<ListedRail>>().as_bytes().to_vec()
    }
}
