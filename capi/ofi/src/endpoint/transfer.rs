//! What the many call forms of a transfer have in common.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::completion::{Flags, NO_ADDRESS};
use rsfab::endpoint::{Filter, Operation, Receive, Target, Ticket};
use rsfab::sys::buffer::Buffer;

use super::{Direction, Endpoint};
use crate::abi::*;
use crate::info::offer::{COMPLETION_LEVELS, IOV_LIMIT};
use crate::object::body;
use crate::status::*;

const TRANSMIT_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_REMOTE_CQ_DATA
    | FI_MORE
    | FI_FENCE
    | COMPLETION_LEVELS & !FI_INJECT_COMPLETE;

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Defaults,
    Flagged(u64),
    /// Never reports success.
    Inject,
}

impl Direction {
    #[inline(always)]
    fn flags(&self, form: Form) -> u64 {
        match form {
            Form::Defaults => self.defaults.load(Relaxed) | self.forced.load(Relaxed),
            Form::Flagged(flags) => flags | self.forced.load(Relaxed),
            Form::Inject => FI_INJECT,
        }
    }
}

/// A call's local memory.
#[derive(Clone, Copy)]
pub(super) enum Local {
    Plain(*const c_void, usize),
    Vector(*const iovec, usize),
}

/// # Safety
/// There are `count` pieces, and their memory is lent as [`Buffer::lent`] requires.
#[inline(always)]
pub(crate) unsafe fn lend(pieces: *const iovec, count: usize) -> Status<Buffer> {
    if count > IOV_LIMIT {
        return Err(
            INVALID.because(format_args!("a vector of {count} pieces is over the limit of {IOV_LIMIT}"))
        );
    }
    // SAFETY: passed on from the caller.
    Ok(unsafe {
        Buffer::lent_pieces(items(pieces, count).iter().map(|piece| (piece.iov_base.cast(), piece.iov_len)))
    })
}

impl Local {
    /// # Safety
    /// As for [`lend`].
    #[inline(always)]
    unsafe fn lend(self) -> Status<Buffer> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Self::Plain(start, len) => Ok(Buffer::lent(start.cast_mut().cast(), len)),
                Self::Vector(pieces, count) => lend(pieces, count),
            }
        }
    }
}

/// A send, write or read as the application states it.
pub(super) struct Transmit {
    pub(super) class: Flags,
    pub(super) form: Form,
    pub(super) local: Local,
    pub(super) to: fi_addr_t,
    pub(super) target: Target,
    /// In a flagged call, it counts only with `FI_REMOTE_CQ_DATA`.
    pub(super) data: Option<u64>,
    pub(super) context: *mut c_void,
}

impl Transmit {
    /// # Safety
    /// The handle is open, and the local memory is lent until the operation completes.
    #[inline(always)]
    pub(super) unsafe fn post(self, ep: *mut fid_ep) -> isize {
        fence_transfer(
            #[inline(always)]
            || {
                let Self { class, form, local, to, target, data, context } = self;
                // SAFETY: passed on from the caller.
                let (endpoint, buffer) = unsafe { (body::<Endpoint>(ep), local.lend()?) };
                let mut flags = class | engine_flags(endpoint.transmit.flags(form), TRANSMIT_FLAGS);
                if !matches!(form, Form::Flagged(_)) {
                    flags.set(Flags::DATA, data.is_some());
                }
                if class.contains(Flags::READ) {
                    flags -= Flags::INJECT;
                }
                let data = data.filter(|_| flags.contains(Flags::DATA)).unwrap_or(0);
                let operation =
                    Operation { ticket: Ticket { context: context as u64, flags }, data, target, buffer };
                Ok(endpoint.engine.with_endpoint(
                    endpoint.enabled_index.load(Relaxed),
                    #[inline(always)]
                    |ours, resources| ours.transmit(resources, to, operation),
                )?)
            },
        )
    }
}

/// A receive as the application states it.
pub(super) struct Receipt {
    pub(super) form: Form,
    pub(super) local: Local,
    pub(super) from: fi_addr_t,
    /// The tag and the bits to ignore.
    pub(super) tag: Option<(u64, u64)>,
    pub(super) context: *mut c_void,
}

impl Receipt {
    /// # Safety
    /// The handle is open, and the local memory is lent until the operation completes.
    #[inline(always)]
    pub(super) unsafe fn post(self, ep: *mut fid_ep) -> isize {
        fence_transfer(
            #[inline(always)]
            || {
                // SAFETY: passed on from the caller.
                let endpoint = unsafe { body::<Endpoint>(ep) };
                let asked = endpoint.receive.flags(self.form);
                let is_search = matches!(self.form, Form::Flagged(_))
                    && self.tag.is_some()
                    && asked & (FI_PEEK | FI_CLAIM) != 0;
                let mut flags = match self.tag {
                    Some(_) => Flags::TAGGED | engine_flags(asked, FI_COMPLETION),
                    None => Flags::MESSAGE | engine_flags(asked, FI_COMPLETION | FI_MULTI_RECV),
                };
                flags.set(Flags::DISCARD, is_search && asked & FI_DISCARD != 0);
                let has_buffer = !is_search || asked & (FI_PEEK | FI_DISCARD) == 0;
                // SAFETY: passed on from the caller.
                let buffer = if has_buffer { unsafe { self.local.lend() }? } else { Buffer::EMPTY };
                if flags.contains(Flags::MULTI_RECEIVE) && buffer.whole().is_none() {
                    return Err(INVALID.because("a multi-receive buffer must be in one piece"));
                }
                let (tag, ignore) = self.tag.unwrap_or_default();
                let from = if endpoint.caps & FI_DIRECTED_RECV != 0 { self.from } else { NO_ADDRESS };
                let (filter, receive) =
                    (Filter { from, tag, ignore }, Receive::new(buffer, self.context as u64, flags));
                Ok(endpoint.engine.with_endpoint(
                    endpoint.enabled_index.load(Relaxed),
                    #[inline(always)]
                    |ours, resources| match (is_search, asked & FI_PEEK != 0) {
                        (false, _) => ours.receive(resources, filter, receive),
                        (true, true) => ours.peek(resources, filter, receive, asked & FI_CLAIM != 0),
                        (true, false) => ours.receive_claimed(resources, receive),
                    },
                )?)
            },
        )
    }
}

/// Defines entry points, each of which states its transfer and posts it.
macro_rules! entry_points {
    ($(fn $name:ident($ep:ident $(, $argument:tt: $type:ty)*) $transfer:block)*) => {$(
        unsafe extern "C" fn $name($ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: the handle is open, a message structure is valid, and the application lends the local memory.
            unsafe { $transfer.post($ep) }
        }
    )*};
}
pub(super) use entry_points;

/// Descriptors are not needed, since no local memory is registered.
pub(super) type Descriptor = *mut c_void;
pub(super) type Context = *mut c_void;
pub(super) const NO_CONTEXT: Context = std::ptr::null_mut();
