//! The operations whose ends UCX waits for, and telling it of those ends.

use std::cell::RefCell;
use std::ffi::c_void;
use std::rc::Rc;

use rsfab::api::{CompletionInfo, Failed, Flags, Read};
use rsfab::error::{Failure, Fault, Result};
use slab::Slab;

use crate::abi::*;
use crate::endpoint::{Endpoint, State};
use crate::interface::Interface;

/// The context of an operation that is not in the table has this bit, and its endpoint's number.
const UNTRACKED: u64 = 1 << 63;

/// What an operation is, as far as its end depends on that.
pub(crate) enum Kind {
    Flush,
    Transfer,
    /// A get whose bytes are to be handed to a callback.
    Unpack {
        callback: UnpackCallback,
        argument: *mut c_void,
        bytes: Vec<u8>,
    },
}

struct Operation {
    endpoint: Rc<Endpoint>,
    /// It is null if UCX gave none, or has been told that the operation was cancelled.
    completion: *mut Completion,
    kind: Kind,
}

/// The flushes of one interface, and its operations that have a buffer. The key of each is its context in the port.
#[derive(Default)]
pub(crate) struct Operations(RefCell<Slab<Operation>>);

impl Operations {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Returns what the port is to be given for the operation that [`Self::insert`] takes next.
    pub(crate) fn next(&self, flags: Flags) -> CompletionInfo {
        CompletionInfo { context: self.0.borrow().vacant_key() as u64, flags: flags | Flags::REPORT }
    }

    pub(crate) fn insert(&self, endpoint: &Rc<Endpoint>, completion: *mut Completion, kind: Kind) {
        endpoint.outstanding.update(|count| count + 1);
        self.0.borrow_mut().insert(Operation { endpoint: endpoint.clone(), completion, kind });
    }

    fn remove(&self, context: u64) -> Option<Operation> {
        let operation = self.0.borrow_mut().try_remove(context as usize)?;
        operation.endpoint.outstanding.update(|count| count - 1);
        Some(operation)
    }

    /// Ends them all. Nothing may touch their buffers any more.
    pub(crate) fn fail_all(&self, status: Status) {
        for (_, operation) in self.0.take() {
            operation.endpoint.outstanding.set(0);
            // SAFETY: it has just been taken from the table.
            unsafe { complete(operation.completion, status) };
        }
    }
}

/// Returns what the port is to be given for an operation that UCX counts as complete at once. Only its failure is reported.
#[inline(always)]
pub(crate) fn untracked(endpoint: &Endpoint, flags: Flags) -> CompletionInfo {
    CompletionInfo { context: UNTRACKED | endpoint.number, flags }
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

pub(crate) fn status_of(failure: &Failure) -> Status {
    match failure.fault {
        Fault::PeerDied | Fault::PeerClosed => CONNECTION_RESET,
        Fault::PeerSilent => ENDPOINT_TIMEOUT,
        Fault::Unreachable => UNREACHABLE,
        _ => IO_ERROR,
    }
}

impl Interface {
    /// Tells UCX of the operations that had ended when this was called. Returns how many.
    #[inline(never)]
    pub(crate) fn take_completions(&self) -> usize {
        let queue = self.port.completions();
        let count = queue.waiting();
        let mut searched_for = None;
        for _ in 0..count {
            let mut context = 0;
            if queue.read(1, |_, completion| context = completion.context) != Read::FailureNext {
                self.end_operation(context, None);
            } else if let Some(Failed { completion, failure, .. }) = queue.read_failure() {
                if completion.context & UNTRACKED == 0 {
                    self.end_operation(completion.context, Some(&failure));
                } else if searched_for.replace(completion.context) != Some(completion.context) {
                    self.fail_numbered_endpoint(completion.context & !UNTRACKED, &failure);
                }
            }
        }
        count
    }

    #[cold]
    fn fail_numbered_endpoint(&self, number: u64, failure: &Failure) {
        if let Some(endpoint) = self.endpoints().values().flatten().find(|endpoint| endpoint.number == number)
        {
            endpoint.fail(failure);
        }
    }

    fn end_operation(&self, context: u64, failure: Option<&Failure>) {
        let Some(Operation { endpoint, completion, kind }) = self.operations.remove(context) else { return };
        let mut status = failure.map_or(OK, status_of);
        match (kind, failure, endpoint.state.get()) {
            // A put before it may have been lost.
            (Kind::Flush, None, State::Failing(cause) | State::Failed(cause)) => status = cause,
            (Kind::Flush, ..) | (Kind::Transfer, None, _) => {}
            // As on an RDMA adapter, the endpoint fails too. UCP counts on that to end what the peer is waiting for.
            (_, Some(failure), _) => endpoint.fail(failure),
            // SAFETY: these were given to the get, which has not been cancelled.
            (Kind::Unpack { callback, argument, bytes }, None, _) => unsafe {
                callback(argument, bytes.as_ptr(), bytes.len())
            },
        }
        // SAFETY: it has just been taken from the table.
        unsafe { complete(completion, status) };
    }

    /// Lets go of the buffers of an endpoint's operations, and completes those as cancelled.
    pub(crate) fn cancel_operations(&self, endpoint: &Rc<Endpoint>) -> Result<()> {
        let table = &self.operations.0;
        let is_own = |operation: &Operation| Rc::ptr_eq(&operation.endpoint, endpoint);
        let withdrawn =
            self.port.withdraw(&endpoint.to, |key| table.borrow().get(key as usize).is_some_and(is_own))?;
        let mut completions = Vec::new();
        // The others have ended already, and stay in the table until the port's queue says so.
        for (_, operation) in table.borrow_mut().iter_mut().filter(|(_, operation)| is_own(operation)) {
            completions.push(std::mem::take(&mut operation.completion));
            operation.kind = Kind::Flush;
        }
        for context in withdrawn {
            self.operations.remove(context);
        }
        // The callbacks may call back in, so they run only once the table is no longer borrowed.
        for completion in completions {
            // SAFETY: it has just been taken from the table.
            unsafe { complete(completion, CANCELED) };
        }
        Ok(())
    }
}
