//! What rendezvous, RMA and atomics have in common: responses, which come in the order of asking.

use crate::error::Failure;
use crate::sys::span::Span;
use crate::transport::frame::{Origin, Violation};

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

#[inline(always)]
pub(super) fn on_data(scope: &mut Scope<'_>, from: Origin<'_>, payload: Span<'_>) -> Result<(), Violation> {
    let InFlight { operations, awaiting_response, .. } = scope.channels.in_flight(from.peer);
    let &AwaitedResponse { operation, expected } = awaiting_response.items.front().ok_or(UNASKED)?;
    let len = expected.data_len().ok_or(UNASKED)?;
    let offset = awaiting_response.progress.unwrap_or(0);
    if payload.len() > len - offset {
        return Err(UNASKED);
    }
    match operations.get_mut(operation) {
        Some(Operation::Incoming(matched)) => matched.receive.buffer.write(offset, payload),
        Some(Operation::Outgoing(outgoing)) => outgoing.request.buffer.write(offset, payload),
        Some(Operation::WithdrawnRts) | None => {
            unreachable!("an operation stays in the table until its response")
        }
    }
    if offset + payload.len() < len {
        awaiting_response.progress = Some(offset + payload.len());
    } else {
        awaiting_response.finish_first();
        let operation = operations.remove(operation);
        report::operation_succeeded(scope, operation);
    }
    Ok(())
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
