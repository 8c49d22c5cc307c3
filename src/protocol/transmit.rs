//! The general path for posting sends, writes, reads and atomics: into the channel's queue.

use crate::completion::{Address, Flags};
use crate::error::{Error, Failure, Fault, Result};
use crate::sys::buffer::Buffer;
use crate::transport::frame::Peer;
use crate::transport::{Purpose, Transport};

use super::address_vector::SplitAddress;
use super::completions::Redirect;
use super::connection::table::{Connection, Phase};
use super::endpoint::Scope;
use super::limits::{ContextIndex, INJECT_BACKLOG, INJECT_LIMIT};
use super::request::{Request, RequestKind};
use super::scheduler::{self, Occasion};

/// What an address leads to.
pub(super) enum Lookup {
    Open(Peer),
    Ended(Failure),
}

/// Queues a request and sends as much as there is room for. Returns its session, unless that has ended, in which case
/// the request has been reported as failed. Only an inject, or a send on a paused connection, can be told to try again.
#[inline]
pub(super) fn post<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: Address,
    mut request: Request,
    redirect: Redirect,
) -> Result<Option<Peer>> {
    let (lookup, context_index) = if scope.endpoint.connections.is_hub {
        look_up_connection(scope.endpoint.connections.at(redirect.context_index), &request)?
    } else {
        let SplitAddress { address, context_index } = scope.addresses().split(to);
        check_inject(&request)?;
        (session_for(scope, transport, address)?, context_index)
    };
    request.context_index = context_index;
    if redirect.is_needed() {
        request.completion = scope.endpoint.completions.redirect(request.completion, redirect);
    }
    let completion = request.completion;
    let queued = enqueue_at(scope, transport, lookup, request);
    if queued.is_err() {
        scope.endpoint.completions.release(completion);
    }
    queued
}

fn check_inject(request: &Request) -> Result<()> {
    match request.buffer.len() {
        len if len > INJECT_LIMIT && request.flags().contains(Flags::INJECT) => {
            Err(Error::Invalid(format!("an inject of {len} bytes is over the limit of {INJECT_LIMIT}")))
        }
        _ => Ok(()),
    }
}

/// Returns where a connection's request goes: the session, and the peer's context.
fn look_up_connection(connection: &Connection, request: &Request) -> Result<(Lookup, ContextIndex)> {
    check_inject(request)?;
    // A triggered operation cannot be told to try again.
    let may_wait = matches!(request.kind, RequestKind::Message { .. }) && !request.was_triggered;
    let lookup = match (&connection.ending, connection.phase, connection.peer) {
        (Some(ending), ..) => {
            let fault = if ending.fault == Fault::Canceled { Fault::PeerClosed } else { ending.fault };
            Lookup::Ended(Failure::new(fault, ending.text.clone()))
        }
        (None, Phase::Open, Some(_)) if connection.is_paused && may_wait => return Err(Error::Again),
        (None, Phase::Open, Some(peer)) => Lookup::Open(peer),
        (None, ..) => return Err(Error::NotConnected),
    };
    Ok((lookup, connection.remote.context_index()))
}

/// Does what [`post`] does, for an address without a context, and a request that is no inject and whose completion is
/// settled.
#[inline]
pub(super) fn enqueue<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: Address,
    request: Request,
) -> Result<Option<Peer>> {
    let lookup = session_for(scope, transport, to)?;
    enqueue_at(scope, transport, lookup, request)
}

#[inline(always)]
fn enqueue_at<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    lookup: Lookup,
    mut request: Request,
) -> Result<Option<Peer>> {
    let peer = match lookup {
        Lookup::Open(peer) => peer,
        Lookup::Ended(failure) => {
            scope.endpoint.completions.transmit_failed(request.completion, &failure);
            return Ok(None);
        }
    };
    if request.flags().contains(Flags::INJECT) {
        if scope.channels.in_flight(peer).copied_bytes >= INJECT_BACKLOG {
            return Err(Error::Again);
        }
        request.buffer = Buffer::owned(request.buffer.to_vec());
        if !scope.endpoint.completions.is_observed(request.completion) {
            // Nothing would keep the application from piling up copies that wait for a match.
            request.completion.flags -= Flags::MATCH_COMPLETE;
        }
    }
    queue(scope, transport, peer, request);
    Ok(Some(peer))
}

/// Puts a request into the queue of a session, and gives that a turn.
#[inline(always)]
pub(super) fn queue<T: Transport>(scope: &mut Scope<'_>, transport: &mut T, peer: Peer, request: Request) {
    let is_copy = request.buffer.is_owned();
    scope.channels.push_request(peer, request);
    let channel = scope.channels.get(peer);
    scheduler::run(transport, peer, channel, scope.endpoint, scope.resources, Occasion::Post);
    if is_copy && channel.is_backlogged {
        // The application owes no poll to an operation that has its own copy.
        transport.wake_helper_soon();
    }
}

/// Finds the session with the peer at an address, and starts one if there has been none.
#[inline]
pub(super) fn session_for<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: Address,
) -> Result<Lookup> {
    if let Some(peer) = scope.endpoint.peers.session(to) {
        return Ok(Lookup::Open(peer));
    }
    let name = *scope.name_at(to)?;
    let endpoint = scope.endpoint.index();
    let peers = &mut scope.endpoint.peers;
    let key = peers.key_of(&name);
    // Unlike an id, a socket address can pass to a new endpoint, which has lost nothing.
    let is_by_socket = name.socket().is_some();
    let peer = match (transport.directory().find(endpoint, key), peers.ended.get_mut(&key)) {
        (Some(peer), _) if is_by_socket => peer,
        (_, None) => transport.connect(endpoint, &name, Purpose::Send),
        (_, Some(_)) if is_by_socket => transport.connect(endpoint, &name, Purpose::SendAgain),
        (_, Some(ended)) => return Ok(Lookup::Ended(ended.blame().clone())),
    };
    peers.set_session(to, peer);
    Ok(Lookup::Open(peer))
}
