//! `fid_mr`. Registering pins nothing: a region only says what peers may touch.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::sys::buffer::Buffer;

use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::endpoint::local::Local::Vector;
use crate::object::*;
use crate::status::*;

pub(crate) struct Region {
    domain: Handle<Domain>,
    /// `None` without remote access, so that such regions need no distinct keys.
    key: Option<u64>,
    base: u64,
    counter: OnceLock<Handle<Counter>>,
}

impl Kind for Region {
    type Fid = fid_mr;
    const CLASS: u32 = FI_CLASS_MR;

    fn engine(&self) -> Option<&rsfab::domain::Domain> {
        Some(&self.domain.engine)
    }

    fn close(&self) -> Status {
        let Some(key) = self.key else { return Ok(()) };
        Ok(self.domain.engine.control(|state| {
            state.remove_region(key);
            Ok(())
        })?)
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
        Ok(self.domain.engine.control(|state| {
            if let Some(key) = self.key {
                state.count_writes(key, counter.counts.clone());
            }
            Ok(())
        })?)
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

unsafe extern "C" fn register_attr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: these fields are in every release's structure, and are the arguments of the vector form.
    unsafe {
        if attr.is_null() {
            return -INVALID.0;
        }
        let pieces = attr.byte_add(RSFAB_MR_IOV_OFFSET as usize).cast::<*const iovec>().read();
        let (count, access, offset) = ((*attr).iov_count, (*attr).access, (*attr).offset);
        register_vector(
            domain,
            pieces,
            count,
            access,
            offset,
            (*attr).requested_key,
            flags,
            out,
            (*attr).context,
        )
    }
}

unsafe extern "C" fn register_vector(
    domain: *mut fid,
    pieces: *const iovec,
    count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    _flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
    fence(|| {
        // SAFETY: the domain is open, and the application keeps the memory until it closes the region.
        let (domain, memory, first): (_, Buffer, _) = unsafe {
            (share::<Domain>(domain.cast()), Vector(pieces, count).lend(1)?, items(pieces, count).first())
        };
        let has_mode = |bit| domain.mr_mode == MR_BASIC || domain.mr_mode & bit != 0;
        let key = if has_mode(FI_MR_PROV_KEY) { NEXT_KEY.fetch_add(1, Relaxed) } else { requested_key };
        let base = first.filter(|_| has_mode(FI_MR_VIRT_ADDR)).map_or(0, |piece| piece.iov_base as u64);
        let access = engine_flags(access, FI_REMOTE_READ | FI_REMOTE_WRITE);
        if !access.is_empty() {
            let region = rsfab::endpoint::Region::new(memory, base, access, has_mode(FI_MR_ALLOCATED));
            domain.engine.control(|state| state.resources.regions.insert(key, region))?;
        }
        let fid = fid_mr { fid: header::<Region>(context), mem_desc: std::ptr::null_mut(), key };
        // SAFETY: `out` is writable.
        unsafe {
            publish(
                Region { domain, key: (!access.is_empty()).then_some(key), base, counter: OnceLock::new() },
                fid,
                out,
            )
        }
    })
}
