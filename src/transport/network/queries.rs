//! Finding the endpoint behind a bare socket address. The one who is asked keeps no state.

use std::net::SocketAddr;
use std::time::Duration;

use crate::error::Fault;
use crate::transport::datagram::packet::{Header, Kind, Position};
use crate::transport::datagram::{MILLISECOND, NEVER, Refusal, Sessionless, Time, has_key_of};
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::{Name, WIRE_VERSION, speaks_other_version};
use crate::transport::{OTHER_KEY, Purpose};

use super::{Address, Network};

const FIRST_INTERVAL: Time = 2 * MILLISECOND;
const MAX_INTERVAL: Time = 128 * MILLISECOND;

/// A query that has not been answered yet.
#[derive(Debug)]
pub(super) struct Query {
    address: SocketAddr,
    /// The answer must quote this random value.
    token: Position,
    interval: Time,
    next_at: Time,
    refusal: Option<Refusal>,
    /// A server may not have started yet, unless it is known to have been there.
    waits_for_server: bool,
}

/// An answered query.
#[derive(Debug)]
pub(crate) struct Found {
    pub peer: Peer,
    pub name: Name,
    pub address: SocketAddr,
}

impl Network {
    /// Asks who is at `address`. The answer appears in [`Self::found`].
    pub(crate) fn query(&mut self, peer: Peer, address: SocketAddr, purpose: Purpose, directory: &Directory) {
        let query = Query {
            address,
            token: Position::of(self.engine.draw()),
            interval: FIRST_INTERVAL,
            next_at: 0,
            refusal: None,
            waits_for_server: purpose != Purpose::SendAgain,
        };
        self.queries.insert(peer, query);
        self.send_queries(self.now(), directory);
        self.helper.wake_soon();
    }

    /// Sends the queries that are due, and returns when the next is.
    pub(super) fn send_queries(&mut self, now: Time, directory: &Directory) -> Time {
        for (&peer, query) in self.queries.iter_mut().filter(|(_, query)| now >= query.next_at) {
            let local = directory.endpoint_of(peer);
            let header = Header { position: query.token, ..Header::new(Kind::Query, local.name.id(), 0) };
            self.engine.config.introduce(&mut self.wires, Address::Udp(query.address), local, header);
            query.next_at = now + query.interval;
            query.interval = (2 * query.interval).min(MAX_INTERVAL);
        }
        self.queries.values().map(|query| query.next_at).min().unwrap_or(NEVER)
    }

    /// Takes ICMP's word that nothing listens at `address`, where a query was sent.
    pub(super) fn query_refused(&mut self, address: SocketAddr) {
        for query in self.queries.values_mut().filter(|query| query.address == address) {
            query.refusal.get_or_insert(Refusal::OF_CONTACT).note_error(false);
        }
    }

    pub(super) fn tick_queries(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, query) in &mut self.queries {
            if let Some(refusal) = &mut query.refusal {
                refusal.tick(elapsed);
                if refusal.is_certain() && !query.waits_for_server {
                    directory.fail(peer, Fault::Refused, "is gone: nothing listens there any more");
                }
            }
            let advice = if query.refusal.is_some() {
                ": nothing listens there"
            } else {
                ": is it stopped or of an older rsfab release, or does a firewall drop UDP?"
            };
            directory.time_first_contact(peer, elapsed, || advice.to_owned());
        }
    }

    /// Takes a datagram that belongs to no session. Returns false if it is stray.
    pub(super) fn handle_sessionless(
        &mut self,
        from: SocketAddr,
        packet: &Sessionless,
        bytes: &[u8],
        directory: &mut Directory,
    ) -> bool {
        match packet.header.kind() {
            Some(Kind::Query) => self.answer_query(from, packet, directory),
            Some(Kind::Identity) => self.handle_identity(packet, directory),
            _ => self.handle_search(from, bytes, directory),
        }
    }

    fn answer_query(&mut self, from: SocketAddr, query: &Sessionless, directory: &Directory) -> bool {
        // Only an endpoint that is known by a socket address answers, and such a one has its transport to itself.
        let Some(local) = directory.lead_endpoint().filter(|local| local.name.socket().is_some()) else {
            return false;
        };
        let identity = query.header.reply(Kind::Identity);
        let version = query.header.version;
        match &query.introduction {
            Some(theirs) if has_key_of(local, &query.header, theirs, &[]) => {
                self.engine.config.introduce(&mut self.wires, Address::Udp(from), local, identity);
                return true;
            }
            Some(_) => {}
            None if version != WIRE_VERSION => {
                crate::warn_once!("the endpoint at {from} {}", speaks_other_version(version));
            }
            None => return false,
        }
        // This answer lacks our name, which is what would let the caller talk to us.
        self.engine.config.send(&mut self.wires, Address::Udp(from), identity, &[]);
        false
    }

    fn handle_identity(&mut self, identity: &Sessionless, directory: &mut Directory) -> bool {
        let header = &identity.header;
        let asked = self.queries.iter().find(|(_, query)| query.token == header.acknowledged);
        let Some((&peer, &Query { address, .. })) = asked else { return false };
        self.queries.remove(&peer);
        match &identity.introduction {
            Some(theirs) if has_key_of(directory.endpoint_of(peer), header, theirs, &[]) => {
                self.found.push(Found { peer, name: theirs.name, address });
            }
            _ if header.version != WIRE_VERSION => {
                directory.fail(peer, Fault::Unreachable, speaks_other_version(header.version));
            }
            _ => directory.fail(peer, Fault::AccessDenied, OTHER_KEY),
        }
        true
    }
}
