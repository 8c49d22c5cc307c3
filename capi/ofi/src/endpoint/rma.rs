//! The entry points of `fi_rma`: reads and writes of a peer's registered memory.

use std::ffi::c_void;

use rsfab::api::{Direction, Flags, RemoteAddress};

use super::descriptor::DescriptorArg::{self, ForEachPiece, One};
use super::local_memory::LocalMemory::{Contiguous, Vector};
use super::local_memory::{Bytes, total_count};
use super::transfer::FlagSource::{Defaults, Explicit, Inject};
use super::transfer::*;
use super::transmit::{Target, TransmitArgs};
use crate::abi::*;
use crate::object::body;
use crate::status::*;

pub(super) static OPS: fi_ops_rma = table!(fi_ops_rma {
    read: read, readv: readv, readmsg: readmsg, write: write, writev: writev, writemsg: writemsg,
    inject: inject, writedata: writedata, injectdata: injectdata
} up to injectdata);

#[inline(always)]
fn rma(
    direction: Direction,
    flag_source: FlagSource,
    local: Bytes,
    descriptor: DescriptorArg,
    target: RmaTarget,
    data: Option<u64>,
    context: Context,
) -> TransmitArgs {
    let RmaTarget { peer: to, address, key } = target;
    TransmitArgs {
        op_type: Flags::RMA | if direction == Direction::Read { Flags::READ } else { Flags::WRITE },
        flag_source,
        local,
        descriptor,
        to,
        target: Target::Region { direction, remote: RemoteAddress { key, address } },
        data,
        context,
    }
}

entry_points! {
    fast_path: try_send, slow_path: post;

    fn read(start: *mut c_void, len: usize, desc: Descriptor, peer: fi_addr_t, address: u64, key: u64,
            context: Context) {
        rma(
            Direction::Read,
            Defaults,
            Contiguous { start, count: len },
            One(desc),
            RmaTarget { peer, address, key },
            None,
            context,
        )
    }
    fn readv(pieces: *const iovec, desc: *mut Descriptor, count: usize, peer: fi_addr_t, address: u64,
             key: u64, context: Context) {
        rma(
            Direction::Read,
            Defaults,
            Vector { pieces, count },
            ForEachPiece(desc),
            RmaTarget { peer, address, key },
            None,
            context,
        )
    }
    fn write(start: *const c_void, len: usize, desc: Descriptor, peer: fi_addr_t, address: u64, key: u64,
             context: Context) {
        rma(
            Direction::Write,
            Defaults,
            Contiguous { start, count: len },
            One(desc),
            RmaTarget { peer, address, key },
            None,
            context,
        )
    }
    fn writev(pieces: *const iovec, desc: *mut Descriptor, count: usize, peer: fi_addr_t, address: u64,
              key: u64, context: Context) {
        rma(
            Direction::Write,
            Defaults,
            Vector { pieces, count },
            ForEachPiece(desc),
            RmaTarget { peer, address, key },
            None,
            context,
        )
    }
    fn inject(start: *const c_void, len: usize, peer: fi_addr_t, address: u64, key: u64) {
        rma(
            Direction::Write,
            Inject,
            Contiguous { start, count: len },
            DescriptorArg::NONE,
            RmaTarget { peer, address, key },
            None,
            NO_CONTEXT,
        )
    }
    fn writedata(start: *const c_void, len: usize, desc: Descriptor, data: u64, peer: fi_addr_t,
                 address: u64, key: u64, context: Context) {
        rma(
            Direction::Write,
            Defaults,
            Contiguous { start, count: len },
            One(desc),
            RmaTarget { peer, address, key },
            Some(data),
            context,
        )
    }
    fn injectdata(start: *const c_void, len: usize, data: u64, peer: fi_addr_t, address: u64, key: u64) {
        rma(
            Direction::Write,
            Inject,
            Contiguous { start, count: len },
            DescriptorArg::NONE,
            RmaTarget { peer, address, key },
            Some(data),
            NO_CONTEXT,
        )
    }
}

/// Gathers the arguments of `fi_readmsg` or `fi_writemsg`.
///
/// # Safety
/// The message is valid.
pub(super) unsafe fn transmit_args(
    message: &fi_msg_rma,
    flags: u64,
    direction: Direction,
) -> Status<TransmitArgs> {
    let fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data, .. } = *message;
    // SAFETY: passed on from the caller.
    let local_len = total_count(unsafe { items(msg_iov, iov_count) });
    // SAFETY: as above.
    let target = match unsafe { items(rma_iov, rma_iov_count) } {
        [remote] if remote.len >= local_len => {
            RmaTarget { peer: addr, address: remote.addr, key: remote.key }
        }
        _ => return Err(INVALID.because("RMA takes one remote range, no shorter than the local ones")),
    };
    let data = (direction == Direction::Write).then_some(data);
    Ok(rma(
        direction,
        Explicit(flags),
        Vector { pieces: msg_iov, count: iov_count },
        ForEachPiece(desc),
        target,
        data,
        context,
    ))
}

unsafe extern "C" fn readmsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the handle is open, the message valid, and the application lends the local memory.
    guard_transfer(|| unsafe { transmit_args(&*message, flags, Direction::Read)?.post(body(ep)) })
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the handle is open, the message valid, and the application lends the local memory.
    guard_transfer(|| unsafe { transmit_args(&*message, flags, Direction::Write)?.post(body(ep)) })
}
