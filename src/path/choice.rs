//! Choosing the path to a peer. Both ends apply the same rule to the same two names, so they agree without asking.

use std::net::SocketAddr;

use crate::error::Fault;
use crate::settings::Paths;

use super::Transport;
use super::directory::FIRST_CONTACT_LIMIT;
use super::frame::{Peer, Sink};
use super::name::Name;
use super::network::Found;

/// Why a session is wanted, which decides how long first contact may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Send,
    /// To a socket address whose endpoint has gone, in case another has taken its place.
    SendAgain,
    /// Only to learn of the peer's death. It has done nothing wrong yet, and may be in a debugger.
    Watch,
}

impl Transport {
    /// The session with `name`, started now if there is none. A failure arrives through [`Sink::down`].
    pub fn connect(&mut self, name: &Name, purpose: Purpose) -> Peer {
        let known = self.find(name.key());
        let peer = known.unwrap_or_else(|| self.directory.add(*name));
        self.directory[peer].contact_limit =
            if purpose == Purpose::Watch { self.settings.peer_timeout } else { FIRST_CONTACT_LIMIT };
        match (name.socket().filter(|_| name.id() == 0), &mut self.network) {
            _ if known.is_some() => {}
            (Some(address), Some(network)) => network.query(peer, address, purpose != Purpose::SendAgain),
            _ => self.dial(peer, None),
        }
        peer
    }

    fn dial(&mut self, peer: Peer, address: Option<SocketAddr>) {
        let name = self.directory[peer].name;
        let path = self.name.paths_to(&name);
        match &mut self.network {
            _ if path == Paths::SHM => self.shm.dial(peer, &mut self.directory, &self.watch),
            Some(network) if !path.is_empty() => network.dial(peer, address, &mut self.directory),
            _ => {
                let place = if self.name.is_neighbour_of(&name) {
                    ""
                } else {
                    "is on another host or has another user, and "
                };
                let cause = format_args!(
                    "{place}shares no usable path with this endpoint; check FI_RSFAB_PATHS and the RDMA devices on both"
                );
                self.directory.fail(peer, Fault::Unreachable, cause);
            }
        }
    }

    /// Goes on with the peers whose socket addresses have answered.
    #[inline]
    pub(super) fn adopt_found(&mut self, sink: &mut impl Sink) {
        while let Some(Found { peer, name, address }) =
            self.network.as_mut().and_then(|network| network.found.pop())
        {
            if self.directory.is_falling(peer) {
                continue;
            }
            let alias = self.directory[peer].key;
            let known = self.directory.find_id(name.id());
            if known.is_some() {
                self.directory.remove(peer);
            } else {
                self.directory.identify(peer, name);
                self.dial(peer, Some(address));
            }
            sink.merged((peer, alias), (known.unwrap_or(peer), name.key()));
        }
    }
}
