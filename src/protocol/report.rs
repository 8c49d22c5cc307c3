//! Telling the application how an operation has ended, or what a peer has done to its memory.

use crate::completion::{Address, Completion, Failed, Flags, NO_ADDRESS, Outcome};
use crate::error::{Failure, Fault};
use crate::sys::buffer::{Buffer, CudaError};
use crate::transport::fingerprint::Fingerprint;
use crate::transport::frame::{Origin, Violation};
use crate::transport::name::PeerKey;

use super::completions::{Redirect, Resolved, Side};
use super::endpoint::{Endpoint, Resources, Scope, Sources};
use super::headers::RmaHeader;
use super::limits::ContextIndex;
use super::matching::message::{Envelope, MatchedReceive};
use super::operations::Operation;
use super::request::{Receive, Request};

/// Reports an operation that has been taken from its table.
#[inline(always)]
pub(super) fn operation_succeeded(scope: &mut Scope<'_>, operation: Operation) {
    transfer_succeeded(scope.endpoint, scope.resources, operation);
}

/// Does the same for the scheduler, which has no [`Scope`].
#[inline(always)]
pub(super) fn transfer_succeeded(endpoint: &mut Endpoint, resources: &mut Resources, operation: Operation) {
    match operation {
        Operation::Outgoing(outgoing) => request_succeeded(endpoint, outgoing.request),
        Operation::Incoming(MatchedReceive { receive, envelope }) => {
            receive_filled(endpoint, resources, receive, &envelope)
        }
        Operation::WithdrawnRts => {}
    }
}

pub(super) fn operation_failed(scope: &mut Scope<'_>, operation: Operation, failure: &Failure) {
    match operation {
        Operation::Outgoing(outgoing) => request_failed(scope.endpoint, outgoing.request, failure),
        Operation::Incoming(MatchedReceive { receive, envelope }) => {
            matched_receive_failed(scope, receive, &envelope, failure.clone());
        }
        Operation::WithdrawnRts => {}
    }
}

#[inline(always)]
pub(super) fn request_succeeded(endpoint: &mut Endpoint, mut request: Request) {
    if let Err(error) = request.buffer.settle() {
        return endpoint.completions.transmit_failed(request.completion, &device_failure(&error));
    }
    endpoint.completions.transmit_succeeded(request.completion);
}

pub(super) fn request_failed(endpoint: &mut Endpoint, request: Request, failure: &Failure) {
    // A device may still be copying it.
    drop(request.buffer);
    endpoint.completions.transmit_failed(request.completion, failure);
}

#[cold]
pub(super) fn device_failure(error: &CudaError) -> Failure {
    Failure::new(Fault::Device, format!("cannot copy device memory: {error}"))
}

/// Returns the address that a completion shows for its sender.
#[inline(always)]
fn source(endpoint: &mut Endpoint, resources: &Resources, key: PeerKey) -> Address {
    if endpoint.sources == Sources::Hidden {
        return NO_ADDRESS;
    }
    find_source(endpoint, resources, key).unwrap_or(NO_ADDRESS)
}

/// Does the lookup. Even a sender that is found shows as [`NO_ADDRESS`] while it lacks its user id.
#[inline(never)]
fn find_source(endpoint: &mut Endpoint, resources: &Resources, key: PeerKey) -> Option<Address> {
    let table = resources.addresses(endpoint);
    let Endpoint { peers, address_replica, .. } = endpoint;
    // Another process may have inserted the sender into a shared address vector.
    let address =
        peers.address_of(key, table).or_else(|| peers.address_of(key, address_replica.as_mut()?.latest()));
    address.map(|address| table.shown(address))
}

/// Returns the completion of a receive or a peek that has found a message.
#[inline(always)]
pub(super) fn receive_completion(
    endpoint: &mut Endpoint,
    resources: &Resources,
    receive: &Receive,
    envelope: &Envelope,
) -> Completion {
    Completion { source: source(endpoint, resources, envelope.label.source), ..envelope.completion(receive) }
}

/// Lets go of a receive. It gives the completion the application's context, marks it if it is the last of a
/// multi-receive buffer, and returns where it goes.
fn release(
    endpoint: &mut Endpoint,
    resources: &mut Resources,
    receive: &Receive,
    context_index: ContextIndex,
    completion: &mut Completion,
) -> Redirect {
    let completions = &mut endpoint.completions;
    let Resolved { context, redirect } = if resources.multi_receives.release(receive) {
        completion.flags |= receive.flags & Flags::MULTI_RECEIVE;
        completions.release(receive.completion_info())
    } else {
        completions.resolve(receive.completion_info())
    };
    completion.context = context;
    Redirect { context_index, ..redirect }
}

/// Reports a receive whose buffer has taken as much of the message as fits.
pub(super) fn receive_filled(
    endpoint: &mut Endpoint,
    resources: &mut Resources,
    mut receive: Receive,
    envelope: &Envelope,
) {
    let settled = receive.buffer.settle();
    let mut completion = receive_completion(endpoint, resources, &receive, envelope);
    let redirect = release(endpoint, resources, &receive, envelope.context_index, &mut completion);
    let is_from_stranger = endpoint.sources == Sources::Required
        && completion.source == NO_ADDRESS
        && find_source(endpoint, resources, envelope.label.source).is_none();
    let flags = receive.flags | endpoint.receiving(envelope.context_index).forced_flags;
    let bindings = endpoint.completions.bindings(envelope.context_index);
    let room = if flags.contains(Flags::DISCARD) { envelope.len } else { receive.buffer.len() as u64 };
    let mut outcome = Outcome::Success;
    if let Err(error) = settled {
        outcome = Outcome::Failure;
        bindings.push_failure(
            Side::Receive,
            Failed::new(Completion { len: 0, ..completion }, device_failure(&error)),
        );
    } else if envelope.len > room {
        outcome = Outcome::Failure;
        bindings.push_failure(Side::Receive, truncation(completion, envelope, room));
    } else if is_from_stranger {
        let failure = Failure::new(Fault::UnknownSender, "the sender is not in the address vector");
        let sender = endpoint.peers.sender_names.get(&envelope.label.source).copied().map(Box::new);
        bindings.push_failure(Side::Receive, Failed { sender, ..Failed::new(completion, failure) });
    } else if flags.contains(Flags::REPORT) {
        bindings.push_received(completion);
    } else if completion.flags.contains(Flags::MULTI_RECEIVE) {
        // The application must learn that it has its buffer back, even if it wants no completions.
        bindings.push_received(Completion::bare(completion.context, Flags::MULTI_RECEIVE));
    }
    endpoint.completions.count(Flags::RECEIVE | flags & Flags::REPORT, &redirect, outcome);
}

#[cold]
fn truncation(completion: Completion, envelope: &Envelope, room: u64) -> Failed {
    let sender = Fingerprint::of(envelope.label.source);
    let text = format!("a message of {} bytes from peer {sender} met a receive of {room}", envelope.len);
    let failed = Failed::new(Completion { len: room, ..completion }, Failure::new(Fault::Truncated, text));
    Failed { overflow: envelope.len - room, ..failed }
}

pub(super) fn matched_receive_failed(
    scope: &mut Scope<'_>,
    receive: Receive,
    envelope: &Envelope,
    failure: Failure,
) {
    let completion =
        Completion { len: 0, ..receive_completion(scope.endpoint, scope.resources, &receive, envelope) };
    receive_failed(scope, receive, envelope.context_index, Failed::new(completion, failure));
}

pub(super) fn posted_receive_failed(
    scope: &mut Scope<'_>,
    receive: Receive,
    context_index: ContextIndex,
    failure: Failure,
) {
    let flags = receive.flags & (Flags::MESSAGE | Flags::TAGGED) | Flags::RECEIVE;
    let completion = Completion::bare(receive.context, flags);
    receive_failed(scope, receive, context_index, Failed::new(completion, failure));
}

fn receive_failed(
    scope: &mut Scope<'_>,
    mut receive: Receive,
    context_index: ContextIndex,
    mut failed: Failed,
) {
    // A device may still be filling it.
    receive.buffer = Buffer::EMPTY;
    let redirect = release(scope.endpoint, scope.resources, &receive, context_index, &mut failed.completion);
    let completions = &scope.endpoint.completions;
    completions.bindings(context_index).push_failure(Side::Receive, failed);
    completions.count(Flags::RECEIVE | receive.flags & Flags::REPORT, &redirect, Outcome::Failure);
}

/// Tells the application of a peer's RMA or atomic. `event` is the flags of its completion.
#[inline(always)]
pub(super) fn remote_access(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    event: Flags,
    header: &RmaHeader,
) -> Result<(), Violation> {
    if let Some(active) = &mut scope.endpoint.active
        && event != Flags::RMA | Flags::REMOTE_READ
    {
        active.note_write();
    }
    if let Some(data) = header.data {
        let source = source(scope.endpoint, scope.resources, from.key);
        let completion =
            Completion { len: header.len, data, source, ..Completion::bare(0, event | Flags::DATA) };
        scope.endpoint.completions.bindings(header.context_index).push_received(completion);
    }
    scope.endpoint.completions.bindings(header.context_index).count(event, Outcome::Success);
    match header.data {
        Some(_) => charge_completion(scope, from, header.context_index),
        None => Ok(()),
    }
}

/// Call this after a completion that used up no receive, since nothing else bounds how many of those a peer can cause.
pub(super) fn charge_completion(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    context_index: ContextIndex,
) -> Result<(), Violation> {
    let unread = scope.endpoint.completions.bindings(context_index).unread();
    scope.endpoint.budget.note_completion(unread, from.peer, scope.channels)
}
