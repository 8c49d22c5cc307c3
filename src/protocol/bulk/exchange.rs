//! How operations enter the bulk layer, make progress in it, and leave it.

use crate::bulk::BulkError;
use crate::completion::Flags;
use crate::protocol::endpoint::{Endpoint, Scope};
use crate::protocol::frame::BulkFrame;
use crate::protocol::in_flight::{Control, InFlight};
use crate::protocol::limits::INJECT_LIMIT;
use crate::protocol::operations::{OperationId, Stage};
use crate::protocol::regions::Regions;
use crate::protocol::request::RequestKind;
use crate::protocol::{report, rma};
use crate::transport::Transport;
use crate::transport::frame::{Origin, Peer, Violation};

use super::chunks::{MOST_REPLIES, MOST_TRANSFERS, TOO_MANY};
use super::state::BulkState;
use super::target::TargetMemory;

/// Decides, as the scheduler comes to them, which of one channel's operations go by the bulk layer.
pub(crate) struct Offload<'a, T> {
    pub transport: &'a T,
    pub peer: Peer,
    pub bulk: &'a mut Option<Box<BulkState>>,
    pub in_flight: &'a mut InFlight,
}

impl<T: Transport> Offload<'_, T> {
    /// What could be an inject is left out. Those must outlast a close, which the bulk layer does not.
    #[inline(always)]
    fn is_worthwhile(&self, len: usize) -> bool {
        len > INJECT_LIMIT
            && self.transport.limits(self.peer).bulk_threshold.is_some_and(|threshold| len >= threshold)
            && self.bulk.as_ref().is_none_or(|bulk| bulk.connection.is_possible())
    }

    /// Returns true if it has queued a bulk CTS in place of a plain one.
    #[inline]
    pub(crate) fn take_cts(&mut self, receive: OperationId, rts_id: u64) -> bool {
        let len = self.in_flight.operations.incoming(receive).wanted();
        if !self.is_worthwhile(len) {
            return false;
        }
        self.in_flight.push_bulk(BulkFrame::Cts { transfer: rts_id, len: len as u64 });
        self.bulk.get_or_insert_default().target.begin(rts_id, TargetMemory::Receive(receive), len);
        true
    }

    /// Returns true if it has taken the first request, which has not been started.
    #[inline(always)]
    pub(crate) fn take_request(&mut self, id: OperationId) -> bool {
        let outgoing = self.in_flight.operations.outgoing(id);
        let request = &outgoing.request;
        let RequestKind::Rma { direction, remote } = request.kind else { return false };
        if outgoing.avoids_bulk
            || request.context_index != 0
            || request.buffer.is_owned()
            || request.flags().contains(Flags::INJECT)
        {
            return false;
        }
        let header = rma::header(request, direction, remote);
        let usable = self.bulk.as_ref().filter(|bulk| bulk.connection.is_possible());
        let memory = usable.and_then(|bulk| bulk.region_keys.find(&header, direction));
        let is_full = usable.is_some_and(|bulk| bulk.initiator.count() >= MOST_TRANSFERS);
        if memory.is_none() && (is_full || !self.is_worthwhile(header.len as usize)) {
            return false;
        }
        self.in_flight.pop_request(Stage::Bulk);
        self.bulk.get_or_insert_default().initiator.start_rma(id, direction, header, memory, self.in_flight);
        true
    }
}

/// Connects, registers, posts and polls for one channel. Returns true if anything happened.
#[inline(never)]
pub(crate) fn progress<T: Transport>(
    transport: &mut T,
    peer: Peer,
    state: &mut BulkState,
    in_flight: &mut InFlight,
    endpoint: &mut Endpoint,
    regions: &mut Regions,
) -> bool {
    let control_before = in_flight.control.len();
    open_if_needed(transport, peer, state, in_flight);
    state.connection.finish_connecting(in_flight);
    let mut has_worked = false;
    if let Some(bulk) = state.connection.ready_mut() {
        state.target.grant_chunks(bulk, regions, endpoint.auth_key, in_flight);
        state.region_keys.export_pending(bulk, regions, endpoint.auth_key, in_flight);
        match state.initiator.poll(bulk, &mut endpoint.completions, in_flight) {
            Ok(has_finished_work) => {
                has_worked = has_finished_work | state.initiator.post(bulk, in_flight);
                if has_finished_work {
                    state.connection.failures = 0;
                }
            }
            Err(error) => {
                if let BulkError::Broken(cause) = error {
                    state.connection.failures += 1;
                    let peer = &transport.directory()[peer];
                    crate::warn_once!(
                        "RDMA with {peer} has failed ({cause}), so the transfer is copied. Check the link"
                    );
                }
                state.give_up_all(in_flight);
            }
        }
    }
    // What still needs a connection that has just failed would otherwise wait for other traffic to schedule the channel.
    open_if_needed(transport, peer, state, in_flight);
    if !state.connection.is_possible() {
        state.initiator.give_up_all(in_flight);
    }
    has_worked |= state.initiator.give_up_abandoned(in_flight);
    if has_worked && state.needs_polling() {
        // Another thread may be asleep, and new work wakes nobody until the connection is armed again.
        transport.wake_helper_soon();
    }
    has_worked || in_flight.control.len() != control_before
}

fn open_if_needed<T: Transport>(
    transport: &mut T,
    peer: Peer,
    state: &mut BulkState,
    in_flight: &mut InFlight,
) {
    if state.has_transfers()
        || state.region_keys.has_pending_exports()
        || state.connection.is_wanted_by_peer()
    {
        state.connection.open(|| transport.open_bulk(peer), in_flight);
    }
}

pub(crate) fn on_frame(scope: &mut Scope<'_>, from: Origin<'_>, frame: BulkFrame) -> Result<(), Violation> {
    // A peer that reads nothing must not make the replies to its steps pile up.
    let in_flight = scope.channels.in_flight(from.peer);
    if in_flight.control.len() > MOST_REPLIES + 2 * in_flight.operations.count() {
        return Err(TOO_MANY);
    }
    if scope.endpoint.is_closing {
        refuse(scope, from, frame);
        return Ok(());
    }
    let (state, in_flight) = scope.channels.schedule_bulk(from.peer);
    match frame {
        BulkFrame::Connect(parameters) => state.connection.on_connect(parameters)?,
        BulkFrame::Unavailable => {
            state.connection.on_unavailable();
            state.initiator.give_up_all(in_flight);
        }
        BulkFrame::Disconnect { connection } => {
            if state.connection.on_disconnect(connection) {
                state.initiator.give_up_all(in_flight);
            }
        }
        BulkFrame::Cts { transfer, len } => state.initiator.on_cts(transfer, len, in_flight)?,
        BulkFrame::Rma { transfer, direction, header } => {
            // The target's other transfers are for its own receives.
            if state.target.count() >= MOST_TRANSFERS + in_flight.operations.count() {
                return Err(TOO_MANY);
            }
            // The region is checked at each chunk.
            state.target.begin(transfer, TargetMemory::Region { direction, header }, header.len as usize);
            if header.len == 0 || scope.endpoint.admit(direction.access()).is_err() {
                state.target.decline_last(in_flight);
            }
            rma::export_region_key(scope, from, header.remote.key);
        }
        BulkFrame::Chunk { transfer, len, memory } => state.initiator.on_chunk(transfer, len, memory)?,
        BulkFrame::Decline { transfer } => state.initiator.abandon(transfer),
        BulkFrame::ChunkDone { transfer } => match state.target.on_chunk_done(transfer)? {
            Some(TargetMemory::Receive(id)) => {
                let operation = in_flight.operations.remove(id);
                report::operation_succeeded(scope, operation);
            }
            Some(TargetMemory::Region { direction, header }) => {
                rma::report_access(scope, from, direction, &header)?
            }
            None => {}
        },
        BulkFrame::GiveUp { transfer } => {
            if let TargetMemory::Receive(receive) = state.target.on_give_up(transfer)? {
                in_flight.control.push_back(Control::CtsInFrames { receive, rts_id: transfer });
            }
        }
        BulkFrame::RegionKey { key, region } => state.region_keys.on_key(key, region)?,
        BulkFrame::RevokeKey { key } => state.region_keys.on_revoke(key),
    }
    Ok(())
}

/// A closing endpoint has no bulk state. It has the peer ask again in frames, and so be told why that fails.
fn refuse(scope: &mut Scope<'_>, from: Origin<'_>, frame: BulkFrame) {
    let reply = match frame {
        BulkFrame::Cts { transfer, .. } => BulkFrame::GiveUp { transfer },
        BulkFrame::Connect(_) | BulkFrame::Rma { .. } => BulkFrame::Unavailable,
        _ => return,
    };
    scope.channels.schedule(from.peer).push_bulk(reply);
}
