//! How transfers make progress in the bulk layer, and the frames that steer them.

use crate::bulk::{Alert, BulkError, Opened};
use crate::protocol::endpoint::{Endpoint, Resources, Scope};
use crate::protocol::in_flight::InFlight;
use crate::protocol::operations::{Operation, OperationId};
use crate::protocol::{report, rma};
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{Origin, Peer, Violation};

use super::frame::BulkFrame;
use super::lender::LentMemory;
use super::limits::{MOST_REPLIES, OUT_OF_TURN, RMA_TRANSFER, TOO_MANY};
use super::offers::Chunk;
use super::state::BulkState;

/// All that one channel's bulk transfers need during a turn of the scheduler.
pub(crate) struct Exchange<'a, T> {
    pub transport: &'a mut T,
    pub peer: Peer,
    pub state: &'a mut BulkState,
    pub in_flight: &'a mut InFlight,
    pub endpoint: &'a mut Endpoint,
    pub resources: &'a mut Resources,
}

impl<T: Transport> Exchange<'_, T> {
    /// Does all that is quick: connects, polls, asks and posts. Returns true if anything happened. Only with `may_copy`
    /// does it also copy by the processor.
    pub(crate) fn progress(mut self, may_copy: bool) -> bool {
        let control_before = self.in_flight.control.len();
        let requests_before = self.in_flight.requests.items.len();
        self.connect();
        let mut has_worked = false;
        if let Err(error) = self.move_data(may_copy, &mut has_worked) {
            self.fail(error);
        }
        if has_worked && self.state.mover.has_work_posted() {
            // Another thread may be asleep, and new work wakes nobody until the connection is armed again.
            self.transport.note_bulk_work(self.peer);
        } else if self.state.needs_polling() {
            self.transport.await_room(self.peer);
        }
        has_worked
            || self.in_flight.control.len() != control_before
            || self.in_flight.requests.items.len() != requests_before
    }

    /// Opens our end if one is wanted, or else has the transfers go in frames.
    #[inline]
    fn connect(&mut self) {
        if !self.state.wants_connection() {
            return;
        }
        if !self.state.connection.is_resting() {
            let opened = self.transport.open_bulk(self.peer);
            if matches!(opened, Opened::Later) {
                self.transport.wake_helper_soon();
            }
            self.state.connection.open(opened, self.in_flight);
        }
        if self.state.connection.is_resting() {
            self.state.fall_back(self.in_flight);
        }
    }

    #[inline]
    fn move_data(&mut self, may_copy: bool, has_worked: &mut bool) -> Result<(), BulkError> {
        let BulkState { connection, mover, .. } = &mut *self.state;
        let alert = connection.alert();
        let mut outcome = Ok(());
        if let Some(bulk) = connection.ready_mut() {
            self.in_flight.push_notices(bulk);
            let mut complete =
                |operation| report::transfer_succeeded(self.endpoint, self.resources, operation);
            let mut has_finished_work;
            (has_finished_work, outcome) = mover.poll(bulk, self.in_flight, &mut complete);
            if outcome.is_ok() && alert.is_none() {
                mover.ask(self.in_flight);
                outcome = mover.post(bulk, self.in_flight, may_copy).and_then(|posted| {
                    *has_worked = posted.has_started;
                    if !posted.has_copied {
                        return Ok(());
                    }
                    let (has_finished_copy, outcome) = mover.poll(bulk, self.in_flight, complete);
                    has_finished_work |= has_finished_copy;
                    outcome
                });
            }
            if has_finished_work {
                *has_worked = true;
                connection.note_data_moved();
            }
        }
        match alert {
            None => outcome,
            Some(Alert::Drain)
                if outcome.is_ok()
                    && (mover.has_work_posted() || !connection.note_drained(self.in_flight)) =>
            {
                Ok(())
            }
            // A port that has gone fails the work on it too, and that is no news.
            Some(_) => Err(BulkError::Interrupted),
        }
    }

    #[cold]
    fn fail(&mut self, error: BulkError) {
        if let BulkError::Broken(cause) = &error {
            let peer = &self.transport.directory()[self.peer];
            crate::warn_once!(
                "RDMA with {peer} has failed ({cause}), so its transfers are tried again or copied. Check the link"
            );
        }
        self.state.disconnect(self.in_flight);
        self.state.connection.blame(&error);
        self.connect();
    }

    /// Registers a little of what is due, so that the keys can leave, and work be posted, before the next.
    pub(crate) fn register(self) {
        let BulkState { connection, mover, lender, region_keys, .. } = self.state;
        let Some(bulk) = connection.ready() else { return };
        let single_use = self.transport.limits(self.peer).bulk.map_or(0, |thresholds| thresholds.single_use);
        let (regions, auth_key) = (&mut self.resources.regions, self.endpoint.auth_key);
        if region_keys.has_pending_exports() {
            // The chunks that follow are then found in the region's registration.
            region_keys.export_pending(bulk, regions, auth_key, self.in_flight);
        }
        if lender.has_chunks_due() {
            lender.grant(bulk, single_use, regions, auth_key, self.in_flight);
        } else {
            mover.register(bulk, single_use, self.in_flight);
        }
        self.transport.note_bulk_work(self.peer);
    }
}

/// Keeps the offer of an RTS, whose payload is `list`.
#[inline(never)]
pub(crate) fn on_offer(
    scope: &mut Scope<'_>,
    from: Peer,
    rts_id: u64,
    list: Span<'_>,
) -> Result<(), Violation> {
    if OperationId::from_wire(rts_id).is_none() {
        return Err(OUT_OF_TURN);
    }
    if scope.endpoint.is_closing {
        return Ok(());
    }
    let (state, in_flight) = scope.channels.schedule_bulk(from);
    in_flight.steering_bytes += list.len();
    // Without a connection, the keys are those of one that we have ended.
    state.offers.insert(rts_id, if state.connection.ready().is_some() { list } else { Span::EMPTY })
}

pub(crate) fn on_frame(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    frame: BulkFrame,
    payload: Span<'_>,
) -> Result<(), Violation> {
    // A peer that reads nothing must not make the replies to its steps pile up.
    let in_flight = scope.channels.in_flight(from.peer);
    if in_flight.control.len() > MOST_REPLIES + 2 * in_flight.operations.count() {
        return Err(TOO_MANY);
    }
    if scope.endpoint.is_closing {
        // It has no bulk state. The peer then asks again in frames, and is told why that fails.
        if let BulkFrame::Connect { number } = frame {
            scope.channels.schedule(from.peer).push_bulk(BulkFrame::Unavailable { connect: number });
        }
        return Ok(());
    }
    let (state, in_flight) = scope.channels.schedule_bulk(from.peer);
    in_flight.steering_bytes += payload.len();
    match (frame, state.connection.ready()) {
        (BulkFrame::Connect { number }, _) => state.connection.on_connect(number, payload, in_flight)?,
        (BulkFrame::Unavailable { connect }, _) => {
            if state.connection.on_unavailable(connect) {
                state.on_connection_ended(in_flight);
            }
        }
        // Our end is destroyed before any later frame is handled, so nothing of it can land on a write's repeat.
        (BulkFrame::Disconnect, _) => {
            if let Some(bulk) = state.connection.ready_mut() {
                // What has finished must not be repeated.
                let complete =
                    |operation| report::transfer_succeeded(scope.endpoint, scope.resources, operation);
                _ = state.mover.poll(bulk, in_flight, complete);
            }
            if state.connection.on_disconnect() {
                state.on_connection_ended(in_flight);
            }
        }

        (BulkFrame::Rma { transfer, direction, header }, _) => {
            state.lender.on_rma(transfer, direction, header)?;
            if scope.endpoint.admit(direction.access(), header.context_index).is_err() {
                // The initiator gets the reason by asking again in frames.
                state.lender.decline(transfer, in_flight);
            }
            rma::export_region_key(scope, from, header.remote.key);
        }
        (BulkFrame::Decline { transfer }, _) => {
            state.was_rma_declined |= transfer & RMA_TRANSFER != 0;
            state.offers.take(transfer);
            state.mover.abandon(transfer, in_flight);
        }
        (BulkFrame::GiveUp { transfer }, _) => {
            if transfer & RMA_TRANSFER == 0 || state.lender.remove(transfer).is_none() {
                return Err(OUT_OF_TURN);
            }
        }
        (BulkFrame::Done { transfer, len }, bulk) => {
            let memory = state.lender.on_done(transfer, len, bulk)?;
            if bulk.is_some() {
                state.connection.note_data_moved();
            }
            in_flight.was_send_answered = true;
            on_done(scope, from, transfer, memory)?;
        }

        // The rest belong to a connection, so without one they are old news.
        (_, None) => {}
        (BulkFrame::Notice, Some(_)) => state.connection.on_notice(payload)?,
        (BulkFrame::Drained, Some(_)) => state.connection.on_drained(),
        (BulkFrame::Cts { transfer, from, len }, Some(_)) => state.lender.on_cts(transfer, from, len)?,
        (BulkFrame::Chunk { transfer, len, memory }, Some(_)) if state.mover.contains(transfer) => {
            state.mover.on_chunk(transfer, Chunk { len, memory })?
        }
        (BulkFrame::Chunk { transfer, len, memory }, Some(_)) => {
            state.offers.on_chunk(transfer, Chunk { len, memory })?
        }
        (BulkFrame::ChunkDone { transfer, moved }, Some(bulk)) => {
            state.lender.on_chunk_done(transfer, moved, bulk)?
        }
        (BulkFrame::RegionKey { key, region }, Some(_)) => state.region_keys.on_key(key, region)?,
        (BulkFrame::RevokeKey { key }, Some(_)) => state.region_keys.on_revoke(key),
    }
    Ok(())
}

/// Reports a transfer that the peer has finished.
fn on_done(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    transfer: u64,
    memory: Option<LentMemory>,
) -> Result<(), Violation> {
    let operations = &mut scope.channels.in_flight(from.peer).operations;
    match memory {
        Some(LentMemory::Send(id)) => {
            report::request_succeeded(scope.endpoint, operations.remove_outgoing(id))
        }
        Some(LentMemory::Region { direction, header }) => {
            // A connection may have ended since the transfer began, and its context be another's.
            scope.endpoint.check_context(from.peer, header.context_index)?;
            rma::report_access(scope, from, direction, &header)?
        }
        None => {
            let is_withdrawn =
                |id: &OperationId| matches!(operations.get(*id), Some(Operation::WithdrawnRts));
            let id = OperationId::from_wire(transfer).filter(is_withdrawn).ok_or(OUT_OF_TURN)?;
            operations.remove(id);
        }
    }
    Ok(())
}
