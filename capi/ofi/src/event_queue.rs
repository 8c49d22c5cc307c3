//! `fid_eq`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rsfab::api::{EventPoller, Signal, locked};

use crate::abi::*;
use crate::error_data::{ErrorData, ErrorDataFields, ErrorDetail, explain};
use crate::fabric::Fabric;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, Wait, WaitSource, Waitable};

/// An `fi_eq_entry` with its pointers as numbers, so that it can be sent between threads.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct EventEntry {
    pub(crate) fid: usize,
    pub(crate) context: usize,
    pub(crate) data: usize,
}

const _: () = assert!(size_of::<fi_eq_entry>() == size_of::<EventEntry>());

enum Event {
    /// `fi_eq_read` returns these bytes, which are an [`EventEntry`] or whatever `fi_eq_write` was given.
    Plain {
        kind: u32,
        bytes: Vec<u8>,
    },
    /// It is read as an `fi_eq_cm_entry`.
    Connection {
        kind: u32,
        fid: usize,
        info: Info,
        data: Vec<u8>,
    },
    Failed {
        entry: EventEntry,
        code: Errno,
        text: String,
    },
    /// A connection was refused, with this private data.
    Refused {
        entry: EventEntry,
        data: Vec<u8>,
    },
}

/// Returns the address of a new `fi_info`, which the application then owns.
pub(crate) type MakeInfo = Box<dyn FnOnce() -> usize + Send>;

/// The `info` of a connection's event.
enum Info {
    Unmade(MakeInfo),
    /// It is 0 for all but a request.
    At(usize),
}

impl Info {
    fn address(&mut self) -> usize {
        let address = match std::mem::replace(self, Self::At(0)) {
            Self::Unmade(make) => make(),
            Self::At(address) => address,
        };
        *self = Self::At(address);
        address
    }
}

impl Event {
    fn is_of(&self, object: usize) -> bool {
        match self {
            Self::Plain { .. } => false,
            Self::Connection { fid, .. }
            | Self::Failed { entry: EventEntry { fid, .. }, .. }
            | Self::Refused { entry: EventEntry { fid, .. }, .. } => *fid == object,
        }
    }
}

/// The contents of an event queue, to which any thread may report.
///
/// They are apart from [`EventQueue`] so that a domain or a pending join can hold them without keeping the queue open.
pub(crate) struct Events {
    queue: Mutex<VecDeque<Event>>,
    signal: Arc<Signal>,
    /// These lead to the listeners and the connections that report here.
    pollers: Mutex<Arc<[EventPoller]>>,
}

impl Events {
    fn queue(&self) -> MutexGuard<'_, VecDeque<Event>> {
        locked(&self.queue)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue().is_empty()
    }

    fn push(&self, event: Event) {
        self.queue().push_back(event);
        self.signal.wake();
    }

    pub(crate) fn report(&self, kind: u32, entry: EventEntry) {
        let bytes = [entry.fid, entry.context, entry.data].map(usize::to_ne_bytes).concat();
        self.push(Event::Plain { kind, bytes });
    }

    pub(crate) fn report_failure(&self, entry: EventEntry, code: Errno, text: impl ToString) {
        self.push(Event::Failed { entry, code, text: text.to_string() });
    }

    pub(crate) fn report_request(&self, fid: usize, make_info: MakeInfo, data: Vec<u8>) {
        self.push(Event::Connection { kind: FI_CONNREQ, fid, info: Info::Unmade(make_info), data });
    }

    pub(crate) fn report_connection(&self, kind: u32, fid: usize, data: Vec<u8>) {
        self.push(Event::Connection { kind, fid, info: Info::At(0), data });
    }

    pub(crate) fn report_refusal(&self, entry: EventEntry, data: Vec<u8>) {
        self.push(Event::Refused { entry, data });
    }

    /// Drops the events of an endpoint that is being closed, since the application would follow their `fid`.
    pub(crate) fn forget(&self, fid: usize) {
        let mut queue = self.queue();
        if queue.iter().any(|event| event.is_of(fid)) {
            let (dropped, kept) = std::mem::take(&mut *queue).into_iter().partition(|event| event.is_of(fid));
            *queue = kept;
            // Dropping a request takes its engine's lock, under which events are reported.
            drop(queue);
            drop::<VecDeque<Event>>(dropped);
        }
    }

    pub(crate) fn add_poller(&self, poller: EventPoller) {
        let mut pollers = locked(&self.pollers);
        if !pollers.iter().any(|known| known.is_same(&poller)) {
            *pollers = pollers.iter().filter(|known| !known.has_ended()).cloned().chain([poller]).collect();
        }
    }

    fn pollers(&self) -> Arc<[EventPoller]> {
        locked(&self.pollers).clone()
    }

    /// Makes progress for the connections. An error is left for a call on the endpoint to meet.
    fn poll(&self) {
        self.pollers().iter().for_each(|poller| _ = poller.poll());
    }

    /// Leaves that to the helper thread.
    pub(crate) fn step_aside(&self) {
        self.pollers().iter().for_each(|poller| _ = poller.step_aside());
    }
}

/// The object behind a `fid_eq`. It reports connections, joins, asynchronous insertions of addresses, and the application's events.
pub(crate) struct EventQueue {
    fabric: Handle<Fabric>,
    pub(crate) events: Arc<Events>,
    pub(crate) wait: Wait,
    writable: bool,
    error_data: ErrorData,
}

impl FidClass for EventQueue {
    type Fid = fid_eq;
    const CLASS: u32 = FI_CLASS_EQ;

    fn is_in_own_process(&self) -> bool {
        true
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

static OPS: fi_ops_eq = table!(fi_ops_eq {
    read: read, readerr: read_error, write: write, sread: read_blocking, strerror: explain
} up to strerror);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the fabric is open, `attr` valid and `out` writable.
    guard(|| unsafe {
        let attr = required(attr, "attr")?;
        let wait = Wait::new(attr.wait_obj, attr.wait_set)?;
        let writable = attr.flags & FI_WRITE != 0;
        let events = Arc::new(Events {
            queue: Mutex::default(),
            signal: wait.signal.clone(),
            pollers: Mutex::default(),
        });
        wait.attach(Waitable { poller: None, source: WaitSource::Events(events.clone()) });
        let queue = EventQueue {
            fabric: clone_handle(fabric),
            events,
            wait,
            writable,
            error_data: ErrorData::default(),
        };
        publish(queue, fid_eq { fid: new_fid::<EventQueue>(context), ops: table_pointer(&OPS) }, out)
    })
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    kind: *mut u32,
    out: *mut c_void,
    room: usize,
    flags: u64,
) -> isize {
    guard_count(|| {
        // SAFETY: the handle is open.
        let events = &unsafe { body::<EventQueue>(eq) }.events;
        if events.is_empty() {
            events.poll();
        }
        let mut queue = events.queue();
        let (event, bytes) = match queue.front_mut().ok_or(AGAIN)? {
            Event::Plain { kind, bytes } if bytes.len() <= room => (*kind, bytes.clone()),
            // Private data is cut to the room, or a client could block the queue of a server that expects none.
            Event::Connection { kind, fid, info, data } if size_of::<fi_eq_cm_entry>() <= room => {
                (*kind, [&fid.to_ne_bytes()[..], &info.address().to_ne_bytes(), data].concat())
            }
            Event::Plain { .. } | Event::Connection { .. } => return Err(TOO_SMALL),
            Event::Failed { .. } | Event::Refused { .. } => return Err(FAILURE_AVAILABLE),
        };
        // SAFETY: `kind` is null or writable.
        if let Some(kind) = unsafe { kind.as_mut() } {
            *kind = event;
        }
        // SAFETY: `out` has that room.
        let len = unsafe { copy_out(&bytes, out, room) };
        if flags & FI_PEEK == 0 {
            queue.pop_front();
        }
        Ok(len)
    })
}

unsafe extern "C" fn read_blocking(
    eq: *mut fid_eq,
    kind: *mut u32,
    out: *mut c_void,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    catch_panic(-(FI_EOTHER as isize), || {
        // SAFETY: the handle is open.
        let EventQueue { wait: Wait { signal, .. }, events, .. } = unsafe { body::<EventQueue>(eq) };
        let start = Instant::now();
        loop {
            let armed = signal.arm();
            // SAFETY: the same arguments.
            let result = unsafe { read(eq, kind, out, room, flags) };
            let left = wait::timeout(timeout).map(|timeout| timeout.saturating_sub(start.elapsed()));
            if result != -(AGAIN.0 as isize) || left.is_some_and(|left| left.is_zero()) {
                return result;
            }
            events.step_aside();
            if signal.wait(armed, left) {
                return result;
            }
        }
    })
}

unsafe extern "C" fn read_error(eq: *mut fid_eq, out: *mut fi_eq_err_entry, _flags: u64) -> isize {
    // SAFETY: the handle is open, and `out` is an entry of the caller's API version.
    guard_count(|| unsafe {
        let queue = body::<EventQueue>(eq);
        let is_error = |event: &mut Event| matches!(event, Event::Failed { .. } | Event::Refused { .. });
        let failure = queue.events.queue().pop_front_if(is_error);
        let (entry, code, detail) = match &failure {
            Some(Event::Failed { entry, code: Errno(code), text }) => {
                (*entry, *code, ErrorDetail::Text(text))
            }
            Some(Event::Refused { entry, data }) => {
                (*entry, FI_ECONNREFUSED, ErrorDetail::Bytes(data.clone()))
            }
            _ => return Err(AGAIN),
        };
        out.cast::<EventEntry>().write(entry);
        (*out).err = code;
        (*out).prov_errno = code;
        let fields = ErrorDataFields { data: &raw mut (*out).err_data, size: &raw mut (*out).err_data_size };
        queue.error_data.write(queue.fabric.api, code, detail, fields);
        Ok(size_of::<fi_eq_err_entry>())
    })
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    kind: u32,
    bytes: *const c_void,
    len: usize,
    _flags: u64,
) -> isize {
    guard_count(|| {
        // SAFETY: the handle is open.
        let queue = unsafe { body::<EventQueue>(eq) };
        // SAFETY: there are `len` bytes.
        let bytes = unsafe { items(bytes.cast::<u8>(), len) };
        if !queue.writable {
            return Err(INVALID.because("fi_eq_write needs an event queue opened with FI_WRITE"));
        }
        queue.events.push(Event::Plain { kind, bytes: bytes.to_vec() });
        Ok(len)
    })
}
