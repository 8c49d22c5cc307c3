//! Copies an `fi_info` and its parts out of the application's memory, and into memory that `fi_freeinfo` can free.

use std::ffi::c_void;
use std::mem::offset_of;
use std::net::SocketAddr;
use std::ptr::null_mut;

use rsfab::api::Name;
use rsfab::settings::Paths;

use super::supported::AUTH_KEY_LIMIT;
use crate::abi::*;
use crate::naming::{self, read_socket};
use crate::provider;

/// Each exported structure gets this many bytes, which is more than it takes in any release. A newer core reads the
/// zeros as "not supported".
const STRUCTURE_ROOM: usize = 1024;

/// An `fi_info` with its parts by value. Absent parts are zero, which in hints means "no preference".
///
/// [`read`](Self::read) makes one from the application's structure, and [`export`] does the reverse. The pointers inside
/// the C structures here are not followed: what they pointed to is in the fields after them.
#[derive(Clone, Default)]
pub(crate) struct Attributes {
    pub(crate) info: fi_info,
    pub(crate) transmit: fi_tx_attr,
    pub(crate) receive: fi_rx_attr,
    pub(crate) endpoint: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
    pub(crate) fabric: fi_fabric_attr,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) endpoint_key: Vec<u8>,
    pub(crate) domain_key: Vec<u8>,
    pub(crate) domain_name: Option<String>,
    pub(crate) provider_name: Option<String>,
    pub(crate) fabric_name: Option<String>,
}

impl Attributes {
    /// # Safety
    /// `info` is null or valid, and so is each pointer in it.
    pub(crate) unsafe fn read(info: *const fi_info) -> Self {
        /// Copies the first `len` bytes, which is all that the oldest core allocates.
        unsafe fn copy_prefix<T: Default>(source: *const T, len: usize) -> T {
            let mut part = T::default();
            if !source.is_null() {
                // SAFETY: both hold `len` bytes of plain data.
                unsafe { source.cast::<u8>().copy_to((&raw mut part).cast(), len) };
            }
            part
        }
        // SAFETY: passed on from the caller.
        unsafe {
            let info = copy_prefix(info, size_of::<fi_info>());
            let domain = copy_prefix(info.domain_attr, offset_of!(fi_domain_attr, tclass) + size_of::<u32>());
            let endpoint = copy_prefix(info.ep_attr, offset_of!(fi_ep_attr, auth_key) + size_of::<usize>());
            let fabric = copy_prefix(info.fabric_attr, size_of::<fi_fabric_attr>());
            Self {
                transmit: copy_prefix(info.tx_attr, size_of::<fi_tx_attr>()),
                receive: copy_prefix(info.rx_attr, size_of::<fi_rx_attr>()),
                source: read_socket(info.src_addr, info.src_addrlen),
                destination: read_socket(info.dest_addr, info.dest_addrlen),
                endpoint_key: items(endpoint.auth_key, endpoint.auth_key_size.min(AUTH_KEY_LIMIT)).to_vec(),
                domain_key: items(domain.auth_key, domain.auth_key_size.min(AUTH_KEY_LIMIT)).to_vec(),
                endpoint,
                domain_name: text(domain.name).map(String::from),
                provider_name: text(fabric.prov_name).map(String::from),
                fabric_name: text(fabric.name).map(String::from),
                domain,
                fabric,
                info,
            }
        }
    }
}

/// Returns an `fi_info` whose every part is in memory from `malloc`, since `fi_freeinfo` frees each.
///
/// Of the pointers in the C structures only `info.handle` is kept. An answer to `fi_getinfo` must have no
/// `provider_name`: the core adds that, and would take one for a layer beneath.
pub(crate) fn export(attributes: Attributes) -> *mut fi_info {
    let Attributes { mut info, transmit, receive, mut endpoint, mut domain, mut fabric, .. } = attributes;
    info.next = null_mut();
    info.nic = null_mut();
    domain.domain = null_mut();
    fabric.fabric = null_mut();
    // An endpoint's own name is drawn when it opens, so until then one without an id stands for it.
    let source =
        attributes.source.map_or_else(|| Name::new(0, Paths::empty()).bytes().to_vec(), naming::socket_bytes);
    let destination = attributes.destination.map(naming::socket_bytes).unwrap_or_default();
    info.src_addr = export_unless_empty(&source);
    info.src_addrlen = source.len();
    info.dest_addr = export_unless_empty(&destination);
    info.dest_addrlen = destination.len();
    endpoint.auth_key = export_unless_empty(&attributes.endpoint_key).cast();
    endpoint.auth_key_size = attributes.endpoint_key.len();
    domain.auth_key = export_unless_empty(&attributes.domain_key).cast();
    domain.auth_key_size = attributes.domain_key.len();
    domain.name = export_bytes(provider::NAME.as_bytes()).cast();
    fabric.name = export_bytes(provider::NAME.as_bytes()).cast();
    fabric.prov_name = export_unless_empty(attributes.provider_name.unwrap_or_default().as_bytes()).cast();
    info.tx_attr = export_value(transmit);
    info.rx_attr = export_value(receive);
    info.ep_attr = export_value(endpoint);
    info.domain_attr = export_value(domain);
    info.fabric_attr = export_value(fabric);
    export_value(info)
}

fn zeroed_block(len: usize) -> *mut c_void {
    // SAFETY: no requirements.
    let block = unsafe { libc::calloc(1, len) };
    assert!(!block.is_null(), "out of memory");
    block
}

pub(super) fn export_value<T>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= STRUCTURE_ROOM) };
    let block = zeroed_block(STRUCTURE_ROOM).cast::<T>();
    // SAFETY: the block is large enough, and aligned for any C structure.
    unsafe { block.write(value) };
    block
}

fn export_unless_empty(bytes: &[u8]) -> *mut c_void {
    if bytes.is_empty() { null_mut() } else { export_bytes(bytes) }
}

/// Returns a copy of `bytes` with a closing NUL.
pub(super) fn export_bytes(bytes: &[u8]) -> *mut c_void {
    let block = zeroed_block(bytes.len() + 1);
    // SAFETY: the block is large enough.
    unsafe { copy_out(bytes, block, bytes.len()) };
    block
}
