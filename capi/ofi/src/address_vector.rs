//! `fid_av`. A map is a table too: its addresses are indices.

use std::ffi::{c_char, c_int, c_void};

use rsfab::completion::NO_ADDRESS;
use rsfab::error::Error;
use rsfab::path::name::Name;

use crate::abi::*;
use crate::domain::Domain;
use crate::naming::{self, SOCKET_FORMATS};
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
        self.domain.engine.control(|state| Ok(state.resources.address_vectors.remove(self.index)))?;
        Ok(())
    }
}

static OPS: fi_ops_av = table!(fi_ops_av {
    insert: insert, insertsvc: insert_service, insertsym: unsupported8, remove: remove, lookup: lookup,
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
    // SAFETY: the handle is open, and there are `count` names and as many places for results.
    fence_count(|| unsafe {
        let (av, mut next) = (body::<AddressVector>(av), names);
        let names = (0..count).map(|_| {
            let (name, len) = naming::read_name(next, av.domain.address_format);
            next = next.wrapping_byte_add(len);
            name
        });
        av.insert(names, addresses, flags, context)
    }) as c_int
}

unsafe extern "C" fn insert_service(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    address: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, the strings are null or valid, and there is a place for one result.
    fence_count(|| unsafe {
        let av = body::<AddressVector>(av);
        if !SOCKET_FORMATS.contains(&av.domain.address_format) {
            return Err(INVALID.because("fi_av_insertsvc needs a domain with a socket address format"));
        }
        let found =
            naming::resolve(text(node).as_deref(), text(service).as_deref(), av.domain.address_format);
        av.insert(
            [found.map_err(Error::Invalid).and_then(naming::name_of_socket)].into_iter(),
            address,
            flags,
            context,
        )
    }) as c_int
}

impl AddressVector {
    /// # Safety
    /// `addresses`, and `context` under `FI_SYNC_ERR`, are null or have a place for each name.
    unsafe fn insert(
        &self,
        names: impl Iterator<Item = Result<Name, Error>>,
        addresses: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Status<usize> {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(BAD_FLAGS);
        }
        let results = self.domain.engine.control(|state| {
            let table = &mut state.resources.address_vectors[self.index];
            Ok(names.map(|name| name.map(|name| table.insert(name))).collect::<Vec<_>>())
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
        let (count, inserted) = (results.len(), results.iter().flatten().count());
        if let Some((position, Err(error))) = results.iter().enumerate().find(|(_, result)| result.is_err()) {
            log::warn!(
                "fi_av_insert refused {} of {count} addresses, first number {position}: {error}",
                count - inserted
            );
        }
        Ok(inserted)
    }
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
        let name = naming::bytes_of(&name.ok_or(INVALID)?);
        // SAFETY: `out` has room for `*len` bytes.
        unsafe { copy_out(&name, out, len.replace(name.len())) };
        Ok(())
    })
}

unsafe extern "C" fn describe(
    av: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    fence_or(std::ptr::null(), || {
        // SAFETY: `name` is a whole name, and `out` has room for `*len` bytes.
        unsafe {
            let text = naming::read_name(name, body::<AddressVector>(av).domain.address_format)
                .0
                .map_or("rsfab://invalid".to_owned(), |name| name.to_string());
            copy_text_out(text.as_bytes(), out, len.replace(text.len() + 1));
        }
        out
    })
}
