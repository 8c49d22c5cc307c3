//! Registers the transport with UCX, in either of two ways, and gives it a memory domain that registers nothing.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr::null;
use std::sync::{Once, OnceLock};

use rsfab::error::catch_panic;
use rsfab::logging::{self, Logger};
use rsfab::settings::{Request, Settings, in_environment};

use crate::abi::*;
use crate::device::Device;
use crate::interface;
use crate::ucx::{Library, Ucx, Version, ucx};

const NAME: &str = "rsfab";

static LOGGER: Logger = Logger {
    log_info: |message| {
        if Ucx::logs_info() {
            logging::print(message);
        }
    },
};

/// UCX 1.22 calls this in each plugin that it finds in `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
extern "C" fn ucs_module_global_init() -> Status {
    register_if_asked();
    OK
}

/// Under `LD_PRELOAD` this takes the place of libuct's function, which is the way into UCX 1.13. A constructor would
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
                Ok(ucx) => match ucx.version {
                    Version::V1_13 => register::<V1_13>(ucx),
                    Version::V1_22(_) => register::<V1_22>(ucx),
                },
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
        md_open: open_md,
        cm_open: unsupported,
        rkey_unpack: unsupported,
        rkey_ptr: unsupported,
        rkey_release: unsupported,
        rkey_compare: L::rkey_compare(unsupported),
        md_config: entry(c"rsfab memory domain", c"RSFAB_", ucx.md_config_table, 1),
        cm_config: entry(c"", c"", null(), 0),
        tl_list: ListLink::UNLINKED,
        list: ListLink::UNLINKED,
        flags: 0,
        md_vfs_init: ucx.return_success,
    }));
    let transport = Box::into_raw(Box::new(Tl {
        name: padded(NAME),
        query_devices,
        iface_open: interface::open,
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

/// rsfab's `uct_md_t`, together with the table that it points to.
#[repr(C)]
struct MemoryDomain {
    base: Md,
    ops: MdOps,
}

unsafe extern "C" fn open_md(
    component: *mut c_void,
    _: *const c_char,
    _: *const c_void,
    opened: *mut *mut Md,
) -> Status {
    catch_panic(IO_ERROR, || {
        let unsupported = ucx().return_unsupported;
        let ops = MdOps {
            close: close_md,
            query: query_md,
            mem_alloc: unsupported,
            mem_free: unsupported,
            mem_advise: unsupported,
            mem_reg: unsupported,
            mem_dereg: unsupported,
            mem_query: unsupported,
            mkey_pack: unsupported,
            mem_attach: unsupported,
            detect_memory_type: unsupported,
            mem_elem_pack: unsupported,
        };
        let md = Box::into_raw(Box::new(MemoryDomain { base: Md { ops: null(), component }, ops }));
        // SAFETY: the domain was just made, and UCX gives room for the handle.
        unsafe {
            (*md).base.ops = &raw const (*md).ops;
            opened.write(md.cast());
        }
        OK
    })
}

unsafe extern "C" fn close_md(md: *mut Md) {
    // SAFETY: it came from `open_md`.
    drop(unsafe { Box::from_raw(md.cast::<MemoryDomain>()) });
}

unsafe extern "C" fn query_md(_: *mut Md, attributes: *mut c_void) -> Status {
    // SAFETY: UCX passes its own version's structure, which is what 1.22's base function takes.
    catch_panic(IO_ERROR, || unsafe {
        match &ucx().version {
            Version::V1_13 => attributes.cast::<MdAttr>().write(MdAttr {
                cap: MdCaps { access_mem_types: HOST_MEMORY, ..MdCaps::default() },
                local_cpus: [u64::MAX; _],
                ..MdAttr::default()
            }),
            Version::V1_22(exports) => {
                let attributes = attributes.cast::<MdAttrV2>();
                (exports.base_md_query)(attributes);
                (*attributes).access_mem_types = HOST_MEMORY;
            }
        }
        OK
    })
}

unsafe extern "C" fn query_devices(
    _: *mut Md,
    found: *mut *mut DeviceResource,
    count: *mut c_uint,
) -> Status {
    catch_panic(IO_ERROR, || {
        let Some(settings) = settings() else { return INVALID_PARAM };
        let devices: Vec<DeviceResource> = Device::all_of(settings)
            .map(|device| DeviceResource {
                name: padded(device.name()),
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
