//! Running code as the process exits, after the application's own handlers and destructors.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitStatus {
    Success,
    Failure,
}

static HANDLER: OnceLock<fn(ExitStatus)> = OnceLock::new();
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// A handler from `atexit` would run before those that the application registered earlier, which may still send.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = finish;

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Has `handler` run as the process exits, and as a forked child does. Only the first call counts. Without glibc the
/// status is not known, and is taken for a success.
pub(crate) fn at_exit(handler: fn(ExitStatus)) {
    if HANDLER.set(handler).is_ok() {
        // SAFETY: the plugins are linked so that they are never unloaded, and so the function stays valid.
        #[cfg(target_env = "gnu")]
        unsafe {
            on_exit(note_status, std::ptr::null_mut())
        };
    }
}

extern "C" fn note_status(status: c_int, _: *mut c_void) {
    HAS_FAILED.store(status != 0, Relaxed);
}

extern "C" fn finish() {
    crate::error::catch_panic((), || {
        if let Some(handler) = HANDLER.get() {
            handler(if HAS_FAILED.load(Relaxed) { ExitStatus::Failure } else { ExitStatus::Success });
        }
    });
}
