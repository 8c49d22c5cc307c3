//! `fid_eq`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::abi::*;
use crate::fabric::Fabric;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, Wait};

pub(crate) struct EventQueue {
    _fabric: Handle<Fabric>,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    wait: Wait,
    writable: bool,
}

impl Kind for EventQueue {
    type Fid = fid_eq;
    const CLASS: u32 = FI_CLASS_EQ;

    fn engine(&self) -> Option<&rsfab::domain::Domain> {
        None
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

impl EventQueue {
    fn events(&self) -> MutexGuard<'_, VecDeque<(u32, Vec<u8>)>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn prepare_sleep(&self) -> bool {
        self.wait.signal.arm_descriptor();
        self.events().is_empty()
    }
}

static OPS: fi_ops_eq = table!(fi_ops_eq {
    read: read, readerr: read_error, write: write, sread: read_blocking, strerror: crate::queue::explain
} up to strerror);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the fabric is open, `attr` valid and `out` writable.
    fence(|| unsafe {
        let attr = required(attr, "attr")?;
        let (wait, writable) = (Wait::new(attr.wait_obj)?, attr.flags & FI_WRITE != 0);
        let queue = EventQueue { _fabric: share(fabric), events: Mutex::default(), wait, writable };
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
        let mut events = unsafe { body::<EventQueue>(eq) }.events();
        let (event, bytes) = events.front().ok_or(AGAIN)?;
        if bytes.len() > room {
            return Err(TOO_SMALL);
        }
        // SAFETY: `kind` is null or writable, and `out` has that room.
        let len = unsafe {
            kind.as_mut().into_iter().for_each(|kind| *kind = *event);
            copy_out(bytes, out, room)
        };
        if flags & FI_PEEK == 0 {
            events.pop_front();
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
    fence_or(-(FI_EOTHER as isize), || {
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

extern "C" fn read_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    -(AGAIN.0 as isize)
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
        queue.events().push_back((kind, bytes.to_vec()));
        queue.wait.signal.wake();
        Ok(len)
    })
}
