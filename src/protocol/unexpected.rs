//! The first step for every message: finding its receive, or keeping it until there is one.

use crate::completion::Flags;
use crate::sys::buffer::Buffer;
use crate::transport::frame::{Peer, Violation};

use super::budget::Charge;
use super::channel::Channels;
use super::completions::NO_CONTEXT_INDEX;
use super::connection::pause;
use super::endpoint::Scope;
use super::matching::matcher::ReceiveOptions;
use super::matching::message::{Body, Envelope, MatchedReceive, UnexpectedMessage};
use super::request::Receive;

/// Takes the receive that a message goes to. The endpoint's own receives come before the shared ones.
#[inline(always)]
pub(super) fn take_receive(scope: &mut Scope<'_>, envelope: &Envelope) -> Option<Receive> {
    let resources = &mut *scope.resources;
    let &mut ReceiveOptions { shared, min_multi_receive, .. } =
        scope.endpoint.receiving(envelope.context_index);
    scope.endpoint.matcher.take_receive(envelope, &mut resources.multi_receives, min_multi_receive).or_else(
        || {
            let shared = resources.shared_receives.get_mut(shared?.0)?;
            shared.take_receive(envelope, &mut resources.multi_receives)
        },
    )
}

/// Keeps a message that no receive matches, at the cost of its sender's account. A datagram may be dropped.
pub(super) fn keep(
    scope: &mut Scope<'_>,
    sender: Peer,
    envelope: Envelope,
    body: Body,
) -> Result<(), Violation> {
    let message = UnexpectedMessage::new(sender, envelope, body);
    let charge = Charge::message(message.heap_bytes());
    if !scope.endpoint.budget.admits(charge) {
        turn_down(scope.channels, message);
        return Ok(());
    }
    scope
        .endpoint
        .matcher
        .queues(envelope.context_index, envelope.flags)
        .unexpected
        .push(envelope.label, message);
    pause::hold(scope, envelope.context_index, charge.total());
    scope.endpoint.budget.hold(charge, sender, scope.channels)
}

/// Call this for each message that was kept, once a receive takes it.
pub(super) fn release(scope: &mut Scope<'_>, message: &UnexpectedMessage) {
    let charge = Charge::message(message.heap_bytes());
    pause::release(scope, message.envelope.context_index, charge.total());
    scope.endpoint.budget.release(charge, message.sender(), scope.channels);
}

/// Drops a message that was kept.
pub(super) fn discard(scope: &mut Scope<'_>, message: UnexpectedMessage) {
    release(scope, &message);
    turn_down(scope.channels, message);
}

/// The sender of an RTS keeps its id taken until that is answered, so it gets a CTS for no bytes.
#[cold]
fn turn_down(channels: &mut Channels, message: UnexpectedMessage) {
    if let (Body::Rts(rts_id), Some(sender)) = (&message.body, message.sender()) {
        let matched = MatchedReceive {
            receive: Receive::new(Buffer::EMPTY, 0, Flags::DISCARD),
            envelope: Envelope { context_index: NO_CONTEXT_INDEX, ..message.envelope },
        };
        channels.queue_cts(sender, matched, *rts_id);
    }
}
