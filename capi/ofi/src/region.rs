//! `fid_mr`. Registering pins nothing yet: a region says what peers may touch, and what may stay pinned once it is used.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{Access, Descriptor, RegionOptions, Secret};
use rsfab::error::Error;

use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::endpoint::descriptor::{DEVICE_DESCRIPTOR, descriptor_of};
use crate::endpoint::local_memory::LocalMemory::Vector;
use crate::info::supported::AUTH_KEY_LIMIT;
use crate::object::*;
use crate::status::*;

const API_WITH_AUTH_KEY: u32 = version(1, 5);
const API_WITH_IFACE: u32 = version(1, 9);
/// This is `FI_KEY_NOTAVAIL`.
const KEY_NOT_AVAILABLE: u64 = u64::MAX;

// The bits below are spelt out, since not all of libfabric's headers have them.
const HMEM_HOST_ALLOC: u64 = 1 << 45;
const HMEM_DEVICE_ONLY: u64 = 1 << 46;
/// A provider that is layered on rsfab may pass this.
const OFI_MR_NOCACHE: u64 = 1 << 60;
/// Every region meets these flags as it is.
const HONOURED_FLAGS: u64 = FI_RMA_EVENT | HMEM_HOST_ALLOC | OFI_MR_NOCACHE;
const REFUSED_FLAGS: [(u64, &str); 5] = [
    (1 << 40, "FI_MR_DMABUF"),
    (1 << 41, "FI_MR_SINGLE_USE"),
    (HMEM_DEVICE_ONLY, "FI_HMEM_DEVICE_ONLY"),
    (FI_RMA_PMEM, "FI_RMA_PMEM"),
    (1 << 57, "FI_AUTH_KEY"),
];

/// The object behind a `fid_mr`. The engine knows of it only if it allows remote access.
pub(crate) struct Region {
    domain: Handle<Domain>,
    /// This is `None` without remote access, so that such regions need no distinct keys.
    key: Option<u64>,
    /// Peers name the first byte by this address: its virtual address under `FI_MR_VIRT_ADDR`, and otherwise 0.
    base: u64,
    counter: OnceLock<Handle<Counter>>,
    /// Dropping it ends the registrations that were kept for the region.
    _descriptor: Option<Descriptor>,
}

impl FidClass for Region {
    type Fid = fid_mr;
    const CLASS: u32 = FI_CLASS_MR;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
    }

    fn close(&self) -> Status {
        let Some(key) = self.key else { return Ok(()) };
        Ok(self.domain.engine.deregister(key)?)
    }

    /// A region serves every endpoint of its domain from the start.
    fn bind(&self, other: AnyHandle, flags: u64) -> Status {
        let Some(counter) =
            other.get::<Counter>().filter(|counter| Handle::ptr_eq(&counter.domain, &self.domain))
        else {
            let known = other.get::<Endpoint>().map(drop);
            return known.ok_or_else(|| {
                INVALID.because("a region binds only to an endpoint, or to a counter of its domain")
            });
        };
        if flags != FI_REMOTE_WRITE {
            return Err(BAD_FLAGS.because("a region's counter counts only FI_REMOTE_WRITE"));
        }
        self.counter.set(counter.clone()).map_err(|_| INVALID.because("the region has a counter already"))?;
        let Some(key) = self.key else { return Ok(()) };
        counter.poller.admit_all(&counter.counts)?;
        Ok(self.domain.engine.bind_region_counter(key, &counter.counts)?)
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        match command {
            FI_ENABLE | FI_REFRESH => Ok(()),
            // SAFETY: the command takes that structure, whose pointers are valid.
            FI_GET_RAW_MR => unsafe {
                let raw = required(argument.cast::<fi_mr_raw_attr>(), "attr")?;
                let key = (*fid_of(self)).key.to_le_bytes();
                if raw.key_size.replace(key.len()) < key.len() {
                    return Err(TOO_SMALL);
                }
                copy_out(&key, raw.raw_key.cast(), key.len());
                raw.base_addr.write(self.base);
                Ok(())
            },
            _ => Err(UNSUPPORTED),
        }
    }
}

/// Answers `fi_mr_map_raw`. A raw key is the key itself, in little-endian order.
///
/// # Safety
/// The structure's pointers are valid.
pub(crate) unsafe fn map_raw_key(map: &fi_mr_map_raw) -> Status {
    // SAFETY: passed on from the caller.
    unsafe {
        let key = items(map.raw_key, map.key_size)
            .try_into()
            .map_err(|_| INVALID.because("a raw key has eight bytes"))?;
        map.key.write(u64::from_le_bytes(key));
    }
    Ok(())
}

pub(crate) static OPS: fi_ops_mr =
    table!(fi_ops_mr { reg: register, regv: register_vector, regattr: register_attr } up to regattr);

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let piece = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the same arguments in vector form.
    unsafe { register_vector(domain, &piece, 1, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn register_vector(
    domain: *mut fid,
    pieces: *const iovec,
    count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let args = RegistrationArgs {
        pieces,
        count,
        access,
        requested_key,
        flags,
        iface: FI_HMEM_SYSTEM,
        auth_key: &[],
        context,
    };
    // SAFETY: the domain is open, the pieces are valid, and `out` is writable.
    guard(|| unsafe { args.register(clone_handle(domain.cast()), out) })
}

unsafe extern "C" fn register_attr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: as above. Each field is read only if the structure of the application's API version has it.
    guard(|| unsafe {
        if attr.is_null() {
            return Err(INVALID.because("fi_mr_regattr needs attributes"));
        }
        let domain = clone_handle::<Domain>(domain.cast());
        let iface = if domain.fabric.api >= API_WITH_IFACE { (*attr).iface } else { FI_HMEM_SYSTEM };
        let auth_key = match (domain.fabric.api >= API_WITH_AUTH_KEY).then(|| (*attr).auth_key_size) {
            None | Some(0) => &[],
            Some(len @ ..=AUTH_KEY_LIMIT) if !(*attr).auth_key.is_null() => items((*attr).auth_key, len),
            Some(_) => {
                return Err(INVALID
                    .because(format_args!("a region's auth_key is null, or over {AUTH_KEY_LIMIT} bytes")));
            }
        };
        let args = RegistrationArgs {
            pieces: attr.byte_add(RSFAB_MR_IOV_OFFSET as usize).cast::<*const iovec>().read(),
            count: (*attr).iov_count,
            access: (*attr).access,
            requested_key: (*attr).requested_key,
            flags,
            iface,
            auth_key,
            context: (*attr).context,
        };
        args.register(domain, out)
    })
}

/// The arguments of a registration, in any of its forms.
struct RegistrationArgs<'a> {
    pieces: *const iovec,
    count: usize,
    access: u64,
    requested_key: u64,
    flags: u64,
    iface: fi_hmem_iface,
    /// If this is empty, the domain's key applies.
    auth_key: &'a [u8],
    context: *mut c_void,
}

impl RegistrationArgs<'_> {
    /// # Safety
    /// The pieces are valid until the region is closed, and `out` is writable.
    unsafe fn register(self, domain: Handle<Domain>, out: *mut *mut fid_mr) -> Status {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
        let Self { pieces, count, access, requested_key, flags, iface, auth_key, context } = self;
        domain.device_memory.check_iface(iface)?;
        // The flags come before the pieces, since `FI_MR_DMABUF` changes what those are.
        check_flags(if domain.device_memory.is_carried() { flags & !HMEM_DEVICE_ONLY } else { flags })?;
        // SAFETY: passed on from the caller.
        let mut memory = unsafe { Vector { pieces, count }.lend(1) }?;
        domain.device_memory.locate_region(&mut memory, iface)?;
        let is_on_device = memory.is_on_device();
        // SAFETY: as above.
        let first = unsafe { items(pieces, count) }.first();
        let has_mode = |bit| domain.has_mr_mode(bit);
        let mut key = if has_mode(FI_MR_PROV_KEY) { NEXT_KEY.fetch_add(1, Relaxed) } else { requested_key };
        let base = first.filter(|_| has_mode(FI_MR_VIRT_ADDR)).map_or(0, |piece| piece.iov_base as u64);
        let keeps_its_pages = domain.keeps_its_pages() && !is_on_device;
        let descriptor = keeps_its_pages.then(|| Descriptor::open(&memory)).transpose()?;
        let mut access = remote_access(access);
        if !access.is_empty() {
            let auth_key = [auth_key, &domain.auth_key].into_iter().find(|key| !key.is_empty());
            let auth_key = auth_key.map(|key| Secret::new(key).tag());
            match domain
                .engine
                .register(key, RegionOptions { memory, base, access, auth_key, keeps_its_pages })
            {
                // MPICH asks for key 0 and remote access for every device buffer, and wants only the descriptor.
                Err(Error::KeyInUse(0)) if is_on_device => {
                    (key, access) = (KEY_NOT_AVAILABLE, Access::empty())
                }
                outcome => outcome?,
            }
        }
        let mem_desc = match &descriptor {
            Some(descriptor) => descriptor_of(descriptor.id()),
            None if is_on_device => DEVICE_DESCRIPTOR,
            None => std::ptr::null_mut(),
        };
        let fid = fid_mr { fid: new_fid::<Region>(context), mem_desc, key };
        let key = (!access.is_empty()).then_some(key);
        // SAFETY: `out` is writable.
        unsafe {
            publish(Region { domain, key, base, counter: OnceLock::new(), _descriptor: descriptor }, fid, out)
        }
    }
}

fn check_flags(flags: u64) -> Status {
    let refused = flags & !HONOURED_FLAGS;
    if refused == 0 {
        return Ok(());
    }
    let named = REFUSED_FLAGS.iter().find(|(bit, _)| refused & bit != 0);
    let flag = named.map_or_else(|| format!("the flags {refused:#x}"), |(_, name)| (*name).to_owned());
    Err(BAD_FLAGS.because(format_args!("rsfab cannot register memory with {flag}")))
}
