//! An engine behind its lock, with the helper thread to stand in for the application.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::completion::{Counter, Readers};
use crate::error::Result;
use crate::memory;
use crate::progress::{
    self, Application, BackgroundOutcome, Client, CloseStep, Handoff, HelperHandle, Progress,
};
use crate::protocol::{EndpointConfig, EndpointHandle, ProgressModel, RegionOptions};
use crate::settings::Settings;
use crate::stat;
use crate::sys::lock::{Lock, LockError, Serialized};
use crate::sys::signal::Signal;
use crate::transport::{CloseMode, CloseRequest, Identity, SystemTransport};

use super::registry::Visitable;
use super::state::State;
use super::triggers::{CounterUpdate, Trigger, TriggerKind, Work};

/// A blocking call polls for this long after the last sign of life. Sleeping and waking costs about as much.
const SPIN: Duration = Duration::from_micros(50);
const POLLS_PER_CLOCK_READ: usize = 16;
/// Of so many polls that find the lock taken, one waits for it. The holder may need the poller's core to go on.
const BUSY_POLLS_PER_WAIT: u32 = 4096;

/// What has come just before a waiter is asked whether it is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepEnd {
    /// It has not slept, or was woken in the usual way.
    Normal,
    /// A Unix signal has interrupted its sleep.
    Interrupted,
}

/// Endpoints and what they share, under one lock. Any poll makes progress for all of them, and the helper thread does
/// so whenever the application does not.
///
/// Calls are of two kinds. *Control* calls, such as opening, binding and closing, may come from any thread at any time.
/// *Data* calls, such as posting and polling, may too, unless the domain was opened with [`Serialized`]. Then they must
/// not overlap each other, and in return the lock costs them two plain stores.
pub struct Domain {
    state: Lock<State>,
    helper: Arc<HelperHandle>,
    settings: Arc<Settings>,
    busy_polls: AtomicU32,
}

impl Domain {
    pub fn open(
        settings: Arc<Settings>,
        serialized: Option<Serialized>,
        model: ProgressModel,
    ) -> Result<Arc<Self>> {
        let started = progress::start()?;
        memory::set_cache_limit(settings.verbs.cache_limit);
        Ok(Arc::new_cyclic(|domain: &Weak<Self>| {
            let helper = Arc::new(started.register(domain.clone()));
            let handoff = Handoff::new(helper.clone(), model == ProgressModel::Automatic);
            Self { state: Lock::new(State::new(handoff), serialized), helper, settings, busy_polls: 0.into() }
        }))
    }

    /// Says how many threads may read one of its completion queues at once.
    pub fn readers(&self) -> Readers {
        if self.state.is_biased() { Readers::One } else { Readers::Many }
    }

    /// Returns false in a forked child, which must leave the domain as it is.
    #[inline(always)]
    pub fn is_in_own_process(&self) -> bool {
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

    /// Makes progress for every endpoint, unless another thread is in the domain. Returns true if anything happened.
    #[inline(always)]
    pub fn poll(&self) -> Result<bool> {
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

    /// Makes progress until `outcome` returns one, or until the timeout. Whatever could make it do so must fire `signal`.
    pub fn wait<R>(
        &self,
        signal: &Arc<Signal>,
        timeout: Option<Duration>,
        mut outcome: impl FnMut(SleepEnd) -> Option<R>,
    ) -> Result<Option<R>> {
        let start = Instant::now();
        let mut last_work = start;
        loop {
            let mut has_worked = false;
            for _ in 0..POLLS_PER_CLOCK_READ {
                has_worked |= self.poll()?;
                if let Some(outcome) = outcome(SleepEnd::Normal) {
                    return Ok(Some(outcome));
                }
            }
            let now = Instant::now();
            let time_left = timeout.map(|timeout| timeout.saturating_sub(now - start));
            if time_left.is_some_and(|time_left| time_left.is_zero()) {
                return Ok(None);
            } else if has_worked {
                last_work = now;
            } else if now - last_work >= SPIN {
                let armed = signal.arm();
                let may_sleep = self.prepare_sleep(signal)?;
                if let Some(outcome) = outcome(SleepEnd::Normal) {
                    return Ok(Some(outcome));
                } else if may_sleep
                    && signal.wait(armed, time_left)
                    && let Some(outcome) = outcome(SleepEnd::Interrupted)
                {
                    return Ok(Some(outcome));
                }
            }
        }
    }

    /// Has the helper thread make progress until `signal`, which is armed, fires. Returns false if the caller should
    /// poll again instead of sleeping.
    pub fn prepare_sleep(&self, signal: &Arc<Signal>) -> Result<bool> {
        self.enter(|state| Ok(state.prepare_sleep(signal)))
    }

    /// Does the same as a control call. A wait set belongs to no domain, so its thread may overlap the domain's own.
    pub fn prepare_sleep_from_any_thread(&self, signal: &Arc<Signal>) -> Result<bool> {
        self.control(|state| state.prepare_sleep(signal))
    }

    /// Lets peers reach a region by `key`.
    pub fn register(&self, key: u64, options: RegionOptions) -> Result<()> {
        self.control(|state| state.engine.register(key, options))?
    }

    /// When this returns, no peer touches the region any more.
    pub fn deregister(&self, key: u64) -> Result<()> {
        let is_revoking = self.control(|state| {
            state.engine.deregister(key);
            state.engine.is_revoking()
        })?;
        if is_revoking { self.await_revocations() } else { Ok(()) }
    }

    /// Waits until no peer copies device memory that has been withdrawn. Nothing but its death stops a peer that is silent.
    pub(super) fn await_revocations(&self) -> Result<()> {
        progress::linger(Duration::MAX, |_| self.control(State::continue_revoking))
    }

    /// Has each write to a region counted.
    pub fn bind_region_counter(&self, key: u64, counter: Arc<Counter>) -> Result<()> {
        self.control(|state| state.engine.bind_region_counter(key, counter))
    }

    /// Changes a counter, and runs the work that is due before and after that.
    pub fn update_counter(&self, update: CounterUpdate) -> Result<()> {
        self.control(|State { triggers, engine, .. }| {
            // A send that completes as it is posted may have reached a threshold since the last poll.
            triggers.run_due(engine);
            update.apply();
            triggers.run_due(engine);
        })
    }

    pub fn update_counter_when(&self, trigger: Trigger, update: CounterUpdate) -> Result<()> {
        self.enter(|state| {
            state.triggers.add(trigger, Work::Count(update), &mut state.engine);
            Ok(())
        })
    }

    /// Drops the waiting work that has this id. Returns false if there was none.
    pub fn cancel_work(&self, id: u64) -> Result<bool> {
        self.enter(|state| Ok(!state.triggers.withdraw(|trigger, _| trigger.id == id).is_empty()))
    }

    /// Drops the deferred work that waits for `counter`, or with `None` all of it.
    pub fn flush_work(&self, counter: Option<&Arc<Counter>>) -> Result<()> {
        let is_flushed = |trigger: &Trigger, _: &Work| {
            trigger.kind == TriggerKind::DeferredWork
                && counter.is_none_or(|only| Arc::ptr_eq(only, &trigger.counter))
        };
        self.enter(|state| Ok(state.triggers.withdraw(is_flushed))).map(drop)
    }

    /// Drops all work that waits for a counter which is being closed.
    pub fn forget_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        self.control(|state| state.triggers.withdraw(|trigger, _| Arc::ptr_eq(&trigger.counter, counter)))
            .map(drop)
    }

    /// The endpoint shares a transport with earlier ones where it can.
    pub(super) fn open_endpoint(&self, identity: Identity, config: EndpointConfig) -> Result<EndpointHandle> {
        let config = EndpointConfig {
            auth_key: identity.secret.tag(),
            unexpected_limit: self.settings.unexpected_limit,
            ..config
        };
        let has_handlers = config.active_signal.is_some();
        let open = |index| {
            let mut transport =
                SystemTransport::open(index, identity, self.settings.clone(), self.helper.clone())?;
            if has_handlers {
                transport.make_frames_writable();
            }
            Ok(transport)
        };
        self.control(|state| {
            state.engine.open_endpoint(
                config,
                |transport, index| transport.try_add_endpoint(index, identity),
                open,
            )
        })?
    }

    /// Stops all access to the application's buffers, and then delivers what was reported complete.
    pub(super) fn close_endpoint(&self, handle: EndpointHandle) -> Result<()> {
        self.control(|state| state.begin_close(handle))?;
        progress::linger(self.settings.peer_timeout, |is_overdue| {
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

impl Visitable for Domain {
    fn try_deregister_closed(&self) -> bool {
        // A forked child has no peers to keep out, and may have inherited the lock held.
        !self.is_in_own_process()
            || !matches!(self.state.try_visit(State::deregister_closed), Err(LockError::Busy))
    }
}

impl Client for Domain {
    fn background_progress(&self, application: Application) -> BackgroundOutcome {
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
