//! What the engine needs of whatever carries its datagrams.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::settings::{Paths, Shortcut};
use crate::transport::frame::Peer;
use crate::transport::name::Name;

use super::Time;
use super::circuit::CircuitWish;
use super::packet::{Header, Packet};

/// One call of [`Wire::send`] takes at most so many packets, and so many bytes. These are the limits of UDP segmentation
/// offload.
pub(crate) const MAX_BURST: usize = 64;
pub(crate) const MAX_BURST_BYTES: usize = 65_000;

/// Which of a wire's ports a datagram leaves by. Only the main one receives.
pub type SourcePort = u8;
pub const MAIN_PORT: SourcePort = 0;
/// So many others follow it.
pub(crate) const SIDE_PORTS: u8 = 3;

/// What has come of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It has left, or has failed in a way that counts as loss.
    Taken,
    /// The wire's own buffer is full for now.
    NoRoom,
    /// A queue on this host that others share has dropped it.
    Overflowed,
}

/// What the wire knows of a datagram's arrival.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// It reached the host then, however much later it is read.
    pub at: Option<Time>,
    /// A switch has given it ECN's mark of congestion.
    pub is_marked: bool,
}

impl Arrival {
    pub const UNKNOWN: Self = Self { at: None, is_marked: false };
}

/// An address at which a peer may be, and what is known of the way there.
#[derive(Clone, Copy, Debug)]
pub struct Route<A> {
    pub address: A,
    /// Lower is better.
    pub rank: u8,
    /// This is the speed of the slower end, or 0 for a tunnel.
    pub megabits: u32,
    /// These number the interface here and the peer's, if both are known.
    pub interfaces: Option<(u32, u32)>,
}

impl<A> Route<A> {
    /// Describes an address that the peer does not claim, but has been heard at.
    pub fn unlisted(address: A) -> Self {
        Self { address, rank: u8::MAX, megabits: 0, interfaces: None }
    }

    pub(super) fn is_listed(&self) -> bool {
        self.rank != u8::MAX
    }
}

/// The engine's way out. A wire has one or two [`Carrier`]s, and each of its addresses belongs to one of them.
pub trait Wire {
    type Address: Copy + PartialEq + fmt::Display;

    fn carrier(address: &Self::Address) -> Carrier;
    /// Returns the path that a session on `carrier` is said to be on.
    fn path(carrier: Carrier) -> Paths;
    /// Returns what the user should check if nothing answers by `carrier`. It continues "Is it stopped, or".
    fn advice(carrier: Carrier) -> &'static str;
    /// Sends packets that are equally long but for the last.
    fn send(&mut self, to: Self::Address, from: SourcePort, packets: &[Packet<'_>]) -> Sent;
    /// Says when sessions are to take a circuit. Unless that is never, the owner heeds [`Event::Circuit`].
    fn circuit_use(&self) -> Shortcut {
        Shortcut::Off
    }
    /// Sends a packet of any length by its session's circuit, or returns false if there is no room. If the circuit has
    /// broken, the packet counts as sent.
    fn send_by_circuit(&mut self, _header: &Header, _body: &[u8]) -> bool {
        true
    }
    /// Returns the time, if sending has moved it on from `before`.
    fn time_after_send(&self, before: Time) -> Time {
        before
    }
    /// Returns the largest datagram that the local route takes, at most [`MAX_BURST_BYTES`].
    fn mtu(&mut self, to: Self::Address) -> usize;
    /// Returns the largest datagram that can take some of `bytes` to this address just now, if that is more than the
    /// route's MTU, and otherwise 0. It holds until the wire next sends elsewhere or receives.
    fn long_mtu(&mut self, _to: Self::Address, _bytes: &[u8]) -> usize {
        0
    }
    /// Returns what the peer's wire is to be told in each introduction, in at most `room` bytes.
    fn introduction(&self, _room: usize) -> Vec<u8> {
        Vec::new()
    }
    /// Returns the speed at which datagrams leave for this address, or `None` if their delay is not to be heeded.
    fn megabits(&mut self, _to: Self::Address) -> Option<u32> {
        None
    }
    /// Whether the owner of `name` does not know itself by `address`, as behind NAT.
    fn is_translated(&self, _name: &Name, _address: Self::Address) -> bool {
        false
    }
    /// Lists this host's addresses on the basic carrier for the peer at `to`, in at most `room` bytes.
    fn listing(&self, _to: Self::Address, _room: usize) -> Vec<u8> {
        Vec::new()
    }
    /// Returns where the owner of `name` may be on the basic carrier. Its [`Self::listing`] may be empty.
    fn routes(&self, _name: &Name, _listing: &[u8]) -> Vec<Route<Self::Address>> {
        Vec::new()
    }
    fn notify(&mut self, _: Event<Self::Address>) {}
}

/// A way for datagrams to travel, with receive buffers and counts of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// It is the likelier to reach a peer, and the only carrier of a wire that has one.
    Basic,
    /// It is faster, so first contact tries it alone for a while. It may need time to find a route.
    Preferred,
}

/// One value for each [`Carrier`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ByCarrier<T>([T; 2]);

impl<T> ByCarrier<T> {
    #[inline]
    pub fn from_fn(mut value: impl FnMut(Carrier) -> T) -> Self {
        Self([value(Carrier::Basic), value(Carrier::Preferred)])
    }
}

impl<T> Index<Carrier> for ByCarrier<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, carrier: Carrier) -> &T {
        &self.0[carrier as usize]
    }
}

impl<T> IndexMut<Carrier> for ByCarrier<T> {
    #[inline(always)]
    fn index_mut(&mut self, carrier: Carrier) -> &mut T {
        &mut self.0[carrier as usize]
    }
}

/// What the engine has heard from a peer, for the owner of the wire.
#[derive(Clone, Debug)]
pub enum Event<A> {
    /// A peer's wire has given this as its [`Wire::introduction`]. It comes before any other event of that packet.
    Introduced { peer: Peer, body: Box<[u8]> },
    /// A session has opened.
    Opened { peer: Peer, address: A, their_mtu: usize },
    /// A peer with an open session has answered a hello from here.
    Answered { peer: Peer, address: A, token: u16 },
    /// A peer has done as a move from here asked.
    Agreed { peer: Peer, token: u16, their_mtu: usize },
    /// A peer has had its session moved away from this address.
    Moved { peer: Peer, former: A },
    /// A session now sends to these addresses. One that it had has stopped answering, if that is `lost`.
    Rerouted { peer: Peer, addresses: Vec<A>, lost: Option<A> },
    /// A session wants its circuit opened or closed. The answer goes to
    /// [`note_circuit`](super::DatagramEngine::note_circuit).
    Circuit { peer: Peer, wish: CircuitWish },
    /// A peer's wire has sent a note.
    Note { peer: Peer, address: A, body: Box<[u8]> },
    /// A peer that another path is still trying to reach has said hello. It gets no answer until it is dialled here.
    Called { peer: Peer, address: A },
}
