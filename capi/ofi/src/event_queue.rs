//! `fid_eq`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rsfab::api::{Signal, locked};

use crate::abi::*;
use crate::error_data::{ErrorData, explain};
use crate::fabric::Fabric;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, Source, Wait, Watched};

/// The fields of an `fi_eq_entry`: the object, the context and the data.
pub(crate) type Subject = [usize; 3];

const _: () = assert!(size_of::<fi_eq_entry>() == size_of::<Subject>());

enum Event {
    Plain(u32, Vec<u8>),
    Failed(Subject, Errno, String),
}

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

    pub(crate) fn report(&self, kind: u32, subject: Subject) {
        self.push(Event::Plain(kind, subject.map(usize::to_ne_bytes).concat()));
    }

    pub(crate) fn report_failure(&self, subject: Subject, code: Errno, text: impl ToString) {
        self.push(Event::Failed(subject, code, text.to_string()));
    }
}

pub(crate) struct EventQueue {
    fabric: Handle<Fabric>,
    pub(crate) events: Arc<Events>,
    pub(crate) wait: Wait,
    writable: bool,
    error_data: ErrorData,
}

impl Kind for EventQueue {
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
        let (wait, writable) = (Wait::new(attr.wait_obj, attr.wait_set)?, attr.flags & FI_WRITE != 0);
        let events = Arc::new(Events { queue: Mutex::default(), signal: wait.signal.clone() });
        wait.watch(Watched { engine: None, source: Source::Events(events.clone()) });
        let queue =
            EventQueue { fabric: share(fabric), events, wait, writable, error_data: ErrorData::default() };
        publish(queue, fid_eq { fid: header::<EventQueue>(context), ops: table_pointer(&OPS) }, out)
    })
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    kind: *mut u32,
    out: *mut c_void,
    room: usize,
    flags: u64,
) -> isize {
    fence_count(|| {
        // SAFETY: the handle is open.
        let mut queue = unsafe { body::<EventQueue>(eq) }.events.queue();
        let Event::Plain(event, bytes) = queue.front().ok_or(AGAIN)? else { return Err(FAILURE_AVAILABLE) };
        if bytes.len() > room {
            return Err(TOO_SMALL);
        }
        // SAFETY: `kind` is null or writable, and `out` has that room.
        let len = unsafe {
            kind.as_mut().into_iter().for_each(|kind| *kind = *event);
            copy_out(bytes, out, room)
        };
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
        let (signal, start) = (&unsafe { body::<EventQueue>(eq) }.wait.signal, Instant::now());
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
    fence_count(|| unsafe {
        let queue = body::<EventQueue>(eq);
        let failure = queue.events.queue().pop_front_if(|event| matches!(event, Event::Failed(..)));
        let Some(Event::Failed(subject, Errno(code), text)) = failure else { return Err(AGAIN) };
        out.cast::<Subject>().write(subject);
        ((*out).err, (*out).prov_errno) = (code, code);
        queue.error_data.give(
            queue.fabric.api,
            (code, &text),
            None,
            (&raw mut (*out).err_data, &raw mut (*out).err_data_size),
        );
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
    fence_count(|| {
        // SAFETY: the handle is open, and there are `len` bytes.
        let (queue, bytes) = unsafe { (body::<EventQueue>(eq), items(bytes.cast::<u8>(), len)) };
        if !queue.writable {
            return Err(INVALID.because("fi_eq_write needs an event queue opened with FI_WRITE"));
        }
        queue.events.push(Event::Plain(kind, bytes.to_vec()));
        Ok(len)
    })
}
