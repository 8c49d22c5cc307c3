//! A domain: endpoints and what they share, under one lock. Any poll advances all of them.

mod state;
mod triggers;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use state::State;
pub use triggers::{Action, Trigger};

use crate::endpoint::{Endpoint, Options, Resources};
use crate::error::{Error, Result};
use crate::progress::{self, Attended, Client, CloseStep, HelperHandle, Progress};
use crate::settings::Settings;
use crate::stat;
use crate::sys::lock::{Lock, LockError, Serialized};
use crate::sys::signal::Signal;
use crate::transport::CloseMode;
use crate::transport::SystemTransport;

/// How long a blocking call polls after the last sign of life. Sleeping and waking costs about as much.
const SPIN: Duration = Duration::from_micros(50);
const POLLS_PER_CLOCK_READ: usize = 16;
/// Of so many polls that find the lock taken, one waits for it. The holder may need the poller's core to go on.
const BUSY_POLLS_PER_WAIT: u32 = 4096;

pub struct Domain {
    state: Lock<State>,
    watch: Arc<HelperHandle>,
    settings: Arc<Settings>,
    busy_polls: AtomicU32,
}

impl Domain {
    /// With `serialized`, only [`Self::control`] and the calls built on it may overlap others.
    pub fn open(
        settings: Arc<Settings>,
        serialized: Option<Serialized>,
        automatic_progress: bool,
    ) -> Result<Arc<Self>> {
        let helper = progress::start()?;
        Ok(Arc::new_cyclic(|domain: &Weak<Self>| {
            let watch = Arc::new(helper.watch(domain.clone()));
            Self {
                state: Lock::new(State::new(watch.clone(), automatic_progress), serialized),
                watch,
                settings,
                busy_polls: 0.into(),
            }
        }))
    }

    pub fn is_thread_safe(&self) -> bool {
        !self.state.is_biased()
    }

    /// False in a forked child, which must leave the domain as it is.
    #[inline(always)]
    pub fn is_in_own_process(&self) -> bool {
        self.watch.is_in_own_process()
    }

    /// For data transfers.
    #[inline(always)]
    pub fn enter<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.watch.check_process()?;
        self.state.enter(work)?
    }

    /// As [`Self::enter`], for one endpoint.
    #[inline(always)]
    pub fn with_endpoint<R>(
        &self,
        index: usize,
        work: impl FnOnce(&mut Endpoint, &mut Resources) -> Result<R>,
    ) -> Result<R> {
        self.enter(
            #[inline(always)]
            |state| match state.endpoints.get_mut(index) {
                Some(endpoint) => work(endpoint, &mut state.resources),
                None => Err(Error::BadState("the endpoint is not enabled")),
            },
        )
    }

    /// As [`Self::with_endpoint`] where the lock costs nothing. False if `work` gave that or did not run.
    #[inline(always)]
    pub fn try_at_once(
        &self,
        index: usize,
        work: impl FnOnce(&mut Endpoint, &mut Resources) -> bool,
    ) -> bool {
        self.is_in_own_process()
            && self.state.enter_for_free(
                #[inline(always)]
                |state| match state.endpoints.get_mut(index) {
                    Some(endpoint) => work(endpoint, &mut state.resources),
                    None => false,
                },
            ) == Some(true)
    }

    /// For calls that are thread safe at every level.
    pub fn control<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.watch.check_process()?;
        self.state.visit(work)?
    }

    /// Advances every endpoint, unless another thread is in the domain. True if anything happened.
    #[inline(always)]
    pub fn poll(&self) -> Result<bool> {
        if self.is_in_own_process()
            && let Some(any) = self.state.enter_for_free(
                #[inline(always)]
                |state| state.poll(),
            )
        {
            return Ok(any);
        }
        self.poll_with_lock()
    }

    #[inline(never)]
    fn poll_with_lock(&self) -> Result<bool> {
        self.watch.check_process()?;
        match self.state.try_enter(
            #[inline(always)]
            |state| state.poll(),
        ) {
            Ok(any) => Ok(any),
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

    /// Makes progress until `outcome` gives one, which must fire `signal`, or until the timeout. It is told
    /// when a Unix signal has interrupted the sleep.
    pub fn wait<R>(
        &self,
        signal: &Arc<Signal>,
        timeout: Option<Duration>,
        mut outcome: impl FnMut(bool) -> Option<R>,
    ) -> Result<Option<R>> {
        let start = Instant::now();
        let mut last_work = start;
        loop {
            let mut worked = false;
            for _ in 0..POLLS_PER_CLOCK_READ {
                worked |= self.poll()?;
                if let Some(outcome) = outcome(false) {
                    return Ok(Some(outcome));
                }
            }
            let now = Instant::now();
            let left = timeout.map(|timeout| timeout.saturating_sub(now - start));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            } else if worked {
                last_work = now;
            } else if now - last_work >= SPIN {
                let armed = signal.arm();
                let may_sleep = self.prepare_sleep(signal)?;
                if let Some(outcome) = outcome(false) {
                    return Ok(Some(outcome));
                } else if may_sleep
                    && signal.wait(armed, left)
                    && let Some(outcome) = outcome(true)
                {
                    return Ok(Some(outcome));
                }
            }
        }
    }

    /// Has the helper make progress until `signal`, which is armed, fires. False if the caller should poll on.
    pub fn prepare_sleep(&self, signal: &Arc<Signal>) -> Result<bool> {
        self.enter(|state| Ok(state.prepare_sleep(signal)))
    }

    /// As [`Self::prepare_sleep`], for a wait set. That belongs to no domain, so its thread may overlap the owner.
    pub fn prepare_visitors_sleep(&self, signal: &Arc<Signal>) -> Result<bool> {
        self.control(|state| Ok(state.prepare_sleep(signal)))
    }

    /// Returns the endpoint's index in [`State::endpoints`].
    pub fn open_endpoint(&self, options: Options) -> Result<usize> {
        self.control(|state| {
            let transport =
                SystemTransport::open(0, options.identity, self.settings.clone(), self.watch.clone())?;
            Ok(state.endpoints.insert(Endpoint::new(transport, &self.settings, options)))
        })
    }

    /// Stops all access to the application's buffers, and then delivers what was reported complete.
    pub fn close_endpoint(&self, index: usize) -> Result<()> {
        self.control(|state| {
            state.triggers.forget_endpoint(index);
            state.endpoints[index].begin_close();
            Ok(())
        })?;
        progress::linger(self.settings.peer_timeout, |is_overdue| {
            self.control(|state| {
                state.service();
                let has_worked = state.progress();
                let closing = state.endpoints[index].continue_close(CloseMode::Goodbye, is_overdue);
                if closing.is_done {
                    state.endpoints.remove(index);
                }
                Ok(CloseStep { has_worked, ..closing })
            })
        })
    }
}

impl Client for Domain {
    fn attend(&self, away: bool) -> Attended {
        self.state.try_visit(|state| state.attend(away)).into()
    }

    fn barrier_ready(&self) {
        self.state.drop_fence();
    }

    fn snapshot(&self, limit: usize) -> std::result::Result<Vec<stat::Endpoint>, LockError> {
        self.state.try_visit(|State { endpoints, resources, .. }| {
            endpoints.iter().map(|(_, endpoint)| endpoint.snapshot(resources, limit)).collect()
        })
    }

    fn begin_exit(&self) -> std::result::Result<Duration, LockError> {
        self.state.try_visit(State::begin_exit).map(|()| self.settings.peer_timeout)
    }

    fn continue_exit(&self, is_overdue: bool) -> std::result::Result<CloseStep, LockError> {
        self.state.try_visit(|state| state.continue_exit(is_overdue))
    }
}
