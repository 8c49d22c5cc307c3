//! The poll, in which all of UCX's callbacks run: handlers, completions, errors and pending requests.

use std::ffi::c_uint;
use std::ptr::from_ref;
use std::rc::Rc;

use rsfab::active::{Event, HANDLERS};
use rsfab::error::{Error, Failure, Fault, Result, catch_panic};
use rsfab::sys::span::{Span, SpanMut};
use rsfab::transport::name::PeerKey;

use crate::abi::*;
use crate::endpoint::{Endpoint, Gate, complete};
use crate::interface::Interface;
use crate::ucx::ucx;

/// UCP copies each message that has no receive into a pool that never shrinks. Handed a few at a time, an application
/// that is catching up posts its receives in between.
const EVENTS_PER_POLL: c_uint = 64;

/// Returns how many callbacks ran.
pub extern "C" fn progress(interface: &Interface) -> c_uint {
    if interface.is_in_port.get() || interface.is_progressing.replace(true) {
        return 0;
    }
    let count = catch_panic(
        Err(Error::BadState("an internal error, printed earlier, has made this interface unusable")),
        #[inline(always)]
        || interface.poll(),
    );
    interface.is_progressing.set(false);
    interface.is_in_port.set(false);
    count.unwrap_or_else(|error| {
        rsfab::warn_once!("{error}");
        catch_panic(0, || interface.fail_all())
    })
}

fn status_of(failure: &Failure) -> Status {
    match failure.fault {
        Fault::PeerDied | Fault::PeerClosed => CONNECTION_RESET,
        Fault::PeerSilent => ENDPOINT_TIMEOUT,
        Fault::Unreachable => UNREACHABLE,
        _ => IO_ERROR,
    }
}

impl Interface {
    #[inline(always)]
    fn poll(&self) -> Result<c_uint> {
        let polled = self.in_port(
            #[inline(always)]
            |port| {
                port.poll(
                    #[inline(always)]
                    |handler, bytes| self.deliver(handler, bytes),
                )
            },
        )?;
        if !polled.has_events && self.waiting.borrow().is_empty() {
            return Ok(polled.messages);
        }
        Ok(polled.messages + self.catch_up(polled.has_events)?)
    }

    #[inline(always)]
    fn deliver(&self, handler: u8, bytes: Span<'_>) {
        // UCP copies with the C library, which is slow to start on lines that another core holds.
        bytes.skip(64).prefetch();
        // SAFETY: UCX keeps a handler in every entry. Without `UCT_CB_PARAM_FLAG_DESC` it lets go of the bytes on return.
        unsafe {
            let AmHandler { callback, argument, .. } =
                (*self.base.get().cast::<BaseIface>()).am[usize::from(handler % HANDLERS)];
            callback(argument, bytes.start(), bytes.len(), 0);
        }
    }

    #[inline(never)]
    fn catch_up(&self, has_events: bool) -> Result<c_uint> {
        let mut count = 0;
        while has_events
            && count < EVENTS_PER_POLL
            && let Some(event) = self.port.next_event()?
        {
            match event {
                Event::Message { handler, mut bytes } => {
                    self.deliver(handler, SpanMut::from(&mut bytes[..]).into_span())
                }
                Event::Flushed { token, failure } => {
                    let (_, completion) = self.flushes.borrow_mut().remove(token);
                    // SAFETY: it was given to a flush, and has just been taken from the table.
                    unsafe { complete(completion, failure.as_ref().map_or(OK, status_of)) };
                }
                Event::Down { key, failure, has_spoken } => {
                    self.lose(key, &failure, has_spoken);
                    continue;
                }
            }
            count += 1;
        }
        let turns = self.waiting.borrow().len();
        for _ in 0..turns {
            let Some(endpoint) = self.waiting.borrow_mut().pop_front() else { break };
            endpoint.is_waiting.set(false);
            count += self.advance(&endpoint)?;
        }
        Ok(count)
    }

    fn lose(&self, key: PeerKey, failure: &Failure, has_spoken: bool) {
        for endpoint in self.endpoints().get(&key).into_iter().flatten() {
            // UCP holds every send back until its greeting is answered, so none would come to fail.
            let is_stuck = !has_spoken && endpoint.last_handler.get() == UCP_AM_ID_WIREUP;
            match endpoint.gate.get() {
                Gate::Failing(_) | Gate::Failed(_) | Gate::PeerClosed => continue,
                _ if failure.fault == Fault::PeerClosed && !is_stuck => endpoint.gate.set(Gate::PeerClosed),
                _ => {
                    endpoint.gate.set(Gate::Failing(status_of(failure)));
                    endpoint.wait();
                }
            }
            // A last message often crosses a goodbye as a job ends.
            endpoint.failure.set((failure.fault != Fault::PeerClosed).then(|| failure.clone().into()));
        }
    }

    /// Once the port is broken, nothing else would end what waits.
    #[cold]
    fn fail_all(&self) -> c_uint {
        for (_, (_, completion)) in self.flushes.take() {
            // SAFETY: it was given to a flush, and has just been taken from the table.
            unsafe { complete(completion, IO_ERROR) };
        }
        let all: Vec<_> = self.endpoints().values().flatten().cloned().collect();
        let unaware = all.iter().filter(|endpoint| !matches!(endpoint.gate.get(), Gate::Failed(_)));
        unaware.inspect(|endpoint| self.report_failure(endpoint, IO_ERROR)).count() as c_uint
    }

    fn report_failure(&self, endpoint: &Rc<Endpoint>, status: Status) {
        endpoint.gate.set(Gate::Failed(status));
        // UCX passes on only the status, so the cause is said here.
        endpoint.failure.take().inspect(|failure| log::warn!("{failure}"));
        // SAFETY: both are open.
        unsafe { (ucx().handle_ep_err)(from_ref(self).cast(), Rc::as_ptr(endpoint).cast(), status) };
    }

    fn advance(&self, endpoint: &Rc<Endpoint>) -> Result<c_uint> {
        if let Gate::Failing(status) = endpoint.gate.get() {
            self.report_failure(endpoint, status);
            return Ok(1);
        }
        let mut count = 0;
        while matches!(endpoint.gate.get(), Gate::Queued | Gate::PeerClosed) && endpoint.can_go_on()? {
            let Some(request) = endpoint.pending.borrow_mut().pop_front() else { break };
            if endpoint.gate.get() == Gate::Queued {
                endpoint.gate.set(if endpoint.pending.borrow().is_empty() {
                    Gate::Open
                } else {
                    Gate::OneSend
                });
            }
            let was_limited = endpoint.gate.get() == Gate::OneSend;
            // SAFETY: a pending request stays valid until its function returns OK, or it is purged.
            let status = unsafe { ((*request).function)(request) };
            let has_sent = was_limited && endpoint.gate.get() == Gate::Queued;
            if status != OK {
                endpoint.pending.borrow_mut().push_front(request);
            }
            if matches!(endpoint.gate.get(), Gate::Open | Gate::OneSend | Gate::Queued) {
                endpoint.gate.set(if endpoint.pending.borrow().is_empty() {
                    Gate::Open
                } else {
                    Gate::Queued
                });
            }
            if status < OK && !has_sent {
                break;
            }
            count += 1;
        }
        if !endpoint.pending.borrow().is_empty() && !matches!(endpoint.gate.get(), Gate::Failed(_)) {
            endpoint.wait();
        }
        Ok(count)
    }
}
