//! The source of `rdma/fi_ext_rsfab.h`. Programs are compiled against it, so fields are only ever appended, and each
//! such change raises [`FI_RSFAB_EXT_VERSION`].
#![allow(non_camel_case_types)]
#![allow(unreachable_pub, reason = "cbindgen writes only public items into the header")]

use std::ffi::{c_char, c_int};

use crate::abi::{fi_addr_t, fid_ep};

/// Rises whenever a structure here grows.
pub const FI_RSFAB_EXT_VERSION: u32 = 1;

/// Nothing has needed the peer yet.
pub const FI_RSFAB_PATH_NONE: u32 = 0;
/// First contact is under way.
pub const FI_RSFAB_PATH_CONNECTING: u32 = 1;
pub const FI_RSFAB_PATH_SELF: u32 = 2;
pub const FI_RSFAB_PATH_SHM: u32 = 3;
pub const FI_RSFAB_PATH_UDP: u32 = 4;
pub const FI_RSFAB_PATH_VERBS: u32 = 5;
/// The peer has closed or failed.
pub const FI_RSFAB_PATH_ENDED: u32 = 6;

/// What one path of an endpoint has carried, for past peers too. Bytes are payload.
#[repr(C)]
pub struct fi_rsfab_counters {
    /// Set it to the structure's size. It comes back as the number of bytes filled in.
    pub size: usize,
    pub sent_messages: u64,
    pub sent_bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    /// Stray, stale, malformed or corrupt.
    pub dropped_packets: u64,
    /// Found only under FI_RSFAB_VERIFY.
    pub corrupt_packets: u64,
}

/// The session with one peer. What is not known is 0.
#[repr(C)]
pub struct fi_rsfab_peer {
    /// Set it to the structure's size. It comes back as the number of bytes filled in.
    pub size: usize,
    /// One of FI_RSFAB_PATH_*.
    pub path: u32,
    /// The peer's own word, like host.
    pub pid: u32,
    /// Between hosts these two include each frame's header, and leave out what went by RDMA.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    /// Smoothed. Shared memory has none.
    pub round_trip_ns: u64,
    /// How long the peer has owed a sign of life.
    pub silence_ms: u64,
    /// Printable ASCII, ending in NUL.
    pub host: [c_char; 72],
}

/// What fi_open_ops gives for FI_RSFAB_EP_OPS. Any thread may make these calls at any threading level.
/// They return 0 or a negative FI_E* code.
#[repr(C)]
pub struct fi_rsfab_ops_ep {
    /// The provider's size of this table. Calls past it are absent.
    pub size: usize,
    /// The provider's FI_RSFAB_EXT_VERSION.
    pub version: u32,
    /// path is FI_RSFAB_PATH_SELF, _SHM, _UDP or _VERBS.
    pub counters: unsafe extern "C" fn(ep: *mut fid_ep, path: u32, out: *mut fi_rsfab_counters) -> c_int,
    /// addr is as fi_av_insert gave it. Asking makes no contact.
    pub peer: unsafe extern "C" fn(ep: *mut fid_ep, addr: fi_addr_t, out: *mut fi_rsfab_peer) -> c_int,
}
