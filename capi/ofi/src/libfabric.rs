//! The services of the libfabric core that loaded us, found at run time so that we link none.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::sync::Lazy;
use rsfab::logging::Logger;
use rsfab::settings::{Setting, in_environment};

use crate::abi::*;
use crate::provider;

struct Core {
    version: unsafe extern "C" fn() -> u32,
    log_enabled: unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int,
    log: unsafe extern "C" fn(
        *const fi_provider,
        fi_log_level,
        fi_log_subsys,
        *const c_char,
        c_int,
        *const c_char,
        ...
    ),
    param_define:
        unsafe extern "C" fn(*const fi_provider, *const c_char, fi_param_type, *const c_char, ...) -> c_int,
    param_get: unsafe extern "C" fn(*mut fi_provider, *const c_char, *mut c_void) -> c_int,
    tostr_r: unsafe extern "C" fn(*mut c_char, usize, *const c_void, fi_type) -> *mut c_char,
}

/// `None` for a core that is linked into its application. The provider works there too, with less logging.
/// The handle is kept: this plugin is never unloaded, and a core that was loaded again could lie elsewhere.
static CORE: Lazy<Option<Core>> = Lazy::new(|| {
    /// # Safety
    /// `F` is the function's type.
    unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Option<F> {
        // SAFETY: the library is open, and a function pointer has the size of a pointer.
        unsafe { std::mem::transmute_copy(&libc::dlsym(library, name.as_ptr())) }
    }
    // SAFETY: nothing is loaded, and the types are those of libfabric's headers. `RTLD_DEFAULT` would miss a core that
    // was opened `RTLD_LOCAL`.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        Some(Core {
            version: find(library, c"fi_version")?,
            log_enabled: find(library, c"fi_log_enabled")?,
            log: find(library, c"fi_log")?,
            param_define: find(library, c"fi_param_define")?,
            param_get: find(library, c"fi_param_get")?,
            tostr_r: find(library, c"fi_tostr_r")?,
        })
    }
});

/// False once the core has begun to shut down.
static ATTACHED: AtomicBool = AtomicBool::new(false);

fn core() -> Option<&'static Core> {
    CORE.as_ref().filter(|_| ATTACHED.load(Relaxed))
}

pub(crate) fn attach() {
    ATTACHED.store(true, Relaxed);
    static LOGGER: Logger = Logger(|message| log(FI_LOG_INFO, message));
    LOGGER.install();
}

pub(crate) fn detach() {
    ATTACHED.store(false, Relaxed);
}

pub(crate) fn core_version() -> Option<u32> {
    // SAFETY: the core is loaded.
    core().map(|core| unsafe { (core.version)() })
}

fn c_string(text: impl Into<String>) -> CString {
    CString::new(text.into().replace('\0', "\\0")).expect("no NUL is left")
}

/// Lists a setting in `fi_info -e`.
pub(crate) fn define(setting: &Setting) {
    let name = c_string(setting.name.to_lowercase());
    let help =
        c_string(format!("{}. Takes {}. (default: {})", setting.help, setting.accepts, setting.default));
    if let Some(core) = core() {
        // SAFETY: the format takes one string, and the core copies both.
        unsafe {
            (core.param_define)(
                provider::handle(),
                name.as_ptr(),
                FI_PARAM_STRING,
                c"%s".as_ptr(),
                help.as_ptr(),
            )
        };
    }
}

/// A setting's text, through the core so that `libfabric.conf` counts.
pub(crate) fn setting(name: &str) -> Option<String> {
    core().map_or_else(
        || in_environment(name),
        |core| parameter(core, provider::handle(), &name.to_lowercase()),
    )
}

/// The text of `FI_PROVIDER`, likewise.
pub(crate) fn chosen_providers() -> Option<String> {
    core().map_or_else(
        || std::env::var("FI_PROVIDER").ok(),
        |core| parameter(core, std::ptr::null_mut(), "provider"),
    )
}

/// `owner` is null for the core's own parameters.
fn parameter(core: &Core, owner: *mut fi_provider, name: &str) -> Option<String> {
    let mut value: *const c_char = std::ptr::null();
    // SAFETY: the parameter was defined as a string, so the core stores a pointer to one or leaves the null.
    unsafe {
        (core.param_get)(owner, c_string(name).as_ptr(), (&raw mut value).cast());
        text(value).map(String::from)
    }
}

/// libfabric's own words for a value of `kind`, which is an integer of at most 64 bits.
pub(crate) fn describe(value: u64, kind: fi_type) -> String {
    let mut buffer = [0; 1024];
    // SAFETY: the core reads an integer at the pointer, and ends its text within the buffer.
    let described = core().and_then(|core| unsafe {
        text((core.tostr_r)(buffer.as_mut_ptr(), buffer.len(), (&raw const value).cast(), kind))
            .map(String::from)
    });
    described.filter(|text| !text.is_empty()).unwrap_or_else(|| format!("{value:#x}"))
}

/// Logs for those who set `FI_LOG_LEVEL`.
pub(crate) fn log(level: fi_log_level, message: std::fmt::Arguments<'_>) {
    let Some(core) = core() else { return };
    // SAFETY: the format takes one string.
    unsafe {
        if (core.log_enabled)(provider::handle(), level, FI_LOG_CORE) != 0 {
            let message = c_string(message.to_string());
            (core.log)(
                provider::handle(),
                level,
                FI_LOG_CORE,
                c"rsfab".as_ptr(),
                0,
                c"%s\n".as_ptr(),
                message.as_ptr(),
            );
        }
    }
}
