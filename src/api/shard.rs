//! An engine behind its lock, with the helper thread to stand in for the application.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::error::Result;
use crate::progress::{
    self, Application, BackgroundOutcome, Client, CloseStep, Handoff, HelperHandle, Progress,
};
use crate::protocol::{EndpointConfig, EndpointHandle, Engine, ProgressModel};
use crate::settings::Settings;
use crate::stat;
use crate::sys::lock::{Lock, LockError};
use crate::transport::frame::EndpointIndex;
use crate::transport::{CloseMode, CloseRequest, Identity, SystemTransport};

use super::registry::Visitable;
use super::state::State;

/// Of so many polls that find the lock taken, one waits for it. The holder may need the poller's core to go on.
const BUSY_POLLS_PER_WAIT: u32 = 4096;

/// Some endpoints of a domain, under one lock. Any poll makes progress for all of them, and the helper thread does so
/// whenever the application does not.
///
/// Calls are of two kinds. *Data* calls, such as posting and polling, bias the lock to their thread while no other makes
/// any, and it then costs them two plain stores. *Control* calls, such as opening, binding and closing, leave the bias
/// alone.
pub(super) struct Shard {
    state: Lock<State>,
    helper: Arc<HelperHandle>,
    has_siblings: AtomicBool,
    /// The helper thread has found that nobody polls it.
    is_neglected: AtomicBool,
    busy_polls: AtomicU32,
    /// This is its place in its domain.
    pub number: usize,
    /// It has so many of the application's endpoints.
    pub members: AtomicUsize,
    settings: Arc<Settings>,
    model: ProgressModel,
}

impl Shard {
    pub(super) fn open(
        settings: Arc<Settings>,
        model: ProgressModel,
        number: usize,
        engine: Engine<SystemTransport>,
    ) -> Result<Arc<Self>> {
        let started = progress::start()?;
        Ok(Arc::new_cyclic(|shard: &Weak<Self>| {
            let helper = Arc::new(started.register(shard.clone()));
            let handoff = Handoff::new(helper.clone(), model == ProgressModel::Automatic);
            Self {
                state: Lock::new(State::new(engine, handoff)),
                helper,
                has_siblings: (number > 0).into(),
                is_neglected: false.into(),
                busy_polls: 0.into(),
                number,
                members: 0.into(),
                settings,
                model,
            }
        }))
    }

    /// Opens a further shard of the same domain, with a copy of this one's address vectors and regions.
    pub(super) fn open_sibling(&self, number: usize) -> Result<Arc<Self>> {
        let engine = self.control(|state| state.engine.with_same_resources())?;
        let sibling = Self::open(self.settings.clone(), self.model, number, engine)?;
        self.has_siblings.store(true, Relaxed);
        Ok(sibling)
    }

    #[inline(always)]
    pub(super) fn has_siblings(&self) -> bool {
        self.has_siblings.load(Relaxed)
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.helper.check_process()
    }

    /// Whether the lock is biased to this thread.
    pub(super) fn is_callers(&self) -> bool {
        self.state.is_owned_by_caller()
    }

    /// Returns whether polling it would disturb no other thread, having taken it over if nobody else polls it.
    pub(super) fn attend(&self) -> bool {
        self.is_callers()
            || self.is_in_own_process()
                && self.is_neglected.load(Relaxed)
                && self.is_neglected.swap(false, Relaxed)
                && self.helper.is_service_requested()
                && self.state.try_adopt(State::poll).is_ok()
    }

    /// Leaves progress to the helper thread until the next poll. Unlike a sleeper's hand-over, this costs nothing while
    /// another thread goes on polling.
    pub(super) fn step_aside(&self) -> Result<()> {
        if !(self.is_callers() && self.control(State::step_aside)?) {
            self.helper.wake_soon();
        }
        Ok(())
    }

    /// Returns false in a forked child, which must leave it as it is.
    #[inline(always)]
    pub(super) fn is_in_own_process(&self) -> bool {
        self.helper.is_in_own_process()
    }

    /// Takes the lock for a data call.
    #[inline(always)]
    pub(super) fn enter<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.helper.check_process()?;
        self.state.enter(work)?
    }

    /// Does the same for a fast path, but only where the lock costs nothing. Returns `None` if `work` did not run.
    #[inline(always)]
    pub(super) fn enter_at_once<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        if self.is_in_own_process() { self.state.enter_at_once(work) } else { None }
    }

    /// Takes the lock for a control call.
    pub(super) fn control<R>(&self, work: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.helper.check_process()?;
        Ok(self.state.visit(work)?)
    }

    /// Makes progress for every endpoint, unless another thread holds the lock. Returns true if anything happened.
    #[inline(always)]
    pub(super) fn poll(&self) -> Result<bool> {
        let polled = self.enter_at_once(
            #[inline(always)]
            |state| state.poll(),
        );
        match polled {
            Some(has_worked) => Ok(has_worked),
            None => self.poll_with_lock(),
        }
    }

    #[inline(never)]
    fn poll_with_lock(&self) -> Result<bool> {
        self.helper.check_process()?;
        let polled = self.state.try_enter(
            #[inline(always)]
            |state| state.poll(),
        );
        match polled {
            Ok(has_worked) => Ok(has_worked),
            Err(LockError::Busy) => self.poll_when_busy(),
            Err(poisoned) => Err(poisoned.into()),
        }
    }

    #[cold]
    fn poll_when_busy(&self) -> Result<bool> {
        if self.busy_polls.fetch_add(1, Relaxed) % BUSY_POLLS_PER_WAIT == BUSY_POLLS_PER_WAIT - 1 {
            self.state.enter(|_| ())?;
        }
        Ok(false)
    }

    /// Waits until no peer copies device memory that has been withdrawn. Nothing but its death stops a peer that is silent.
    pub(super) fn await_revocations(&self) -> Result<()> {
        progress::linger(Duration::MAX, |_| self.control(State::continue_revoking))
    }

    pub(super) fn open_transport(&self, index: EndpointIndex, identity: Identity) -> Result<SystemTransport> {
        SystemTransport::open(index, identity, self.settings.clone(), self.helper.clone())
    }

    /// The endpoint shares a transport with earlier ones where it can.
    pub(super) fn open_endpoint(&self, identity: Identity, config: EndpointConfig) -> Result<EndpointHandle> {
        self.control(|state| self.open_endpoint_in(state, identity, config))?
    }

    /// Does the same for a caller that holds the lock.
    pub(super) fn open_endpoint_in(
        &self,
        state: &mut State,
        identity: Identity,
        config: EndpointConfig,
    ) -> Result<EndpointHandle> {
        let config = EndpointConfig {
            auth_key: identity.secret.tag(),
            unexpected_limit: self.settings.unexpected_limit,
            ..config
        };
        let has_handlers = config.active_signal.is_some();
        let open = |index| {
            let mut transport = self.open_transport(index, identity)?;
            if has_handlers {
                transport.make_frames_writable();
            }
            Ok(transport)
        };
        state.engine.open_endpoint(
            config,
            |transport, index| transport.try_add_endpoint(index, identity),
            open,
        )
    }

    /// Stops all access to the application's buffers, and then delivers what was reported complete.
    pub(super) fn close_endpoint(&self, handle: EndpointHandle) -> Result<()> {
        self.close_endpoint_within(handle, Duration::MAX)
    }

    /// Does the same, but gives a stuck peer up after `patience`, if that is less than the usual time.
    pub(super) fn close_endpoint_within(&self, handle: EndpointHandle, patience: Duration) -> Result<()> {
        self.control(|state| state.begin_close(handle))?;
        progress::linger(self.settings.peer_timeout.min(patience), |is_overdue| {
            self.control(|state| {
                let step =
                    state.continue_close(&[handle], CloseRequest { mode: CloseMode::Goodbye, is_overdue });
                if step.is_done {
                    state.engine.remove_endpoint(handle);
                }
                step
            })
        })
    }
}

impl Visitable for Shard {
    fn try_deregister_closed(&self) -> bool {
        // A forked child has no peers to keep out, and may have inherited the lock held.
        !self.is_in_own_process()
            || !matches!(self.state.try_visit(State::deregister_closed), Err(LockError::Busy))
    }
}

impl Client for Shard {
    fn background_progress(&self, application: Application) -> BackgroundOutcome {
        self.is_neglected.store(application == Application::Away, Relaxed);
        self.state.try_visit(|state| state.background_progress(application)).into()
    }

    fn barrier_ready(&self) {
        self.state.drop_fence();
    }

    fn snapshot(&self, limit: usize) -> std::result::Result<Vec<stat::Endpoint>, LockError> {
        self.state.try_visit(|state| state.engine.snapshot(limit, SystemTransport::snapshot))
    }

    fn begin_exit(&self) -> std::result::Result<Duration, LockError> {
        self.state.try_visit(|state| {
            for handle in state.engine.endpoint_handles() {
                state.begin_close(handle);
            }
            self.settings.peer_timeout
        })
    }

    fn continue_exit(&self, is_overdue: bool) -> std::result::Result<CloseStep, LockError> {
        self.state.try_visit(|state| {
            let handles = state.engine.endpoint_handles();
            state.continue_close(&handles, CloseRequest { mode: CloseMode::Silent, is_overdue })
        })
    }
}
