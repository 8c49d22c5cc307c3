//! Posting, peeking, claiming and cancelling receives.

use crate::completion::{Address, Completion, Failed, Flags, NO_ADDRESS};
use crate::error::{Error, Failure, Fault, Result};

use super::addresses::unknown;
use super::inbox::Receive;
use super::matching::{ANY_SOURCE, Pattern, Posted};
use super::outlet::Outlet;
use super::pressure::Presence;
use super::reports::{Route, Ticket};
use super::{Endpoint, Resources};

/// Which messages a receive or a peek is for.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// [`NO_ADDRESS`] for any.
    pub from: Address,
    pub tag: u64,
    pub ignore: u64,
    /// The receive context of a scalable endpoint.
    pub context_index: u8,
}

impl Endpoint {
    /// The usual case of [`Self::checked_pattern`], which needs no call and so spills no register. Only a socket address
    /// can have an alias.
    #[inline(always)]
    fn plain_pattern(&self, resources: &Resources, filter: Filter) -> Option<Pattern> {
        let source = match filter.from {
            NO_ADDRESS => ANY_SOURCE,
            from => self.name_at(resources, from)?.plain_key()?,
        };
        Some(Pattern { source, tag: filter.tag, ignore: filter.ignore })
    }

    pub(super) fn checked_pattern(&self, resources: &Resources, filter: Filter) -> Result<Pattern> {
        let source = if filter.from == NO_ADDRESS {
            ANY_SOURCE
        } else {
            let (from, _) = self.split_address(resources, filter.from);
            self.ledger.routes.canonical(self.name_at(resources, from).ok_or_else(|| unknown(from))?.key())
        };
        Ok(Pattern { source, tag: filter.tag, ignore: filter.ignore })
    }

    /// The usual case of [`Self::receive_by`], in which no message waits. False if it is not that, and nothing was done.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        resources: &Resources,
        filter: Filter,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        let Some(pattern) = self.plain_pattern(resources, filter) else { return false };
        let queues = self.ledger.inbox.queues(0, flags);
        queues.unexpected.is_empty()
            && !flags.intersects(Flags::MULTI_RECEIVE | Flags::ROUTED)
            && queues.posted.push_if_room(pattern, receive)
    }

    pub fn receive_by(
        &mut self,
        resources: &mut Resources,
        filter: Filter,
        mut receive: Receive,
        route: Route,
    ) -> Result<()> {
        let pattern = self.checked_pattern(resources, filter)?;
        if route.is_deferred {
            let Ticket { context, flags } =
                self.ledger.reports.enrol(Ticket { context: receive.context, flags: receive.flags }, route);
            (receive.context, receive.flags) = (context, flags);
        }
        resources.shares.enter(&mut receive);
        let (_, mut arrivals) = self.split(resources);
        arrivals.inbox.post(filter.context_index, pattern, receive, &mut arrivals.outlet);
        // A pull should not wait for the next poll.
        if self.ledger.sessions.any_active() {
            self.advance_active(resources);
        }
        Ok(())
    }

    /// Reports the first message that matches, or that there is none. With [`Flags::DISCARD`] the message is dropped;
    /// with `claim` it is kept for [`Self::receive_claimed`].
    pub fn peek(
        &mut self,
        resources: &mut Resources,
        filter: Filter,
        receive: Receive,
        claim: bool,
    ) -> Result<()> {
        let pattern = self.checked_pattern(resources, filter)?;
        if claim && self.ledger.inbox.claimed.contains_key(&receive.context) {
            return Err(Error::Invalid("this context already holds a claimed message".to_owned()));
        }
        self.note_presence(resources, Presence::Peek);
        self.progress(resources);
        let (transport, mut arrivals) = self.split(resources);
        let unexpected = &mut arrivals.inbox.queues(filter.context_index, receive.flags).unexpected;
        let Some(place) = unexpected.find(&pattern) else {
            let departure = arrivals
                .outlet
                .routes
                .departed
                .get_mut(&pattern.source)
                .filter(|gone| gone.is_failure() && transport.find(pattern.source).is_none());
            let none = || Failure::new(Fault::NoMessage, "no message matches");
            let failure = departure.map_or_else(none, |departure| departure.blame().clone());
            let completion = Completion::bare(receive.context, Flags::TAGGED | Flags::RECEIVE);
            let failed = Failed::new(Completion { tag: filter.tag, ..completion }, failure);
            arrivals.outlet.reports.bindings(filter.context_index).queue_receive_failure(failed);
            return Ok(());
        };
        let envelope = unexpected.get(place).envelope;
        if receive.flags.contains(Flags::DISCARD) {
            let held = unexpected.remove(place);
            arrivals.inbox.deliver_held(receive, held, &mut arrivals.outlet);
            self.advance_active(resources);
            return Ok(());
        }
        if claim {
            let held = unexpected.remove(place);
            arrivals.inbox.claimed.insert(receive.context, held);
        }
        arrivals
            .outlet
            .reports
            .bindings(filter.context_index)
            .queue_received(arrivals.outlet.completion(&receive, &envelope));
        Ok(())
    }

    pub fn receive_claimed(&mut self, resources: &mut Resources, receive: Receive) -> Result<()> {
        let unclaimed = || Error::Invalid("no message was claimed with this context".to_owned());
        let held = self.ledger.inbox.claimed.remove(&receive.context).ok_or_else(unclaimed)?;
        let (_, mut arrivals) = self.split(resources);
        arrivals.inbox.deliver_held(receive, held, &mut arrivals.outlet);
        self.advance_active(resources);
        Ok(())
    }

    /// Whether a peek would find a message, without polling.
    pub fn holds(&mut self, resources: &Resources, filter: Filter) -> bool {
        let pattern = self.checked_pattern(resources, filter).ok();
        pattern
            .and_then(|pattern| {
                self.ledger.inbox.queues(filter.context_index, Flags::TAGGED).unexpected.find(&pattern)
            })
            .is_some()
    }

    pub fn has_claimed(&self, context: u64) -> bool {
        self.ledger.inbox.claimed.contains_key(&context)
    }

    /// Cancels one receive with this context that no message has matched, if there is one.
    pub fn cancel(&mut self, resources: &mut Resources, context: u64) {
        let (_, arrivals) = self.split(resources);
        cancel_among(arrivals.inbox.all_posted(), context, &arrivals.outlet);
    }
}

pub(super) fn cancel_among<'a>(
    mut queues: impl Iterator<Item = (u8, &'a mut Posted<Receive>)>,
    context: u64,
    outlet: &Outlet<'_>,
) {
    let routed = outlet.reports.routed_with(context).into_iter().map(|index| (index, true));
    let keys: Vec<_> = routed.chain([(context, false)]).collect();
    let found = queues.find_map(|(context_index, posted)| {
        keys.iter()
            .find_map(|&key| posted.find_context(key))
            .map(|place| (context_index, posted.remove(place)))
    });
    if let Some((context_index, receive)) = found {
        outlet.fail_unmatched(receive, context_index, Failure::new(Fault::Canceled, "cancelled"));
    }
}
