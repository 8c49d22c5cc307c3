//! `FI_CLASS_CONNREQ`: the `handle` in the `fi_info` of an `FI_CONNREQ` event.
//!
//! A handle ends when its request is answered. Programs reject one again on their error paths, so each is looked up in a
//! table before it is followed.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use rsfab::api::{Client, locked};

use super::listener::Listener;
use crate::abi::*;
use crate::object::*;
use crate::status::*;

/// A request that has yet to be answered. Dropping it rejects it.
pub(crate) struct Request {
    listener: Arc<Listener>,
    /// It is taken by the answer.
    client: Option<Client>,
    /// The client has reached the listener at this address.
    pub(crate) local: SocketAddr,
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
        let mut handle = std::ptr::null_mut();
        // SAFETY: `handle` is writable.
        _ = unsafe {
            publish(RequestHandle, new_fid::<RequestHandle>(std::ptr::null_mut()), &raw mut handle)
        };
        published().insert(handle.addr(), self);
        handle
    }

    /// Calls `read` with the request behind a handle, if it is one that has yet to be answered.
    pub(crate) fn peek<R>(handle: usize, read: impl FnOnce(&Self) -> R) -> Option<R> {
        published().get(&handle).map(read)
    }

    /// Takes the request behind a handle, and ends the handle.
    pub(crate) fn take(handle: usize) -> Status<Self> {
        let request = published().remove(&handle);
        let request = request
            .ok_or_else(|| INVALID.because("the handle is not that of an unanswered connection request"))?;
        // SAFETY: the handle was in the table, so it came from `publish` and is open.
        unsafe { unpublish::<RequestHandle>(std::ptr::with_exposed_provenance_mut(handle)) };
        Ok(request)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.listener.unanswered.fetch_sub(1, Relaxed);
        if let Some(client) = self.client {
            _ = self.listener.reject(client, &[]);
        }
    }
}

fn published() -> MutexGuard<'static, HashMap<usize, Request>> {
    static PUBLISHED: LazyLock<Mutex<HashMap<usize, Request>>> = LazyLock::new(Mutex::default);
    locked(&PUBLISHED)
}

struct RequestHandle;

impl FidClass for RequestHandle {
    type Fid = fid;
    const CLASS: u32 = FI_CLASS_CONNREQ;

    fn is_in_own_process(&self) -> bool {
        true
    }

    /// Closing a request rejects it.
    fn close(&self) -> Status {
        // SAFETY: this is the body of an open handle.
        let request = published().remove(&unsafe { fid_of(self) }.addr());
        drop(request);
        Ok(())
    }
}
