//! `fid_pep`.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use rsfab::api::{ConnectionRequest, Identity, PRIVATE_DATA_LIMIT, host, locked};

use rsfab::settings::Selection;

use super::arguments::{change_address, copy_whole_out, new_address, private_data, with_port};
use super::listener::Listener;
use super::request::Request;
use crate::abi::*;
use crate::endpoint::identity::identity;
use crate::event_queue::{EventQueue, Events};
use crate::fabric::Fabric;
use crate::info::attributes::{self, Attributes};
use crate::object::*;
use crate::status::*;
use crate::{naming, provider};

/// So many requests may be unanswered, unless `FI_BACKLOG` says otherwise. Further ones are rejected.
const BACKLOG: usize = 1 << 16;

/// The object behind a `fid_pep`. It holds its address from the start, and reports requests once it listens.
pub(crate) struct PassiveEndpoint {
    _fabric: Handle<Fabric>,
    /// Each request's `fi_info` is made from these.
    attributes: Arc<SharedAttributes>,
    state: Mutex<State>,
    backlog: Arc<AtomicUsize>,
    events: OnceLock<Handle<EventQueue>>,
    process: u32,
}

struct State {
    identity: Identity,
    /// It is `None` once an active endpoint has taken the address over.
    listener: Option<Arc<Listener>>,
    is_listening: bool,
}

struct SharedAttributes(Attributes);

// SAFETY: the pointers in the attributes are never followed.
unsafe impl Send for SharedAttributes {}
// SAFETY: as above.
unsafe impl Sync for SharedAttributes {}

impl State {
    fn listener(&self) -> Status<&Arc<Listener>> {
        let gone = || BAD_STATE.because("the passive endpoint has given its address to an active one");
        self.listener.as_ref().ok_or_else(gone)
    }

    fn check_not_listening(&self) -> Status {
        if self.is_listening {
            Err(BAD_STATE.because("the passive endpoint is listening already"))
        } else {
            Ok(())
        }
    }
}

impl FidClass for PassiveEndpoint {
    type Fid = fid_pep;
    const CLASS: u32 = FI_CLASS_PEP;

    fn is_in_own_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// The requests that the application has not read yet are rejected.
    fn close(&self) -> Status {
        if let Some(listener) = &locked(&self.state).listener {
            listener.orphan()?;
        }
        if let Some(queue) = self.events.get() {
            // SAFETY: this is the body of an open handle.
            queue.events.forget(unsafe { fid_of(self) }.addr());
        }
        Ok(())
    }

    fn bind(&self, other: AnyHandle, _flags: u64) -> Status {
        let bound = other.get::<EventQueue>().and_then(|events| self.events.set(events).ok());
        bound.ok_or_else(|| INVALID.because("a passive endpoint binds to one event queue"))
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        if command != FI_BACKLOG {
            return Err(UNSUPPORTED);
        }
        // SAFETY: the command takes an `int`.
        let backlog = *unsafe { required(argument.cast::<c_int>(), "backlog") }?;
        let backlog =
            usize::try_from(backlog).map_err(|_| INVALID.because("a backlog cannot be negative"))?;
        self.backlog.store(backlog.max(1), Relaxed);
        Ok(())
    }
}

impl PassiveEndpoint {
    /// Frees its address for an active endpoint, and returns that.
    pub(crate) fn give_up_address(&self) -> Status<SocketAddr> {
        let mut state = locked(&self.state);
        state.check_not_listening()?;
        let address = state.listener()?.address();
        state.listener = None;
        Ok(address)
    }

    fn listen(&self, fid: usize) -> Status {
        let queue = self.events.get();
        let queue = queue
            .ok_or_else(|| Errno(FI_ENOEQ as c_int).because("a passive endpoint needs an event queue"))?;
        let mut state = locked(&self.state);
        state.check_not_listening()?;
        let listener = state.listener()?;
        let bound = state.identity.address.unwrap_or(listener.address());
        let (shared, events) = (Arc::downgrade(listener), queue.events.clone());
        let (attributes, backlog) = (self.attributes.clone(), self.backlog.clone());
        // Closing the passive endpoint ends these calls first, so none of them drops the last share of the listener.
        listener.listen(Some(Box::new(move |request| {
            let listener =
                shared.upgrade().filter(|listener| listener.unanswered.load(Relaxed) < backlog.load(Relaxed));
            listener
                .map(|listener| report(&events, fid, listener, (bound, attributes.clone()), request))
                .is_some()
        })))?;
        queue.events.add_poller(listener.event_poller());
        listener.event_poller().step_aside()?;
        state.is_listening = true;
        Ok(())
    }
}

/// Queues an `FI_CONNREQ`. Its `fi_info` is large, and so is made only when the event is read.
fn report(
    events: &Events,
    fid: usize,
    listener: Arc<Listener>,
    (bound, attributes): (SocketAddr, Arc<SharedAttributes>),
    ConnectionRequest { client, dialled, data }: ConnectionRequest,
) {
    listener.unanswered.fetch_add(1, Relaxed);
    let local = listener.address();
    let mut request = Request::new(listener, client, local);
    let make_info = move || {
        let source = source_for(bound, dialled, local.port());
        if !source.ip().is_unspecified() {
            request.local = source;
        }
        let mut attributes =
            Attributes { source: Some(source), destination: request.peer(), ..attributes.0.clone() };
        attributes.info.handle = request.publish();
        attributes::export(attributes).expose_provenance()
    };
    events.report_request(fid, Box::new(make_info), data);
}

/// Returns where an accepted endpoint listens. A listener on every interface uses the address that the client has
/// reached it by, if that is one of this host's.
fn source_for(bound: SocketAddr, dialled: SocketAddr, port: u16) -> SocketAddr {
    let is_everywhere = bound.ip().is_unspecified()
        && provider::settings().is_ok_and(|settings| matches!(settings.interfaces, Selection::Any));
    let is_own = || host::source_address_for(dialled).is_ok_and(|own| own == dialled.ip());
    (if is_everywhere && is_own() { dialled.ip() } else { bound.ip() }, port).into()
}

static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: unsupported_transfer2, getopt: get_option, setopt: set_option, tx_ctx: unsupported5, rx_ctx: unsupported5,
    rx_size_left: unsupported_transfer1, tx_size_left: unsupported_transfer1
} up to tx_size_left);

static CONNECTION_OPS: fi_ops_cm = table!(fi_ops_cm {
    setname: set_name, getname: get_name, getpeer: unsupported3, connect: unsupported4, listen: listen,
    accept: unsupported3, reject: reject, shutdown: unsupported2, join: unsupported5
} up to join);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the fabric is open, the info null or valid, and `out` writable.
    guard(|| unsafe {
        let mut asked = Attributes::read(required(info, "info")?);
        if asked.endpoint.type_ != FI_EP_MSG {
            return Err(INVALID.because("a passive endpoint needs the type FI_EP_MSG"));
        }
        asked.provider_name.get_or_insert_with(|| provider::NAME.to_owned());
        let identity = identity(&asked, asked.info.addr_format, &asked.domain_key)?;
        let listener = Some(Listener::open(identity)?);
        let passive = PassiveEndpoint {
            _fabric: clone_handle(fabric),
            attributes: Arc::new(SharedAttributes(asked)),
            state: Mutex::new(State { identity, listener, is_listening: false }),
            backlog: Arc::new(BACKLOG.into()),
            events: OnceLock::new(),
            process: std::process::id(),
        };
        let fid = fid_pep {
            fid: new_fid::<PassiveEndpoint>(context),
            ops: table_pointer(&OPS),
            cm: table_pointer(&CONNECTION_OPS),
        };
        publish(passive, fid, out)
    })
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    // SAFETY: the handle is open.
    guard(|| unsafe { body::<PassiveEndpoint>(pep) }.listen(pep.addr()))
}

unsafe extern "C" fn reject(_: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
    guard(|| {
        // SAFETY: there are `len` bytes.
        let data = unsafe { private_data(data, len) };
        Request::take_by_handle(handle)?.answer(|listener, client| Ok(listener.reject(client, data)?))
    })
}

unsafe extern "C" fn get_name(pep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    guard(|| unsafe {
        let address = locked(&body::<PassiveEndpoint>(pep.cast()).state).listener()?.address();
        copy_whole_out(&naming::socket_bytes(address), out, len)
    })
}

unsafe extern "C" fn set_name(pep: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the handle is open, and the name has `len` bytes.
    guard(|| unsafe {
        let mut state = locked(&body::<PassiveEndpoint>(pep.cast()).state);
        state.check_not_listening()?;
        let current = state.listener()?.address();
        let old = with_port(state.identity.address.unwrap_or(current), current.port());
        change_address(old, new_address(name, len)?, |address| {
            let identity = Identity { address: Some(address), ..state.identity };
            state.listener = Some(Listener::open(identity)?);
            state.identity = identity;
            Ok(())
        })
    })
}

unsafe extern "C" fn get_option(
    _: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    guard(|| {
        if (level as u32, name as u32) != (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE) {
            return Err(Errno(FI_ENOPROTOOPT));
        }
        // SAFETY: `value` has room for `*len` bytes.
        unsafe { copy_whole_out(&PRIVATE_DATA_LIMIT.to_ne_bytes(), value, len) }
    })
}

extern "C" fn set_option(_: *mut fid, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    -FI_ENOPROTOOPT
}
