//! What the many call forms of a transfer have in common.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{
    self, Buffer, CompletionInfo, Filter, Flags, NO_ADDRESS, PeekMode, Receive, RemoteAddress, Request,
    ShortMessage, Span, Transfer,
};

use super::local::Bytes;
use super::{Backing, Direction, Endpoint};
use crate::abi::*;
use crate::info::offer::COMPLETION_LEVELS;
use crate::status::*;

const TRANSMIT_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_REMOTE_CQ_DATA
    | FI_MORE
    | FI_FENCE
    | FI_TRIGGER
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
    pub(super) fn flags(&self, form: Form) -> u64 {
        match form {
            Form::Defaults => self.defaults.load(Relaxed) | self.forced.load(Relaxed),
            Form::Flagged(flags) => flags | self.forced.load(Relaxed),
            Form::Inject => FI_INJECT,
        }
    }
}

/// What a send, write or read is aimed at.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Tag(u64),
    Region { direction: api::Direction, remote: RemoteAddress },
}

/// A send, write or read as the application states it.
pub(super) struct Transmit {
    pub(super) class: Flags,
    pub(super) form: Form,
    pub(super) local: Bytes,
    pub(super) to: fi_addr_t,
    pub(super) target: Target,
    pub(super) data: Option<u64>,
    pub(super) context: *mut c_void,
}

impl Transmit {
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn post_at_once(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        let (Target::Tag(tag), Some((start, len))) = (self.target, unsafe { self.local.whole() }) else {
            return false;
        };
        let (completion, data) = endpoint.terms(self.class, self.form, self.data, self.context);
        // SAFETY: as above.
        let payload = unsafe { Span::new(start, len) };
        let Backing::Endpoint(engine) = &endpoint.backing else { return false };
        completion.allows_fast_path(len)
            && engine.try_send(ShortMessage { to: self.to, completion, tag, data, payload })
    }

    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { endpoint.launch(self.transfer(endpoint.ready()?)?) }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn transfer(self, endpoint: &Endpoint) -> Status<Transfer> {
        let (completion, data) = endpoint.terms(self.class, self.form, self.data, self.context);
        // SAFETY: passed on from the caller.
        let buffer = unsafe { self.local.lend(1) }?;
        let mut request = match self.target {
            Target::Tag(tag) => Request::message(completion, tag, buffer),
            Target::Region { direction, remote } => Request::rma(completion, direction, remote, buffer),
        };
        request.data = data;
        Ok(Transfer::Transmit { to: self.to, request })
    }
}

/// A receive as the application states it.
pub(super) struct Receipt {
    pub(super) form: Form,
    pub(super) local: Bytes,
    pub(super) from: fi_addr_t,
    /// The tag and the bits to ignore.
    pub(super) tag: Option<(u64, u64)>,
    pub(super) context: *mut c_void,
}

impl Receipt {
    /// Those of `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD` that apply.
    #[inline(always)]
    fn search(&self) -> u64 {
        match (self.form, self.tag) {
            (Form::Flagged(flags), Some(_)) if flags & (FI_PEEK | FI_CLAIM) != 0 => {
                flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn terms(&self, endpoint: &Endpoint) -> (Filter, Flags) {
        let asked = endpoint.receive.flags(self.form);
        let flags = match self.tag {
            Some(_) => Flags::TAGGED | engine_flags(asked, FI_COMPLETION | FI_TRIGGER),
            None => Flags::MESSAGE | engine_flags(asked, FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER),
        };
        let (tag, ignore) = self.tag.unwrap_or_default();
        (
            Filter {
                from: if endpoint.caps & FI_DIRECTED_RECV != 0 { self.from } else { NO_ADDRESS },
                tag,
                ignore,
                context_index: endpoint.context_index(),
            },
            flags,
        )
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn post_at_once(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        let Some((start, len)) = (self.search() == 0).then(|| unsafe { self.local.whole() }).flatten() else {
            return false;
        };
        let ((filter, flags), context) = (self.terms(endpoint), self.context as u64);
        let Backing::Endpoint(engine) = &endpoint.backing else { return false };
        // SAFETY: as above.
        engine.try_receive(filter, flags, move || {
            Receive::new(unsafe { Buffer::lent(start, len) }, context, flags)
        })
    }

    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        let search = self.search();
        // SAFETY: passed on from the caller.
        let (filter, receive) = unsafe { self.lend(endpoint.ready()?) }?;
        if search == 0 && !endpoint.is_shared_receive() {
            // SAFETY: passed on from the caller.
            return unsafe { endpoint.launch(Transfer::Receive { filter, receive }) };
        } else if receive.flags.contains(Flags::TRIGGER) {
            return Err(BAD_FLAGS.because("a peek, a claim or a shared receive cannot be triggered"));
        }
        let mode = match search {
            _ if search & FI_DISCARD != 0 => PeekMode::Discard,
            _ if search & FI_CLAIM != 0 => PeekMode::Claim,
            _ => PeekMode::Leave,
        };
        let peeks = search & FI_PEEK != 0;
        let posted = match &endpoint.backing {
            Backing::Endpoint(engine) if peeks => engine.peek(filter, receive, mode),
            Backing::Endpoint(engine) => engine.receive_claimed(receive),
            Backing::SharedReceives(shared) if search == 0 => shared.receive(filter, receive),
            Backing::SharedReceives(shared) if peeks => shared.peek(filter, receive, mode),
            Backing::SharedReceives(shared) => shared.receive_claimed(receive),
        };
        Ok(posted?)
    }

    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn transfer(self, endpoint: &Endpoint) -> Status<Transfer> {
        if self.search() != 0 || endpoint.is_shared_receive() {
            return Err(UNSUPPORTED);
        }
        // SAFETY: passed on from the caller.
        let (filter, receive) = unsafe { self.lend(endpoint) }?;
        Ok(Transfer::Receive { filter, receive })
    }

    /// # Safety
    /// As for [`Self::post`].
    unsafe fn lend(self, endpoint: &Endpoint) -> Status<(Filter, Receive)> {
        let ((filter, mut flags), search) = (self.terms(endpoint), self.search());
        flags.set(Flags::DISCARD, search & FI_DISCARD != 0);
        let has_buffer = search & (FI_PEEK | FI_DISCARD) == 0;
        // SAFETY: passed on from the caller.
        let buffer = if has_buffer { unsafe { self.local.lend(1) }? } else { Buffer::EMPTY };
        if flags.contains(Flags::MULTI_RECEIVE) && buffer.whole().is_none() {
            return Err(INVALID.because("a multi-receive buffer must be in one piece"));
        }
        Ok((filter, Receive::new(buffer, self.context as u64, flags)))
    }
}

impl Endpoint {
    /// Returns how to report an operation, and the data for the peer's completion. In a flagged call that counts only with `FI_REMOTE_CQ_DATA`.
    #[inline(always)]
    pub(super) fn terms(
        &self,
        class: Flags,
        form: Form,
        data: Option<u64>,
        context: Context,
    ) -> (CompletionInfo, u64) {
        let mut flags = class | engine_flags(self.transmit.flags(form), TRANSMIT_FLAGS);
        if !matches!(form, Form::Flagged(_)) {
            flags.set(Flags::DATA, data.is_some());
        }
        if class.contains(Flags::READ) {
            flags -= Flags::INJECT;
        }
        (
            CompletionInfo { context: context as u64, flags },
            data.filter(|_| flags.contains(Flags::DATA)).unwrap_or(0),
        )
    }
}

/// Defines entry points that state a transfer. Each tries the usual case, compiled for its own constants, and leaves
/// the rest to a function that shares none of its registers.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $transfer:block)*) => {$(
        unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            use crate::object::body;
            use crate::status::{catch_panic, guard_transfer};

            #[inline(never)]
            unsafe extern "C" fn in_full(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
                // SAFETY: the handle is open, a message is valid, and the application lends the local memory.
                guard_transfer(|| unsafe { $transfer.post(body(ep)) })
            }
            // SAFETY: as above.
            unsafe {
                let done = catch_panic(false, #[inline(always)] move || $transfer.post_at_once(body(ep)));
                if done { 0 } else { in_full(ep $(, $argument)*) }
            }
        }
    )*};
}
pub(super) use entry_points;

/// Descriptors are not needed, since no local memory is registered.
pub(super) type Descriptor = *mut c_void;
pub(super) type Context = *mut c_void;
pub(super) const NO_CONTEXT: Context = std::ptr::null_mut();
