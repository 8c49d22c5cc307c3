//! Loads libfabric, and asks it for providers. Nothing is freed, since the process ends after one endpoint.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::iter;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, bail};

use super::abi::*;
use crate::sys::{load, mapped_file};

/// This is the oldest release that rsfab supports. Later ones only add fields at the ends of structures.
const API_VERSION: u32 = 1 << 16 | 17;

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
type OpenFabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

/// The exported functions of libfabric. Every other call goes through an object's table.
#[derive(Clone, Copy)]
pub(crate) struct Libfabric {
    version: unsafe extern "C" fn() -> u32,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub(super) fabric: OpenFabric,
}

/// An endpoint that a provider offers.
pub(crate) struct Offer {
    pub(super) info: *mut fi_info,
    /// With a utility provider on top, it reads like `verbs;ofi_rxm`.
    pub provider: String,
    pub version: String,
    pub domain: String,
}

fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// # Safety
/// `text` is null, or ends with a NUL.
pub(super) unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: passed on from the caller.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Libfabric {
    /// Takes the library that a job would, by `LD_LIBRARY_PATH` or else the system's.
    pub(crate) fn load() -> Result<Self> {
        let library = load("libfabric.so.1")?;
        // SAFETY: the types are those of fabric.h and fi_errno.h, and the library stays loaded.
        unsafe {
            Ok(Self {
                version: *library.get(b"fi_version")?,
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                strerror: *library.get(b"fi_strerror")?,
                fabric: *library.get(b"fi_fabric")?,
            })
        }
    }

    pub(crate) fn version(&self) -> String {
        // SAFETY: the call has no conditions.
        dotted(unsafe { (self.version)() })
    }

    pub(crate) fn file(&self) -> PathBuf {
        mapped_file(std::process::id(), "libfabric.so").unwrap_or_default()
    }

    pub(super) fn error_text(&self, code: c_int) -> String {
        // SAFETY: the call has a static text for any code.
        unsafe { owned((self.strerror)(code)) }
    }

    /// Turns the negative result of `call` into an error.
    pub(super) fn check(&self, call: &str, result: c_int) -> Result<()> {
        if result < 0 {
            bail!("{call} failed: {}", self.error_text(-result));
        }
        Ok(())
    }

    /// # Safety
    /// `hints` is null, or an `fi_info` of this library's.
    unsafe fn query(&self, flags: u64, hints: *const fi_info) -> Result<Vec<Offer>> {
        let mut first = null_mut();
        // SAFETY: the node and the service may be null.
        let result = unsafe { (self.getinfo)(API_VERSION, null(), null(), flags, hints, &mut first) };
        if result == -(FI_ENODATA as c_int) {
            return Ok(Vec::new());
        }
        self.check("fi_getinfo", result)?;
        // SAFETY: the list is never freed, and each entry has all its parts.
        unsafe {
            let list = iter::successors(Some(first), |&info| Some(info.as_ref()?.next));
            let offers = list.take_while(|info| !info.is_null()).map(|info| Offer {
                info,
                provider: owned((*(*info).fabric_attr).prov_name),
                version: dotted((*(*info).fabric_attr).prov_version),
                domain: owned((*(*info).domain_attr).name),
            });
            Ok(offers.collect())
        }
    }

    /// Names the providers without asking any for its devices, which is where a broken one would fail.
    pub(crate) fn provider_names(&self) -> Result<Vec<String>> {
        // SAFETY: there are no hints.
        let providers = unsafe { self.query(FI_PROV_ATTR_ONLY, null()) }?;
        Ok(providers.into_iter().map(|offer| offer.provider).collect())
    }

    /// Returns the first endpoint that `provider` offers for tagged messages between hosts, as an MPI would take it.
    /// The hints accept every mode that [`super::Endpoint`] honours.
    pub(crate) fn offer(&self, provider: &str) -> Result<Option<Offer>> {
        let name = CString::new(provider)?;
        // SAFETY: a copy of nothing is a zeroed `fi_info` with all its parts. The name outlives the query.
        let offers = unsafe {
            let hints = (self.dupinfo)(null()).as_mut().context("out of memory")?;
            hints.caps = u64::from(FI_TAGGED) | FI_REMOTE_COMM;
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).type_ = FI_EP_RDM;
            (*hints.tx_attr).msg_order = FI_ORDER_SAS.into();
            (*hints.rx_attr).msg_order = FI_ORDER_SAS.into();
            (*hints.domain_attr).threading = FI_THREAD_DOMAIN;
            (*hints.domain_attr).resource_mgmt = FI_RM_ENABLED;
            (*hints.domain_attr).mr_mode =
                (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT) as c_int;
            (*hints.fabric_attr).prov_name = name.as_ptr().cast_mut();
            self.query(0, hints)
        }?;
        Ok(offers.into_iter().next())
    }
}
