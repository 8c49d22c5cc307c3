//! Registers the transport with UCX, in either of two ways, and lists its devices.

use std::ffi::{CStr, c_uint, c_void};
use std::ptr::null;
use std::sync::{Once, OnceLock};

use rsfab::error::catch_panic;
use rsfab::logging::{self, Logger};
use rsfab::settings::{Request, Settings, in_environment};

use crate::abi::*;
use crate::memory::MemoryDomain;
use crate::ucx::{Library, Ucx, ucx};
use crate::{memory, opening};

const NAME: &str = "rsfab";

static LOGGER: Logger = Logger {
    log_info: |message| {
        if Ucx::logs_info() {
            logging::print(message);
        }
    },
};

/// From 1.22, UCX calls this in each plugin that it finds in `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
extern "C" fn ucs_module_global_init() -> Status {
    register_if_asked();
    OK
}

/// Under `LD_PRELOAD` this takes the place of libuct's function, which is the way into older versions. A constructor would
/// not do, since it would run before Open MPI 4 has loaded UCX.
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(components: *mut c_void, count: *mut c_uint) -> Status {
    register_if_asked();
    type Query = unsafe extern "C" fn(*mut c_void, *mut c_uint) -> Status;
    // SAFETY: the type is that of uct.h in every version, and the arguments are passed on.
    unsafe {
        let original = Library::uct().and_then(|uct| uct.get::<Query>("uct_query_components").ok());
        original.map_or(NO_DEVICE, |original| original(components, count))
    }
}

/// Registers the transport only if the job has asked for it. UCX 1.22 loads every plugin that it finds, and would
/// otherwise give rsfab a share of any job's traffic.
fn register_if_asked() {
    static REGISTERED: Once = Once::new();
    let transports = std::env::var("UCX_TLS").ok();
    if Request::of(transports.as_deref(), in_environment("ENABLE").as_deref()) == Request::Unasked {
        return;
    }
    REGISTERED.call_once(|| {
        catch_panic((), || {
            LOGGER.install();
            match Ucx::accept() {
                Ok(ucx) => with_layout!(ucx.version, L => register::<L>(ucx)),
                Err(reason) => log::warn!("{reason}. UCX goes on without the rsfab transport"),
            }
        })
    });
}

/// Returns the settings, or `None` if some are bad. The first call warns of those.
pub(crate) fn settings() -> Option<&'static Settings> {
    static SETTINGS: OnceLock<Option<Settings>> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings::read_or_warn(in_environment)).as_ref()
}

fn padded<const LEN: usize>(text: &str) -> [u8; LEN] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn register<L: Layout>(ucx: &Ucx) {
    let unsupported = ucx.return_unsupported;
    let entry = |name: &'static CStr, prefix: &'static CStr, table, size| ConfigEntry::<L> {
        name: name.as_ptr(),
        prefix: prefix.as_ptr(),
        table,
        size,
        list: ListLink::UNLINKED,
        flags: Default::default(),
    };
    let component = Box::into_raw(Box::new(Component {
        name: padded(NAME),
        query_md_resources,
        md_open: memory::open,
        cm_open: unsupported,
        rkey_unpack: memory::key_unpacker(ucx.version),
        rkey_ptr: unsupported,
        rkey_release: ucx.return_success,
        rkey_compare: L::rkey_compare(memory::compare_keys),
        md_config: entry(c"rsfab memory domain", c"RSFAB_", ucx.md_config_table, 1),
        cm_config: entry(c"", c"", null(), 0),
        tl_list: ListLink::UNLINKED,
        list: ListLink::UNLINKED,
        flags: 0,
        md_vfs_init: ucx.return_success,
    }));
    let transport = Box::into_raw(Box::new(Tl::<L> {
        name: padded(NAME),
        query_devices,
        iface_open: opening::open,
        config: entry(c"rsfab transport", c"RSFAB_", ucx.iface_config_table, size_of::<IfaceConfig>()),
        list: ListLink::UNLINKED,
    }));
    // SAFETY: both have this version's layout and are never freed. An empty list points at itself.
    unsafe {
        let head = &raw mut (*component).tl_list;
        head.write(ListLink { prev: head, next: head });
        (ucx.component_register)(component.cast());
        (ucx.tl_register)(component.cast(), transport.cast());
    }
}

/// A bad setting fails this call, and so `ucp_init`. UCP would pass over a failure to open the domain or to list its
/// devices, and run the job on another transport.
unsafe extern "C" fn query_md_resources(
    component: *mut c_void,
    found: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    catch_panic(IO_ERROR, || {
        if settings().is_none() {
            return INVALID_PARAM;
        }
        // SAFETY: the arguments are UCX's own, and are passed on.
        unsafe { (ucx().query_single_md_resource)(component, found, count) }
    })
}

unsafe extern "C" fn query_devices(
    md: *mut Md,
    found: *mut *mut DeviceResource,
    count: *mut c_uint,
) -> Status {
    catch_panic(IO_ERROR, || {
        // SAFETY: UCX passes a domain of this component.
        let devices: Vec<DeviceResource> = unsafe { MemoryDomain::of(md) }
            .devices
            .iter()
            .map(|device| DeviceResource {
                name: padded(&device.to_string()),
                r#type: device.kind(),
                sys_device: SYS_DEVICE_ID_UNKNOWN,
            })
            .collect();
        // SAFETY: UCX frees the array, so it comes from UCX's allocator. It gives room for both results.
        unsafe {
            let array = (ucx().calloc)(devices.len(), size_of::<DeviceResource>(), c"rsfab devices".as_ptr());
            if array.is_null() {
                return NO_MEMORY;
            }
            array.cast::<DeviceResource>().copy_from(devices.as_ptr(), devices.len());
            found.write(array.cast());
            count.write(devices.len() as c_uint);
        }
        OK
    })
}
