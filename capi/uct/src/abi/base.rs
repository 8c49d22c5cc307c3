//! The private types that every supported version shares, from `src/uct/base` in UCX's source.
//!
//! No installed header has them, so the plugin compares what it can with UCX's own records when it loads.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::api::*;
use super::versions::{Layout, V1_13, V1_22};

/// `UCP_AM_ID_WIREUP`, the handler of the message with which UCP opens a connection.
pub(crate) const UCP_AM_ID_WIREUP: u8 = 1;

/// The start of `ucs_class_t`.
#[repr(C)]
pub(crate) struct Class {
    pub name: *const c_char,
    /// This is the size of each object of the class.
    pub size: usize,
}

/// `ucs_config_global_list_entry_t`.
#[repr(C)]
pub(crate) struct ConfigEntry<L: Layout> {
    pub name: *const c_char,
    pub prefix: *const c_char,
    pub table: *const c_void,
    pub size: usize,
    pub list: ListLink,
    pub flags: L::ConfigFlags,
}

/// `uct_component_t`.
#[repr(C)]
pub(crate) struct Component<L: Layout> {
    pub name: [u8; 16],
    pub query_md_resources: QueryMdResources,
    pub md_open: unsafe extern "C" fn(
        component: *mut c_void,
        md_name: *const c_char,
        config: *const c_void,
        opened: *mut *mut Md,
    ) -> Status,
    pub cm_open: Stub,
    pub rkey_unpack: Stub,
    pub rkey_ptr: Stub,
    pub rkey_release: Stub,
    pub rkey_compare: L::RkeyCompare,
    pub md_config: ConfigEntry<L>,
    pub cm_config: ConfigEntry<L>,
    pub tl_list: ListLink,
    pub list: ListLink,
    pub flags: u64,
    pub md_vfs_init: Stub,
}

/// `uct_component_query_md_resources_func_t`.
pub(crate) type QueryMdResources =
    unsafe extern "C" fn(component: *mut c_void, found: *mut *mut c_void, count: *mut c_uint) -> Status;

/// `uct_tl_t`, for a transport whose interfaces are `I`.
#[repr(C)]
pub(crate) struct Tl<L: Layout, I> {
    pub name: [u8; 10],
    pub query_devices:
        unsafe extern "C" fn(*mut Md, found: *mut *mut DeviceResource, count: *mut c_uint) -> Status,
    pub iface_open: unsafe extern "C" fn(
        md: *mut Md,
        worker: *mut c_void,
        params: *const IfaceParams,
        config: *const IfaceConfig,
        opened: *mut *mut I,
    ) -> Status,
    pub config: ConfigEntry<L>,
    pub list: ListLink,
}

/// `uct_md_ops_t` as UCX 1.22 has it. In 1.13 the slot of `mem_attach` is `is_sockaddr_accessible`, and the last one is
/// missing.
#[repr(C)]
pub(crate) struct MdOps {
    pub close: unsafe extern "C" fn(*mut Md),
    /// The attributes are an [`MdAttr`] in 1.13, and an [`MdAttrV2`](super::MdAttrV2) in 1.22.
    pub query: unsafe extern "C" fn(*mut Md, attributes: *mut c_void) -> Status,
    pub mem_alloc: Stub,
    pub mem_free: Stub,
    pub mem_advise: Stub,
    pub mem_reg: Stub,
    pub mem_dereg: Stub,
    pub mem_query: Stub,
    pub mkey_pack: Stub,
    pub mem_attach: Stub,
    pub detect_memory_type: Stub,
    pub mem_elem_pack: Stub,
}

/// `uct_md_t`.
#[repr(C)]
pub(crate) struct Md {
    pub ops: *const MdOps,
    pub component: *mut c_void,
}

/// `uct_tl_device_resource_t`.
#[repr(C)]
pub(crate) struct DeviceResource {
    pub name: [u8; 32],
    pub r#type: c_uint,
    pub sys_device: u8,
}

/// `uct_iface_config_t`, which UCX fills in and reads.
#[repr(C)]
pub(crate) struct IfaceConfig {
    pub alloc_methods: AllocMethods,
    pub failure: c_int,
    pub max_num_eps: usize,
}

/// `uct_iface_config_t::alloc_methods`.
#[repr(C)]
pub(crate) struct AllocMethods {
    pub methods: *mut c_uint,
    pub count: c_uint,
}

/// The start of `uct_priv_worker_t`.
#[repr(C)]
pub(crate) struct PrivWorker<L: Layout> {
    pub public: L::Worker,
    pub r#async: *mut c_void,
    pub thread_mode: c_uint,
}

/// `uct_am_handler_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AmHandler {
    pub cb: unsafe extern "C" fn(arg: *mut c_void, data: *const u8, len: usize, flags: c_uint) -> Status,
    pub arg: *mut c_void,
    pub flags: u32,
}

/// `uct_base_iface_t`, in a build without statistics.
#[repr(C)]
pub(crate) struct BaseIface {
    pub ops: IfaceOps<c_void, c_void>,
    pub internal_ops: *const c_void,
    pub md: *mut Md,
    pub worker: *mut c_void,
    pub am: [AmHandler; 32],
    /// Only UCX touches the rest: the tracer, the error handler, the state of progress, and the configuration.
    pub opaque: [u64; 11],
}

// These are the sizes that the C compiler gives each version's source.
const _: () = {
    assert!(size_of::<Component<V1_13>>() == 208 && size_of::<Component<V1_22>>() == 232);
    assert!(size_of::<Tl<V1_13, c_void>>() == 96 && size_of::<Tl<V1_22, c_void>>() == 104);
    assert!(size_of::<IfaceConfig>() == 32);
    assert!(size_of::<BaseIface>() == 1280);
};
