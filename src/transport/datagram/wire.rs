//! What the engine needs of whatever carries its datagrams.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::settings::Paths;
use crate::transport::frame::Peer;

use super::packet::Packet;

/// What one call of [`Wire::send`] takes at most: the limits of UDP segmentation offload.
pub const MAX_BURST: usize = 64;
pub const MAX_BURST_BYTES: usize = 65_000;

pub trait Wire {
    type Address: Copy + PartialEq + fmt::Display;

    fn carrier(address: &Self::Address) -> Carrier;
    /// Sends packets that are equally long but for the last. False if there is no room for now; other failures count
    /// as loss.
    fn send(&mut self, to: Self::Address, packets: &[Packet<'_>]) -> bool;
    /// The largest datagram that the local route takes, at most [`MAX_BURST_BYTES`].
    fn mtu(&mut self, to: Self::Address) -> usize;
    fn tell(&mut self, _: News<Self::Address>) {}
}

/// Each has receive buffers and counts of its own. Verbs is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Udp,
    Verbs,
}

impl Carrier {
    pub fn path(self) -> Paths {
        if self == Self::Udp { Paths::UDP } else { Paths::VERBS }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ByCarrier<T>(pub [T; 2]);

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

#[derive(Clone, Copy, Debug)]
pub enum News<A> {
    Opened {
        peer: Peer,
        address: A,
        their_mtu: usize,
    },
    /// A peer with an open session has answered a hello from here.
    Answered {
        peer: Peer,
        address: A,
    },
    /// A peer that another path is still trying to reach has said hello. It gets no answer until it is dialled here.
    Called {
        peer: Peer,
        address: A,
    },
}

impl<A> News<A> {
    pub fn peer(&self) -> Peer {
        let (Self::Opened { peer, .. } | Self::Answered { peer, .. } | Self::Called { peer, .. }) = self;
        *peer
    }
}
