//! Finding the endpoint behind a bare socket address. The one who is asked keeps no state.

use std::net::SocketAddr;
use std::time::Duration;

use crate::error::Fault;
use crate::transport::OTHER_KEY;
use crate::transport::datagram::packet::{Header, Introduction, Kind, Position, Received};
use crate::transport::datagram::{MILLISECOND, NEVER, Time};
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::{Name, WIRE_VERSION, speaks_other_version};

use super::{Address, Network};

const FIRST_INTERVAL: Time = 2 * MILLISECOND;
const MAX_INTERVAL: Time = 128 * MILLISECOND;

#[derive(Debug)]
pub struct Query {
    address: SocketAddr,
    token: Position,
    interval: Time,
    next_at: Time,
    pub waited: Duration,
    /// Nothing listened at the last try.
    refused: bool,
    /// A server may not have started yet, unless it is known to have been there.
    outwaits_refusal: bool,
}

/// An answered query.
#[derive(Debug)]
pub struct Found {
    pub peer: Peer,
    pub name: Name,
    pub address: SocketAddr,
}

impl Network {
    pub fn query(&mut self, peer: Peer, address: SocketAddr, outwaits_refusal: bool) {
        let (token, waited) = (Position::of(self.engine.draw()), Duration::ZERO);
        let query = Query {
            address,
            token,
            interval: FIRST_INTERVAL,
            next_at: 0,
            waited,
            refused: false,
            outwaits_refusal,
        };
        self.queries.insert(peer, query);
        self.ask(self.now());
        self.watch.wake_soon();
    }

    /// Repeats the queries that are due, and returns when the next is.
    pub(super) fn ask(&mut self, now: Time) -> Time {
        let header = Header::new(Kind::Query, self.name().id(), 0);
        for query in self.queries.values_mut().filter(|query| now >= query.next_at) {
            self.engine.config.introduce(
                &mut self.wires,
                Address::Udp(query.address),
                Header { position: query.token, ..header },
            );
            (query.next_at, query.interval) = (now + query.interval, (2 * query.interval).min(MAX_INTERVAL));
        }
        self.queries.values().map(|query| query.next_at).min().unwrap_or(NEVER)
    }

    pub(super) fn query_refused(&mut self, address: SocketAddr, directory: &mut Directory) {
        for (&peer, query) in self.queries.iter_mut().filter(|(_, query)| query.address == address) {
            query.refused = true;
            if !query.outwaits_refusal {
                directory.fail(peer, Fault::Unreachable, "is gone: nothing listens there any more");
            }
        }
    }

    pub(super) fn check_queries(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, query) in &mut self.queries {
            query.waited += elapsed;
            if query.waited >= directory[peer].contact_limit {
                let why = match query.refused {
                    true => "nothing listens there",
                    false => "is it stopped or of an older rsfab release, or does a firewall drop UDP?",
                };
                let cause =
                    format_args!("did not answer a first contact for {} s: {why}", query.waited.as_secs());
                directory.fail(peer, Fault::Unreachable, cause);
            }
        }
    }

    /// Answers a query, or takes in an identity. False if the packet is stray.
    pub(super) fn hear(&mut self, from: SocketAddr, packet: Received<'_>, directory: &mut Directory) -> bool {
        let config = &self.engine.config;
        let theirs = Introduction::parse(packet.body);
        let is_friend = theirs.is_some_and(|theirs| config.accepts(packet.header, &theirs));
        let version = packet.header.version;
        if packet.kind == Kind::Query {
            let is_public =
                (theirs.is_some() || version != WIRE_VERSION) && config.introduction.name.socket().is_some();
            let identity = packet.header.reply(Kind::Identity);
            if is_public && version != WIRE_VERSION {
                crate::warn_once!("the endpoint at {from} {}", speaks_other_version(version));
            }
            match (is_public, is_friend) {
                (true, true) => _ = config.introduce(&mut self.wires, Address::Udp(from), identity),
                // Without our name, which is what would let the stranger talk to us.
                (true, false) => _ = config.send(&mut self.wires, Address::Udp(from), identity, &[]),
                (false, _) => {}
            }
            return is_public && is_friend;
        }
        let asked = self.queries.iter().find(|(_, query)| query.token == packet.header.acknowledged);
        let Some((&peer, &Query { address, .. })) = asked else { return false };
        self.queries.remove(&peer);
        match theirs.filter(|_| is_friend) {
            Some(theirs) => self.found.push(Found { peer, name: theirs.name, address }),
            None if version != WIRE_VERSION => {
                directory.fail(peer, Fault::Unreachable, speaks_other_version(version));
            }
            None => directory.fail(peer, Fault::AccessDenied, OTHER_KEY),
        }
        true
    }
}
