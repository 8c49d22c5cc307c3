//! UCX's types, declared here because most are private to it.
//!
//! Names are UCX's. `tests/ucx/layouts.rs` holds the public ones to the headers of each supported version.

use std::ffi::{c_char, c_int, c_uint, c_void};

use static_assertions::const_assert_eq;

/// A packed enum.
pub type Status = i8;
pub const OK: Status = 0;
pub const INPROGRESS: Status = 1;
pub const NO_RESOURCE: Status = -2;
pub const IO_ERROR: Status = -3;
pub const NO_MEMORY: Status = -4;
pub const INVALID_PARAM: Status = -5;
pub const UNREACHABLE: Status = -6;
pub const NO_DEVICE: Status = -14;
pub const BUSY: Status = -15;
pub const CANCELED: Status = -16;
pub const UNSUPPORTED: Status = -22;
pub const CONNECTION_RESET: Status = -25;
pub const ENDPOINT_TIMEOUT: Status = -80;

pub const IFACE_FLAG_AM_SHORT: u64 = 1 << 0;
pub const IFACE_FLAG_AM_BCOPY: u64 = 1 << 1;
pub const IFACE_FLAG_PENDING: u64 = 1 << 3;
pub const IFACE_FLAG_ERRHANDLE_PEER_FAILURE: u64 = 1 << 38;
pub const IFACE_FLAG_CONNECT_TO_IFACE: u64 = 1 << 40;
pub const IFACE_FLAG_CB_SYNC: u64 = 1 << 44;
/// Not in 1.13.
pub const IFACE_FLAG_INTER_NODE: u64 = 1 << 54;
pub const IFACE_FLAG_EVENT_SEND_COMP: u64 = 1 << 0;
pub const IFACE_FLAG_EVENT_RECV: u64 = 1 << 1;
pub const IFACE_FLAG_EVENT_FD: u64 = 1 << 3;
pub const FLUSH_FLAG_CANCEL: c_uint = 1 << 0;
pub const PROGRESS_SEND_AND_RECV: c_uint = 3;
pub const DEVICE_TYPE_NET: c_uint = 0;
pub const DEVICE_TYPE_SHM: c_uint = 1;
pub const SYS_DEVICE_ID_UNKNOWN: u8 = u8::MAX;
pub const EP_PARAM_ADDRESSES: u64 = 1 << 2 | 1 << 3;
pub const THREAD_MODE_MULTI: c_uint = 2;
pub const LOG_LEVEL_INFO: c_uint = 4;
pub const UCP_AM_ID_WIREUP: u8 = 1;
pub const HOST_MEMORY: u64 = 1;

/// An entry of a table whose signatures differ from slot to slot.
pub type Function = *const c_void;

#[repr(C)]
pub struct ListLink {
    pub prev: *mut Self,
    pub next: *mut Self,
}

#[repr(C)]
pub struct Class {
    pub name: *const c_char,
    pub size: usize,
}

/// `ucs_config_global_list_entry_t`. 1.22 ends it with a byte of flags, which takes one more word.
#[repr(C)]
pub struct ConfigEntry<const MORE: usize> {
    pub name: *const c_char,
    pub prefix: *const c_char,
    pub table: *const c_void,
    pub size: usize,
    pub list: ListLink,
    pub flags: [usize; MORE],
}

/// `MORE` is 1 in 1.22, which has `rkey_compare` and longer entries, and 0 in 1.13.
#[repr(C)]
pub struct Component<const MORE: usize> {
    pub name: [u8; 16],
    pub query_md_resources: Function,
    pub md_open: Function,
    /// `cm_open`, and the calls on remote keys.
    pub unsupported: [Function; 4],
    pub rkey_compare: [Function; MORE],
    pub md_config: ConfigEntry<MORE>,
    pub cm_config: ConfigEntry<MORE>,
    pub tl_list: ListLink,
    pub list: ListLink,
    pub flags: u64,
    pub md_vfs_init: Function,
}

#[repr(C)]
pub struct Tl<const MORE: usize> {
    pub name: [u8; 10],
    pub query_devices: Function,
    pub iface_open: Function,
    pub config: ConfigEntry<MORE>,
    pub list: ListLink,
}

/// `close` and `query` come first in every version.
pub type MdOps = [Function; 12];

#[repr(C)]
pub struct Md {
    pub ops: *const MdOps,
    pub component: *mut c_void,
}

/// The start of 1.13's `uct_md_attr_t`.
#[repr(C)]
pub struct MdAttr {
    pub unused: [u64; 6],
    pub access_mem_types: u64,
    pub reg_cost: [f64; 2],
    pub component_name: [u8; 16],
    pub rkey_packed_size: usize,
    pub local_cpus: [u8; 128],
}

/// The start of 1.22's `uct_md_attr_v2_t`.
#[repr(C)]
pub struct MdAttrV2 {
    pub unused: [u64; 10],
    pub access_mem_types: u64,
}

#[repr(C)]
pub struct DeviceResource {
    pub name: [u8; 32],
    pub kind: c_uint,
    pub sys_device: u8,
}

/// The start of `uct_iface_params_t`.
#[repr(C)]
pub struct IfaceParams {
    pub field_mask: u64,
    pub cpu_mask: [u8; 128],
    pub open_mode: u64,
    pub tl_name: *const c_char,
    pub dev_name: *const c_char,
}

/// Of `uct_worker_t`.
pub const WORKER_SIZE_1_13: usize = 264;
pub const WORKER_SIZE_1_22: usize = 136;

pub const IFACE_CONFIG_SIZE: usize = 32;

#[repr(C)]
pub struct IfaceOps {
    pub put_and_get: [Function; 6],
    pub ep_am_short: Function,
    pub ep_am_short_iov: Function,
    pub ep_am_bcopy: Function,
    pub zcopy_atomics_and_tags: [Function; 15],
    pub ep_pending_add: Function,
    pub ep_pending_purge: Function,
    pub ep_flush: Function,
    pub ep_fence: Function,
    pub ep_check: Function,
    pub ep_create: Function,
    pub connection_management: [Function; 3],
    pub ep_destroy: Function,
    pub connections_to_ep: [Function; 4],
    pub iface_flush: Function,
    pub iface_fence: Function,
    pub iface_progress_enable: Function,
    pub iface_progress_disable: Function,
    pub iface_progress: Function,
    pub iface_event_fd_get: Function,
    pub iface_event_arm: Function,
    pub iface_close: Function,
    pub iface_query: Function,
    pub iface_get_device_address: Function,
    pub iface_get_address: Function,
    pub iface_is_reachable: Function,
}

/// As long as the longest version's.
pub type InternalOps = [Function; 10];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AmHandler {
    pub callback: unsafe extern "C" fn(*mut c_void, *const u8, usize, c_uint) -> Status,
    pub argument: *mut c_void,
    pub flags: u32,
}

#[repr(C)]
pub struct BaseIface {
    pub ops: IfaceOps,
    pub internal_ops: *const InternalOps,
    pub md: *mut Md,
    pub worker: *mut c_void,
    pub am: [AmHandler; 32],
    pub rest: [u64; 11],
}

#[repr(C)]
pub struct IfaceAttr {
    pub put_and_get: [usize; 14],
    pub am_max_short: usize,
    pub am_max_bcopy: usize,
    pub am_zcopy_limits: [usize; 2],
    pub am_opt_zcopy_align: usize,
    pub am_align_mtu: usize,
    pub am_max_hdr: usize,
    pub am_max_iov: usize,
    pub tags_and_atomics: [usize; 15],
    pub flags: u64,
    pub event_flags: u64,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub connections: [usize; 18],
    pub overhead: f64,
    pub dedicated_bandwidth: f64,
    pub shared_bandwidth: f64,
    pub latency: [f64; 2],
    pub rest: [usize; 3],
}

/// The start of `uct_ep_params_t`.
#[repr(C)]
pub struct EpParams {
    pub field_mask: u64,
    pub iface: *mut c_void,
    pub user_data: *mut c_void,
    pub dev_addr: *const u8,
    pub iface_addr: *const u8,
}

/// The start of 1.22's `uct_iface_is_reachable_params_t`. Its first three fields also start
/// `uct_ep_is_connected_params_t`.
#[repr(C)]
pub struct ReachableParams {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
    pub info_string: *mut c_char,
    pub info_string_length: usize,
    pub scope: c_uint,
}

pub const REACHABLE_FIELD_ADDRESSES: u64 = 3;
pub const REACHABLE_FIELD_SCOPE: u64 = 1 << 4;
pub const REACHABILITY_SCOPE_DEVICE: c_uint = 0;

#[repr(C)]
pub struct Iov {
    pub buffer: *const u8,
    pub length: usize,
    pub memh: *mut c_void,
    pub stride: usize,
    pub count: c_uint,
}

#[repr(C)]
pub struct Completion {
    pub function: unsafe extern "C" fn(*mut Self),
    pub count: c_int,
    pub status: Status,
}

/// The start of `uct_pending_req_t`.
#[repr(C)]
pub struct PendingRequest {
    pub function: unsafe extern "C" fn(*mut Self) -> Status,
}

const_assert_eq!(size_of::<Component<0>>(), 208);
const_assert_eq!(size_of::<Component<1>>(), 232);
const_assert_eq!(size_of::<Tl<0>>(), 96);
const_assert_eq!(size_of::<Tl<1>>(), 104);
const_assert_eq!(size_of::<IfaceOps>(), 400);
const_assert_eq!(size_of::<IfaceAttr>(), 536);
const_assert_eq!(size_of::<BaseIface>(), 1280);
