//! `fid_eq`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rsfab::api::{Signal, locked};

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
    Failed {
        entry: EventEntry,
        code: Errno,
        text: String,
    },
}

/// The contents of an event queue, to which any thread may report.
///
/// They are apart from [`EventQueue`] so that a domain or a pending join can hold them without keeping the queue open.
pub(crate) struct Events {
    queue: Mutex<VecDeque<Event>>,
    signal: Arc<Signal>,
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
}

/// The object behind a `fid_eq`. It reports joins, asynchronous insertions of addresses, and the application's events.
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

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        None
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
        let events = Arc::new(Events { queue: Mutex::default(), signal: wait.signal.clone() });
        wait.attach(Waitable { engine: None, source: WaitSource::Events(events.clone()) });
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
        let mut queue = unsafe { body::<EventQueue>(eq) }.events.queue();
        let Event::Plain { kind: event, bytes } = queue.front().ok_or(AGAIN)? else {
            return Err(FAILURE_AVAILABLE);
        };
        if bytes.len() > room {
            return Err(TOO_SMALL);
        }
        // SAFETY: `kind` is null or writable.
        if let Some(kind) = unsafe { kind.as_mut() } {
            *kind = *event;
        }
        // SAFETY: `out` has that room.
        let len = unsafe { copy_out(bytes, out, room) };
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
        let signal = &unsafe { body::<EventQueue>(eq) }.wait.signal;
        let start = Instant::now();
        loop {
            let armed = signal.arm();
            // SAFETY: the same arguments.
            let result = unsafe { read(eq, kind, out, room, flags) };
            let left = wait::timeout(timeout).map(|timeout| timeout.saturating_sub(start.elapsed()));
            if result != -(AGAIN.0 as isize)
                || left.is_some_and(|left| left.is_zero())
                || signal.wait(armed, left)
            {
                return result;
            }
        }
    })
}

unsafe extern "C" fn read_error(eq: *mut fid_eq, out: *mut fi_eq_err_entry, _flags: u64) -> isize {
    // SAFETY: the handle is open, and `out` is an entry of the caller's API version.
    guard_count(|| unsafe {
        let queue = body::<EventQueue>(eq);
        let failure = queue.events.queue().pop_front_if(|event| matches!(event, Event::Failed { .. }));
        let Some(Event::Failed { entry, code: Errno(code), text }) = failure else { return Err(AGAIN) };
        out.cast::<EventEntry>().write(entry);
        (*out).err = code;
        (*out).prov_errno = code;
        let fields = ErrorDataFields { data: &raw mut (*out).err_data, size: &raw mut (*out).err_data_size };
        queue.error_data.write(queue.fabric.api, code, ErrorDetail::Text(&text), fields);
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
