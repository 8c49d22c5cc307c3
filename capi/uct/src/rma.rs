//! Puts and gets.

use std::ffi::{c_uint, c_void};

use rsfab::api::{Buffer, Direction, Flags, MAX_PAYLOAD, Payload, RemoteAddress, Request, Span};
use rsfab::error::catch_panic;

use crate::abi::*;
use crate::endpoint::{Endpoint, shared};
use crate::messages::packed_by;
use crate::operations::{Kind, untracked};

fn is_over_limit(len: usize) -> bool {
    if len > MAX_PAYLOAD {
        log::warn!("a buffered put or get of {len} bytes is over the limit of {MAX_PAYLOAD}");
    }
    len > MAX_PAYLOAD
}

/// Writes a payload that the caller gets back at once, and returns its length or else a negative status.
///
/// # Safety
/// `handle` is open.
#[inline(always)]
unsafe fn put_copy(handle: *const Endpoint, remote: RemoteAddress, mut payload: impl Payload) -> isize {
    catch_panic(IO_ERROR.into(), || {
        if is_over_limit(payload.most()) {
            return INVALID_PARAM.into();
        }
        // SAFETY: passed on from the caller.
        let endpoint = unsafe { shared(handle) };
        let completion = untracked(&endpoint, Flags::RMA | Flags::WRITE);
        let written = endpoint.start(|port| port.write_copy(&endpoint.to, completion, remote, &mut payload));
        written.map_or_else(isize::from, |len| len as isize)
    })
}

pub(crate) unsafe extern "C" fn put_short(
    handle: *const Endpoint,
    start: *const u8,
    len: c_uint,
    address: u64,
    key: Rkey,
) -> Status {
    // UCT lets an empty operation have any key.
    if len == 0 {
        return OK;
    }
    // SAFETY: the handle is open, and the bytes are readable during the call.
    unsafe { put_copy(handle, RemoteAddress { key, address }, Span::new(start, len as usize)) }.min(0)
        as Status
}

pub(crate) unsafe extern "C" fn put_bcopy(
    handle: *const Endpoint,
    pack: PackCallback,
    argument: *mut c_void,
    address: u64,
    key: Rkey,
) -> isize {
    // SAFETY: the handle is open, and the callback is UCX's.
    unsafe { put_copy(handle, RemoteAddress { key, address }, packed_by(pack, argument)) }
}

/// Starts a read or a write of lent memory.
///
/// # Safety
/// `handle` is open, and `completion` is null or counts the operation.
unsafe fn transfer(
    handle: *const Endpoint,
    direction: Direction,
    remote: RemoteAddress,
    buffer: Buffer,
    completion: *mut Completion,
    kind: Kind,
) -> Status {
    if buffer.is_empty() {
        return OK;
    }
    // SAFETY: passed on from the caller.
    let endpoint = unsafe { shared(handle) };
    let operations = &endpoint.interface().operations;
    let flags = Flags::RMA | if direction == Direction::Read { Flags::READ } else { Flags::WRITE };
    let request = Request::rma(operations.next(flags), direction, remote, buffer);
    if let Err(status) = endpoint.start(|port| port.transfer(&endpoint.to, request)) {
        return status;
    }
    operations.insert(&endpoint, completion, kind);
    INPROGRESS
}

/// # Safety
/// The arguments are those of UCT's `put_zcopy` or `get_zcopy`.
unsafe fn zcopy(
    handle: *const Endpoint,
    direction: Direction,
    (first, count): (*const Iov, usize),
    remote: RemoteAddress,
    completion: *mut Completion,
) -> Status {
    // SAFETY: the array is readable during the call, and its buffers are lent until the operation ends.
    catch_panic(IO_ERROR, || unsafe {
        let pieces = (0..count).map(|index| &*first.add(index)).map(|iov| (iov.buffer.cast_mut(), iov.len()));
        transfer(handle, direction, remote, Buffer::lent_pieces(pieces), completion, Kind::Transfer)
    })
}

pub(crate) unsafe extern "C" fn put_zcopy(
    handle: *const Endpoint,
    first: *const Iov,
    count: usize,
    address: u64,
    key: Rkey,
    completion: *mut Completion,
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe { zcopy(handle, Direction::Write, (first, count), RemoteAddress { key, address }, completion) }
}

pub(crate) unsafe extern "C" fn get_zcopy(
    handle: *const Endpoint,
    first: *const Iov,
    count: usize,
    address: u64,
    key: Rkey,
    completion: *mut Completion,
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe { zcopy(handle, Direction::Read, (first, count), RemoteAddress { key, address }, completion) }
}

pub(crate) unsafe extern "C" fn get_bcopy(
    handle: *const Endpoint,
    callback: UnpackCallback,
    argument: *mut c_void,
    len: usize,
    address: u64,
    key: Rkey,
    completion: *mut Completion,
) -> Status {
    catch_panic(IO_ERROR, || {
        if is_over_limit(len) {
            return INVALID_PARAM;
        }
        let mut bytes = vec![0; len];
        // SAFETY: the handle is open. The vector's memory stays in place, and untouched, until the operation has ended.
        unsafe {
            let (buffer, remote) = (Buffer::lent(bytes.as_mut_ptr(), len), RemoteAddress { key, address });
            transfer(
                handle,
                Direction::Read,
                remote,
                buffer,
                completion,
                Kind::Unpack { callback, argument, bytes },
            )
        }
    })
}
