//! The first step for every message: finding its receive, or keeping it until there is one.

use crate::transport::frame::{Peer, Violation};

use super::budget::Charge;
use super::endpoint::Scope;
use super::matching::message::{Body, Envelope, UnexpectedMessage};
use super::request::Receive;

/// Takes the receive that a message goes to. The endpoint's own receives come before the shared ones.
#[inline(always)]
pub(super) fn take_receive(scope: &mut Scope<'_>, envelope: &Envelope) -> Option<Receive> {
    let resources = &mut *scope.resources;
    scope.endpoint.matcher.take_receive(envelope, &mut resources.multi_receives).or_else(|| {
        let shared = resources.shared_receives.get_mut(scope.endpoint.shared_receives?.0)?;
        shared.take_receive(envelope, &mut resources.multi_receives)
    })
}

/// Keeps a message that no receive matches, at the cost of its sender's account.
pub(super) fn keep(
    scope: &mut Scope<'_>,
    sender: Peer,
    envelope: Envelope,
    body: Body,
) -> Result<(), Violation> {
    let message = UnexpectedMessage::new(sender, envelope, body);
    let charge = Charge::message(message.heap_bytes());
    scope
        .endpoint
        .matcher
        .queues(envelope.context_index, envelope.flags)
        .unexpected
        .push(envelope.label, message);
    scope.endpoint.budget.hold(charge, sender, scope.channels)
}

/// Call this for each message that was kept, once a receive takes it.
pub(super) fn release(scope: &mut Scope<'_>, message: &UnexpectedMessage) {
    scope.endpoint.budget.release(Charge::message(message.heap_bytes()), message.sender(), scope.channels);
}
