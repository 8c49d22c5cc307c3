//! The helper thread itself: its table of clients, and the loop that visits them and sleeps.

use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::thread::{MembarrierCommand, membarrier};
use slab::Slab;

use crate::stat::server::{EventLoop, Server, Source};
use crate::sys::liveness_page::OwnLivenessPage;
use crate::sys::locked;
use crate::sys::process::spawn_without_signals;

use super::wakeups::Wakeups;
use super::{Application, BackgroundOutcome, Client, FAST_PERIOD, TICK};

/// The thread sleeps this long when it has no clients.
const IDLE: Duration = Duration::from_secs(3600);
/// A client that asks to be woken soon gets this many fast visits. One requests service, the next sees whether the
/// application has answered, and the rest spare a client that asks again the system call of a wake-up.
pub(super) const FAST_VISITS: u8 = 4;
/// By then the time between visits has grown to a tick.
const MOST_BUSY_VISITS: u8 = 5;
/// This is the epoll token of all the stat server's sockets.
const STAT_TOKEN: u64 = u64::MAX - 1;
/// This is added to a client's token to make that of its [`Alarm`](super::Alarm).
pub(super) const ALARM_TOKEN: u64 = 1 << 32;

/// What a client and the helper thread tell each other without a lock.
#[derive(Default)]
pub(super) struct ClientFlags {
    /// The helper thread sets this at each visit, and the application's next poll clears it.
    pub service_requested: AtomicBool,
    /// This counts the visits that are still to come at [`FAST_PERIOD`].
    pub fast_visits_left: AtomicU8,
    /// So many visits in a row have found its lock held.
    pub busy_visits: AtomicU8,
    /// One of the client's descriptors is ready, or it had more to do.
    ready: AtomicBool,
    /// The client's alarm has rung since the last visit.
    alarmed: AtomicBool,
}

impl ClientFlags {
    /// A holder of the lock that has lost its core must not have to share the next with a thread that keeps trying.
    fn fast_period(&self) -> Duration {
        TICK.min(FAST_PERIOD * (1 << (2 * self.busy_visits.load(Relaxed).saturating_sub(1))))
    }
}

/// An entry in the table of clients.
pub(super) struct ClientEntry {
    /// This is `None` while the place is only reserved.
    pub client: Option<Weak<dyn Client>>,
    pub flags: Arc<ClientFlags>,
}

/// The state that the helper thread shares with its clients' handles. It lasts until the process exits.
pub(super) struct Helper {
    pub wakeups: Wakeups,
    start: Instant,
    /// The thread should next be running this many nanoseconds after `start`.
    due_at: AtomicU64,
    /// This is `None` where the host refuses shared memory.
    pub liveness_page: Option<OwnLivenessPage>,
    /// The process has registered for `membarrier`.
    barrier_ready: AtomicBool,
    clients: Mutex<Slab<ClientEntry>>,
}

/// Holds a process's helper once its thread has started.
#[derive(Default)]
pub(super) struct HelperSlot {
    helper: OnceLock<Arc<Helper>>,
    /// This lets one thread at a time try to start the helper. After a failure, the next caller tries again.
    starting: Mutex<()>,
}

impl HelperSlot {
    pub(super) fn get(&self) -> Option<&Helper> {
        self.helper.get().map(Arc::as_ref)
    }

    pub(super) fn get_or_spawn(&self) -> io::Result<&Helper> {
        let _starting = locked(&self.starting);
        if let Some(helper) = self.get() {
            return Ok(helper);
        }
        let helper = Helper::spawn()?;
        Ok(self.helper.get_or_init(|| helper))
    }
}

impl Helper {
    fn spawn() -> io::Result<Arc<Self>> {
        let (started, starting) = mpsc::channel();
        spawn_without_signals("rsfab", move || {
            // The helper is made on its own thread, which must be the one that holds the liveness page's mutex.
            let helper = Arc::new(Self::new());
            let stat_server = Server::open(&*helper);
            _ = started.send(helper.clone());
            helper.run(stat_server);
        })?;
        let helper = starting.recv().map_err(io::Error::other)?;
        // Registering for `membarrier` waits for an RCU grace period. That is tens of milliseconds, which should delay
        // neither the application nor a first contact. Until then, and if it or its thread is refused, locks use real
        // fences.
        let registrar = helper.clone();
        _ = spawn_without_signals("rsfab-start", move || registrar.register_for_membarrier());
        Ok(helper)
    }

    fn new() -> Self {
        Self {
            wakeups: Wakeups::new(),
            start: Instant::now(),
            due_at: AtomicU64::new(0),
            liveness_page: OwnLivenessPage::hold()
                .inspect_err(|error| log::info!("no shared memory here: {error}"))
                .ok(),
            barrier_ready: AtomicBool::new(false),
            clients: Mutex::default(),
        }
    }

    fn register_for_membarrier(&self) {
        let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        self.barrier_ready.store(is_registered, Release);
        for (_, registration) in self.clients().iter() {
            registration.flags.ready.store(true, Relaxed);
        }
        self.wake();
    }

    /// Returns when the thread should next be running. A time well in the past means that it is kept off its core.
    pub(super) fn due_at(&self) -> Instant {
        self.start + Duration::from_nanos(self.due_at.load(Relaxed))
    }

    pub(super) fn set_due_at(&self, time: Instant) {
        self.due_at.store((time - self.start).as_nanos() as u64, Relaxed);
    }

    /// Shows the peers on this host that the process is running.
    pub(super) fn beat(&self) {
        if let Some(liveness_page) = &self.liveness_page {
            liveness_page.beat();
        }
    }

    /// Locks the table. No client may be called meanwhile, since dropping its handle takes this lock too.
    pub(super) fn clients(&self) -> MutexGuard<'_, Slab<ClientEntry>> {
        locked(&self.clients)
    }

    pub(super) fn registered_clients(&self) -> Vec<Weak<dyn Client>> {
        self.clients().iter().filter_map(|(_, registration)| registration.client.clone()).collect()
    }

    #[cold]
    pub(super) fn wake(&self) {
        self.due_at.fetch_min(self.start.elapsed().as_nanos() as u64, Relaxed);
        self.wakeups.wake();
    }

    fn run(&self, mut stat_server: Option<Server>) -> ! {
        let mut next_tick = Instant::now();
        let mut next_fast_visit: Option<Instant> = None;
        let mut due = Vec::new();
        let mut tokens = Vec::new();
        loop {
            let now = Instant::now();
            self.set_due_at(now);
            let is_tick = now >= next_tick;
            let visits_all = is_tick || self.wakeups.is_unreliable();
            let is_fast_visit = next_fast_visit.take_if(|time| now >= *time).is_some();
            if is_tick {
                self.beat();
                next_tick = now + TICK;
            }

            for (_, ClientEntry { client, flags }) in self.clients().iter() {
                let takes_fast_visit = is_fast_visit
                    && flags
                        .fast_visits_left
                        .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                        .is_ok();
                let is_alarmed = flags.alarmed.swap(false, Relaxed);
                if (is_alarmed || visits_all || takes_fast_visit || flags.ready.load(Relaxed))
                    && let Some(client) = client
                {
                    due.push((client.clone(), flags.clone()));
                }
            }
            for (client, flags) in due.drain(..) {
                // A panic poisons the client's lock, which the application then hears of. The other clients go on.
                _ = catch_unwind(AssertUnwindSafe(|| {
                    if let Some(client) = client.upgrade() {
                        self.visit(&*client, &flags);
                    }
                }));
            }

            let has_stat_event = tokens.contains(&STAT_TOKEN) || self.wakeups.is_unreliable();
            let mut deadline = stat_server.as_mut().and_then(|server| server.serve(self, has_stat_event));
            for (_, ClientEntry { flags, .. }) in self.clients().iter() {
                if flags.fast_visits_left.load(Relaxed) > 0 {
                    let time = now + flags.fast_period();
                    next_fast_visit = Some(next_fast_visit.map_or(time, |planned| time.min(planned)));
                }
                let wanted =
                    if flags.ready.load(Relaxed) { now } else { next_fast_visit.unwrap_or(next_tick) };
                deadline = Some(wanted.min(deadline.unwrap_or(next_tick)).min(next_tick));
            }
            self.sleep(deadline, &mut tokens);
        }
    }

    /// Requests service of a client, and does the work itself if the last request was ignored or a descriptor is ready.
    fn visit(&self, client: &dyn Client, flags: &ClientFlags) {
        if self.barrier_ready.load(Acquire) {
            client.barrier_ready();
        }
        let was_ignored = flags.service_requested.swap(true, Relaxed);
        let application = if was_ignored { Application::Away } else { Application::Polling };
        let has_work = flags.ready.swap(false, Relaxed) || application == Application::Away;
        let mut busy_visits = 0;
        match has_work.then(|| client.background_progress(application)) {
            Some(BackgroundOutcome::Busy) => {
                busy_visits = MOST_BUSY_VISITS.min(flags.busy_visits.load(Relaxed) + 1);
                flags.fast_visits_left.store(FAST_VISITS, Relaxed);
            }
            Some(BackgroundOutcome::More) => flags.ready.store(true, Relaxed),
            Some(BackgroundOutcome::Done) | None => {}
        }
        flags.busy_visits.store(busy_visits, Relaxed);
    }

    /// Sleeps until `deadline` or an event. It leaves the events' tokens in `tokens`, and flags their clients.
    fn sleep(&self, deadline: Option<Instant>, tokens: &mut Vec<u64>) {
        let now = Instant::now();
        let deadline = deadline.unwrap_or(now + IDLE);
        self.set_due_at(deadline);
        tokens.clear();
        self.wakeups.wait(deadline.saturating_duration_since(now), tokens);
        let clients = self.clients();
        for &token in tokens.iter() {
            if let Some(ClientEntry { flags, .. }) = clients.get(token as usize) {
                flags.ready.store(true, Relaxed);
            } else if let Some(ClientEntry { flags, .. }) =
                clients.get(token.wrapping_sub(ALARM_TOKEN) as usize)
            {
                flags.fast_visits_left.store(FAST_VISITS, Relaxed);
                flags.alarmed.store(true, Relaxed);
            }
        }
    }
}

impl EventLoop for Helper {
    fn add(&self, socket: BorrowedFd<'_>) {
        self.wakeups.add(socket, STAT_TOKEN, EventFlags::IN | EventFlags::OUT | EventFlags::ET);
    }

    fn remove(&self, socket: BorrowedFd<'_>) {
        self.wakeups.remove(socket);
    }

    fn sources(&self) -> Vec<Source> {
        let source = |client: Weak<dyn Client>| -> Source {
            Box::new(move |limit| client.upgrade().map_or(Ok(Vec::new()), |client| client.snapshot(limit)))
        };
        self.registered_clients().into_iter().map(source).collect()
    }
}
