//! Requests whose payload comes in several frames. A peer has at most one under way.

use crate::sys::span::Span;
use crate::transport::frame::{Origin, Violation};

use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{Arriving, ArrivingKind, Response};
use super::{collective, eager, report, response, rma};

const NEVER_BEGUN: Violation = Violation(&"the rest of a request that never began");

/// Checks that the peer has no other request under way.
#[inline(always)]
pub(super) fn check_turn(scope: &mut Scope<'_>, from: Origin<'_>) -> Result<(), Violation> {
    let in_flight = scope.channels.get(from.peer).in_flight.as_ref();
    if in_flight.is_some_and(|in_flight| in_flight.arriving.is_some()) {
        return Err(Violation(&"a request inside another"));
    }
    Ok(())
}

/// Takes the first frame's payload of a request of `len` bytes.
#[inline(always)]
pub(super) fn on_first(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    kind: ArrivingKind,
    len: u64,
    payload: Span<'_>,
) -> Result<(), Violation> {
    add(scope, from, Arriving { kind, len, received: 0 }, payload)
}

#[inline]
pub(super) fn on_continuation(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    payload: Span<'_>,
) -> Result<(), Violation> {
    let arriving = scope.channels.in_flight(from.peer).arriving.take().ok_or(NEVER_BEGUN)?;
    add(scope, from, arriving, payload)
}

/// After a violation the request is put back, so that the end of the session finds what it holds.
fn add(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    mut arriving: Arriving,
    payload: Span<'_>,
) -> Result<(), Violation> {
    if payload.len() as u64 > arriving.len - arriving.received {
        scope.channels.in_flight(from.peer).arriving = Some(arriving);
        return Err(Violation(&"more payload than it announced"));
    }
    let offset = arriving.received as usize;
    let mut outcome = Ok(());
    match &mut arriving.kind {
        ArrivingKind::Matched(id) => {
            scope
                .channels
                .in_flight(from.peer)
                .operations
                .incoming(*id)
                .receive
                .buffer
                .write(offset, payload);
        }
        ArrivingKind::Unexpected { bytes, .. } => payload.append_to(bytes),
        ArrivingKind::Write { refusal: Some(_), .. } => {}
        ArrivingKind::Write { header, refusal } => {
            *refusal = rma::write_part(scope, header, offset, payload).err()
        }
        ArrivingKind::Collective(message) => {
            outcome = collective::frames::on_part(scope, from, message, payload)
        }
    }
    arriving.received += payload.len() as u64;
    if arriving.received < arriving.len {
        scope.channels.in_flight(from.peer).arriving = Some(arriving);
        return outcome;
    }
    match arriving.kind {
        ArrivingKind::Matched(id) => {
            let operation = scope.channels.in_flight(from.peer).operations.remove(id);
            report::operation_succeeded(scope, operation);
        }
        ArrivingKind::Unexpected { envelope, bytes } => {
            eager::on_unexpected_complete(scope, from, envelope, bytes)?
        }
        ArrivingKind::Write { header, refusal } => rma::on_write_complete(scope, from, &header, refusal)?,
        ArrivingKind::Collective(message) => collective::frames::on_complete(scope, from, message),
    }
    outcome
}

pub(super) fn on_abort(scope: &mut Scope<'_>, from: Origin<'_>, refusal: Refusal) -> Result<(), Violation> {
    match scope.channels.in_flight(from.peer).arriving.take().ok_or(NEVER_BEGUN)?.kind {
        ArrivingKind::Matched(id) => response::fail_refused(scope, from, id, refusal),
        ArrivingKind::Unexpected { .. } => {}
        ArrivingKind::Write { header, .. } => {
            scope.resources.regions.settle(header.remote.key);
            scope.channels.schedule(from.peer).push_response(Response::Nak(refusal))
        }
        ArrivingKind::Collective(message) => _ = collective::frames::release(scope, message),
    }
    Ok(())
}
