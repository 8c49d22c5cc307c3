//! The calls of `fi_cm` on an active endpoint: its name, connecting, accepting and shutting down.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rsfab::api::{ConnectionEvent, OnEvent, locked};
use rsfab::error::Fault;

use super::{Endpoint, group};
use crate::abi::*;
use crate::connection::arguments::{copy_whole_out, new_address, private_data};
use crate::connection::passive::PassiveEndpoint;
use crate::connection::request::{Request, RequestId, already_answered};
use crate::event_queue::{EventEntry, Events};
use crate::info::attributes::Attributes;
use crate::naming;
use crate::object::*;
use crate::status::*;

pub(super) static OPS: fi_ops_cm = table!(fi_ops_cm {
    setname: set_name, getname: get_name, getpeer: get_peer, connect: connect, listen: unsupported1, accept: accept,
    reject: unsupported4, shutdown: shut_down, join: group::join
} up to join);

/// What an `FI_EP_MSG` endpoint knows of its two ends.
#[derive(Clone, Copy, Default)]
pub(super) struct Ends {
    /// An endpoint that was opened for a request goes by its listener's address, as a TCP socket does.
    local: Option<SocketAddr>,
    /// Until `fi_connect` this is the `dest_addr` of its `fi_info`.
    peer: Option<SocketAddr>,
    /// It has yet to accept this one.
    request: Option<RequestId>,
}

impl Ends {
    /// Reads the `handle` of a new endpoint's attributes, and sets the source to where it is to listen.
    ///
    /// # Safety
    /// The handle is null, a request's, or an open object.
    pub(super) unsafe fn new(asked: &mut Attributes) -> Status<Self> {
        let handle = asked.info.handle;
        if let Some((id, local, peer)) =
            Request::peek(handle.addr(), |id, request| (id, request.local, request.peer()))
        {
            // The listener keeps its port.
            asked.source = Some((asked.source.unwrap_or(local).ip(), 0).into());
            return Ok(Self { local: Some(local), peer, request: Some(id) });
        } else if !handle.is_null() {
            // SAFETY: passed on from the caller.
            let passive = unsafe { AnyHandle::new(handle) }.get::<PassiveEndpoint>();
            let unknown =
                || INVALID.because("the info's handle is no passive endpoint and no unanswered request");
            asked.source = Some(passive.ok_or_else(unknown)?.give_up_address()?);
        }
        Ok(Self { peer: asked.destination, ..Self::default() })
    }
}

impl Endpoint {
    fn ends(&self) -> Status<&Mutex<Ends>> {
        self.owner().ends.as_deref().ok_or(UNSUPPORTED)
    }

    /// Enables the endpoint, and returns what reports its connection's events.
    fn prepare_to_connect(&self) -> Status<OnEvent> {
        self.enable()?;
        let events = self.connection_events()?;
        events.add_poller(self.backing_endpoint()?.event_poller());
        // SAFETY: the owner is open, and its `fid` is not written once the application has it.
        let (fid, context) = unsafe { (fid_of(self.owner()), (*fid_of(self.owner())).fid.context) };
        let entry = EventEntry { fid: fid.addr(), context: context.addr(), data: 0 };
        Ok(Box::new(move |event| report(&events, entry, event)))
    }

    pub(super) fn connection_events(&self) -> Status<Arc<Events>> {
        self.events()
            .ok_or_else(|| Errno(FI_ENOEQ as c_int).because("a connected endpoint needs an event queue"))
    }

    /// Drops what a connection that has been closed would leave behind: its events, and a request that it has not accepted.
    pub(super) fn forget_connection(&self) {
        let Some(ends) = &self.ends else { return };
        if let Some(events) = self.events() {
            // SAFETY: this is the body of an open handle.
            events.forget(unsafe { fid_of(self) }.addr());
        }
        let request = locked(ends).request.take();
        drop(request.and_then(Request::take));
    }
}

fn report(events: &Events, entry: EventEntry, event: ConnectionEvent) {
    match event {
        ConnectionEvent::Connected { data } => events.report_connection(FI_CONNECTED, entry.fid, data),
        ConnectionEvent::Shutdown => events.report_connection(FI_SHUTDOWN, entry.fid, Vec::new()),
        ConnectionEvent::Rejected { data } => events.report_refusal(entry, data),
        // Programs take the data of this error for the server's, so the cause only goes to the log.
        ConnectionEvent::Failed(failure) if failure.fault == Fault::Refused => {
            log::info!("{failure}");
            events.report_refusal(entry, Vec::new());
        }
        ConnectionEvent::Failed(failure) => events.report_failure(entry, failure.fault.into(), failure),
    }
}

unsafe extern "C" fn connect(
    ep: *mut fid_ep,
    address: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the handle is open, the address is null or a socket address, and there are `len` bytes.
    guard(|| unsafe {
        let endpoint = body::<Endpoint>(ep);
        let mut ends = locked(endpoint.ends()?);
        if ends.request.is_some() {
            return Err(
                BAD_STATE.because("an endpoint that was opened for a request accepts it, and cannot connect")
            );
        }
        let peer = if address.is_null() { ends.peer } else { naming::read_socket(address, usize::MAX) };
        let peer = peer.ok_or_else(|| INVALID.because("fi_connect needs an IPv4 or IPv6 socket address"))?;
        let (listener, on_event) = (naming::name_of_socket(peer)?, endpoint.prepare_to_connect()?);
        let engine = endpoint.backing_endpoint()?;
        engine.connect(listener, private_data(data, len), on_event)?;
        ends.peer = Some(peer);
        Ok(engine.event_poller().step_aside()?)
    })
}

unsafe extern "C" fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    guard(|| {
        // SAFETY: the handle is open, and there are `len` bytes.
        let (endpoint, data) = unsafe { (body::<Endpoint>(ep), private_data(data, len)) };
        let mut ends = locked(endpoint.ends()?);
        let unasked = || {
            BAD_STATE.because("fi_accept needs an endpoint that was opened with the fi_info of an FI_CONNREQ")
        };
        let request = ends.request.ok_or_else(unasked)?;
        let on_event = endpoint.prepare_to_connect()?;
        let engine = endpoint.backing_endpoint()?;
        ends.request = None;
        Request::take(request)
            .ok_or_else(already_answered)?
            .answer(|listener, client| Ok(engine.accept(listener, client, data, on_event)?))?;
        Ok(engine.event_poller().step_aside()?)
    })
}

unsafe extern "C" fn shut_down(ep: *mut fid_ep, flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { body::<Endpoint>(ep) };
        endpoint.ends()?;
        if flags != 0 {
            return Err(BAD_FLAGS.because("fi_shutdown takes no flags"));
        }
        Ok(endpoint.backing_endpoint()?.shut_down()?)
    })
}

unsafe extern "C" fn get_name(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    guard(|| unsafe {
        let endpoint = body::<Endpoint>(ep.cast());
        let name = match endpoint.ends().ok().and_then(|ends| locked(ends).local) {
            Some(local) => naming::socket_bytes(local),
            None => naming::bytes_of(&endpoint.backing_endpoint()?.name()?),
        };
        copy_whole_out(&name, out, len)
    })
}

unsafe extern "C" fn get_peer(ep: *mut fid_ep, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    guard(|| unsafe {
        let peer = locked(body::<Endpoint>(ep).ends()?).peer.ok_or(Errno(FI_ENOTCONN))?;
        copy_whole_out(&naming::socket_bytes(peer), out, len)
    })
}

unsafe extern "C" fn set_name(ep: *mut fid, name: *mut c_void, len: usize) -> c_int {
    guard(|| {
        // SAFETY: the handle is open, and the name has `len` bytes.
        let (endpoint, address) = unsafe { (body::<Endpoint>(ep.cast()).owner(), new_address(name, len)?) };
        endpoint.rename(address)?;
        if let Some(ends) = &endpoint.ends {
            locked(ends).local = None;
        }
        Ok(())
    })
}
