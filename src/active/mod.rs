//! Active messages: a frame with the number of its handler, for a caller that does its own matching.
//!
//! Only the application's poll runs a handler. What the helper takes in meanwhile waits as an [`Event`].

mod books;
mod snapshot;
mod state;

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::error::{Error, Failure, Result};
use crate::progress::{self, Attended, Client, CloseStep, HelperHandle, Progress};
use crate::settings::Settings;
use crate::sys::lock::{Lock, LockError, Serialized};
use crate::sys::signal::Signal;
use crate::sys::span::Span;
use crate::transport::CloseMode;
use crate::transport::Transport as _;
use crate::transport::frame::{Payload, Peer};
use crate::transport::name::{Name, PeerKey};
use crate::transport::{Identity, SystemTransport};

use state::State;

/// Handlers are numbered below this.
pub const HANDLERS: u8 = 32;

/// A peer, and where its session was last found.
#[derive(Debug)]
pub struct Destination {
    name: Name,
    key: PeerKey,
    peer: Cell<Peer>,
}

impl Destination {
    pub fn new(name: Name) -> Self {
        Self { name, key: name.key(), peer: Cell::new(Peer::MAX) }
    }

    pub fn key(&self) -> PeerKey {
        self.key
    }
}

#[derive(Debug)]
pub enum Event {
    Message {
        handler: u8,
        bytes: Vec<u8>,
    },
    Flushed {
        token: usize,
        failure: Option<Failure>,
    },
    /// Nothing more may be sent to the peer: a new session would hide what this one has lost.
    Down {
        key: PeerKey,
        failure: Failure,
        has_spoken: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Done,
    Begun,
    /// As for a send.
    Refused,
}

/// What a poll has left to do.
#[derive(Clone, Copy, Debug)]
pub struct Polled {
    pub messages: u32,
    pub has_events: bool,
}

pub struct Port {
    /// Empty only while the port is being opened, and once it is closed.
    state: Lock<Option<State>>,
    watch: Arc<HelperHandle>,
    signal: Arc<Signal>,
}

/// What peers and the caller need to know of a port.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub name: Name,
    pub verbs_gigabits: Option<u32>,
}

impl Port {
    /// `serialized` covers every call, so a handler or a payload must not call the port.
    pub fn open(settings: Settings, serialized: Serialized) -> Result<(Arc<Self>, Description)> {
        let (helper, signal) = (progress::start()?, Arc::new(Signal::with_descriptor()?));
        let port = Arc::new_cyclic(|port: &Weak<Self>| Self {
            state: Lock::new(None, Some(serialized)),
            watch: Arc::new(helper.watch(port.clone())),
            signal,
        });
        let limit = settings.unexpected_limit;
        let mut transport =
            SystemTransport::open(0, Identity::default(), Arc::new(settings), port.watch.clone())?;
        transport.make_frames_writable();
        let description =
            Description { name: *transport.name(0), verbs_gigabits: transport.verbs_gigabits() };
        let opened = State::new(transport, port.watch.clone(), port.signal.clone(), limit);
        port.state.enter(|state| *state = Some(opened))?;
        Ok((port, description))
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.watch.check_process()?;
        self.state
            .enter(
                #[inline(always)]
                |state| state.as_mut().map(work),
            )?
            .ok_or(Error::BadState("the port is closed"))
    }

    /// The usual case of [`Self::send`]. `None` if it is not that, and nothing was done.
    #[inline(always)]
    pub fn send_at_once(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Option<usize> {
        self.watch.is_in_own_process().then_some(())?;
        self.state.enter_for_free(
            #[inline(always)]
            |state| state.as_mut()?.send_at_once(to, handler, payload),
        )?
    }

    /// Takes up to [`crate::transport::frame::MAX_PAYLOAD`], and returns the length. `None` until [`Self::is_clear`].
    pub fn send(&self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Result<Option<usize>> {
        self.enter(|state| state.send(to, handler, payload))
    }

    pub fn is_clear(&self, to: &Destination) -> Result<bool> {
        self.enter(|state| state.is_clear(to))
    }

    /// Asks whether all that was sent to a peer would outlive this process. With a token, [`Flush::Begun`] is followed
    /// by an [`Event::Flushed`].
    pub fn flush(&self, to: &Destination, token: Option<usize>) -> Result<Flush> {
        self.enter(|state| state.flush(to, token))
    }

    /// As [`Self::flush`], for all peers.
    pub fn is_flushed(&self) -> Result<bool> {
        self.enter(|state| state.is_flushed())
    }

    /// Hands over messages in place, unless events are waiting, which come first.
    #[inline(always)]
    pub fn poll(&self, handle: impl FnMut(u8, Span<'_>)) -> Result<Polled> {
        self.enter(
            #[inline(always)]
            |state| state.poll(handle),
        )
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        self.enter(State::next_event)
    }

    /// Readable once there is an event, or a peer has become clear, after [`Self::arm`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.signal.descriptor()
    }

    /// False if the caller should poll on.
    pub fn arm(&self) -> Result<bool> {
        self.watch.check_process()?;
        self.signal.arm_descriptor();
        self.enter(|state| state.prepare_sleep(&self.signal) && !state.has_events())
    }

    /// For work that the caller has found for itself.
    pub fn wake(&self) {
        self.signal.notify();
    }

    /// Delivers what was sent.
    pub fn close(&self) -> Result<()> {
        let patience = self.enter(State::begin_close)?;
        progress::linger(patience, |is_overdue| {
            self.enter(|state| state.continue_close(CloseMode::Goodbye, is_overdue))
        })?;
        Ok(self.state.enter(|state| *state = None)?)
    }
}

impl Client for Port {
    fn attend(&self, away: bool) -> Attended {
        // While it opens, a first contact may come before the state does.
        self.state.try_visit(|state| state.as_mut().map_or(Attended::Busy, |state| state.attend(away))).into()
    }

    fn barrier_ready(&self) {
        self.state.drop_fence();
    }

    fn snapshot(&self, limit: usize) -> std::result::Result<Vec<crate::stat::Endpoint>, LockError> {
        self.state.try_visit(|state| state.iter().map(|state| state.snapshot(limit)).collect())
    }

    fn begin_exit(&self) -> std::result::Result<Duration, LockError> {
        self.state.try_visit(|state| state.as_mut().map(State::begin_close).unwrap_or_default())
    }

    fn continue_exit(&self, is_overdue: bool) -> std::result::Result<CloseStep, LockError> {
        let step = |state: &mut State| state.continue_close(CloseMode::Silent, is_overdue);
        self.state.try_visit(|state| state.as_mut().map_or(CloseStep::DONE, step))
    }
}
