//! The handle of an endpoint that matches messages.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::completion::{Address, CompletionQueue, Counter, Flags};
use crate::error::{Error, Result};
use crate::protocol::{
    AddressChanges, Collective, CollectiveBuffers, CollectiveLengths, ContextIndex, EndpointHandle,
    EndpointMut, Filter, GroupHandle, INJECT_LIMIT, OnJoined, PeekMode, Receive, Redirect, Request,
    ShortAtomic, ShortMessage, Side,
};
use crate::settings::Paths;
use crate::stat::{self, Counters, Path};
use crate::sys::buffer::Buffer;
use crate::transport::name::Name;
use crate::transport::{SystemTransport, Transport};

use super::address_vector::AddressVector;
use super::connection;
use super::domain::Domain;
use super::options::EndpointOptions;
use super::poller::{Poller, Target};
use super::shard::Shard;
use super::shared_receives::SharedReceives;
use super::state::CLOSED;
use super::triggers::{Transfer, Trigger, TriggerKind, Work};

type Borrowed<'a> = EndpointMut<'a, SystemTransport>;

/// A connection, or one context of a reliable-datagram endpoint. An endpoint that is not scalable has only the first.
///
/// Open it, bind queues or counters, and bind an address vector or connect. Then post operations and poll. An
/// operation that is accepted ends with a completion; one that is refused with an error has none.
///
/// The most frequent operations have a `try_` call too, which is the fast path. That either does the whole job, or
/// returns false having done nothing, and then the caller makes the general call. It always returns false until
/// [`Self::enable_fast_path`].
pub struct Endpoint {
    pub(super) shard: Arc<Shard>,
    /// This is `handle` once the fast path is enabled. Until then it names no endpoint, which spares that path a test.
    fast_handle: AtomicU64,
    /// For a connection this is its hub.
    pub(super) handle: EndpointHandle,
    pub(super) context_index: ContextIndex,
    is_connection: bool,
}

impl Endpoint {
    /// `first_bound` is the poller of the queue or the counter that it is about to be bound to, which chooses its shard.
    pub fn open(domain: &Domain, options: EndpointOptions, first_bound: Option<&Poller>) -> Result<Self> {
        let layout = domain.layout()?;
        let shard = first_bound.map_or(Ok(domain.first()), |poller| poller.shard_for_endpoint(&layout));
        // A further shard is only for speed, and the process may be short of descriptors or of locked memory.
        shard.and_then(|shard| Self::open_in(shard, options)).or_else(|error| {
            if domain.has_one_shard() { Err(error) } else { Self::open_in(domain.first(), options) }
        })
    }

    fn open_in(shard: &Arc<Shard>, options: EndpointOptions) -> Result<Self> {
        let (handle, context_index) = if options.is_connection {
            connection::open(shard, options)?
        } else {
            (shard.open_endpoint(options.identity, options.config())?, 0)
        };
        shard.members.fetch_add(1, Relaxed);
        let fast_handle = EndpointHandle::NONE.to_bits().into();
        Ok(Self {
            shard: shard.clone(),
            fast_handle,
            handle,
            context_index,
            is_connection: options.is_connection,
        })
    }

    /// Returns a further handle of the same endpoint, for one of its contexts.
    pub fn context(&self, context_index: ContextIndex) -> Self {
        let fast_handle = EndpointHandle::NONE.to_bits().into();
        Self { shard: self.shard.clone(), fast_handle, context_index, ..*self }
    }

    /// Moves an endpoint that is known by a socket address to another. It must not have had a peer.
    pub fn rename(&self, options: EndpointOptions) -> Result<()> {
        self.shard.control(|state| {
            let hub = state.hubs.iter_mut().find(|hub| hub.handle == self.handle);
            let mut endpoint = state.engine.endpoint(self.handle).ok_or(CLOSED)?;
            let transport = endpoint.transport();
            if transport.directory().iter().next().is_some()
                || hub.as_ref().is_some_and(|hub| hub.connections > 1)
            {
                return Err(Error::BadState(
                    "the endpoint's address is in use; name it before binding it to anything",
                ));
            }
            *transport = self.shard.open_transport(self.handle.index(), options.identity)?;
            if let Some(hub) = hub {
                hub.options = options;
            }
            Ok(())
        })?
    }

    pub fn context_index(&self) -> ContextIndex {
        self.context_index
    }

    /// Returns a number that no other open endpoint of the domain has.
    pub fn index(&self) -> u32 {
        (self.shard.number << 24 | self.handle.index()) as u32
    }

    /// Only the first context has this fast path. A connection has calls of its own, which need no enabling.
    pub fn enable_fast_path(&self) {
        if self.context_index == 0 {
            self.fast_handle.store(self.handle.to_bits(), Relaxed);
        }
    }

    pub fn has_fast_path(&self) -> bool {
        self.fast_handle() == self.handle
    }

    /// Stops all access to the application's buffers, and then waits until what was reported complete has been
    /// delivered. No handle of the endpoint may be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.shard.members.fetch_sub(1, Relaxed);
        if self.is_connection { self.close_connection() } else { self.shard.close_endpoint(self.handle) }
    }

    /// Stops all access to the buffers of one side of this context, and unbinds that.
    pub fn close_context(&self, side: Side) -> Result<()> {
        self.shard.control(|state| {
            state.triggers.forget_context(self.handle, self.context_index, Some(side));
            state.endpoint(self.handle)?.close_context(self.context_index, side);
            Result::Ok(())
        })??;
        self.shard.await_revocations()
    }

    pub(super) fn control<R>(&self, work: impl FnOnce(&mut Borrowed<'_>) -> R) -> Result<R> {
        self.shard.control(|state| Ok(work(&mut state.endpoint(self.handle)?)))?
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut Borrowed<'_>) -> Result<R>) -> Result<R> {
        self.shard.enter(
            #[inline(always)]
            |state| work(&mut state.endpoint(self.handle)?),
        )
    }

    #[inline(always)]
    fn fast_handle(&self) -> EndpointHandle {
        EndpointHandle::from_bits(self.fast_handle.load(Relaxed))
    }

    #[inline(always)]
    fn enter_fast_path(&self, work: impl FnOnce(&mut Borrowed<'_>) -> bool) -> bool {
        let handle = self.fast_handle();
        let done = self.shard.enter_at_once(
            #[inline(always)]
            |state| match state.engine.endpoint(handle) {
                Some(mut endpoint) => work(&mut endpoint),
                None => false,
            },
        );
        done == Some(true)
    }

    fn redirect(&self) -> Redirect {
        Redirect { context_index: self.context_index, ..Redirect::default() }
    }

    // Binding. Each place can be bound once, and only to an object of the same domain.

    /// `changes` is given for an address vector that other processes change.
    pub fn bind_address_vector(
        &self,
        addresses: &AddressVector,
        changes: Option<AddressChanges>,
    ) -> Result<()> {
        self.control(|endpoint| endpoint.bind_address_vector(addresses.handle, changes))?
    }

    pub fn bind_queue(&self, side: Side, queue: &Arc<CompletionQueue>, poller: &Poller) -> Result<()> {
        poller.admit(&self.shard, Target::Queue(queue))?;
        self.control(|endpoint| endpoint.bind_queue(self.context_index, side, queue.clone()))?
    }

    /// `events` holds any of the flags `SEND`, `RECEIVE`, `READ`, `WRITE`, `REMOTE_READ` and `REMOTE_WRITE`.
    pub fn bind_counter(&self, events: Flags, counter: &Arc<Counter>, poller: &Poller) -> Result<()> {
        poller.admit(&self.shard, Target::Counter(counter))?;
        self.control(|endpoint| endpoint.bind_counter(self.context_index, events, counter))?
    }

    /// Whether this context has a queue or a counter.
    pub fn has_bindings(&self) -> Result<bool> {
        self.control(|endpoint| endpoint.has_bindings(self.context_index))
    }

    pub fn bind_shared_receives(&self, shared: &SharedReceives) -> Result<()> {
        if !Arc::ptr_eq(&self.shard, &shared.shard) {
            return Err(Error::BadState(
                "an endpoint needs FI_SHARED_CONTEXT as its rx_ctx_cnt to share receives",
            ));
        }
        self.control(|endpoint| endpoint.bind_shared_receives(self.context_index, shared.handle))?
    }

    /// Has the shared receives that this endpoint fills reported, whether or not they ask for that.
    pub fn report_all_shared_receives(&self) -> Result<()> {
        self.control(|endpoint| endpoint.report_all_shared_receives(self.context_index))
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn min_multi_receive(&self) -> Result<usize> {
        self.control(|endpoint| *endpoint.min_multi_receive(self.context_index))
    }

    pub fn set_min_multi_receive(&self, room: usize) -> Result<()> {
        self.control(|endpoint| *endpoint.min_multi_receive(self.context_index) = room)
    }

    // Operations.

    #[inline(always)]
    pub fn try_send(&self, message: ShortMessage<'_>) -> bool {
        self.enter_fast_path(
            #[inline(always)]
            move |endpoint| endpoint.try_send(message),
        )
    }

    /// `results` lends the buffer of an atomic that fetches, which is as long as its operands.
    #[inline(always)]
    pub fn try_atomic(&self, atomic: ShortAtomic<'_>, results: impl FnOnce() -> Buffer) -> bool {
        self.enter_fast_path(
            #[inline(always)]
            move |endpoint| endpoint.try_atomic(atomic, results),
        )
    }

    /// `flags` are those of the receive, which is made only if it is posted.
    #[inline(always)]
    pub fn try_receive(&self, filter: Filter, flags: Flags, receive: impl FnOnce() -> Receive) -> bool {
        let handle = self.fast_handle();
        let done = self.shard.enter_at_once(
            #[inline(always)]
            move |state| state.engine.try_receive(handle, filter, flags, receive),
        );
        done == Some(true)
    }

    /// The fast path of a connection, which takes no address.
    #[inline(always)]
    pub fn try_send_connected(&self, message: ShortMessage<'_>) -> bool {
        let done = self.shard.enter_at_once(
            #[inline(always)]
            move |state| match state.engine.endpoint(self.handle) {
                Some(mut hub) => hub.try_send_connected(self.context_index, message),
                None => false,
            },
        );
        done == Some(true)
    }

    #[inline(always)]
    pub fn try_receive_connected(
        &self,
        filter: Filter,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        let done = self.shard.enter_at_once(
            #[inline(always)]
            move |state| state.engine.try_receive_connected(self.handle, filter, flags, receive),
        );
        done == Some(true)
    }

    /// Posts a send, write, read or atomic. They queue without limit, but for injects and the sends of a paused
    /// connection, which get [`Error::Again`].
    #[inline]
    pub fn transmit(&self, to: Address, request: Request) -> Result<()> {
        self.enter(|endpoint| endpoint.transmit(to, request, self.redirect()))
    }

    #[inline]
    pub fn receive(&self, filter: Filter, receive: Receive) -> Result<()> {
        self.enter(|endpoint| endpoint.receive(filter, receive, self.redirect()))
    }

    /// Polls, and then reports the oldest message that matches, or that there is none. The receive has no buffer.
    pub fn peek(&self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        self.enter(|endpoint| endpoint.peek(filter, receive, mode))
    }

    /// Takes the message that a peek with the same context has claimed.
    pub fn receive_claimed(&self, receive: Receive) -> Result<()> {
        self.enter(|endpoint| endpoint.receive_claimed(receive))
    }

    /// Posts an operation once `trigger` is due. `counter` counts its completion, beside the endpoint's own counters.
    pub fn post_when(
        &self,
        trigger: Trigger,
        mut transfer: Transfer,
        counter: Option<Arc<Counter>>,
    ) -> Result<()> {
        *transfer.flags_mut() -= Flags::TRIGGER;
        // The application has an inject's buffer back when this call returns, and not when the trigger fires.
        if let Transfer::Transmit { request, .. } = &mut transfer
            && request.completion.flags.contains(Flags::INJECT)
        {
            if request.buffer.len() > INJECT_LIMIT {
                return Err(Error::Invalid(format!("an inject is over the limit of {INJECT_LIMIT} bytes")));
            }
            request.buffer = Buffer::owned(request.buffer.to_vec());
            request.completion.flags -= Flags::INJECT;
        }
        let redirect =
            Redirect { is_deferred: trigger.kind == TriggerKind::DeferredWork, counter, ..self.redirect() };
        self.shard.enter(|state| {
            if let Transfer::Transmit { to, .. } = transfer {
                state.endpoint(self.handle)?.check_address(to)?;
            }
            let work = Work::Transfer { endpoint: self.handle, transfer, redirect };
            state.triggers.add(trigger, work, &mut state.engine);
            Ok(())
        })
    }

    /// Cancels the triggered operations with this context, and one such receive that no message has matched.
    pub fn cancel(&self, context: u64) -> Result<()> {
        self.shard.enter(|state| {
            state.triggers.cancel(self.handle, context, &mut state.engine);
            state.endpoint(self.handle)?.cancel(self.context_index, context);
            Ok(())
        })
    }

    // Collectives.

    /// Makes a group, which can be used once [`Self::join`] has reported.
    pub fn create_group(&self, members: &[Address]) -> Result<GroupHandle> {
        self.control(|endpoint| endpoint.create_group(members))?
    }

    pub fn join(&self, group: GroupHandle, on_joined: OnJoined) -> Result<()> {
        self.control(|endpoint| endpoint.join(group, on_joined))
    }

    /// Cancels what the group has under way.
    pub fn leave(&self, group: GroupHandle) -> Result<()> {
        self.control(|endpoint| endpoint.leave(group))
    }

    /// `lend` is told how many bytes this member gives and gets, and lends those.
    pub fn start_collective(
        &self,
        group: GroupHandle,
        operation: Collective,
        lend: impl FnOnce(CollectiveLengths) -> Result<CollectiveBuffers>,
    ) -> Result<()> {
        self.enter(|endpoint| endpoint.start_collective(group, operation, lend))
    }

    // What it knows.

    pub fn name(&self) -> Result<Name> {
        self.control(|endpoint| endpoint.name())
    }

    /// Returns the path in use, or none until something that was sent to `address` has made first contact.
    pub fn path_to(&self, address: Address) -> Result<Paths> {
        self.control(|endpoint| match endpoint.session(address) {
            Some(peer) => endpoint.transport().directory()[peer].path,
            None => Paths::empty(),
        })
    }

    /// Returns what each path has carried for this endpoint.
    pub fn totals(&self) -> Result<[(Path, Counters); 4]> {
        self.control(|endpoint| endpoint.transport().totals(self.handle.index()))
    }

    /// Describes the peer at `address` without making contact. A connection describes its one peer.
    pub fn peer_snapshot(&self, address: Address) -> Result<stat::Peer> {
        if self.is_connection {
            return self
                .control(|hub| hub.connection_snapshot(self.context_index, SystemTransport::peer_snapshot));
        }
        self.control(|endpoint| endpoint.peer_snapshot(address, SystemTransport::peer_snapshot))?
    }
}
