//! The services of the libfabric core that loaded us, found at run time so that we link none.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libloading::os::unix::{Library, RTLD_NOW};
use rsfab::logging::Logger;
use rsfab::settings::{Setting, in_environment};

use crate::abi::*;
use crate::provider;

/// The functions of libfabric's core that the provider calls.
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

/// This is `None` for a core that is linked into its application. The provider works there too, with less logging.
static CORE: LazyLock<Option<Core>> = LazyLock::new(|| {
    // `RTLD_DEFAULT` would miss a core that was opened `RTLD_LOCAL`, so the core is looked up by its name.
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, and so no constructor runs.
    let library = unsafe { Library::open(Some("libfabric.so.1"), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()?;
    // The handle is never closed: this plugin is never unloaded, and a core that was loaded again could lie elsewhere.
    let library = ManuallyDrop::new(library);
    // SAFETY: the fields have the types that libfabric's headers give these functions.
    unsafe {
        Some(Core {
            version: *library.get(b"fi_version\0").ok()?,
            log_enabled: *library.get(b"fi_log_enabled\0").ok()?,
            log: *library.get(b"fi_log\0").ok()?,
            param_define: *library.get(b"fi_param_define\0").ok()?,
            param_get: *library.get(b"fi_param_get\0").ok()?,
            tostr_r: *library.get(b"fi_tostr_r\0").ok()?,
        })
    }
});

/// The core may be called only while this is set. It is cleared once the core has begun to shut down.
static ATTACHED: AtomicBool = AtomicBool::new(false);

fn core() -> Option<&'static Core> {
    CORE.as_ref().filter(|_| ATTACHED.load(Relaxed))
}

pub(crate) fn attach() {
    ATTACHED.store(true, Relaxed);
    static LOGGER: Logger = Logger { log_info: |message| log(FI_LOG_INFO, message) };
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

/// Returns a setting's text. The core is asked for it, so that `libfabric.conf` counts.
pub(crate) fn setting(name: &str) -> Option<String> {
    core().map_or_else(
        || in_environment(name),
        |core| parameter(core, provider::handle(), &name.to_lowercase()),
    )
}

/// Returns the text of `FI_PROVIDER`, which `libfabric.conf` can set too.
pub(crate) fn chosen_providers() -> Option<String> {
    core().map_or_else(
        || std::env::var("FI_PROVIDER").ok(),
        |core| parameter(core, std::ptr::null_mut(), "provider"),
    )
}

/// Reads a string parameter of the provider `owner`, or one of the core's own if `owner` is null.
fn parameter(core: &Core, owner: *mut fi_provider, name: &str) -> Option<String> {
    let mut value: *const c_char = std::ptr::null();
    // SAFETY: the parameter was defined as a string, so the core stores a pointer to one or leaves the null.
    unsafe {
        (core.param_get)(owner, c_string(name).as_ptr(), (&raw mut value).cast());
        text(value).map(String::from)
    }
}

/// Describes a value in libfabric's own words. `kind` must be an integer type of at most 64 bits.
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
