//! Sends what is queued on one channel, as far as the path has room. It decides the order; each protocol makes its own
//! frames.

use crate::bulk::Direction;
use crate::completion::Flags;
use crate::sys::buffer::{Buffer, CudaError};
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{MAX_PAYLOAD, Peer};

use super::bulk::exchange::Exchange;
use super::bulk::frame::BulkFrame;
use super::bulk::offload::{Offload, Verdict};
use super::bulk::state::BulkState;
use super::channel::Channel;
use super::endpoint::{Endpoint, Resources};
use super::frame::{Frame, Hints, Refusal};
use super::in_flight::{Control, Expected, InFlight, Response};
use super::limits::{DATAGRAM_SIZE, INJECT_LIMIT, Throttle};
use super::operations::{OperationId, Stage};
use super::request::{CompletionInfo, Request, RequestKind};
use super::rma::ReadStep;
use super::writer::{Blocked, FrameWriter, Halt, RequestProgress};
use super::{active, atomic, collective, eager, regions, rendezvous, report, rma};

/// Why the scheduler runs, which tells the transport whether to wait for more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Occasion {
    /// The application has just posted an operation, and may post more.
    Post,
    /// It has just posted a receive, or made some other call that a peer must hear of at once.
    Call,
    Poll,
}

/// Returns true if anything was sent or completed.
pub(super) fn run<T: Transport>(
    transport: &mut T,
    peer: Peer,
    channel: &mut Channel,
    endpoint: &mut Endpoint,
    resources: &mut Resources,
    occasion: Occasion,
) -> bool {
    let Some(in_flight) = channel.in_flight.as_deref_mut() else { return false };
    channel.may_be_owed_answer = true;
    if let Some(bulk) = channel.bulk.as_deref_mut() {
        if occasion == Occasion::Post
            && bulk.may_hold_offers(in_flight, transport.limits(peer).bulk)
            && transport.continues_run(peer)
        {
            return false;
        }
        bulk.begin_turn();
        if in_flight.steering_bytes > 0 {
            transport.discount(peer, 0, std::mem::take(&mut in_flight.steering_bytes));
        }
    }
    if std::mem::take(&mut in_flight.was_send_answered) {
        transport.note_answer(peer);
    }
    let mut turn = Turn {
        // What is left to send at close or ahead of a Shutdown is bounded, and the peer's application may not be back for hours.
        throttle: match channel.throttle {
            _ if endpoint.is_closing => Throttle::Off,
            Throttle::Stop if in_flight.queued_shutdowns > 0 => Throttle::All,
            throttle => throttle,
        },
        writer: FrameWriter::new(transport, peer),
        in_flight,
        bulk: &mut channel.bulk,
        endpoint,
        resources,
        may_copy: occasion == Occasion::Poll,
        has_offloaded: false,
        has_registered: false,
        must_flush: false,
        awaits_answer: false,
    };
    let has_worked = turn.take();
    let (last_kind, awaits_answer) = (turn.writer.last_kind, turn.awaits_answer);
    match occasion {
        Occasion::Post if has_worked && !turn.must_flush => transport.end_batch(peer, last_kind),
        _ if has_worked => transport.flush(peer),
        _ => {}
    }
    if (has_worked || occasion == Occasion::Post) && in_flight.awaits_room() {
        transport.await_room(peer);
    } else if awaits_answer {
        transport.await_answer(peer);
    }
    let was_backlogged = std::mem::replace(&mut channel.is_backlogged, in_flight.is_backlogged());
    if was_backlogged && !channel.is_backlogged {
        active::on_channel_changed(endpoint);
    }
    has_worked
}

/// What becomes of a request once its last frame has left.
enum Sent {
    Finished,
    AwaitsCts,
    AwaitsResponse(Expected),
}

/// One channel's turn at the transport.
struct Turn<'a, T> {
    writer: FrameWriter<'a, T>,
    in_flight: &'a mut InFlight,
    bulk: &'a mut Option<Box<BulkState>>,
    endpoint: &'a mut Endpoint,
    resources: &'a mut Resources,
    throttle: Throttle,
    /// The bulk layer may keep the processor busy. That is left to a poll, or a receive that is posted just before a send
    /// would hold the send up, and the two sides of an exchange would copy one after the other.
    may_copy: bool,
    /// An operation has just gone to the bulk layer, which then has frames to send.
    has_offloaded: bool,
    /// A turn registers memory only once, so that what comes meanwhile is not kept waiting.
    has_registered: bool,
    /// Frames that steer the bulk layer share datagrams within a turn. But a link may be idle until they arrive, so they
    /// do not wait for further posts.
    must_flush: bool,
    /// An RTS, a CTS or a long read has left.
    awaits_answer: bool,
}

impl<'a, T: Transport> Turn<'a, T> {
    #[inline(always)]
    fn take(&mut self) -> bool {
        let mut has_worked = self.complete_delivered();
        loop {
            if self.has_bulk_work() {
                has_worked |= self.progress_bulk();
            }
            if self.in_flight.has_frames_to_send() {
                if self.in_flight.barrier.is_some() {
                    self.in_flight.check_barrier();
                }
                self.send_queues();
            }
            if !(std::mem::take(&mut self.has_offloaded) || self.has_bulk_work() && self.register()) {
                return has_worked || self.writer.has_sent();
            }
            has_worked = true;
        }
    }

    #[inline(always)]
    fn has_bulk_work(&self) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| !bulk.is_idle())
    }

    fn exchange(&mut self) -> Option<Exchange<'_, T>> {
        Some(Exchange {
            transport: self.writer.transport,
            peer: self.writer.peer,
            state: self.bulk.as_deref_mut()?,
            in_flight: self.in_flight,
            endpoint: self.endpoint,
            resources: self.resources,
        })
    }

    #[inline(never)]
    fn progress_bulk(&mut self) -> bool {
        let may_copy = self.may_copy;
        self.exchange().is_some_and(|exchange| exchange.progress(may_copy))
    }

    /// Registers memory for the bulk layer, if that is due. Returns true if it was.
    #[inline(never)]
    fn register(&mut self) -> bool {
        if self.has_registered || !self.bulk.as_ref().is_some_and(|bulk| bulk.has_registration_due()) {
            return false;
        }
        self.has_registered = true;
        // What has been sent lets the peer work meanwhile.
        self.writer.transport.flush(self.writer.peer);
        self.exchange().map(Exchange::register).is_some()
    }

    /// Completes the operations that the peer has consumed. Returns true if there were any.
    #[inline(always)]
    fn complete_delivered(&mut self) -> bool {
        let awaited_before = self.in_flight.awaiting_delivery.len();
        if awaited_before > 0 {
            let consumed = self.writer.transport.consumed(self.writer.peer);
            while let Some(request) = self.in_flight.pop_delivered(consumed) {
                report::request_succeeded(self.endpoint, request);
            }
        }
        self.in_flight.awaiting_delivery.len() < awaited_before
    }

    #[inline(always)]
    fn send_queues(&mut self) {
        if self.send_control().is_err() {
            return;
        }
        if self.in_flight.requests.items.is_empty() {
            _ = self.send_responses();
            return;
        }
        let first_outcome;
        if self.in_flight.responses_go_first {
            first_outcome = self.send_responses();
            _ = self.send_requests();
        } else {
            first_outcome = self.send_requests();
            _ = self.send_responses();
        }
        if first_outcome.is_err() && self.writer.has_sent() {
            self.in_flight.responses_go_first ^= true;
        }
    }

    #[inline(always)]
    fn may_offload(&self, len: usize) -> bool {
        self.bulk.is_some()
            || len > INJECT_LIMIT
                && self
                    .writer
                    .transport
                    .limits(self.writer.peer)
                    .bulk
                    .is_some_and(|thresholds| len >= thresholds.kept)
    }

    fn offload(&mut self) -> Offload<'_, 'a, T> {
        let keeps_order = self.endpoint.keeps_order;
        let keeps_behind_frames = self.endpoint.active.is_some();
        Offload {
            writer: &mut self.writer,
            bulk: self.bulk,
            in_flight: self.in_flight,
            keeps_behind_frames,
            keeps_order,
        }
    }

    #[inline(never)]
    fn offload_request(&mut self, id: OperationId) -> Result<Verdict, Blocked> {
        let is_last = !self.in_flight.operations.outgoing(id).request.flags().contains(Flags::MORE);
        let verdict = self.offload().take_request(id)?;
        self.must_flush |= verdict == Verdict::Offered && is_last;
        self.awaits_answer |= verdict == Verdict::Offered;
        if verdict == Verdict::Taken && self.endpoint.keeps_order {
            self.in_flight.raise_barrier(id, false);
        }
        // In frames, a read or a write would have left at once too.
        self.may_copy |= verdict == Verdict::Taken;
        // An offer may have begun a connection.
        self.has_offloaded |= verdict == Verdict::Taken || verdict == Verdict::Offered && self.has_control();
        Ok(verdict)
    }

    fn has_control(&self) -> bool {
        !self.in_flight.control.is_empty()
    }

    #[inline(always)]
    fn send_control(&mut self) -> Result<(), Blocked> {
        while let Some(control) = self.in_flight.control.pop_front() {
            if self.send_one_control(&control).is_err() {
                self.in_flight.control.push_front(control);
                return Err(Blocked);
            }
        }
        Ok(())
    }

    fn send_one_control(&mut self, control: &Control) -> Result<(), Blocked> {
        match *control {
            Control::Cts { receive, rts_id } if self.bulk.is_some() && self.offload_cts(receive, rts_id) => {}
            Control::Cts { receive, rts_id } | Control::CtsInFrames { receive, rts_id } => {
                rendezvous::send_cts(&mut self.writer, self.in_flight, receive, rts_id)?;
                self.awaits_answer = true;
            }
            Control::Throttle(throttle) => {
                self.writer.send(Frame::Throttle(throttle), Hints::NONE, Span::EMPTY)?;
                if throttle == Throttle::Stop {
                    // The helper thread's visits are how the budget learns whether the application is waiting.
                    self.writer.transport.wake_helper_soon();
                }
            }
            Control::Abort(refusal) => self.writer.send(Frame::Abort(refusal), Hints::NONE, Span::EMPTY)?,
            Control::Connection { frame, ref payload } => {
                self.writer.send(Frame::Connection(frame), Hints::NONE, payload[..].into())?;
                self.must_flush = true;
            }
            Control::Bulk(frame) => self.send_bulk(frame, Flags::empty(), Span::EMPTY)?,
            Control::Notice(ref notice) => {
                self.send_bulk(BulkFrame::Notice, Flags::empty(), notice[..].into())?
            }
            Control::Connect { number, ref parameters } => {
                self.send_bulk(BulkFrame::Connect { number }, Flags::empty(), parameters[..].into())?;
            }
            Control::WriteDone { transfer, operation, len } => {
                self.send_bulk(BulkFrame::Done { transfer, len }, Flags::DELIVERY_COMPLETE, Span::EMPTY)?;
                self.in_flight.await_delivery(operation, self.writer.transport.sent(self.writer.peer));
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn offload_cts(&mut self, receive: OperationId, rts_id: u64) -> bool {
        let is_taken = self.offload().take_cts(receive, rts_id);
        self.has_offloaded |= is_taken;
        if is_taken {
            self.writer.transport.note_receive(self.writer.peer, None);
        }
        is_taken
    }

    #[inline(never)]
    fn send_bulk(&mut self, frame: BulkFrame, flags: Flags, payload: Span<'_>) -> Result<(), Blocked> {
        self.writer.send(Frame::Bulk(frame), Hints::of(flags | Flags::MORE), payload)?;
        self.writer.transport.discount(self.writer.peer, payload.len(), 0);
        self.must_flush = true;
        if let Some(bulk) = self.bulk.as_ref().and_then(|bulk| bulk.connection.ready()) {
            bulk.count_frame();
        }
        Ok(())
    }

    fn send_requests(&mut self) -> Result<(), Blocked> {
        while let Some(&id) = self.in_flight.requests.items.front() {
            let is_started = self.in_flight.requests.progress.is_some();
            let request = &self.in_flight.operations.outgoing(id).request;
            if self.throttle == Throttle::Stop && is_kept_by_receiver(request, is_started) {
                break;
            }
            let mut is_urgent = false;
            if !is_started {
                let is_fenced = request.flags().contains(Flags::FENCE);
                let fetched_len = fetched_len(request);
                let (is_on_device, len) = (request.buffer.is_on_device(), request.buffer.len());
                let is_read = matches!(request.kind, RequestKind::Rma { direction: Direction::Read, .. });
                is_urgent = self.endpoint.has_datagrams && is_datagram(request);
                if is_fenced && self.is_fence_held(id)
                    || self.in_flight.barrier.is_some_and(|barrier| !(barrier.admits_reads && is_read))
                {
                    break;
                }
                if !is_urgent && (is_on_device || self.may_offload(len)) {
                    match self.offload_request(id)? {
                        Verdict::InFrames => {}
                        Verdict::InFramesAtOnce => is_urgent = true,
                        Verdict::Waits => break,
                        Verdict::Taken | Verdict::Offered => continue,
                    }
                }
                if fetched_len.is_some_and(|len| !self.in_flight.may_request_response(len)) {
                    break;
                }
            }
            match self.send_request(id, is_urgent) {
                Err(Halt::Blocked) => return Err(Blocked),
                Err(Halt::Failed(error)) => {
                    self.fail_first_request(id, &error);
                    // An Abort must come before the next request.
                    self.send_control()?;
                }
                Ok(Sent::Finished) => {
                    self.in_flight.pop_request(Stage::Finishing);
                    self.finish(id);
                }
                Ok(Sent::AwaitsCts) => {
                    self.awaits_answer = true;
                    self.in_flight.pop_request(Stage::AwaitingCts);
                }
                Ok(Sent::AwaitsResponse(expected)) => {
                    self.awaits_answer |= expected.data_len().is_some_and(|len| len > MAX_PAYLOAD);
                    self.in_flight.pop_request(Stage::AwaitingResponse);
                    self.in_flight.await_response(id, expected);
                    if self.endpoint.keeps_order {
                        self.order_behind_read(id);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn is_fence_held(&mut self, id: OperationId) -> bool {
        let context_index = self.in_flight.operations.outgoing(id).request.context_index;
        self.in_flight.holds_fence()
            && (!self.endpoint.connections.is_hub || self.in_flight.holds_fence_of(context_index))
    }

    /// A target copies what is read only as it has room to send it, by which time a later request could have changed it.
    #[inline(never)]
    fn order_behind_read(&mut self, id: OperationId) {
        let request = &self.in_flight.operations.outgoing(id).request;
        if matches!(request.kind, RequestKind::Rma { direction: Direction::Read, .. }) {
            self.in_flight.raise_barrier(id, true);
        }
    }

    /// Ends the first request, whose device memory cannot be read.
    #[cold]
    fn fail_first_request(&mut self, id: OperationId, error: &CudaError) {
        let is_started = self.in_flight.requests.progress.is_some();
        self.in_flight.pop_request(Stage::AwaitingResponse);
        let request = &mut self.in_flight.operations.outgoing(id).request;
        request.buffer = Buffer::EMPTY;
        let completion = std::mem::replace(&mut request.completion, CompletionInfo::SILENT);
        self.endpoint.completions.transmit_failed(completion, &report::device_failure(error));
        if is_started && matches!(request.kind, RequestKind::Rma { .. }) {
            // A write that is cut short still gets its response.
            self.in_flight.await_response(id, Expected::ACK);
        } else {
            self.in_flight.operations.remove(id);
        }
        if is_started {
            self.in_flight.control.push_front(Control::Abort(Refusal::DeviceFailed));
        }
    }

    /// Sends the rest of the first request. A message that `is_urgent` is eager if any path would allow that.
    #[inline(always)]
    fn send_request(&mut self, id: OperationId, is_urgent: bool) -> Result<Sent, Halt> {
        let writer = &mut self.writer;
        let request = &self.in_flight.operations.outgoing(id).request;
        let progress = RequestProgress {
            sent: &mut self.in_flight.requests.progress,
            reader: &mut self.in_flight.request_reader,
        };
        match request.kind {
            RequestKind::Message { tag } => {
                let path_limit =
                    if is_urgent { usize::MAX } else { writer.transport.limits(writer.peer).eager_limit };
                let eager_limit = self.throttle.eager_limit(path_limit);
                if progress.sent.is_none() && rendezvous::is_needed(request, eager_limit) {
                    rendezvous::send_rts(writer, request, tag, id)?;
                    return Ok(Sent::AwaitsCts);
                }
                eager::send(writer, request, tag, progress)?;
            }
            RequestKind::Rma { direction, remote } => {
                return rma::send(writer, request, direction, remote, progress).map(Sent::AwaitsResponse);
            }
            RequestKind::Atomic(ref atomic) => {
                return Ok(Sent::AwaitsResponse(atomic::send(writer, request, atomic)?));
            }
            RequestKind::Collective(header) => collective::frames::send(writer, request, header, progress)?,
            RequestKind::Active { handler } => active::send(writer, request, handler, progress)?,
            RequestKind::Flush => {}
            RequestKind::Shutdown(frame) => {
                writer.send(Frame::Connection(frame), Hints::NONE, Span::EMPTY)?;
                self.in_flight.queued_shutdowns -= 1;
            }
        }
        Ok(Sent::Finished)
    }

    #[inline(always)]
    fn send_responses(&mut self) -> Result<(), Blocked> {
        if self.in_flight.responses.items.is_empty() {
            return Ok(());
        }
        loop {
            match self.send_responses_until_halt() {
                Ok(()) => return Ok(()),
                Err(Halt::Blocked) => return Err(Blocked),
                Err(Halt::Failed(error)) => self.fail_first_response(&error),
            }
        }
    }

    /// Puts a refusal in the place of the first response, whose device memory cannot be read.
    #[cold]
    fn fail_first_response(&mut self, error: &CudaError) {
        let first = &mut self.in_flight.responses.items[0];
        match std::mem::replace(first, Response::Nak(Refusal::DeviceFailed)) {
            Response::Payload { send, .. } => {
                let request = self.in_flight.operations.remove_outgoing(send);
                report::request_failed(self.endpoint, request, &report::device_failure(error));
            }
            _ => _ = regions::region_failed(error),
        }
    }

    fn send_responses_until_halt(&mut self) -> Result<(), Halt> {
        while let Some(response) = self.in_flight.responses.items.front() {
            let writer = &mut self.writer;
            let reader = &mut self.in_flight.response_reader;
            let sent = self.in_flight.responses.progress.unwrap_or(0);
            match *response {
                Response::Payload { send, len } => {
                    let request = &self.in_flight.operations.outgoing(send).request;
                    let sent = sent + rendezvous::send_data(writer, request, reader, sent, len)?;
                    if sent < len {
                        self.in_flight.responses.progress = Some(sent);
                        continue;
                    }
                    self.finish(send);
                }
                Response::Read(ref header) => {
                    if let ReadStep::Sent(sent) = rma::send_read_data(
                        writer,
                        self.endpoint,
                        &mut self.resources.regions,
                        header,
                        reader,
                        sent,
                    )? {
                        self.in_flight.responses.progress = Some(sent);
                        continue;
                    }
                }
                Response::Fetched(ref fetched) => writer.send(Frame::Data, Hints::NONE, fetched.span())?,
                Response::Ack { count } => writer.send(Frame::Ack { count }, Hints::NONE, Span::EMPTY)?,
                Response::Nak(refusal) => writer.send(Frame::Nak(refusal), Hints::NONE, Span::EMPTY)?,
            }
            self.in_flight.responses.finish_first();
        }
        Ok(())
    }

    /// Completes an operation whose last frame is on the path, now or once the peer has consumed that.
    #[inline]
    fn finish(&mut self, id: OperationId) {
        if self.in_flight.operations.outgoing(id).request.flags().awaits_delivery() {
            self.in_flight.await_delivery(id, self.writer.transport.sent(self.writer.peer));
        } else {
            report::request_succeeded(self.endpoint, self.in_flight.operations.remove_outgoing(id));
        }
    }
}

/// Whether a request of a datagram endpoint must leave without a receive, whatever its path would choose.
fn is_datagram(request: &Request) -> bool {
    matches!(request.kind, RequestKind::Message { .. }) && request.buffer.len() <= DATAGRAM_SIZE
}

/// Whether going on with a request could add to what its receiver keeps.
fn is_kept_by_receiver(request: &Request, is_started: bool) -> bool {
    match request.kind {
        // Only a collective's message can be long enough to be worth stopping midway.
        RequestKind::Collective(_) => true,
        RequestKind::Message { .. } => !is_started,
        RequestKind::Rma { .. } | RequestKind::Atomic(_) => {
            !is_started && request.flags().contains(Flags::DATA)
        }
        // At most one active message is queued, and a flush would have to wait behind it.
        RequestKind::Active { .. } | RequestKind::Flush | RequestKind::Shutdown(_) => false,
    }
}

/// Returns the bytes that the target must keep for its response, or `None` for a request that gets no response.
#[inline(always)]
fn fetched_len(request: &Request) -> Option<usize> {
    match &request.kind {
        RequestKind::Rma { .. } => Some(0),
        RequestKind::Atomic(atomic) => Some(atomic::header(request, atomic).fetched_len()),
        _ => None,
    }
}
