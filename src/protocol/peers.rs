//! What an endpoint knows of its peers beside their sessions: which address leads to which, and why some have ended.

use hashbrown::HashMap;

use crate::completion::Address;
use crate::error::{Failure, Fault};
use crate::transport::frame::Peer;
use crate::transport::name::{Name, PeerKey};

use super::address_vector::AddressTable;

const NO_SESSION: u32 = u32::MAX;

/// One endpoint's view of its peers. A send asks [`Self::session`] first, and a completion asks [`Self::address_of`].
#[derive(Debug, Default)]
pub(super) struct Peers {
    session_by_address: Vec<u32>,
    /// Leads from the key of a socket address to the key that its endpoint calls itself by, where those differ.
    pub aliases: HashMap<PeerKey, PeerKey>,
    /// An entry stays for as long as the address vector names its peer. Messages may have been lost with the session,
    /// so no new one may follow as if nothing had happened.
    pub ended: HashMap<PeerKey, EndedSession>,
    /// They are kept only where a completion may have to give the name of an unknown sender.
    pub sender_names: HashMap<PeerKey, Name>,
}

/// Why a session has ended.
#[derive(Debug)]
pub(super) struct EndedSession {
    pub failure: Failure,
    /// The first operation that it fails prints a warning, since not every MPI prints a completion's text.
    pub needs_warning: bool,
}

impl EndedSession {
    /// A peer that has said goodbye has not failed, so receives from it stay posted.
    pub(super) fn has_failed(&self) -> bool {
        self.failure.fault != Fault::PeerClosed
    }

    /// Returns the failure, for an operation that it ends.
    pub(super) fn blame(&mut self) -> &Failure {
        if std::mem::take(&mut self.needs_warning) {
            log::warn!(
                "{}; operations of process {} that need it have failed",
                self.failure,
                std::process::id()
            );
        }
        &self.failure
    }
}

impl Peers {
    /// Returns the session that something has been sent by.
    #[inline(always)]
    pub(super) fn session(&self, address: Address) -> Option<Peer> {
        let peer = *self.session_by_address.get(address as usize)?;
        (peer != NO_SESSION).then_some(peer as Peer)
    }

    pub(super) fn set_session(&mut self, address: Address, peer: Peer) {
        if self.session_by_address.len() <= address as usize {
            self.session_by_address.resize(address as usize + 1, NO_SESSION);
        }
        self.session_by_address[address as usize] = peer as u32;
    }

    pub(super) fn forget_session(&mut self, peer: Peer) {
        for session in &mut self.session_by_address {
            if *session as Peer == peer {
                *session = NO_SESSION;
            }
        }
    }

    /// Returns the key that the messages of the peer with this name carry.
    pub(super) fn key_of(&self, name: &Name) -> PeerKey {
        let key = name.key();
        self.aliases.get(&key).copied().unwrap_or(key)
    }

    /// Returns the address of the peer whose messages carry `key`.
    pub(super) fn address_of(&self, key: PeerKey, table: &AddressTable) -> Option<Address> {
        let aliases = self.aliases.iter().filter(|(_, target)| **target == key);
        table.find(key).or_else(|| aliases.filter_map(|(alias, _)| table.find(*alias)).min())
    }

    /// Call this once `name` has been removed from `address` in the table.
    pub(super) fn forget_address(&mut self, address: Address, name: &Name, table: &AddressTable) {
        if let Some(session) = self.session_by_address.get_mut(address as usize) {
            *session = NO_SESSION;
        }
        if table.find(name.key()).is_none() {
            self.ended.remove(&self.key_of(name));
            self.aliases.remove(&name.key());
        }
    }
}
