//! The types and constants of UCX's installed headers, `uct/api/uct.h` and those that it includes.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

/// `ucs_status_t`, which is a packed enum.
pub(crate) type Status = i8;
pub(crate) const OK: Status = 0;
pub(crate) const INPROGRESS: Status = 1;
pub(crate) const NO_RESOURCE: Status = -2;
pub(crate) const IO_ERROR: Status = -3;
pub(crate) const NO_MEMORY: Status = -4;
pub(crate) const INVALID_PARAM: Status = -5;
pub(crate) const UNREACHABLE: Status = -6;
pub(crate) const NO_DEVICE: Status = -14;
pub(crate) const BUSY: Status = -15;
pub(crate) const CANCELED: Status = -16;
pub(crate) const UNSUPPORTED: Status = -22;
pub(crate) const CONNECTION_RESET: Status = -25;
pub(crate) const ENDPOINT_TIMEOUT: Status = -80;

pub(crate) const IFACE_FLAG_AM_SHORT: u64 = 1 << 0;
pub(crate) const IFACE_FLAG_AM_BCOPY: u64 = 1 << 1;
pub(crate) const IFACE_FLAG_AM_ZCOPY: u64 = 1 << 2;
pub(crate) const IFACE_FLAG_PENDING: u64 = 1 << 3;
pub(crate) const IFACE_FLAG_PUT_SHORT: u64 = 1 << 4;
pub(crate) const IFACE_FLAG_PUT_BCOPY: u64 = 1 << 5;
pub(crate) const IFACE_FLAG_PUT_ZCOPY: u64 = 1 << 6;
pub(crate) const IFACE_FLAG_GET_BCOPY: u64 = 1 << 9;
pub(crate) const IFACE_FLAG_GET_ZCOPY: u64 = 1 << 10;
pub(crate) const IFACE_FLAG_ATOMIC_CPU: u64 = 1 << 30;
pub(crate) const IFACE_FLAG_ERRHANDLE_PEER_FAILURE: u64 = 1 << 38;
pub(crate) const IFACE_FLAG_CONNECT_TO_IFACE: u64 = 1 << 40;
pub(crate) const IFACE_FLAG_CB_SYNC: u64 = 1 << 44;
pub(crate) const IFACE_FLAG_INTER_NODE: u64 = 1 << 54;
pub(crate) const IFACE_FLAG_EVENT_SEND_COMP: u64 = 1 << 0;
pub(crate) const IFACE_FLAG_EVENT_RECV: u64 = 1 << 1;
pub(crate) const IFACE_FLAG_EVENT_FD: u64 = 1 << 3;
pub(crate) const FLUSH_FLAG_CANCEL: c_uint = 1 << 0;
pub(crate) const PROGRESS_SEND_AND_RECV: c_uint = 3;
pub(crate) const DEVICE_TYPE_NET: c_uint = 0;
pub(crate) const DEVICE_TYPE_SHM: c_uint = 1;
pub(crate) const SYS_DEVICE_ID_UNKNOWN: u8 = u8::MAX;
pub(crate) const EP_PARAM_ADDRESSES: u64 = 1 << 2 | 1 << 3;
pub(crate) const IFACE_PARAM_ASYNC_EVENT: u64 = 1 << 13 | 1 << 14;
pub(crate) const THREAD_MODE_MULTI: c_uint = 2;
pub(crate) const LOG_LEVEL_INFO: c_uint = 4;
pub(crate) const HOST_MEMORY: u64 = 1;
pub(crate) const MD_FLAG_REG: u64 = 1 << 1;
pub(crate) const MD_FLAG_NEED_RKEY: u64 = 1 << 3;
pub(crate) const MD_FLAG_INVALIDATE: u64 = 1 << 8;
pub(crate) const MD_MEM_FLAG_HIDE_ERRORS: u64 = 1 << 3;
pub(crate) const MD_MEM_ACCESS_REMOTE_GET: u64 = 1 << 6;
pub(crate) const MD_MEM_ACCESS_REMOTE_ATOMIC: u64 = 1 << 7;
pub(crate) const ATOMIC_OP_ADD: c_uint = 0;
pub(crate) const ATOMIC_OP_AND: c_uint = 1;
pub(crate) const ATOMIC_OP_OR: c_uint = 2;
pub(crate) const ATOMIC_OP_XOR: c_uint = 3;
pub(crate) const ATOMIC_OP_SWAP: c_uint = 4;
pub(crate) const ATOMIC_OP_CSWAP: c_uint = 5;

/// A function for a slot that rsfab does not implement. It ignores its arguments and returns a fixed status, so UCX
/// can call it with any signature.
pub(crate) type Stub = unsafe extern "C" fn() -> Status;
/// `uct_pack_callback_t`, which writes a message at `room` and returns its length.
pub(crate) type PackCallback = unsafe extern "C" fn(room: *mut u8, arg: *mut c_void) -> usize;
/// `uct_unpack_callback_t`, which takes the bytes that a get has fetched.
pub(crate) type UnpackCallback = unsafe extern "C" fn(arg: *mut c_void, bytes: *const u8, len: usize);
/// `uct_pending_purge_callback_t`, which takes back a request that will never run.
pub(crate) type PurgeCallback = unsafe extern "C" fn(request: *mut PendingRequest, arg: *mut c_void);
/// `ucs_cpu_set_t`, with a bit for each processor.
pub(crate) type CpuSet = [u64; 16];

/// `uct_rkey_t`, which for rsfab is a region's key.
pub(crate) type Rkey = u64;

type Zcopy<E> =
    unsafe extern "C" fn(*const E, *const Iov, count: usize, address: u64, Rkey, *mut Completion) -> Status;
type Cswap<E, T> = unsafe extern "C" fn(
    *const E,
    compare: T,
    swap: T,
    address: u64,
    Rkey,
    result: *mut T,
    *mut Completion,
) -> Status;
type Post<E, T> = unsafe extern "C" fn(*const E, op: c_uint, value: T, address: u64, Rkey) -> Status;
type Fetch<E, T> = unsafe extern "C" fn(
    *const E,
    op: c_uint,
    value: T,
    result: *mut T,
    address: u64,
    Rkey,
    *mut Completion,
) -> Status;

/// `uct_iface_ops_t`, for a transport whose interfaces are `I` and whose endpoints are `E`.
#[repr(C)]
pub(crate) struct IfaceOps<I, E> {
    pub ep_put_short:
        unsafe extern "C" fn(*const E, bytes: *const u8, len: c_uint, address: u64, Rkey) -> Status,
    pub ep_put_bcopy:
        unsafe extern "C" fn(*const E, PackCallback, arg: *mut c_void, address: u64, Rkey) -> isize,
    pub ep_put_zcopy: Zcopy<E>,
    pub ep_get_short: Stub,
    pub ep_get_bcopy: unsafe extern "C" fn(
        *const E,
        UnpackCallback,
        arg: *mut c_void,
        len: usize,
        address: u64,
        Rkey,
        *mut Completion,
    ) -> Status,
    pub ep_get_zcopy: Zcopy<E>,
    pub ep_am_short:
        unsafe extern "C" fn(*const E, id: u8, header: u64, payload: *const u8, len: c_uint) -> Status,
    pub ep_am_short_iov: unsafe extern "C" fn(*const E, id: u8, *const Iov, count: usize) -> Status,
    pub ep_am_bcopy:
        unsafe extern "C" fn(*const E, id: u8, PackCallback, arg: *mut c_void, flags: c_uint) -> isize,
    pub ep_am_zcopy: unsafe extern "C" fn(
        *const E,
        id: u8,
        header: *const u8,
        header_len: c_uint,
        *const Iov,
        count: usize,
        flags: c_uint,
        *mut Completion,
    ) -> Status,
    pub ep_atomic_cswap64: Cswap<E, u64>,
    pub ep_atomic_cswap32: Cswap<E, u32>,
    pub ep_atomic32_post: Post<E, u32>,
    pub ep_atomic64_post: Post<E, u64>,
    pub ep_atomic32_fetch: Fetch<E, u32>,
    pub ep_atomic64_fetch: Fetch<E, u64>,
    pub ep_tag_eager_short: Stub,
    pub ep_tag_eager_bcopy: Stub,
    pub ep_tag_eager_zcopy: Stub,
    pub ep_tag_rndv_zcopy: Stub,
    pub ep_tag_rndv_cancel: Stub,
    pub ep_tag_rndv_request: Stub,
    pub iface_tag_recv_zcopy: Stub,
    pub iface_tag_recv_cancel: Stub,
    pub ep_pending_add: unsafe extern "C" fn(*const E, *mut PendingRequest, flags: c_uint) -> Status,
    pub ep_pending_purge: unsafe extern "C" fn(*const E, Option<PurgeCallback>, arg: *mut c_void),
    pub ep_flush: unsafe extern "C" fn(*const E, flags: c_uint, *mut Completion) -> Status,
    pub ep_fence: unsafe extern "C" fn(*const E, flags: c_uint) -> Status,
    pub ep_check: Stub,
    pub ep_create: unsafe extern "C" fn(*const EpParams, created: *mut *const E) -> Status,
    pub ep_connect: Stub,
    pub ep_disconnect: Stub,
    pub cm_ep_conn_notify: Stub,
    pub ep_destroy: unsafe extern "C" fn(*const E),
    pub ep_get_address: Stub,
    pub ep_connect_to_ep: Stub,
    pub iface_accept: Stub,
    pub iface_reject: Stub,
    pub iface_flush: unsafe extern "C" fn(&I, flags: c_uint, *mut Completion) -> Status,
    pub iface_fence: unsafe extern "C" fn(&I, flags: c_uint) -> Status,
    pub iface_progress_enable: unsafe extern "C" fn(&I, flags: c_uint),
    pub iface_progress_disable: unsafe extern "C" fn(&I, flags: c_uint),
    pub iface_progress: unsafe extern "C" fn(&I) -> c_uint,
    pub iface_event_fd_get: unsafe extern "C" fn(&I, &mut MaybeUninit<c_int>) -> Status,
    pub iface_event_arm: unsafe extern "C" fn(&I, events: c_uint) -> Status,
    pub iface_close: unsafe extern "C" fn(*const I),
    pub iface_query: unsafe extern "C" fn(&I, *mut IfaceAttr) -> Status,
    pub iface_get_device_address: unsafe extern "C" fn(&I, room: *mut u8) -> Status,
    pub iface_get_address: unsafe extern "C" fn(&I, room: *mut u8) -> Status,
    pub iface_is_reachable: unsafe extern "C" fn(&I, dev_addr: *const u8, iface_addr: *const u8) -> c_int,
}

/// `uct_iface_attr_t`. UCX 1.22 has one more byte, which fits in the padding at the end.
#[repr(C)]
pub(crate) struct IfaceAttr {
    pub cap: IfaceCaps,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    pub max_conn_priv: usize,
    /// This is a `struct sockaddr_storage`.
    pub listen_sockaddr: [u64; 16],
    pub overhead: f64,
    pub bandwidth: Bandwidth,
    pub latency: LinearFunc,
    pub priority: u8,
    pub max_num_eps: usize,
    pub dev_num_paths: c_uint,
}

/// `uct_iface_attr_t::cap`.
#[repr(C)]
pub(crate) struct IfaceCaps {
    pub put: RmaCaps,
    pub get: RmaCaps,
    pub am: AmCaps,
    pub tag: TagCaps,
    pub atomic32: AtomicCaps,
    pub atomic64: AtomicCaps,
    pub flags: u64,
    pub event_flags: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct RmaCaps {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_iov: usize,
}

#[repr(C)]
pub(crate) struct AmCaps {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

#[repr(C)]
pub(crate) struct TagCaps {
    pub recv: TagRecvCaps,
    pub eager: TagEagerCaps,
    pub rndv: TagRndvCaps,
}

#[repr(C)]
pub(crate) struct TagRecvCaps {
    pub min_recv: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
    pub max_outstanding: usize,
}

#[repr(C)]
pub(crate) struct TagEagerCaps {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
}

#[repr(C)]
pub(crate) struct TagRndvCaps {
    pub max_zcopy: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AtomicCaps {
    pub op_flags: u64,
    pub fop_flags: u64,
}

/// `uct_ppn_bandwidth_t`, in bytes a second.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Bandwidth {
    /// Each process gets this much.
    pub dedicated: f64,
    /// The processes of a host share this much.
    pub shared: f64,
}

/// `ucs_linear_func_t`, which stands for `c + m * x`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LinearFunc {
    pub c: f64,
    pub m: f64,
}

/// `uct_md_attr_t`, which a memory domain fills in under UCX 1.13.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MdAttr {
    pub cap: MdCaps,
    pub reg_cost: LinearFunc,
    pub component_name: [u8; 16],
    pub rkey_packed_size: usize,
    pub local_cpus: CpuSet,
}

/// `uct_md_attr_t::cap`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MdCaps {
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
}

/// The start of `uct_iface_params_t`, for an interface that is opened on a device.
#[repr(C)]
pub(crate) struct IfaceParams {
    pub field_mask: u64,
    pub cpu_mask: CpuSet,
    pub open_mode: u64,
    pub tl_name: *const c_char,
    pub dev_name: *const c_char,
    /// rsfab reads none of the fields that lie here.
    pub others: [u64; 12],
    pub async_event_arg: *mut c_void,
    pub async_event_cb: *const c_void,
}

/// The start of `uct_ep_params_t`.
#[repr(C)]
pub(crate) struct EpParams {
    pub field_mask: u64,
    pub iface: *mut c_void,
    pub user_data: *mut c_void,
    pub dev_addr: *const u8,
    pub iface_addr: *const u8,
}

/// `uct_iov_t`.
#[repr(C)]
pub(crate) struct Iov {
    pub buffer: *const u8,
    pub length: usize,
    pub memh: *mut c_void,
    pub stride: usize,
    pub count: c_uint,
}

impl Iov {
    /// Like UCX's own transports, rsfab takes no stride.
    pub(crate) fn len(&self) -> usize {
        self.length.saturating_mul(self.count as usize)
    }
}

/// `uct_completion_t`. Its function is called once `count` operations have completed.
#[repr(C)]
pub(crate) struct Completion {
    pub func: unsafe extern "C" fn(*mut Self),
    pub count: c_int,
    pub status: Status,
}

/// The start of `uct_pending_req_t`.
#[repr(C)]
pub(crate) struct PendingRequest {
    pub func: unsafe extern "C" fn(*mut Self) -> Status,
}

/// `ucs_list_link_t`.
#[repr(C)]
pub(crate) struct ListLink {
    pub prev: *mut Self,
    pub next: *mut Self,
}

impl ListLink {
    pub(crate) const UNLINKED: Self = Self { prev: std::ptr::null_mut(), next: std::ptr::null_mut() };
}
