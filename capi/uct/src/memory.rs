//! The memory domain, which registers memory for all the interfaces that are opened on it.
//!
//! Registering only makes a key. Pages are pinned when RDMA first needs them, and as the engine's cache sees fit.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null;
use std::sync::Mutex;

use hashbrown::HashMap;
use rsfab::api::{Buffer, Lifetime, Registry};
use rsfab::settings::Settings;

use crate::abi::*;
use crate::component;
use crate::device::Device;
use crate::interface::{Interface, guard};
use crate::operations::complete;
use crate::ucx::ucx;

/// It takes a lock and two allocations.
const REGISTRATION_SECONDS: f64 = 100e-9;

/// rsfab's `uct_md_t`. Any thread may use it.
#[repr(C)]
pub(crate) struct MemoryDomain {
    base: Md,
    ops: MdOps,
    pub settings: &'static Settings,
    pub devices: Vec<Device>,
    pub registry: Registry,
    /// It has the interface of each worker that has opened [`Device::Network`].
    pub networks: Mutex<HashMap<*mut c_void, *const Interface>>,
}

impl MemoryDomain {
    /// # Safety
    /// `md` came from [`open`], and stays open for `'a`.
    pub(crate) unsafe fn of<'a>(md: *mut Md) -> &'a Self {
        // SAFETY: the base comes first.
        unsafe { &*md.cast() }
    }
}

fn operations() -> MdOps {
    let (version, unsupported) = (ucx().version, ucx().return_unsupported);
    MdOps {
        close,
        query,
        mem_alloc: unsupported,
        mem_free: unsupported,
        mem_advise: unsupported,
        mem_reg: if version >= since::MD_V2 {
            register as AnyFunction
        } else {
            register_with_flags as AnyFunction
        },
        mem_dereg: deregister,
        mem_query: unsupported,
        mkey_pack: if version >= since::MKEY_PACK_RANGE {
            pack_key_of_range as AnyFunction
        } else {
            pack_key as AnyFunction
        },
        others: [unsupported; _],
    }
}

pub(crate) unsafe extern "C" fn open(
    component: *mut c_void,
    _: *const c_char,
    _: *const c_void,
    opened: *mut *mut Md,
) -> Status {
    guard(|| {
        let Some(settings) = component::settings() else { return Ok(INVALID_PARAM) };
        let md = Box::into_raw(Box::new(MemoryDomain {
            base: Md { ops: null(), component },
            ops: operations(),
            settings,
            devices: Device::all_of(settings),
            registry: Registry::new()?,
            networks: Mutex::default(),
        }));
        // SAFETY: the domain was just made, and UCX gives room for the handle.
        unsafe {
            (*md).base.ops = &raw const (*md).ops;
            opened.write(md.cast());
        }
        Ok(OK)
    })
}

unsafe extern "C" fn close(md: *mut Md) {
    // SAFETY: it came from `open`.
    drop(unsafe { Box::from_raw(md.cast::<MemoryDomain>()) });
}

/// No local buffer needs registering, so the flags leave out `UCT_MD_FLAG_NEED_MEMH`.
unsafe extern "C" fn query(_: *mut Md, attributes: *mut c_void) -> Status {
    let version = ucx().version;
    let mut flags = MD_FLAG_REG | MD_FLAG_NEED_RKEY | MD_FLAG_INVALIDATE;
    if version >= since::INVALIDATE_RMA {
        flags |= MD_FLAG_INVALIDATE_RMA;
    }
    let reg_cost = LinearFunc { c: REGISTRATION_SECONDS, m: 0. };
    let (max_reg, rkey_packed_size, local_cpus) = (usize::MAX, size_of::<Rkey>(), [u64::MAX; _]);
    if version < since::MD_V2 {
        let cap = MdCaps {
            max_reg,
            flags,
            reg_mem_types: HOST_MEMORY,
            access_mem_types: HOST_MEMORY,
            ..MdCaps::default()
        };
        let all = MdAttr { cap, reg_cost, rkey_packed_size, local_cpus, ..MdAttr::default() };
        // SAFETY: this is the structure that the version passes.
        unsafe { attributes.cast::<MdAttr>().write(all) };
        return OK;
    }
    // SAFETY: the structure is the start, the version's masks and the end, of which only that version's fields are set.
    unsafe {
        let start = attributes.cast::<MdAttrStart>();
        ((*start).max_alloc, (*start).max_reg, (*start).flags) = (0, max_reg, flags);
        let mut mask = start.add(1).cast::<u64>();
        for types in version.memory_types() {
            let has_host = matches!(types, MemoryTypes::Reg | MemoryTypes::Cache | MemoryTypes::Access);
            mask.write(if has_host { HOST_MEMORY } else { 0 });
            mask = mask.add(1);
        }
        let end = mask.cast::<MdAttrEnd>();
        ((*end).reg_cost, (*end).rkey_packed_size) = (reg_cost, rkey_packed_size);
        ((*end).local_cpus, (*end).exported_mkey_packed_size) = (local_cpus, 0);
        if version >= since::REG_ALIGNMENT {
            (*end).reg_alignment = 1;
        }
        if version >= since::REQUIRED_MEM_FLAGS {
            (*end).required_mem_flags = 0;
        }
    }
    OK
}

unsafe extern "C" fn register(
    md: *mut Md,
    start: *mut u8,
    len: usize,
    params: &RegParams,
    key: *mut Rkey,
) -> Status {
    let flags = if params.field_mask & MD_MEM_REG_FIELD_FLAGS != 0 { params.flags } else { 0 };
    // SAFETY: the arguments are passed on.
    unsafe { register_with_flags(md, start, len, flags as c_uint, key) }
}

/// Tells `ucp_mem_map` from the registration of a message's buffer.
fn lifetime_for(flags: u64) -> Lifetime {
    // Only the former asks for atomics, if the program uses any. A rendezvous asks for errors to be hidden.
    let is_mapped = flags & MD_MEM_ACCESS_REMOTE_ATOMIC != 0
        || flags & (MD_MEM_ACCESS_REMOTE_GET | MD_MEM_FLAG_HIDE_ERRORS) == MD_MEM_ACCESS_REMOTE_GET;
    if is_mapped { Lifetime::Lasting } else { Lifetime::OneMessage }
}

/// Peers may read and write whatever the flags say. UCX's own transports ignore them too, so older versions of UCP
/// reuse a registration without looking at them.
unsafe extern "C" fn register_with_flags(
    md: *mut Md,
    start: *mut u8,
    len: usize,
    flags: c_uint,
    key: *mut Rkey,
) -> Status {
    let lifetime = lifetime_for(flags.into());
    // SAFETY: the domain is open, there is room for the handle, and the memory is lent until it is deregistered.
    guard(|| unsafe {
        key.write(MemoryDomain::of(md).registry.register(Buffer::lent(start, len), lifetime));
        Ok(OK)
    })
}

/// Every deregistration ends the peers' access, so one that invalidates differs only in its completion.
unsafe extern "C" fn deregister(md: *mut Md, params: &DeregParams) -> Status {
    // SAFETY: the domain is open, and with that flag the completion is set.
    guard(|| unsafe {
        MemoryDomain::of(md).registry.deregister(params.memh);
        if params.field_mask & MD_MEM_DEREG_FIELD_FLAGS != 0
            && params.flags & MD_MEM_DEREG_FLAG_INVALIDATE != 0
        {
            complete(params.comp, OK);
        }
        Ok(OK)
    })
}

unsafe extern "C" fn pack_key(_: *mut Md, key: Rkey, _params: *const c_void, room: *mut [u8; 8]) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.write(key.to_le_bytes()) };
    OK
}

unsafe extern "C" fn pack_key_of_range(
    md: *mut Md,
    key: Rkey,
    _start: *const u8,
    _len: usize,
    params: *const c_void,
    room: *mut [u8; 8],
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe { pack_key(md, key, params, room) }
}

/// Returns the component's `rkey_unpack`.
pub(crate) fn key_unpacker(version: Version) -> AnyFunction {
    if version >= since::RKEY_UNPACK_PARAMS {
        unpack_key_with_params as AnyFunction
    } else {
        unpack_key as AnyFunction
    }
}

unsafe extern "C" fn unpack_key(
    _: *mut c_void,
    packed: &[u8; 8],
    key: *mut Rkey,
    handle: *mut *const c_void,
) -> Status {
    // SAFETY: UCX gives room for both.
    unsafe {
        key.write(Rkey::from_le_bytes(*packed));
        handle.write(null());
    }
    OK
}

unsafe extern "C" fn unpack_key_with_params(
    component: *mut c_void,
    packed: &[u8; 8],
    _params: *const c_void,
    key: *mut Rkey,
    handle: *mut *const c_void,
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe { unpack_key(component, packed, key, handle) }
}

pub(crate) unsafe extern "C" fn compare_keys(
    _: *mut c_void,
    one: Rkey,
    other: Rkey,
    _params: *const c_void,
    order: *mut c_int,
) -> Status {
    // SAFETY: UCX gives room for the result.
    unsafe { order.write(one.cmp(&other) as c_int) };
    OK
}
