//! What wakes the helper thread. If the host refuses any part of that, the thread wakes by itself every millisecond.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};

use super::NAP;

const KICK_TOKEN: u64 = u64::MAX;

pub struct Wakeups {
    epoll: Result<OwnedFd>,
    kick: Result<OwnedFd>,
    is_unreliable: AtomicBool,
}

impl Wakeups {
    pub fn new() -> Self {
        let wakeups = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC),
            kick: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK),
            is_unreliable: false.into(),
        };
        // Edge-triggered, so the count never needs reading.
        if let Some(kick) = wakeups.check("eventfd", wakeups.kick.as_ref().map_err(|error| *error)) {
            wakeups.add(kick, KICK_TOKEN, EventFlags::IN | EventFlags::ET);
        }
        wakeups
    }

    /// Whether the thread may sleep through something, and so must look at everything each time that it wakes.
    pub fn is_unreliable(&self) -> bool {
        self.is_unreliable.load(Relaxed)
    }

    /// For the outcome of a system call that a wake-up depends on.
    pub fn check<T>(&self, call: &str, outcome: Result<T>) -> Option<T> {
        if let Err(error) = outcome
            && !self.is_unreliable.swap(true, Relaxed)
        {
            log::info!("{call} has failed, so the helper thread now wakes every millisecond: {error}");
            self.kick();
        }
        outcome.ok()
    }

    fn epoll(&self) -> Option<&OwnedFd> {
        self.check("epoll_create1", self.epoll.as_ref().map_err(|error| *error))
    }

    pub fn add(&self, descriptor: impl AsFd, token: u64, events: EventFlags) {
        let Some(epoll) = self.epoll() else { return };
        self.check("epoll_ctl", epoll::add(epoll, descriptor, EventData::new_u64(token), events));
    }

    pub fn modify(&self, descriptor: impl AsFd, token: u64, events: EventFlags) {
        let Some(epoll) = self.epoll() else { return };
        self.check("epoll_ctl", epoll::modify(epoll, descriptor, EventData::new_u64(token), events));
    }

    pub fn remove(&self, descriptor: impl AsFd) {
        self.epoll().map(|epoll| epoll::delete(epoll, descriptor));
    }

    #[cold]
    pub fn kick(&self) {
        self.kick.iter().for_each(|kick| _ = rustix::io::write(kick, &1u64.to_ne_bytes()));
    }

    /// Sleeps for at most `timeout`, and returns the tokens of the descriptors that have news.
    pub fn wait(&self, timeout: Duration, tokens: &mut Vec<u64>) {
        let timeout = if self.is_unreliable() { timeout.min(NAP) } else { timeout };
        let mut space = [MaybeUninit::uninit(); 64];
        let waited = self.epoll().and_then(|epoll| {
            match epoll::wait(epoll, &mut space, timeout.try_into().ok().as_ref()) {
                // A process that was stopped and continued sees this, though the thread blocks signals.
                Err(Errno::INTR) => Some(()),
                outcome => self
                    .check("epoll_pwait", outcome)
                    .map(|(events, _)| tokens.extend(events.iter().map(|event| { event.data }.u64()))),
            }
        });
        if waited.is_none() {
            std::thread::sleep(timeout.min(NAP));
        }
    }
}
