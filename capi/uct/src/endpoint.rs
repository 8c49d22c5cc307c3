//! A UCT endpoint, which sends to one peer in order, and queues the requests that wait for room.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;

use rsfab::api::{Destination, Flush, HANDLERS, MAX_PAYLOAD, Packed, Payload, Span, SpanMut};
use rsfab::error::{Failure, Result, catch_panic};

use crate::abi::*;
use crate::device::Address;
use crate::interface::{Interface, PendingFlush, guard};

/// Whether an endpoint may send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Open,
    /// Requests are pending, and no new send may overtake them.
    Queued,
    /// The first pending request is running, and may send or flush once. What its completion sends must then queue.
    OneSend,
    /// The peer has closed, which is a failure only once something is sent to it.
    PeerClosed,
    /// The peer has failed, and the next poll will tell UCX's error handler.
    Failing(Status),
    /// The error handler has been told, or the endpoint has been destroyed.
    Failed(Status),
}

/// rsfab's `uct_ep_t`.
///
/// UCX's handle holds one count of an `Rc`, from [`create`] to [`destroy`]. A send without room fails with
/// `UCS_ERR_NO_RESOURCE`. UCX then calls [`pending_add`], and a later poll runs that request once there is room.
#[repr(C)]
pub(crate) struct Endpoint {
    /// This pointer is the whole of `uct_base_ep_t`, so it comes first.
    interface: *const Interface,
    pub state: Cell<State>,
    /// This is the handler of the latest send, which shows whether UCP is still opening its connection.
    pub last_handler: Cell<u8>,
    pub to: Destination,
    pub pending: RefCell<VecDeque<*mut PendingRequest>>,
    /// This says whether the endpoint is in [`Interface::waiting`].
    pub is_waiting: Cell<bool>,
    /// This is the cause to print when the failure is reported.
    pub failure: Cell<Option<Box<Failure>>>,
}

impl Endpoint {
    #[inline(always)]
    fn interface(&self) -> &Interface {
        // SAFETY: an interface outlives its endpoints.
        unsafe { &*self.interface }
    }

    /// Returns whether a poll could do something for the endpoint: report its failure, or send.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        Ok(matches!(self.state.get(), State::Failing(_)) || self.interface().port.is_clear(&self.to)?)
    }

    /// Gives the endpoint a turn in the next poll.
    pub(crate) fn schedule(self: &Rc<Self>) {
        if !self.is_waiting.replace(true) {
            self.interface().waiting.borrow_mut().push_back(self.clone());
        }
    }

    /// Returns the status with which a send or a flush must be refused just now, if any.
    fn refusal(self: &Rc<Self>) -> Option<Status> {
        match self.state.get() {
            State::Open | State::OneSend if !self.interface().is_in_port.get() => None,
            State::Failed(status) => Some(status),
            State::PeerClosed => {
                self.state.set(State::Failing(CONNECTION_RESET));
                self.schedule();
                self.interface().port.wake();
                Some(NO_RESOURCE)
            }
            _ => Some(NO_RESOURCE),
        }
    }

    /// Uses up the one send that a running pending request is allowed.
    fn note_send(&self) {
        if self.state.get() == State::OneSend {
            self.state.set(State::Queued);
        }
    }

    /// Completes the flushes under way as cancelled.
    fn cancel_flushes(self: &Rc<Self>) {
        let mut completions = Vec::new();
        for (_, flush) in self.interface().flushes.borrow_mut().iter_mut() {
            if Rc::ptr_eq(&flush.endpoint, self) {
                completions.push(std::mem::take(&mut flush.completion));
            }
        }
        // The callbacks may call back in, so they run only once the table is no longer borrowed.
        for completion in completions {
            // SAFETY: it was given to `flush`, and has just been taken from the table.
            unsafe { complete(completion, CANCELED) };
        }
    }
}

/// Counts one operation of `completion` as done, and calls its function after the last. The first error is kept.
///
/// # Safety
/// `completion` is null, or counts an operation that has not been completed before.
pub(crate) unsafe fn complete(completion: *mut Completion, status: Status) {
    // SAFETY: passed on from the caller.
    unsafe {
        let Some(Completion { func, count, status: first_error }) = completion.as_mut() else { return };
        if *first_error == OK {
            *first_error = status;
        }
        *count -= 1;
        if *count == 0 {
            func(completion);
        }
    }
}

/// Borrows the `Rc` behind one of UCX's handles.
///
/// # Safety
/// `handle` came from [`create`], and has not been destroyed.
#[inline(always)]
unsafe fn shared(handle: *const Endpoint) -> ManuallyDrop<Rc<Endpoint>> {
    // SAFETY: the handle holds a count, which this leaves as it is.
    ManuallyDrop::new(unsafe { Rc::from_raw(handle) })
}

pub(crate) unsafe extern "C" fn create(params: *const EpParams, created: *mut *const Endpoint) -> Status {
    // SAFETY: the mask says which fields are set, and UCX found this function through the interface.
    guard(|| unsafe {
        if (*params).field_mask & EP_PARAM_ADDRESSES != EP_PARAM_ADDRESSES {
            return Ok(INVALID_PARAM);
        }
        let Ok(peer) = Address::read((*params).dev_addr, (*params).iface_addr) else {
            return Ok(INVALID_PARAM);
        };
        let endpoint = Rc::new(Endpoint {
            interface: (*params).iface.cast(),
            state: Cell::new(State::Open),
            last_handler: Cell::new(0),
            to: Destination::new(peer.name),
            pending: RefCell::default(),
            is_waiting: Cell::new(false),
            failure: Cell::new(None),
        });
        endpoint.interface().endpoints().entry(endpoint.to.key()).or_default().push(endpoint.clone());
        created.write(Rc::into_raw(endpoint));
        Ok(OK)
    })
}

/// Destroys an endpoint. What it has sent is still delivered, since the session belongs to the interface.
pub(crate) unsafe extern "C" fn destroy(handle: *const Endpoint) {
    catch_panic((), || {
        // SAFETY: this takes back the handle's count.
        let endpoint = unsafe { Rc::from_raw(handle) };
        endpoint.state.set(State::Failed(CANCELED));
        endpoint.pending.take();
        let mut endpoints = endpoint.interface().endpoints();
        endpoints.entry(endpoint.to.key()).and_replace_entry_with(|_, mut others| {
            others.retain(|other| !Rc::ptr_eq(other, &endpoint));
            (!others.is_empty()).then_some(others)
        });
        drop(endpoints);
        endpoint.cancel_flushes();
    });
}

/// Sends an active message, and returns its length or else a negative status. The general path makes its own `payload`,
/// so that the fast path never has to store one.
///
/// # Safety
/// `handle` is as [`shared`] requires.
#[inline(always)]
unsafe fn send<P: Payload>(handle: *const Endpoint, handler: u8, payload: impl Fn() -> P) -> isize {
    // SAFETY: passed on from the caller.
    let endpoint = unsafe { &*handle };
    let interface = endpoint.interface();
    endpoint.last_handler.set(handler);
    let is_usual = endpoint.state.get() == State::Open && !interface.is_in_port.get();
    let sent = catch_panic(
        None,
        #[inline(always)]
        || {
            if is_usual
                && handler < HANDLERS
                && payload().most() <= MAX_PAYLOAD
                && let Some(len) = interface.in_port(
                    #[inline(always)]
                    |port| port.try_send(&endpoint.to, handler, &mut payload()),
                )
            {
                return Some(len as isize);
            }
            // SAFETY: as above.
            let endpoint = unsafe { shared(handle) };
            Some(send_general(&endpoint, handler, payload()))
        },
    );
    sent.unwrap_or_else(|| {
        interface.is_in_port.set(false);
        IO_ERROR.into()
    })
}

/// Handles every send that the fast path in [`send`] has not taken.
#[inline(never)]
fn send_general(endpoint: &Rc<Endpoint>, handler: u8, mut payload: impl Payload) -> isize {
    if handler >= HANDLERS || payload.most() > MAX_PAYLOAD {
        let most = payload.most();
        log::warn!(
            "an active message of {most} bytes for handler {handler} is over the limits of {MAX_PAYLOAD} and {}",
            HANDLERS - 1
        );
        return INVALID_PARAM.into();
    }
    if let Some(status) = endpoint.refusal() {
        return status.into();
    }
    match endpoint.interface().in_port(|port| port.send(&endpoint.to, handler, &mut payload)) {
        Ok(Some(len)) => {
            endpoint.note_send();
            len as isize
        }
        Ok(None) => NO_RESOURCE.into(),
        Err(error) => guard(|| Err(error)).into(),
    }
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
    // SAFETY: the array and its buffers are readable during the call. Like UCX's own transports, it takes no stride.
    let pieces = (0..count).map(|index| unsafe {
        let Iov { buffer, length, count, .. } = *first.add(index);
        Span::new(buffer, length.saturating_mul(count as usize))
    });
    let len = pieces.clone().fold(0, |len: usize, piece| len.saturating_add(piece.len()));
    let gather = |mut room: SpanMut<'_>| {
        pieces.clone().fold(0, |done, piece| done + room.reborrow().skip(done).fill(piece))
    };
    // SAFETY: the handle is open.
    unsafe { send(handle, handler, || Packed::new(len, gather)) }.min(0) as Status
}

pub(crate) unsafe extern "C" fn am_bcopy(
    handle: *const Endpoint,
    handler: u8,
    pack: PackCallback,
    argument: *mut c_void,
    _: c_uint,
) -> isize {
    // SAFETY: the handle is open, and the callback writes no more than `max_bcopy`, which is the room.
    unsafe {
        send(handle, handler, move || {
            Packed::new(MAX_PAYLOAD, move |room: SpanMut<'_>| {
                pack(room.into_span().start().cast_mut(), argument)
            })
        })
    }
}

/// Queues a request. It is taken even if there is room again, since the next poll then runs it.
pub(crate) unsafe extern "C" fn pending_add(
    handle: *const Endpoint,
    request: *mut PendingRequest,
    _: c_uint,
) -> Status {
    guard(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { shared(handle) };
        match endpoint.state.get() {
            // This status makes UCX send again, and that send returns the error.
            State::Failed(_) => return Ok(BUSY),
            State::Open => endpoint.state.set(State::Queued),
            _ => {}
        }
        endpoint.pending.borrow_mut().push_back(request);
        endpoint.schedule();
        // The room may have come, and its wake-up gone, before an application armed the interface.
        if !endpoint.interface().is_progressing.get() {
            endpoint.interface().port.wake();
        }
        Ok(OK)
    })
}

pub(crate) unsafe extern "C" fn pending_purge(
    handle: *const Endpoint,
    callback: Option<PurgeCallback>,
    argument: *mut c_void,
) {
    // SAFETY: the handle is open, and the callback takes back requests that were added to it.
    catch_panic((), || unsafe {
        let endpoint = shared(handle);
        if endpoint.state.get() == State::Queued {
            endpoint.state.set(State::Open);
        }
        for request in endpoint.pending.take() {
            if let Some(callback) = callback {
                callback(request, argument);
            }
        }
    });
}

pub(crate) unsafe extern "C" fn flush(
    handle: *const Endpoint,
    flags: c_uint,
    completion: *mut Completion,
) -> Status {
    guard(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { shared(handle) };
        if flags & FLUSH_FLAG_CANCEL != 0 {
            Rc::clone(&endpoint).cancel_flushes();
            return Ok(OK);
        } else if endpoint.state.get() == State::PeerClosed {
            return Ok(OK);
        } else if let Some(status) = endpoint.refusal() {
            return Ok(status);
        }
        let mut flushes = endpoint.interface().flushes.borrow_mut();
        let token = (!completion.is_null()).then(|| flushes.vacant_key());
        let flush = endpoint.interface().port.flush(&endpoint.to, token)?;
        if flush != Flush::Refused {
            endpoint.note_send();
        }
        Ok(match flush {
            Flush::Done => OK,
            Flush::Refused => NO_RESOURCE,
            Flush::Begun => {
                if token.is_some() {
                    flushes.insert(PendingFlush { endpoint: Rc::clone(&endpoint), completion });
                }
                INPROGRESS
            }
        })
    })
}
