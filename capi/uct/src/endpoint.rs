//! A UCT endpoint, which sends to one peer in order, and queues the requests that wait for room.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{Destination, Flags, Flush, Port};
use rsfab::error::{Failure, Fault, Result, catch_panic};

use crate::abi::*;
use crate::interface::{Deferred, Iface, Interface, guard};
use crate::operations::{Kind, status_of};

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

/// What waits for an endpoint to have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pending {
    Request(*mut PendingRequest),
    /// UCP fences without regard to its pending requests, and expects those to be ordered too.
    Fence,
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
    pub pending: RefCell<VecDeque<Pending>>,
    /// This says whether the endpoint is in [`Interface::waiting`].
    pub is_waiting: Cell<bool>,
    /// This is the cause to print when the failure is reported.
    pub failure: Cell<Option<Box<Failure>>>,
    /// No other endpoint of the process has had it.
    pub number: u64,
    /// So many of the interface's operations are this endpoint's.
    pub outstanding: Cell<usize>,
}

impl Endpoint {
    #[inline(always)]
    pub(crate) fn interface(&self) -> &Interface {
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
            State::Open | State::OneSend if !self.interface().port.is_calling_back() => None,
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

    /// Has `post` start an operation, which returns `None` if there is no room. The error is the status for UCX.
    #[inline(always)]
    pub(crate) fn start<R>(
        self: &Rc<Self>,
        post: impl FnOnce(&Port) -> Result<Option<R>>,
    ) -> std::result::Result<R, Status> {
        if let Some(status) = self.refusal() {
            return Err(status);
        }
        let started =
            post(&self.interface().port).map_err(|error| guard(|| Err(error)))?.ok_or(NO_RESOURCE)?;
        self.note_send();
        Ok(started)
    }

    /// Puts a fence behind the pending requests, if there are any.
    pub(crate) fn fence_pending(&self) {
        let mut pending = self.pending.borrow_mut();
        if pending.back().is_some_and(|last| *last != Pending::Fence) {
            pending.push_back(Pending::Fence);
        }
    }

    /// Has the next poll tell UCX's error handler, unless the endpoint has failed before.
    pub(crate) fn fail(self: &Rc<Self>, failure: &Failure) {
        if !matches!(self.state.get(), State::Failing(_) | State::Failed(_)) {
            self.state.set(State::Failing(status_of(failure)));
            // A last message often crosses a goodbye as a job ends, so a peer that has closed is worth no warning.
            self.failure.set((failure.fault != Fault::PeerClosed).then(|| failure.clone().into()));
            self.schedule();
        }
    }

    /// Cancels the operations under way. If that has to wait, `completion` says when it is done.
    fn cancel(self: &Rc<Self>, completion: *mut Completion) -> Result<Status> {
        let interface = self.interface();
        if self.outstanding.get() == 0 {
            Ok(OK)
        } else if interface.port.is_calling_back() {
            interface.deferred.borrow_mut().push(Deferred::Cancel(self.clone(), completion));
            Ok(INPROGRESS)
        } else {
            interface.cancel_operations(self).map(|()| OK)
        }
    }
}

/// Borrows the `Rc` behind one of UCX's handles.
///
/// # Safety
/// `handle` came from [`create`], and has not been destroyed.
#[inline(always)]
pub(crate) unsafe fn shared(handle: *const Endpoint) -> ManuallyDrop<Rc<Endpoint>> {
    // SAFETY: the handle holds a count, which this leaves as it is.
    ManuallyDrop::new(unsafe { Rc::from_raw(handle) })
}

pub(crate) unsafe extern "C" fn create<I: Iface>(
    params: *const EpParams,
    created: *mut *const Endpoint,
) -> Status {
    static MADE: AtomicU64 = AtomicU64::new(0);
    // SAFETY: the mask says which fields are set, and UCX found this function through the interface.
    guard(|| unsafe {
        if (*params).field_mask & EP_PARAM_ADDRESSES != EP_PARAM_ADDRESSES {
            return Ok(INVALID_PARAM);
        }
        let interface = (*(*params).iface.cast::<I>()).carrier();
        let Ok(peer) = interface.profile().address.read_peer((*params).dev_addr, (*params).iface_addr) else {
            return Ok(INVALID_PARAM);
        };
        let endpoint = Rc::new(Endpoint {
            interface,
            state: Cell::new(State::Open),
            last_handler: Cell::new(0),
            to: Destination::new(peer.name),
            pending: RefCell::default(),
            is_waiting: Cell::new(false),
            failure: Cell::new(None),
            number: MADE.fetch_add(1, Relaxed),
            outstanding: Cell::new(0),
        });
        endpoint.interface().endpoints().entry(endpoint.to.key()).or_default().push(endpoint.clone());
        created.write(Rc::into_raw(endpoint));
        Ok(OK)
    })
}

/// Destroys an endpoint. What it has sent is still delivered, since the session belongs to the interface.
///
/// From inside a message's handler, where UCP never calls it, its operations are cancelled only as that poll ends.
pub(crate) unsafe extern "C" fn destroy(handle: *const Endpoint) {
    guard(|| {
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
        endpoint.cancel(null_mut())
    });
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
        endpoint.pending.borrow_mut().push_back(Pending::Request(request));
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
        for pending in endpoint.pending.take() {
            if let (Pending::Request(request), Some(callback)) = (pending, callback) {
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
            // A completion may destroy the endpoint.
            return Rc::clone(&endpoint).cancel(completion);
        } else if endpoint.state.get() == State::PeerClosed {
            return Ok(OK);
        } else if let Some(status) = endpoint.refusal() {
            return Ok(status);
        }
        let Interface { port, operations, .. } = endpoint.interface();
        let context = (!completion.is_null()).then(|| operations.next(Flags::empty()).context);
        let flush = port.flush(&endpoint.to, context)?;
        if flush != Flush::Refused {
            endpoint.note_send();
        }
        Ok(match flush {
            Flush::Done => OK,
            Flush::Refused => NO_RESOURCE,
            Flush::Begun => {
                if context.is_some() {
                    operations.insert(&endpoint, completion, Kind::Flush);
                }
                INPROGRESS
            }
        })
    })
}

pub(crate) unsafe extern "C" fn fence(handle: *const Endpoint, _: c_uint) -> Status {
    // SAFETY: the handle is open.
    let endpoint = unsafe { &*handle };
    guard(|| endpoint.interface().fence(Some(endpoint)))
}
