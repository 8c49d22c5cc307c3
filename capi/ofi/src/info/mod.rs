//! `fi_getinfo`.

mod addresses;
pub(crate) mod attributes;
mod check;
pub(crate) mod negotiate;
mod nic;
pub(crate) mod opened;
mod reach;
pub(crate) mod supported;
pub(crate) mod traffic_class;

use std::ffi::{c_char, c_int};

use rsfab::api::host::is_cuda_loaded;
use rsfab::settings::Request;

use crate::abi::*;
use crate::device_memory::check_offer;
use crate::status::*;
use crate::{libfabric, provider};
use attributes::Attributes;

/// The utility providers set this flag when they look for something to layer on.
const LAYERING_PROBE: u64 = 1 << 59;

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
        // SAFETY: the hints are null or valid.
        let groups = unsafe { check::check_groups(api, hints) };
        // SAFETY: as above.
        let (has_hints, mut hints) = (!hints.is_null(), unsafe { Attributes::read(hints) });
        // SAFETY: the node is null or a string.
        let node = unsafe { text(node) };
        // SAFETY: so is the service.
        let service = unsafe { text(service) };
        let request = request(&hints);
        // With a bad setting, declining would silently move the job to the next provider. So where there is one,
        // rsfab still answers, and `fi_fabric` fails.
        if request == Request::Unasked || provider::settings().is_err() && request == Request::Alone {
            return Err(Errno(FI_ENODATA));
        }
        // MPICH uses no capability that this answer lacks. Only a process that has the driver already is told.
        if !has_hints
            && is_cuda_loaded()
            && provider::settings().is_ok_and(|settings| check_offer(&settings).is_ok())
        {
            hints.info.caps = FI_HMEM;
        }
        let answer = groups.and_then(|()| {
            let fixed_mr_mode = opened::narrow(&mut hints)?;
            let mut granted = negotiate::negotiate(api, &hints)?;
            granted.domain.mr_mode = fixed_mr_mode.unwrap_or(granted.domain.mr_mode);
            addresses::fill(&mut granted, &hints, node.as_deref(), service.as_deref(), flags)?;
            Ok((opened::instances(api, &hints, &granted)?, granted))
        });
        let (instances, granted) = answer.map_err(|unmet| {
            libfabric::log(FI_LOG_WARN, format_args!("hints not met: {unmet}"));
            Errno(FI_ENODATA)
        })?;
        let source = granted.source.map(|source| source.ip());
        let nic =
            provider::settings().map_or(std::ptr::null_mut(), |settings| nic::export(&settings, source));
        let info = attributes::export(granted);
        // SAFETY: an exported `fi_info` has all its parts, and `out` is writable.
        unsafe {
            (*info).nic = nic;
            (*(*info).fabric_attr).fabric = instances.fabric;
            (*(*info).domain_attr).domain = instances.domain;
            out.write(info);
        }
        Ok(())
    })
}

/// Returns whether the job asks for rsfab, in its hints or in its environment.
fn request(hints: &Attributes) -> Request {
    // The core takes a list of layers and `^` exclusions as the provider's name.
    let names = [&hints.provider_name, &hints.fabric_name, &hints.domain_name].into_iter().flatten();
    if names.flat_map(|list| list.split(';')).any(|name| name.eq_ignore_ascii_case(provider::NAME)) {
        return Request::Alone;
    }
    Request::of(libfabric::chosen_providers().as_deref(), libfabric::setting("ENABLE").as_deref())
}
