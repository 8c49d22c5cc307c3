//! The table of the operations that are in flight with one peer.
//!
//! An operation enters the table when it cannot finish at once, and stays in one place until it ends. The channel's
//! queues hold only its [`OperationId`]. So failing, closing and listing are each one loop over the table.
//!
//! Each channel has a table of its own. A peer can then name only its own operations, a death costs nothing for the
//! other peers', and the memory of a flood goes back when its channel falls idle.

use slab::Slab;

use crate::sys::buffer::Buffer;

use super::matching::message::MatchedReceive;
use super::request::Request;

/// An operation's place in its table. It is reused once the operation has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OperationId(u32);

impl OperationId {
    /// Returns the id as an RTS carries it.
    pub(crate) fn to_wire(self) -> u64 {
        self.0.into()
    }

    pub(crate) fn from_wire(word: u64) -> Option<Self> {
        word.try_into().ok().map(Self)
    }
}

/// Something that the application has posted, and that has yet to end.
#[derive(Debug)]
pub(crate) enum Operation {
    Outgoing(Outgoing),
    /// A receive whose payload is still to come.
    Incoming(MatchedReceive),
    /// A send that was withdrawn after its RTS had left. It keeps the id taken, so that a late CTS is refused and not
    /// given another message.
    WithdrawnRts,
}

/// An operation that this endpoint has initiated.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub request: Request,
    pub stage: Stage,
    /// The bulk layer has put it back into the queue so many times.
    pub restarts: u8,
}

/// What an [`Outgoing`] operation waits for, and which queue holds its id meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It is among the requests, and may be partly sent.
    Queued,
    /// Its RTS has left. It is in no queue, since the CTS or the bulk Done names it.
    AwaitingCts,
    /// Its CTS has come, and its payload is among the responses.
    SendingData,
    /// It is a read or a write that the bulk layer is moving.
    Bulk,
    /// It is among those that await a response.
    AwaitingResponse,
    /// Its payload has left. Its last frame has yet to be sent, or to be consumed by the peer.
    Finishing,
}

#[derive(Debug)]
struct Entry {
    /// It rises in the order of entering.
    serial: u64,
    operation: Operation,
}

/// The table. The protocols insert an operation, move it from [`Stage`] to stage in place, and remove it to report it.
#[derive(Debug, Default)]
pub(crate) struct Operations {
    entries: Slab<Entry>,
    next_serial: u64,
    outgoing: usize,
    withdrawn: usize,
}

const WRONG_KIND: &str = "a queue holds the ids of one kind of operation";

impl Operations {
    /// Writes the operation straight into its entry. Passing it to the slab would copy it from the stack, and those
    /// loads wait for the stores of the frame that has just been sent.
    #[inline(always)]
    fn insert(&mut self, operation: Operation) -> OperationId {
        self.next_serial += 1;
        let serial = self.next_serial;
        let (id, placeholder) = self.insert_placeholder();
        std::mem::forget(std::mem::replace(placeholder, Entry { serial, operation }));
        id
    }

    #[inline(never)]
    fn insert_placeholder(&mut self) -> (OperationId, &mut Entry) {
        const PLACEHOLDER: Entry = Entry { serial: 0, operation: Operation::WithdrawnRts };
        let vacant = self.entries.vacant_entry();
        (OperationId(vacant.key() as u32), vacant.insert(PLACEHOLDER))
    }

    #[inline(always)]
    pub(crate) fn insert_outgoing(&mut self, request: Request, stage: Stage) -> OperationId {
        self.outgoing += 1;
        self.insert(Operation::Outgoing(Outgoing { request, stage, restarts: 0 }))
    }

    pub(crate) fn insert_incoming(&mut self, matched: MatchedReceive) -> OperationId {
        self.insert(Operation::Incoming(matched))
    }

    pub(crate) fn get(&self, id: OperationId) -> Option<&Operation> {
        self.entries.get(id.0 as usize).map(|entry| &entry.operation)
    }

    /// Looks up an id that may be stale, or may have come from the peer.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.entries.get_mut(id.0 as usize).map(|entry| &mut entry.operation)
    }

    /// Looks up an id from one of the channel's own queues.
    #[inline(always)]
    pub(crate) fn outgoing(&mut self, id: OperationId) -> &mut Outgoing {
        let Some(Operation::Outgoing(outgoing)) = self.get_mut(id) else { unreachable!("{WRONG_KIND}") };
        outgoing
    }

    /// Looks up an id from one of the channel's own queues.
    #[inline(always)]
    pub(crate) fn incoming(&mut self, id: OperationId) -> &mut MatchedReceive {
        let Some(Operation::Incoming(matched)) = self.get_mut(id) else { unreachable!("{WRONG_KIND}") };
        matched
    }

    /// Returns the memory of an operation that has not been withdrawn.
    #[inline]
    pub(crate) fn buffer(&mut self, id: OperationId) -> &mut Buffer {
        match self.get_mut(id) {
            Some(Operation::Outgoing(outgoing)) => &mut outgoing.request.buffer,
            Some(Operation::Incoming(matched)) => &mut matched.receive.buffer,
            Some(Operation::WithdrawnRts) | None => unreachable!("{WRONG_KIND}"),
        }
    }

    pub(crate) fn contains(&self, id: OperationId) -> bool {
        self.entries.contains(id.0 as usize)
    }

    /// Returns a number that no other operation of this table has had, and that is higher for later ones.
    pub(crate) fn serial(&self, id: OperationId) -> u64 {
        self.entries[id.0 as usize].serial
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: OperationId) -> Operation {
        let operation = self.entries.remove(id.0 as usize).operation;
        match operation {
            Operation::Outgoing(_) => self.outgoing -= 1,
            Operation::Incoming(_) => {}
            Operation::WithdrawnRts => self.withdrawn -= 1,
        }
        operation
    }

    #[inline(always)]
    pub(crate) fn remove_outgoing(&mut self, id: OperationId) -> Request {
        let Operation::Outgoing(outgoing) = self.remove(id) else { unreachable!("{WRONG_KIND}") };
        outgoing.request
    }

    /// Does the same where the request is not needed, which spares copying it out.
    #[inline(always)]
    pub(crate) fn discard_outgoing(&mut self, id: OperationId) {
        self.entries[id.0 as usize].operation = Operation::WithdrawnRts;
        std::mem::forget(self.entries.remove(id.0 as usize));
        self.outgoing -= 1;
    }

    /// Drops a send whose RTS has left, and keeps its id taken.
    pub(crate) fn withdraw_rts(&mut self, id: OperationId) {
        self.entries[id.0 as usize].operation = Operation::WithdrawnRts;
        self.outgoing -= 1;
        self.withdrawn += 1;
    }

    pub(crate) fn count(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn outgoing_count(&self) -> usize {
        self.outgoing
    }

    /// Whether anything in it still has to complete.
    pub(crate) fn has_live(&self) -> bool {
        self.entries.len() > self.withdrawn
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Lists the operations in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (OperationId, &Operation)> {
        self.entries.iter().map(|(index, entry)| (OperationId(index as u32), &entry.operation))
    }

    pub(crate) fn ids_oldest_first(&self) -> Vec<OperationId> {
        let mut ids: Vec<OperationId> = self.iter().map(|(id, _)| id).collect();
        ids.sort_unstable_by_key(|&id| self.serial(id));
        ids
    }
}
