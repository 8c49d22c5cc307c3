//! `fi_getinfo`.

mod addresses;
pub(crate) mod check;
pub(crate) mod offer;

use std::ffi::{c_char, c_int, c_void};

use rsfab::api::Name;
use rsfab::settings::{Paths, Request};

use crate::abi::*;
use crate::status::*;
use crate::{libfabric, naming, provider};
use offer::Attributes;

/// Set by the utility providers when they look for something to layer on.
const LAYERING_PROBE: u64 = 1 << 59;
/// More than any release's structures take. A newer core reads the zeros as "not supported".
const BLOCK: usize = 1024;

pub(crate) unsafe extern "C" fn get(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    guard(|| {
        if flags & LAYERING_PROBE != 0 {
            return Err(Errno(FI_ENODATA));
        }
        // SAFETY: the caller's hints and strings are null or valid.
        let (hints, node, service) = unsafe { (Attributes::read(hints), text(node), text(service)) };
        let request = request(&hints);
        // With a bad setting, silence would move the job to the next provider. So where there is one, rsfab still
        // makes its offer, and `fi_fabric` fails.
        if request == Request::Unasked || provider::settings().is_err() && request == Request::Alone {
            return Err(Errno(FI_ENODATA));
        }
        let offered = check::negotiate(api, &hints).and_then(|mut offer| {
            addresses::fill(&mut offer, &hints, (node.as_deref(), service.as_deref()), flags).map(|()| offer)
        });
        let offer = offered.map_err(|unmet| {
            libfabric::log(FI_LOG_WARN, format_args!("hints not met: {unmet}"));
            Errno(FI_ENODATA)
        })?;
        // SAFETY: `out` is writable.
        unsafe { out.write(export(offer)) };
        Ok(())
    })
}

fn request(hints: &Attributes) -> Request {
    // The core takes a list of layers and `^` exclusions as the provider's name.
    let names = [&hints.provider_name, &hints.fabric_name, &hints.domain_name].into_iter().flatten();
    if names.flat_map(|list| list.split(';')).any(|name| name.eq_ignore_ascii_case(provider::NAME)) {
        return Request::Alone;
    }
    Request::of(libfabric::chosen_providers().as_deref(), libfabric::setting("ENABLE").as_deref())
}

/// In memory from `malloc`, since `fi_freeinfo` frees each part.
fn export(offer: Attributes) -> *mut fi_info {
    let Attributes { mut info, transmit, receive, mut endpoint, mut domain, mut fabric, .. } = offer;
    // An endpoint's own name is drawn when it opens, so until then one without an id stands for it.
    (info.src_addr, info.src_addrlen) = export_sized(
        &offer.source.map_or_else(|| Name::new(0, Paths::empty()).bytes().to_vec(), naming::socket_bytes),
    );
    (info.dest_addr, info.dest_addrlen) =
        export_sized(&offer.destination.map(naming::socket_bytes).unwrap_or_default());
    (endpoint.auth_key, endpoint.auth_key_size) = export_sized(&offer.endpoint_key);
    (domain.auth_key, domain.auth_key_size) = export_sized(&offer.domain_key);
    domain.name = export_bytes(provider::NAME.as_bytes()).cast();
    fabric.name = export_bytes(provider::NAME.as_bytes()).cast();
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

fn export_value<T>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= BLOCK) };
    let block = zeroed_block(BLOCK).cast::<T>();
    // SAFETY: the block is large enough, and aligned for any C structure.
    unsafe { block.write(value) };
    block
}

fn export_sized<T>(bytes: &[u8]) -> (*mut T, usize) {
    (if bytes.is_empty() { std::ptr::null_mut() } else { export_bytes(bytes).cast() }, bytes.len())
}

/// With a closing NUL.
fn export_bytes(bytes: &[u8]) -> *mut c_void {
    let block = zeroed_block(bytes.len() + 1);
    // SAFETY: the block is large enough.
    unsafe { copy_out(bytes, block, bytes.len()) };
    block
}
