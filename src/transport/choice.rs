//! Choosing the path to a peer: shared memory if the names suggest one host, and after any refusal the network.

use std::net::SocketAddr;

use crate::error::Fault;
use crate::settings::Paths;
use crate::warn_once;

use super::Purpose;
use super::SystemTransport;
use super::directory::FIRST_CONTACT_LIMIT;
use super::frame::{EndpointIndex, Peer, SessionMerge, Sink};
use super::name::Name;
use super::network::{Caller, Found};
use super::shm::{Abandoned, Obstacle};

impl SystemTransport {
    pub(super) fn start_session(&mut self, endpoint: EndpointIndex, name: &Name, purpose: Purpose) -> Peer {
        // A socket address may lead to an endpoint that had it earlier, which an id cannot.
        let known = match name.id() {
            0 => self.directory.find(endpoint, name.key()),
            id => self.directory.find_id(endpoint, id),
        };
        let peer = known.unwrap_or_else(|| self.directory.add(endpoint, *name));
        self.directory[peer].contact_limit =
            if purpose == Purpose::Monitor { self.settings.peer_timeout } else { FIRST_CONTACT_LIMIT };
        if known.is_some() {
            return peer;
        }
        match (name.bare_socket(), &mut self.network) {
            (Some(address), Some(network)) => network.query(peer, address, purpose, &self.directory),
            _ => self.dial(peer, None),
        }
        peer
    }

    /// Begins first contact on the best path. `answered_at` is a socket address at which the peer has just been heard.
    fn dial(&mut self, peer: Peer, answered_at: Option<SocketAddr>) {
        let own = self.directory.endpoint_of(peer).name;
        let theirs = self.directory[peer].name;
        let paths = own.paths_to(&theirs);
        if paths == Paths::SHM {
            self.shm.dial(peer, answered_at, &mut self.directory, &self.helper);
            self.fall_back();
        } else if let Some(network) = &mut self.network
            && !paths.is_empty()
        {
            network.dial(peer, answered_at, paths, &mut self.directory);
        } else {
            let distance = if own.is_neighbour_of(&theirs) {
                ""
            } else {
                "is on another host or has another user, and "
            };
            let cause = format_args!(
                "{distance}shares no usable path with this endpoint; check FI_RSFAB_PATHS and the RDMA devices on both"
            );
            self.directory.fail(peer, Fault::Unreachable, cause);
        }
    }

    /// Takes the peers that shared memory has given up to the network.
    pub(super) fn fall_back(&mut self) {
        while let Some(Abandoned { peer, obstacle, answered_at }) = self.shm.abandoned.pop() {
            if matches!(obstacle, Obstacle::OtherKey) {
                self.directory.fail(peer, Fault::AccessDenied, obstacle);
                continue;
            }
            let record = &mut self.directory[peer];
            let mut paths = self.name.network_paths_to(&record.name);
            let Some(network) = self.network.as_mut().filter(|_| !paths.is_empty()) else {
                let cause = format_args!(
                    "{obstacle}. No network path is open to both endpoints; check FI_RSFAB_PATHS on both"
                );
                self.directory.fail(peer, Fault::Unreachable, cause);
                continue;
            };
            match obstacle {
                Obstacle::Ours(_) => warn_once!("{record} {obstacle}. The network is used, which is slower"),
                _ => log::info!("{record} {obstacle}. The network is tried"),
            }
            // The peer has most likely died, which UDP finds out quickly and verbs never does.
            if matches!(obstacle, Obstacle::Absent)
                && network.has_addresses_of(&record.name)
                && paths.contains(Paths::UDP)
            {
                paths = Paths::UDP;
            }
            record.shm_obstacle = Some(obstacle.to_string().into());
            network.dial(peer, answered_at, paths, &mut self.directory);
        }
    }

    /// Goes on with the first contacts that the network has heard more of.
    #[inline]
    pub(super) fn follow_network(&mut self, sink: &mut impl Sink) {
        if self.network.as_ref().is_some_and(|network| network.callers.len() | network.found.len() != 0) {
            self.answer_callers();
            self.adopt_found(sink);
        }
    }

    #[cold]
    fn answer_callers(&mut self) {
        while let Some(Caller { peer, address }) =
            self.network.as_mut().and_then(|network| network.callers.pop())
        {
            self.shm.give_way(peer, address, &mut self.directory, &self.helper);
        }
        self.fall_back();
    }

    /// Goes on with the peers whose socket addresses have answered.
    #[cold]
    fn adopt_found(&mut self, sink: &mut impl Sink) {
        while let Some(Found { peer, name, address }) =
            self.network.as_mut().and_then(|network| network.found.pop())
        {
            if self.directory.has_failed(peer) {
                continue;
            }
            let endpoint = self.directory[peer].endpoint;
            let alias = self.directory[peer].key;
            let known = self.directory.find_id(endpoint, name.id());
            if known.is_some() {
                self.directory.remove(peer);
            } else {
                self.directory.identify(peer, name);
                self.dial(peer, Some(address));
            }
            let into = known.unwrap_or(peer);
            sink.session_merged(SessionMerge { endpoint, from: peer, alias, into, key: name.key() });
        }
    }
}
