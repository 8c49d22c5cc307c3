//! Making a connection.
//!
//! ```text
//! client's hub            listener           server's hub
//!   Request      --->       reports it
//!                <---       Accept, or Reject
//!   Ready        ------------------------->    connected
//!   connected    <-------------------------    Ready
//! ```
//!
//! A listener exists before any domain, and its connections may go to several. So it only passes each on to a hub. A
//! server that hears no Ready repeats the Accept itself. That finds a client which has gone, and gets through to one that
//! cannot reach it.

use crate::error::{Error, Failure, Fault, Result};
use crate::protocol::channel::Channels;
use crate::protocol::endpoint::Scope;
use crate::protocol::limits::{ContextIndex, PRIVATE_DATA_LIMIT};
use crate::sys::span::Span;
use crate::transport::frame::{Origin, Peer, Violation};
use crate::transport::name::Name;
use crate::transport::{Purpose, Transport};

use super::ending;
use super::frame::{ConnectionFrame, Step, Ticket};
use super::table::{
    Client, Connection, ConnectionEvent, ConnectionRequest, Handshake, ListenerSession, OnEvent, Phase,
};

const MALFORMED: Violation = Violation(&"a malformed frame of a connection");
/// A peer that reads nothing must not make the answers to its frames pile up beyond this.
const MOST_ANSWERS: usize = 1 << 20;

/// What a listener tells a client.
#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Accept(Server),
    Reject,
}

/// The end of a connection that has accepted it.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    name: Name,
    ticket: Ticket,
}

/// Takes a connection out of its first phase.
fn begin<'a>(
    scope: &'a mut Scope<'_>,
    context_index: ContextIndex,
    phase: Phase,
    (name, data): (Name, &[u8]),
    on_event: OnEvent,
) -> Result<&'a mut Connection> {
    check_private_data(data)?;
    let connection = scope.endpoint.connections.at(context_index);
    if connection.phase != Phase::New {
        return Err(Error::BadState("an endpoint can connect or accept only once"));
    }
    connection.phase = phase;
    connection.handshake = Some(Handshake::new(name, data.to_vec()));
    connection.on_event = Some(on_event);
    Ok(connection)
}

pub(crate) fn check_private_data(data: &[u8]) -> Result<()> {
    match data.len() {
        ..=PRIVATE_DATA_LIMIT => Ok(()),
        len => Err(Error::Invalid(format!(
            "{len} bytes of private data are over the limit of {PRIVATE_DATA_LIMIT}"
        ))),
    }
}

pub(crate) fn connect(
    scope: &mut Scope<'_>,
    context_index: ContextIndex,
    listener: Name,
    data: &[u8],
    on_event: OnEvent,
) -> Result<()> {
    let ticket = begin(scope, context_index, Phase::Requested, (listener, data), on_event)?.own;
    scope.dial_later(ticket);
    Ok(())
}

/// Returns what the listener is to tell the client.
pub(crate) fn accept<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &T,
    context_index: ContextIndex,
    (client, data): (Client, &[u8]),
    on_event: OnEvent,
) -> Result<Server> {
    let name = *transport.name(scope.endpoint.index());
    let connection = begin(scope, context_index, Phase::Accepted, (client.name, data), on_event)?;
    connection.remote = client.ticket;
    Ok(Server { name, ticket: connection.own })
}

/// Sends a listener's answer, unless the client has gone.
pub(crate) fn answer<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &T,
    client: Client,
    answer: Answer,
    data: &[u8],
) {
    let Some(peer) = transport.directory().find_id(scope.endpoint.index(), client.name.id()) else { return };
    match answer {
        Answer::Accept(Server { name, ticket }) => {
            let frame = ConnectionFrame { step: Step::Accept, to: client.ticket, from: ticket };
            scope.channels.push_connection_frame(peer, frame, &[name.bytes(), data].concat());
        }
        Answer::Reject => reject(scope.channels, peer, client.ticket, data),
    }
}

fn reject(channels: &mut Channels, peer: Peer, to: Ticket, data: &[u8]) {
    let frame = ConnectionFrame { step: Step::Reject, to, from: Ticket::default() };
    channels.push_connection_frame(peer, frame, data);
}

/// Starts the sessions that connections wait for, and queues their next frames.
pub(crate) fn dial<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    let endpoint = scope.endpoint.index();
    if scope.endpoint.is_closing {
        // A new session would hold the close up, for as long as its first contact takes to fail.
        scope.endpoint.connections.to_dial.clear();
    }
    for ticket in std::mem::take(&mut scope.endpoint.connections.to_dial) {
        let Some(connection) = scope.endpoint.connections.find(ticket) else { continue };
        let Some(handshake) = &mut connection.handshake else { continue };
        let (step, payload) = match connection.phase {
            Phase::Requested => (Step::Request, [handshake.name.bytes(), &handshake.data].concat()),
            Phase::Accepted => (Step::Accept, [transport.name(endpoint).bytes(), &handshake.data].concat()),
            _ => (Step::Ready, Vec::new()),
        };
        // A client is told at once that nothing listens, as it is by TCP.
        let peer = transport.connect(endpoint, &handshake.name, Purpose::SendAgain);
        handshake.may_retry = step == Step::Request && !transport.directory()[peer].is_connecting();
        connection.peer = Some(peer);
        let frame = connection.frame(step);
        let listeners = &mut scope.endpoint.connections.listeners;
        if step != Step::Request
            || *listeners.entry(peer).or_insert(ListenerSession::InUse) == ListenerSession::InUse
        {
            scope.channels.push_connection_frame(peer, frame, &payload);
        }
    }
}

/// Call this about once a second.
pub(crate) fn release_listeners<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    let connections = &mut scope.endpoint.connections;
    let mut unused = connections.listeners.clone();
    if !unused.is_empty() {
        connections.iter().filter_map(|connection| connection.peer).for_each(|peer| _ = unused.remove(&peer));
    }
    for (peer, state) in unused {
        if state == ListenerSession::InUse && !scope.channels.get(peer).is_backlogged {
            connections.listeners.insert(peer, ListenerSession::Released);
            transport.release(peer);
        }
    }
}

/// Call this about once a second.
pub(crate) fn repeat_slow_accepts(scope: &mut Scope<'_>) {
    let is_unheard =
        |connection: &&mut Connection| connection.phase == Phase::Accepted && connection.peer.is_none();
    let mut slow = Vec::new();
    for connection in scope.endpoint.connections.iter_mut().filter(is_unheard) {
        if let Some(handshake) = &mut connection.handshake
            && std::mem::replace(&mut handshake.is_slow, true)
        {
            slow.push(connection.own);
        }
    }
    for ticket in slow {
        scope.dial_later(ticket);
    }
}

#[inline(never)]
pub(crate) fn on_frame(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    frame: ConnectionFrame,
    payload: Span<'_>,
) -> std::result::Result<(), Violation> {
    if payload.len() > Name::LEN + PRIVATE_DATA_LIMIT {
        return Err(MALFORMED);
    } else if scope.channels.in_flight(from.peer).control.len() > MOST_ANSWERS {
        return Err(Violation(&"frames of connections whose answers it does not read"));
    }
    if matches!(frame.step, Step::Shutdown | Step::Reject) && is_inside_request(scope, from.peer, frame.to) {
        // The context could be reused, and the rest of the request would then go to another connection.
        return Err(Violation(&"the end of a connection inside a request for it"));
    }
    let payload = payload.to_vec();
    match frame.step {
        Step::Request => on_request(scope, from, frame.from, split_name(&payload)?)?,
        Step::Accept => on_accept(scope, from, frame, split_name(&payload)?),
        Step::Reject if payload.len() > PRIVATE_DATA_LIMIT => return Err(MALFORMED),
        Step::Reject => on_reject(scope, from, frame.to, payload),
        Step::Ready => on_ready(scope, from, frame),
        Step::Shutdown => ending::on_shutdown(scope, from, frame.to),
        Step::Pause | Step::Resume => {
            if let Some(connection) = scope.endpoint.connections.find(frame.to)
                && connection.hears(from.peer)
            {
                connection.is_paused = frame.step == Step::Pause;
            }
        }
    }
    Ok(())
}

fn is_inside_request(scope: &mut Scope<'_>, peer: Peer, ticket: Ticket) -> bool {
    let arriving = scope.channels.in_flight(peer).arriving.as_ref();
    arriving.is_some_and(|arriving| arriving.kind.context_index() == Some(ticket.context_index()))
        && scope.endpoint.connections.find(ticket).is_some()
}

fn split_name(payload: &[u8]) -> std::result::Result<(Name, &[u8]), Violation> {
    let (name, data) = payload.split_at_checked(Name::LEN).ok_or(MALFORMED)?;
    Ok((Name::restore(name).ok_or(MALFORMED)?, data))
}

fn on_request(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    ticket: Ticket,
    (dialled, data): (Name, &[u8]),
) -> std::result::Result<(), Violation> {
    let request = ConnectionRequest {
        client: Client { name: from.name(), ticket },
        dialled: dialled.socket().ok_or(MALFORMED)?,
        data: data.to_vec(),
    };
    if !scope.endpoint.connections.listener.as_mut().is_some_and(|listener| listener(request)) {
        reject(scope.channels, from.peer, ticket, &[]);
    }
    Ok(())
}

fn on_accept(scope: &mut Scope<'_>, from: Origin<'_>, frame: ConnectionFrame, (server, data): (Name, &[u8])) {
    match scope.endpoint.connections.find(frame.to) {
        Some(connection) if connection.phase == Phase::Requested && server.id() != 0 => {
            connection.phase = Phase::Joining;
            connection.peer = None;
            connection.remote = frame.from;
            connection.handshake = Some(Handshake::new(server, data.to_vec()));
            scope.dial_later(frame.to);
        }
        // The server has repeated what its listener has said.
        Some(connection) if connection.phase != Phase::Ended && connection.remote == frame.from => {}
        _ => reject(scope.channels, from.peer, frame.from, &[]),
    }
}

fn on_reject(scope: &mut Scope<'_>, from: Origin<'_>, ticket: Ticket, data: Vec<u8>) {
    let Some(connection) = scope.endpoint.connections.find(ticket) else { return };
    let failure = |cause: &str| Failure::new(Fault::Refused, format!("{from} {cause}"));
    let (failure, event) = match connection.phase {
        _ if connection.peer != Some(from.peer) => return,
        Phase::Requested => (failure("has rejected the connection"), ConnectionEvent::Rejected { data }),
        Phase::Joining | Phase::Accepted => {
            let failure = failure("has closed its endpoint before the connection was made");
            (failure.clone(), ConnectionEvent::Failed(failure))
        }
        Phase::ShuttingDown => (Failure::cancelled(), ConnectionEvent::Shutdown),
        Phase::New | Phase::Open | Phase::Ended => return,
    };
    ending::end(scope, ticket.context_index(), failure, Some(event));
}

fn on_ready(scope: &mut Scope<'_>, from: Origin<'_>, frame: ConnectionFrame) {
    let connection = scope.endpoint.connections.find(frame.to);
    let Some(connection) =
        connection.filter(|known| known.remote == frame.from && known.phase != Phase::Ended)
    else {
        return reject(scope.channels, from.peer, frame.from, &[]);
    };
    let is_server = connection.phase == Phase::Accepted;
    let is_awaited = is_server || connection.phase == Phase::Joining && connection.peer == Some(from.peer);
    let Some(handshake) =
        connection.handshake.take_if(|handshake| is_awaited && handshake.name.id() == from.name().id())
    else {
        return;
    };
    connection.phase = Phase::Open;
    connection.peer = Some(from.peer);
    if is_server {
        scope.channels.push_connection_frame(from.peer, connection.frame(Step::Ready), &[]);
    }
    connection
        .report(ConnectionEvent::Connected { data: if is_server { Vec::new() } else { handshake.data } });
}

/// Ends the connections that have used a session.
pub(crate) fn on_session_ended(scope: &mut Scope<'_>, peer: Peer, failure: &Failure) {
    scope.endpoint.connections.listeners.remove(&peer);
    forget_last_peer(scope, peer);
    for context_index in scope.endpoint.connections.list(|connection| connection.peer == Some(peer)) {
        let connection = scope.endpoint.connections.at(context_index);
        connection.peer = None;
        if connection.phase == Phase::Requested
            && connection.handshake.as_ref().is_some_and(|handshake| handshake.may_retry)
        {
            let ticket = connection.own;
            scope.dial_later(ticket);
            continue;
        }
        let event = match connection.phase {
            Phase::Open | Phase::ShuttingDown => ConnectionEvent::Shutdown,
            _ if failure.fault == Fault::PeerClosed => {
                ConnectionEvent::Failed(Failure { fault: Fault::Refused, ..failure.clone() })
            }
            _ => ConnectionEvent::Failed(failure.clone()),
        };
        // A goodbye ends a connection as a shutdown does.
        let fault = if failure.fault == Fault::PeerClosed { Fault::Canceled } else { failure.fault };
        ending::end(scope, context_index, Failure { fault, ..failure.clone() }, Some(event));
    }
}

/// Has the connections that have asked at a socket address go on with the session of the endpoint that is there.
pub(crate) fn on_session_merged(scope: &mut Scope<'_>, from: Peer, into: Peer) {
    forget_last_peer(scope, from);
    let connections = &mut scope.endpoint.connections;
    if connections.listeners.remove(&from).is_none() {
        return;
    }
    connections.listeners.entry(into).or_insert(ListenerSession::InUse);
    let asking = connections.iter_mut().filter(|connection| connection.peer == Some(from));
    let frames: Vec<(ConnectionFrame, Vec<u8>)> = asking
        .filter_map(|connection| {
            connection.peer = Some(into);
            let handshake = connection.handshake.as_mut()?;
            handshake.may_retry = true;
            let payload = [handshake.name.bytes(), &handshake.data].concat();
            Some((connection.frame(Step::Request), payload))
        })
        .collect();
    if connections.listeners[&into] == ListenerSession::InUse {
        for (frame, payload) in frames {
            scope.channels.push_connection_frame(into, frame, &payload);
        }
    }
}

/// A connection that has ended must not look for its operations in a session that has gone.
fn forget_last_peer(scope: &mut Scope<'_>, peer: Peer) {
    for connection in scope.endpoint.connections.iter_mut() {
        connection.last_peer.take_if(|last| *last == peer);
    }
}
