//! Reads and writes in frames. On a path with a bulk layer, long ones go by [`super::bulk`] instead.
//!
//! ```text
//! initiator                        target
//!   Write, Continuation..  --->      writes its region
//!                          <---      Ack, or Nak
//!   Read                   --->
//!                          <---      Data.., or Nak
//! ```
//!
//! A write always gets a response, which is how a bad key reaches the operation that used it.

use crate::bulk::{Access, Direction};
use crate::completion::{Flags, Outcome};
use crate::sys::span::Span;
use crate::sys::staging::Reader;
use crate::transport::Transport;
use crate::transport::directory::Directory;
use crate::transport::frame::{Origin, Violation};

use super::endpoint::{Endpoint, Scope};
use super::frame::{Frame, Hints, Refusal};
use super::headers::{RemoteAddress, RmaHeader};
use super::in_flight::{Expected, Response};
use super::regions::{self, Region, Regions};
use super::request::Request;
use super::writer::{FrameWriter, Halt, RequestProgress, Source};
use super::{report, response};

// The initiator.

/// Returns the header of a read or a write. Only a write can give its target a completion.
#[inline(always)]
pub(super) fn header(request: &Request, direction: Direction, remote: RemoteAddress) -> RmaHeader {
    let header = request.rma_header(remote);
    RmaHeader { data: header.data.filter(|_| direction == Direction::Write), ..header }
}

/// Sends the rest of a queued read or write, and returns the response that it will get.
#[inline(always)]
pub(super) fn send<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    direction: Direction,
    remote: RemoteAddress,
    progress: RequestProgress<'_>,
) -> Result<Expected, Halt> {
    let header = header(request, direction, remote);
    let hints = Hints::of_answered(request.flags());
    match direction {
        Direction::Write => {
            writer.stream_request(Frame::Write(header), hints, &request.buffer, progress)?;
            Ok(Expected::ACK)
        }
        Direction::Read => {
            writer.send(Frame::Read(header), hints, Span::EMPTY)?;
            Ok(Expected::data(request.buffer.len()))
        }
    }
}

// The target.

#[inline(always)]
pub(super) fn on_write(scope: &mut Scope<'_>, from: Origin<'_>, header: &RmaHeader) -> Result<(), Violation> {
    response::check_request(scope.channels.in_flight(from.peer), 0)?;
    if from.has_rdma() {
        export_region_key(scope, from, header.remote.key);
    }
    Ok(())
}

/// Copies the part of a write that starts at `offset`.
#[inline(always)]
pub(super) fn write_part(
    scope: &mut Scope<'_>,
    header: &RmaHeader,
    offset: usize,
    payload: Span<'_>,
) -> Result<(), Refusal> {
    let range = scope.endpoint.open_region(&mut scope.resources.regions, header, Access::WRITE)?;
    range.memory.write(range.offset + offset, payload);
    if range.memory.is_on_device() && (offset + payload.len()) as u64 == header.len {
        return range.memory.settle().map_err(|error| regions::region_failed(&error));
    }
    Ok(())
}

#[inline(always)]
pub(super) fn on_write_complete(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: &RmaHeader,
    refusal: Option<Refusal>,
) -> Result<(), Violation> {
    let in_flight = scope.channels.schedule(from.peer);
    if let Some(refusal) = refusal {
        in_flight.push_response(Response::Nak(refusal));
        return Ok(());
    }
    in_flight.push_response(Response::Ack { count: 1 });
    report_access(scope, from, Direction::Write, header)
}

/// Tells the application of a peer's read or write, whether that came in frames or by the bulk layer.
#[inline(always)]
pub(super) fn report_access(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    direction: Direction,
    header: &RmaHeader,
) -> Result<(), Violation> {
    if direction == Direction::Read {
        return report::remote_access(scope, from, Flags::RMA | Flags::REMOTE_READ, header);
    }
    let reported = report::remote_access(scope, from, Flags::RMA | Flags::REMOTE_WRITE, header);
    scope.resources.regions.count_write(header.remote.key);
    reported
}

#[inline]
pub(super) fn on_read(scope: &mut Scope<'_>, from: Origin<'_>, header: RmaHeader) -> Result<(), Violation> {
    response::check_request(scope.channels.in_flight(from.peer), 0)?;
    if from.has_rdma() {
        export_region_key(scope, from, header.remote.key);
    }
    scope.channels.schedule(from.peer).push_response(Response::Read(header));
    Ok(())
}

/// How far one frame has brought the response to a read.
pub(super) enum ReadStep {
    /// So many bytes have left by now, and more are to follow.
    Sent(usize),
    Done,
}

/// Sends the next frame of the response to a read, of which `sent` bytes have left.
#[inline]
pub(super) fn send_read_data<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    endpoint: &Endpoint,
    regions: &mut Regions,
    header: &RmaHeader,
    reader: &mut Option<Box<Reader>>,
    sent: usize,
) -> Result<ReadStep, Halt> {
    let range = match endpoint.open_region(regions, header, Access::READ) {
        Ok(range) => range,
        Err(refusal) => {
            *reader = None;
            writer.send(Frame::Nak(refusal), Hints::NONE, Span::EMPTY)?;
            return Ok(ReadStep::Done);
        }
    };
    let len = header.len as usize;
    let source = &mut Source { buffer: range.memory, reader };
    let sent = sent
        + writer.stream_from(Frame::Data, Hints::NONE, source, range.offset + sent..range.offset + len)?;
    if sent < len {
        return Ok(ReadStep::Sent(sent));
    }
    endpoint.completions.bindings(header.context_index).count(Flags::REMOTE_READ, Outcome::Success);
    Ok(ReadStep::Done)
}

/// Gives a peer that has begun to use a region its remote key, unless something here must count each access.
pub(super) fn export_region_key(scope: &mut Scope<'_>, from: Origin<'_>, key: u64) {
    let endpoint = &*scope.endpoint;
    let earns_key = |region: &mut Region| region.earns_key(from.is_on_host());
    if !endpoint.is_closing
        && !endpoint.completions.counts_remote_access
        && scope.resources.regions.get_mut(key, endpoint.auth_key).is_some_and(earns_key)
    {
        let (bulk, _) = scope.channels.schedule_bulk(from.peer);
        bulk.region_keys.request_export(key, endpoint.remote_access);
    }
}

/// Takes back all the keys that the endpoint has given out, so that it hears of each access from now on.
pub(super) fn withdraw_region_keys(scope: &mut Scope<'_>, directory: &Directory) {
    for peer in directory.peers(scope.endpoint.index()) {
        if scope.channels.get(peer).bulk.as_ref().is_some_and(|bulk| bulk.region_keys.has_exports()) {
            let (bulk, in_flight) = scope.channels.schedule_bulk(peer);
            bulk.disconnect(in_flight);
            bulk.region_keys.forget_keys();
        }
    }
}
