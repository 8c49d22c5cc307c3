//! From addresses to sessions.

use hashbrown::HashMap;

use crate::completion::Address;
use crate::error::{Failure, Fault};
use crate::path::frame::Peer;
use crate::path::name::EndpointId;

const UNROUTED: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct Routes {
    by_address: Vec<u32>,
    /// Why each ended session ended, for as long as the address vector names its peer. Messages may have been lost
    /// with it, so no new session may follow as if nothing had happened.
    pub departed: HashMap<EndpointId, Departure>,
}

#[derive(Debug)]
pub struct Departure {
    pub failure: Failure,
    warned: bool,
}

impl Departure {
    pub fn new(failure: Failure) -> Self {
        Self { failure, warned: false }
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
