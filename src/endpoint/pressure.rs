//! When to raise the ceiling of the [`Budget`](super::budget::Budget), by what the application is doing.

use std::time::{Duration, Instant};

use crate::completion::Flags;

use super::matching::ANY_SOURCE;
use super::{Endpoint, Ledger, Resources};

/// The wait for each step while the application may want something of a stopped sender's.
const QUICK_STEP: Duration = Duration::from_millis(10);
/// The same while it waits for something else, which could still depend on that sender by way of a third process.
const SLOW_STEP: Duration = Duration::from_millis(250);

/// How the application has shown that it is waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Poll,
    Peek,
}

impl Endpoint {
    pub(crate) fn has_stopped_senders(&self) -> bool {
        self.ledger.inbox.budget.has_stopped_senders()
    }

    #[inline]
    pub(crate) fn note_presence(&mut self, resources: &mut Resources, presence: Presence) {
        if self.has_stopped_senders() {
            self.consider_raising(resources, presence);
        }
    }

    #[cold]
    fn consider_raising(&mut self, resources: &mut Resources, presence: Presence) {
        let Ledger { inbox, reports, sessions, .. } = &mut self.ledger;
        let waited = inbox.budget.note_poll(Instant::now(), reports.most_unread(), sessions);
        let is_due = inbox.budget.is_later_message_wanted
            || waited >= SLOW_STEP
            || waited >= QUICK_STEP
                && (presence == Presence::Peek || self.may_need_stopped_sender(resources));
        if is_due {
            self.ledger.inbox.budget.raise_ceiling(&mut self.ledger.sessions);
        }
    }

    /// Due about once a second.
    pub(super) fn review_budget(&mut self, resources: &mut Resources) {
        self.ledger.inbox.budget.return_memory_if_drained();
        self.ledger.inbox.budget.is_later_message_wanted =
            self.has_stopped_senders() && self.may_want_later_message(resources);
    }

    /// Due after each review, for what the application may await without ever polling.
    pub(crate) fn admit_unattended(&mut self, resources: &Resources, has_automatic_progress: bool) {
        let Ledger { inbox, sessions, collectives, .. } = &mut self.ledger;
        let awaits_join = collectives.is_joining();
        let may_await_data = inbox.budget.is_later_message_wanted || !resources.regions.is_empty();
        if inbox.budget.has_stopped_senders() && (awaits_join || has_automatic_progress && may_await_data) {
            inbox.budget.raise_ceiling(sessions);
        }
    }

    fn may_need_stopped_sender(&mut self, resources: &mut Resources) -> bool {
        let Ledger { inbox, sessions, collectives, routes, .. } = &self.ledger;
        inbox.budget.has_many_unread()
            || sessions.iter().any(|(_, session)| session.account.is_stopped() && session.backlogged)
            || collectives
                .awaited()
                .filter_map(|member| routes.get(member))
                .any(|peer| sessions.is_stopped(peer))
            || self.may_want_later_message(resources)
    }

    fn may_want_later_message(&mut self, resources: &mut Resources) -> bool {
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
