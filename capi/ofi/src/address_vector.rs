//! `fid_av`. A map is a table too: its addresses are indices.

use std::ffi::{c_char, c_int, c_void};

use rsfab::completion::NO_ADDRESS;
use rsfab::path::name::Name;

use crate::abi::*;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;

pub(crate) struct AddressVector {
    pub(crate) domain: Handle<Domain>,
    pub(crate) index: usize,
}

impl Kind for AddressVector {
    type Fid = fid_av;
    const CLASS: u32 = FI_CLASS_AV;

    fn engine(&self) -> Option<&rsfab::domain::Domain> {
        Some(&self.domain.engine)
    }

    fn close(&self) -> Status {
        Ok(self
            .domain
            .engine
            .control(|state| Ok(drop(state.resources.address_vectors.remove(self.index))))?)
    }
}

static OPS: fi_ops_av = table!(fi_ops_av {
    insert: insert, insertsvc: unsupported6, insertsym: unsupported8, remove: remove, lookup: lookup,
    straddr: describe
} up to straddr);

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    fence(|| {
        // SAFETY: the domain is open and `attr` valid.
        let (domain, asked) = unsafe { (share::<Domain>(domain), *required(attr, "attr")?) };
        if !asked.name.is_null() || asked.flags & !FI_SYMMETRIC != 0 {
            return Err(UNSUPPORTED);
        }
        let index =
            domain.engine.control(|state| Ok(state.resources.address_vectors.insert(Default::default())))?;
        let fid = fid_av { fid: header::<AddressVector>(context), ops: table_pointer(&OPS) };
        // SAFETY: `attr` and `out` are writable.
        unsafe {
            if asked.type_ == FI_AV_UNSPEC {
                (*attr).type_ = FI_AV_TABLE;
            }
            publish(AddressVector { domain, index }, fid, out)
        }
    })
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    names: *const c_void,
    count: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    fence_count(|| {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(BAD_FLAGS);
        }
        // SAFETY: the handle is open, and there are `count` names.
        let (av, names) =
            unsafe { (body::<AddressVector>(av), items(names.cast::<[u8; Name::LEN]>(), count)) };
        let results = av.domain.engine.control(|state| {
            let table = &mut state.resources.address_vectors[av.index];
            Ok(names.iter().map(|name| Name::parse(name).map(|name| table.insert(name))).collect::<Vec<_>>())
        })?;
        for (position, result) in results.iter().enumerate() {
            // SAFETY: each array that is given has `count` entries.
            unsafe {
                if !addresses.is_null() {
                    addresses.add(position).write_unaligned(*result.as_ref().unwrap_or(&NO_ADDRESS));
                }
                if flags & FI_SYNC_ERR != 0 && !context.is_null() {
                    context.cast::<c_int>().add(position).write(if result.is_ok() { 0 } else { FI_EINVAL });
                }
            }
        }
        let inserted = results.iter().flatten().count();
        if let Some((position, Err(error))) = results.iter().enumerate().find(|(_, result)| result.is_err()) {
            log::warn!(
                "fi_av_insert refused {} of {count} addresses, first number {position}: {error}",
                count - inserted
            );
        }
        Ok(inserted)
    }) as c_int
}

unsafe extern "C" fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, _flags: u64) -> c_int {
    fence(|| {
        // SAFETY: the handle is open, and there are `count` addresses.
        let (av, addresses) = unsafe { (body::<AddressVector>(av), items(addresses, count)) };
        Ok(av.domain.engine.control(|state| {
            // One bad address does not keep the others in.
            addresses.iter().map(|&address| state.remove_address(av.index, address)).fold(Ok(()), Result::and)
        })?)
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, address: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    fence(|| {
        // SAFETY: the handle is open.
        let av = unsafe { body::<AddressVector>(av) };
        let name = av
            .domain
            .engine
            .control(|state| Ok(state.resources.address_vectors[av.index].get(address).copied()))?;
        // Asking is how callers find out whether an address is in use, so a miss is not printed.
        let name = name.ok_or(INVALID)?;
        // SAFETY: `out` has room for `*len` bytes.
        unsafe { copy_out(name.bytes(), out, len.replace(name.bytes().len())) };
        Ok(())
    })
}

unsafe extern "C" fn describe(
    _: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    fence_or(std::ptr::null(), || {
        // SAFETY: `name` is a whole name, and `out` has room for `*len` bytes.
        unsafe {
            let text = Name::parse(items(name.cast(), Name::LEN))
                .map_or("rsfab://invalid".to_owned(), |name| name.to_string());
            copy_text_out(text.as_bytes(), out, len.replace(text.len() + 1));
        }
        out
    })
}
