//! Opening endpoints, contexts and aliases.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use rsfab::api::{self, CONTEXTS, EndpointOptions, Identity, Secret, Sources};

use super::{Backing, Direction, Endpoint, Role, atomic, collective, message, options, rma, tagged};
use crate::abi::*;
use crate::domain::Domain;
use crate::info::check::capabilities;
use crate::info::offer::{Attributes, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::naming;
use crate::object::*;
use crate::status::*;

static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: options::cancel, getopt: options::get, setopt: options::set, tx_ctx: open_transmit_context,
    rx_ctx: open_receive_context, rx_size_left: options::room_left, tx_size_left: options::room_left
} up to tx_size_left);

static CONNECTION_OPS: fi_ops_cm = table!(fi_ops_cm {
    setname: unsupported3, getname: options::get_name, getpeer: unsupported3, connect: unsupported4,
    listen: unsupported1, accept: unsupported3, reject: unsupported4, shutdown: unsupported2, join: collective::join
} up to join);

impl Endpoint {
    /// `defaults` are the flags for transmitting and for receiving.
    fn new(domain: Handle<Domain>, role: Role, backing: Backing, caps: u64, defaults: [u64; 2]) -> Self {
        let direction = |defaults: u64| Direction { defaults: defaults.into(), forced: 0.into() };
        Self {
            backing,
            transmit: direction(defaults[0] & TRANSMIT_DEFAULTS),
            receive: direction(defaults[1] & RECEIVE_DEFAULTS),
            caps,
            is_enabled: matches!(role, Role::SharedReceive).into(),
            role,
            domain,
            addresses: OnceLock::new(),
            events: OnceLock::new(),
            bound: Mutex::default(),
        }
    }

    /// One that posts to the same endpoint of the engine.
    fn derive(&self, role: Role, context_index: u8) -> Self {
        let defaults = [&self.transmit, &self.receive].map(|direction| direction.defaults.load(Relaxed));
        let backing = match &self.backing {
            Backing::Endpoint(endpoint) => Backing::Endpoint(endpoint.context(context_index)),
            Backing::SharedReceives(shared) => Backing::SharedReceives(shared.clone()),
        };
        Self::new(self.domain.clone(), role, backing, self.caps, defaults)
    }

    /// # Safety
    /// `out` is writable.
    unsafe fn publish(self, class: u32, out: *mut *mut fid_ep, context: *mut c_void) -> Status {
        let fid = fid_ep {
            fid: fid { fclass: class as usize, ..header::<Self>(context) },
            ops: table_pointer(&OPS),
            cm: table_pointer(&CONNECTION_OPS),
            msg: table_pointer(&message::OPS),
            rma: table_pointer(&rma::OPS),
            tagged: table_pointer(&tagged::OPS),
            atomic: table_pointer(&atomic::OPS),
            collective: table_pointer(&collective::OPS),
        };
        // SAFETY: passed on from the caller.
        unsafe { publish(self, fid, out) }
    }
}

pub(crate) unsafe extern "C" fn open<const IS_SCALABLE: bool>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the domain is open and the info valid.
        let (domain, asked) = unsafe { (share::<Domain>(domain), Attributes::read(required(info, "info")?)) };
        if !matches!(asked.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM) {
            return Err(INVALID.because("rsfab offers only FI_EP_RDM endpoints"));
        }
        let contexts = [asked.endpoint.tx_ctx_cnt, asked.endpoint.rx_ctx_cnt]
            .map(|count| if count == SHARED_CONTEXT { 0 } else { count.max(1) });
        if IS_SCALABLE && contexts.iter().any(|&count| count > CONTEXTS) {
            return Err(
                INVALID.because(format_args!("a scalable endpoint has at most {CONTEXTS} contexts each way"))
            );
        }
        let caps = capabilities(asked.info.caps);
        let is_by_socket = naming::SOCKET_FORMATS.contains(&domain.address_format);
        let address = is_by_socket
            .then(|| asked.source.unwrap_or(naming::wildcard(domain.address_format == FI_SOCKADDR_IN6, 0)));
        let secret =
            Secret::new(if asked.endpoint_key.is_empty() { &domain.key } else { &asked.endpoint_key });
        let sources = match (caps & FI_SOURCE, caps & FI_SOURCE_ERR) {
            (0, _) => Sources::Hidden,
            (_, 0) => Sources::Shown,
            _ => Sources::Required,
        };
        let options = EndpointOptions {
            identity: Identity { address, secret },
            sources,
            remote_access: remote_access(caps),
        };
        let backing = Backing::Endpoint(api::Endpoint::open(&domain.engine, options)?);
        let (role, class) =
            if IS_SCALABLE { (Role::Scalable(contexts), FI_CLASS_SEP) } else { (Role::Plain, FI_CLASS_EP) };
        // SAFETY: `out` is writable.
        unsafe {
            Endpoint::new(domain, role, backing, caps, [asked.transmit.op_flags, asked.receive.op_flags])
                .publish(class, out, context)
        }
    })
}

/// # Safety
/// The handle is open, and `out` writable.
unsafe fn open_context(
    ep: *mut fid_ep,
    (direction, index): (u64, c_int),
    defaults: Option<u64>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: passed on from the caller.
    guard(|| unsafe {
        let parent = share::<Endpoint>(ep);
        let Role::Scalable(counts) = parent.role else { return Err(UNSUPPORTED) };
        let (count, class) =
            if direction == FI_SEND { (counts[0], FI_CLASS_TX_CTX) } else { (counts[1], FI_CLASS_RX_CTX) };
        let context_index =
            u8::try_from(index).ok().filter(|&context_index| usize::from(context_index) < count);
        let context_index = context_index.ok_or_else(|| {
            INVALID.because(format_args!("context {index} is not among the endpoint's {count}"))
        })?;
        let endpoint = parent.derive(Role::Context(parent.clone(), direction), context_index);
        defaults.map_or(Ok(()), |flags| endpoint.set_defaults(flags & !(FI_SEND | FI_RECV) | direction))?;
        endpoint.publish(class, out, context)
    })
}

unsafe extern "C" fn open_transmit_context(
    ep: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, `attr` null or valid, and `out` writable.
    unsafe { open_context(ep, (FI_SEND, index), attr.as_ref().map(|attr| attr.op_flags), out, context) }
}

unsafe extern "C" fn open_receive_context(
    ep: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, `attr` null or valid, and `out` writable.
    unsafe { open_context(ep, (FI_RECV, index), attr.as_ref().map(|attr| attr.op_flags), out, context) }
}

/// # Safety
/// `parent` is the body of an open handle, and the alias has a place for the new one.
pub(super) unsafe fn open_alias(parent: &Endpoint, alias: &fi_alias) -> Status {
    // SAFETY: passed on from the caller.
    unsafe {
        let fid = fid_of(parent);
        let endpoint = parent.derive(Role::Alias(share(fid)), parent.context_index());
        endpoint.set_defaults(alias.flags)?;
        endpoint.publish((*fid).fid.fclass as u32, alias.fid.cast(), (*fid).fid.context)
    }
}

pub(crate) unsafe extern "C" fn open_shared_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, `attr` null or valid, and `out` writable.
    guard(|| unsafe {
        let (domain, (caps, defaults)) =
            (share::<Domain>(domain), attr.as_ref().map_or((0, 0), |attr| (attr.caps, attr.op_flags)));
        let backing = Backing::SharedReceives(api::SharedReceives::open(&domain.engine)?);
        Endpoint::new(domain, Role::SharedReceive, backing, caps, [0, defaults]).publish(
            FI_CLASS_SRX_CTX,
            out,
            context,
        )
    })
}

/// An endpoint's queue to transmit costs nothing until it is used, so there is nothing to share.
pub(super) struct SharedTransmit(pub(super) Handle<Domain>);

impl Kind for SharedTransmit {
    type Fid = fid_stx;
    const CLASS: u32 = FI_CLASS_STX_CTX;

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        Some(&self.0.engine)
    }
}

static SHARED_TRANSMIT_OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: unsupported_transfer2, getopt: unsupported5, setopt: unsupported5, tx_ctx: unsupported5, rx_ctx: unsupported5,
    rx_size_left: options::room_left, tx_size_left: options::room_left
} up to tx_size_left);

pub(crate) unsafe extern "C" fn open_shared_transmit(
    domain: *mut fid_domain,
    _attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    let fid = fid_stx { fid: header::<SharedTransmit>(context), ops: table_pointer(&SHARED_TRANSMIT_OPS) };
    // SAFETY: the domain is open and `out` writable.
    guard(|| unsafe { publish(SharedTransmit(share(domain)), fid, out) })
}
