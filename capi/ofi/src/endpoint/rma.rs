//! `fi_rma`.

use std::ffi::c_void;

use rsfab::api::{Direction, Flags, RemoteAddress};

use super::local::Bytes;
use super::local::Local::{Plain, Vector};
use super::transfer::Form::{Defaults, Flagged, Inject};
use super::transfer::*;
use crate::abi::*;
use crate::status::*;

pub(super) static OPS: fi_ops_rma = table!(fi_ops_rma {
    read: read, readv: readv, readmsg: by_message::<false>, write: write, writev: writev, writemsg: by_message::<true>,
    inject: inject, writedata: writedata, injectdata: injectdata
} up to injectdata);

/// The peer's address in the address vector, the address in its region, and the key.
type Place = (fi_addr_t, u64, u64);

#[inline(always)]
fn rma(
    direction: Direction,
    form: Form,
    local: Bytes,
    (to, address, key): Place,
    data: Option<u64>,
    context: Context,
) -> Transmit {
    Transmit {
        class: Flags::RMA | if direction == Direction::Read { Flags::READ } else { Flags::WRITE },
        form,
        local,
        to,
        target: Target::Region { direction, remote: RemoteAddress { key, address } },
        data,
        context,
    }
}

entry_points! {
    fn read(start: *mut c_void, len: usize, _desc: Descriptor, peer: fi_addr_t, at: u64, key: u64, context: Context) {
        rma(Direction::Read, Defaults, Plain(start, len), (peer, at, key), None, context)
    }
    fn readv(pieces: *const iovec, _desc: *mut Descriptor, count: usize, peer: fi_addr_t, at: u64, key: u64,
             context: Context) {
        rma(Direction::Read, Defaults, Vector(pieces, count), (peer, at, key), None, context)
    }
    fn write(start: *const c_void, len: usize, _desc: Descriptor, peer: fi_addr_t, at: u64, key: u64, context: Context) {
        rma(Direction::Write, Defaults, Plain(start, len), (peer, at, key), None, context)
    }
    fn writev(pieces: *const iovec, _desc: *mut Descriptor, count: usize, peer: fi_addr_t, at: u64, key: u64,
              context: Context) {
        rma(Direction::Write, Defaults, Vector(pieces, count), (peer, at, key), None, context)
    }
    fn inject(start: *const c_void, len: usize, peer: fi_addr_t, at: u64, key: u64) {
        rma(Direction::Write, Inject, Plain(start, len), (peer, at, key), None, NO_CONTEXT)
    }
    fn writedata(start: *const c_void, len: usize, _desc: Descriptor, data: u64, peer: fi_addr_t, at: u64, key: u64,
                 context: Context) {
        rma(Direction::Write, Defaults, Plain(start, len), (peer, at, key), Some(data), context)
    }
    fn injectdata(start: *const c_void, len: usize, data: u64, peer: fi_addr_t, at: u64, key: u64) {
        rma(Direction::Write, Inject, Plain(start, len), (peer, at, key), Some(data), NO_CONTEXT)
    }
}

/// # Safety
/// The message is valid.
pub(super) unsafe fn transmit(message: &fi_msg_rma, flags: u64, writes: bool) -> Status<Transmit> {
    let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, data, .. } = *message;
    // SAFETY: passed on from the caller.
    let (local, remote) = unsafe { (items(msg_iov, iov_count), items(rma_iov, rma_iov_count)) };
    let remote = match remote {
        [remote]
            if remote.len >= local.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.iov_len)) =>
        {
            remote
        }
        _ => return Err(INVALID.because("RMA takes one remote range, no shorter than the local ones")),
    };
    let (direction, data) = if writes { (Direction::Write, Some(data)) } else { (Direction::Read, None) };
    Ok(rma(
        direction,
        Flagged(flags),
        Vector(msg_iov, iov_count),
        (addr, remote.addr, remote.key),
        data,
        context,
    ))
}

unsafe extern "C" fn by_message<const WRITES: bool>(
    ep: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the handle is open, the message valid, and the application lends the local memory.
    guard_transfer(|| unsafe { transmit(&*message, flags, WRITES)?.post(crate::object::body(ep)) })
}
