//! The queues in which messages meet receives.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::completion::Flags;
use crate::protocol::connection::frame::Ticket;
use crate::protocol::handles::{EndpointHandle, SharedReceivesHandle};
use crate::protocol::limits::ContextIndex;
use crate::protocol::request::Receive;

use super::message::{Envelope, UnexpectedMessage};
use super::multi_receive::{MIN_MULTI_RECEIVE, MultiReceives};
use super::pattern::Pattern;
use super::posted::{CancelKey, Cancellable, Posted};
use super::unexpected::Unexpected;

impl Cancellable for Receive {
    fn cancel_key(&self) -> CancelKey {
        CancelKey { context: self.context, is_redirected: self.flags.contains(Flags::REDIRECTED) }
    }
}

/// Untagged and tagged messages never meet each other's receives, so each class has queues of its own.
#[inline(always)]
fn class_index(flags: Flags) -> usize {
    usize::from(flags.contains(Flags::TAGGED))
}

/// Takes the oldest receive that matches, or room for the message in it if it is a multi-receive buffer.
#[inline(always)]
fn take_receive(
    posted: &mut Posted<Receive>,
    envelope: &Envelope,
    multi_receives: &mut MultiReceives,
    min_multi_receive: usize,
) -> Option<Receive> {
    let position = posted.find(envelope.label)?;
    let part = multi_receives.split_off(posted.get_mut(position), envelope, min_multi_receive);
    Some(part.unwrap_or_else(|| posted.remove(position)))
}

/// The two queues of one class in one receive context. No message in one matches a receive in the other.
#[derive(Debug, Default)]
pub(crate) struct Queues {
    pub posted: Posted<Receive>,
    pub unexpected: Unexpected<UnexpectedMessage>,
}

impl Queues {
    /// The fast path of posting, for a plain receive while no message waits and no allocation is needed. `flags` are those
    /// of the receive, which is made only if it is posted.
    #[inline(always)]
    pub(crate) fn try_post(
        &mut self,
        pattern: Pattern,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        self.unexpected.is_empty()
            && !flags.intersects(Flags::MULTI_RECEIVE | Flags::TRIGGER)
            && self.posted.push_if_room(pattern, receive)
    }
}

/// How an endpoint or a connection finds its receives.
#[derive(Debug)]
pub(crate) struct ReceiveOptions {
    pub shared: Option<SharedReceivesHandle>,
    /// These are added to the flags of every receive, for the sake of the shared ones. Whether those are reported
    /// depends on the endpoint that fills them.
    pub forced_flags: Flags,
    /// A multi-receive buffer is released once it has less room than this.
    pub min_multi_receive: usize,
}

impl Default for ReceiveOptions {
    fn default() -> Self {
        Self { shared: None, forced_flags: Flags::empty(), min_multi_receive: MIN_MULTI_RECEIVE }
    }
}

/// All the queues of one endpoint. It only finds matches; its callers move the data and report.
#[derive(Debug, Default)]
pub(crate) struct Matcher {
    first_context: [Queues; 2],
    /// Only a scalable endpoint and a hub of connections have these.
    other_contexts: Vec<[Queues; 2]>,
    /// The messages that a peek has claimed, by its context.
    pub claimed: HashMap<u64, UnexpectedMessage>,
}

impl Matcher {
    /// Returns the queues for the class that `flags` has.
    #[inline(always)]
    pub(crate) fn queues(&mut self, context_index: ContextIndex, flags: Flags) -> &mut Queues {
        let context = if context_index == 0 {
            &mut self.first_context
        } else {
            self.other_context(context_index as usize)
        };
        &mut context[class_index(flags)]
    }

    /// The fast path of [`Self::queues`] for any context but the first. It returns `None` for one that has not been used.
    #[inline(always)]
    pub(crate) fn further_queues(
        &mut self,
        context_index: ContextIndex,
        flags: Flags,
    ) -> Option<&mut Queues> {
        Some(&mut self.other_contexts.get_mut((context_index as usize).wrapping_sub(1))?[class_index(flags)])
    }

    /// Frees the queues of a context without posted receives, and returns its messages.
    pub(crate) fn clear_context(&mut self, context_index: ContextIndex) -> Vec<UnexpectedMessage> {
        let claimed = self.claimed.extract_if(|_, message| message.envelope.context_index == context_index);
        let mut messages: Vec<UnexpectedMessage> = claimed.map(|(_, message)| message).collect();
        for queues in std::mem::take(self.other_context(context_index as usize)) {
            messages.extend(queues.unexpected.into_messages());
        }
        messages
    }

    #[inline(never)]
    fn other_context(&mut self, context_index: usize) -> &mut [Queues; 2] {
        if self.other_contexts.len() < context_index {
            self.other_contexts.resize_with(context_index, Default::default);
        }
        &mut self.other_contexts[context_index - 1]
    }

    pub(crate) fn all_queues(&self) -> impl Iterator<Item = &Queues> {
        self.first_context.iter().chain(self.other_contexts.iter().flatten())
    }

    /// Lists the queues of posted receives, each with the index of its context.
    pub(crate) fn all_posted(&mut self) -> impl Iterator<Item = (ContextIndex, &mut Posted<Receive>)> {
        let contexts = std::iter::once(&mut self.first_context).chain(&mut self.other_contexts);
        (0..).zip(contexts).flat_map(|(context_index, classes)| {
            classes.iter_mut().map(move |queues| (context_index, &mut queues.posted))
        })
    }

    /// Lists the unexpected messages, the claimed ones too, in no particular order.
    pub(crate) fn all_unexpected(&mut self) -> impl Iterator<Item = &mut UnexpectedMessage> {
        let queues = self.first_context.iter_mut().chain(self.other_contexts.iter_mut().flatten());
        queues.flat_map(|queues| queues.unexpected.iter_mut()).chain(self.claimed.values_mut())
    }

    #[inline(always)]
    pub(crate) fn take_receive(
        &mut self,
        envelope: &Envelope,
        multi_receives: &mut MultiReceives,
        min_multi_receive: usize,
    ) -> Option<Receive> {
        let posted = &mut self.queues(envelope.context_index, envelope.flags).posted;
        take_receive(posted, envelope, multi_receives, min_multi_receive)
    }
}

/// A connection that has had unexpected messages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub endpoint: EndpointHandle,
    pub ticket: Ticket,
}

/// Receives that any of several endpoints may fill. A message that comes first waits at the endpoint that it came to.
#[derive(Debug)]
pub(crate) struct SharedQueues {
    pub classes: [Posted<Receive>; 2],
    /// A server may have thousands of connections, so a receive looks only at these. They take turns.
    pub waiting: VecDeque<Waiter>,
    pub min_multi_receive: usize,
}

impl Default for SharedQueues {
    fn default() -> Self {
        Self { classes: Default::default(), waiting: VecDeque::new(), min_multi_receive: MIN_MULTI_RECEIVE }
    }
}

impl SharedQueues {
    pub(crate) fn posted(&mut self, flags: Flags) -> &mut Posted<Receive> {
        &mut self.classes[class_index(flags)]
    }

    pub(crate) fn take_receive(
        &mut self,
        envelope: &Envelope,
        multi_receives: &mut MultiReceives,
    ) -> Option<Receive> {
        let min_multi_receive = self.min_multi_receive;
        take_receive(self.posted(envelope.flags), envelope, multi_receives, min_multi_receive)
    }
}
