//! The general path for posting sends, writes, reads and atomics: into the channel's queue.

use crate::completion::{Address, Flags};
use crate::error::{Error, Failure, Result};
use crate::sys::buffer::Buffer;
use crate::transport::frame::Peer;
use crate::transport::{Purpose, Transport};

use super::address_vector::SplitAddress;
use super::completions::Redirect;
use super::endpoint::Scope;
use super::limits::{INJECT_BACKLOG, INJECT_LIMIT};
use super::request::Request;
use super::scheduler::{self, Occasion};

/// What an address leads to.
pub(super) enum Lookup {
    Open(Peer),
    Ended(Failure),
}

/// Queues a request and sends as much as there is room for. Returns its session, unless that has ended, in which case
/// the request has been reported as failed. Only an inject can be told to try again.
#[inline]
pub(super) fn post<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: Address,
    mut request: Request,
    redirect: Redirect,
) -> Result<Option<Peer>> {
    let SplitAddress { address, context_index } = scope.addresses().split(to);
    request.context_index = context_index;
    if redirect.is_needed() {
        request.completion = scope.endpoint.completions.redirect(request.completion, redirect);
    }
    let completion = request.completion;
    let queued = enqueue(scope, transport, address, request);
    if queued.is_err() {
        scope.endpoint.completions.release(completion);
    }
    queued
}

/// Does the same for an address without a context, and a request whose completion is settled.
#[inline]
pub(super) fn enqueue<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: Address,
    mut request: Request,
) -> Result<Option<Peer>> {
    let is_inject = request.flags().contains(Flags::INJECT);
    if is_inject && request.buffer.len() > INJECT_LIMIT {
        let len = request.buffer.len();
        return Err(Error::Invalid(format!("an inject of {len} bytes is over the limit of {INJECT_LIMIT}")));
    }
    let peer = match session_for(scope, transport, to)? {
        Lookup::Open(peer) => peer,
        Lookup::Ended(failure) => {
            scope.endpoint.completions.transmit_failed(request.completion, &failure);
            return Ok(None);
        }
    };
    if is_inject {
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
