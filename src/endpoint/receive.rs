//! Posting, peeking, claiming and cancelling receives.

use crate::completion::{Address, Completion, Flags, NO_ADDRESS};
use crate::error::{Error, Failure, Fault, Result};

use super::addresses::unknown;
use super::inbox::Receive;
use super::matching::{ANY_SOURCE, Pattern};
use super::{Endpoint, Resources};

/// Which messages a receive or a peek is for.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// [`NO_ADDRESS`] for any.
    pub from: Address,
    pub tag: u64,
    pub ignore: u64,
}

impl Endpoint {
    #[inline(always)]
    fn pattern(&self, resources: &Resources, Filter { from, tag, ignore }: Filter) -> Option<Pattern> {
        let source = if from == NO_ADDRESS {
            ANY_SOURCE
        } else {
            self.ledger.routes.canonical(self.name_at(resources, from)?.key())
        };
        Some(Pattern { source, tag, ignore })
    }

    /// The usual case of [`Self::receive`], in which no message waits. False if it is not that, and nothing was done.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        resources: &Resources,
        filter: Filter,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        let Some(pattern) = self.pattern(resources, filter) else { return false };
        let queues = self.ledger.inbox.queues(flags);
        queues.unexpected.is_empty()
            && !flags.contains(Flags::MULTI_RECEIVE)
            && queues.posted.push_if_room(pattern, receive)
    }

    pub fn receive(&mut self, resources: &mut Resources, filter: Filter, receive: Receive) -> Result<()> {
        let pattern = self.pattern(resources, filter).ok_or_else(|| unknown(filter.from))?;
        let (_, mut arrivals) = self.split(resources);
        arrivals.inbox.post(pattern, receive, &mut arrivals.outlet);
        // A pull should not wait for the next poll.
        self.advance_active(resources);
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
        let pattern = self.pattern(resources, filter).ok_or_else(|| unknown(filter.from))?;
        if claim && self.ledger.inbox.claimed.contains_key(&receive.context) {
            return Err(Error::Invalid("this context already holds a claimed message".to_owned()));
        }
        self.progress(resources);
        let (transport, mut arrivals) = self.split(resources);
        let unexpected = &mut arrivals.inbox.queues(receive.flags).unexpected;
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
            arrivals.outlet.reports.queue_receive_failure(
                Completion { tag: filter.tag, ..completion },
                0,
                failure,
            );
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
        arrivals.outlet.reports.queue_received(arrivals.inbox.completion(
            &receive,
            &envelope,
            &arrivals.outlet,
        ));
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

    /// Cancels one receive with this context that no message has matched, if there is one.
    pub fn cancel(&mut self, resources: &mut Resources, context: u64) {
        let (_, arrivals) = self.split(resources);
        let mut queues = arrivals.inbox.queues.iter_mut();
        if let Some(receive) =
            queues.find_map(|q| q.posted.find_context(context).map(|place| q.posted.remove(place)))
        {
            arrivals.inbox.fail(receive, None, Failure::new(Fault::Canceled, "cancelled"), &arrivals.outlet);
        }
    }
}
