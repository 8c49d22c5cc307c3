//! The calls of libibverbs, found at first use so that a host needs the library only for RDMA.
//!
//! Each function asks of its caller what its manual page does. All but [`ibv_get_device_list`] and those about
//! forks take objects that only a loaded library can have made.
#![allow(clippy::missing_safety_doc)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::{offset_of, transmute};
use std::sync::LazyLock;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::abi::*;

static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(Library::load);

/// The open libibverbs. It is never closed, since its drivers register themselves in it for good.
#[derive(Clone, Copy)]
struct Handle(*mut c_void);

impl Handle {
    /// Loads the library, or takes the copy that the application has loaded under the same name.
    fn open() -> Result<Self, String> {
        // SAFETY: the library's constructors are safe to run.
        let library = unsafe { unix::Library::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_LOCAL) };
        library.map(|library| Self(library.into_raw())).map_err(|error| error.to_string())
    }

    /// Finds one version of a function, which libloading cannot do. The version matters because most names also exist
    /// in version 1.0, with other structures.
    fn find(self, name: &str, version: &CStr) -> Result<*mut c_void, String> {
        let terminated = format!("{name}\0");
        // SAFETY: the library is open, and both strings end with a NUL.
        let function = unsafe { libc::dlvsym(self.0, terminated.as_ptr().cast(), version.as_ptr()) };
        if function.is_null() {
            return Err(format!("libibverbs.so.1 has no {name}@{}", version.to_string_lossy()));
        }
        Ok(function)
    }
}

/// Declares the exported functions, and has the compiler hold each signature to the header's.
macro_rules! exports {
    (
        as_they_are { $($version:literal fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)* }
        wrapped_below { $($inner_version:literal $inner:ident: $inner_type:ty;)* }
        in_newer_releases { $($newer_version:literal $newer:ident: $newer_type:ty;)* }
    ) => {
        struct Library {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
            $($inner: $inner_type,)*
            $($newer: Option<$newer_type>,)*
        }

        // An unused constant is type-checked, but links nothing.
        const _: Library = Library { $($name: declared::$name,)* $($inner: declared::$inner,)* $($newer: Some(declared::$newer),)* };

        impl Library {
            fn load() -> Result<Self, String> {
                let handle = Handle::open()?;
                // SAFETY: each field has the type that the header gives its function.
                unsafe {
                    Ok(Self {
                        $($name: transmute::<*mut c_void, unsafe extern "C" fn($($type),*) $(-> $result)?>(
                            handle.find(stringify!($name), $version)?
                        ),)*
                        $($inner: transmute::<*mut c_void, $inner_type>(handle.find(stringify!($inner), $inner_version)?),)*
                        $($newer: handle.find(stringify!($newer), $newer_version).ok()
                            .map(|function| transmute::<*mut c_void, $newer_type>(function)),)*
                    })
                }
            }
        }

        $(pub(super) unsafe fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: passed on from the caller.
            unsafe { (loaded().$name)($($argument),*) }
        })*
    };
}

exports! {
    as_they_are {
        c"IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
        c"IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_async_event(event: *mut ibv_async_event);
        c"IBVERBS_1.1" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint);
        c"IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
        c"IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_ah(domain: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah;
        c"IBVERBS_1.1" fn ibv_create_cq(
            context: *mut ibv_context, depth: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int
        ) -> *mut ibv_cq;
        c"IBVERBS_1.1" fn ibv_create_qp(domain: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp;
        c"IBVERBS_1.1" fn ibv_create_srq(domain: *mut ibv_pd, wanted: *mut ibv_srq_init_attr) -> *mut ibv_srq;
        c"IBVERBS_1.1" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
        c"IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_ah(handle: *mut ibv_ah) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;
        c"IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device);
        c"IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_cq_event(
            channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, user: *mut *mut c_void
        ) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
        c"IBVERBS_1.1" fn ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
        c"IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char;
        c"IBVERBS_1.8" fn ibv_reg_mr_iova2(
            domain: *mut ibv_pd, start: *mut c_void, len: usize, address: u64, access: c_uint
        ) -> *mut ibv_mr;
    }
    wrapped_below {
        c"IBVERBS_1.1" ibv_fork_init: unsafe extern "C" fn() -> c_int;
        c"IBVERBS_1.1" ibv_get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device;
        c"IBVERBS_1.1" ibv_query_port: unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    }
    in_newer_releases {
        c"IBVERBS_1.11" _ibv_query_gid_table:
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        c"IBVERBS_1.12" ibv_reg_dmabuf_mr: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        c"IBVERBS_1.13" ibv_is_fork_initialized: unsafe extern "C" fn() -> ibv_fork_status::Type;
    }
}

fn loaded() -> &'static Library {
    LIBRARY.as_ref().expect("only a loaded libibverbs makes objects")
}

/// Fails with the dynamic linker's reason if the library cannot be loaded.
pub(super) fn ibv_get_device_list(count: &mut c_int) -> io::Result<*mut *mut ibv_device> {
    let library = LIBRARY.as_ref().map_err(|reason| io::Error::other(reason.as_str()))?;
    // SAFETY: the count is writable.
    Ok(unsafe { (library.ibv_get_device_list)(count) })
}

/// Returns whether libibverbs guards pinned pages against a fork. A library that cannot tell is taken not to.
pub(super) fn ibv_is_fork_initialized() -> ibv_fork_status::Type {
    let ask = LIBRARY.as_ref().ok().and_then(|library| library.ibv_is_fork_initialized);
    // SAFETY: the function has no preconditions.
    ask.map_or(ibv_fork_status::IBV_FORK_DISABLED, |ask| unsafe { ask() })
}

/// Asks libibverbs to guard pinned pages against a fork, and returns 0 if it does.
pub(super) fn ibv_fork_init() -> c_int {
    // SAFETY: the function has no preconditions.
    LIBRARY.as_ref().map_or(libc::ENOSYS, |library| unsafe { (library.ibv_fork_init)() })
}

pub(super) unsafe fn ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
) -> isize {
    let Some(query) = loaded()._ibv_query_gid_table else { return -libc::EOPNOTSUPP as isize };
    // SAFETY: passed on from the caller.
    unsafe { query(context, entries, room, 0, size_of::<ibv_gid_entry>()) }
}

/// Returns `None` if the library is too old to have the call.
pub(super) unsafe fn ibv_reg_dmabuf_mr(
    domain: *mut ibv_pd,
    offset: u64,
    len: usize,
    address: u64,
    dmabuf: c_int,
    access: c_int,
) -> Option<*mut ibv_mr> {
    // SAFETY: passed on from the caller.
    loaded()
        .ibv_reg_dmabuf_mr
        .map(|register| unsafe { register(domain, offset, len, address, dmabuf, access) })
}

/// Queries a port as the header's inline function does, since the exported one fills only the oldest fields, which lack
/// `flags`. `attributes` must be zeroed.
pub(super) unsafe fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: an extended context ends a `verbs_context` of `sz` bytes, which grows at its start.
    unsafe {
        if (*context).abi_compat.addr() == usize::MAX {
            let whole = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
            let needed = size_of::<verbs_context>() - offset_of!(verbs_context, query_port);
            if (*whole).sz >= needed
                && let Some(query) = (*whole).query_port
            {
                return query(context, port, attributes, size_of::<ibv_port_attr>());
            }
        }
        (loaded().ibv_query_port)(context, port, attributes.cast())
    }
}

/// Declares the functions that are inline in the header, and call the driver through the context's table.
macro_rules! driver_calls {
    ($($slot:ident as fn $name:ident($object:ident: $kind:ty, $($argument:ident: $type:ty),*);)*) => {$(
        #[inline(always)]
        pub(super) unsafe fn $name($object: *mut $kind, $($argument: $type),*) -> c_int {
            // SAFETY: passed on from the caller. libibverbs fills each slot that a driver leaves out with a refusal.
            unsafe { (*(*$object).context).ops.$slot.unwrap_unchecked()($object, $($argument),*) }
        }
    )*};
}

driver_calls! {
    poll_cq as fn ibv_poll_cq(queue: ibv_cq, room: c_int, completions: *mut ibv_wc);
    req_notify_cq as fn ibv_req_notify_cq(queue: ibv_cq, solicited_only: c_int);
    post_send as fn ibv_post_send(pair: ibv_qp, first: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr);
    post_recv as fn ibv_post_recv(pair: ibv_qp, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr);
    post_srq_recv as fn ibv_post_srq_recv(queue: ibv_srq, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr);
}
