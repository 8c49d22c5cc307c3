//! `fi_msg`.

use std::ffi::c_void;

use rsfab::api::Flags;

use super::local::Bytes;
use super::local::Local::{Plain, Vector};
use super::transfer::Form::{Defaults, Flagged, Inject};
use super::transfer::*;
use crate::abi::*;

pub(super) static OPS: fi_ops_msg = table!(fi_ops_msg {
    recv: recv, recvv: recvv, recvmsg: recvmsg, send: send, sendv: sendv, sendmsg: sendmsg, inject: inject,
    senddata: senddata, injectdata: injectdata
} up to injectdata);

#[inline(always)]
fn untagged(form: Form, local: Bytes, to: fi_addr_t, data: Option<u64>, context: Context) -> Transmit {
    Transmit { class: Flags::MESSAGE | Flags::SEND, form, local, to, target: Target::Tag(0), data, context }
}

#[inline(always)]
pub(super) fn receipt(message: &fi_msg, flags: u64) -> Receipt {
    let fi_msg { msg_iov, iov_count, addr, context, .. } = *message;
    Receipt { form: Flagged(flags), local: Vector(msg_iov, iov_count), from: addr, tag: None, context }
}

#[inline(always)]
pub(super) fn transmit(message: &fi_msg, flags: u64) -> Transmit {
    let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
    untagged(Flagged(flags), Vector(msg_iov, iov_count), addr, Some(data), context)
}

entry_points! {
    fn recv(start: *mut c_void, len: usize, _desc: Descriptor, from: fi_addr_t, context: Context) {
        Receipt { form: Defaults, local: Plain(start, len), from, tag: None, context }
    }
    fn recvv(pieces: *const iovec, _desc: *mut Descriptor, count: usize, from: fi_addr_t, context: Context) {
        Receipt { form: Defaults, local: Vector(pieces, count), from, tag: None, context }
    }
    fn recvmsg(message: *const fi_msg, flags: u64) {
        receipt(&*message, flags)
    }
    fn send(start: *const c_void, len: usize, _desc: Descriptor, to: fi_addr_t, context: Context) {
        untagged(Defaults, Plain(start, len), to, None, context)
    }
    fn sendv(pieces: *const iovec, _desc: *mut Descriptor, count: usize, to: fi_addr_t, context: Context) {
        untagged(Defaults, Vector(pieces, count), to, None, context)
    }
    fn sendmsg(message: *const fi_msg, flags: u64) {
        transmit(&*message, flags)
    }
    fn inject(start: *const c_void, len: usize, to: fi_addr_t) {
        untagged(Inject, Plain(start, len), to, None, NO_CONTEXT)
    }
    fn senddata(start: *const c_void, len: usize, _desc: Descriptor, data: u64, to: fi_addr_t, context: Context) {
        untagged(Defaults, Plain(start, len), to, Some(data), context)
    }
    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        untagged(Inject, Plain(start, len), to, Some(data), NO_CONTEXT)
    }
}
