//! Rendezvous, in which a payload stays with its sender until a receive has matched it.
//!
//! ```text
//! sender                  receiver
//!   Rts       --->          matches it, now or later
//!             <---          Cts, with the length that has room
//!   Data..    --->          fills the receive
//! ```
//!
//! On a path with a bulk layer, the RTS may offer the receiver to read the payload instead; see [`super::bulk`].

use crate::completion::Flags;
use crate::sys::span::Span;
use crate::sys::staging::Reader;
use crate::transport::Transport;
use crate::transport::frame::{Origin, Violation};

use super::endpoint::Scope;
use super::frame::{Frame, Hints, Refusal};
use super::headers::MessageHeader;
use super::in_flight::{Expected, InFlight, Response};
use super::matching::message::{Body, Envelope, MatchedReceive};
use super::operations::{Operation, OperationId, Stage};
use super::request::Request;
use super::unexpected;
use super::writer::{Blocked, FrameWriter, Halt, Source};

// The sender.

/// Whether a message goes by rendezvous. An inject counts as complete, so it never does unless it asks to.
#[inline(always)]
pub(super) fn is_needed(request: &Request, eager_limit: usize) -> bool {
    request.flags().contains(Flags::MATCH_COMPLETE)
        || !request.buffer.is_owned() && request.buffer.len() > eager_limit
}

pub(super) fn send_rts<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    tag: u64,
    id: OperationId,
) -> Result<(), Blocked> {
    let rts = Frame::Rts {
        header: request.message_header(tag),
        len: request.buffer.len() as u64,
        id: id.to_wire(),
        is_offer: false,
    };
    writer.send(rts, Hints::of(request.flags()), Span::EMPTY)
}

pub(super) fn on_cts(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    rts_id: u64,
    len: u64,
) -> Result<(), Violation> {
    const NO_RTS: Violation = Violation(&"a CTS that fits no RTS");
    let send = OperationId::from_wire(rts_id).ok_or(NO_RTS)?;
    if let Some(bulk) = &mut scope.channels.get(from.peer).bulk {
        // The receiver has turned the offer down, if there was one.
        bulk.lender.remove(rts_id);
    }
    let in_flight = scope.channels.schedule(from.peer);
    let response = match in_flight.operations.get_mut(send) {
        Some(Operation::Outgoing(outgoing))
            if outgoing.stage == Stage::AwaitingCts && len <= outgoing.request.buffer.len() as u64 =>
        {
            outgoing.stage = Stage::SendingData;
            Response::Payload { send, len: len as usize }
        }
        Some(Operation::WithdrawnRts) => {
            in_flight.operations.remove(send);
            Response::Nak(Refusal::Closing)
        }
        _ => return Err(NO_RTS),
    };
    in_flight.was_send_answered = true;
    in_flight.push_response(response);
    Ok(())
}

/// Sends the next frame of a payload of which `len` bytes are wanted and `sent` have left. Returns its length.
#[inline]
pub(super) fn send_data<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    reader: &mut Option<Box<Reader>>,
    sent: usize,
    len: usize,
) -> Result<usize, Halt> {
    let source = &mut Source { buffer: &request.buffer, reader };
    writer.stream_from(Frame::Data, Hints::of(request.flags()), source, sent..len)
}

// The receiver.

pub(super) fn on_rts(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: MessageHeader,
    len: u64,
    rts_id: u64,
) -> Result<(), Violation> {
    let envelope = Envelope::new(from.key, header, len);
    let Some(receive) = unexpected::take_receive(scope, &envelope) else {
        return unexpected::keep(scope, from.peer, envelope, Body::Rts(rts_id));
    };
    scope.channels.queue_cts(from.peer, MatchedReceive { receive, envelope }, rts_id);
    Ok(())
}

pub(super) fn send_cts<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    in_flight: &mut InFlight,
    receive: OperationId,
    rts_id: u64,
) -> Result<(), Blocked> {
    let len = in_flight.operations.incoming(receive).wanted();
    writer.send(Frame::Cts { id: rts_id, len: len as u64 }, Hints::NONE, Span::EMPTY)?;
    writer.transport.note_receive(writer.peer, Some(len));
    in_flight.await_response(receive, Expected::data(len));
    Ok(())
}
