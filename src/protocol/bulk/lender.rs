//! The lender in bulk transfers, which registers a send's buffer or a region's range chunk by chunk.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::bulk::{Bulk, Direction, Part, Registration, Usage};
use crate::protocol::headers::RmaHeader;
use crate::protocol::in_flight::InFlight;
use crate::protocol::operations::{OperationId, Operations};
use crate::protocol::regions::Regions;
use crate::transport::frame::Violation;
use crate::transport::secret::SecretTag;

use super::frame::BulkFrame;
use super::limits::{MOST_CHUNKS, MOST_RMA_TRANSFERS, OUT_OF_TURN, RMA_TRANSFER, TOO_MANY};

/// No chunk is added to a window that holds so many bytes.
const ASKED_LIMIT: usize = 16 << 20;
const UNASKED_LIMIT: usize = 8 << 20;

/// What a peer's transfer reads or writes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LentMemory {
    Send(OperationId),
    Region { direction: Direction, header: RmaHeader },
}

/// Why a chunk was lent, which decides the window that it counts for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    /// It was registered already, and the RTS listed it. That costs nothing.
    Listed,
    /// It is the first of a send that may not have been matched.
    Unasked,
    Asked,
}

struct LentChunk {
    end: usize,
    /// Device memory counts for none, since lending it pins nothing more.
    pinned_len: usize,
    reason: Reason,
    /// It is `None` once its region has been closed.
    registration: Option<Registration>,
}

/// One transfer, as its lender sees it.
struct Loan {
    memory: LentMemory,
    len: usize,
    /// The mover has reported so many bytes.
    moved: usize,
    /// On this connection, the next chunk starts here.
    granted: usize,
    /// No chunk on any connection has reached beyond this.
    farthest: usize,
    /// On this connection, the mover has asked for the bytes up to here.
    asked_until: Option<usize>,
    /// The mover has yet to finish with these, which are oldest first.
    chunks: VecDeque<LentChunk>,
    is_declined: bool,
    is_on_device: bool,
}

impl Loan {
    /// Returns the bytes that the chunk adds to its window.
    fn push(&mut self, registration: Registration, reason: Reason) -> usize {
        self.granted += registration.len;
        self.farthest = self.farthest.max(self.granted);
        self.is_on_device = registration.is_on_device;
        let pinned_len = if self.is_on_device { 0 } else { registration.len };
        self.chunks.push_back(LentChunk {
            end: self.granted,
            pinned_len,
            reason,
            registration: Some(registration),
        });
        pinned_len
    }

    fn next_part<'a>(
        &self,
        bulk: &dyn Bulk,
        regions: &'a mut Regions,
        auth_key: SecretTag,
        operations: &'a mut Operations,
    ) -> Option<Part<'a>> {
        let (buffer, start, usage) = match self.memory {
            LentMemory::Send(id) => (&*operations.buffer(id), 0, Usage::Send),
            LentMemory::Region { direction, header } => {
                let access = direction.access();
                let start = regions.open(&header, access, auth_key).ok()?.offset;
                let region = regions.get_mut(header.remote.key, auth_key)?;
                let usage = region.usage(bulk, access)?;
                (&region.memory, start, usage)
            }
        };
        Some(Part { buffer, offset: start + self.granted, end: start + self.len, usage })
    }

    fn count_moved(&mut self, moved: usize, bulk: Option<&dyn Bulk>) {
        let direction = match self.memory {
            LentMemory::Send(_) => Direction::Read,
            LentMemory::Region { direction, .. } => direction,
        };
        if let Some(bulk) = bulk {
            bulk.count_served(direction, moved.saturating_sub(self.moved), self.is_on_device);
        }
        self.moved = self.moved.max(moved);
    }
}

/// The loans that wait for chunks for one reason, and how much has been lent for it.
#[derive(Default)]
struct Window {
    /// They get their chunks in this order.
    waiting: VecDeque<u64>,
    bytes: usize,
    chunks: usize,
}

impl Window {
    fn next(&self, limit: usize) -> Option<u64> {
        self.waiting.front().copied().filter(|_| self.bytes < limit && self.chunks < MOST_CHUNKS)
    }

    fn stop_waiting(&mut self, number: u64) {
        if let Some(position) = self.waiting.iter().position(|&waiting| waiting == number) {
            self.waiting.remove(position);
        }
    }
}

/// Sends that nobody has asked for have a window of their own, so that they cannot hold up those that are matched.
#[derive(Default)]
struct Windows {
    asked: Window,
    unasked: Window,
}

impl Windows {
    fn of(&mut self, reason: Reason) -> Option<&mut Window> {
        match reason {
            Reason::Listed => None,
            Reason::Unasked => Some(&mut self.unasked),
            Reason::Asked => Some(&mut self.asked),
        }
    }

    fn next(&self) -> Option<(u64, Reason)> {
        let asked = self.asked.next(ASKED_LIMIT).map(|number| (number, Reason::Asked));
        asked.or_else(|| Some((self.unasked.next(UNASKED_LIMIT)?, Reason::Unasked)))
    }

    fn stop_waiting(&mut self, number: u64, loan: &Loan) {
        match loan.asked_until {
            Some(end) if loan.granted < end => self.asked.stop_waiting(number),
            None if loan.farthest == 0 => self.unasked.stop_waiting(number),
            _ => {}
        }
    }

    fn release(&mut self, chunk: LentChunk) {
        if let Some(window) = self.of(chunk.reason) {
            window.bytes -= chunk.pinned_len;
            window.chunks -= 1;
        }
    }
}

/// The transfers that one peer makes to and from our memory, by their numbers.
#[derive(Default)]
pub(crate) struct Lender {
    loans: HashMap<u64, Loan>,
    rma_count: usize,
    windows: Windows,
}

impl Lender {
    pub(crate) fn is_empty(&self) -> bool {
        self.loans.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.loans.len()
    }

    fn insert(&mut self, number: u64, memory: LentMemory, len: usize) -> &mut Loan {
        let loan = Loan {
            memory,
            len,
            moved: 0,
            granted: 0,
            farthest: 0,
            asked_until: None,
            chunks: VecDeque::new(),
            is_declined: false,
            is_on_device: false,
        };
        self.loans.entry(number).insert(loan).into_mut()
    }

    /// Lends a send whose RTS has just left, and has `listed` these chunks.
    pub(crate) fn lend_send(
        &mut self,
        send: OperationId,
        len: usize,
        listed: impl Iterator<Item = Registration>,
    ) {
        let loan = self.insert(send.to_wire(), LentMemory::Send(send), len);
        listed.for_each(|registration| _ = loan.push(registration, Reason::Listed));
        if loan.granted == 0 && self.windows.unasked.waiting.len() < MOST_CHUNKS {
            self.windows.unasked.waiting.push_back(send.to_wire());
        }
    }

    /// Begins a peer's read or write. The region is checked at each chunk.
    pub(crate) fn on_rma(
        &mut self,
        number: u64,
        direction: Direction,
        header: RmaHeader,
    ) -> Result<(), Violation> {
        if number & RMA_TRANSFER == 0 || header.len == 0 || self.loans.contains_key(&number) {
            return Err(OUT_OF_TURN);
        }
        self.rma_count += 1;
        self.insert(number, LentMemory::Region { direction, header }, header.len as usize);
        if self.rma_count > MOST_RMA_TRANSFERS { Err(TOO_MANY) } else { Ok(()) }
    }

    /// Takes the mover's request for the keys of `len` bytes at `from`.
    pub(crate) fn on_cts(&mut self, number: u64, from: u64, len: u64) -> Result<(), Violation> {
        // It may have crossed our Decline.
        let Some(loan) = self.loans.get_mut(&number).filter(|loan| !loan.is_declined) else { return Ok(()) };
        let (from, len) = (from as usize, len as usize);
        if loan.asked_until.is_some() || from > loan.farthest || len > loan.len - from {
            return Err(OUT_OF_TURN);
        }
        self.windows.stop_waiting(number, loan);
        // The first chunk may be on its way unasked.
        loan.granted = loan.granted.max(from);
        loan.asked_until = Some(from + len);
        if loan.granted < from + len {
            self.windows.asked.waiting.push_back(number);
        }
        Ok(())
    }

    /// Whether [`Self::grant`] has something to do.
    #[inline]
    pub(crate) fn has_chunks_due(&self) -> bool {
        self.windows.next().is_some()
    }

    /// Sends the chunks that are due, as far as they are registered already, or else registers and sends one. Below
    /// `single_use`, it registers only what can be kept.
    pub(crate) fn grant(
        &mut self,
        bulk: &dyn Bulk,
        single_use: usize,
        regions: &mut Regions,
        auth_key: SecretTag,
        in_flight: &mut InFlight,
    ) {
        let mut has_granted = false;
        while let Some((number, reason)) = self.windows.next() {
            let loan = self.loans.get_mut(&number).expect("a loan stops waiting when it ends");
            let part = loan.next_part(bulk, regions, auth_key, &mut in_flight.operations);
            let found = part.and_then(|part| bulk.find(part));
            let is_slow = found.is_none();
            if is_slow && has_granted {
                // The keys leave first, so that the mover has something to do meanwhile.
                return;
            }
            let registration = found.or_else(|| bulk.register(part?, loan.len >= single_use));
            in_flight.push_notices(bulk);
            let Some(registration) = registration else {
                return self.decline(number, in_flight);
            };
            let (len, memory) = (registration.len, registration.remote);
            in_flight.push_bulk(BulkFrame::Chunk { transfer: number, len: len as u64, memory });
            let pinned_len = loan.push(registration, reason);
            if let Some(window) = self.windows.of(reason) {
                window.bytes += pinned_len;
                window.chunks += 1;
                window.waiting.pop_front_if(|_| loan.asked_until.is_none_or(|end| loan.granted >= end));
            }
            if is_slow {
                return;
            }
            has_granted = true;
        }
    }

    /// Sends no more chunks. Those that are out stay registered until the mover gives up, since work on a missing one
    /// would break the connection.
    pub(crate) fn decline(&mut self, number: u64, in_flight: &mut InFlight) {
        if let Some(loan) = self.loans.get_mut(&number).filter(|loan| !loan.is_declined) {
            loan.is_declined = true;
            self.windows.stop_waiting(number, loan);
            in_flight.push_bulk(BulkFrame::Decline { transfer: number });
        }
    }

    /// Releases the chunks that end within the first `moved` bytes.
    pub(crate) fn on_chunk_done(
        &mut self,
        number: u64,
        moved: u64,
        bulk: &dyn Bulk,
    ) -> Result<(), Violation> {
        // A send may have been withdrawn meanwhile.
        let Some(loan) = self.loans.get_mut(&number) else { return Ok(()) };
        let moved = moved as usize;
        if moved > loan.granted {
            return Err(OUT_OF_TURN);
        }
        loan.count_moved(moved, Some(bulk));
        while let Some(chunk) = loan.chunks.pop_front_if(|chunk| chunk.end <= moved) {
            self.windows.release(chunk);
        }
        Ok(())
    }

    /// Ends a transfer of which `len` bytes have been moved, and returns its memory, unless that was withdrawn.
    pub(crate) fn on_done(
        &mut self,
        number: u64,
        len: u64,
        bulk: Option<&dyn Bulk>,
    ) -> Result<Option<LentMemory>, Violation> {
        let Some(loan) = self.loans.get_mut(&number) else { return Ok(None) };
        let len = len as usize;
        // A peer that was never let into a region must not have a write reported.
        if len > loan.farthest || len < loan.len && matches!(loan.memory, LentMemory::Region { .. }) {
            return Err(OUT_OF_TURN);
        }
        loan.count_moved(len, bulk);
        Ok(self.remove(number))
    }

    /// Ends a transfer, if there is one, and returns its memory.
    pub(crate) fn remove(&mut self, number: u64) -> Option<LentMemory> {
        let loan = self.loans.remove(&number)?;
        self.rma_count -= usize::from(matches!(loan.memory, LentMemory::Region { .. }));
        self.windows.stop_waiting(number, &loan);
        loan.chunks.into_iter().for_each(|chunk| self.windows.release(chunk));
        Some(loan.memory)
    }

    /// Lists transfers in the order of their numbers.
    pub(crate) fn list(&self, is_listed: impl Fn(LentMemory) -> bool) -> Vec<u64> {
        let listed = self.loans.iter().filter(|(_, loan)| is_listed(loan.memory));
        let mut numbers: Vec<u64> = listed.map(|(&number, _)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Whether the mover has keys of a transfer that it may still use.
    pub(crate) fn has_keys_out(&self, number: u64) -> bool {
        self.loans.get(&number).is_some_and(|loan| !loan.chunks.is_empty())
    }

    /// Whether it has such keys to device memory, or else to host memory.
    pub(crate) fn has_keys_out_to(&self, is_on_device: bool) -> bool {
        self.loans.values().any(|loan| loan.is_on_device == is_on_device && !loan.chunks.is_empty())
    }

    /// Lists the transfers to and from a region.
    pub(crate) fn list_in_region(&self, key: u64) -> Vec<u64> {
        self.list(|memory| matches!(memory, LentMemory::Region { header, .. } if header.remote.key == key))
    }

    /// Drops the registrations of a region at once, and tells the peer afterwards.
    pub(crate) fn withdraw_region(&mut self, key: u64, in_flight: &mut InFlight) {
        for number in self.list_in_region(key) {
            for chunk in self.loans.get_mut(&number).into_iter().flat_map(|loan| &mut loan.chunks) {
                chunk.registration = None;
            }
            self.decline(number, in_flight);
        }
    }

    /// Call this once the connection has been destroyed. The loans stand, until the mover asks again or gives up.
    pub(crate) fn on_connection_ended(&mut self) {
        self.windows = Windows::default();
        for loan in self.loans.values_mut() {
            loan.chunks.clear();
            loan.granted = 0;
            loan.asked_until = None;
        }
    }

    /// Gives back the memory of a flood.
    pub(crate) fn shrink(&mut self) {
        self.loans.shrink_to(4 * self.loans.len().max(MOST_CHUNKS));
    }
}
