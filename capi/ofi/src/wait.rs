//! Wait objects, as queues and counters share them.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use rsfab::sys::signal::Signal;

use crate::abi::*;
use crate::counter::Counter;
use crate::event_queue::EventQueue;
use crate::object::*;
use crate::queue::Queue;
use crate::status::*;

pub(crate) struct Wait {
    kind: fi_wait_obj,
    pub(crate) signal: Arc<Signal>,
}

impl Wait {
    pub(crate) fn new(kind: fi_wait_obj) -> Status<Self> {
        let signal = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => Signal::default(),
            FI_WAIT_FD => Signal::with_descriptor()?,
            _ => return Err(UNSUPPORTED),
        };
        Ok(Self { kind, signal: signal.into() })
    }

    /// # Safety
    /// `argument` is what `command` takes.
    pub(crate) unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe {
            match command {
                FI_GETWAIT => {
                    *argument.cast() = self.signal.descriptor().ok_or(Errno(FI_ENODATA))?.as_raw_fd()
                }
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
    fence(|| {
        // SAFETY: there are `count` open handles.
        let handles = unsafe { items(fids, count.max(0) as usize).iter().map(|&fid| AnyHandle::new(fid)) };
        for handle in handles {
            let may_sleep = if let Some(queue) = handle.get::<Queue>() {
                queue.prepare_sleep()?
            } else if let Some(counter) = handle.get::<Counter>() {
                counter.prepare_sleep()?
            } else if let Some(events) = handle.get::<EventQueue>() {
                events.prepare_sleep()
            } else {
                return Err(INVALID.because("fi_trywait takes only rsfab's queues and counters"));
            };
            if !may_sleep {
                return Err(AGAIN);
            }
        }
        Ok(())
    })
}
