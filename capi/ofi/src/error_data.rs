//! The `err_data` of an error entry, in a completion queue or an event queue.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;

use rsfab::api::locked;

use crate::abi::*;
use crate::info::supported::ERROR_TEXT_LIMIT;
use crate::status::*;

#[repr(align(8))]
struct OwnBuffer([u8; ERROR_TEXT_LIMIT]);

/// A queue's buffer for the `err_data` of the last error entry read, for callers that bring none of their own.
///
/// It must not move once the queue is open, since the application is given its address.
pub(crate) struct ErrorData(Mutex<OwnBuffer>);

impl Default for ErrorData {
    fn default() -> Self {
        Self(OwnBuffer([0; _]).into())
    }
}

/// What an error entry's `err_data` holds.
pub(crate) enum ErrorDetail<'a> {
    /// The cause is given with a closing NUL, for `fi_cq_strerror` or `fi_eq_strerror` to return.
    Text(&'a str),
    /// Under `FI_SOURCE_ERR` this is the name of a sender that is not in the address vector, and with
    /// `FI_ECONNREFUSED` the private data of a rejection.
    Bytes(Vec<u8>),
}

/// Where `err_data` and `err_data_size` are in the application's error entry.
pub(crate) struct ErrorDataFields {
    pub(crate) data: *mut *mut c_void,
    pub(crate) size: *mut usize,
}

/// These codes are the outcome of the program's own peek or cancel, and carry no data. Programs read them with an entry
/// that they never cleared, since other providers write nothing there either.
fn has_no_error_data(code: c_int) -> bool {
    matches!(code, FI_ENOMSG | FI_ECANCELED)
}

impl ErrorData {
    /// Fills in `fields` for an error with `code`, using the caller's buffer if it has given one.
    ///
    /// # Safety
    /// `data` is writable. So is `size` from API 1.5 on, and `*data` then has that room unless it is null.
    pub(crate) unsafe fn write(
        &self,
        api: u32,
        code: c_int,
        detail: ErrorDetail<'_>,
        fields: ErrorDataFields,
    ) {
        let ErrorDataFields { data, size } = fields;
        let mut own_buffer = locked(&self.0);
        let own = own_buffer.0.as_mut_ptr().cast();
        let has_size = api == 0 || api >= version(1, 5);
        // SAFETY: passed on from the caller.
        unsafe {
            // Callers reuse an entry without clearing it, so the buffer may be our own from last time.
            let is_callers = has_size && *size > 0 && !(*data).is_null() && *data != own;
            let target = if is_callers { *data } else { own };
            let room = if is_callers { *size } else { ERROR_TEXT_LIMIT };
            let len = match detail {
                ErrorDetail::Bytes(bytes) => copy_out(&bytes, target, room),
                ErrorDetail::Text(_) if has_no_error_data(code) => 0,
                ErrorDetail::Text(text) => copy_text_out(text.as_bytes(), target.cast(), room),
            };
            *data = if is_callers || len > 0 { target } else { std::ptr::null_mut() };
            if has_size {
                *size = len;
            }
        }
    }
}

/// Answers `fi_cq_strerror` and `fi_eq_strerror` with the text in `data`, or else with the system's text for `code`.
pub(crate) unsafe extern "C" fn explain<Fid>(
    _: *mut Fid,
    code: c_int,
    data: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the data is null or ours, and `out` is null or has that room.
    catch_panic(c"internal error".as_ptr(), || unsafe {
        let is_text = !data.is_null()
            && !matches!(code, FI_EADDRNOTAVAIL | FI_ECONNREFUSED)
            && !has_no_error_data(code);
        let text = if is_text { data.cast() } else { libc::strerror(code).cast_const() };
        let copied = copy_text_out(std::ffi::CStr::from_ptr(text).to_bytes(), out, room);
        if copied > 0 { out.cast_const() } else { text }
    })
}
