//! The queues and counters that an endpoint is bound to.

use std::sync::Arc;

use crate::completion::{Completion, CompletionQueue, Counter, Failed, Flags};
use crate::error::Failure;

/// What each of an endpoint's counters counts.
pub const COUNTED_EVENTS: [Flags; 6] =
    [Flags::READ, Flags::WRITE, Flags::RECEIVE, Flags::SEND, Flags::REMOTE_READ, Flags::REMOTE_WRITE];

/// An operation that this endpoint initiated, for as long as it has not completed.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub context: u64,
    pub flags: Flags,
}

impl Ticket {
    const SHOWN: Flags = Flags::MESSAGE
        .union(Flags::TAGGED)
        .union(Flags::RMA)
        .union(Flags::SEND)
        .union(Flags::READ)
        .union(Flags::WRITE);

    #[inline(always)]
    fn completion(self) -> Completion {
        Completion::bare(self.context, self.flags & Self::SHOWN)
    }
}

#[derive(Default)]
pub struct Reports {
    pub transmit_queue: Option<Arc<CompletionQueue>>,
    pub receive_queue: Option<Arc<CompletionQueue>>,
    /// In the order of [`COUNTED_EVENTS`].
    pub counters: [Option<Arc<Counter>>; 6],
}

impl Reports {
    /// `event` holds one of [`COUNTED_EVENTS`], whose bits are adjacent.
    #[inline(always)]
    pub(super) fn count(&self, event: Flags, failed: bool) {
        let index = (event.bits() / Flags::READ.bits()).trailing_zeros() as usize;
        if let Some(Some(counter)) = self.counters.get(index) {
            counter.change(failed, |count| count.wrapping_add(1));
        }
    }

    pub(super) fn counts_remote_access(&self) -> bool {
        matches!(self.counters, [.., Some(_), _] | [.., Some(_)])
    }

    // Each entry is queued before it is counted: whoever sees the count may look for the entry at once.

    #[inline(always)]
    pub(super) fn transmitted(&self, ticket: Ticket) {
        if ticket.flags.contains(Flags::REPORT)
            && let Some(queue) = &self.transmit_queue
        {
            queue.push(ticket.completion());
        }
        self.count(ticket.flags, false);
    }

    pub(super) fn transmit_failed(&self, ticket: Ticket, failure: &Failure) {
        if let Some(queue) = &self.transmit_queue {
            queue.push_failure(Failed {
                completion: ticket.completion(),
                overflow: 0,
                failure: failure.clone(),
            });
        }
        self.count(ticket.flags, true);
    }

    #[inline(always)]
    pub(super) fn queue_received(&self, completion: Completion) {
        if let Some(queue) = &self.receive_queue {
            queue.push(completion);
        }
    }

    pub(super) fn queue_receive_failure(&self, completion: Completion, overflow: u64, failure: Failure) {
        if let Some(queue) = &self.receive_queue {
            queue.push_failure(Failed { completion, overflow, failure });
        }
    }
}
