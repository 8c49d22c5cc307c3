//! The calls of a shared receive context, whose receives any of its endpoints may fill.

use slab::Slab;

use crate::completion::NO_ADDRESS;
use crate::error::{Error, Result};
use crate::transport::Transport;

use super::endpoint::{EndpointHandle, Scope, SharedReceivesHandle};
use super::endpoint_mut::EndpointMut;
use super::matching::matcher::SharedQueues;
use super::matching::pattern::{ANY_SOURCE, Pattern};
use super::multiplexer::{Multiplexer, Shared};
use super::receive;
use super::request::{Filter, PeekMode, Receive};

/// A shared receive context of an [`Engine`](super::engine::Engine), borrowed for a call. Its *members* are the
/// endpoints that are bound to it. It has no queues to report to, so a member reports for it.
pub struct SharedReceivesMut<'a, T> {
    pub(super) multiplexers: &'a mut Slab<Multiplexer<T>>,
    pub(super) shared: &'a mut Shared,
    pub(super) handle: SharedReceivesHandle,
}

impl<T: Transport> SharedReceivesMut<'_, T> {
    fn queues(&mut self) -> &mut SharedQueues {
        &mut self.shared.resources.shared_receives[self.handle.0]
    }

    /// Returns the first member whose index is `start` or more.
    fn member_from(&self, start: usize) -> Option<EndpointHandle> {
        let mut later =
            (start..self.shared.endpoints.capacity()).filter_map(|index| self.shared.endpoints.get(index));
        later.find(|endpoint| endpoint.shared_receives == Some(self.handle)).map(|endpoint| endpoint.handle)
    }

    fn borrow(&mut self, member: EndpointHandle) -> EndpointMut<'_, T> {
        EndpointMut {
            multiplexer: &mut self.multiplexers[member.multiplexer()],
            shared: self.shared,
            index: member.index(),
        }
    }

    fn first_member(&self) -> Result<EndpointHandle> {
        self.member_from(0).ok_or(Error::BadState("no endpoint is bound to the shared receive context"))
    }

    /// Returns the first member for which `is_fit` holds, or else the first, which then reports that none does.
    fn member_where(&mut self, is_fit: impl Fn(&mut Scope<'_>) -> bool) -> Result<EndpointMut<'_, T>> {
        let first = self.first_member()?;
        let mut candidate = Some(first);
        while let Some(member) = candidate
            && !self.borrow(member).with_scope(|scope, _| is_fit(scope))
        {
            candidate = self.member_from(member.index() + 1);
        }
        Ok(self.borrow(candidate.unwrap_or(first)))
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn min_multi_receive(&mut self) -> &mut usize {
        &mut self.queues().min_multi_receive
    }

    pub fn receive(&mut self, filter: Filter, mut receive: Receive) -> Result<()> {
        let pattern = match filter.from {
            NO_ADDRESS => Pattern { source: ANY_SOURCE, tag: filter.tag, ignore: filter.ignore },
            // All members have the same address vector.
            _ => {
                self.borrow(self.first_member()?).with_scope(|scope, _| receive::pattern_of(scope, filter))?
            }
        };
        self.shared.resources.multi_receives.add(&mut receive);
        let min_multi_receive = self.queues().min_multi_receive;
        let mut next = self.member_from(0);
        while let Some(handle) = next {
            let mut member = self.borrow(handle);
            let unused = member.with_scope(|scope, _| {
                receive::fill_from_unexpected(scope, 0, pattern, receive, min_multi_receive)
            });
            member.send_queued();
            let Some(unused) = unused else { return Ok(()) };
            receive = unused;
            next = self.member_from(handle.index() + 1);
        }
        self.queues().posted(receive.flags).push(pattern, receive);
        Ok(())
    }

    pub fn peek(&mut self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        self.member_where(|scope| receive::has_message(scope, filter))?.peek(filter, receive, mode)
    }

    pub fn receive_claimed(&mut self, receive: Receive) -> Result<()> {
        let context = receive.context;
        self.member_where(|scope| scope.endpoint.matcher.claimed.contains_key(&context))?
            .receive_claimed(receive)
    }

    pub fn cancel(&mut self, context: u64) -> Result<()> {
        self.borrow(self.first_member()?).with_scope(|scope, _| receive::cancel_shared(scope, context));
        Ok(())
    }
}
