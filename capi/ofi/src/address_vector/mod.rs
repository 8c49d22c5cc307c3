//! `fid_av`. A map is a table too: its addresses are indices.

mod insert;
mod journal;
mod set;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, OnceLock};

use rsfab::api::{Address, AddressChange, AddressChanges, AddressOptions, locked};
use rsfab::error::Error;

use crate::abi::*;
use crate::domain::Domain;
use crate::event_queue::EventQueue;
use crate::naming;
use crate::object::*;
use crate::status::*;
use journal::{IfAbsent, Journal};
pub(crate) use set::AddressSet;

/// The array at `map_addr` has as many entries as the application expects, within these two bounds.
const MIN_MAPPED: usize = 1024;
const MAX_MAPPED: usize = 1 << 24;

/// The object behind a `fid_av`.
///
/// The table itself is the engine's. A named address vector also has a [`Journal`] that it shares with other processes,
/// so whoever is about to use its addresses calls [`refresh`](Self::refresh) first.
pub(crate) struct AddressVector {
    pub(crate) domain: Handle<Domain>,
    pub(crate) table: rsfab::api::AddressVector,
    journal: Option<Mutex<Journal>>,
    /// `map_addr` points here. It holds the address of each entry, in the order of insertion.
    _mapped: Box<[Address]>,
    is_read_only: bool,
    /// The vector was opened with `FI_AV_USER_ID`, so ids are set by a call of their own and not by insertions.
    shows_only_user_ids: bool,
    /// The vector was opened with `FI_EVENT`, so insertions report to `events`.
    is_asynchronous: bool,
    events: OnceLock<Handle<EventQueue>>,
}

impl FidClass for AddressVector {
    type Fid = fid_av;
    const CLASS: u32 = FI_CLASS_AV;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
    }

    fn close(&self) -> Status {
        Ok(self.table.close()?)
    }

    fn bind(&self, other: AnyHandle, _flags: u64) -> Status {
        let bound = other.get::<EventQueue>().and_then(|events| self.events.set(events).ok());
        bound.ok_or_else(|| INVALID.because("an address vector binds to one event queue"))
    }
}

fn journal_failure(source: std::io::Error) -> Errno {
    Error::System { action: "use a named address vector's file in /dev/shm".into(), source }.into()
}

impl AddressVector {
    pub(crate) fn is_named(&self) -> bool {
        self.journal.is_some()
    }

    fn journal(&self) -> Option<MutexGuard<'_, Journal>> {
        Some(locked(self.journal.as_ref()?))
    }

    /// Changes this process's table, and returns for each change the address that it has inserted or removed.
    fn apply_locally(&self, changes: &[AddressChange]) -> Status<Vec<Result<Address, Error>>> {
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.table.apply(changes)?)
    }

    fn replay(&self, journal: &mut Journal) -> Status<Vec<Result<Address, Error>>> {
        self.apply_locally(&journal.replay().map_err(journal_failure)?)
    }

    /// Takes in what other processes have changed.
    #[inline]
    pub(crate) fn refresh(&self) -> Status {
        self.journal().map_or(Ok(()), |mut journal| self.replay(&mut journal).map(drop))
    }

    /// Returns a reader of the journal, if there is one. With it the engine can name a sender that another process has
    /// inserted since the last [`Self::refresh`].
    pub(crate) fn change_reader(&self) -> Option<AddressChanges> {
        Some(Box::new(self.journal()?.change_reader()))
    }

    /// Makes changes as [`Self::apply_locally`] does, and for a named vector records them for the other processes.
    fn apply_everywhere(&self, changes: &[AddressChange]) -> Status<Vec<Result<Address, Error>>> {
        let Some(mut journal) = self.journal() else { return self.apply_locally(changes) };
        if self.is_read_only {
            return Err(Errno(FI_EACCES).because("the address vector was opened with FI_READ"));
        }
        journal.begin_changes().map_err(journal_failure)?;
        let appended =
            self.replay(&mut journal).and_then(|_| journal.append(changes).map_err(journal_failure));
        let outcomes = appended.and_then(|()| self.replay(&mut journal));
        journal.end_changes().map_err(journal_failure).and(outcomes)
    }

    /// Returns the table, with what other processes have changed.
    fn refreshed_table(&self) -> Status<&rsfab::api::AddressVector> {
        self.refresh()?;
        Ok(&self.table)
    }
}

/// `fi_ops_av` as of API 1.20, which the installed headers may be older than.
#[repr(C)]
struct Ops {
    size: usize,
    insert: insert::Names,
    insertsvc: insert::Service,
    insertsym: insert::Symmetric,
    remove: unsafe extern "C" fn(*mut fid_av, *mut fi_addr_t, usize, u64) -> c_int,
    lookup: unsafe extern "C" fn(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int,
    straddr: unsafe extern "C" fn(*mut fid_av, *const c_void, *mut c_char, *mut usize) -> *const c_char,
    av_set:
        unsafe extern "C" fn(*mut fid_av, *mut fi_av_set_attr, *mut *mut fid_av_set, *mut c_void) -> c_int,
    insert_auth_key: extern "C" fn(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64) -> c_int,
    lookup_auth_key: extern "C" fn(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int,
    set_user_id: unsafe extern "C" fn(*mut fid_av, fi_addr_t, fi_addr_t, u64) -> c_int,
}

const _: () = assert!(offset_of!(Ops, av_set) == offset_of!(fi_ops_av, av_set));

static OPS: Ops = Ops {
    size: size_of::<Ops>(),
    insert: insert::names,
    insertsvc: insert::service,
    insertsym: insert::symmetric,
    remove,
    lookup,
    straddr: describe,
    av_set: set::open,
    insert_auth_key: unsupported5,
    lookup_auth_key: unsupported4,
    set_user_id,
};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, `attr` is valid and writable, and so is `out`.
    guard(|| unsafe {
        let domain = clone_handle::<Domain>(domain);
        let asked = *required(attr, "attr")?;
        let is_read_only = asked.flags & FI_READ != 0;
        let name = asked.name.as_ref().map(|name| CStr::from_ptr(name));
        if asked.flags & !(FI_SYMMETRIC | FI_EVENT | FI_READ | FI_AV_USER_ID) != 0 {
            return Err(UNSUPPORTED);
        } else if is_read_only && name.is_none() || !(0..32).contains(&asked.rx_ctx_bits) {
            return Err(
                INVALID.because("an address vector needs a name for FI_READ, and fewer than 32 rx_ctx_bits")
            );
        }
        let if_absent = if is_read_only { IfAbsent::Fail } else { IfAbsent::Create };
        let journal = match name.map(|name| Journal::open(name.to_bytes(), if_absent)).transpose() {
            // Opening is how MVAPICH finds out whether there is one, so a miss is not printed.
            Err(error) if is_read_only && error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Errno(FI_ENOENT));
            }
            opened => opened.map_err(journal_failure)?,
        };
        let needs_map = journal.is_some() && asked.map_addr.is_null();
        let mapped_len = if needs_map { asked.count.clamp(MIN_MAPPED, MAX_MAPPED) } else { 0 };
        let mut mapped: Box<[Address]> = (0..mapped_len as Address).collect();
        let shows_only_user_ids = asked.flags & FI_AV_USER_ID != 0;
        let options = AddressOptions { context_bits: asked.rx_ctx_bits as u32, shows_only_user_ids };
        let table = rsfab::api::AddressVector::open(&domain.engine, options)?;
        if needs_map {
            (*attr).map_addr = mapped.as_mut_ptr().cast();
        }
        if asked.type_ == FI_AV_UNSPEC {
            (*attr).type_ = FI_AV_TABLE;
        }
        let vector = AddressVector {
            domain,
            table,
            journal: journal.map(Mutex::new),
            _mapped: mapped,
            is_read_only,
            shows_only_user_ids,
            is_asynchronous: asked.flags & FI_EVENT != 0,
            events: OnceLock::new(),
        };
        publish(
            vector,
            fid_av { fid: new_fid::<AddressVector>(context), ops: table_pointer(&OPS).cast() },
            out,
        )
    })
}

unsafe extern "C" fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, _flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let av = unsafe { body::<AddressVector>(av) };
        // SAFETY: there are `count` addresses.
        let addresses = unsafe { items(addresses, count) };
        // A bad address does not keep the others from being removed. `Address::MAX` would read as an insertion in a
        // journal, so it becomes another address that is just as bad.
        let changes: Vec<AddressChange> =
            addresses.iter().map(|&address| AddressChange::Remove(address.min(Address::MAX - 1))).collect();
        Ok(av.apply_everywhere(&changes)?.into_iter().try_for_each(|outcome| outcome.map(drop))?)
    })
}

unsafe extern "C" fn set_user_id(av: *mut fid_av, address: fi_addr_t, id: fi_addr_t, flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let av = unsafe { body::<AddressVector>(av) };
        if flags != 0 {
            return Err(BAD_FLAGS.because("fi_av_set_user_id takes no flags"));
        } else if !av.shows_only_user_ids {
            return Err(
                INVALID.because("fi_av_set_user_id needs an address vector opened with FI_AV_USER_ID")
            );
        }
        Ok(av.refreshed_table()?.set_user_ids(&[(address, id)])?)
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, address: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    guard(|| unsafe {
        let name = body::<AddressVector>(av).refreshed_table()?.lookup(address)?;
        // Asking is how callers find out whether an address is in use, so a miss is not printed.
        let name = naming::bytes_of(&name.ok_or(INVALID)?);
        copy_out(&name, out, len.replace(name.len()));
        Ok(())
    })
}

unsafe extern "C" fn describe(
    av: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    catch_panic(std::ptr::null(), || {
        // SAFETY: `name` is a whole name, and `out` has room for `*len` bytes.
        unsafe {
            let text = naming::read_name(name, body::<AddressVector>(av).domain.address_format)
                .name
                .map_or("rsfab://invalid".to_owned(), |name| name.to_string());
            copy_text_out(text.as_bytes(), out, len.replace(text.len() + 1));
        }
        out
    })
}
