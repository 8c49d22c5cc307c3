//! Wait objects, as queues and counters share them.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use rsfab::api::{CompletionQueue, Signal, locked};

use crate::abi::*;
use crate::counter::Counter;
use crate::event_queue::{EventQueue, Events};
use crate::fabric::Fabric;
use crate::object::*;
use crate::queue::Queue;
use crate::status::*;

/// A counter's successes, failures and rewinds as someone last saw them.
pub(crate) type Seen = Arc<[AtomicU64; 3]>;

#[derive(Clone)]
pub(crate) enum Source {
    Queue(Arc<CompletionQueue>),
    Counter { counts: Arc<rsfab::api::Counter>, seen: Seen },
    Events(Arc<Events>),
}

/// Something to wait for, with the domain whose progress brings it.
#[derive(Clone)]
pub(crate) struct Watched {
    pub(crate) engine: Option<Arc<rsfab::api::Domain>>,
    pub(crate) source: Source,
}

impl Watched {
    /// A counter's change is news only once.
    pub(crate) fn has_news(&self) -> bool {
        match &self.source {
            Source::Queue(entries) => entries.waiting() > 0,
            Source::Events(events) => !events.is_empty(),
            Source::Counter { counts, seen } => {
                let now = [counts.successes(), counts.failures(), counts.rewinds()];
                [0, 1, 2].map(|index| seen[index].swap(now[index], Relaxed)) != now
            }
        }
    }
}

pub(crate) struct Wait {
    /// For a member of a set, that of the set.
    kind: fi_wait_obj,
    pub(crate) signal: Arc<Signal>,
    set: Option<Handle<WaitSet>>,
    watched: OnceLock<Arc<Watched>>,
}

impl Wait {
    /// # Safety
    /// `set` is null or open, if `kind` is `FI_WAIT_SET`.
    pub(crate) unsafe fn new(kind: fi_wait_obj, set: *mut fid_wait) -> Status<Self> {
        let (signal, set) = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => (Arc::default(), None),
            FI_WAIT_FD | FI_WAIT_POLLFD => (Signal::with_descriptor()?.into(), None),
            FI_WAIT_SET => {
                // SAFETY: passed on from the caller.
                let set = unsafe { AnyHandle::new(set.cast()) }.get::<WaitSet>();
                let set = set.ok_or_else(|| INVALID.because("FI_WAIT_SET needs one of rsfab's wait sets"))?;
                (set.wait.signal.clone(), Some(set))
            }
            _ => return Err(UNSUPPORTED),
        };
        let kind = set.as_ref().map_or(kind, |set| set.wait.kind);
        Ok(Self { kind, signal, set, watched: OnceLock::new() })
    }

    /// Says what [`Self::signal`] has been given to.
    pub(crate) fn watch(&self, watched: Watched) {
        let watched = self.watched.get_or_init(|| watched.into());
        self.set.iter().for_each(|set| set.members().push(Arc::downgrade(watched)));
    }

    pub(crate) fn watched(&self) -> Option<&Arc<Watched>> {
        self.watched.get()
    }

    /// False if there is news, or the caller should poll on. The members of a set share a signal, and so are all asked.
    fn prepare_sleep(&self) -> Status<bool> {
        self.signal.arm_descriptor();
        if let Some(set) = &self.set {
            return Ok(set.prepare_sleep()? == Outlook::Quiet);
        }
        let Some(watched) = self.watched() else { return Ok(true) };
        let is_idle =
            watched.engine.as_ref().map_or(Ok(true), |engine| engine.prepare_sleep(&self.signal))?;
        Ok(!watched.has_news() && is_idle)
    }

    /// # Safety
    /// `argument` is what `command` takes.
    pub(crate) unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        let descriptor =
            || self.signal.descriptor().map(|descriptor| descriptor.as_raw_fd()).ok_or(Errno(FI_ENODATA));
        // SAFETY: passed on from the caller.
        unsafe {
            match command {
                FI_GETWAIT if self.kind == FI_WAIT_POLLFD => {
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
                FI_GETWAITOBJ => *argument.cast() = self.kind,
                _ => return Err(UNSUPPORTED),
            }
        }
        Ok(())
    }
}

/// A negative number of milliseconds means no limit.
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub(crate) unsafe extern "C" fn try_wait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    guard(|| {
        // SAFETY: there are `count` open handles.
        let handles = unsafe { items(fids, count.max(0) as usize).iter().map(|&fid| AnyHandle::new(fid)) };
        for handle in handles {
            let may_sleep = if let Some(queue) = handle.get::<Queue>() {
                queue.wait.prepare_sleep()?
            } else if let Some(counter) = handle.get::<Counter>() {
                counter.wait.prepare_sleep()?
            } else if let Some(events) = handle.get::<EventQueue>() {
                events.wait.prepare_sleep()?
            } else if let Some(set) = handle.get::<WaitSet>() {
                set.wait.signal.arm_descriptor();
                set.prepare_sleep()? == Outlook::Quiet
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

pub(crate) struct WaitSet {
    _fabric: Handle<Fabric>,
    wait: Wait,
    members: Mutex<Vec<Weak<Watched>>>,
}

impl Kind for WaitSet {
    type Fid = fid_wait;
    const CLASS: u32 = FI_CLASS_WAIT;

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        None
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

impl WaitSet {
    fn members(&self) -> MutexGuard<'_, Vec<Weak<Watched>>> {
        locked(&self.members)
    }

    fn open_members(&self) -> Vec<Arc<Watched>> {
        let mut members = self.members();
        members.retain(|member| member.strong_count() > 0);
        members.iter().filter_map(Weak::upgrade).collect()
    }

    /// Hands progress to the helper. The signal must be armed.
    fn prepare_sleep(&self) -> Status<Outlook> {
        let (members, mut is_idle) = (self.open_members(), true);
        for engine in members.iter().filter_map(|watched| watched.engine.as_ref()) {
            is_idle &= engine.prepare_sleep_from_any_thread(&self.wait.signal)?;
        }
        // All are asked, so that one call uses up what each has to tell.
        let has_news = members.iter().filter(|watched| watched.has_news()).count() > 0;
        Ok(match (has_news, is_idle) {
            (true, _) => Outlook::News,
            (false, false) => Outlook::Busy,
            (false, true) => Outlook::Quiet,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outlook {
    News,
    Busy,
    Quiet,
}

static SET_OPS: fi_ops_wait = table!(fi_ops_wait { wait: wait_on_set } up to wait);

pub(crate) unsafe extern "C" fn open_set(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the fabric is open, `attr` valid and `out` writable.
    guard(|| unsafe {
        let wait = Wait::new(required(attr, "attr")?.wait_obj, std::ptr::null_mut())?;
        let fid = fid_wait { fid: header::<WaitSet>(std::ptr::null_mut()), ops: table_pointer(&SET_OPS) };
        publish(WaitSet { _fabric: share(fabric), wait, members: Mutex::default() }, fid, out)
    })
}

unsafe extern "C" fn wait_on_set(set: *mut fid_wait, milliseconds: c_int) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let (set, start) = (unsafe { body::<WaitSet>(set) }, Instant::now());
        loop {
            let armed = set.wait.signal.arm();
            let outlook = set.prepare_sleep()?;
            let left = timeout(milliseconds).map(|timeout| timeout.saturating_sub(start.elapsed()));
            if outlook == Outlook::News {
                return Ok(());
            } else if left.is_some_and(|left| left.is_zero()) {
                return Err(Errno(FI_ETIMEDOUT));
            } else if outlook == Outlook::Quiet && set.wait.signal.wait(armed, left) {
                return Err(Errno(FI_EINTR));
            }
        }
    })
}
