//! What rendezvous, RMA and atomics have in common: responses, which come in the order of asking.

use crate::error::Failure;
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::frame::{Fill, Origin, Violation};

use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{AwaitedResponse, Expected, InFlight};
use super::limits::fits_response_window;
use super::operations::{Operation, OperationId};
use super::report;

const UNASKED: Violation = Violation(&"a response that fits no request");

/// Checks that the peer may make a request now that needs a response, of which `fetched` bytes must be kept.
#[inline(always)]
pub(super) fn check_request(in_flight: &InFlight, fetched: usize) -> Result<(), Violation> {
    if in_flight.arriving.is_some() {
        Err(Violation(&"a request inside another"))
    } else if !fits_response_window(in_flight.responses.items.len(), fetched) {
        Err(Violation(&"more requests than may be unanswered"))
    } else {
        Ok(())
    }
}

/// Where the next bytes of the oldest awaited response go.
struct Destination<'a> {
    buffer: &'a mut Buffer,
    offset: usize,
    /// So many bytes have yet to come.
    left: usize,
}

#[inline(always)]
fn destination(in_flight: &mut InFlight) -> Option<Destination<'_>> {
    let InFlight { operations, awaiting_response, .. } = in_flight;
    let &AwaitedResponse { operation, expected } = awaiting_response.items.front()?;
    let offset = awaiting_response.progress.unwrap_or(0);
    let left = expected.data_len()? - offset;
    let buffer = match operations.get_mut(operation) {
        Some(Operation::Incoming(matched)) => &mut matched.receive.buffer,
        Some(Operation::Outgoing(outgoing)) => &mut outgoing.request.buffer,
        Some(Operation::WithdrawnRts) | None => {
            unreachable!("an operation stays in the table until its response")
        }
    };
    Some(Destination { buffer, offset, left })
}

/// Notes that the oldest awaited response has come up to `end`, and completes its operation if nothing is `left`.
#[inline(always)]
fn advance(scope: &mut Scope<'_>, from: Origin<'_>, end: usize, left: usize) {
    let InFlight { operations, awaiting_response, .. } = scope.channels.in_flight(from.peer);
    if left > 0 {
        awaiting_response.progress = Some(end);
    } else if let Some(awaited) = awaiting_response.finish_first() {
        let operation = operations.remove(awaited.operation);
        report::operation_succeeded(scope, operation);
    }
}

#[inline(always)]
pub(super) fn on_data(scope: &mut Scope<'_>, from: Origin<'_>, payload: Span<'_>) -> Result<(), Violation> {
    let Destination { buffer, offset, left } = destination(scope.channels.in_flight(from.peer))
        .filter(|destination| payload.len() <= destination.left)
        .ok_or(UNASKED)?;
    buffer.write(offset, payload);
    advance(scope, from, offset + payload.len(), left - payload.len());
    Ok(())
}

/// Has the next bytes of a response written in place, if they are for host memory.
pub(super) fn place_data(scope: &mut Scope<'_>, from: Origin<'_>, fill: Fill<'_>) -> Option<usize> {
    let Destination { buffer, offset, left } = destination(scope.channels.in_flight(from.peer))?;
    let len = fill(Some(buffer.room_at(offset).take(left)).filter(|room| !room.is_empty())?);
    advance(scope, from, offset + len, left - len);
    Some(len)
}

#[inline(always)]
pub(super) fn on_ack(scope: &mut Scope<'_>, from: Origin<'_>, count: u64) -> Result<(), Violation> {
    let InFlight { operations, awaiting_response, .. } = scope.channels.in_flight(from.peer);
    for _ in 0..count {
        let awaited = awaiting_response.items.pop_front_if(|awaited| awaited.expected == Expected::ACK);
        let id = awaited.ok_or(UNASKED)?.operation;
        let completion = operations.outgoing(id).request.completion;
        operations.discard_outgoing(id);
        scope.endpoint.completions.transmit_succeeded(completion);
    }
    Ok(())
}

pub(super) fn on_nak(scope: &mut Scope<'_>, from: Origin<'_>, refusal: Refusal) -> Result<(), Violation> {
    let awaited = scope.channels.in_flight(from.peer).awaiting_response.finish_first().ok_or(UNASKED)?;
    fail_refused(scope, from, awaited.operation, refusal);
    Ok(())
}

/// Fails an operation that is in no queue, because the peer will not do its part.
pub(super) fn fail_refused(scope: &mut Scope<'_>, from: Origin<'_>, id: OperationId, refusal: Refusal) {
    let operation = scope.channels.in_flight(from.peer).operations.remove(id);
    let failure = Failure::new(refusal.fault(), format!("{from} {}", refusal.cause()));
    report::operation_failed(scope, operation, &failure);
}
