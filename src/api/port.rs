//! The handle of an endpoint that carries active messages, and RMA beside them.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use crate::bulk::Access;
use crate::completion::{CompletionQueue, Readers};
use crate::error::Result;
use crate::memory;
use crate::progress::Progress;
use crate::protocol::{
    CompletionInfo, Destination, EndpointConfig, EndpointHandle, EndpointMut, Engine, Event, Flush, Polled,
    ProgressModel, RemoteAddress, Request, Side, Update,
};
use crate::settings::Settings;
use crate::sys::buffer::Buffer;
use crate::sys::signal::Signal;
use crate::sys::span::Span;
use crate::transport::frame::Payload;
use crate::transport::name::Name;
use crate::transport::{Identity, SystemTransport};

use super::registry::{Activity, Holder, Member, Registry};
use super::shard::Shard;
use super::state::{CLOSED, State};

/// A port's shard has no other endpoint. As a constant, its handle costs a send no load to wait for.
const ENDPOINT: EndpointHandle = EndpointHandle::FIRST;

/// What peers and the caller need to know of a port.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub name: Name,
    pub verbs_gigabits: Option<u32>,
}

/// An endpoint for a caller that does its own matching, in a shard of its own.
///
/// [`Self::send`] takes a message, or refuses it until [`Self::is_clear`]. [`Self::poll`] runs the
/// caller's handler on the messages that have come. When it says that there are events, those are older, and the caller
/// takes them with [`Self::next_event`] before it gets more. To sleep, it calls [`Self::arm`] and waits for
/// [`Self::descriptor`].
///
/// Reads, writes and atomics are refused in the same way. They and flushes report to [`Self::completions`].
pub struct Port {
    shard: Arc<Shard>,
    holder: Arc<Holder>,
    completions: Arc<CompletionQueue>,
    signal: Arc<Signal>,
}

/// Ends the holder's [`Activity`] when it is dropped.
struct Busy<'a>(&'a Holder);

impl Drop for Busy<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(Activity::Plain);
    }
}

impl Port {
    /// Peers may use the regions of `registry`. Its calls must not overlap, and a handler or a payload must
    /// not call the port.
    pub fn open(settings: Settings, registry: &Registry) -> Result<(Self, Description)> {
        memory::set_cache_limit(settings.verbs.cache_limit);
        let shard = Shard::open(Arc::new(settings), ProgressModel::Manual, 0, Engine::default())?;
        let signal = Arc::new(Signal::with_descriptor()?);
        let holder = Arc::<Holder>::default();
        let member = Member { holder: holder.clone(), domain: Arc::downgrade(&shard) as Weak<Shard> };
        shard.control(|state| {
            state.holder = Some(holder.clone());
            state.engine.share_regions(registry.source_for(member));
        })?;
        let config = EndpointConfig {
            active_signal: Some(signal.clone()),
            remote_access: Access::all(),
            ..Default::default()
        };
        let handle = shard.open_endpoint(Identity::default(), config)?;
        assert_eq!(handle, ENDPOINT, "the shard is new");
        let completions = Arc::new(CompletionQueue::new(Readers::One, signal.clone()));
        let port = Self { shard, holder, completions, signal };
        port.enter(|endpoint| endpoint.bind_queue(0, Side::Transmit, port.completions.clone()))??;
        let description = port.enter(|endpoint| Description {
            name: endpoint.name(),
            verbs_gigabits: endpoint.transport().verbs_gigabits(),
        })?;
        Ok((port, description))
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut EndpointMut<'_, SystemTransport>) -> R) -> Result<R> {
        self.shard.enter(|state| Ok(work(&mut state.endpoint(ENDPOINT)?)))
    }

    #[inline(always)]
    fn begin(&self, activity: Activity) -> Busy<'_> {
        self.holder.set(activity);
        Busy(&self.holder)
    }

    /// Enters for a call that runs a payload's code.
    #[inline(always)]
    fn enter_calling_back<R>(
        &self,
        work: impl FnOnce(&mut EndpointMut<'_, SystemTransport>) -> R,
    ) -> Result<R> {
        let _busy = self.begin(Activity::CallingBack);
        self.shard.enter(|state| {
            let outcome = work(&mut state.endpoint(ENDPOINT)?);
            self.holder.deregister_closed(&mut state.engine);
            Ok(outcome)
        })
    }

    /// Whether the caller is inside a handler or a payload, from where it must make no other call.
    #[inline(always)]
    pub fn is_calling_back(&self) -> bool {
        !self.holder.is(Activity::Plain)
    }

    /// The fast path of [`Self::send`] and [`Self::send_long`]. Returns `None` if nothing was done.
    #[inline(always)]
    pub fn try_send(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Option<usize> {
        let _busy = self.begin(Activity::CallingBack);
        self.shard.enter_at_once(
            #[inline(always)]
            |state| {
                let len = state.engine.endpoint(ENDPOINT)?.try_send_active(to, handler, payload);
                self.holder.deregister_closed(&mut state.engine);
                len
            },
        )?
    }

    /// Takes up to [`MAX_PAYLOAD`](super::MAX_PAYLOAD) bytes and returns how many, or `None` until [`Self::is_clear`].
    pub fn send(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Result<Option<usize>> {
        self.enter_calling_back(|endpoint| endpoint.send_active(to, handler, payload))
    }

    /// Takes a longer message, of up to [`LONGEST_ACTIVE`](super::LONGEST_ACTIVE), whose buffer is lent only for the call.
    pub fn send_long(&self, to: &Destination, handler: u8, buffer: Buffer) -> Result<Option<()>> {
        self.enter(|endpoint| endpoint.send_long_active(to, handler, buffer))
    }

    pub fn is_clear(&self, to: &Destination) -> Result<bool> {
        self.enter(|endpoint| endpoint.is_clear(to))
    }

    /// Starts a [read or a write](Request::rma). Like the next two, it returns `None` until [`Self::is_clear`].
    pub fn transfer(&self, to: &Destination, request: Request) -> Result<Option<()>> {
        self.enter(|endpoint| endpoint.transfer(to, request))
    }

    /// Writes up to [`MAX_PAYLOAD`](super::MAX_PAYLOAD) bytes, and returns how many.
    #[inline(always)]
    pub fn write_copy(
        &self,
        to: &Destination,
        completion: CompletionInfo,
        remote: RemoteAddress,
        payload: &mut impl Payload,
    ) -> Result<Option<usize>> {
        self.enter_calling_back(|endpoint| endpoint.write_copy(to, completion, remote, payload))
    }

    #[inline(always)]
    pub fn update(
        &self,
        to: &Destination,
        completion: CompletionInfo,
        update: Update<'_>,
    ) -> Result<Option<()>> {
        self.enter(|endpoint| endpoint.update(to, completion, update))
    }

    /// Lets go of the memory of those operations with a peer whose contexts are chosen. Returns the contexts that will
    /// now get no completion.
    pub fn withdraw(&self, to: &Destination, is_chosen: impl Fn(u64) -> bool) -> Result<Vec<u64>> {
        self.enter(|endpoint| endpoint.withdraw(to, is_chosen))
    }

    /// Lets nothing that is sent from now on take effect before what has been. Without a destination, that goes for all.
    pub fn fence(&self, to: Option<&Destination>) -> Result<()> {
        self.enter(|endpoint| endpoint.fence(to))
    }

    /// Asks whether all that was sent to a peer would outlive this process, and all the operations on its memory have
    /// ended. With a context, [`Flush::Begun`] is followed by a completion.
    pub fn flush(&self, to: &Destination, context: Option<u64>) -> Result<Flush> {
        self.enter(|endpoint| endpoint.flush(to, context))
    }

    /// Asks the same for all peers.
    pub fn is_flushed(&self) -> Result<bool> {
        self.enter(|endpoint| endpoint.is_flushed())
    }

    #[inline(always)]
    pub fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    /// Gives `handle` the messages that have come, in place, unless events are waiting.
    #[inline(always)]
    pub fn poll(&self, mut handle: impl FnMut(u8, Span<'_>)) -> Result<Polled> {
        let _busy = self.begin(Activity::Polling);
        let polled = self.shard.enter_at_once(
            #[inline(always)]
            |state| self.poll_in(state, &mut handle),
        );
        match polled.flatten() {
            Some(polled) => Ok(polled),
            None => self.poll_with_lock(handle),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_with_lock(&self, handle: impl FnMut(u8, Span<'_>)) -> Result<Polled> {
        self.shard.enter(|state| self.poll_in(state, handle).ok_or(CLOSED))
    }

    /// Returns `None` if the port has been closed.
    #[inline(always)]
    fn poll_in(&self, state: &mut State, mut handle: impl FnMut(u8, Span<'_>)) -> Option<Polled> {
        // Whoever armed it is polling now, or is another thread that would miss what this poll takes.
        self.signal.notify();
        state.begin_poll();
        let polled = state.engine.endpoint(ENDPOINT)?.poll_active(
            #[inline(always)]
            |handler, payload| {
                self.holder.set(Activity::CallingBack);
                handle(handler, payload);
            },
        );
        self.holder.deregister_closed(&mut state.engine);
        Some(polled)
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        self.enter(|endpoint| endpoint.next_event())
    }

    /// After [`Self::arm`], it becomes readable once there is an event or a completion, a peer has become clear, or one
    /// has written to a region.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.signal.descriptor()
    }

    /// Returns false if the caller should poll again instead of sleeping.
    pub fn arm(&self) -> Result<bool> {
        self.shard.enter(|state| {
            self.signal.arm_descriptor();
            let may_sleep = state.prepare_sleep(&self.signal) && self.completions.waiting() == 0;
            let mut endpoint = state.endpoint(ENDPOINT)?;
            // The helper thread may have made the write just after the caller looked at its memory.
            Ok(!endpoint.take_news_of_writes() && may_sleep && !endpoint.has_events())
        })
    }

    /// Whether a peer has ever asked to read, write or update a region. The first such request wakes a sleeper.
    pub fn is_target_of_rma(&self) -> Result<bool> {
        self.enter(|endpoint| endpoint.is_target_of_rma())
    }

    /// Wakes a sleeper, for work that the caller has found for itself.
    pub fn wake(&self) {
        self.signal.notify();
    }

    /// Waits until what was sent has been delivered.
    pub fn close(&self) -> Result<()> {
        self.shard.close_endpoint(ENDPOINT)
    }
}
