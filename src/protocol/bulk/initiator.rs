//! The initiator of bulk transfers, which posts the reads and writes.

use std::collections::{BTreeMap, VecDeque};

use crate::bulk::{Bulk, BulkError, Direction, RemoteMemory, WorkRequest};
use crate::completion::Flags;
use crate::protocol::completions::Completions;
use crate::protocol::frame::{BulkFrame, RmaHeader};
use crate::protocol::in_flight::{Control, InFlight};
use crate::protocol::operations::{Operation, OperationId, Stage};
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::chunks::{OUT_OF_TURN, REGISTERED_LIMIT, chunk_len};

/// The numbers of RMA transfers have this bit. That of a message's transfer is the id of its RTS.
const RMA_TRANSFER: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TransferKind {
    Message,
    /// The target registers chunks for it.
    Rma,
    /// It uses a region's remote key, so the target knows nothing of it.
    RmaByKey,
}

struct InitiatedTransfer {
    operation: OperationId,
    kind: TransferKind,
    direction: Direction,
    len: usize,
    /// Chunks have come for so many bytes.
    granted: usize,
    moved: usize,
    /// So many of its work requests have yet to finish.
    posted: usize,
    /// It is given up once those have finished.
    is_abandoned: bool,
}

/// What is left to post of one chunk.
struct GrantedChunk {
    transfer: u64,
    offset: usize,
    len: usize,
    memory: RemoteMemory,
}

/// A work request that has yet to finish.
struct PostedWork {
    transfer: u64,
    offset: usize,
    len: usize,
    ends_chunk: bool,
}

/// Our transfers to and from one peer's memory. Their operations stay in the table, at [`Stage::Bulk`].
#[derive(Default)]
pub(crate) struct Initiator {
    transfers: BTreeMap<u64, InitiatedTransfer>,
    chunks: VecDeque<GrantedChunk>,
    /// They finish in this order.
    posted: VecDeque<PostedWork>,
    abandoned: Vec<u64>,
}

impl Initiator {
    pub(crate) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub(crate) fn count(&self) -> usize {
        self.transfers.len()
    }

    /// Whether there is work to post, or to wait for.
    pub(crate) fn has_work(&self) -> bool {
        !(self.chunks.is_empty() && self.posted.is_empty() && self.abandoned.is_empty())
    }

    fn insert(
        &mut self,
        number: u64,
        operation: OperationId,
        kind: TransferKind,
        direction: Direction,
        len: usize,
    ) {
        let granted = if kind == TransferKind::RmaByKey { len } else { 0 };
        let transfer = InitiatedTransfer {
            operation,
            kind,
            direction,
            len,
            granted,
            moved: 0,
            posted: 0,
            is_abandoned: false,
        };
        self.transfers.insert(number, transfer);
    }

    /// Starts a read or a write. `memory` is given if a region's remote key covers it.
    pub(crate) fn start_rma(
        &mut self,
        operation: OperationId,
        direction: Direction,
        header: RmaHeader,
        memory: Option<RemoteMemory>,
        in_flight: &mut InFlight,
    ) {
        let transfer = RMA_TRANSFER | in_flight.operations.serial(operation);
        let len = header.len as usize;
        match memory {
            Some(memory) => {
                self.chunks.push_back(GrantedChunk { transfer, offset: 0, len, memory });
                self.insert(transfer, operation, TransferKind::RmaByKey, direction, len);
            }
            None => {
                in_flight.push_bulk(BulkFrame::Rma { transfer, direction, header });
                self.insert(transfer, operation, TransferKind::Rma, direction, len);
            }
        }
    }

    pub(crate) fn on_cts(
        &mut self,
        number: u64,
        len: u64,
        in_flight: &mut InFlight,
    ) -> Result<(), Violation> {
        let id = OperationId::from_wire(number).ok_or(OUT_OF_TURN)?;
        match in_flight.operations.get_mut(id) {
            Some(Operation::Outgoing(outgoing))
                if outgoing.stage == Stage::AwaitingCts
                    && (1..=outgoing.request.buffer.len() as u64).contains(&len)
                    && !outgoing.request.buffer.is_owned() =>
            {
                outgoing.stage = Stage::Bulk;
                self.insert(number, id, TransferKind::Message, Direction::Write, len as usize);
            }
            // The receiver then sends a plain CTS, and is told why that fails.
            Some(Operation::WithdrawnRts) => in_flight.push_bulk(BulkFrame::GiveUp { transfer: number }),
            _ => return Err(OUT_OF_TURN),
        }
        Ok(())
    }

    pub(crate) fn on_chunk(&mut self, number: u64, len: u64, memory: RemoteMemory) -> Result<(), Violation> {
        // The chunk may have crossed our giving up.
        let Some(transfer) = self.transfers.get_mut(&number).filter(|transfer| !transfer.is_abandoned) else {
            return Ok(());
        };
        let offset = transfer.granted;
        let len = len as usize;
        if !(1..=transfer.len - offset).contains(&len) {
            return Err(OUT_OF_TURN);
        }
        transfer.granted += len;
        self.chunks.push_back(GrantedChunk { transfer: number, offset, len, memory });
        Ok(())
    }

    /// Posts no more for a transfer, and gives it up once the bulk layer has finished with its buffer.
    pub(crate) fn abandon(&mut self, number: u64) {
        if let Some(transfer) = self.transfers.get_mut(&number).filter(|transfer| !transfer.is_abandoned) {
            transfer.is_abandoned = true;
            self.abandoned.push(number);
            self.chunks.retain(|chunk| chunk.transfer != number);
        }
    }

    /// Takes the work that has finished. Returns true if there was any.
    pub(crate) fn poll(
        &mut self,
        bulk: &mut dyn Bulk,
        completions: &mut Completions,
        in_flight: &mut InFlight,
    ) -> Result<bool, BulkError> {
        if let Some(error) = bulk.alert() {
            return Err(error);
        }
        let posted_before = self.posted.len();
        if posted_before > 0 {
            bulk.poll(&mut |bounced| self.on_finished(bounced, completions, in_flight))?;
        }
        Ok(self.posted.len() < posted_before)
    }

    fn on_finished(&mut self, bounced: Span<'_>, completions: &mut Completions, in_flight: &mut InFlight) {
        let Some(PostedWork { transfer: number, offset, len, ends_chunk }) = self.posted.pop_front() else {
            return;
        };
        let transfer = self.transfers.get_mut(&number).expect("a transfer outlasts its work");
        transfer.posted -= 1;
        transfer.moved += len;
        let InitiatedTransfer { operation, kind, direction, .. } = *transfer;
        let outgoing = in_flight.operations.outgoing(operation);
        outgoing.request.buffer.write(offset, bounced);
        if transfer.is_abandoned {
            return;
        }
        if transfer.moved < transfer.len {
            if ends_chunk && kind != TransferKind::RmaByKey {
                in_flight.push_bulk(BulkFrame::ChunkDone { transfer: number });
            }
            return;
        }
        self.transfers.remove(&number);
        if kind == TransferKind::RmaByKey {
            return completions
                .transmit_succeeded(in_flight.operations.remove_outgoing(operation).completion);
        }
        if kind == TransferKind::Rma && direction == Direction::Write {
            // As with a write in frames, the target has counted it by the time that it completes here.
            outgoing.request.completion.flags |= Flags::DELIVERY_COMPLETE;
        }
        outgoing.stage = Stage::Finishing;
        in_flight.control.push_back(Control::LastChunkDone { transfer: number, operation });
    }

    /// Posts work for the chunks that have come, as far as there is room. Returns true if there was any.
    pub(crate) fn post(&mut self, bulk: &mut dyn Bulk, in_flight: &mut InFlight) -> bool {
        let mut posted_bytes: usize = self.posted.iter().map(|posted| posted.len).sum();
        let mut has_worked = false;
        while bulk.has_room()
            && posted_bytes < REGISTERED_LIMIT
            && let Some(chunk) = self.chunks.front_mut()
        {
            has_worked = true;
            let GrantedChunk { transfer: number, offset, memory, .. } = *chunk;
            let transfer = self.transfers.get_mut(&number).expect("a chunk has its transfer");
            let work = WorkRequest {
                direction: transfer.direction,
                buffer: &in_flight.operations.outgoing(transfer.operation).request.buffer,
                offset,
                max_len: chunk.len.min(chunk_len(offset)),
                remote: memory,
            };
            let Some(len) = bulk.post(work) else {
                self.abandon(number);
                continue;
            };
            transfer.posted += 1;
            posted_bytes += len;
            self.posted.push_back(PostedWork { transfer: number, offset, len, ends_chunk: len == chunk.len });
            *chunk = GrantedChunk {
                transfer: number,
                offset: offset + len,
                len: chunk.len - len,
                memory: memory.skip(len as u64),
            };
            self.chunks.pop_front_if(|chunk| chunk.len == 0);
        }
        has_worked
    }

    /// Gives up the abandoned transfers whose work has all finished. Returns true if there were any.
    pub(crate) fn give_up_abandoned(&mut self, in_flight: &mut InFlight) -> bool {
        let idle: Vec<u64> =
            self.abandoned.extract_if(.., |number| self.transfers[number].posted == 0).collect();
        for &number in idle.iter().rev() {
            if let Some(transfer) = self.transfers.remove(&number) {
                give_up(number, &transfer, in_flight);
            }
        }
        !idle.is_empty()
    }

    /// Call this only when there is no connection, so that no work is under way.
    pub(crate) fn give_up_all(&mut self, in_flight: &mut InFlight) {
        // Each goes to the front of the requests, so the newest goes first.
        for (number, transfer) in std::mem::take(self).transfers.into_iter().rev() {
            give_up(number, &transfer, in_flight);
        }
    }
}

/// Puts an operation back to where it was before the bulk layer took it.
fn give_up(number: u64, transfer: &InitiatedTransfer, in_flight: &mut InFlight) {
    if transfer.kind != TransferKind::RmaByKey {
        in_flight.push_bulk(BulkFrame::GiveUp { transfer: number });
    }
    let outgoing = in_flight.operations.outgoing(transfer.operation);
    outgoing.avoids_bulk = true;
    if transfer.kind == TransferKind::Message {
        outgoing.stage = Stage::AwaitingCts;
        return;
    }
    // It has passed its own fence already, and goes ahead of any that was posted after it.
    outgoing.request.completion.flags -= Flags::FENCE;
    outgoing.stage = Stage::Queued;
    let behind_started_request = usize::from(in_flight.requests.progress.is_some());
    in_flight.requests.items.insert(behind_started_request, transfer.operation);
}
