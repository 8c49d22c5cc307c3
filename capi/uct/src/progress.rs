//! The poll, in which all of UCX's callbacks run: handlers, completions, errors and pending requests.

use std::ffi::c_uint;
use std::ptr::from_ref;
use std::rc::Rc;

use rsfab::api::{Event, HANDLERS, PeerKey, Span, SpanMut};
use rsfab::error::{Error, Failure, Fault, Result, catch_panic};

use crate::abi::*;
use crate::endpoint::{Endpoint, Pending, State};
use crate::interface::{Deferred, Interface};
use crate::operations::complete;
use crate::ucx::ucx;

/// UCP copies each message that has no receive into a pool that never shrinks. Handed a few at a time, an application
/// that is catching up posts its receives in between.
const EVENTS_PER_POLL: c_uint = 64;

/// Polls the port, runs the pending requests that have room, and returns how many callbacks ran.
#[inline(always)]
pub(crate) fn progress(interface: &Interface) -> c_uint {
    if interface.port.is_calling_back() || interface.is_progressing.replace(true) {
        return 0;
    }
    let count = catch_panic(
        Err(Error::BadState("an internal error, printed earlier, has made this interface unusable")),
        #[inline(always)]
        || interface.poll(),
    );
    interface.is_progressing.set(false);
    count.unwrap_or_else(|error| {
        rsfab::warn_once!("{error}");
        catch_panic(0, || interface.fail_all())
    })
}

impl Interface {
    #[inline(always)]
    fn poll(&self) -> Result<c_uint> {
        let polled = self.port.poll(
            #[inline(always)]
            |handler, bytes| self.deliver(handler, bytes),
        )?;
        let has_completions = self.port.completions().waiting() > 0;
        if !polled.has_events
            && !has_completions
            && self.waiting.borrow().is_empty()
            && self.deferred.borrow().is_empty()
        {
            return Ok(polled.messages);
        }
        self.run_deferred()?;
        let completions = if has_completions { self.take_completions() as c_uint } else { 0 };
        let events = if polled.has_events { self.handle_events()? } else { 0 };
        Ok(polled.messages + completions + events + self.run_waiting()?)
    }

    fn run_deferred(&self) -> Result<()> {
        for call in self.deferred.take() {
            match call {
                Deferred::Fence => self.port.fence(None)?,
                Deferred::Cancel(endpoint, completion) => {
                    self.cancel_operations(&endpoint)?;
                    // SAFETY: it was given to a flush, and has just been taken from the list.
                    unsafe { complete(completion, OK) };
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn deliver(&self, handler: u8, bytes: Span<'_>) {
        // UCP copies with the C library, which is slow to start on lines that another core holds.
        bytes.skip(64).prefetch();
        // SAFETY: UCX keeps a handler in every entry. Without `UCT_CB_PARAM_FLAG_DESC` it lets go of the bytes on return.
        unsafe {
            let AmHandler { cb, arg, .. } =
                (*self.base.get().cast::<BaseIface>()).am[usize::from(handler % HANDLERS)];
            cb(arg, bytes.start(), bytes.len(), 0);
        }
    }

    /// Hands UCX what the port has queued: messages that the helper thread took in, and lost peers.
    #[inline(never)]
    fn handle_events(&self) -> Result<c_uint> {
        let mut count = 0;
        while count < EVENTS_PER_POLL
            && let Some(event) = self.port.next_event()?
        {
            match event {
                Event::Message { handler, mut bytes } => {
                    self.deliver(handler, SpanMut::from(&mut bytes[..]).into_span())
                }
                Event::Down { key, failure, has_spoken } => {
                    // A put that has failed must fail its endpoint, or a flush would take the peer to have closed well.
                    count += self.take_completions() as c_uint;
                    self.handle_peer_down(key, &failure, has_spoken);
                    continue;
                }
            }
            count += 1;
        }
        Ok(count)
    }

    /// Gives each waiting endpoint one turn. One that has to wait again is left for the next poll.
    #[inline(never)]
    fn run_waiting(&self) -> Result<c_uint> {
        let mut count = 0;
        let turns = self.waiting.borrow().len();
        for _ in 0..turns {
            let Some(endpoint) = self.waiting.borrow_mut().pop_front() else { break };
            endpoint.is_waiting.set(false);
            self.running.replace(Some(endpoint.clone()));
            let ran = self.run_pending(&endpoint);
            self.running.take();
            count += ran?;
        }
        Ok(count)
    }

    /// Marks the endpoints of a peer that has closed or failed. `has_spoken` says whether it ever sent us anything.
    fn handle_peer_down(&self, key: PeerKey, failure: &Failure, has_spoken: bool) {
        for endpoint in self.endpoints().get(&key).into_iter().flatten() {
            // UCP holds every send back until its wireup request is answered, so no later send would find the failure.
            let is_stuck = !has_spoken && endpoint.last_handler.get() == UCP_AM_ID_WIREUP;
            match endpoint.state.get() {
                State::Failing(_) | State::Failed(_) | State::PeerClosed => {}
                _ if failure.fault == Fault::PeerClosed && !is_stuck => endpoint.state.set(State::PeerClosed),
                _ => endpoint.fail(failure),
            }
        }
    }

    /// Fails every operation and endpoint. Once the port is broken, nothing else would end their waits.
    #[cold]
    fn fail_all(&self) -> c_uint {
        self.operations.fail_all(IO_ERROR);
        let all: Vec<_> = self.endpoints().values().flatten().cloned().collect();
        let mut count = 0;
        for endpoint in &all {
            if !matches!(endpoint.state.get(), State::Failed(_)) {
                self.report_failure(endpoint, IO_ERROR);
                count += 1;
            }
        }
        count
    }

    fn report_failure(&self, endpoint: &Rc<Endpoint>, status: Status) {
        endpoint.state.set(State::Failed(status));
        // UCX passes on only the status, so the cause is printed here.
        if let Some(failure) = endpoint.failure.take() {
            log::warn!("{failure}");
        }
        // SAFETY: the interface and the endpoint are both open.
        unsafe { (ucx().handle_ep_err)(from_ref(self).cast(), Rc::as_ptr(endpoint).cast(), status) };
    }

    /// Reports the endpoint's failure, or runs its pending requests while there is room. Returns how many callbacks
    /// ran.
    fn run_pending(&self, endpoint: &Rc<Endpoint>) -> Result<c_uint> {
        if let State::Failing(status) = endpoint.state.get() {
            self.report_failure(endpoint, status);
            return Ok(1);
        }
        let mut count = 0;
        while matches!(endpoint.state.get(), State::Queued | State::PeerClosed) && endpoint.is_ready()? {
            let Some(next) = endpoint.pending.borrow_mut().pop_front() else { break };
            if endpoint.state.get() == State::Queued {
                endpoint.state.set(if endpoint.pending.borrow().is_empty() {
                    State::Open
                } else {
                    State::OneSend
                });
            }
            let was_limited = endpoint.state.get() == State::OneSend;
            let status = match next {
                // SAFETY: a pending request stays valid until its function returns OK, or it is purged.
                Pending::Request(request) => unsafe { ((*request).func)(request) },
                Pending::Fence => self.port.fence(Some(&endpoint.to)).map(|()| OK)?,
            };
            let has_sent = was_limited && endpoint.state.get() == State::Queued;
            if status != OK {
                endpoint.pending.borrow_mut().push_front(next);
            }
            if matches!(endpoint.state.get(), State::Open | State::OneSend | State::Queued) {
                endpoint.state.set(if endpoint.pending.borrow().is_empty() {
                    State::Open
                } else {
                    State::Queued
                });
            }
            if status < OK && !has_sent {
                break;
            }
            count += 1;
        }
        if !endpoint.pending.borrow().is_empty() && !matches!(endpoint.state.get(), State::Failed(_)) {
            endpoint.schedule();
        }
        Ok(count)
    }
}
