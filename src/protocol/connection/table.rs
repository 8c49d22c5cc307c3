//! What a hub knows of its connections.

use core::net::SocketAddr;
use std::collections::BTreeMap;

use slab::Slab;

use crate::error::{Error, Failure, Result};
use crate::protocol::limits::{ContextIndex, FIRST_CONNECTION, MOST_CONNECTIONS};
use crate::protocol::matching::matcher::ReceiveOptions;
use crate::transport::frame::Peer;
use crate::transport::name::Name;

use super::frame::{ConnectionFrame, Step, Ticket};

/// What becomes of a connection. It has either `Connected` and later `Shutdown`, or one of the other two.
#[derive(Debug)]
pub enum ConnectionEvent {
    /// Only a client gets private data with it.
    Connected {
        data: Vec<u8>,
    },
    Rejected {
        data: Vec<u8>,
    },
    Failed(Failure),
    Shutdown,
}

/// A client's wish to connect, which its listener must accept or reject.
#[derive(Debug)]
pub struct ConnectionRequest {
    pub client: Client,
    /// The client has called the listener at this address.
    pub dialled: SocketAddr,
    pub data: Vec<u8>,
}

/// The end of a connection that has asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    /// The name of its hub.
    pub name: Name,
    pub(crate) ticket: Ticket,
}

/// The engine calls these two as frames come, so they must not call the engine.
pub type OnEvent = Box<dyn FnMut(ConnectionEvent) + Send>;
/// It returns false if the request is not to be had, and the engine then rejects that.
pub type OnRequest = Box<dyn FnMut(ConnectionRequest) -> bool + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    New,
    /// A client waits for the listener's answer.
    Requested,
    /// A client waits for the server's Ready.
    Joining,
    /// A server waits for the client's Ready.
    Accepted,
    Open,
    /// Our Shutdown is on its way, and the peer's requests may still be.
    ShuttingDown,
    /// No frame will come for it any more.
    Ended,
}

/// What a connection keeps only until it is open.
pub(crate) struct Handshake {
    /// The next frame goes to this endpoint.
    pub name: Name,
    /// The private data that is to be sent, or that an Accept has brought.
    pub data: Vec<u8>,
    /// The request has gone by an older session, whose listener may have been replaced since.
    pub may_retry: bool,
    /// It has been seen by a check of liveness.
    pub is_slow: bool,
}

impl Handshake {
    pub(crate) fn new(name: Name, data: Vec<u8>) -> Box<Self> {
        Box::new(Self { name, data, may_retry: false, is_slow: false })
    }
}

/// One end of a connection. Its receives are in the matcher and its queues among the bindings, as any context's are.
pub(crate) struct Connection {
    pub phase: Phase,
    pub peer: Option<Peer>,
    /// Once it has ended, operations that wait for responses may still be in the table of this session.
    pub last_peer: Option<Peer>,
    pub own: Ticket,
    pub remote: Ticket,
    pub handshake: Option<Box<Handshake>>,
    pub on_event: Option<OnEvent>,
    /// Operations fail with this once it has been shut down or has ended.
    pub ending: Option<Box<Failure>>,
    pub receiving: ReceiveOptions,
    /// Its unexpected messages take up so much.
    pub held_bytes: usize,
    /// The peer has asked for no more messages for now.
    pub is_paused: bool,
    pub has_paused_peer: bool,
    /// Its shared receive context knows that it may have unexpected messages.
    pub is_listed_as_waiting: bool,
    /// The application has let go of it. It stays until it has ended, so that no other gets its frames.
    pub is_closed: bool,
}

impl Connection {
    pub(crate) fn frame(&self, step: Step) -> ConnectionFrame {
        ConnectionFrame { step, to: self.remote, from: self.own }
    }

    /// Whether `peer` may send requests for it.
    #[inline(always)]
    pub(crate) fn hears(&self, peer: Peer) -> bool {
        self.peer == Some(peer) && matches!(self.phase, Phase::Open | Phase::ShuttingDown)
    }

    pub(crate) fn report(&mut self, event: ConnectionEvent) {
        if let Some(on_event) = &mut self.on_event {
            on_event(event);
        }
    }
}

/// A client keeps its session with a listener only while it asks, since a server would otherwise have two for each client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListenerSession {
    InUse,
    /// It is about to end, and further requests wait for that.
    Released,
}

/// The connections of one endpoint, by their contexts.
#[derive(Default)]
pub(crate) struct Connections {
    /// Its endpoint takes no request but for a connection. Any other endpoint has no connections.
    pub is_hub: bool,
    table: Slab<Connection>,
    pub listener: Option<OnRequest>,
    /// These need a session, which only the next poll can start.
    pub to_dial: Vec<Ticket>,
    /// Requests have gone by these sessions.
    pub listeners: BTreeMap<Peer, ListenerSession>,
}

#[inline(always)]
fn slot_of(context_index: ContextIndex) -> usize {
    context_index.wrapping_sub(FIRST_CONNECTION) as usize
}

impl Connections {
    pub(crate) fn new(is_hub: bool) -> Self {
        Self { is_hub, ..Self::default() }
    }

    pub(crate) fn open(&mut self, random: u64) -> Result<ContextIndex> {
        let slot = self.table.vacant_key();
        if slot >= MOST_CONNECTIONS {
            return Err(Error::Invalid(format!("a domain has at most {MOST_CONNECTIONS} connections")));
        }
        let context_index = FIRST_CONNECTION + slot as ContextIndex;
        self.table.insert(Connection {
            phase: Phase::New,
            peer: None,
            last_peer: None,
            own: Ticket::new(context_index, random),
            remote: Ticket::default(),
            handshake: None,
            on_event: None,
            ending: None,
            receiving: ReceiveOptions::default(),
            held_bytes: 0,
            is_paused: false,
            has_paused_peer: false,
            is_listed_as_waiting: false,
            is_closed: false,
        });
        Ok(context_index)
    }

    pub(crate) fn remove(&mut self, context_index: ContextIndex) {
        self.table.remove(slot_of(context_index));
    }

    #[inline(always)]
    pub(crate) fn get(&self, context_index: ContextIndex) -> Option<&Connection> {
        self.table.get(slot_of(context_index))
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, context_index: ContextIndex) -> Option<&mut Connection> {
        self.table.get_mut(slot_of(context_index))
    }

    /// Looks up a context that is known to be a connection's.
    pub(crate) fn at(&mut self, context_index: ContextIndex) -> &mut Connection {
        &mut self.table[slot_of(context_index)]
    }

    /// Looks up a ticket that may be stale, or may have come from a peer.
    pub(crate) fn find(&mut self, ticket: Ticket) -> Option<&mut Connection> {
        self.get_mut(ticket.context_index()).filter(|connection| connection.own == ticket)
    }

    /// Returns why no message will come for a context, if it is a connection that has ended.
    #[inline(always)]
    pub(crate) fn ending_of(&self, context_index: ContextIndex) -> Option<Failure> {
        let connection = self.get(context_index).filter(|connection| connection.phase == Phase::Ended)?;
        connection.ending.as_deref().cloned()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.table.iter().map(|(_, connection)| connection)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.table.iter_mut().map(|(_, connection)| connection)
    }

    /// Lists the contexts of the connections that `is_listed`.
    pub(crate) fn list(&self, is_listed: impl Fn(&Connection) -> bool) -> Vec<ContextIndex> {
        let listed = self.iter().filter(|connection| is_listed(connection));
        listed.map(|connection| connection.own.context_index()).collect()
    }
}
