//! The queues and counters that an endpoint is bound to, and reporting to them.

use std::sync::Arc;

use slab::Slab;

use crate::completion::{Completion, CompletionQueue, Counter, Failed, Flags, Outcome};
use crate::error::{Error, Failure, Result};

use super::limits::ContextIndex;
use super::request::CompletionInfo;

/// An endpoint has a counter for each of these. Their bits are adjacent, so an event's bit gives its index.
const COUNTED_EVENTS: [Flags; 6] =
    [Flags::READ, Flags::WRITE, Flags::RECEIVE, Flags::SEND, Flags::REMOTE_READ, Flags::REMOTE_WRITE];

/// Nothing is bound to this context, so what is reported to it is dropped.
pub(super) const NO_CONTEXT_INDEX: ContextIndex = ContextIndex::MAX;

/// The two halves of an endpoint, each of which has its own queue and contexts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Transmit,
    Receive,
}

impl Side {
    /// RMA belongs to the transmit side of its initiator, and to the receive side of its target.
    fn of(event: Flags) -> Self {
        if event.intersects(Flags::SEND | Flags::READ | Flags::WRITE) {
            Self::Transmit
        } else {
            Self::Receive
        }
    }
}

/// Where a completion goes, if not to the first context. Only the few operations that have one pay for it.
#[derive(Clone, Debug, Default)]
pub struct Redirect {
    /// The connection, or the context of a scalable endpoint, that posted the operation.
    pub context_index: ContextIndex,
    /// Deferred work counts on the endpoint only if it asked for a completion.
    pub is_deferred: bool,
    /// Deferred work can have a counter of its own.
    pub counter: Option<Arc<Counter>>,
}

impl Redirect {
    pub(crate) fn is_needed(&self) -> bool {
        self.context_index != 0 || self.is_deferred
    }
}

/// An operation's context as the application gave it, and where its completion goes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resolved {
    pub context: u64,
    pub redirect: Redirect,
}

pub(super) fn bind_once<T>(slot: &mut Option<T>, value: T) -> Result<()> {
    if slot.is_some() {
        return Err(Error::Invalid("the endpoint is already bound to such an object".to_owned()));
    }
    *slot = Some(value);
    Ok(())
}

/// What one context is bound to.
#[derive(Default)]
pub(crate) struct Bindings {
    transmit_queue: Option<Arc<CompletionQueue>>,
    receive_queue: Option<Arc<CompletionQueue>>,
    /// They are in the order of [`COUNTED_EVENTS`].
    counters: [Option<Arc<Counter>>; 6],
}

impl Bindings {
    const NONE: &Self = &Self { transmit_queue: None, receive_queue: None, counters: [const { None }; 6] };

    pub(crate) fn is_empty(&self) -> bool {
        self.transmit_queue.is_none()
            && self.receive_queue.is_none()
            && self.counters.iter().all(Option::is_none)
    }

    fn queue_slot(&mut self, side: Side) -> &mut Option<Arc<CompletionQueue>> {
        match side {
            Side::Transmit => &mut self.transmit_queue,
            Side::Receive => &mut self.receive_queue,
        }
    }

    pub(crate) fn bind_queue(&mut self, side: Side, queue: Arc<CompletionQueue>) -> Result<()> {
        bind_once(self.queue_slot(side), queue)
    }

    pub(crate) fn bind_counter(&mut self, events: Flags, counter: &Arc<Counter>) -> Result<()> {
        for (event, slot) in COUNTED_EVENTS.into_iter().zip(&mut self.counters) {
            if events.contains(event) {
                bind_once(slot, counter.clone())?;
            }
        }
        Ok(())
    }

    pub(crate) fn unbind(&mut self, side: Side) {
        *self.queue_slot(side) = None;
        for (event, slot) in COUNTED_EVENTS.into_iter().zip(&mut self.counters) {
            if Side::of(event) == side {
                *slot = None;
            }
        }
    }

    /// Returns the counter for the first of the [`COUNTED_EVENTS`] that `flags` has.
    #[inline(always)]
    fn counter(&self, flags: Flags) -> Option<&Counter> {
        let index = (flags.bits() / Flags::READ.bits()).trailing_zeros() as usize;
        self.counters.get(index)?.as_deref()
    }

    #[inline(always)]
    pub(crate) fn count(&self, flags: Flags, outcome: Outcome) {
        if let Some(counter) = self.counter(flags) {
            counter.add_one(outcome);
        }
    }

    #[inline(always)]
    fn push_transmitted(&self, completion: CompletionInfo) {
        if completion.flags.contains(Flags::REPORT)
            && let Some(queue) = &self.transmit_queue
        {
            queue.push(bare_entry(completion));
        }
    }

    /// Reports and counts a transmit operation that has succeeded.
    #[inline(always)]
    pub(crate) fn transmitted(&self, completion: CompletionInfo) {
        self.push_transmitted(completion);
        self.count(completion.flags, Outcome::Success);
    }

    #[inline(always)]
    pub(crate) fn push_received(&self, completion: Completion) {
        if let Some(queue) = &self.receive_queue {
            queue.push(completion);
        }
    }

    pub(crate) fn push_failure(&self, side: Side, failed: Failed) {
        let queue = if side == Side::Transmit { &self.transmit_queue } else { &self.receive_queue };
        if let Some(queue) = queue {
            queue.push_failure(failed);
        }
    }

    /// Returns the length of the queue that peers can add to.
    pub(crate) fn unread(&self) -> usize {
        self.receive_queue.as_ref().map_or(0, |queue| queue.waiting())
    }
}

/// Returns the entry of an operation that has no message to tell of.
#[inline(always)]
fn bare_entry(completion: CompletionInfo) -> Completion {
    const SHOWN: Flags = Flags::MESSAGE
        .union(Flags::TAGGED)
        .union(Flags::RMA)
        .union(Flags::ATOMIC)
        .union(Flags::COLLECTIVE)
        .union(Flags::SEND)
        .union(Flags::RECEIVE)
        .union(Flags::READ)
        .union(Flags::WRITE);
    Completion::bare(completion.context, completion.flags & SHOWN)
}

/// The bindings of all the contexts of one endpoint, and the redirects of its operations.
///
/// Each entry is queued before it is counted, since whoever sees the count may look for the entry at once.
#[derive(Default)]
pub(crate) struct Completions {
    pub first_context: Bindings,
    /// Only a scalable endpoint and a hub of connections have these.
    other_contexts: Vec<Bindings>,
    redirects: Slab<Resolved>,
    /// Some context has been bound to a counter of peers' reads or writes, so the endpoint must hear of each.
    pub counts_remote_access: bool,
}

impl Completions {
    #[inline(always)]
    pub(crate) fn bindings(&self, context_index: ContextIndex) -> &Bindings {
        match context_index.checked_sub(1) {
            None => &self.first_context,
            Some(other) => self.other_contexts.get(other as usize).unwrap_or(Bindings::NONE),
        }
    }

    pub(crate) fn bindings_mut(&mut self, context_index: ContextIndex) -> &mut Bindings {
        let Some(other) = (context_index as usize).checked_sub(1) else { return &mut self.first_context };
        if self.other_contexts.len() <= other {
            self.other_contexts.resize_with(other + 1, Bindings::default);
        }
        &mut self.other_contexts[other]
    }

    fn all_bindings(&self) -> impl Iterator<Item = &Bindings> {
        std::iter::once(&self.first_context).chain(&self.other_contexts)
    }

    pub(crate) fn has_untaken_transmits(&self) -> bool {
        self.first_context.transmit_queue.as_ref().is_some_and(|queue| queue.waiting() > 0)
    }

    pub(crate) fn most_unread(&self) -> usize {
        self.all_bindings().map(Bindings::unread).fold(0, usize::max)
    }

    /// Whether the application will be able to tell when a send has completed.
    pub(crate) fn is_observed(&self, completion: CompletionInfo) -> bool {
        let Redirect { context_index, counter, .. } = self.resolve(completion).redirect;
        completion.flags.contains(Flags::REPORT)
            || counter.is_some()
            || self.bindings(context_index).counter(Flags::SEND).is_some()
    }

    /// Does what [`Self::redirect`] does, for an operation that only belongs to another context.
    #[inline(never)]
    pub(crate) fn redirect_to(
        &mut self,
        completion: CompletionInfo,
        context_index: ContextIndex,
    ) -> CompletionInfo {
        self.redirect(completion, Redirect { context_index, ..Redirect::default() })
    }

    /// Records a redirect. Returns what the operation carries in place of `completion` until it ends.
    pub(crate) fn redirect(&mut self, completion: CompletionInfo, redirect: Redirect) -> CompletionInfo {
        let index = self.redirects.insert(Resolved { context: completion.context, redirect });
        CompletionInfo { context: index as u64, flags: completion.flags | Flags::REDIRECTED }
    }

    /// Looks up an operation that will go on.
    pub(crate) fn resolve(&self, completion: CompletionInfo) -> Resolved {
        if completion.flags.contains(Flags::REDIRECTED) {
            return self.redirects.get(completion.context as usize).cloned().unwrap_or_default();
        }
        Resolved { context: completion.context, redirect: Redirect::default() }
    }

    /// Looks up an operation that has ended, and forgets its redirect.
    #[inline]
    pub(crate) fn release(&mut self, completion: CompletionInfo) -> Resolved {
        if completion.flags.contains(Flags::REDIRECTED) {
            return self.redirects.try_remove(completion.context as usize).unwrap_or_default();
        }
        Resolved { context: completion.context, redirect: Redirect::default() }
    }

    pub(crate) fn redirect_count(&self) -> usize {
        self.redirects.len()
    }

    /// Lists what stands for the application's `context` in redirected operations.
    pub(crate) fn redirects_of(&self, context: u64) -> impl Iterator<Item = u64> {
        let same_context = self.redirects.iter().filter(move |(_, resolved)| resolved.context == context);
        same_context.map(|(index, _)| index as u64)
    }

    /// Whether the application posted the operation on this context.
    pub(crate) fn is_from_context(&self, completion: CompletionInfo, context_index: ContextIndex) -> bool {
        !completion.flags.contains(Flags::SILENT)
            && self.resolve(completion).redirect.context_index == context_index
    }

    /// Has an operation's outcome told to nobody.
    pub(crate) fn silence(&mut self, completion: &mut CompletionInfo) {
        self.release(*completion);
        completion.flags = (completion.flags - Flags::REDIRECTED) | Flags::SILENT;
    }

    pub(crate) fn count(&self, flags: Flags, redirect: &Redirect, outcome: Outcome) {
        if !redirect.is_deferred || flags.contains(Flags::REPORT) {
            self.bindings(redirect.context_index).count(flags, outcome);
        }
        if let Some(counter) = &redirect.counter {
            counter.add_one(outcome);
        }
    }

    #[inline(always)]
    pub(crate) fn transmit_succeeded(&mut self, completion: CompletionInfo) {
        if completion.flags.intersects(Flags::REDIRECTED | Flags::SILENT) {
            return self.unusual_transmit_succeeded(completion);
        }
        self.first_context.transmitted(completion);
    }

    #[inline(never)]
    fn unusual_transmit_succeeded(&mut self, completion: CompletionInfo) {
        if !completion.flags.contains(Flags::SILENT) {
            let Resolved { context, redirect } = self.release(completion);
            self.bindings(redirect.context_index).push_transmitted(CompletionInfo { context, ..completion });
            self.count(completion.flags, &redirect, Outcome::Success);
        }
    }

    pub(crate) fn transmit_failed(&mut self, completion: CompletionInfo, failure: &Failure) {
        if !completion.flags.contains(Flags::SILENT) {
            let Resolved { context, redirect } = self.release(completion);
            self.report_failure(CompletionInfo { context, ..completion }, &redirect, failure);
        }
    }

    /// Reports an operation that has the application's own context, as one that was never started does.
    pub(crate) fn report_failure(&self, completion: CompletionInfo, redirect: &Redirect, failure: &Failure) {
        let side = if completion.flags.contains(Flags::RECEIVE) { Side::Receive } else { Side::Transmit };
        let failed = Failed::new(bare_entry(completion), failure.clone());
        self.bindings(redirect.context_index).push_failure(side, failed);
        self.count(completion.flags, redirect, Outcome::Failure);
    }
}
