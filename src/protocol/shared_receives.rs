//! The calls of a shared receive context, whose receives any of its endpoints may fill.

use slab::Slab;

use crate::completion::NO_ADDRESS;
use crate::error::{Error, Result};
use crate::transport::Transport;

use super::connection::pause;
use super::endpoint::Scope;
use super::endpoint_mut::EndpointMut;
use super::handles::{EndpointHandle, SharedReceivesHandle};
use super::limits::ContextIndex;
use super::matching::matcher::SharedQueues;
use super::matching::pattern::{ANY_SOURCE, Pattern};
use super::multiplexer::{Multiplexer, Shared};
use super::receive;
use super::request::{Filter, PeekMode, Receive};

#[derive(Clone, Copy)]
struct Member {
    endpoint: EndpointHandle,
    context_index: ContextIndex,
}

/// A shared receive context of an [`Engine`](super::engine::Engine), borrowed for a call. Its *members* are the
/// endpoints and connections that are bound to it. It has no queues to report to, so a member reports for it.
pub struct SharedReceivesMut<'a, T> {
    pub(super) multiplexers: &'a mut Slab<Multiplexer<T>>,
    pub(super) shared: &'a mut Shared,
    pub(super) handle: SharedReceivesHandle,
}

impl<T: Transport> SharedReceivesMut<'_, T> {
    fn queues(&mut self) -> &mut SharedQueues {
        &mut self.shared.resources.shared_receives[self.handle.0]
    }

    /// Returns the first member that is no connection, and whose endpoint's index is `start` or more.
    fn endpoint_from(&self, start: usize) -> Option<Member> {
        let mut later =
            (start..self.shared.endpoints.capacity()).filter_map(|index| self.shared.endpoints.get(index));
        let found = later.find(|endpoint| endpoint.receiving.shared == Some(self.handle))?;
        Some(Member { endpoint: found.handle, context_index: 0 })
    }

    /// Lists the members, with the connections last.
    fn members(&self) -> impl Iterator<Item = Member> {
        let next = |member: &Member| self.endpoint_from(member.endpoint.index() + 1);
        let connections = self.shared.endpoints.iter().flat_map(|(_, hub)| {
            let bound = hub.connections.iter().filter(|known| known.receiving.shared == Some(self.handle));
            bound.map(|known| Member { endpoint: hub.handle, context_index: known.own.context_index() })
        });
        std::iter::successors(self.endpoint_from(0), next).chain(connections)
    }

    fn borrow(&mut self, member: Member) -> EndpointMut<'_, T> {
        EndpointMut {
            multiplexer: &mut self.multiplexers[member.endpoint.multiplexer()],
            shared: self.shared,
            index: member.endpoint.index(),
        }
    }

    fn first_member(&self) -> Result<Member> {
        self.members().next().ok_or(Error::BadState("no endpoint is bound to the shared receive context"))
    }

    /// Calls `visit` for each member that may have unexpected messages, until that returns true. Returns that member.
    fn find_member(
        &mut self,
        mut visit: impl FnMut(&mut EndpointMut<'_, T>, ContextIndex) -> bool,
    ) -> Option<Member> {
        let mut next = self.endpoint_from(0);
        while let Some(member) = next {
            if visit(&mut self.borrow(member), member.context_index) {
                return next;
            }
            next = self.endpoint_from(member.endpoint.index() + 1);
        }
        for _ in 0..self.queues().waiting.len() {
            let waiter = self.queues().waiting.pop_front()?;
            let hub = self.shared.endpoints.get_mut(waiter.endpoint.index());
            let connection = hub.and_then(|hub| hub.connections.find(waiter.ticket));
            // Closing a connection or its hub unbinds it, and a receive that it took would be reported to nobody.
            let Some(connection) = connection.filter(|known| known.receiving.shared.is_some()) else {
                continue;
            };
            connection.is_listed_as_waiting = connection.held_bytes > 0;
            if connection.is_listed_as_waiting {
                self.queues().waiting.push_back(waiter);
                let member =
                    Member { endpoint: waiter.endpoint, context_index: waiter.ticket.context_index() };
                if visit(&mut self.borrow(member), member.context_index) {
                    return Some(member);
                }
            }
        }
        None
    }

    /// Returns the first member for which `is_fit` holds, or else the first, which then reports that none does.
    fn member_where(&mut self, is_fit: impl Fn(&mut Scope<'_>, ContextIndex) -> bool) -> Result<Member> {
        let found = self
            .find_member(|member, context_index| member.with_scope(|scope, _| is_fit(scope, context_index)));
        found.map_or_else(|| self.first_member(), Ok)
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn min_multi_receive(&mut self) -> &mut usize {
        &mut self.queues().min_multi_receive
    }

    pub fn receive(&mut self, filter: Filter, mut receive: Receive) -> Result<()> {
        let any = Pattern { source: ANY_SOURCE, tag: filter.tag, ignore: filter.ignore };
        let pattern = match filter.from {
            NO_ADDRESS => any,
            // All members have the same address vector, or as connections none.
            _ => self.borrow(self.first_member()?).with_scope(|scope, _| {
                if scope.endpoint.connections.is_hub { Ok(any) } else { receive::pattern_of(scope, filter) }
            })?,
        };
        self.shared.resources.multi_receives.add(&mut receive);
        let min_multi_receive = self.queues().min_multi_receive;
        let mut unused = Some(receive);
        self.find_member(|member, context_index| {
            unused = member.with_scope(|scope, _| {
                receive::fill_from_unexpected(
                    scope,
                    context_index,
                    pattern,
                    unused.take()?,
                    min_multi_receive,
                )
            });
            member.send_queued();
            unused.is_none()
        });
        if let Some(receive) = unused {
            self.queues().posted(receive.flags).push(pattern, receive);
        }
        Ok(())
    }

    pub fn peek(&mut self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        let at = |context_index| Filter { context_index, ..filter };
        let member = self.member_where(|scope, context_index| {
            let has_message = receive::has_message(scope, at(context_index));
            if !has_message {
                pause::resume(scope, context_index);
            }
            has_message
        })?;
        self.borrow(member).peek(at(member.context_index), receive, mode)
    }

    pub fn receive_claimed(&mut self, receive: Receive) -> Result<()> {
        let context = receive.context;
        let member = self.member_where(|scope, _| scope.endpoint.matcher.claimed.contains_key(&context))?;
        self.borrow(member).receive_claimed(receive)
    }

    pub fn cancel(&mut self, context: u64) -> Result<()> {
        let member = self.first_member()?;
        self.borrow(member)
            .with_scope(|scope, _| receive::cancel_shared(scope, member.context_index, context));
        Ok(())
    }
}
