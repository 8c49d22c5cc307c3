//! A UCT endpoint: sends to one peer, in order, with the requests that wait for room.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;

use rsfab::active::{Destination, Flush, HANDLERS};
use rsfab::error::{Failure, Result, catch_panic};
use rsfab::sys::span::{Span, SpanMut};
use rsfab::transport::frame::{MAX_PAYLOAD, Packed, Payload};

use crate::abi::*;
use crate::device::Address;
use crate::interface::{Interface, guard};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// No send may pass the pending requests.
    Queued,
    /// The first pending request is running, and may send or flush once. What its completion sends must then queue.
    OneSend,
    /// The peer has closed, which is a failure only once something is sent to it.
    PeerClosed,
    /// The error handler has yet to hear of it.
    Failing(Status),
    Failed(Status),
}

#[repr(C)]
pub struct Endpoint {
    /// All of `uct_base_ep_t`.
    interface: *const Interface,
    pub gate: Cell<Gate>,
    pub last_handler: Cell<u8>,
    pub to: Destination,
    pub pending: RefCell<VecDeque<*mut PendingRequest>>,
    /// It is among [`Interface::waiting`].
    pub is_waiting: Cell<bool>,
    pub failure: Cell<Option<Box<Failure>>>,
}

impl Endpoint {
    #[inline(always)]
    fn interface(&self) -> &Interface {
        // SAFETY: an interface outlives its endpoints.
        unsafe { &*self.interface }
    }

    pub fn can_go_on(&self) -> Result<bool> {
        Ok(matches!(self.gate.get(), Gate::Failing(_)) || self.interface().port.is_clear(&self.to)?)
    }

    /// Has the next poll attend to it.
    pub fn wait(self: &Rc<Self>) {
        if !self.is_waiting.replace(true) {
            self.interface().waiting.borrow_mut().push_back(self.clone());
        }
    }

    /// Why nothing may be sent or flushed just now, if so.
    fn refusal(self: &Rc<Self>) -> Option<Status> {
        match self.gate.get() {
            Gate::Open | Gate::OneSend if !self.interface().is_in_port.get() => None,
            Gate::Failed(status) => Some(status),
            Gate::PeerClosed => {
                self.gate.set(Gate::Failing(CONNECTION_RESET));
                self.wait();
                self.interface().port.wake();
                Some(NO_RESOURCE)
            }
            _ => Some(NO_RESOURCE),
        }
    }

    fn use_turn(&self) {
        if self.gate.get() == Gate::OneSend {
            self.gate.set(Gate::Queued);
        }
    }

    /// Completes the flushes under way as cancelled.
    fn cancel_flushes(self: &Rc<Self>) {
        let mut flushes = self.interface().flushes.borrow_mut();
        let own = flushes.iter_mut().filter(|(_, (endpoint, _))| Rc::ptr_eq(endpoint, self));
        let completions: Vec<_> = own.map(|(_, (_, completion))| std::mem::take(completion)).collect();
        drop(flushes);
        // SAFETY: each was given to `flush`, and has just been taken from the table.
        completions.into_iter().for_each(|completion| unsafe { complete(completion, CANCELED) });
    }
}

/// # Safety
/// `completion` is null, or counts an operation that has not been completed before.
pub unsafe fn complete(completion: *mut Completion, status: Status) {
    // SAFETY: passed on from the caller.
    unsafe {
        let Some(Completion { function, count, status: first_error }) = completion.as_mut() else { return };
        if *first_error == OK {
            *first_error = status;
        }
        *count -= 1;
        if *count == 0 {
            function(completion);
        }
    }
}

/// # Safety
/// `handle` came from [`create`], and has not been destroyed.
#[inline(always)]
unsafe fn shared(handle: *const Endpoint) -> ManuallyDrop<Rc<Endpoint>> {
    // SAFETY: the handle holds a count, which this leaves as it is.
    ManuallyDrop::new(unsafe { Rc::from_raw(handle) })
}

pub unsafe extern "C" fn create(params: *const EpParams, created: *mut *const Endpoint) -> Status {
    // SAFETY: the mask says which fields are set, and UCX found this function through the interface.
    guard(|| unsafe {
        let has_addresses = (*params).field_mask & EP_PARAM_ADDRESSES == EP_PARAM_ADDRESSES;
        let Some(Ok(peer)) = has_addresses.then(|| Address::read((*params).dev_addr, (*params).iface_addr))
        else {
            return Ok(INVALID_PARAM);
        };
        let endpoint = Rc::new(Endpoint {
            interface: (*params).iface.cast(),
            gate: Cell::new(Gate::Open),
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

/// What it has sent is still delivered, since the session is the interface's.
pub unsafe extern "C" fn destroy(handle: *const Endpoint) {
    catch_panic((), || {
        // SAFETY: this takes back the handle's count.
        let endpoint = unsafe { Rc::from_raw(handle) };
        endpoint.gate.set(Gate::Failed(CANCELED));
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

/// Returns the length, or a status.
///
/// # Safety
/// As for [`shared`].
#[inline(always)]
unsafe fn send(handle: *const Endpoint, handler: u8, mut payload: impl Payload) -> isize {
    // SAFETY: passed on from the caller.
    let endpoint = unsafe { shared(handle) };
    let interface = endpoint.interface();
    endpoint.last_handler.set(handler);
    let is_usual = endpoint.gate.get() == Gate::Open && !interface.is_in_port.get();
    let sent = catch_panic(
        None,
        #[inline(always)]
        || {
            if is_usual
                && handler < HANDLERS
                && payload.most() <= MAX_PAYLOAD
                && let Some(len) = interface.in_port(
                    #[inline(always)]
                    |port| port.send_at_once(&endpoint.to, handler, &mut payload),
                )
            {
                return Some(len as isize);
            }
            Some(send_otherwise(&endpoint, handler, payload))
        },
    );
    sent.unwrap_or_else(|| {
        interface.is_in_port.set(false);
        IO_ERROR.into()
    })
}

#[inline(never)]
fn send_otherwise(endpoint: &Rc<Endpoint>, handler: u8, mut payload: impl Payload) -> isize {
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
            endpoint.use_turn();
            len as isize
        }
        Ok(None) => NO_RESOURCE.into(),
        Err(error) => guard(|| Err(error)).into(),
    }
}

pub unsafe extern "C" fn send_short(
    handle: *const Endpoint,
    handler: u8,
    header: u64,
    start: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: the caller's bytes are readable during the call.
    let bytes = unsafe { Span::new(start, len as usize) };
    let payload = Packed(
        8 + bytes.len(),
        #[inline(always)]
        move |mut room: SpanMut<'_>| {
            room.set_word(0, u64::from_le(header));
            8 + room.skip(8).fill(bytes)
        },
    );
    // SAFETY: the handle is open.
    unsafe { send(handle, handler, payload) }.min(0) as Status
}

pub unsafe extern "C" fn send_pieces(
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
    unsafe { send(handle, handler, Packed(len, gather)) }.min(0) as Status
}

pub unsafe extern "C" fn send_packed(
    handle: *const Endpoint,
    handler: u8,
    pack: unsafe extern "C" fn(*const u8, *mut c_void) -> usize,
    argument: *mut c_void,
    _: c_uint,
) -> isize {
    // SAFETY: the handle is open, and the callback writes no more than `max_bcopy`, which is the room.
    unsafe {
        send(
            handle,
            handler,
            Packed(MAX_PAYLOAD, |room: SpanMut<'_>| pack(room.into_span().start(), argument)),
        )
    }
}

/// Takes the request even if there is room again, since the next poll then runs it.
pub unsafe extern "C" fn add_pending(
    handle: *const Endpoint,
    request: *mut PendingRequest,
    _: c_uint,
) -> Status {
    guard(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { shared(handle) };
        match endpoint.gate.get() {
            // Sending again gets the error.
            Gate::Failed(_) => return Ok(BUSY),
            Gate::Open => endpoint.gate.set(Gate::Queued),
            _ => {}
        }
        endpoint.pending.borrow_mut().push_back(request);
        endpoint.wait();
        // The room may have come, and its wake-up gone, before an application armed the interface.
        if !endpoint.interface().is_progressing.get() {
            endpoint.interface().port.wake();
        }
        Ok(OK)
    })
}

pub unsafe extern "C" fn purge_pending(
    handle: *const Endpoint,
    callback: Option<unsafe extern "C" fn(*mut PendingRequest, *mut c_void)>,
    argument: *mut c_void,
) {
    // SAFETY: the handle is open, and the callback takes back requests that were added to it.
    catch_panic((), || unsafe {
        let endpoint = shared(handle);
        if endpoint.gate.get() == Gate::Queued {
            endpoint.gate.set(Gate::Open);
        }
        for request in endpoint.pending.take() {
            callback.inspect(|callback| callback(request, argument));
        }
    });
}

pub unsafe extern "C" fn flush(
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
        } else if endpoint.gate.get() == Gate::PeerClosed {
            return Ok(OK);
        } else if let Some(status) = endpoint.refusal() {
            return Ok(status);
        }
        let mut flushes = endpoint.interface().flushes.borrow_mut();
        let token = (!completion.is_null()).then(|| flushes.vacant_key());
        let flush = endpoint.interface().port.flush(&endpoint.to, token)?;
        if flush != Flush::Refused {
            endpoint.use_turn();
        }
        Ok(match flush {
            Flush::Done => OK,
            Flush::Refused => NO_RESOURCE,
            Flush::Begun => {
                token.map(|_| flushes.insert((Rc::clone(&endpoint), completion)));
                INPROGRESS
            }
        })
    })
}
