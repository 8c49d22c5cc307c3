//! Which shards a read of a queue or a counter makes progress for, and waiting on one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::completion::{CompletionQueue, Counter};
use crate::error::Result;
use crate::progress::Progress;
use crate::sys::signal::Signal;

use super::domain::{Domain, Layout};
use super::shard::Shard;
use super::state::State;
use super::triggers::CounterUpdate;

/// A blocking call polls for this long after the last sign of life. Sleeping and waking costs about as much.
const SPIN: Duration = Duration::from_micros(50);
const POLLS_PER_CLOCK_READ: usize = 16;
/// Looking at another thread's shard takes a line out of that thread's cache, so only one poll in so many does.
const POLLS_PER_SURVEY: u32 = 4096;

/// What has come just before a waiter is asked whether it is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepEnd {
    /// It has not slept, or was woken in the usual way.
    Normal,
    /// A Unix signal has interrupted its sleep.
    Interrupted,
}

/// What shards report to.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Queue(&'a CompletionQueue),
    Counter(&'a Counter),
}

impl Target<'_> {
    fn allow_many_producers(self) {
        match self {
            Self::Queue(queue) => queue.allow_many_producers(),
            Self::Counter(counter) => counter.allow_many_producers(),
        }
    }
}

/// Makes progress for the reader of one completion queue or counter.
///
/// That has a *home*, which is the shard of the first endpoint to be bound to it. A poll works there, and then
/// takes a turn at one of the other shards that report here or that no other thread attends to. So a program with one
/// thread makes progress for its whole domain whatever it polls, and threads with queues of their own never meet.
pub struct Poller {
    home: OnceLock<Arc<Shard>>,
    domain: Arc<Domain>,
    /// These two have a bit for each shard. The first holds those beside the home whose endpoints report here, and the
    /// second those that the last survey has found to be the caller's.
    feeding: AtomicU64,
    attended: AtomicU64,
    /// The domain had so many shards at that survey.
    surveyed: AtomicUsize,
    polls: AtomicU32,
    /// The shard with this number has had the last turn.
    last_turn: AtomicU32,
}

impl Poller {
    pub fn new(domain: &Arc<Domain>) -> Self {
        Self {
            home: OnceLock::new(),
            domain: domain.clone(),
            feeding: 0.into(),
            attended: 0.into(),
            surveyed: 0.into(),
            polls: 0.into(),
            last_turn: 0.into(),
        }
    }

    /// Returns the shard for an endpoint that is first bound here.
    pub(super) fn shard_for_endpoint(&self, layout: &Layout) -> Result<&Arc<Shard>> {
        self.home
            .get()
            .filter(|_| !layout.has_shared_receives)
            .map_or_else(|| self.domain.emptiest_shard(layout), Ok)
    }

    /// Lets `shard` report to `target`, which is this poller's.
    pub(super) fn admit(&self, shard: &Arc<Shard>, target: Target<'_>) -> Result<()> {
        let _layout = self.domain.layout()?;
        let home = self.home.get_or_init(|| shard.clone());
        if !Arc::ptr_eq(home, shard) {
            home.control(|_| target.allow_many_producers())?;
            self.feeding.fetch_or(1 << shard.number, Relaxed);
        }
        Ok(())
    }

    /// Lets any shard change `counter`, which is this poller's, as regions and deferred work do.
    pub fn admit_all(&self, counter: &Counter) -> Result<()> {
        if self.domain.may_spread() && !counter.has_many_producers() {
            self.as_producer(|_| counter.allow_many_producers())?;
        }
        Ok(())
    }

    /// Runs `work` under the lock of the one shard that may report to the target.
    fn as_producer(&self, work: impl FnOnce(&mut State)) -> Result<()> {
        if let Some(home) = self.home.get() {
            return home.control(work);
        }
        let _layout = self.domain.layout()?;
        self.home.get().unwrap_or(self.domain.first()).control(work)
    }

    /// Changes this poller's counter, and runs the work that is due before and after that.
    pub fn update_counter(&self, update: CounterUpdate) -> Result<()> {
        self.as_producer(|State { triggers, engine, .. }| {
            // A send that completes as it is posted may have reached a threshold since the last poll.
            triggers.run_due(engine);
            update.apply();
            triggers.run_due(engine);
        })
    }

    /// Makes progress, unless another thread is doing so. Returns true if anything happened.
    #[inline(always)]
    pub fn poll(&self) -> Result<bool> {
        let Some(home) = self.home.get() else { return self.poll_elsewhere() };
        let has_worked = home.poll()?;
        Ok(if home.has_siblings() { self.poll_elsewhere()? || has_worked } else { has_worked })
    }

    #[cold]
    #[inline(never)]
    fn poll_elsewhere(&self) -> Result<bool> {
        if self.domain.has_one_shard() {
            return self.domain.first().poll();
        }
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        if polls.is_multiple_of(POLLS_PER_SURVEY) || self.surveyed.load(Relaxed) != self.domain.shard_count()
        {
            self.survey();
        }
        let feeding = self.feeding.load(Relaxed);
        let candidates = feeding | self.attended.load(Relaxed);
        if candidates == 0 {
            return Ok(false);
        }
        let start = self.last_turn.load(Relaxed) + 1;
        let number = (start + candidates.rotate_right(start).trailing_zeros()) % u64::BITS;
        self.last_turn.store(number, Relaxed);
        let shard = self.domain.shard(number as usize);
        if feeding & 1 << number != 0 || shard.is_callers() {
            return shard.poll();
        }
        self.attended.fetch_and(!(1 << number), Relaxed);
        Ok(false)
    }

    /// Finds the other shards that are the caller's, and takes over those that nobody polls.
    #[cold]
    fn survey(&self) {
        self.surveyed.store(self.domain.shard_count(), Relaxed);
        let home = self.home.get().map(|home| home.number);
        let attended = self.domain.shards().filter(|shard| Some(shard.number) != home && shard.attend());
        self.attended.store(attended.fold(0, |set, shard| set | 1 << shard.number), Relaxed);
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
        self.prepare_each(|shard| shard.enter(|state| Ok(state.prepare_sleep(signal))))
    }

    /// Does the same as a control call. The thread of a wait set need not be one that ever posts or polls.
    pub fn prepare_sleep_from_any_thread(&self, signal: &Arc<Signal>) -> Result<bool> {
        self.prepare_each(|shard| shard.control(|state| state.prepare_sleep(signal)))
    }

    fn prepare_each(&self, prepare: impl Fn(&Shard) -> Result<bool>) -> Result<bool> {
        if self.domain.has_one_shard() {
            return prepare(self.domain.first());
        }
        // A shard whose lock is not taken here may report too, and must see that the signal is armed.
        fence(SeqCst);
        self.survey();
        let home = self.home.get().map_or(0, |home| 1 << home.number);
        let set = home | self.feeding.load(Relaxed) | self.attended.load(Relaxed);
        let mut shards = self.domain.shards().filter(|shard| set & 1 << shard.number != 0);
        shards.try_fold(true, |may_sleep, shard| Ok(prepare(shard)? && may_sleep))
    }
}

/// Makes progress for the reader of an event queue, in the shard of a connection or a listener.
///
/// That reader is often a thread of its own, which must not slow down the one that moves the data.
#[derive(Clone)]
pub struct EventPoller(pub(super) Weak<Shard>);

impl EventPoller {
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Polls, unless another thread attends to the shard.
    pub fn poll(&self) -> Result<bool> {
        self.0.upgrade().filter(|shard| shard.attend()).map_or(Ok(false), |shard| shard.poll())
    }

    /// Has the helper thread make progress until the next poll.
    pub fn step_aside(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |shard| shard.step_aside())
    }
}
