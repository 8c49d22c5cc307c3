//! The poll, in which all of UCX's callbacks run: handlers, completions, errors and pending requests.

use std::ffi::c_uint;
use std::ptr::from_ref;
use std::rc::Rc;

use rsfab::active::{Event, HANDLERS};
use rsfab::error::{Failure, Fault, Result, fence_or};
use rsfab::path::name::PeerKey;
use rsfab::sys::span::Span;

use crate::abi::*;
use crate::endpoint::{Endpoint, Gate, complete};
use crate::interface::Interface;
use crate::ucx::ucx;

/// Returns how many callbacks ran.
pub extern "C" fn progress(interface: &Interface) -> c_uint {
    if interface.is_in_port.get() || interface.is_progressing.replace(true) {
        return 0;
    }
    let count = fence_or(
        Ok(0),
        #[inline(always)]
        || interface.poll(),
    );
    interface.is_progressing.set(false);
    count.unwrap_or_else(|error| {
        rsfab::warn_once!("{error}");
        0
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
        while has_events && let Some(event) = self.port.next_event()? {
            match event {
                Event::Message { handler, bytes } => self.deliver(handler, bytes[..].into()),
                Event::Flushed { token, failure } => {
                    let (_, completion) = self.flushes.borrow_mut().remove(token);
                    // SAFETY: it was given to a flush, and has just been taken from the table.
                    unsafe { complete(completion, failure.as_ref().map_or(OK, status_of)) };
                }
                Event::Down { key, failure } => {
                    self.lose(key, &failure);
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

    fn lose(&self, key: PeerKey, failure: &Failure) {
        for endpoint in self.endpoints.borrow().get(&key).into_iter().flatten() {
            match endpoint.gate.get() {
                Gate::Failing(_) | Gate::Failed(_) | Gate::PeerClosed => continue,
                Gate::Open if failure.fault == Fault::PeerClosed => endpoint.gate.set(Gate::PeerClosed),
                _ => {
                    endpoint.gate.set(Gate::Failing(status_of(failure)));
                    endpoint.wait();
                }
            }
            // A last message often crosses a goodbye as a job ends.
            endpoint.failure.set((failure.fault != Fault::PeerClosed).then(|| failure.clone().into()));
        }
    }

    fn advance(&self, endpoint: &Rc<Endpoint>) -> Result<c_uint> {
        if let Gate::Failing(status) = endpoint.gate.get() {
            endpoint.gate.set(Gate::Failed(status));
            // UCX passes on only the status, so the cause is said here.
            endpoint.failure.take().inspect(|failure| log::warn!("{failure}"));
            // SAFETY: both are open.
            unsafe { (ucx().handle_ep_err)(from_ref(self).cast(), Rc::as_ptr(endpoint).cast(), status) };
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
