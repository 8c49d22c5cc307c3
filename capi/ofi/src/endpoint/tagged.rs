//! The entry points of `fi_tagged`: tagged sends and receives.

use std::ffi::c_void;

use rsfab::api::Flags;

use super::descriptor::DescriptorArg::{self, ForEachPiece, One};
use super::local_memory::Bytes;
use super::local_memory::LocalMemory::{Contiguous, Vector};
use super::receive::{ReceiveArgs, TagMatch};
use super::transfer::FlagSource::{Defaults, Explicit, Inject};
use super::transfer::*;
use super::transmit::{Target, TransmitArgs};
use crate::abi::*;

tables!(fi_ops_tagged);

#[inline(always)]
fn tagged(
    flag_source: FlagSource,
    local: Bytes,
    descriptor: DescriptorArg,
    to: fi_addr_t,
    tag: u64,
    data: Option<u64>,
    context: Context,
) -> TransmitArgs {
    TransmitArgs {
        op_type: Flags::TAGGED | Flags::SEND,
        flag_source,
        local,
        descriptor,
        to,
        target: Target::Tag(tag),
        data,
        context,
    }
}

#[inline(always)]
pub(super) fn receive_args(message: &fi_msg_tagged, flags: u64) -> ReceiveArgs {
    let fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, .. } = *message;
    ReceiveArgs {
        flag_source: Explicit(flags),
        local: Vector { pieces: msg_iov, count: iov_count },
        descriptor: ForEachPiece(desc),
        from: addr,
        tag: Some(TagMatch { tag, ignore }),
        context,
    }
}

#[inline(always)]
pub(super) fn transmit_args(message: &fi_msg_tagged, flags: u64) -> TransmitArgs {
    let fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, context, data, .. } = *message;
    tagged(
        Explicit(flags),
        Vector { pieces: msg_iov, count: iov_count },
        ForEachPiece(desc),
        addr,
        tag,
        Some(data),
        context,
    )
}

entry_points! {
    receives;

    fn recv(start: *mut c_void, len: usize, desc: Descriptor, from: fi_addr_t, tag: u64, ignore: u64,
            context: Context) {
        ReceiveArgs {
            flag_source: Defaults,
            local: Contiguous { start, count: len },
            descriptor: One(desc),
            from,
            tag: Some(TagMatch { tag, ignore }),
            context,
        }
    }
    fn recvv(pieces: *const iovec, desc: *mut Descriptor, count: usize, from: fi_addr_t, tag: u64,
             ignore: u64, context: Context) {
        ReceiveArgs {
            flag_source: Defaults,
            local: Vector { pieces, count },
            descriptor: ForEachPiece(desc),
            from,
            tag: Some(TagMatch { tag, ignore }),
            context,
        }
    }
    fn recvmsg(message: *const fi_msg_tagged, flags: u64) {
        receive_args(&*message, flags)
    }
}

entry_points! {
    sends;

    fn send(start: *const c_void, len: usize, desc: Descriptor, to: fi_addr_t, tag: u64, context: Context) {
        tagged(Defaults, Contiguous { start, count: len }, One(desc), to, tag, None, context)
    }
    fn sendv(pieces: *const iovec, desc: *mut Descriptor, count: usize, to: fi_addr_t, tag: u64,
             context: Context) {
        tagged(Defaults, Vector { pieces, count }, ForEachPiece(desc), to, tag, None, context)
    }
    fn sendmsg(message: *const fi_msg_tagged, flags: u64) {
        transmit_args(&*message, flags)
    }
    fn inject(start: *const c_void, len: usize, to: fi_addr_t, tag: u64) {
        tagged(Inject, Contiguous { start, count: len }, DescriptorArg::NONE, to, tag, None, NO_CONTEXT)
    }
    fn senddata(start: *const c_void, len: usize, desc: Descriptor, data: u64, to: fi_addr_t, tag: u64,
                context: Context) {
        tagged(Defaults, Contiguous { start, count: len }, One(desc), to, tag, Some(data), context)
    }
    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        tagged(Inject, Contiguous { start, count: len }, DescriptorArg::NONE, to, tag, Some(data), NO_CONTEXT)
    }
}
