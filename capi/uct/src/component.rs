//! The two ways into UCX, and the memory domain, which registers nothing.

use std::ffi::{CStr, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Once, OnceLock};

use rsfab::error::catch_panic;
use rsfab::logging::{self, Logger};
use rsfab::settings::{Request, Settings, in_environment};

use crate::abi::*;
use crate::device::Device;
use crate::interface;
use crate::ucx::{Library, Ucx, Version, ucx};

const NAME: &str = "rsfab";

static LOGGER: Logger = Logger(|message| {
    if Ucx::logs_info() {
        logging::print(message);
    }
});

/// How 1.22 starts a plugin that it has found in `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
extern "C" fn ucs_module_global_init() -> Status {
    register_if_asked();
    OK
}

/// Under `LD_PRELOAD`, this takes the place of libuct's. A constructor would run before Open MPI 4 has loaded UCX.
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(components: *mut c_void, count: *mut c_uint) -> Status {
    register_if_asked();
    type Query = unsafe extern "C" fn(*mut c_void, *mut c_uint) -> Status;
    // SAFETY: the type is that of uct.h in every version, and the arguments are passed on.
    unsafe {
        let original = Library::uct().and_then(|uct| uct.function::<Query>(c"uct_query_components").ok());
        original.map_or(NO_DEVICE, |original| original(components, count))
    }
}

/// UCX 1.22 loads every plugin that it finds, and would give ours a share of any job's traffic.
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
                Ok(ucx) if ucx.version == Version::V1_13 => register::<0>(ucx),
                Ok(ucx) => register::<1>(ucx),
                Err(reason) => log::warn!("{reason}. UCX goes on without the rsfab transport"),
            }
        })
    });
}

/// `None` if some are bad, which has been said.
pub fn settings() -> Option<&'static Settings> {
    static SETTINGS: OnceLock<Option<Settings>> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings::read_or_warn(in_environment)).as_ref()
}

fn padded<const LEN: usize>(text: &str) -> [u8; LEN] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn register<const MORE: usize>(ucx: &Ucx) {
    let unlinked = || ListLink { prev: null_mut(), next: null_mut() };
    let entry = |name: &'static CStr, prefix: &'static CStr, table, size| ConfigEntry {
        name: name.as_ptr(),
        prefix: prefix.as_ptr(),
        table,
        size,
        list: unlinked(),
        flags: [0; MORE],
    };
    let component = Box::into_raw(Box::new(Component {
        name: padded(NAME),
        query_md_resources: query_md_resources as Function,
        md_open: open_md as Function,
        unsupported: [ucx.unsupported(); 4],
        rkey_compare: [ucx.unsupported(); MORE],
        md_config: entry(c"rsfab memory domain", c"RSFAB_", ucx.symbol(c"uct_md_config_table"), 1),
        cm_config: entry(c"", c"", null(), 0),
        tl_list: unlinked(),
        list: unlinked(),
        flags: 0,
        md_vfs_init: ucx.succeeding(),
    }));
    let transport = Box::into_raw(Box::new(Tl {
        name: padded(NAME),
        query_devices: query_devices as Function,
        iface_open: interface::open as Function,
        config: entry(
            c"rsfab transport",
            c"RSFAB_",
            ucx.symbol(c"uct_iface_config_table"),
            IFACE_CONFIG_SIZE,
        ),
        list: unlinked(),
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
    type Query = unsafe extern "C" fn(*mut c_void, *mut *mut c_void, *mut c_uint) -> Status;
    catch_panic(IO_ERROR, || {
        if settings().is_none() {
            return INVALID_PARAM;
        }
        // SAFETY: the type is that of both versions' sources, and the arguments are passed on.
        unsafe {
            let single: Query = std::mem::transmute(ucx().symbol(c"uct_md_query_single_md_resource"));
            single(component, found, count)
        }
    })
}

#[repr(C)]
struct MemoryDomain {
    base: Md,
    ops: MdOps,
}

unsafe extern "C" fn open_md(
    component: *mut c_void,
    _: *const u8,
    _: *const c_void,
    opened: *mut *mut Md,
) -> Status {
    catch_panic(IO_ERROR, || {
        let mut ops: MdOps = [ucx().unsupported(); _];
        ops[..2].copy_from_slice(&[close_md as Function, query_md as Function]);
        let md = Box::into_raw(Box::new(MemoryDomain { base: Md { ops: null(), component }, ops }));
        // SAFETY: the domain was just made, and UCX gives room for the handle.
        unsafe {
            (*md).base.ops = &raw const (*md).ops;
            opened.write(md.cast());
        }
        OK
    })
}

unsafe extern "C" fn close_md(md: *mut MemoryDomain) {
    // SAFETY: it came from `open_md`.
    drop(unsafe { Box::from_raw(md) });
}

unsafe extern "C" fn query_md(_: *mut Md, attributes: *mut c_void) -> Status {
    // SAFETY: UCX passes its own version's structure, which is what 1.22's base function takes.
    catch_panic(IO_ERROR, || unsafe {
        if ucx().version == Version::V1_13 {
            let attributes = attributes.cast::<MdAttr>();
            attributes.write(MdAttr {
                access_mem_types: HOST_MEMORY,
                local_cpus: [!0; _],
                ..std::mem::zeroed()
            });
        } else {
            let fill: unsafe extern "C" fn(*mut c_void) =
                std::mem::transmute(ucx().symbol(c"uct_md_base_md_query"));
            fill(attributes);
            (*attributes.cast::<MdAttrV2>()).access_mem_types = HOST_MEMORY;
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
                kind: device.kind(),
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
            (*found, *count) = (array.cast(), devices.len() as c_uint);
        }
        OK
    })
}
