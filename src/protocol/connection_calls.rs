//! The calls of a hub that make and end its connections.

use crate::error::Result;
use crate::stat;
use crate::transport::Transport;
use crate::transport::frame::Peer;
use crate::transport::name::Name;

use super::connection::ending;
use super::connection::frame::Ticket;
use super::connection::handshake::{self, Answer, Server};
use super::connection::table::{Client, OnEvent, OnRequest};
use super::endpoint_mut::EndpointMut;
use super::limits::ContextIndex;

/// What a hub keeps. All of it goes once its connections have been closed and have ended, which the simulator checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    pub connections: usize,
    /// The ids of withdrawn RTSs are among these.
    pub operations: usize,
    pub redirects: usize,
    pub bytes: usize,
}

impl<T: Transport> EndpointMut<'_, T> {
    /// Returns the context of a new connection, which can be bound and given receives at once. `random` keeps strangers
    /// from guessing its ticket.
    pub fn open_connection(&mut self, random: u64) -> Result<ContextIndex> {
        self.state().connections.open(random)
    }

    /// Takes requests for connections, or with `None` rejects them.
    pub fn listen(&mut self, on_request: Option<OnRequest>) {
        self.state().connections.listener = on_request;
    }

    pub fn connect(
        &mut self,
        context_index: ContextIndex,
        listener: Name,
        data: &[u8],
        on_event: OnEvent,
    ) -> Result<()> {
        self.with_scope(|scope, transport| {
            handshake::connect(scope, context_index, listener, data, on_event)?;
            handshake::dial(scope, transport);
            Result::Ok(())
        })?;
        self.send_queued();
        Ok(())
    }

    /// Returns what the listener must [answer](Self::answer) the client with.
    pub fn accept(
        &mut self,
        context_index: ContextIndex,
        client: Client,
        data: &[u8],
        on_event: OnEvent,
    ) -> Result<Server> {
        self.with_scope(|scope, transport| {
            handshake::accept(scope, transport, context_index, (client, data), on_event)
        })
    }

    /// Answers a request that this listener has reported. The data is within the limit.
    pub fn answer(&mut self, client: Client, answer: Answer, data: &[u8]) {
        self.with_scope(|scope, transport| handshake::answer(scope, transport, client, answer, data));
        self.send_queued();
    }

    /// Cancels the connection's operations but for its injects, and tells the peer.
    pub fn shut_down(&mut self, context_index: ContextIndex) {
        self.with_scope(|scope, _| ending::shut_down(scope, context_index));
        self.send_queued();
    }

    /// After this the connection touches no application memory and reports nothing, and its context must not be used.
    /// Returns its ticket, for [`Self::is_delivering`].
    pub fn close_connection(&mut self, context_index: ContextIndex) -> Ticket {
        let ticket = self.state().connections.at(context_index).own;
        self.with_scope(|scope, _| ending::close(scope, context_index));
        self.send_queued();
        ticket
    }

    /// Whether some of what a closed connection has sent would be lost with this process.
    pub fn is_delivering(&mut self, ticket: Ticket) -> bool {
        self.with_scope(|scope, transport| {
            let peer = scope.endpoint.connections.find(ticket).and_then(|connection| connection.peer);
            peer.is_some_and(|peer| {
                scope.channels.in_flight(peer).queued_shutdowns > 0 || transport.is_resending_to(peer)
            })
        })
    }

    pub fn holdings(&mut self) -> Holdings {
        self.with_scope(|scope, transport| {
            let peers = transport.directory().peers(scope.endpoint.index());
            let in_flight = peers.filter_map(|peer| scope.channels.find(peer)?.in_flight.as_deref());
            Holdings {
                connections: scope.endpoint.connections.iter().count(),
                operations: in_flight.map(|in_flight| in_flight.operations.count()).sum(),
                redirects: scope.endpoint.completions.redirect_count(),
                bytes: scope.endpoint.budget.held_bytes(),
            }
        })
    }

    /// Describes the peer of a connection, as [`Self::peer_snapshot`] does.
    pub fn connection_snapshot(
        &mut self,
        context_index: ContextIndex,
        describe: impl FnOnce(&T, Peer) -> stat::Peer,
    ) -> stat::Peer {
        self.with_scope(|scope, transport| {
            let connection = scope.endpoint.connections.at(context_index);
            match (connection.peer, &connection.ending) {
                (Some(peer), _) => describe(transport, peer),
                (None, Some(ending)) => stat::Peer {
                    path: stat::Path::Ended,
                    ending: Some(ending.to_string()),
                    ..Default::default()
                },
                (None, None) => stat::Peer::default(),
            }
        })
    }
}
