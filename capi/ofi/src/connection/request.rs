//! `FI_CLASS_CONNREQ`: the `handle` in the `fi_info` of an `FI_CONNREQ` event.
//!
//! A handle ends when its request is answered, but it lives on in the application's `fi_info`. Programs reject one again
//! on their error paths, or open an endpoint with it. So a handle is looked up in a table, its memory is never freed, and
//! it is used again only after many others.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use rsfab::api::{Client, locked};

use super::listener::Listener;
use crate::abi::*;
use crate::status::*;

/// So many handles rest between two uses.
const RESTING_HANDLES: usize = 4096;

/// A request that has yet to be answered. Dropping it rejects it.
pub(crate) struct Request {
    listener: Arc<Listener>,
    /// It is taken by the answer.
    client: Option<Client>,
    /// The client has reached the listener at this address.
    pub(crate) local: SocketAddr,
}

/// Names a request for as long as an endpoint may keep it, which can be longer than its handle rests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RequestId {
    handle: usize,
    serial: u64,
}

#[derive(Default)]
struct Published {
    /// These are by handle, each with its serial number.
    requests: HashMap<usize, (u64, Request)>,
    resting: VecDeque<usize>,
    next_serial: u64,
}

impl Published {
    fn end(&mut self, handle: usize) -> Option<Request> {
        let (_, request) = self.requests.remove(&handle)?;
        self.resting.push_back(handle);
        Some(request)
    }
}

fn published() -> MutexGuard<'static, Published> {
    static PUBLISHED: LazyLock<Mutex<Published>> = LazyLock::new(Mutex::default);
    locked(&PUBLISHED)
}

pub(crate) fn already_answered() -> Errno {
    INVALID.because("the handle is not that of an unanswered connection request")
}

impl Request {
    /// The caller has counted it among the listener's unanswered ones.
    pub(super) fn new(listener: Arc<Listener>, client: Client, local: SocketAddr) -> Self {
        Self { listener, client: Some(client), local }
    }

    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        self.client?.name.socket()
    }

    /// Has `answer` tell the client, who is rejected if that fails.
    pub(crate) fn answer(mut self, answer: impl FnOnce(&Listener, Client) -> Status) -> Status {
        answer(&self.listener, self.client.ok_or(BAD_STATE)?)?;
        self.client = None;
        Ok(())
    }

    /// Returns the handle by which the application knows it from now on.
    pub(super) fn publish(self) -> *mut fid {
        let published = &mut *published();
        let has_rested = published.resting.len() > RESTING_HANDLES;
        let handle = published.resting.pop_front_if(|_| has_rested).unwrap_or_else(|| {
            let (fclass, context) = (FI_CLASS_CONNREQ as usize, std::ptr::null_mut());
            Box::into_raw(Box::new(fid { fclass, context, ops: table_pointer(&OPS) })).expose_provenance()
        });
        published.next_serial += 1;
        published.requests.insert(handle, (published.next_serial, self));
        std::ptr::with_exposed_provenance_mut(handle)
    }

    /// Calls `read` with the request behind a handle, if it is one that has yet to be answered.
    pub(crate) fn peek<R>(handle: usize, read: impl FnOnce(RequestId, &Self) -> R) -> Option<R> {
        let published = published();
        let (serial, request) = published.requests.get(&handle)?;
        Some(read(RequestId { handle, serial: *serial }, request))
    }

    /// Takes a request unless it has been answered, and ends its handle.
    pub(crate) fn take(id: RequestId) -> Option<Self> {
        let mut published = published();
        published.requests.get(&id.handle).filter(|(serial, _)| *serial == id.serial)?;
        published.end(id.handle)
    }

    pub(super) fn take_by_handle(handle: *mut fid) -> Status<Self> {
        let request = published().end(handle.addr());
        request.ok_or_else(already_answered)
    }

    /// Rejects the requests that keep a port open after its passive endpoint has been closed.
    pub(super) fn reject_those_holding(port: u16) {
        let mut published = published();
        let holds_port = |listener: &Listener| listener.is_orphaned() && listener.address().port() == port;
        let holding = published.requests.iter().filter(|(_, (_, request))| holds_port(&request.listener));
        let handles: Vec<usize> = holding.map(|(&handle, _)| handle).collect();
        let requests: Vec<Self> = handles.into_iter().filter_map(|handle| published.end(handle)).collect();
        // The last of them closes the listener, which may wait.
        drop((published, requests));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.listener.unanswered.fetch_sub(1, Relaxed);
        if let Some(client) = self.client {
            // Only a poisoned lock or a fork can fail this.
            _ = self.listener.reject(client, &[]);
        }
    }
}

static OPS: fi_ops = table!(fi_ops {
    close: close, bind: unsupported3, control: unsupported3, ops_open: unsupported5
} up to ops_open);

/// Closing a request rejects it.
extern "C" fn close(handle: *mut fid) -> c_int {
    guard(|| Request::take_by_handle(handle).map(drop))
}
