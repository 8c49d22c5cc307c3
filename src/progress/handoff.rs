//! How the application and the helper take turns at one piece of locked state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::signal::Signal;

use super::{Attended, HelperHandle, TICK};

const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// How long the helper keeps the lock at a time, and so how long a returning application can wait for it.
const HELPER_SLICE: Duration = Duration::from_micros(200);
/// How long the helper polls after work, since more is likely and a wake-up costs the peer a system call.
const HELPER_LINGER: Duration = Duration::from_micros(10);

pub struct Handoff {
    watch: Arc<HelperHandle>,
    /// Those that threads may be asleep on.
    signals: Vec<Arc<Signal>>,
    automatic_progress: bool,
    last_tick: Instant,
    since_review: Duration,
}

/// The timed work that is due.
#[derive(Clone, Copy, Debug)]
pub struct Due {
    /// Given at a tick. It leaves out time in which this process did not run.
    pub elapsed: Option<Duration>,
    pub review: bool,
}

impl Handoff {
    pub fn new(watch: Arc<HelperHandle>, automatic_progress: bool) -> Self {
        let (last_tick, since_review) = (Instant::now(), Duration::ZERO);
        Self { watch, signals: Vec::new(), automatic_progress, last_tick, since_review }
    }

    pub fn has_automatic_progress(&self) -> bool {
        self.automatic_progress
    }

    fn due(&mut self) -> Due {
        let now = Instant::now();
        // A longer gap means that this process was stopped, most likely with its whole job. Peers are not blamed.
        let elapsed = (now - self.last_tick >= TICK / 2).then(|| (now - self.last_tick).min(3 * TICK));
        if let Some(elapsed) = elapsed {
            self.last_tick = now;
            self.since_review += elapsed;
        }
        let review = self.since_review >= REVIEW_PERIOD;
        if review {
            self.since_review = Duration::ZERO;
        }
        Due { elapsed, review }
    }

    fn has_sleepers(&mut self) -> bool {
        self.signals.retain(|signal| signal.is_armed());
        !self.signals.is_empty()
    }
}

/// State that either side can advance.
pub trait Progress {
    fn handoff(&mut self) -> &mut Handoff;
    /// True if anything happened.
    fn progress(&mut self) -> bool;
    /// The work that is too slow for every poll.
    fn upkeep(&mut self, due: Due);
    /// Has anything that could advance the state wake the helper.
    fn arm(&mut self);
    /// Undoes [`Self::arm`].
    fn disarm(&mut self);

    /// Whether peers are held back until the application shows that it is waiting.
    fn has_stopped_senders(&self) -> bool {
        false
    }

    /// The application has polled, or is about to sleep.
    fn note_presence(&mut self) {}

    fn service(&mut self) {
        let due = self.handoff().due();
        self.upkeep(due);
    }

    /// Due at the start of each of the application's polls.
    #[inline(always)]
    fn begin_poll(&mut self) {
        if self.handoff().watch.is_nudged() {
            self.answer_nudge();
        }
    }

    #[cold]
    fn answer_nudge(&mut self) {
        self.handoff().watch.set_nudged(false);
        self.service();
        self.attend_to_stopped_senders();
        if self.handoff().has_sleepers() {
            self.hand_over();
            return;
        }
        self.disarm();
        if self.handoff().automatic_progress {
            self.handoff().watch.wake_soon();
        }
    }

    /// For an application that is waiting, and whose waits must be noted again soon.
    fn attend_to_stopped_senders(&mut self) {
        self.note_presence();
        if self.has_stopped_senders() {
            self.handoff().watch.wake_soon();
        }
    }

    /// Leaves progress to the helper. False if something happened meanwhile, and the hand-over may be incomplete.
    fn hand_over(&mut self) -> bool {
        self.arm();
        !self.progress()
    }

    /// Has the helper make progress until `signal`, which is armed, fires. False if the caller should poll on.
    fn prepare_sleep(&mut self, signal: &Arc<Signal>) -> bool {
        let handoff = self.handoff();
        if !handoff.signals.iter().any(|known| Arc::ptr_eq(known, signal)) {
            handoff.signals.push(signal.clone());
        }
        if handoff.watch.is_nudged() {
            self.service();
        }
        self.attend_to_stopped_senders();
        self.handoff().watch.set_nudged(true);
        self.hand_over()
    }

    /// The helper's turn.
    fn attend(&mut self, away: bool) -> Attended {
        self.service();
        if self.has_stopped_senders() {
            // A signal stays armed after a wait has timed out. Only a thread that still waits comes back.
            self.handoff().signals.iter().for_each(|signal| signal.notify());
        }
        let start = Instant::now();
        let mut last_work = None;
        loop {
            let worked = self.progress();
            if !away && !self.handoff().has_sleepers() {
                return Attended::Done;
            }
            let now = Instant::now();
            if now - start >= HELPER_SLICE {
                return Attended::More;
            } else if worked {
                last_work = Some(now);
            } else if last_work.is_none_or(|last| now - last >= HELPER_LINGER) && self.hand_over() {
                return Attended::Done;
            }
        }
    }
}
