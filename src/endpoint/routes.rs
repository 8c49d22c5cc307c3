//! From addresses to sessions.

use hashbrown::HashMap;

use crate::completion::Address;
use crate::error::{Failure, Fault};
use crate::transport::frame::Peer;
use crate::transport::name::{Name, PeerKey};

use super::addresses::AddressVector;

const UNROUTED: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct Routes {
    by_address: Vec<u32>,
    /// For a socket address whose endpoint calls itself by another one, the key of that.
    pub aliases: HashMap<PeerKey, PeerKey>,
    /// Why each ended session ended, for as long as the address vector names its peer. Messages may have been lost
    /// with it, so no new session may follow as if nothing had happened.
    pub departed: HashMap<PeerKey, Departure>,
    /// The names of senders, where a completion may have to give one.
    pub strangers: HashMap<PeerKey, Name>,
}

#[derive(Debug)]
pub struct Departure {
    pub failure: Failure,
    warned: bool,
}

impl Departure {
    /// Nobody waits for the operations of an endpoint that is `closing`, so a goodbye then needs no warning.
    pub fn new(failure: Failure, closing: bool) -> Self {
        Self { warned: closing && failure.fault == Fault::PeerClosed, failure }
    }

    /// A goodbye is none: receives from that peer stay posted.
    pub fn is_failure(&self) -> bool {
        self.failure.fault != Fault::PeerClosed
    }

    /// The failure, for an operation that it ends. Not every MPI prints a completion's text, so the first use does.
    pub fn blame(&mut self) -> &Failure {
        if !std::mem::replace(&mut self.warned, true) {
            log::warn!(
                "{}; operations of process {} that need it have failed",
                self.failure,
                std::process::id()
            );
        }
        &self.failure
    }
}

impl Routes {
    #[inline(always)]
    pub fn get(&self, address: Address) -> Option<Peer> {
        self.by_address.get(address as usize).filter(|&&peer| peer != UNROUTED).map(|&peer| peer as Peer)
    }

    /// The key that the messages of the peer known as `key` carry.
    pub fn canonical(&self, key: PeerKey) -> PeerKey {
        self.aliases.get(&key).copied().unwrap_or(key)
    }

    /// The address of the peer whose messages carry `key`.
    pub fn address_of(&self, key: PeerKey, addresses: &AddressVector) -> Option<Address> {
        let aliases = self.aliases.iter().filter(|(_, target)| **target == key);
        addresses.find(key).or_else(|| aliases.filter_map(|(alias, _)| addresses.find(*alias)).min())
    }

    pub fn set(&mut self, address: Address, peer: Peer) {
        if self.by_address.len() <= address as usize {
            self.by_address.resize(address as usize + 1, UNROUTED);
        }
        self.by_address[address as usize] = peer as u32;
    }

    pub fn forget_address(&mut self, address: Address) {
        if let Some(route) = self.by_address.get_mut(address as usize) {
            *route = UNROUTED;
        }
    }

    pub fn forget_peer(&mut self, peer: Peer) {
        self.by_address
            .iter_mut()
            .filter(|route| **route as Peer == peer)
            .for_each(|route| *route = UNROUTED);
    }
}
