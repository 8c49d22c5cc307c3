//! What the many call forms of a transfer have in common.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::completion::{Flags, NO_ADDRESS};
use rsfab::domain::Action;
use rsfab::endpoint::{Filter, Operation, Receive, Route, Target, Ticket};
use rsfab::sys::buffer::Buffer;
use rsfab::sys::span::Span;

use super::local::Bytes;
use super::{Direction, Endpoint};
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
        // SAFETY: as above.
        let ((ticket, data), payload) =
            (endpoint.terms(self.class, self.form, self.data, self.context), unsafe {
                Span::new(start, len)
            });
        ticket.leaves_at_once(len)
            && endpoint.engine.try_at_once(
                endpoint.fast_index.load(Relaxed),
                #[inline(always)]
                move |ours, resources| ours.send_at_once(resources, self.to, ticket, [tag, data], payload),
            )
    }

    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { endpoint.launch(self.action(endpoint.ready()?)?) }
    }

    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn action(self, endpoint: &Endpoint) -> Status<Action> {
        let (ticket, data) = endpoint.terms(self.class, self.form, self.data, self.context);
        // SAFETY: passed on from the caller.
        let mut operation = Operation::new(ticket, self.target, unsafe { self.local.lend(1) }?);
        operation.data = data;
        endpoint.transmission(self.to, operation)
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
                context_index: endpoint.context_index,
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
        endpoint.engine.try_at_once(
            endpoint.fast_index.load(Relaxed),
            #[inline(always)]
            move |ours, resources| {
                // SAFETY: as above.
                let buffer = || unsafe { Buffer::lent(start, len) };
                ours.receive_at_once(resources, filter, flags, || Receive::new(buffer(), context, flags))
            },
        )
    }

    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        let search = self.search();
        // SAFETY: passed on from the caller.
        let (filter, receive) = unsafe { self.lend(endpoint.ready()?) }?;
        let is_triggered = receive.flags.contains(Flags::ROUTED);
        if search == 0 && !endpoint.is_shared_receive() {
            let (index, route) = (endpoint.index, endpoint.route());
            if is_triggered {
                // SAFETY: passed on from the caller.
                return unsafe {
                    endpoint.launch(Action::Receive { endpoint: index, filter, receive, route })
                };
            }
            return Ok(endpoint.engine.with_endpoint(index, |ours, resources| {
                ours.receive_by(resources, filter, receive, route)
            })?);
        } else if is_triggered {
            return Err(BAD_FLAGS.because("a peek, a claim or a shared receive cannot be triggered"));
        }
        let (index, peeks) = (endpoint.index, search & FI_PEEK != 0);
        Ok(endpoint.engine.enter(|state| {
            let mut sharers = state.sharers(index);
            let (ours, resources) = match search {
                0 => return sharers.receive(filter, receive),
                _ if !endpoint.is_shared_receive() => (&mut state.endpoints[index], &mut state.resources),
                _ if peeks => sharers.member(|member, resources| member.holds(resources, filter))?,
                _ => sharers.member(|member, _| member.has_claimed(receive.context))?,
            };
            if peeks {
                ours.peek(resources, filter, receive, search & FI_CLAIM != 0)
            } else {
                ours.receive_claimed(resources, receive)
            }
        })?)
    }

    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn action(self, endpoint: &Endpoint) -> Status<Action> {
        if self.search() != 0 || endpoint.is_shared_receive() {
            return Err(UNSUPPORTED);
        }
        // SAFETY: passed on from the caller.
        let (filter, receive) = unsafe { self.lend(endpoint) }?;
        Ok(Action::Receive { endpoint: endpoint.index, filter, receive, route: endpoint.route() })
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
    /// The ticket, and the data for the peer's completion. In a flagged call that counts only with `FI_REMOTE_CQ_DATA`.
    #[inline(always)]
    pub(super) fn terms(
        &self,
        class: Flags,
        form: Form,
        data: Option<u64>,
        context: Context,
    ) -> (Ticket, u64) {
        let mut flags = class | engine_flags(self.transmit.flags(form), TRANSMIT_FLAGS);
        if !matches!(form, Form::Flagged(_)) {
            flags.set(Flags::DATA, data.is_some());
        }
        if class.contains(Flags::READ) {
            flags -= Flags::INJECT;
        }
        (Ticket { context: context as u64, flags }, data.filter(|_| flags.contains(Flags::DATA)).unwrap_or(0))
    }

    fn route(&self) -> Route {
        Route { context_index: self.context_index, ..Route::default() }
    }

    pub(super) fn transmission(&self, to: fi_addr_t, operation: Operation) -> Status<Action> {
        if self.is_shared_receive() {
            return Err(UNSUPPORTED);
        }
        Ok(Action::Transmit { endpoint: self.index, to, operation, route: self.route() })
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
