//! Requests whose payload comes in several frames. A peer has at most one under way.

use crate::bulk::Access;
use crate::sys::span::{Span, SpanMut};
use crate::transport::frame::{Fill, Origin, Violation};

use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{Arriving, ArrivingKind, InFlight, Response};
use super::{active, collective, eager, report, response, rma};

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

/// Has the next bytes of a request written in place, if they are for a receive or a region in host memory.
pub(super) fn place_continuation(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    fill: Fill<'_>,
) -> Result<Option<usize>, Violation> {
    let InFlight { arriving: slot, operations, .. } = scope.channels.in_flight(from.peer);
    let arriving = slot.as_mut().ok_or(NEVER_BEGUN)?;
    let offset = arriving.received as usize;
    let mut range = None;
    let room = match &mut arriving.kind {
        ArrivingKind::Matched(id) => operations.incoming(*id).receive.buffer.room_at(offset),
        ArrivingKind::Write { header, refusal: None } => {
            range = scope.endpoint.open_region(&mut scope.resources.regions, header, Access::WRITE).ok();
            range.as_mut().map_or(SpanMut::EMPTY, |range| range.memory.room_at(range.offset + offset))
        }
        ArrivingKind::Active { bytes, .. } => SpanMut::from(&mut bytes[offset..]),
        _ => SpanMut::EMPTY,
    };
    if room.is_empty() {
        return Ok(None);
    }
    let len = fill(room.take((arriving.len - arriving.received) as usize));
    drop(range);
    arriving.received += len as u64;
    if let Some(whole) = slot.take_if(|arriving| arriving.received == arriving.len) {
        complete(scope, from, whole.kind)?;
    }
    Ok(Some(len))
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
        ArrivingKind::Active { bytes, .. } => _ = SpanMut::from(&mut bytes[offset..]).fill(payload),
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
    complete(scope, from, arriving.kind).and(outcome)
}

#[inline(always)]
fn complete(scope: &mut Scope<'_>, from: Origin<'_>, kind: ArrivingKind) -> Result<(), Violation> {
    match kind {
        ArrivingKind::Matched(id) => {
            let operation = scope.channels.in_flight(from.peer).operations.remove(id);
            report::operation_succeeded(scope, operation);
        }
        ArrivingKind::Unexpected { envelope, bytes } => {
            eager::on_unexpected_complete(scope, from, envelope, bytes)?
        }
        ArrivingKind::Write { header, refusal } => rma::on_write_complete(scope, from, &header, refusal)?,
        ArrivingKind::Collective(message) => collective::frames::on_complete(scope, from, message),
        ArrivingKind::Active { handler, bytes } => active::on_joined(scope, from, handler, bytes)?,
    }
    Ok(())
}

pub(super) fn on_abort(scope: &mut Scope<'_>, from: Origin<'_>, refusal: Refusal) -> Result<(), Violation> {
    match scope.channels.in_flight(from.peer).arriving.take().ok_or(NEVER_BEGUN)?.kind {
        ArrivingKind::Matched(id) => response::fail_refused(scope, from, id, refusal),
        ArrivingKind::Unexpected { .. } | ArrivingKind::Active { .. } => {}
        ArrivingKind::Write { header, .. } => {
            scope.resources.regions.settle(header.remote.key);
            scope.channels.schedule(from.peer).push_response(Response::Nak(refusal))
        }
        ArrivingKind::Collective(message) => _ = collective::frames::release(scope, message),
    }
    Ok(())
}
