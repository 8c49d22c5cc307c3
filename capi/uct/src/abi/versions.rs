//! What differs between the supported versions of UCX.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::api::{Status, Stub};

/// The fields of UCX's private structures that depend on its version. A field that a version lacks is `()`.
pub(crate) trait Layout {
    /// The type of `ucs_config_global_list_entry_t::flags`.
    type ConfigFlags: Default;
    /// The type of `uct_component_t::rkey_compare`.
    type RkeyCompare;
    /// A stand-in for `uct_worker_t`, of which only the size matters.
    type Worker;

    /// Returns the value of `rkey_compare` for a component without remote keys.
    fn rkey_compare(unsupported: Stub) -> Self::RkeyCompare;
}

pub(crate) enum V1_13 {}

impl Layout for V1_13 {
    type ConfigFlags = ();
    type RkeyCompare = ();
    type Worker = [u64; 33];

    fn rkey_compare(_: Stub) {}
}

pub(crate) enum V1_22 {}

impl Layout for V1_22 {
    type ConfigFlags = u8;
    type RkeyCompare = Stub;
    type Worker = [u64; 17];

    fn rkey_compare(unsupported: Stub) -> Stub {
        unsupported
    }
}

/// A function that fills in a structure of attributes, which the plugin only passes on from UCX to UCX.
pub(crate) type IfaceQuery = unsafe extern "C" fn(iface: *mut c_void, attributes: *mut c_void) -> Status;

/// `uct_iface_internal_ops_t` in UCX 1.13.
#[repr(C)]
pub(crate) struct InternalOps1_13 {
    pub iface_estimate_perf: IfaceQuery,
    pub iface_vfs_refresh: Stub,
    pub ep_query: Stub,
    pub ep_invalidate: Stub,
}

/// `uct_iface_internal_ops_t` in UCX 1.22, for a transport whose interfaces are `I` and whose endpoints are `E`.
#[repr(C)]
pub(crate) struct InternalOps1_22<I, E> {
    pub iface_query_v2: IfaceQuery,
    pub iface_estimate_perf: IfaceQuery,
    pub iface_vfs_refresh: Stub,
    pub ep_query: Stub,
    pub ep_invalidate: Stub,
    pub ep_connect_to_ep_v2: Stub,
    pub iface_is_reachable_v2: unsafe extern "C" fn(&I, *const ReachableParams) -> c_int,
    pub ep_is_connected: unsafe extern "C" fn(&E, *const PeerAddresses) -> c_int,
    pub ep_get_device_ep: Stub,
    pub ep_put_sgl_zcopy: Stub,
}

/// The start of `uct_md_attr_v2_t`, which a memory domain fills in under UCX 1.22.
#[repr(C)]
pub(crate) struct MdAttrV2 {
    pub field_mask: u64,
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub reg_nonblock_mem_types: u64,
    pub cache_mem_types: u64,
    pub gva_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
}

/// The start of both `uct_ep_is_connected_params_t` and `uct_iface_is_reachable_params_t` in UCX 1.22.
#[repr(C)]
pub(crate) struct PeerAddresses {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
}

/// The start of `uct_iface_is_reachable_params_t` in UCX 1.22.
#[repr(C)]
pub(crate) struct ReachableParams {
    pub peer: PeerAddresses,
    pub info_string: *mut c_char,
    pub info_string_length: usize,
    pub scope: c_uint,
}

/// These bits of [`PeerAddresses::field_mask`] say that both addresses are set.
pub(crate) const PEER_FIELD_ADDRESSES: u64 = 1 << 0 | 1 << 1;
pub(crate) const REACHABLE_FIELD_SCOPE: u64 = 1 << 4;
pub(crate) const REACHABILITY_SCOPE_DEVICE: c_uint = 0;
