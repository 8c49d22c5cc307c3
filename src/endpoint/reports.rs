//! The queues and counters that an endpoint is bound to.

use std::cell::RefCell;
use std::sync::Arc;

use slab::Slab;

use crate::completion::{Address, Completion, CompletionQueue, Counter, Failed, Flags};
use crate::error::Failure;
use crate::transport::name::Name;

use super::addresses::Mirror;

/// What each of an endpoint's counters counts.
pub const COUNTED_EVENTS: [Flags; 6] =
    [Flags::READ, Flags::WRITE, Flags::RECEIVE, Flags::SEND, Flags::REMOTE_READ, Flags::REMOTE_WRITE];

/// A context that nothing is bound to.
pub(super) const NO_CONTEXT_INDEX: u8 = u8::MAX;

/// An operation that this endpoint initiated, for as long as it has not completed.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// With [`Flags::ROUTED`], an index among the routed operations.
    pub context: u64,
    pub flags: Flags,
}

impl Ticket {
    /// For a frame that the endpoint sends of its own accord.
    pub(super) const SILENT: Self = Self { context: 0, flags: Flags::SILENT };
    const SHOWN: Flags = Flags::MESSAGE
        .union(Flags::TAGGED)
        .union(Flags::RMA)
        .union(Flags::ATOMIC)
        .union(Flags::COLLECTIVE)
        .union(Flags::SEND)
        .union(Flags::RECEIVE)
        .union(Flags::READ)
        .union(Flags::WRITE);

    #[inline(always)]
    fn completion(self) -> Completion {
        Completion::bare(self.context, self.flags & Self::SHOWN)
    }
}

/// Where an operation's completion goes. Only the few that do not go the default way pay for this.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// The context of a scalable endpoint that posted it.
    pub context_index: u8,
    /// Deferred work counts on the endpoint only if it asked for a completion.
    pub is_deferred: bool,
    pub counter: Option<Arc<Counter>>,
}

impl Route {
    pub fn is_default(&self) -> bool {
        self.context_index == 0 && !self.is_deferred
    }
}

/// What one context is bound to.
#[derive(Default)]
pub struct Bindings {
    pub transmit_queue: Option<Arc<CompletionQueue>>,
    pub receive_queue: Option<Arc<CompletionQueue>>,
    /// In the order of [`COUNTED_EVENTS`].
    pub counters: [Option<Arc<Counter>>; 6],
}

impl Bindings {
    const NONE: &Self = &Self { transmit_queue: None, receive_queue: None, counters: [const { None }; 6] };

    pub fn is_empty(&self) -> bool {
        self.transmit_queue.is_none()
            && self.receive_queue.is_none()
            && self.counters.iter().all(Option::is_none)
    }

    /// Lets go of what reports on [`Flags::SEND`] or on [`Flags::RECEIVE`], each with the RMA that goes with it.
    pub(super) fn unbind(&mut self, direction: Flags) {
        let transmits = |event: Flags| event.intersects(Flags::SEND | Flags::READ | Flags::WRITE);
        *(if transmits(direction) { &mut self.transmit_queue } else { &mut self.receive_queue }) = None;
        let slots = COUNTED_EVENTS.into_iter().zip(&mut self.counters);
        slots
            .filter(|(event, _)| transmits(*event) == transmits(direction))
            .for_each(|(_, slot)| *slot = None);
    }

    /// `event` holds one of [`COUNTED_EVENTS`], whose bits are adjacent.
    #[inline(always)]
    pub(super) fn count(&self, event: Flags, failed: bool) {
        let index = (event.bits() / Flags::READ.bits()).trailing_zeros() as usize;
        if let Some(Some(counter)) = self.counters.get(index) {
            counter.add_one(failed);
        }
    }

    #[inline(always)]
    pub(super) fn queue_received(&self, completion: Completion) {
        if let Some(queue) = &self.receive_queue {
            queue.push(completion);
        }
    }

    /// The entries in the queue that peers can add to.
    pub(super) fn unread(&self) -> usize {
        self.receive_queue.as_ref().map_or(0, |queue| queue.waiting())
    }

    pub(super) fn queue_receive_failure(&self, failed: Failed) {
        if let Some(queue) = &self.receive_queue {
            queue.push_failure(failed);
        }
    }
}

/// Each entry is queued before it is counted: whoever sees the count may look for the entry at once.
#[derive(Default)]
pub struct Reports {
    pub(super) first: Bindings,
    /// The further contexts of a scalable endpoint.
    others: Vec<Bindings>,
    /// With their real contexts.
    routed: RefCell<Slab<(u64, Route)>>,
    pub(super) mirror: Option<Box<RefCell<Mirror>>>,
}

impl Reports {
    /// For an address vector that other processes change. Each call of `changes` gives the next of all its changes:
    /// a name that was inserted, or else an address that was removed.
    pub fn follow_addresses(
        &mut self,
        changes: impl FnMut() -> Vec<(Option<Name>, Address)> + Send + 'static,
    ) {
        self.mirror = Some(Box::new(Mirror::new(Box::new(changes)).into()));
    }

    #[inline(always)]
    pub(super) fn bindings(&self, context_index: u8) -> &Bindings {
        context_index
            .checked_sub(1)
            .map_or(&self.first, |other| self.others.get(usize::from(other)).unwrap_or(Bindings::NONE))
    }

    pub fn bindings_mut(&mut self, context_index: u8) -> &mut Bindings {
        if self.others.len() < context_index.into() {
            self.others.resize_with(context_index.into(), Bindings::default);
        }
        context_index.checked_sub(1).map_or(&mut self.first, |other| &mut self.others[usize::from(other)])
    }

    pub(super) fn most_unread(&self) -> usize {
        self.others.iter().map(Bindings::unread).fold(self.first.unread(), usize::max)
    }

    /// Whether the application will be able to tell when a send has completed.
    pub(super) fn is_observed(&self, ticket: Ticket) -> bool {
        let mut counted = COUNTED_EVENTS.iter().zip(&self.first.counters);
        ticket.flags.intersects(Flags::REPORT | Flags::ROUTED)
            || counted.any(|(&event, counter)| event == Flags::SEND && counter.is_some())
    }

    pub(super) fn counts_remote_access(&self) -> bool {
        let mut all = std::iter::once(&self.first).chain(&self.others);
        all.any(|bindings| matches!(bindings.counters, [.., Some(_), _] | [.., Some(_)]))
    }

    /// Returns what stands for `ticket` until it is settled.
    pub(super) fn enrol(&self, Ticket { context, flags }: Ticket, route: Route) -> Ticket {
        Ticket {
            context: self.routed.borrow_mut().insert((context, route)) as u64,
            flags: flags | Flags::ROUTED,
        }
    }

    /// Whether the application posted it on this context.
    pub(super) fn is_from(&self, ticket: Ticket, context_index: u8) -> bool {
        !ticket.flags.contains(Flags::SILENT) && self.resolve(ticket, false).1.context_index == context_index
    }

    /// Its outcome will be told to nobody.
    pub(super) fn orphan(&self, ticket: &mut Ticket) {
        self.resolve(*ticket, true);
        *ticket = self.enrol(
            Ticket { context: 0, ..*ticket },
            Route { context_index: NO_CONTEXT_INDEX, ..Route::default() },
        );
    }

    /// What stands for `context` in routed operations.
    pub(super) fn routed_with(&self, context: u64) -> Vec<u64> {
        self.routed
            .borrow()
            .iter()
            .filter(|(_, (real, _))| *real == context)
            .map(|(index, _)| index as u64)
            .collect()
    }

    /// The real context and the route. Unless `is_over`, more completions will follow.
    pub(super) fn resolve(&self, Ticket { context, flags }: Ticket, is_over: bool) -> (u64, Route) {
        let mut routed = self.routed.borrow_mut();
        match flags.contains(Flags::ROUTED) {
            true if is_over => routed.try_remove(context as usize).unwrap_or_default(),
            true => routed.get(context as usize).cloned().unwrap_or_default(),
            false => (context, Route::default()),
        }
    }

    pub(super) fn count_by(&self, flags: Flags, route: &Route, failed: bool) {
        if !route.is_deferred || flags.contains(Flags::REPORT) {
            self.bindings(route.context_index).count(flags, failed);
        }
        route.counter.iter().for_each(|counter| counter.add_one(failed));
    }

    #[inline(always)]
    pub(super) fn transmitted(&self, ticket: Ticket) {
        if ticket.flags.contains(Flags::ROUTED) {
            return self.transmitted_by_route(ticket);
        }
        if ticket.flags.contains(Flags::REPORT)
            && let Some(queue) = &self.first.transmit_queue
        {
            queue.push(ticket.completion());
        }
        self.first.count(ticket.flags, false);
    }

    #[cold]
    fn transmitted_by_route(&self, ticket: Ticket) {
        let (context, route) = self.resolve(ticket, true);
        if let Some(queue) = self
            .bindings(route.context_index)
            .transmit_queue
            .as_ref()
            .filter(|_| ticket.flags.contains(Flags::REPORT))
        {
            queue.push(Ticket { context, ..ticket }.completion());
        }
        self.count_by(ticket.flags, &route, false);
    }

    pub(super) fn transmit_failed(&self, ticket: Ticket, failure: &Failure) {
        if !ticket.flags.contains(Flags::SILENT) {
            let (context, route) = self.resolve(ticket, true);
            self.fail_by(Ticket { context, ..ticket }, route, failure);
        }
    }

    /// For a ticket with its real context.
    pub(crate) fn fail_by(&self, ticket: Ticket, route: Route, failure: &Failure) {
        let Bindings { transmit_queue, receive_queue, .. } = self.bindings(route.context_index);
        if let Some(queue) =
            if ticket.flags.contains(Flags::RECEIVE) { receive_queue } else { transmit_queue }
        {
            queue.push_failure(Failed::new(ticket.completion(), failure.clone()));
        }
        self.count_by(ticket.flags, &route, true);
    }
}
