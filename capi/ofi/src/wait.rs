//! The wait object that every completion queue, counter and event queue has, and `fi_trywait`.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rsfab::api::{self, Outcome, Signal};

use crate::abi::*;
use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::event_queue::{EventQueue, Events};
use crate::object::*;
use crate::status::*;
use crate::wait_set::{Readiness, WaitSet};

/// A counter's values as one observer last saw them, by which that observer tells whether it has changed.
#[derive(Default)]
pub(crate) struct SeenCounts {
    successes: AtomicU64,
    failures: AtomicU64,
    rewinds: AtomicU64,
}

impl SeenCounts {
    /// Notes that the application has read `count`, so that it is not woken for it.
    #[inline]
    pub(crate) fn record(&self, outcome: Outcome, count: u64) {
        match outcome {
            Outcome::Success => self.successes.store(count, Relaxed),
            Outcome::Failure => self.failures.store(count, Relaxed),
        }
    }

    /// Takes the counter's present values, and returns whether any differs from the one seen before.
    fn update(&self, counts: &api::Counter) -> bool {
        let has_changed = |seen: &AtomicU64, now: u64| seen.swap(now, Relaxed) != now;
        let successes = counts.successes();
        let failures = counts.failures();
        let rewinds = counts.rewinds();
        // All three must be updated, so this must not stop at the first change.
        has_changed(&self.successes, successes)
            | has_changed(&self.failures, failures)
            | has_changed(&self.rewinds, rewinds)
    }
}

/// The state that tells whether an object has something for the application to read.
#[derive(Clone)]
pub(crate) enum WaitSource {
    Completions(Arc<api::CompletionQueue>),
    Counter { counts: Arc<api::Counter>, seen: Arc<SeenCounts> },
    Events(Arc<Events>),
}

/// A queue or a counter as a wait object, a wait set or a poll set sees it.
#[derive(Clone)]
pub(crate) struct Waitable {
    /// This must be told before the application sleeps, so that the helper thread takes over progress. An event queue
    /// has several of another kind.
    pub(crate) poller: Option<Arc<api::Poller>>,
    pub(crate) source: WaitSource,
}

impl Waitable {
    /// Hands progress to the helper thread, by `prepare` if there is a poller. Returns whether the caller may sleep.
    pub(crate) fn prepare_sleep(
        &self,
        prepare: impl FnOnce(&api::Poller) -> rsfab::error::Result<bool>,
    ) -> Status<bool> {
        if let WaitSource::Events(events) = &self.source {
            events.step_aside();
        }
        Ok(self.poller.as_deref().map_or(Ok(true), prepare)?)
    }

    /// Returns whether there is something to read. Each change of a counter is reported only once.
    pub(crate) fn check_ready(&self) -> bool {
        match &self.source {
            WaitSource::Completions(entries) => entries.waiting() > 0,
            WaitSource::Events(events) => !events.is_empty(),
            WaitSource::Counter { counts, seen } => seen.update(counts),
        }
    }
}

/// The wait object of a queue, a counter or a wait set.
///
/// The owner makes this first, gives [`signal`](Self::signal) to whatever produces its events, and then calls
/// [`attach`](Self::attach). It passes `fi_control` on to [`control`](Self::control).
pub(crate) struct Wait {
    /// A member of a wait set has the type and the signal of the set.
    wait_obj: fi_wait_obj,
    pub(crate) signal: Arc<Signal>,
    set: Option<Handle<WaitSet>>,
    waitable: OnceLock<Arc<Waitable>>,
}

impl Wait {
    /// # Safety
    /// `set` is null or open, if `wait_obj` is `FI_WAIT_SET`.
    pub(crate) unsafe fn new(wait_obj: fi_wait_obj, set: *mut fid_wait) -> Status<Self> {
        let signal = match wait_obj {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => Arc::default(),
            FI_WAIT_FD | FI_WAIT_POLLFD => Signal::with_descriptor()?.into(),
            FI_WAIT_SET => {
                // SAFETY: passed on from the caller.
                let set = unsafe { AnyHandle::new(set.cast()) }.get::<WaitSet>();
                let set = set.ok_or_else(|| INVALID.because("FI_WAIT_SET needs one of rsfab's wait sets"))?;
                return Ok(Self {
                    wait_obj: set.wait.wait_obj,
                    signal: set.wait.signal.clone(),
                    set: Some(set),
                    waitable: OnceLock::new(),
                });
            }
            _ => return Err(UNSUPPORTED),
        };
        Ok(Self { wait_obj, signal, set: None, waitable: OnceLock::new() })
    }

    /// Records what [`Self::signal`] has been given to, and adds that to the wait set if there is one.
    pub(crate) fn attach(&self, waitable: Waitable) {
        let waitable = self.waitable.get_or_init(|| waitable.into());
        if let Some(set) = &self.set {
            set.add(waitable);
        }
    }

    /// Arms the descriptor, and returns whether the application may sleep on it. It may not if there is something to
    /// read, or if the engine needs more polling. The members of a set share a signal, and so are all checked.
    fn prepare_sleep(&self) -> Status<bool> {
        self.signal.arm_descriptor();
        if let Some(set) = &self.set {
            return Ok(set.prepare_sleep()? == Readiness::Idle);
        }
        let Some(waitable) = self.waitable.get() else { return Ok(true) };
        let is_idle = waitable.prepare_sleep(|poller| poller.prepare_sleep(&self.signal))?;
        Ok(!waitable.check_ready() && is_idle)
    }

    /// Answers `FI_GETWAIT` and `FI_GETWAITOBJ`.
    ///
    /// # Safety
    /// `argument` is what `command` takes.
    pub(crate) unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        let descriptor =
            || self.signal.descriptor().map(|descriptor| descriptor.as_raw_fd()).ok_or(Errno(FI_ENODATA));
        // SAFETY: passed on from the caller.
        unsafe {
            match command {
                FI_GETWAIT if self.wait_obj == FI_WAIT_POLLFD => {
                    let list = &mut *argument.cast::<fi_wait_pollfd>();
                    list.change_index = 1;
                    if std::mem::replace(&mut list.nfds, 1) == 0 {
                        return Err(TOO_SMALL);
                    }
                    list.fd.cast::<libc::pollfd>().write(libc::pollfd {
                        fd: descriptor()?,
                        events: libc::POLLIN,
                        revents: 0,
                    });
                }
                FI_GETWAIT => *argument.cast() = descriptor()?,
                FI_GETWAITOBJ => *argument.cast() = self.wait_obj,
                _ => return Err(UNSUPPORTED),
            }
        }
        Ok(())
    }
}

/// Translates a call's timeout, in which a negative number of milliseconds means no limit.
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub(crate) unsafe extern "C" fn try_wait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    guard(|| {
        // SAFETY: there are `count` open handles.
        let handles = unsafe { items(fids, count.max(0) as usize).iter().map(|&fid| AnyHandle::new(fid)) };
        for handle in handles {
            let may_sleep = if let Some(queue) = handle.get::<CompletionQueue>() {
                queue.wait.prepare_sleep()?
            } else if let Some(counter) = handle.get::<Counter>() {
                counter.wait.prepare_sleep()?
            } else if let Some(events) = handle.get::<EventQueue>() {
                events.wait.prepare_sleep()?
            } else if let Some(set) = handle.get::<WaitSet>() {
                set.wait.signal.arm_descriptor();
                set.prepare_sleep()? == Readiness::Idle
            } else {
                return Err(INVALID.because("fi_trywait takes only rsfab's queues, counters and wait sets"));
            };
            if !may_sleep {
                return Err(AGAIN);
            }
        }
        Ok(())
    })
}
