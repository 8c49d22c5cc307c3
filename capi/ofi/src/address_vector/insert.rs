//! The three ways to insert addresses.

use std::ffi::{c_char, c_int, c_void};
use std::net::IpAddr;

use rsfab::api::{AddressChange, NO_ADDRESS, Name};
use rsfab::error::Error;

use super::AddressVector;
use crate::abi::*;
use crate::event_queue::EventEntry;
use crate::naming::{self, NameEntry, SOCKET_FORMATS};
use crate::object::*;
use crate::status::*;

type Text = *const c_char;
pub(super) type Names =
    unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64, *mut c_void) -> c_int;
pub(super) type Service =
    unsafe extern "C" fn(*mut fid_av, Text, Text, *mut fi_addr_t, u64, *mut c_void) -> c_int;
pub(super) type Symmetric =
    unsafe extern "C" fn(*mut fid_av, Text, usize, Text, usize, *mut fi_addr_t, u64, *mut c_void) -> c_int;

pub(super) unsafe extern "C" fn names(
    av: *mut fid_av,
    names: *const c_void,
    count: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, and there are `count` names and as many places for results.
    guard_count(|| unsafe {
        let format = body::<AddressVector>(av).domain.address_format;
        let mut next = names;
        let names = (0..count).map(|_| {
            let NameEntry { name, len } = naming::read_name(next, format);
            next = next.wrapping_byte_add(len);
            name
        });
        insert(av, names.collect(), addresses, flags, context)
    }) as c_int
}

pub(super) unsafe extern "C" fn service(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    address: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the same arguments, for one of each.
    unsafe { symmetric(av, node, 1, service, 1, address, flags, context) }
}

pub(super) unsafe extern "C" fn symmetric(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, the strings are null or valid, and there is a place for each result.
    guard_count(|| unsafe {
        let format = body::<AddressVector>(av).domain.address_format;
        let node = text(node);
        let service = text(service);
        if !SOCKET_FORMATS.contains(&format) {
            return Err(
                INVALID.because("inserting by host and port needs a domain with a socket address format")
            );
        } else if services > usize::from(u16::MAX) || nodes.saturating_mul(services) > c_int::MAX as usize {
            return Err(
                INVALID.because(format_args!("{nodes} hosts with {services} ports each are too many"))
            );
        }
        let mut names = Vec::new();
        for index in 0..nodes {
            let node = node.as_deref().map(|first| nth_host(first.trim(), index)).transpose();
            let found = node.and_then(|node| naming::resolve(node.as_deref(), service.as_deref(), format));
            names.extend((0..services as u16).map(|offset| {
                let found = found.clone().map_err(Error::Invalid)?;
                naming::name_of_socket((found.ip(), found.port().checked_add(offset).unwrap_or(0)).into())
            }));
        }
        insert(av, names, addresses, flags, context)
    }) as c_int
}

/// Returns the host that is `index` after `first`, counting on from an IP address or from the number that ends a name.
fn nth_host(first: &str, index: usize) -> Result<String, String> {
    let (stem, digits) = first.split_at(first.trim_end_matches(|last: char| last.is_ascii_digit()).len());
    let next = match first.parse() {
        _ if index == 0 => Some(first.to_owned()),
        Ok(IpAddr::V4(ip)) => {
            ip.to_bits().checked_add(index as u32).map(|bits| IpAddr::V4(bits.into()).to_string())
        }
        Ok(IpAddr::V6(ip)) => {
            ip.to_bits().checked_add(index as u128).map(|bits| IpAddr::V6(bits.into()).to_string())
        }
        Err(_) => digits
            .parse::<u32>()
            .ok()
            .map(|number| format!("{stem}{:01$}", number as usize + index, digits.len())),
    };
    next.ok_or_else(|| format!("no host follows {first:?}, which does not end in a number"))
}

/// Inserts the names that are valid, and reports on each: to the caller, or under `FI_EVENT` to the event queue.
///
/// # Safety
/// The handle is open. `addresses`, and `context` under `FI_SYNC_ERR`, are null or have a place for each name.
unsafe fn insert(
    fid: *mut fid_av,
    names: Vec<Result<Name, Error>>,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> Status<usize> {
    // SAFETY: passed on from the caller.
    let av = unsafe { body::<AddressVector>(fid) };
    if flags & !(FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID) != 0 {
        return Err(BAD_FLAGS);
    }
    let has_user_ids = flags & FI_AV_USER_ID != 0;
    if has_user_ids && (av.shows_only_user_ids || addresses.is_null()) {
        return Err(INVALID.because(
            "an insertion with FI_AV_USER_ID needs the ids, and an address vector that was opened without that flag",
        ));
    }
    let mut user_ids = Vec::new();
    let events = av.events.get().map(|queue| &queue.events).filter(|_| av.is_asynchronous);
    if av.is_asynchronous && events.is_none() {
        return Err(
            Errno(FI_ENOEQ as c_int).because("an address vector opened with FI_EVENT needs an event queue")
        );
    }
    let changes: Vec<AddressChange> = names.iter().flatten().copied().map(AddressChange::Insert).collect();
    let inserted = av.apply_everywhere(&changes)?;
    let count = inserted.len();
    let mut new_addresses = inserted.into_iter().flatten();
    for (position, name) in names.iter().enumerate() {
        // SAFETY: each array that is given has a place for each name.
        unsafe {
            let address = name.as_ref().ok().and_then(|_| new_addresses.next());
            if let Some(address) = address.filter(|_| has_user_ids) {
                user_ids.push((address, addresses.add(position).read_unaligned()));
            }
            if !addresses.is_null() {
                addresses.add(position).write_unaligned(address.unwrap_or(NO_ADDRESS));
            }
            if flags & FI_SYNC_ERR != 0 && !context.is_null() {
                context.cast::<c_int>().add(position).write(if name.is_ok() { 0 } else { FI_EINVAL });
            }
        }
    }
    if has_user_ids {
        av.table.set_user_ids(&user_ids)?;
    }
    let mut refused =
        names.iter().enumerate().filter_map(|(position, name)| Some((position, name.as_ref().err()?)));
    let Some(events) = events else {
        if let Some((position, error)) = refused.next() {
            log::warn!(
                "fi_av_insert refused {} of {} addresses, first number {position}: {error}",
                names.len() - count,
                names.len()
            );
        }
        return Ok(count);
    };
    let entry = |data| EventEntry { fid: fid.addr(), context: context.addr(), data };
    for (position, error) in refused {
        events.report_failure(entry(position), INVALID, error);
    }
    events.report(FI_AV_COMPLETE, entry(count));
    Ok(0)
}
