//! The private types that every supported version shares, from `src/uct/base` and `src/uct/api/v2` in UCX's source.
//!
//! No installed header has them, so the plugin compares what it can with UCX's own records when it loads.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::api::*;
use super::versions::Layout;

/// `UCP_AM_ID_WIREUP`, the handler of the message with which UCP opens a connection.
pub(crate) const UCP_AM_ID_WIREUP: u8 = 1;

pub(crate) const MD_FLAG_INVALIDATE_RMA: u64 = 1 << 11;
pub(crate) const MD_MEM_REG_FIELD_FLAGS: u64 = 1 << 0;
pub(crate) const MD_MEM_DEREG_FIELD_FLAGS: u64 = 1 << 1;
pub(crate) const MD_MEM_DEREG_FLAG_INVALIDATE: c_uint = 1 << 0;
pub(crate) const PERF_ATTR_FIELD_OPERATION: u64 = 1 << 0;
pub(crate) const PERF_ATTR_FIELD_SEND_PRE_OVERHEAD: u64 = 1 << 5;
pub(crate) const PERF_ATTR_FIELD_BANDWIDTH: u64 = 1 << 8;
pub(crate) const PERF_ATTR_FIELD_PATH_BANDWIDTH: u64 = 1 << 9;
pub(crate) const EP_OP_AM_SHORT: c_uint = 0;
pub(crate) const EP_OP_AM_BCOPY: c_uint = 1;
pub(crate) const EP_OP_AM_ZCOPY: c_uint = 2;
pub(crate) const EP_OP_PUT_BCOPY: c_uint = 4;
pub(crate) const EP_OP_PUT_ZCOPY: c_uint = 5;
pub(crate) const EP_OP_GET_BCOPY: c_uint = 7;
pub(crate) const EP_OP_GET_ZCOPY: c_uint = 8;
/// These bits of [`PeerAddresses::field_mask`] say that both addresses are set.
pub(crate) const PEER_FIELD_ADDRESSES: u64 = 1 << 0 | 1 << 1;
/// These say that there is room for a reason.
pub(crate) const REACHABLE_FIELD_INFO: u64 = 1 << 2 | 1 << 3;
pub(crate) const IFACE_IS_REACHABLE_FIELD_SCOPE: u64 = 1 << 4;
pub(crate) const IFACE_REACHABILITY_SCOPE_DEVICE: c_uint = 0;

/// A function whose type depends on the version.
pub(crate) type AnyFunction = *const c_void;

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
    pub rkey_unpack: AnyFunction,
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

/// `uct_tl_t`.
#[repr(C)]
pub(crate) struct Tl<L: Layout> {
    pub name: [u8; 10],
    pub query_devices:
        unsafe extern "C" fn(*mut Md, found: *mut *mut DeviceResource, count: *mut c_uint) -> Status,
    pub iface_open: unsafe extern "C" fn(
        md: *mut Md,
        worker: *mut c_void,
        params: *const IfaceParams,
        config: *const IfaceConfig,
        opened: *mut *const c_void,
    ) -> Status,
    pub config: ConfigEntry<L>,
    pub list: ListLink,
}

/// `uct_md_ops_t`.
#[repr(C)]
pub(crate) struct MdOps {
    pub close: unsafe extern "C" fn(*mut Md),
    /// The attributes are an [`MdAttr`] in 1.13, and after that begin with an [`MdAttrStart`].
    pub query: unsafe extern "C" fn(*mut Md, attributes: *mut c_void) -> Status,
    pub mem_alloc: Stub,
    pub mem_free: Stub,
    pub mem_advise: Stub,
    pub mem_reg: AnyFunction,
    pub mem_dereg: unsafe extern "C" fn(*mut Md, &DeregParams) -> Status,
    pub mem_query: Stub,
    pub mkey_pack: AnyFunction,
    /// The versions differ in these, and some have fewer. rsfab implements none.
    pub others: [Stub; 3],
}

/// The start of `uct_md_attr_v2_t`. The version's [masks](super::Version::memory_types) follow, and then an
/// [`MdAttrEnd`].
#[repr(C)]
pub(crate) struct MdAttrStart {
    pub field_mask: u64,
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
}

#[repr(C)]
pub(crate) struct MdAttrEnd {
    pub reg_cost: LinearFunc,
    pub component_name: [u8; 16],
    pub rkey_packed_size: usize,
    pub local_cpus: CpuSet,
    pub exported_mkey_packed_size: usize,
    pub global_id: [u8; 256],
    /// Older versions lack these two.
    pub reg_alignment: usize,
    pub required_mem_flags: u8,
}

/// The start of `uct_md_mem_reg_params_t`.
#[repr(C)]
pub(crate) struct RegParams {
    pub field_mask: u64,
    pub flags: u64,
}

/// `uct_md_mem_dereg_params_t`. rsfab's handle for memory is its key.
#[repr(C)]
pub(crate) struct DeregParams {
    pub field_mask: u64,
    pub flags: c_uint,
    pub memh: Rkey,
    pub comp: *mut Completion,
}

/// The start of `uct_perf_attr_t`.
#[repr(C)]
pub(crate) struct PerfAttr {
    pub field_mask: u64,
    pub operation: c_uint,
    pub local_memory_type: c_uint,
    pub remote_memory_type: c_uint,
    pub local_sys_device: u8,
    pub remote_sys_device: u8,
    pub send_pre_overhead: f64,
    pub send_post_overhead: f64,
    pub recv_overhead: f64,
    pub bandwidth: Bandwidth,
    /// Older versions lack this one.
    pub path_bandwidth: Bandwidth,
}

/// The start of both `uct_ep_is_connected_params_t` and `uct_iface_is_reachable_params_t`.
#[repr(C)]
pub(crate) struct PeerAddresses {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
}

/// The start of `uct_iface_is_reachable_params_t`.
#[repr(C)]
pub(crate) struct ReachableParams {
    pub peer: PeerAddresses,
    pub info_string: *mut u8,
    pub info_string_length: usize,
    pub scope: c_uint,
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
