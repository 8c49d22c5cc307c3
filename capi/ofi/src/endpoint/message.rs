//! `fi_msg`.

use std::ffi::c_void;

use rsfab::completion::Flags;
use rsfab::endpoint::Target;

use super::transfer::Form::{Defaults, Flagged, Inject};
use super::transfer::Local::{Plain, Vector};
use super::transfer::*;
use crate::abi::*;

pub(super) static OPS: fi_ops_msg = table!(fi_ops_msg {
    recv: recv, recvv: recvv, recvmsg: recvmsg, send: send, sendv: sendv, sendmsg: sendmsg, inject: inject,
    senddata: senddata, injectdata: injectdata
} up to injectdata);

#[inline(always)]
fn untagged(form: Form, local: Local, to: fi_addr_t, data: Option<u64>, context: Context) -> Transmit {
    Transmit { class: Flags::MESSAGE | Flags::SEND, form, local, to, target: Target::Tag(0), data, context }
}

entry_points! {
    fn recv(ep, start: *mut c_void, len: usize, _: Descriptor, from: fi_addr_t, context: Context) {
        Receipt { form: Defaults, local: Plain(start, len), from, tag: None, context }
    }
    fn recvv(ep, pieces: *const iovec, _: *mut Descriptor, count: usize, from: fi_addr_t, context: Context) {
        Receipt { form: Defaults, local: Vector(pieces, count), from, tag: None, context }
    }
    fn recvmsg(ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *message;
        Receipt { form: Flagged(flags), local: Vector(msg_iov, iov_count), from: addr, tag: None, context }
    }
    fn send(ep, start: *const c_void, len: usize, _: Descriptor, to: fi_addr_t, context: Context) {
        untagged(Defaults, Plain(start, len), to, None, context)
    }
    fn sendv(ep, pieces: *const iovec, _: *mut Descriptor, count: usize, to: fi_addr_t, context: Context) {
        untagged(Defaults, Vector(pieces, count), to, None, context)
    }
    fn sendmsg(ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
        untagged(Flagged(flags), Vector(msg_iov, iov_count), addr, Some(data), context)
    }
    fn inject(ep, start: *const c_void, len: usize, to: fi_addr_t) {
        untagged(Inject, Plain(start, len), to, None, NO_CONTEXT)
    }
    fn senddata(ep, start: *const c_void, len: usize, _: Descriptor, data: u64, to: fi_addr_t, context: Context) {
        untagged(Defaults, Plain(start, len), to, Some(data), context)
    }
    fn injectdata(ep, start: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        untagged(Inject, Plain(start, len), to, Some(data), NO_CONTEXT)
    }
}
