//! The first step for every message: finding its receive, or keeping it until there is one.

use crate::transport::frame::{Peer, Violation};

use super::budget::Charge;
use super::connection::pause;
use super::endpoint::Scope;
use super::matching::matcher::ReceiveOptions;
use super::matching::message::{Body, Envelope, UnexpectedMessage};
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
    pause::hold(scope, envelope.context_index, charge.total());
    scope.endpoint.budget.hold(charge, sender, scope.channels)
}

/// Call this for each message that was kept, once a receive takes it.
pub(super) fn release(scope: &mut Scope<'_>, message: &UnexpectedMessage) {
    let charge = Charge::message(message.heap_bytes());
    pause::release(scope, message.envelope.context_index, charge.total());
    scope.endpoint.budget.release(charge, message.sender(), scope.channels);
}
