//! Atomics on one integer of 32 or 64 bits, which the target applies with its processor's own.

use std::ffi::c_uint;
use std::ptr::null_mut;

use rsfab::api::{Arithmetic, Buffer, Datatype, Flags, Op, RemoteAddress, Span, Update};
use rsfab::error::catch_panic;

use crate::abi::*;
use crate::endpoint::{Endpoint, shared};
use crate::operations::{Kind, untracked};

/// An integer that UCT has atomics for.
pub(crate) trait Operand: Copy {
    const DATATYPE: Datatype;
}

impl Operand for u32 {
    const DATATYPE: Datatype = Datatype::Uint32;
}

impl Operand for u64 {
    const DATATYPE: Datatype = Datatype::Uint64;
}

/// Starts an atomic, which fetches unless `result` is null.
///
/// # Safety
/// `handle` is open. `result` is null or lent until the operation ends, and `completion` is null or counts that.
#[inline(always)]
unsafe fn start<T: Operand>(
    handle: *const Endpoint,
    op: Op,
    inputs: &[T],
    remote: RemoteAddress,
    result: *mut T,
    completion: *mut Completion,
) -> Status {
    // SAFETY: passed on from the caller. An integer has no padding.
    catch_panic(IO_ERROR, || unsafe {
        let endpoint = shared(handle);
        let (operations, fetches) = (&endpoint.interface().operations, !result.is_null());
        let update = Update {
            remote,
            arithmetic: Arithmetic { datatype: T::DATATYPE, op },
            inputs: Span::new(inputs.as_ptr().cast(), size_of_val(inputs)),
            result: if fetches { Buffer::lent(result.cast(), size_of::<T>()) } else { Buffer::EMPTY },
        };
        let info = if fetches { operations.next(Flags::ATOMIC) } else { untracked(&endpoint, Flags::ATOMIC) };
        match endpoint.start(|port| port.update(&endpoint.to, info, update)) {
            Ok(()) if fetches => {
                operations.insert(&endpoint, completion, Kind::Transfer);
                INPROGRESS
            }
            Ok(()) => OK,
            Err(status) => status,
        }
    })
}

pub(crate) unsafe extern "C" fn fetch<T: Operand>(
    handle: *const Endpoint,
    op: c_uint,
    value: T,
    result: *mut T,
    address: u64,
    key: Rkey,
    completion: *mut Completion,
) -> Status {
    let op = match op {
        ATOMIC_OP_ADD => Op::Sum,
        ATOMIC_OP_AND => Op::BitAnd,
        ATOMIC_OP_OR => Op::BitOr,
        ATOMIC_OP_XOR => Op::BitXor,
        ATOMIC_OP_SWAP => Op::Write,
        _ => return UNSUPPORTED,
    };
    // SAFETY: the arguments are passed on.
    unsafe { start(handle, op, &[value], RemoteAddress { key, address }, result, completion) }
}

pub(crate) unsafe extern "C" fn post<T: Operand>(
    handle: *const Endpoint,
    op: c_uint,
    value: T,
    address: u64,
    key: Rkey,
) -> Status {
    // SAFETY: the handle is open.
    unsafe { fetch(handle, op, value, null_mut(), address, key, null_mut()) }
}

pub(crate) unsafe extern "C" fn compare_and_swap<T: Operand>(
    handle: *const Endpoint,
    compared: T,
    value: T,
    address: u64,
    key: Rkey,
    result: *mut T,
    completion: *mut Completion,
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe {
        start(handle, Op::SwapIfEqual, &[value, compared], RemoteAddress { key, address }, result, completion)
    }
}
