//! `fid_av_set`: the members of a collective group, in order.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use rsfab::api::{Address, NO_ADDRESS, locked};

use super::AddressVector;
use crate::abi::*;
use crate::object::*;
use crate::status::*;

/// The object behind a `fid_av_set`. The application edits it, and `fi_join_collective` copies its members as ranks.
pub(crate) struct AddressSet {
    pub(crate) vector: Handle<AddressVector>,
    members: Mutex<Vec<Address>>,
}

impl FidClass for AddressSet {
    type Fid = fid_av_set;
    const CLASS: u32 = FI_CLASS_AV_SET;

    fn is_in_own_process(&self) -> bool {
        self.vector.is_in_own_process()
    }
}

impl AddressSet {
    pub(crate) fn members(&self) -> MutexGuard<'_, Vec<Address>> {
        locked(&self.members)
    }
}

static OPS: fi_ops_av_set = table!(fi_ops_av_set {
    set_union: unite, intersect: intersect, diff: subtract, insert: insert, remove: remove, addr: address
} up to addr);

pub(super) unsafe extern "C" fn open(
    av: *mut fid_av,
    attr: *mut fi_av_set_attr,
    out: *mut *mut fid_av_set,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the vector is open.
        let vector = unsafe { clone_handle::<AddressVector>(av) };
        // SAFETY: `attr` is null or valid.
        let attr = unsafe { required(attr, "attr") }?;
        if attr.comm_key_size != 0 {
            return Err(UNSUPPORTED);
        }
        let is_member = |address: &Address| {
            attr.flags & FI_UNIVERSE != 0
                || attr.end_addr != NO_ADDRESS
                    && (attr.start_addr..=attr.end_addr).contains(address)
                    && (address - attr.start_addr).is_multiple_of(attr.stride)
        };
        let members: Vec<Address> =
            vector.refreshed_table()?.addresses()?.into_iter().filter(is_member).collect();
        let fid = fid_av_set { fid: new_fid::<AddressSet>(context), ops: table_pointer(&OPS) };
        // SAFETY: `out` is writable.
        unsafe { publish(AddressSet { vector, members: members.into() }, fid, out) }
    })
}

/// Calls `change` with the members of `set`, and a copy of those of `other`, which may be the same set.
///
/// # Safety
/// Both are open.
unsafe fn combine(
    set: *mut fid_av_set,
    other: *const fid_av_set,
    change: impl FnOnce(&mut Vec<Address>, Vec<Address>),
) -> c_int {
    guard(|| {
        // SAFETY: passed on from the caller.
        let set = unsafe { body::<AddressSet>(set) };
        // SAFETY: as above.
        let other = unsafe { body::<AddressSet>(other.cast_mut()) };
        if !Handle::ptr_eq(&set.vector, &other.vector) {
            return Err(INVALID.because("the two sets belong to different address vectors"));
        }
        let theirs = other.members().clone();
        change(&mut set.members(), theirs);
        Ok(())
    })
}

unsafe extern "C" fn unite(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: both are open.
    unsafe {
        combine(set, other, |ours, theirs| {
            let known: HashSet<Address> = ours.iter().copied().collect();
            ours.extend(theirs.into_iter().filter(|address| !known.contains(address)));
        })
    }
}

unsafe extern "C" fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: both are open.
    unsafe {
        combine(set, other, |ours, theirs| {
            let theirs: HashSet<Address> = theirs.into_iter().collect();
            ours.retain(|address| theirs.contains(address));
        })
    }
}

unsafe extern "C" fn subtract(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: both are open.
    unsafe {
        combine(set, other, |ours, theirs| {
            let theirs: HashSet<Address> = theirs.into_iter().collect();
            ours.retain(|address| !theirs.contains(address));
        })
    }
}

unsafe extern "C" fn insert(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
    guard(|| {
        // SAFETY: the set is open.
        let mut members = unsafe { body::<AddressSet>(set) }.members();
        if members.contains(&address) {
            return Err(INVALID.because(format_args!("address {address} is in the set already")));
        }
        members.push(address);
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
    guard(|| {
        // SAFETY: the set is open.
        let mut members = unsafe { body::<AddressSet>(set) }.members();
        let position = members.iter().position(|&member| member == address);
        members.remove(
            position.ok_or_else(|| INVALID.because(format_args!("address {address} is not in the set")))?,
        );
        Ok(())
    })
}

/// A join needs no parent group, so this only has to differ from every group's address.
unsafe extern "C" fn address(set: *mut fid_av_set, out: *mut fi_addr_t) -> c_int {
    // SAFETY: `out` is writable.
    unsafe { out.write(set as fi_addr_t) };
    0
}
