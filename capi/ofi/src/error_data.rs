//! The `err_data` of an error entry, in a completion queue or an event queue.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;

use rsfab::api::locked;

use crate::abi::*;
use crate::info::offer::ERROR_TEXT_LIMIT;
use crate::status::*;

/// That of the last entry read. It never moves, since the application is given its address.
#[repr(align(8))]
struct Kept([u8; ERROR_TEXT_LIMIT]);

pub(crate) struct ErrorData(Mutex<Kept>);

impl Default for ErrorData {
    fn default() -> Self {
        Self(Kept([0; _]).into())
    }
}

/// These answer the program's own request, and carry no data. Programs read them with an entry that they never cleared,
/// since other providers write nothing there either.
fn is_an_answer(code: c_int) -> bool {
    matches!(code, FI_ENOMSG | FI_ECANCELED)
}

impl ErrorData {
    /// Gives a text with its closing NUL, or else a sender's name.
    ///
    /// # Safety
    /// `data` is writable. So is `size` from API 1.5 on, and `*data` then has that room unless it is null.
    pub(crate) unsafe fn give(
        &self,
        api: u32,
        (code, text): (c_int, &str),
        name: Option<Vec<u8>>,
        (data, size): (*mut *mut c_void, *mut usize),
    ) {
        let mut kept = locked(&self.0);
        let (own, has_size) = (kept.0.as_mut_ptr().cast(), api == 0 || api >= version(1, 5));
        // SAFETY: passed on from the caller.
        unsafe {
            // Callers reuse an entry without clearing it, so the buffer may be our own from last time.
            let is_callers = has_size && *size > 0 && !(*data).is_null() && *data != own;
            let (target, room) = if is_callers { (*data, *size) } else { (own, ERROR_TEXT_LIMIT) };
            let len = match name {
                Some(name) => copy_out(&name, target, room),
                None if is_an_answer(code) => 0,
                None => copy_text_out(text.as_bytes(), target.cast(), room),
            };
            *data = if is_callers || len > 0 { target } else { std::ptr::null_mut() };
            if has_size {
                *size = len;
            }
        }
    }
}

pub(crate) unsafe extern "C" fn explain<Fid>(
    _: *mut Fid,
    code: c_int,
    data: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the data is null or ours, and `out` is null or has that room.
    catch_panic(c"internal error".as_ptr(), || unsafe {
        let is_text = !data.is_null() && code != FI_EADDRNOTAVAIL && !is_an_answer(code);
        let text = if is_text { data.cast() } else { libc::strerror(code).cast_const() };
        let copied = copy_text_out(std::ffi::CStr::from_ptr(text).to_bytes(), out, room);
        if copied > 0 { out.cast_const() } else { text }
    })
}
