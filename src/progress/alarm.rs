//! A timer that wakes the helper thread only if the application stops polling.
//!
//! Between hosts some timer is always about to run out. Visiting each millisecond for that would take a tenth of a busy
//! rank's core, whereas putting off an alarm takes one system call.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::wakeups::Wakeups;

/// The alarm can be set again this many nanoseconds after it has rung.
const REST: u64 = 500_000;

/// How soon the helper thread is needed, should the application stop polling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Data waits to be sent or moved.
    Transfer,
    /// Only an acknowledgement or a resend may fall due. A program that computes for a few milliseconds between short
    /// exchanges sees to those itself, and would lose a few per cent of its core to the helper thread.
    Timer,
    /// The same, in a process that must often wait for a core.
    SlowTimer,
}

impl Urgency {
    /// The alarm rings this many nanoseconds after it is set.
    fn delay(self) -> u64 {
        match self {
            Self::Transfer => 1_500_000,
            Self::Timer => 10_000_000,
            Self::SlowTimer => 60_000_000,
        }
    }

    /// The alarm is put off once it is this close to ringing. So it never rings in a shorter absence.
    fn margin(self) -> u64 {
        match self {
            Self::Transfer => 500_000,
            Self::Timer => 7_000_000,
            Self::SlowTimer => 45_000_000,
        }
    }
}

/// One client's alarm. A send calls [`Self::set`], and each poll calls [`Self::put_off`]. If it rings all the same, the
/// helper thread visits the client every millisecond for a while.
pub(crate) struct Alarm {
    /// This is `None` where the host refuses a `timerfd`.
    timer: Option<OwnedFd>,
    wakeups: &'static Wakeups,
    start: Instant,
    rings_at: AtomicU64,
}

impl Alarm {
    pub(super) fn new(wakeups: &'static Wakeups, token: u64) -> Self {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let timer = wakeups.check("timerfd_create", timer);
        if let Some(timer) = &timer {
            wakeups.add(timer, token, EventFlags::IN | EventFlags::ET);
        }
        Self { timer, wakeups, start: Instant::now(), rings_at: 0.into() }
    }

    /// Returns the time on the alarm's clock, in nanoseconds.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    /// Sets the alarm, unless it rings soon enough already or has only just rung. The fast visits after a ring cover that
    /// gap.
    #[inline]
    pub(crate) fn set(&self, now: u64, urgency: Urgency) {
        let rings_at = self.rings_at.load(Relaxed);
        if now >= rings_at + REST || now + urgency.delay() < rings_at {
            self.restart(now, urgency);
        }
    }

    /// Sets the alarm or puts it off. Only a poll may call this, since a poll does all that the helper thread would.
    #[inline]
    pub(crate) fn put_off(&self, now: u64, urgency: Urgency) {
        if now + urgency.margin() >= self.rings_at.load(Relaxed) {
            self.restart(now, urgency);
        }
    }

    #[cold]
    fn restart(&self, now: u64, urgency: Urgency) {
        self.rings_at.store(now + urgency.delay(), Relaxed);
        let delay = Timespec { tv_sec: 0, tv_nsec: urgency.delay() as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value: delay };
        if let Some(timer) = &self.timer {
            let outcome = rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once);
            self.wakeups.check("timerfd_settime", outcome);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn setting_it_over_and_over_does_not_put_it_off() {
        let alarm = Alarm::new(Box::leak(Box::new(Wakeups::new())), 0);
        let timer = alarm.timer.as_ref().unwrap();
        let has_rung = || poll(&mut [PollFd::new(timer, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        while !has_rung() {
            assert!(alarm.now() < 10_000_000_000);
            alarm.set(alarm.now(), Urgency::Transfer);
        }
    }

    #[test]
    fn a_transfer_brings_it_forward_and_a_timer_does_not_put_it_back() {
        let alarm = Alarm::new(Box::leak(Box::new(Wakeups::new())), 0);
        for urgency in [Urgency::Timer, Urgency::Transfer, Urgency::Timer] {
            alarm.set(REST, urgency);
        }
        assert_eq!(alarm.rings_at.load(Relaxed), REST + Urgency::Transfer.delay());
    }
}
