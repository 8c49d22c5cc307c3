//! A client's side of the helper thread: starting it, and asking things of it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use crate::error::{Doing, Error, Result};
use crate::sys::exit::at_exit;
use crate::sys::liveness_page::OwnLivenessPage;
use crate::sys::process::{Instance, PerProcess};

use super::helper::{ALARM_TOKEN, ClientEntry, ClientFlags, FAST_VISITS, Helper, HelperSlot};
use super::{Alarm, Client, closing};

/// A helper thread that is this late is taken to be kept off its core, as it is by a real-time thread that polls.
const LATENESS: Duration = Duration::from_millis(10);
/// The polling thread then sleeps for this long, to leave the core to it.
const GIVE_WAY: Duration = Duration::from_micros(50);

static HELPER: PerProcess<HelperSlot> = PerProcess::empty();

/// A client's handle on the helper thread, which the client and its transports share.
///
/// Any thread may call it, with or without the client's lock. Dropping it ends the helper thread's visits.
pub(crate) struct HelperHandle {
    flags: Arc<ClientFlags>,
    process: Instance<HelperSlot>,
    helper: &'static Helper,
    /// This is the client's key in the helper's table, and the epoll token of its descriptors.
    token: usize,
    pub alarm: Alarm,
}

/// A running helper thread, with a place in its table that is reserved for a client.
///
/// Starting can fail and registering cannot, so a client can register from inside `Arc::new_cyclic`.
pub(crate) struct Started {
    handle: HelperHandle,
}

/// Starts this process's helper thread unless it is running, and reserves a place in it.
pub(crate) fn start() -> Result<Started> {
    let process = HELPER.get().doing("map the process's state")?;
    let helper = process.value.get_or_spawn().doing("start the helper thread")?;
    at_exit(|status| {
        if let Some(helper) = HELPER.existing().and_then(HelperSlot::get) {
            closing::finish_clients(helper, status);
        }
    });
    let flags = Arc::<ClientFlags>::default();
    let token = helper.clients().insert(ClientEntry { client: None, flags: flags.clone() });
    let alarm = Alarm::new(&helper.wakeups, token as u64 + ALARM_TOKEN);
    Ok(Started { handle: HelperHandle { flags, process, helper, token, alarm } })
}

impl Started {
    /// Returns a handle for a test that does all the polling itself.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn without_client(self) -> HelperHandle {
        self.handle
    }

    /// Has the helper thread visit `client` from now on.
    pub(crate) fn register(self, client: Weak<dyn Client>) -> HelperHandle {
        let Self { handle } = self;
        handle.helper.clients()[handle.token].client = Some(client);
        handle.wake_soon();
        handle
    }
}

impl HelperHandle {
    /// Returns false in a forked child, which has neither the helper thread nor the shared memory.
    #[inline(always)]
    pub(crate) fn is_in_own_process(&self) -> bool {
        self.process.is_current()
    }

    /// Fails in a forked child, with an error that says why.
    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_in_own_process() {
            return Ok(());
        }
        Err(Error::BadState("a forked child cannot use its parent's endpoints; it may open its own"))
    }

    #[inline(always)]
    pub(crate) fn is_service_requested(&self) -> bool {
        self.flags.service_requested.load(Relaxed)
    }

    /// Has the next poll do the service. If none comes first, the helper thread does it at its next visit.
    pub(super) fn request_service(&self) {
        self.flags.service_requested.store(true, Relaxed);
    }

    /// Shows the helper thread that the application is polling.
    pub(super) fn clear_service_request(&self) {
        self.flags.service_requested.store(false, Relaxed);
    }

    /// Has the helper thread make progress within a few milliseconds, should the application stop polling.
    #[inline]
    pub(crate) fn wake_soon(&self) {
        let ClientFlags { fast_visits_left: left, busy_visits, .. } = &*self.flags;
        let has_backed_off = busy_visits.load(Relaxed) > 1 && busy_visits.swap(0, Relaxed) > 1;
        if left.load(Relaxed) != FAST_VISITS && left.swap(FAST_VISITS, Relaxed) == 0 || has_backed_off {
            self.helper.wake();
        }
    }

    /// Returns true if the helper thread is late, in which case the caller must do its work. A thread that polls calls
    /// this now and then, since it may be what keeps the helper thread off the core.
    pub(crate) fn take_over_if_late(&self, now: Instant) -> bool {
        let is_late = now >= self.helper.due_at() + LATENESS;
        if is_late {
            self.helper.set_due_at(now);
            self.helper.beat();
            self.request_service();
            // Yielding would not do, since the helper thread may have a lower priority.
            std::thread::sleep(GIVE_WAY);
        }
        is_late
    }

    /// Shows peers that the process runs, during a wait that the helper thread itself may be in.
    pub(crate) fn beat(&self) {
        self.helper.beat();
    }

    /// Has the next [`Self::take_over_if_late`] find the helper thread late.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn make_late(&self) {
        self.helper.set_due_at(Instant::now() - LATENESS);
    }

    /// Has the helper thread make progress whenever something new arrives on `descriptor`, until that is closed.
    pub(crate) fn add_descriptor(&self, descriptor: impl AsFd) {
        self.helper.wakeups.add(descriptor, self.token as u64, EventFlags::IN | EventFlags::ET);
    }

    /// Suspends or resumes what [`Self::add_descriptor`] has asked for. What has come meanwhile then counts as new.
    pub(crate) fn set_ignored(&self, descriptor: impl AsFd, is_ignored: bool) {
        let events = if is_ignored { EventFlags::ET } else { EventFlags::IN | EventFlags::ET };
        self.helper.wakeups.modify(descriptor, self.token as u64, events);
    }

    /// Has the helper thread make progress once, when `descriptor` is next readable.
    pub(crate) fn add_oneshot(&self, descriptor: impl AsFd) {
        self.helper.wakeups.add(descriptor, self.token as u64, EventFlags::IN | EventFlags::ONESHOT);
    }

    /// Has a descriptor that was given to [`Self::add_oneshot`] wake the helper thread once more.
    pub(crate) fn rearm_oneshot(&self, descriptor: impl AsFd) {
        self.helper.wakeups.modify(descriptor, self.token as u64, EventFlags::IN | EventFlags::ONESHOT);
    }

    /// Returns the segment through which peers see that this process lives, unless the host has refused it.
    pub(crate) fn liveness_page(&self) -> Option<BorrowedFd<'_>> {
        self.helper.liveness_page.as_ref().map(OwnLivenessPage::segment)
    }
}

impl Drop for HelperHandle {
    fn drop(&mut self) {
        if self.is_in_own_process() {
            self.helper.clients().remove(self.token);
        }
    }
}
