//! Atomic operations. Each is one frame, which the target executes as it arrives, so all four orders hold.
//!
//! ```text
//! initiator           target
//!   Atomic    --->      applies it with the processor's own atomics
//!             <---      Data with the old values if it fetches, or else Ack; or Nak
//! ```

use crate::arithmetic::Op;
use crate::bulk::Access;
use crate::completion::Flags;
use crate::sys::buffer::{Buffer, CudaError, WIDEST_ELEMENT};
use crate::sys::span::{Span, SpanMut};
use crate::transport::Transport;
use crate::transport::frame::{Origin, Peer, Violation};

use super::channel::Channel;
use super::endpoint::Scope;
use super::frame::{Frame, Hints};
use super::headers::{AtomicHeader, RmaHeader};
use super::in_flight::{Expected, Fetched, Response};
use super::limits::ATOMIC_LIMIT;
use super::operations::Stage;
use super::regions::{self, RegionRange};
use super::request::{Atomic, CompletionInfo, Request, ShortAtomic};
use super::writer::{Blocked, FrameWriter, send_frame};
use super::{report, response};

impl AtomicHeader {
    /// Returns how many bytes the target must keep for the response.
    #[inline(always)]
    pub fn fetched_len(&self) -> usize {
        if self.fetches { self.rma.len as usize } else { 0 }
    }

    #[inline(always)]
    fn expected(&self) -> Expected {
        if self.fetches { Expected::data(self.rma.len as usize) } else { Expected::ACK }
    }
}

// The initiator.

/// The fast path: sends an atomic, if nothing is queued before it and there is room. `results` lends the buffer of one
/// that fetches. Returns the session, or `None` if nothing was done.
#[inline(always)]
pub(super) fn try_send<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    atomic: ShortAtomic<'_>,
    results: impl FnOnce() -> Buffer,
) -> Option<Peer> {
    let ShortAtomic { to, completion, remote, arithmetic, data, operands } = atomic;
    let peer = scope.clear_session(to)?;
    let rma = RmaHeader {
        remote,
        len: operands.len() as u64,
        data: completion.remote_data(data),
        context_index: 0,
    };
    let header = AtomicHeader { rma, arithmetic, fetches: completion.flags.contains(Flags::READ) };
    try_send_to(scope.channels.get(peer), transport, peer, completion, header, operands, results)
        .then_some(peer)
}

/// Does the same for a session that is clear. `inputs` are the operands, and then any values to compare.
#[inline(always)]
pub(super) fn try_send_to<T: Transport>(
    channel: &mut Channel,
    transport: &mut T,
    peer: Peer,
    completion: CompletionInfo,
    header: AtomicHeader,
    inputs: Span<'_>,
    results: impl FnOnce() -> Buffer,
) -> bool {
    let AtomicHeader { rma: RmaHeader { remote, len, .. }, arithmetic, fetches } = header;
    let Some(in_flight) = channel.admit_update(remote, len as usize, header.fetched_len()) else {
        return false;
    };
    if len as usize > ATOMIC_LIMIT
        || !completion.allows_fast_path(len as usize)
        || !send_frame(transport, peer, Frame::Atomic(header), Hints::of_answered(completion.flags), inputs)
    {
        return false;
    }
    let buffer = if fetches { results() } else { Buffer::EMPTY };
    let request = Request::atomic(completion, Atomic { remote, arithmetic, inputs: None }, buffer);
    let id = in_flight.operations.insert_outgoing(request, Stage::AwaitingResponse);
    in_flight.await_response(id, header.expected());
    true
}

pub(super) fn header(request: &Request, atomic: &Atomic) -> AtomicHeader {
    AtomicHeader {
        rma: request.rma_header(atomic.remote),
        arithmetic: atomic.arithmetic,
        fetches: request.flags().contains(Flags::READ),
    }
}

/// Sends a queued atomic, and returns the response that it will get.
pub(super) fn send<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    atomic: &Atomic,
) -> Result<Expected, Blocked> {
    let header = header(request, atomic);
    let (operands, compared) = match &atomic.inputs {
        Some(inputs) => (&inputs.operands, &inputs.compared),
        None => (&request.buffer, &Buffer::EMPTY),
    };
    let gathered;
    let payload = match operands.whole() {
        Some(payload) if compared.is_empty() => payload,
        _ => {
            gathered = [operands.to_vec(), compared.to_vec()].concat();
            gathered[..].into()
        }
    };
    writer.send(Frame::Atomic(header), Hints::of_answered(request.flags()), payload)?;
    Ok(header.expected())
}

// The target.

#[inline(always)]
pub(super) fn on_atomic(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: AtomicHeader,
    payload: Span<'_>,
) -> Result<(), Violation> {
    let AtomicHeader { rma, arithmetic, fetches } = header;
    let len = rma.len as usize;
    if len > ATOMIC_LIMIT
        || !len.is_multiple_of(arithmetic.datatype.size())
        || payload.len() != len * arithmetic.op.inputs()
    {
        return Err(Violation(&"a malformed atomic"));
    }
    let in_flight = scope.channels.schedule(from.peer);
    response::check_request(in_flight, header.fetched_len())?;
    let mut access = Access::empty();
    access.set(Access::READ, fetches);
    access.set(Access::WRITE, arithmetic.op != Op::Read);
    let range = match scope.endpoint.open_region(&mut scope.resources.regions, &rma, access) {
        Ok(range) => range,
        Err(refusal) => {
            in_flight.push_response(Response::Nak(refusal));
            return Ok(());
        }
    };
    let is_counted = range.is_counted && access.contains(Access::WRITE);
    if range.memory.is_on_device() {
        match apply_on_device(range, header, payload) {
            Ok(response) => in_flight.push_response(response),
            Err(error) => {
                in_flight.push_response(Response::Nak(regions::region_failed(&error)));
                return Ok(());
            }
        }
    } else if fetches {
        let mut fetched = Fetched::with_capacity(len);
        apply(range, &header, payload, |old| fetched.push(old));
        in_flight.push_response(Response::Fetched(fetched));
    } else {
        apply(range, &header, payload, |_| {});
        in_flight.push_response(Response::Ack { count: 1 });
    }
    let event = Flags::ATOMIC | if fetches { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
    let reported = report::remote_access(scope, from, event, &rma);
    if is_counted {
        scope.resources.regions.count_write(rma.remote.key);
    }
    reported
}

/// Open MPI sends atomics to a window wherever that is, and aborts if one fails. So they are applied to a copy.
#[cold]
#[inline(never)]
fn apply_on_device(
    range: RegionRange<'_>,
    header: AtomicHeader,
    payload: Span<'_>,
) -> Result<Response, CudaError> {
    let len = header.rma.len as usize;
    let mut fetched = Fetched::with_capacity(len);
    range.memory.update_through_host(range.offset..range.offset + len, |memory| {
        apply(RegionRange { memory, offset: 0, is_counted: false, _held: None }, &header, payload, |old| {
            fetched.push(old)
        });
    })?;
    Ok(if header.fetches { Response::Fetched(fetched) } else { Response::Ack { count: 1 } })
}

/// Changes each element in one step, and gives `keep` what it was.
#[inline(always)]
fn apply(range: RegionRange<'_>, header: &AtomicHeader, payload: Span<'_>, mut keep: impl FnMut(&[u8])) {
    let arithmetic = header.arithmetic;
    let len = header.rma.len as usize;
    let size = arithmetic.datatype.size();
    // These are the operand and the value to compare, copied out since the peer can still write the frame.
    let mut inputs = [[0; WIDEST_ELEMENT]; 2];
    for offset in (0..len).step_by(size) {
        for (index, input) in inputs.iter_mut().enumerate().take(arithmetic.op.inputs()) {
            SpanMut::from(&mut input[..size]).fill(payload.skip(index * len + offset));
        }
        let old = range
            .memory
            .update(range.offset + offset, size, |target| arithmetic.apply(target, &inputs[0], &inputs[1]));
        keep(&old[..size]);
    }
}
