//! The handle of an endpoint that matches messages.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::bulk::Access;
use crate::completion::{Address, CompletionQueue, Counter, Flags};
use crate::error::{Error, Result};
use crate::protocol::{
    AddressChanges, Collective, CollectiveBuffers, CollectiveLengths, EndpointConfig, EndpointHandle,
    EndpointMut, Filter, GroupHandle, INJECT_LIMIT, OnJoined, PeekMode, Receive, Redirect, Request,
    ShortAtomic, ShortMessage, Side, Sources,
};
use crate::settings::Paths;
use crate::stat::{self, Counters, Path};
use crate::sys::buffer::Buffer;
use crate::transport::name::Name;
use crate::transport::{Identity, SystemTransport, Transport};

use super::address_vector::AddressVector;
use super::domain::Domain;
use super::shared_receives::SharedReceives;
use super::triggers::{Transfer, Trigger, TriggerKind, Work};

type Borrowed<'a> = EndpointMut<'a, SystemTransport>;

/// What is fixed when an [`Endpoint`] is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointOptions {
    pub identity: Identity,
    pub sources: Sources,
    /// Peers may do this with the domain's regions, as far as each region allows it too.
    pub remote_access: Access,
}

/// One context of a reliable-datagram endpoint. An endpoint that is not scalable has only the first.
///
/// Open it, bind an address vector and queues or counters, and then post operations and poll the [`Domain`]. An
/// operation that is accepted ends with a completion; one that is refused with an error has none.
///
/// The most frequent operations have a `try_` call too, which is the fast path. That either does the whole job, or
/// returns false having done nothing, and then the caller makes the general call. It always returns false until
/// [`Self::enable_fast_path`].
pub struct Endpoint {
    domain: Arc<Domain>,
    /// This is `handle` once the fast path is enabled. Until then it names no endpoint, which spares that path a test.
    fast_handle: AtomicU64,
    handle: EndpointHandle,
    context_index: u8,
}

impl Endpoint {
    pub fn open(domain: &Arc<Domain>, options: EndpointOptions) -> Result<Self> {
        let EndpointOptions { identity, sources, remote_access } = options;
        let handle = domain
            .open_endpoint(identity, EndpointConfig { sources, remote_access, ..Default::default() })?;
        Ok(Self {
            domain: domain.clone(),
            fast_handle: EndpointHandle::NONE.to_bits().into(),
            handle,
            context_index: 0,
        })
    }

    /// Returns a further handle of the same endpoint, for one of its contexts.
    pub fn context(&self, context_index: u8) -> Self {
        let fast_handle = EndpointHandle::NONE.to_bits().into();
        Self { domain: self.domain.clone(), fast_handle, handle: self.handle, context_index }
    }

    pub fn context_index(&self) -> u8 {
        self.context_index
    }

    /// Returns a number that no other open endpoint of the domain has.
    pub fn index(&self) -> u32 {
        self.handle.index() as u32
    }

    /// Only the first context has a fast path.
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
        self.domain.close_endpoint(self.handle)
    }

    /// Stops all access to the buffers of one side of this context, and unbinds that.
    pub fn close_context(&self, side: Side) -> Result<()> {
        self.domain.control(|state| {
            state.triggers.forget_context(self.handle, self.context_index, side);
            state.endpoint(self.handle)?.close_context(self.context_index, side);
            Result::Ok(())
        })??;
        self.domain.await_revocations()
    }

    fn control<R>(&self, work: impl FnOnce(&mut Borrowed<'_>) -> R) -> Result<R> {
        self.domain.control(|state| Ok(work(&mut state.endpoint(self.handle)?)))?
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut Borrowed<'_>) -> Result<R>) -> Result<R> {
        self.domain.enter(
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
        let done = self.domain.enter_at_once(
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

    pub fn bind_queue(&self, side: Side, queue: &Arc<CompletionQueue>) -> Result<()> {
        self.control(|endpoint| endpoint.bind_queue(self.context_index, side, queue.clone()))?
    }

    /// `events` holds any of the flags `SEND`, `RECEIVE`, `READ`, `WRITE`, `REMOTE_READ` and `REMOTE_WRITE`.
    pub fn bind_counter(&self, events: Flags, counter: &Arc<Counter>) -> Result<()> {
        self.control(|endpoint| endpoint.bind_counter(self.context_index, events, counter))?
    }

    /// Whether this context has a queue or a counter.
    pub fn has_bindings(&self) -> Result<bool> {
        self.control(|endpoint| endpoint.has_bindings(self.context_index))
    }

    pub fn bind_shared_receives(&self, shared: &SharedReceives) -> Result<()> {
        self.control(|endpoint| endpoint.bind_shared_receives(shared.handle))?
    }

    /// Has the shared receives that this endpoint fills reported, whether or not they ask for that.
    pub fn report_all_shared_receives(&self) -> Result<()> {
        self.control(|endpoint| endpoint.report_all_shared_receives())
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn min_multi_receive(&self) -> Result<usize> {
        self.control(|endpoint| *endpoint.min_multi_receive())
    }

    pub fn set_min_multi_receive(&self, room: usize) -> Result<()> {
        self.control(|endpoint| *endpoint.min_multi_receive() = room)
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
        let done = self.domain.enter_at_once(
            #[inline(always)]
            move |state| state.engine.try_receive(handle, filter, flags, receive),
        );
        done == Some(true)
    }

    /// Posts a send, write, read or atomic. They queue without limit, but for injects, which get [`Error::Again`].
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
        self.domain.enter(|state| {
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
        self.domain.enter(|state| {
            state.triggers.cancel(self.handle, context, &mut state.engine);
            state.endpoint(self.handle)?.cancel(context);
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

    /// Describes the peer at `address` without making contact.
    pub fn peer_snapshot(&self, address: Address) -> Result<stat::Peer> {
        self.control(|endpoint| endpoint.peer_snapshot(address, SystemTransport::peer_snapshot))?
    }
}
