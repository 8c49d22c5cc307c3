//! Tells the [`Budget`](super::budget::Budget) what the application is doing.

use std::time::Instant;

use crate::completion::Flags;

use super::matching::ANY_SOURCE;
use super::{Endpoint, Ledger, Resources};

impl Endpoint {
    pub(crate) fn has_stopped_senders(&self) -> bool {
        self.ledger.inbox.budget.has_stopped_senders()
    }

    /// The application is here, and may be waiting for something that a stopped sender has yet to send.
    #[inline]
    pub(crate) fn note_presence(&mut self) {
        if self.has_stopped_senders() {
            let Ledger { inbox, reports, sessions, .. } = &mut self.ledger;
            inbox.budget.relieve(Instant::now(), reports.most_unread(), sessions);
        }
    }

    /// Due about once a second.
    pub(super) fn review_budget(&mut self, resources: &mut Resources) {
        self.ledger.inbox.budget.return_memory_if_drained();
        self.ledger.inbox.budget.is_later_message_wanted =
            self.has_stopped_senders() && self.may_want_stopped_sender(resources);
    }

    fn may_want_stopped_sender(&mut self, resources: &mut Resources) -> bool {
        let (transport, mut arrivals) = self.split(resources);
        let (posted, outlet) = arrivals.all_posted();
        let is_stopped = |key| transport.find(key).is_some_and(|peer| outlet.sessions.is_stopped(peer));
        // An MPI always has buffers posted for its own messages. Those are untagged, and take any sender.
        let mut patterns = posted.flat_map(|(_, posted)| posted.oldest(posted.count()));
        patterns.any(|(pattern, receive)| match pattern.source {
            ANY_SOURCE => receive.flags.contains(Flags::TAGGED),
            source => is_stopped(source),
        })
    }
}
