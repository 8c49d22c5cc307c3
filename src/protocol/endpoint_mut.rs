//! The calls of one endpoint.

use std::sync::Arc;

use crate::completion::{Address, CompletionQueue, Counter, Flags};
use crate::error::{Error, Failure, Result};
use crate::stat::{self, Party};
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::frame::{EndpointIndex, Payload, Peer};
use crate::transport::name::Name;
use crate::transport::{CloseRequest, Transport};

use super::active::{self, Destination};
use super::address_vector::{AddressChanges, Replica};
use super::close::{self, CloseProgress};
use super::collective::exchange::{self as collective, Collective, CollectiveBuffers, CollectiveLengths};
use super::collective::groups::{GroupHandle, OnJoined};
use super::completions::{Redirect, Side, bind_once};
use super::connection::traffic;
use super::endpoint::{Endpoint, Scope};
use super::events::Event;
use super::handles::{AddressVectorHandle, SharedReceivesHandle};
use super::headers::RemoteAddress;
use super::limits::{ContextIndex, MESSAGE_OVERHEAD, THROTTLED_EAGER_LIMIT};
use super::multiplexer::{Multiplexer, Shared};
use super::one_sided::{self, Flush, Update};
use super::pressure::{self, Presence};
use super::request::{
    CompletionInfo, Filter, PeekMode, Receive, Request, RequestKind, ShortAtomic, ShortMessage,
};
use super::scheduler::Occasion;
use super::{atomic, eager, receive, rma, snapshot, transmit};

/// A shorter message counts for this much towards a sender's next poll, since its receiver must hold the envelope.
const LEAST_COUNTED: usize = 32;
/// Active messages count for less by this factor. A poll between their sends has to copy whatever it takes in.
const ACTIVE_DISCOUNT: usize = 16;

/// What the application's poll for active messages has done.
#[derive(Clone, Copy, Debug)]
pub struct Polled {
    pub messages: u32,
    /// The application must take them before it gets further messages.
    pub has_events: bool,
}

/// One endpoint of an [`Engine`](super::engine::Engine), borrowed for a call.
///
/// Each kind of operation has a general call, and the most frequent have a `try_` one too, which is the fast path. That
/// either does the whole job or returns having done nothing, and then the caller makes the general call. An operation that was
/// accepted ends with a completion; one that was refused with an error has none.
pub struct EndpointMut<'a, T> {
    pub(super) multiplexer: &'a mut Multiplexer<T>,
    pub(super) shared: &'a mut Shared,
    pub(super) index: EndpointIndex,
}

impl<T: Transport> EndpointMut<'_, T> {
    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut Endpoint {
        &mut self.shared.endpoints[self.index]
    }

    #[inline(always)]
    pub(super) fn with_scope<R>(&mut self, work: impl FnOnce(&mut Scope<'_>, &mut T) -> R) -> R {
        let (mut scope, transport) = self
            .multiplexer
            .borrow(self.shared, self.index)
            .expect("the endpoint was there when it was borrowed");
        work(&mut scope, transport)
    }

    /// Sends at once what a call has queued, such as a CTS, which should not wait for the next poll.
    #[inline(always)]
    pub(super) fn send_queued(&mut self) {
        self.multiplexer.run_scheduled(self.shared, Occasion::Call);
    }

    pub fn transport(&mut self) -> &mut T {
        &mut self.multiplexer.transport
    }

    pub fn name(&self) -> Name {
        *self.multiplexer.transport.name(self.index)
    }

    // Binding.

    /// `changes` is given for an address vector that other processes change.
    pub fn bind_address_vector(
        &mut self,
        handle: AddressVectorHandle,
        changes: Option<AddressChanges>,
    ) -> Result<()> {
        bind_once(&mut self.state().address_vector, handle)?;
        self.state().address_replica = changes.map(|changes| Box::new(Replica::new(changes)));
        Ok(())
    }

    pub fn bind_queue(
        &mut self,
        context_index: ContextIndex,
        side: Side,
        queue: Arc<CompletionQueue>,
    ) -> Result<()> {
        self.state().completions.bindings_mut(context_index).bind_queue(side, queue)
    }

    /// `events` holds any of the flags `SEND`, `RECEIVE`, `READ`, `WRITE`, `REMOTE_READ` and `REMOTE_WRITE`.
    pub fn bind_counter(
        &mut self,
        context_index: ContextIndex,
        events: Flags,
        counter: &Arc<Counter>,
    ) -> Result<()> {
        let completions = &mut self.state().completions;
        completions.bindings_mut(context_index).bind_counter(events, counter)?;
        if events.intersects(Flags::REMOTE_READ | Flags::REMOTE_WRITE)
            && !std::mem::replace(&mut completions.counts_remote_access, true)
        {
            self.with_scope(|scope, transport| rma::withdraw_region_keys(scope, transport.directory()));
        }
        Ok(())
    }

    pub fn has_bindings(&mut self, context_index: ContextIndex) -> bool {
        !self.state().completions.bindings(context_index).is_empty()
    }

    pub fn bind_shared_receives(
        &mut self,
        context_index: ContextIndex,
        handle: SharedReceivesHandle,
    ) -> Result<()> {
        bind_once(&mut self.state().receiving(context_index).shared, handle)
    }

    /// Has the shared receives that this context fills reported, whether or not they ask for that.
    pub fn report_all_shared_receives(&mut self, context_index: ContextIndex) {
        let receiving = self.state().receiving(context_index);
        if receiving.shared.is_some() {
            receiving.forced_flags = Flags::REPORT;
        }
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn min_multi_receive(&mut self, context_index: ContextIndex) -> &mut usize {
        &mut self.state().receiving(context_index).min_multi_receive
    }

    // Sends, RMA and atomics.

    #[inline(always)]
    pub fn try_send(&mut self, message: ShortMessage<'_>) -> bool {
        let sent = self.with_scope(
            #[inline(always)]
            |scope, transport| eager::try_send(scope, transport, message),
        );
        self.count_message(sent, message.payload.len())
    }

    /// Does the same on a connection, which needs no address.
    #[inline(always)]
    pub fn try_send_connected(&mut self, context_index: ContextIndex, message: ShortMessage<'_>) -> bool {
        let sent = self.with_scope(
            #[inline(always)]
            |scope, transport| traffic::try_send(scope, transport, context_index, message),
        );
        self.count_message(sent, message.payload.len())
    }

    #[inline(always)]
    fn count_message(&mut self, sent: Option<Peer>, len: usize) -> bool {
        let Some(peer) = sent else { return false };
        self.multiplexer.count_sent(self.shared, peer, len.max(LEAST_COUNTED));
        true
    }

    /// `results` lends the buffer of an atomic that fetches, which is as long as its operands.
    #[inline(always)]
    pub fn try_atomic(&mut self, atomic: ShortAtomic<'_>, results: impl FnOnce() -> Buffer) -> bool {
        let sent = self.with_scope(
            #[inline(always)]
            |scope, transport| atomic::try_send(scope, transport, atomic, results),
        );
        let Some(peer) = sent else { return false };
        // An application that only injects would never take the responses.
        if !atomic.completion.flags.contains(Flags::READ) {
            self.multiplexer.count_sent(self.shared, peer, atomic.operands.len().max(LEAST_COUNTED));
        }
        true
    }

    /// Posts a send, write, read or atomic. They queue without limit, but for injects and the sends of a paused
    /// connection, which get [`Error::Again`].
    pub fn transmit(&mut self, to: Address, request: Request, redirect: Redirect) -> Result<()> {
        let Request { completion, data, .. } = request;
        if T::HAS_FAST_PATH
            && !redirect.is_deferred
            && let RequestKind::Message { tag } = request.kind
            && let Some(payload) = request.buffer.whole()
            && let message = (ShortMessage { to, completion, tag, data, payload })
            && match redirect.context_index {
                0 => self.try_send(message),
                context_index => self.try_send_connected(context_index, message),
            }
        {
            return Ok(());
        }
        let len = request.buffer.len();
        match self.with_scope(|scope, transport| transmit::post(scope, transport, to, request, redirect)) {
            Ok(Some(peer)) if !completion.flags.contains(Flags::READ) => self.count_queued(peer, len),
            Ok(_) => {}
            Err(Error::Again) => {
                // Two applications that flood each other may do nothing but try again.
                self.poll_for_application(Presence::Poll);
                return Err(Error::Again);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn count_queued(&mut self, peer: Peer, len: usize) {
        // An RTS leaves no payload with the receiver, but a run of them should get its answers soon.
        let is_eager =
            len <= THROTTLED_EAGER_LIMIT || len <= self.multiplexer.transport.limits(peer).eager_limit;
        let bytes = if is_eager { len.max(LEAST_COUNTED) } else { THROTTLED_EAGER_LIMIT };
        self.multiplexer.count_sent(self.shared, peer, bytes);
    }

    /// Polls during a call by which the application shows that it is waiting.
    fn poll_for_application(&mut self, presence: Presence) {
        self.with_scope(|scope, transport| pressure::note_presence(scope, transport, presence));
        self.multiplexer.progress(self.shared);
    }

    pub fn check_address(&mut self, to: Address) -> Result<()> {
        if self.state().connections.is_hub {
            return Ok(());
        }
        self.with_scope(|scope, _| scope.name_at(scope.addresses().split(to).address).map(drop))
    }

    /// Reports an operation that was accepted for later, and will never be posted.
    pub fn report_failure(&mut self, completion: CompletionInfo, redirect: &Redirect, failure: &Failure) {
        self.state().completions.report_failure(completion, redirect, failure);
    }

    // Receives.

    /// Its fast path is [`Engine::try_receive`](super::engine::Engine::try_receive).
    pub fn receive(&mut self, filter: Filter, receive: Receive, redirect: Redirect) -> Result<()> {
        self.with_scope(|scope, _| receive::post(scope, filter, receive, redirect))?;
        self.send_queued();
        Ok(())
    }

    /// Polls, and then reports the oldest message that matches, or that there is none. The receive has no buffer.
    pub fn peek(&mut self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        self.with_scope(|scope, _| receive::check_peek(scope, filter, &receive, mode))?;
        self.poll_for_application(Presence::Peek);
        self.with_scope(|scope, transport| {
            receive::peek(scope, transport.directory(), filter, receive, mode)
        })?;
        self.send_queued();
        Ok(())
    }

    /// Takes the message that a peek with the same context has claimed.
    pub fn receive_claimed(&mut self, receive: Receive) -> Result<()> {
        self.with_scope(|scope, _| receive::receive_claimed(scope, receive))?;
        self.send_queued();
        Ok(())
    }

    /// Cancels one receive with this context that no message has matched, if there is one.
    pub fn cancel(&mut self, context_index: ContextIndex, context: u64) {
        self.with_scope(|scope, _| receive::cancel(scope, context_index, context));
    }

    // Collectives.

    /// Makes a group, which can be used once [`Self::join`] has reported.
    pub fn create_group(&mut self, members: &[Address]) -> Result<GroupHandle> {
        self.with_scope(|scope, transport| collective::create(scope, transport, members))
    }

    pub fn join(&mut self, group: GroupHandle, on_joined: OnJoined) {
        self.with_scope(|scope, transport| collective::join(scope, transport, group, on_joined));
    }

    /// Cancels what the group has under way.
    pub fn leave(&mut self, group: GroupHandle) {
        self.with_scope(|scope, _| collective::leave(scope, group));
    }

    /// `lend` is told how many bytes this member gives and gets, and lends those.
    pub fn start_collective(
        &mut self,
        group: GroupHandle,
        operation: Collective,
        lend: impl FnOnce(CollectiveLengths) -> Result<CollectiveBuffers>,
    ) -> Result<()> {
        self.with_scope(|scope, transport| collective::start(scope, transport, group, operation, lend))
    }

    // Active messages, and RMA beside them. These are only for an endpoint that was opened for them.

    /// Returns the payload's length, or `None` if nothing was done.
    #[inline(always)]
    pub fn try_send_active(
        &mut self,
        to: &Destination,
        handler: u8,
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let peer = to.clear_session(&self.multiplexer.channels)?;
        let len = active::try_send(&mut self.multiplexer.transport, peer, handler, payload)?;
        self.count_active(peer, len);
        Some(len)
    }

    /// Returns the payload's length, or `None` until [`Self::is_clear`].
    pub fn send_active(
        &mut self,
        to: &Destination,
        handler: u8,
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let (peer, len) = self.if_clear(to, |scope, transport, peer| {
            (peer, active::post(scope, transport, peer, handler, payload))
        })?;
        self.count_active(peer, len);
        Some(len)
    }

    /// Sends a message of over [`MAX_PAYLOAD`](crate::transport::frame::MAX_PAYLOAD) straight from its buffer, and copies
    /// it only if the path is full. Returns `None` until [`Self::is_clear`].
    pub fn send_long_active(&mut self, to: &Destination, handler: u8, buffer: Buffer) -> Option<()> {
        let len = buffer.len();
        let request = Request::new(CompletionInfo::SILENT, RequestKind::Active { handler }, buffer);
        let peer = self.if_clear(to, |scope, transport, peer| {
            transmit::queue(scope, transport, peer, request);
            if scope.channels.in_flight(peer).copy_active_message() {
                transport.wake_helper_soon();
            }
            peer
        })?;
        self.count_active(peer, len);
        Some(())
    }

    #[inline(always)]
    fn count_active(&mut self, peer: Peer, len: usize) {
        self.multiplexer.count_sent(self.shared, peer, (len + MESSAGE_OVERHEAD) / ACTIVE_DISCOUNT);
    }

    pub fn is_clear(&mut self, to: &Destination) -> bool {
        self.with_scope(|scope, transport| active::is_clear(scope, transport, to))
    }

    /// Runs `post` on the session with a peer. Returns `None` until [`Self::is_clear`].
    #[inline(always)]
    fn if_clear<R>(
        &mut self,
        to: &Destination,
        post: impl FnOnce(&mut Scope<'_>, &mut T, Peer) -> R,
    ) -> Option<R> {
        self.with_scope(|scope, transport| {
            active::clear_session(scope, transport, to).map(|peer| post(scope, transport, peer))
        })
    }

    /// Starts a [read or a write](Request::rma). Like the next two, it returns `None` until [`Self::is_clear`].
    pub fn transfer(&mut self, to: &Destination, request: Request) -> Option<()> {
        self.if_clear(to, |scope, transport, peer| one_sided::transfer(scope, transport, peer, request))
    }

    /// Writes a payload that fits a frame, and returns its length.
    #[inline(always)]
    pub fn write_copy(
        &mut self,
        to: &Destination,
        completion: CompletionInfo,
        remote: RemoteAddress,
        payload: &mut impl Payload,
    ) -> Option<usize> {
        self.if_clear(to, |scope, transport, peer| {
            one_sided::write_copy(scope, transport, peer, completion, remote, payload)
        })
    }

    #[inline(always)]
    pub fn update(&mut self, to: &Destination, completion: CompletionInfo, update: Update<'_>) -> Option<()> {
        self.if_clear(to, |scope, transport, peer| {
            one_sided::update(scope, transport, peer, completion, update)
        })
    }

    /// Lets nothing that is sent from now on take effect before what has been. Without a destination, that goes for all.
    pub fn fence(&mut self, to: Option<&Destination>) {
        self.with_scope(|scope, transport| one_sided::fence(scope, transport, to));
    }

    /// Asks whether all that was sent to a peer would outlive this process, and all the operations on its memory have
    /// ended. With a context, [`Flush::Begun`] is followed by a completion.
    pub fn flush(&mut self, to: &Destination, context: Option<u64>) -> Flush {
        self.with_scope(|scope, transport| one_sided::flush(scope, transport, to, context))
    }

    pub fn is_flushed(&mut self) -> bool {
        self.with_scope(one_sided::is_flushed)
    }

    /// Lets go of the memory of those operations with a peer whose contexts are chosen. Returns the contexts that will
    /// now get no completion.
    pub fn withdraw(&mut self, to: &Destination, is_chosen: impl Fn(u64) -> bool) -> Vec<u64> {
        let peer = self.multiplexer.transport.directory().find(self.index, to.key());
        let contexts = peer.map(|peer| self.with_scope(|scope, _| close::cancel(scope, peer, is_chosen)));
        self.send_queued();
        contexts.unwrap_or_default()
    }

    /// Whether a peer has ever asked to read, write or update a region.
    pub fn is_target_of_rma(&mut self) -> bool {
        active::state(self.state()).is_target_of_rma
    }

    /// Returns true if a peer has changed some region since the last call.
    pub fn take_news_of_writes(&mut self) -> bool {
        std::mem::take(&mut active::state(self.state()).was_written)
    }

    /// Gives `handle` the messages that have come, in place, unless events are waiting, which come first.
    #[inline(always)]
    pub fn poll_active(&mut self, mut handle: impl FnMut(u8, Span<'_>)) -> Polled {
        let mut messages = 0;
        let has_news = self.has_events()
            || self.multiplexer.poll_into(
                self.shared,
                #[inline(always)]
                |handler, payload| {
                    messages += 1;
                    handle(handler, payload);
                },
            );
        if !(has_news | self.multiplexer.run_scheduled(self.shared, Occasion::Poll)) {
            return Polled { messages: 0, has_events: false };
        }
        Polled { messages, has_events: self.has_events() }
    }

    #[inline(always)]
    pub fn has_events(&mut self) -> bool {
        self.state().active.as_ref().is_some_and(|active| !active.events.is_empty())
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.with_scope(|scope, _| active::next_event(scope));
        // Taking it may have lifted a throttle.
        self.send_queued();
        event
    }

    // Peers.

    /// Returns the session that something has been sent by to `address`.
    pub fn session(&mut self, address: Address) -> Option<Peer> {
        self.state().peers.session(address)
    }

    /// Describes the peer at `address` without making contact. `describe` gives the transport's view of a session.
    pub fn peer_snapshot(
        &mut self,
        address: Address,
        describe: impl FnOnce(&T, Peer) -> stat::Peer,
    ) -> Result<stat::Peer> {
        self.with_scope(|scope, transport| {
            let key = scope.key_at(address)?;
            let peer = match transport.directory().find(scope.endpoint.index(), key) {
                Some(peer) => Some(describe(transport, peer)),
                None => {
                    scope.endpoint.peers.ended.get(&key).map(|session| snapshot::ended_peer(key, session))
                }
            };
            Ok(stat::Peer {
                party: Party { address: Some(address), ..Party::new(key) },
                ..peer.unwrap_or_default()
            })
        })
    }

    // Closing.

    /// After this, one context of a scalable endpoint touches no application memory and reports nothing.
    pub fn close_context(&mut self, context_index: ContextIndex, side: Side) {
        self.with_scope(|scope, transport| close::close_context(scope, transport, context_index, side));
    }

    /// After this the endpoint touches no application memory and reports nothing.
    pub fn begin_close(&mut self) {
        self.with_scope(close::begin);
    }

    pub fn continue_close(&mut self, request: CloseRequest) -> CloseProgress {
        self.with_scope(|scope, transport| close::step(scope, transport, request))
    }
}
