//! A call for haste that takes effect only if the application stops polling.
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

/// Nanoseconds from setting the alarm until it rings.
const DELAY: u64 = 1_500_000;
/// How close to ringing it is put off, and how long after ringing it can be set again.
const MARGIN: u64 = 500_000;

pub struct Alarm {
    /// `None` where the host refuses one.
    timer: Option<OwnedFd>,
    wakeups: &'static Wakeups,
    start: Instant,
    rings_at: AtomicU64,
}

impl Alarm {
    pub(super) fn new(wakeups: &'static Wakeups, token: u64) -> Self {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let timer = wakeups.check("timerfd_create", timer);
        timer.iter().for_each(|timer| wakeups.add(timer, token, EventFlags::IN | EventFlags::ET));
        Self { timer, wakeups, start: Instant::now(), rings_at: 0.into() }
    }

    /// Nanoseconds on the alarm's clock.
    #[inline]
    pub fn now(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    /// Sets it, unless it is set or has only just rung, which the naps that follow make up for.
    #[inline]
    pub fn set(&self, now: u64) {
        if now >= self.rings_at.load(Relaxed) + MARGIN {
            self.restart(now);
        }
    }

    /// Sets it or puts it off. Only for a poll, which does all that the helper would.
    #[inline]
    pub fn put_off(&self, now: u64) {
        if now + MARGIN >= self.rings_at.load(Relaxed) {
            self.restart(now);
        }
    }

    #[cold]
    fn restart(&self, now: u64) {
        self.rings_at.store(now + DELAY, Relaxed);
        let delay = Timespec { tv_sec: 0, tv_nsec: DELAY as _ };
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
            alarm.set(alarm.now());
        }
    }
}
