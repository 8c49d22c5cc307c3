//! What wakes the helper thread. If the host refuses any part of that, the thread wakes by itself every millisecond.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};

use super::FAST_PERIOD;

const WAKE_TOKEN: u64 = u64::MAX;

/// The epoll set that the helper thread sleeps on, with an `eventfd` through which other threads wake it.
///
/// No method fails. A refused system call makes the set unreliable instead, and [`Self::wait`] then never sleeps for
/// more than a millisecond.
pub(super) struct Wakeups {
    epoll: Result<OwnedFd>,
    event: Result<OwnedFd>,
    is_unreliable: AtomicBool,
}

impl Wakeups {
    pub(super) fn new() -> Self {
        let wakeups = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK),
            is_unreliable: false.into(),
        };
        // The `eventfd` is edge-triggered, so its count never needs reading.
        if let Some(event) = wakeups.check("eventfd", wakeups.event.as_ref().map_err(|error| *error)) {
            wakeups.add(event, WAKE_TOKEN, EventFlags::IN | EventFlags::ET);
        }
        wakeups
    }

    /// Returns whether the thread may sleep through something, and so must look at everything each time that it wakes.
    pub(super) fn is_unreliable(&self) -> bool {
        self.is_unreliable.load(Relaxed)
    }

    /// Takes the outcome of a system call that a wake-up depends on. A failure makes the set unreliable.
    pub(super) fn check<T>(&self, call: &str, outcome: Result<T>) -> Option<T> {
        if let Err(error) = outcome
            && !self.is_unreliable.swap(true, Relaxed)
        {
            log::info!("{call} has failed, so the helper thread now wakes every millisecond: {error}");
            self.wake();
        }
        outcome.ok()
    }

    fn epoll(&self) -> Option<&OwnedFd> {
        self.check("epoll_create1", self.epoll.as_ref().map_err(|error| *error))
    }

    pub(super) fn add(&self, descriptor: impl AsFd, token: u64, events: EventFlags) {
        let Some(epoll) = self.epoll() else { return };
        self.check("epoll_ctl", epoll::add(epoll, descriptor, EventData::new_u64(token), events));
    }

    pub(super) fn modify(&self, descriptor: impl AsFd, token: u64, events: EventFlags) {
        let Some(epoll) = self.epoll() else { return };
        self.check("epoll_ctl", epoll::modify(epoll, descriptor, EventData::new_u64(token), events));
    }

    pub(super) fn remove(&self, descriptor: impl AsFd) {
        if let Some(epoll) = self.epoll() {
            _ = epoll::delete(epoll, descriptor);
        }
    }

    #[cold]
    pub(super) fn wake(&self) {
        if let Ok(event) = &self.event {
            _ = rustix::io::write(event, &1u64.to_ne_bytes());
        }
    }

    /// Sleeps for at most `timeout`, and adds the tokens of the descriptors that have events to `tokens`.
    pub(super) fn wait(&self, timeout: Duration, tokens: &mut Vec<u64>) {
        let timeout = if self.is_unreliable() { timeout.min(FAST_PERIOD) } else { timeout };
        let mut space = [MaybeUninit::uninit(); 64];
        if let Some(epoll) = self.epoll() {
            let outcome = epoll::wait(epoll, &mut space, timeout.try_into().ok().as_ref());
            // A process that was stopped and continued sees this error, though the thread blocks signals.
            if matches!(outcome, Err(Errno::INTR)) {
                return;
            }
            if let Some((events, _)) = self.check("epoll_pwait", outcome) {
                tokens.extend(events.iter().map(|event| { event.data }.u64()));
                return;
            }
        }
        std::thread::sleep(timeout.min(FAST_PERIOD));
    }
}
