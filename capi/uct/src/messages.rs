//! Sending active messages.

use std::ffi::{c_uint, c_void};
use std::iter::once;
use std::ptr::{null, null_mut};
use std::rc::Rc;

use rsfab::api::{
    Buffer, Destination, Gathered, HANDLERS, LONGEST_ACTIVE, MAX_PAYLOAD, Packed, Payload, Port, Span,
    SpanMut,
};
use rsfab::error::{Result, catch_panic};

use crate::abi::*;
use crate::endpoint::{Endpoint, State, shared};

/// Sends an active message of up to `limit`, and returns its length or else a negative status. `general` posts one that the
/// fast path has not taken. It makes its own payload, so that the fast path never has to store one.
///
/// # Safety
/// `handle` is as [`shared`] requires.
#[inline(always)]
unsafe fn send_or<P: Payload>(
    handle: *const Endpoint,
    handler: u8,
    limit: usize,
    payload: impl Fn() -> P,
    general: impl FnOnce(&Port, &Destination) -> Result<Option<usize>>,
) -> isize {
    // SAFETY: passed on from the caller.
    let endpoint = unsafe { &*handle };
    let port = &endpoint.interface().port;
    endpoint.last_handler.set(handler);
    let is_usual = endpoint.state.get() == State::Open && !port.is_calling_back();
    catch_panic(
        IO_ERROR.into(),
        #[inline(always)]
        || {
            if handler >= HANDLERS || payload().most() > limit {
                return refuse(handler, payload().most(), limit);
            }
            if is_usual && let Some(len) = port.try_send(&endpoint.to, handler, &mut payload()) {
                return len as isize;
            }
            // SAFETY: as above.
            let endpoint = unsafe { shared(handle) };
            send_general(&endpoint, general)
        },
    )
}

/// Does the same for a message that fits a frame.
///
/// # Safety
/// `handle` is as [`shared`] requires.
#[inline(always)]
unsafe fn send<P: Payload>(handle: *const Endpoint, handler: u8, payload: impl Fn() -> P + Copy) -> isize {
    // SAFETY: passed on from the caller.
    unsafe {
        send_or(handle, handler, MAX_PAYLOAD, payload, move |port, to| port.send(to, handler, &mut payload()))
    }
}

#[cold]
fn refuse(handler: u8, len: usize, limit: usize) -> isize {
    log::warn!(
        "an active message of {len} bytes for handler {handler} is over the limits of {limit} and {}",
        HANDLERS - 1
    );
    INVALID_PARAM.into()
}

#[inline(never)]
fn send_general(
    endpoint: &Rc<Endpoint>,
    post: impl FnOnce(&Port, &Destination) -> Result<Option<usize>>,
) -> isize {
    endpoint.start(|port| post(port, &endpoint.to)).map_or_else(isize::from, |len| len as isize)
}

pub(crate) unsafe extern "C" fn am_short(
    handle: *const Endpoint,
    handler: u8,
    header: u64,
    start: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: the caller's bytes are readable during the call.
    let bytes = unsafe { Span::new(start, len as usize) };
    let payload = move || {
        Packed::new(
            8 + bytes.len(),
            #[inline(always)]
            move |mut room: SpanMut<'_>| {
                let len = room.reborrow().skip(8).fill(bytes);
                // The header goes last, since the copy spills registers. A store between two of a slot's lets the
                // polling peer take the cache line back.
                room.set_word(0, u64::from_le(header));
                8 + len
            },
        )
    };
    // SAFETY: the handle is open.
    unsafe { send(handle, handler, payload) }.min(0) as Status
}

pub(crate) unsafe extern "C" fn am_short_iov(
    handle: *const Endpoint,
    handler: u8,
    first: *const Iov,
    count: usize,
) -> Status {
    // SAFETY: the arguments are passed on.
    unsafe { am_zcopy(handle, handler, null(), 0, first, count, 0, null_mut()) }
}

/// The pieces go straight into the path's memory, or are copied if that is full. So the message needs no completion.
pub(crate) unsafe extern "C" fn am_zcopy(
    handle: *const Endpoint,
    handler: u8,
    header: *const u8,
    header_len: c_uint,
    first: *const Iov,
    count: usize,
    _flags: c_uint,
    _: *mut Completion,
) -> Status {
    // SAFETY: the handle is open, and the header, the array and its buffers are readable during the call.
    unsafe {
        let buffers = (0..count).map(|index| &*first.add(index)).map(|iov| Span::new(iov.buffer, iov.len()));
        let pieces = once(Span::new(header, header_len as usize)).chain(buffers);
        let payload = || Gathered::new(pieces.clone());
        let general = |port: &Port, to: &Destination| match payload().most() {
            ..=MAX_PAYLOAD => port.send(to, handler, &mut payload()),
            len => {
                let lent: Vec<_> =
                    pieces.clone().map(|piece| (piece.start().cast_mut(), piece.len())).collect();
                Ok(port.send_long(to, handler, Buffer::lent_pieces(lent.into_iter()))?.map(|()| len))
            }
        };
        send_or(handle, handler, LONGEST_ACTIVE, payload, general).min(0) as Status
    }
}

/// # Safety
/// `pack` may be called with `argument`, and writes no more than `max_bcopy`.
#[inline(always)]
pub(crate) unsafe fn packed_by(pack: PackCallback, argument: *mut c_void) -> impl Payload {
    // SAFETY: the room is that long.
    Packed::new(MAX_PAYLOAD, move |room: SpanMut<'_>| unsafe {
        pack(room.into_span().start().cast_mut(), argument)
    })
}

pub(crate) unsafe extern "C" fn am_bcopy(
    handle: *const Endpoint,
    handler: u8,
    pack: PackCallback,
    argument: *mut c_void,
    _: c_uint,
) -> isize {
    // SAFETY: the handle is open, and the callback is UCX's.
    unsafe { send(handle, handler, move || packed_by(pack, argument)) }
}
