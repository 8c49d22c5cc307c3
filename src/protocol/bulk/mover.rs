//! The mover of bulk transfers, which posts the reads and writes.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::bulk::{Bulk, BulkError, Direction, RemoteMemory, WorkRequest};
use crate::protocol::headers::RmaHeader;
use crate::protocol::in_flight::{Control, InFlight};
use crate::protocol::operations::{Operation, OperationId, Stage};
use crate::sys::buffer::Run;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::frame::BulkFrame;
use super::limits::{MOST_CHUNKS, MOST_RMA_TRANSFERS, OUT_OF_TURN, RMA_TRANSFER, TOO_MANY};
use super::offers::Chunk;
use super::transfer::{Kind, Local, MOST_RESTARTS, Transfer};
use super::writes::{RemoteRange, Writes};

/// This keeps two rails of 200 Gbit/s busy while a chunk is being registered. Copies between GPUs are a hundred times as
/// fast, so device memory is bounded only by the connection's depth.
const POSTED_LIMIT: usize = 16 << 20;
/// So many of the transfers that wait for a key register their own next chunk meanwhile.
const REGISTERED_AHEAD: usize = 2;
/// Further ones are not listed for that, and register once their key has come.
const MOST_LISTED_AHEAD: usize = 1024;

/// What is left to post of one chunk.
struct GrantedChunk {
    transfer: u64,
    len: usize,
    memory: RemoteMemory,
}

/// A work request that has yet to finish.
struct PostedWork {
    transfer: u64,
    len: usize,
    /// This much of it counts for [`POSTED_LIMIT`].
    host_len: usize,
    ends_chunk: bool,
}

/// What one call has posted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Posted {
    /// The processor has done some work, which the next poll of the connection reports.
    pub has_copied: bool,
    /// A device has been given some.
    pub has_started: bool,
}

/// Our transfers to and from one peer's memory, by their numbers. Their operations stay in the table.
#[derive(Default)]
pub(crate) struct Mover {
    transfers: HashMap<u64, Transfer>,
    rma_count: usize,
    last_rma_number: u64,
    /// These may have to ask for keys once there is a connection.
    unasked: Vec<u64>,
    /// These wait for keys, in the order in which those are likely to come. Some may have got them since.
    awaiting_keys: VecDeque<u64>,
    /// They are posted in this order.
    chunks: VecDeque<GrantedChunk>,
    /// Our memory for the first of those must be registered.
    is_first_chunk_missing: bool,
    /// They finish in this order.
    posted: VecDeque<PostedWork>,
    posted_bytes: usize,
    pub writes: Writes,
}

impl Mover {
    pub(crate) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub(crate) fn has_room_for_rma(&self) -> bool {
        self.rma_count < MOST_RMA_TRANSFERS
    }

    pub(crate) fn contains(&self, number: u64) -> bool {
        self.transfers.contains_key(&number)
    }

    /// Whether there is work to post, or to wait for.
    pub(crate) fn has_work(&self) -> bool {
        !(self.chunks.is_empty() && self.posted.is_empty())
    }

    pub(crate) fn has_work_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Whether some transfer cannot go on until the lender answers.
    pub(crate) fn awaits_lender(&self) -> bool {
        !self.is_empty() && !self.has_work()
    }

    /// Starts to read `len` bytes of a message, of which `offered` lists the start.
    pub(crate) fn start_receive(
        &mut self,
        number: u64,
        receive: OperationId,
        len: usize,
        offered: Vec<Chunk>,
    ) {
        self.start(number, Transfer::new(receive, Kind::Message, Direction::Read, len), offered);
    }

    /// Starts a read or a write. `memory` is given if a region's key covers it.
    pub(crate) fn start_rma(
        &mut self,
        operation: OperationId,
        direction: Direction,
        header: RmaHeader,
        memory: Option<RemoteMemory>,
        in_flight: &mut InFlight,
    ) {
        self.rma_count += 1;
        self.last_rma_number += 1;
        let number = RMA_TRANSFER | self.last_rma_number;
        if direction == Direction::Write {
            let may_be_followed = memory.is_some() && in_flight.operations.outgoing(operation).restarts == 0;
            self.writes.insert(
                number,
                RemoteRange { start: header.remote, len: header.len },
                may_be_followed,
            );
        }
        if memory.is_none() {
            in_flight.push_bulk(BulkFrame::Rma { transfer: number, direction, header });
        }
        let kind = if memory.is_some() { Kind::RmaByKey } else { Kind::Rma };
        let transfer = Transfer::new(operation, kind, direction, header.len as usize);
        self.start(number, transfer, memory.map(|memory| Chunk { len: header.len, memory }));
    }

    fn start(&mut self, number: u64, mut transfer: Transfer, chunks: impl IntoIterator<Item = Chunk>) {
        for chunk in chunks {
            grant(&mut self.chunks, number, &mut transfer, chunk);
        }
        if transfer.granted < transfer.len {
            self.unasked.push(number);
        }
        self.transfers.insert(number, transfer);
    }

    fn remove(&mut self, number: u64) -> Transfer {
        let transfer = self.transfers.remove(&number).expect("the caller has looked");
        self.rma_count -= usize::from(transfer.kind != Kind::Message);
        if transfer.direction == Direction::Write {
            self.writes.remove(number);
        }
        transfer
    }

    pub(crate) fn on_chunk(&mut self, number: u64, chunk: Chunk) -> Result<(), Violation> {
        match self.transfers.get_mut(&number).filter(|transfer| transfer.kind != Kind::RmaByKey) {
            None => return Err(OUT_OF_TURN),
            // There can be those of the offer, and those of the lender's window.
            Some(transfer) if transfer.chunks > 2 * MOST_CHUNKS => return Err(TOO_MANY),
            Some(transfer) => grant(&mut self.chunks, number, transfer, chunk),
        }
        Ok(())
    }

    /// Posts no more for a transfer, and gives it up once the bulk layer has finished with its buffer.
    pub(crate) fn abandon(&mut self, number: u64, in_flight: &mut InFlight) {
        let transfer = self.transfers.get_mut(&number);
        let Some(transfer) = transfer.filter(|transfer| transfer.kind != Kind::RmaByKey) else { return };
        transfer.is_abandoned = true;
        if transfer.has_work_posted() {
            self.drop_chunks(|other| other == number);
        } else {
            self.give_up(vec![number], in_flight);
        }
    }

    fn drop_chunks(&mut self, is_dropped: impl Fn(u64) -> bool) {
        self.chunks.retain(|chunk| !is_dropped(chunk.transfer));
        self.is_first_chunk_missing = false;
    }

    /// Asks for the keys that are missing. There must be a connection.
    pub(crate) fn ask(&mut self, in_flight: &mut InFlight) {
        for number in self.unasked.drain(..) {
            if let Some(transfer) = self.transfers.get_mut(&number)
                && transfer.granted < transfer.len
                && !std::mem::replace(&mut transfer.has_asked, true)
            {
                let (from, len) = (transfer.granted as u64, (transfer.len - transfer.granted) as u64);
                in_flight.push_bulk(BulkFrame::Cts { transfer: number, from, len });
                if self.awaiting_keys.len() < MOST_LISTED_AHEAD {
                    self.awaiting_keys.push_back(number);
                }
            }
        }
    }

    /// Takes the work that has finished, and gives `complete` each operation that ends with it. Returns true if there
    /// was any work.
    pub(crate) fn poll(
        &mut self,
        bulk: &mut dyn Bulk,
        in_flight: &mut InFlight,
        mut complete: impl FnMut(Operation),
    ) -> (bool, Result<(), BulkError>) {
        let posted_before = self.posted.len();
        if posted_before == 0 {
            return (false, Ok(()));
        }
        let outcome = bulk.poll(&mut |bounced| {
            if let Some(operation) = self.on_finished(bounced, in_flight) {
                complete(in_flight.operations.remove(operation));
            }
        });
        (self.posted.len() < posted_before, outcome)
    }

    /// Returns the operation, if that has succeeded with this work.
    fn on_finished(&mut self, bounced: Span<'_>, in_flight: &mut InFlight) -> Option<OperationId> {
        let PostedWork { transfer: number, len, host_len, ends_chunk } = self.posted.pop_front()?;
        self.posted_bytes -= host_len;
        let transfer = self.transfers.get_mut(&number).expect("a transfer outlasts its work");
        if !bounced.is_empty() {
            in_flight.operations.buffer(transfer.operation).write(transfer.moved, bounced);
        }
        transfer.moved += len;
        transfer.restarts = 0;
        if transfer.is_abandoned {
            if !transfer.has_work_posted() {
                self.give_up(vec![number], in_flight);
            }
            return None;
        }
        if transfer.moved < transfer.len {
            if ends_chunk && transfer.has_asked {
                in_flight.push_bulk(BulkFrame::ChunkDone { transfer: number, moved: transfer.moved as u64 });
            }
            return None;
        }
        let Transfer { operation, kind, direction, len, .. } = self.remove(number);
        let len = len as u64;
        match (kind, direction) {
            (Kind::RmaByKey, _) => {}
            (Kind::Message, _) | (Kind::Rma, Direction::Read) => {
                in_flight.push_bulk(BulkFrame::Done { transfer: number, len })
            }
            (Kind::Rma, Direction::Write) => {
                // As with a write in frames, the target has counted it by the time that it completes here.
                in_flight.operations.outgoing(operation).stage = Stage::Finishing;
                in_flight.control.push_back(Control::WriteDone { transfer: number, operation, len });
                return None;
            }
        }
        Some(operation)
    }

    /// Posts work for the chunks that have come, as far as there is room and our own memory is ready. Work that the
    /// processor does itself waits unless `may_copy`.
    pub(crate) fn post(
        &mut self,
        bulk: &mut dyn Bulk,
        in_flight: &mut InFlight,
        may_copy: bool,
    ) -> Result<Posted, BulkError> {
        let mut posted = Posted::default();
        while let Some(chunk) = self.chunks.front_mut() {
            let number = chunk.transfer;
            let transfer = self.transfers.get_mut(&number).expect("a chunk has its transfer");
            if !bulk.can_move(in_flight.operations.buffer(transfer.operation), chunk.memory) {
                if transfer.kind == Kind::RmaByKey {
                    return Err(BulkError::Unusable);
                }
                self.abandon(number, in_flight);
                continue;
            }
            let is_copy = bulk.uses_processor(chunk.memory);
            if is_copy && !may_copy {
                break;
            }
            transfer.find_local(bulk, &mut in_flight.operations);
            let Local::Ready { end, ref registration } = transfer.local else {
                self.is_first_chunk_missing = true;
                break;
            };
            if self.posted_bytes >= POSTED_LIMIT {
                break;
            }
            let run = in_flight.operations.buffer(transfer.operation).place_at(transfer.posted);
            let work = WorkRequest {
                direction: transfer.direction,
                local: run.take(chunk.len.min(end - transfer.posted)),
                registration: registration.as_ref(),
                remote: chunk.memory,
            };
            let Some(len) = bulk.post(work)? else { break };
            if transfer.kind == Kind::RmaByKey && transfer.posted + len == transfer.len {
                bulk.count_operation_by_key();
            }
            posted.has_copied |= is_copy;
            posted.has_started |= !is_copy;
            transfer.posted += len;
            chunk.len -= len;
            chunk.memory = chunk.memory.skip(len as u64);
            let host_len = if matches!(run, Run::Host(_)) { len } else { 0 };
            self.posted_bytes += host_len;
            self.posted.push_back(PostedWork { transfer: number, len, host_len, ends_chunk: chunk.len == 0 });
            if self.chunks.pop_front_if(|chunk| chunk.len == 0).is_some() {
                transfer.chunks -= 1;
            }
            if transfer.posted == end {
                transfer.local = Local::Unknown;
                if transfer.awaits_key() && self.awaiting_keys.len() < MOST_LISTED_AHEAD {
                    self.awaiting_keys.push_front(number);
                }
            }
        }
        let has_key = |number: &mut u64| !self.transfers.get(number).is_some_and(Transfer::awaits_key);
        while self.awaiting_keys.pop_front_if(has_key).is_some() {}
        Ok(posted)
    }

    /// Returns the transfer whose own memory is to be registered next.
    #[inline]
    pub(crate) fn next_to_register(&self) -> Option<u64> {
        if self.is_first_chunk_missing {
            return self.chunks.front().map(|chunk| chunk.transfer);
        }
        let is_unready =
            |transfer: &Transfer| transfer.awaits_key() && !matches!(transfer.local, Local::Ready { .. });
        let mut first = self.awaiting_keys.iter().copied().take(REGISTERED_AHEAD);
        first.find(|number| self.transfers.get(number).is_some_and(is_unready))
    }

    /// Registers one chunk of our own memory, if one is due. Below `single_use`, only where that can be kept.
    pub(crate) fn register(&mut self, bulk: &dyn Bulk, single_use: usize, in_flight: &mut InFlight) {
        let Some(number) = self.next_to_register() else { return };
        let Some(transfer) = self.transfers.get_mut(&number) else { return };
        transfer.register_local(bulk, single_use, &mut in_flight.operations);
        self.is_first_chunk_missing = false;
        if matches!(transfer.local, Local::Missing) {
            self.abandon(number, in_flight);
        }
    }

    /// Lists transfers, with reads and writes in the order of posting.
    pub(super) fn list(&self, is_listed: impl Fn(&Transfer) -> bool) -> Vec<u64> {
        let listed = self.transfers.iter().filter(|(_, transfer)| is_listed(transfer));
        let mut numbers: Vec<u64> = listed.map(|(&number, _)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Gives up transfers that have no work posted. The numbers must be sorted.
    pub(crate) fn give_up(&mut self, numbers: Vec<u64>, in_flight: &mut InFlight) {
        self.drop_chunks(|number| numbers.binary_search(&number).is_ok());
        // Each goes to the front of the requests, so the newest goes first.
        for &number in numbers.iter().rev() {
            self.remove(number).give_up(number, in_flight);
        }
        if self.transfers.is_empty() {
            self.unasked.clear();
        }
    }

    /// Call this once the connection has been destroyed. What can resume asks again on the next.
    pub(crate) fn on_connection_ended(&mut self, in_flight: &mut InFlight) {
        self.drop_chunks(|_| true);
        self.posted.clear();
        self.posted_bytes = 0;
        self.awaiting_keys.clear();
        self.transfers.values_mut().for_each(Transfer::rewind);
        let cannot_resume = |transfer: &Transfer| {
            transfer.kind == Kind::RmaByKey || transfer.is_abandoned || transfer.restarts == MOST_RESTARTS
        };
        self.give_up(self.list(cannot_resume), in_flight);
        self.unasked = self.list(|_| true);
    }

    /// Gives back the memory of a flood.
    pub(crate) fn shrink(&mut self) {
        self.transfers.shrink_to(4 * self.transfers.len().max(MOST_CHUNKS));
        self.chunks.shrink_to(4 * self.chunks.len().max(MOST_CHUNKS));
    }
}

/// Queues as much of a chunk as the transfer needs, which is less if a receive is too short for its message.
fn grant(chunks: &mut VecDeque<GrantedChunk>, number: u64, transfer: &mut Transfer, chunk: Chunk) {
    let len = chunk.len.min((transfer.len - transfer.granted) as u64) as usize;
    if len > 0 && !transfer.is_abandoned {
        transfer.granted += len;
        transfer.chunks += 1;
        chunks.push_back(GrantedChunk { transfer: number, len, memory: chunk.memory });
    }
}
