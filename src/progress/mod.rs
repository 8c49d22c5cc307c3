//! The one sleeping thread per process. It keeps time for its clients, and does their work when the application
//! does not.
//!
//! The helper *nudges* a client by setting a flag, which the application's next poll clears. A nudge that is still
//! there at the next visit means that the application is away, and only then does the helper take the client's lock.
//! So an application that polls is never interrupted by a `membarrier`, and never reads the clock in between.

mod alarm;
mod closing;
mod desk;
mod handoff;
mod wakeups;

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::thread::{MembarrierCommand, membarrier};
use slab::Slab;

use crate::error::{Doing, Error, Result};
use crate::stat;
use crate::sys::exit::at_exit;
use crate::sys::life::OwnLife;
use crate::sys::lock::LockError;
use crate::sys::locked;
use crate::sys::process::{Instance, PerProcess, spawn_without_signals};

pub use alarm::Alarm;
pub use closing::{CloseStep, linger};
use desk::Desk;
pub use handoff::{Due, Handoff, Progress};
use wakeups::Wakeups;

/// How often every client is visited.
pub const TICK: Duration = Duration::from_millis(100);
/// How often a client in a hurry is visited.
const NAP: Duration = Duration::from_millis(1);
/// How long it sleeps without clients.
const IDLE: Duration = Duration::from_secs(3600);
/// Visits that one call for haste buys: a nudge, a check, and some to spare the next call its system call.
const NAPS_PER_HURRY: u8 = 4;
/// A helper that is this late is taken to be kept off its core, as it is by a real-time thread that polls.
const LATENESS: Duration = Duration::from_millis(10);
/// How long such a thread then leaves the core to it.
const GIVE_WAY: Duration = Duration::from_micros(50);
const DESK_TOKEN: u64 = u64::MAX - 1;
/// Added to a client's token for its [`Alarm`].
const ALARM_TOKEN: u64 = 1 << 32;

static HELPER: PerProcess<HelperSlot> = PerProcess::empty();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attended {
    /// The lock was taken.
    Busy,
    Done,
    /// Work was still coming when the helper had to let go of the lock.
    More,
}

impl From<std::result::Result<Self, LockError>> for Attended {
    fn from(visit: std::result::Result<Self, LockError>) -> Self {
        visit.unwrap_or_else(|refusal| if refusal == LockError::Busy { Self::Busy } else { Self::Done })
    }
}

pub trait Client: Send + Sync {
    /// Does the client's pending work without blocking. `away` says that the application has stopped polling.
    fn attend(&self, away: bool) -> Attended;
    /// Called at each visit once `membarrier` is usable.
    fn barrier_ready(&self);
    /// Describes the client's endpoints without blocking, with at most `limit` operations in each list.
    fn snapshot(&self, limit: usize) -> std::result::Result<Vec<stat::Endpoint>, LockError>;
    /// Lets go of the application's memory without blocking, and returns how long to wait for a peer.
    fn begin_exit(&self) -> std::result::Result<Duration, LockError>;
    /// A step of [`linger`], without blocking.
    fn continue_exit(&self, is_overdue: bool) -> std::result::Result<CloseStep, LockError>;
}

#[derive(Default)]
struct Flags {
    nudged: AtomicBool,
    naps_left: AtomicU8,
    /// One of the client's descriptors is ready, or it had more to do.
    ready: AtomicBool,
    alarmed: AtomicBool,
}

type Clients = Slab<(Option<Weak<dyn Client>>, Arc<Flags>)>;

struct Helper {
    wakeups: Wakeups,
    start: Instant,
    /// When the thread should next be running, in nanoseconds from `start`.
    due_at: AtomicU64,
    /// `None` where the host refuses shared memory.
    life: Option<OwnLife>,
    barrier_ready: AtomicBool,
    clients: Mutex<Clients>,
}

/// A client's line to the helper.
pub struct HelperHandle {
    flags: Arc<Flags>,
    process: Instance<HelperSlot>,
    helper: &'static Helper,
    token: usize,
    pub alarm: Alarm,
}

/// A running helper, and a place in it that a client can take without fail.
pub struct Started(HelperHandle);

pub fn start() -> Result<Started> {
    let process = HELPER.get().doing("map the process's state")?;
    let helper = process.value.get_or_spawn().doing("start the helper thread")?;
    at_exit(|has_failed| {
        if let Some(helper) = HELPER.existing().and_then(|slot| slot.helper.get()) {
            closing::finish_clients(helper, has_failed);
        }
    });
    let flags = Arc::<Flags>::default();
    let token = helper.clients().insert((None, flags.clone()));
    let alarm = Alarm::new(&helper.wakeups, token as u64 + ALARM_TOKEN);
    Ok(Started(HelperHandle { flags, process, helper, token, alarm }))
}

impl Started {
    pub fn watch(self, client: Weak<dyn Client>) -> HelperHandle {
        let Self(watch) = self;
        watch.helper.clients()[watch.token].0 = Some(client);
        watch.wake_soon();
        watch
    }
}

impl HelperHandle {
    /// False in a forked child, which has neither the helper nor the shared memory.
    #[inline(always)]
    pub fn is_in_own_process(&self) -> bool {
        self.process.is_current()
    }

    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        if self.is_in_own_process() {
            return Ok(());
        }
        Err(Error::BadState("a forked child cannot use its parent's endpoints; it may open its own"))
    }

    #[inline(always)]
    pub fn is_nudged(&self) -> bool {
        self.flags.nudged.load(Relaxed)
    }

    /// Tells the helper whether the application is there (`false`), or about to leave (`true`).
    pub fn set_nudged(&self, nudged: bool) {
        self.flags.nudged.store(nudged, Relaxed);
    }

    /// Has the client attended within a few milliseconds, should the application stop polling.
    #[inline]
    pub fn wake_soon(&self) {
        let naps_left = &self.flags.naps_left;
        if naps_left.load(Relaxed) != NAPS_PER_HURRY && naps_left.swap(NAPS_PER_HURRY, Relaxed) == 0 {
            self.helper.kick();
        }
    }

    /// For a thread that polls, now and then. True if the helper is late, so that the caller must do its work.
    pub fn stands_in(&self) -> bool {
        let (helper, now) = (self.helper, Instant::now());
        let is_late = now >= helper.start + Duration::from_nanos(helper.due_at.load(Relaxed)) + LATENESS;
        if is_late {
            helper.expect_by(now);
            helper.life.iter().for_each(OwnLife::beat);
            self.set_nudged(true);
            // Yielding would not do, since the helper may have a lower priority.
            std::thread::sleep(GIVE_WAY);
        }
        is_late
    }

    /// Has the client attended whenever something new arrives on `descriptor`, until that is closed.
    pub fn observe(&self, descriptor: impl AsFd) {
        self.helper.wakeups.add(descriptor, self.token as u64, EventFlags::IN | EventFlags::ET);
    }

    /// Has the client attended once, when `descriptor` is next readable.
    pub fn observe_once(&self, descriptor: impl AsFd, is_new: bool) {
        let register = if is_new { Wakeups::add } else { Wakeups::modify };
        register(&self.helper.wakeups, descriptor, self.token as u64, EventFlags::IN | EventFlags::ONESHOT);
    }

    /// The segment through which peers see that this process lives, unless the host has refused it.
    pub fn life(&self) -> Option<BorrowedFd<'_>> {
        self.helper.life.as_ref().map(OwnLife::segment)
    }
}

impl Drop for HelperHandle {
    fn drop(&mut self) {
        if self.is_in_own_process() {
            self.helper.clients().remove(self.token);
        }
    }
}

/// Holds a process's helper once its thread has started.
#[derive(Default)]
struct HelperSlot {
    helper: OnceLock<Arc<Helper>>,
    /// Lets one thread at a time try to start the helper. After a failure, the next caller tries again.
    starting: Mutex<()>,
}

impl HelperSlot {
    fn get_or_spawn(&self) -> std::io::Result<&Helper> {
        let _starting = locked(&self.starting);
        if let Some(helper) = self.helper.get() {
            return Ok(helper);
        }
        let helper = Helper::spawn()?;
        Ok(self.helper.get_or_init(|| helper))
    }
}

impl Helper {
    fn spawn() -> std::io::Result<Arc<Self>> {
        let (started, starting) = mpsc::channel();
        spawn_without_signals("rsfab", move || {
            let helper = Arc::new(Self::new());
            let desk = Desk::open(&helper);
            _ = started.send(helper.clone());
            helper.run(desk);
        })?;
        let helper = starting.recv().map_err(std::io::Error::other)?;
        // Registering waits for an RCU grace period, tens of milliseconds that neither the application nor a first
        // contact should. Until then, and if it or its thread is refused, locks use real fences.
        let registrar = helper.clone();
        _ = spawn_without_signals("rsfab-start", move || {
            let registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
            registrar.barrier_ready.store(registered, Release);
            registrar.clients().iter().for_each(|(_, (_, flags))| flags.ready.store(true, Relaxed));
            registrar.kick();
        });
        Ok(helper)
    }

    fn new() -> Self {
        Self {
            wakeups: Wakeups::new(),
            start: Instant::now(),
            due_at: 0.into(),
            life: OwnLife::hold().inspect_err(|error| log::info!("no shared memory here: {error}")).ok(),
            barrier_ready: false.into(),
            clients: Mutex::default(),
        }
    }

    fn expect_by(&self, time: Instant) {
        self.due_at.store((time - self.start).as_nanos() as u64, Relaxed);
    }

    fn clients(&self) -> MutexGuard<'_, Clients> {
        locked(&self.clients)
    }

    #[cold]
    fn kick(&self) {
        self.due_at.fetch_min(self.start.elapsed().as_nanos() as u64, Relaxed);
        self.wakeups.kick();
    }

    fn run(&self, mut desk: Option<Desk>) -> ! {
        let mut next_tick = Instant::now();
        let mut next_nap = None;
        let (mut due, mut tokens) = (Vec::new(), Vec::new());
        let mut desk_is_called = false;
        loop {
            let now = Instant::now();
            self.expect_by(now);
            let tick = now >= next_tick;
            let visits_all = tick || self.wakeups.is_unreliable();
            let nap = next_nap.take_if(|nap| now >= *nap).is_some();
            if tick {
                self.life.iter().for_each(OwnLife::beat);
                next_tick = now + TICK;
            }
            for (_, (client, flags)) in self.clients().iter() {
                let napped =
                    nap && flags.naps_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
                if flags.alarmed.swap(false, Relaxed) || visits_all || napped || flags.ready.load(Relaxed) {
                    due.extend(client.clone().map(|client| (client, flags.clone())));
                }
            }
            for (client, flags) in due.drain(..) {
                // A panic poisons the client's lock, which the application then hears of. The other clients go on.
                _ = catch_unwind(AssertUnwindSafe(|| {
                    client.upgrade().map(|client| self.visit(&*client, &flags))
                }));
            }
            let mut deadline = desk
                .as_mut()
                .and_then(|desk| desk.serve(self, desk_is_called || self.wakeups.is_unreliable()));
            for (_, (_, flags)) in self.clients().iter() {
                if flags.naps_left.load(Relaxed) > 0 {
                    next_nap.get_or_insert(now + NAP);
                }
                let wanted = if flags.ready.load(Relaxed) { now } else { next_nap.unwrap_or(next_tick) };
                deadline = Some(wanted.min(deadline.unwrap_or(next_tick)).min(next_tick));
            }
            desk_is_called = self.sleep(deadline, &mut tokens);
        }
    }

    fn visit(&self, client: &dyn Client, flags: &Flags) {
        if self.barrier_ready.load(Acquire) {
            client.barrier_ready();
        }
        let away = flags.nudged.swap(true, Relaxed);
        if flags.ready.swap(false, Relaxed) || away {
            match client.attend(away) {
                Attended::Busy => flags.naps_left.store(NAPS_PER_HURRY, Relaxed),
                Attended::Done => {}
                Attended::More => flags.ready.store(true, Relaxed),
            }
        }
    }

    /// True if one of the desk's sockets has news.
    fn sleep(&self, deadline: Option<Instant>, tokens: &mut Vec<u64>) -> bool {
        let now = Instant::now();
        let deadline = deadline.unwrap_or(now + IDLE);
        self.expect_by(deadline);
        tokens.clear();
        self.wakeups.wait(deadline.saturating_duration_since(now), tokens);
        let clients = self.clients();
        for &token in tokens.iter() {
            if let Some((_, flags)) = clients.get(token as usize) {
                flags.ready.store(true, Relaxed);
            } else if let Some((_, flags)) = clients.get(token.wrapping_sub(ALARM_TOKEN) as usize) {
                flags.naps_left.store(NAPS_PER_HURRY, Relaxed);
                flags.alarmed.store(true, Relaxed);
            }
        }
        tokens.contains(&DESK_TOKEN)
    }
}
