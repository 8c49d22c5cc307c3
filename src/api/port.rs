//! The handle of an endpoint that carries active messages.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::error::Result;
use crate::progress::Progress;
use crate::protocol::{
    Destination, EndpointConfig, EndpointHandle, EndpointMut, Event, Flush, Polled, ProgressModel,
};
use crate::settings::Settings;
use crate::sys::lock::Serialized;
use crate::sys::signal::Signal;
use crate::sys::span::Span;
use crate::transport::frame::Payload;
use crate::transport::name::Name;
use crate::transport::{Identity, SystemTransport};

use super::domain::Domain;
use super::state::{CLOSED, State};

/// A port's domain has no other endpoint. As a constant, its handle costs a send no load to wait for.
const ENDPOINT: EndpointHandle = EndpointHandle::FIRST;

/// What peers and the caller need to know of a port.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub name: Name,
    pub verbs_gigabits: Option<u32>,
}

/// An endpoint for a caller that does its own matching, in a domain of its own.
///
/// [`Self::send`] takes a message of one frame, or refuses it until [`Self::is_clear`]. [`Self::poll`] runs the
/// caller's handler on the messages that have come. When it says that there are events, those are older, and the caller
/// takes them with [`Self::next_event`] before it gets more. To sleep, it calls [`Self::arm`] and waits for
/// [`Self::descriptor`].
pub struct Port {
    domain: Arc<Domain>,
    signal: Arc<Signal>,
}

impl Port {
    /// `serialized` covers every call, so a handler or a payload must not call the port.
    pub fn open(settings: Settings, serialized: Serialized) -> Result<(Self, Description)> {
        let domain = Domain::open(Arc::new(settings), Some(serialized), ProgressModel::Manual)?;
        let signal = Arc::new(Signal::with_descriptor()?);
        let config = EndpointConfig { active_signal: Some(signal.clone()), ..Default::default() };
        let handle = domain.open_endpoint(Identity::default(), config)?;
        assert_eq!(handle, ENDPOINT, "the domain is new");
        let port = Self { domain, signal };
        let description = port.enter(|endpoint| Description {
            name: endpoint.name(),
            verbs_gigabits: endpoint.transport().verbs_gigabits(),
        })?;
        Ok((port, description))
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut EndpointMut<'_, SystemTransport>) -> R) -> Result<R> {
        self.domain.enter(|state| Ok(work(&mut state.endpoint(ENDPOINT)?)))
    }

    /// The fast path of [`Self::send`]. Returns `None` if nothing was done.
    #[inline(always)]
    pub fn try_send(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Option<usize> {
        self.domain.enter_at_once(
            #[inline(always)]
            |state| state.engine.endpoint(ENDPOINT)?.try_send_active(to, handler, payload),
        )?
    }

    /// Takes up to [`MAX_PAYLOAD`](super::MAX_PAYLOAD) bytes and returns how many, or `None` until [`Self::is_clear`].
    pub fn send(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Result<Option<usize>> {
        self.enter(|endpoint| endpoint.send_active(to, handler, payload))
    }

    pub fn is_clear(&self, to: &Destination) -> Result<bool> {
        self.enter(|endpoint| endpoint.is_clear(to))
    }

    /// Asks whether all that was sent to a peer would outlive this process. With a token, [`Flush::Begun`] is followed
    /// by an [`Event::Flushed`].
    pub fn flush(&self, to: &Destination, token: Option<usize>) -> Result<Flush> {
        self.enter(|endpoint| endpoint.flush(to, token))
    }

    /// Asks the same for all peers.
    pub fn is_flushed(&self) -> Result<bool> {
        self.enter(|endpoint| endpoint.is_flushed())
    }

    /// Gives `handle` the messages that have come, in place, unless events are waiting.
    #[inline(always)]
    pub fn poll(&self, mut handle: impl FnMut(u8, Span<'_>)) -> Result<Polled> {
        let polled = self.domain.enter_at_once(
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
        self.domain.enter(|state| self.poll_in(state, handle).ok_or(CLOSED))
    }

    /// Returns `None` if the port has been closed.
    #[inline(always)]
    fn poll_in(&self, state: &mut State, handle: impl FnMut(u8, Span<'_>)) -> Option<Polled> {
        // Whoever armed it is polling now, or is another thread that would miss what this poll takes.
        self.signal.notify();
        state.begin_poll();
        Some(state.engine.endpoint(ENDPOINT)?.poll_active(handle))
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        self.enter(|endpoint| endpoint.next_event())
    }

    /// After [`Self::arm`], it becomes readable once there is an event or a peer has become clear.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.signal.descriptor()
    }

    /// Returns false if the caller should poll again instead of sleeping.
    pub fn arm(&self) -> Result<bool> {
        self.domain.enter(|state| {
            self.signal.arm_descriptor();
            Ok(state.prepare_sleep(&self.signal) && !state.endpoint(ENDPOINT)?.has_events())
        })
    }

    /// Wakes a sleeper, for work that the caller has found for itself.
    pub fn wake(&self) {
        self.signal.notify();
    }

    /// Waits until what was sent has been delivered.
    pub fn close(&self) -> Result<()> {
        self.domain.close_endpoint(ENDPOINT)
    }
}
