//! How the application and the helper thread take turns at one piece of locked state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::signal::Signal;

use super::{Application, BackgroundOutcome, HelperHandle, TICK};

const LIVENESS_PERIOD: Duration = Duration::from_secs(1);
/// The helper thread keeps the lock for at most this long at a time, which bounds the wait of a returning application.
const HELPER_SLICE: Duration = Duration::from_micros(200);
/// The helper thread polls this long after any work, since more is likely and a wake-up costs the peer a system call.
const HELPER_SPIN: Duration = Duration::from_micros(10);

/// What [`Progress`] keeps between its calls: the sleeping threads, and when timed work was last done. It lives under
/// the client's lock.
pub(crate) struct Handoff {
    helper: Arc<HelperHandle>,
    /// Threads may be asleep on these signals.
    signals: Vec<Arc<Signal>>,
    automatic_progress: bool,
    last_tick: Instant,
    /// The application last answered a request for service then.
    last_answer: Instant,
    since_liveness_check: Duration,
}

/// The timed work that is due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Due {
    /// At a tick this is the time since the last, without any in which this process did not run. Otherwise it is
    /// `None`.
    pub elapsed: Option<Duration>,
    /// This is set once a second, when the liveness of peers is to be checked.
    pub check_liveness: bool,
}

impl Handoff {
    pub(crate) fn new(helper: Arc<HelperHandle>, automatic_progress: bool) -> Self {
        Self {
            helper,
            signals: Vec::new(),
            automatic_progress,
            last_tick: Instant::now(),
            last_answer: Instant::now(),
            since_liveness_check: Duration::ZERO,
        }
    }

    pub(crate) fn has_automatic_progress(&self) -> bool {
        self.automatic_progress
    }

    fn due(&mut self) -> Due {
        let now = Instant::now();
        // A longer gap means that this process was stopped, most likely with its whole job. Peers are not blamed.
        let elapsed = (now - self.last_tick >= TICK / 2).then(|| (now - self.last_tick).min(3 * TICK));
        if let Some(elapsed) = elapsed {
            self.last_tick = now;
            self.since_liveness_check += elapsed;
        }
        let check_liveness = self.since_liveness_check >= LIVENESS_PERIOD;
        if check_liveness {
            self.since_liveness_check = Duration::ZERO;
        }
        Due { elapsed, check_liveness }
    }

    fn has_sleepers(&mut self) -> bool {
        self.signals.retain(|signal| signal.is_armed());
        !self.signals.is_empty()
    }
}

/// The state behind a client's lock, which either the application or the helper thread can advance.
///
/// A client implements the first few methods, and calls the provided ones with its lock held. The application calls
/// [`Self::begin_poll`] and then [`Self::progress`] in each poll, and [`Self::prepare_sleep`] before it blocks. The
/// helper thread calls [`Self::background_progress`].
pub(crate) trait Progress {
    fn handoff(&mut self) -> &mut Handoff;
    /// Takes in what has come and sends what is queued. It returns true if anything happened.
    fn progress(&mut self) -> bool;
    /// Does the work that is too slow for every poll, and the timed work that is `due`.
    fn service_due(&mut self, due: Due);
    /// Has anything that could advance the state wake the helper thread.
    fn arm(&mut self);
    /// Undoes [`Self::arm`].
    fn disarm(&mut self);

    /// Returns whether peers are held back until the application shows that it is waiting.
    fn has_stopped_senders(&self) -> bool {
        false
    }

    /// Returns how long an application that does nothing but poll may have to wait for a core. Taking over within that
    /// time would do more harm than its absence.
    fn wait_for_core(&self) -> Duration {
        Duration::ZERO
    }

    /// Tells the state that the application has polled, or is about to sleep.
    fn note_presence(&mut self) {}

    /// Does the work that is too slow for every poll, with whatever the clock says is due.
    fn service(&mut self) {
        let due = self.handoff().due();
        self.service_due(due);
    }

    /// Does the service if the helper thread has requested it. Each of the application's polls starts with this.
    #[inline(always)]
    fn begin_poll(&mut self) {
        if self.handoff().helper.is_service_requested() {
            self.answer_service_request();
        }
    }

    #[cold]
    fn answer_service_request(&mut self) {
        self.handoff().helper.clear_service_request();
        self.handoff().last_answer = Instant::now();
        self.service();
        self.note_waiting();
        if self.handoff().has_sleepers() {
            self.hand_over();
            return;
        }
        self.disarm();
        if self.handoff().automatic_progress {
            self.handoff().helper.wake_soon();
        }
    }

    /// Notes that the application is waiting. While senders are stopped, it has the next request for service come soon,
    /// so that the wait is noted again.
    fn note_waiting(&mut self) {
        self.note_presence();
        if self.has_stopped_senders() {
            self.handoff().helper.wake_soon();
        }
    }

    /// Leaves progress to the helper thread. It returns false if something happened meanwhile, in which case the
    /// hand-over may be incomplete.
    fn hand_over(&mut self) -> bool {
        self.arm();
        !self.progress()
    }

    /// Has the helper thread make progress until `signal`, which is armed, fires. It returns false if the caller should
    /// poll again instead of sleeping.
    fn prepare_sleep(&mut self, signal: &Arc<Signal>) -> bool {
        let handoff = self.handoff();
        if !handoff.signals.iter().any(|known| Arc::ptr_eq(known, signal)) {
            handoff.signals.push(signal.clone());
        }
        if handoff.helper.is_service_requested() {
            self.service();
        }
        self.note_waiting();
        self.handoff().helper.request_service();
        self.hand_over()
    }

    /// Leaves progress to the helper thread until the next poll. It returns false if the hand-over may be incomplete.
    fn step_aside(&mut self) -> bool {
        self.handoff().helper.request_service();
        self.hand_over()
    }

    /// Takes the helper thread's turn. If the application is away or asleep, it goes on until the work runs out or its
    /// slice of time does.
    fn background_progress(&mut self, application: Application) -> BackgroundOutcome {
        self.service();
        if self.has_stopped_senders() {
            // A signal stays armed after a wait has timed out. Only a thread that still waits comes back.
            for signal in &self.handoff().signals {
                signal.notify();
            }
        }
        let start = Instant::now();
        let is_polling =
            application == Application::Polling || start - self.handoff().last_answer < self.wait_for_core();
        let mut last_work = None;
        loop {
            let worked = self.progress();
            if is_polling && !self.handoff().has_sleepers() {
                return BackgroundOutcome::Done;
            }
            let now = Instant::now();
            if now - start >= HELPER_SLICE {
                return BackgroundOutcome::More;
            } else if worked {
                last_work = Some(now);
            } else if last_work.is_none_or(|last| now - last >= HELPER_SPIN) && self.hand_over() {
                return BackgroundOutcome::Done;
            }
        }
    }
}
