//! The entry point that libfabric looks for, and the settings.

use std::cell::UnsafeCell;
use std::sync::{Arc, LazyLock};

use rsfab::settings::{Settings, TABLE};

use crate::abi::*;
use crate::status::*;
use crate::{fabric, info, libfabric};

pub(crate) const NAME: &str = "rsfab";
/// The provider claims this API version where the core cannot be asked for its own.
const NEWEST_KNOWN_API: u32 = version(2, 6);

/// The provider's `fi_provider`, in a cell because the core writes its own state into the structure.
struct Provider(UnsafeCell<fi_provider>);

// SAFETY: we write it only in `fi_prov_ini`, which runs under the core's lock before anyone else knows it.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: 0,
    fi_version: 0,
    context: fi_context { internal: [std::ptr::null_mut(); 4] },
    name: c"rsfab".as_ptr(),
    getinfo: Some(info::get),
    fabric: Some(fabric::open),
    cleanup: Some(cleanup),
}));

pub(crate) fn handle() -> *mut fi_provider {
    PROVIDER.0.get()
}

/// Returns the settings. They are read at first use, so that a job which does not ask for rsfab never hears of them.
pub(crate) fn settings() -> Status<Arc<Settings>> {
    static SETTINGS: LazyLock<Option<Arc<Settings>>> =
        LazyLock::new(|| Settings::read_or_warn(libfabric::setting).map(Arc::new));
    SETTINGS.clone().ok_or(INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    catch_panic(std::ptr::null_mut(), || {
        libfabric::attach();
        let number = |digits: &str| digits.parse().unwrap_or(0);
        // SAFETY: see `Provider`. The core skips a provider older than the API asked for, so ours follows the core's.
        unsafe {
            (*handle()).version =
                version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));
            (*handle()).fi_version = libfabric::core_version().unwrap_or(NEWEST_KNOWN_API);
        }
        for setting in TABLE {
            libfabric::define(setting);
        }
        handle()
    })
}

extern "C" fn cleanup() {
    libfabric::detach();
}
