//! The target of bulk transfers, which registers a receive's buffer or a region's range chunk by chunk.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::bulk::{Access, Bulk, Direction, Registration};
use crate::protocol::frame::{BulkFrame, RmaHeader};
use crate::protocol::in_flight::InFlight;
use crate::protocol::operations::OperationId;
use crate::protocol::regions::Regions;
use crate::transport::frame::Violation;
use crate::transport::secret::SecretTag;

use super::chunks::{OUT_OF_TURN, REGISTERED_LIMIT, chunk_len};

/// It bounds the registrations that a buffer of many short pieces could take.
const MOST_CHUNKS: usize = 32;

/// What a peer's transfer reads or writes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TargetMemory {
    Receive(OperationId),
    Region { direction: Direction, header: RmaHeader },
}

struct RegisteredChunk {
    len: usize,
    /// It is `None` once its region or receive context has been closed.
    registration: Option<Arc<dyn Registration>>,
}

struct ServedTransfer {
    number: u64,
    memory: TargetMemory,
    len: usize,
    /// Chunks have been sent for so many bytes.
    granted: usize,
    /// The initiator has yet to finish with these, which are oldest first.
    chunks: VecDeque<RegisteredChunk>,
    is_declined: bool,
}

impl ServedTransfer {
    fn register_next(
        &self,
        bulk: &dyn Bulk,
        regions: &mut Regions,
        auth_key: SecretTag,
        in_flight: &mut InFlight,
    ) -> Option<Arc<dyn Registration>> {
        let max_len = chunk_len(self.granted).min(self.len - self.granted);
        match self.memory {
            TargetMemory::Receive(id) => bulk.register(
                &in_flight.operations.incoming(id).receive.buffer,
                self.granted,
                max_len,
                Access::WRITE,
            ),
            TargetMemory::Region { direction, header } => {
                let range = regions.open(&header, direction.access(), auth_key).ok()?;
                bulk.register(range.memory, range.offset + self.granted, max_len, direction.access())
            }
        }
    }

    /// Its chunks stay registered until the initiator gives up, since work on a missing one would break the connection.
    fn decline(&mut self, in_flight: &mut InFlight) {
        if !std::mem::replace(&mut self.is_declined, true) {
            in_flight.push_bulk(BulkFrame::Decline { transfer: self.number });
        }
    }
}

/// The transfers that one peer makes to and from our memory.
#[derive(Default)]
pub(crate) struct Target {
    /// They get their chunks in this order.
    transfers: VecDeque<ServedTransfer>,
    registered_bytes: usize,
    registered_chunks: usize,
}

impl Target {
    pub(crate) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub(crate) fn count(&self) -> usize {
        self.transfers.len()
    }

    pub(crate) fn begin(&mut self, number: u64, memory: TargetMemory, len: usize) {
        let chunks = VecDeque::new();
        self.transfers.push_back(ServedTransfer {
            number,
            memory,
            len,
            granted: 0,
            chunks,
            is_declined: false,
        });
    }

    /// Declines the transfer that has just begun. Its initiator gets the reason by asking again in frames.
    pub(crate) fn decline_last(&mut self, in_flight: &mut InFlight) {
        if let Some(transfer) = self.transfers.back_mut() {
            transfer.decline(in_flight);
        }
    }

    /// Registers chunks, and tells the initiator of them, as far as the limits allow.
    pub(crate) fn grant_chunks(
        &mut self,
        bulk: &dyn Bulk,
        regions: &mut Regions,
        auth_key: SecretTag,
        in_flight: &mut InFlight,
    ) {
        for transfer in &mut self.transfers {
            while !transfer.is_declined && transfer.granted < transfer.len {
                if self.registered_bytes + chunk_len(transfer.granted) > REGISTERED_LIMIT
                    || self.registered_chunks == MOST_CHUNKS
                {
                    return;
                }
                let Some(registration) = transfer.register_next(bulk, regions, auth_key, in_flight) else {
                    transfer.decline(in_flight);
                    break;
                };
                let len = registration.size();
                let memory = registration.remote_memory();
                in_flight.push_bulk(BulkFrame::Chunk { transfer: transfer.number, len: len as u64, memory });
                transfer.chunks.push_back(RegisteredChunk { len, registration: Some(registration) });
                transfer.granted += len;
                self.registered_bytes += len;
                self.registered_chunks += 1;
            }
        }
    }

    fn position(&self, number: u64) -> Result<usize, Violation> {
        self.transfers.iter().position(|transfer| transfer.number == number).ok_or(OUT_OF_TURN)
    }

    /// Releases a transfer's oldest chunk. Returns the transfer's memory if that was its last.
    pub(crate) fn on_chunk_done(&mut self, number: u64) -> Result<Option<TargetMemory>, Violation> {
        let position = self.position(number)?;
        let transfer = &mut self.transfers[position];
        let chunk = transfer.chunks.pop_front().ok_or(OUT_OF_TURN)?;
        self.registered_bytes -= chunk.len;
        self.registered_chunks -= 1;
        if let Some(registration) = chunk.registration {
            registration.count_transfer(match transfer.memory {
                TargetMemory::Receive(_) => Direction::Write,
                TargetMemory::Region { direction, .. } => direction,
            });
        }
        if transfer.granted < transfer.len || !transfer.chunks.is_empty() {
            return Ok(None);
        }
        Ok(self.transfers.remove(position).map(|transfer| transfer.memory))
    }

    /// Ends a transfer that its initiator has given up, and returns its memory.
    pub(crate) fn on_give_up(&mut self, number: u64) -> Result<TargetMemory, Violation> {
        let transfer = self.transfers.remove(self.position(number)?).ok_or(OUT_OF_TURN)?;
        self.registered_bytes -= transfer.chunks.iter().map(|chunk| chunk.len).sum::<usize>();
        self.registered_chunks -= transfer.chunks.len();
        Ok(transfer.memory)
    }

    /// Ends the peer's access to some memory at once, and tells it afterwards.
    pub(crate) fn withdraw(&mut self, is_withdrawn: impl Fn(TargetMemory) -> bool, in_flight: &mut InFlight) {
        for transfer in self.transfers.iter_mut().filter(|transfer| is_withdrawn(transfer.memory)) {
            for chunk in &mut transfer.chunks {
                chunk.registration = None;
            }
            transfer.decline(in_flight);
        }
    }
}
