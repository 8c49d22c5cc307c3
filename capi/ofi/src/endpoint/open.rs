//! Opening endpoints, contexts and aliases.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use rsfab::api::{self, CONTEXTS, EndpointOptions, Side, Sources};

use super::identity::identity;
use super::{
    Backing, Endpoint, Role, SideFlags, atomic, collective, group, message, options, rma, side_named_by,
    tagged,
};
use crate::abi::*;
use crate::domain::Domain;
use crate::info::attributes::Attributes;
use crate::info::negotiate::capabilities;
use crate::info::supported::{RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::object::*;
use crate::status::*;

static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: options::cancel, getopt: options::get, setopt: options::set, tx_ctx: open_transmit_context,
    rx_ctx: open_receive_context, rx_size_left: options::room_left, tx_size_left: options::room_left
} up to tx_size_left);

static CONNECTION_OPS: fi_ops_cm = table!(fi_ops_cm {
    setname: unsupported3, getname: options::get_name, getpeer: unsupported3, connect: unsupported4,
    listen: unsupported1, accept: unsupported3, reject: unsupported4, shutdown: unsupported2, join: group::join
} up to join);

/// The `op_flags` that a new endpoint starts with.
pub(super) struct DefaultFlags {
    pub(super) transmit: u64,
    pub(super) receive: u64,
}

impl Endpoint {
    pub(super) fn new(
        domain: Handle<Domain>,
        role: Role,
        backing: Backing,
        caps: u64,
        defaults: DefaultFlags,
    ) -> Self {
        let side_flags = |defaults: u64| SideFlags { default_flags: defaults.into(), forced_flags: 0.into() };
        Self {
            backing,
            transmit: side_flags(defaults.transmit & TRANSMIT_DEFAULTS),
            receive: side_flags(defaults.receive & RECEIVE_DEFAULTS),
            caps,
            is_enabled: matches!(role, Role::SharedReceive).into(),
            role,
            domain,
            addresses: OnceLock::new(),
            events: OnceLock::new(),
            bound: Mutex::default(),
        }
    }

    /// Makes an alias or a context, which posts to the same object of the engine as this endpoint.
    fn new_child(&self, role: Role, context_index: u8) -> Self {
        let defaults = DefaultFlags {
            transmit: self.transmit.default_flags.load(Relaxed),
            receive: self.receive.default_flags.load(Relaxed),
        };
        let backing = match &self.backing {
            Backing::Endpoint(endpoint) => Backing::Endpoint(endpoint.context(context_index)),
            Backing::SharedReceives(shared) => Backing::SharedReceives(shared.clone()),
        };
        Self::new(self.domain.clone(), role, backing, self.caps, defaults)
    }

    /// Hands the endpoint to the application, as an object of the class `fclass`.
    ///
    /// # Safety
    /// `out` is writable.
    pub(super) unsafe fn publish(self, fclass: u32, out: *mut *mut fid_ep, context: *mut c_void) -> Status {
        let (msg, tagged) = if !self.domain.device_memory.is_absent() {
            (&message::OPS_WITH_GPUS, &tagged::OPS_WITH_GPUS)
        } else if self.domain.keeps_its_pages() {
            (&message::DESCRIBED_OPS, &tagged::DESCRIBED_OPS)
        } else {
            (&message::OPS, &tagged::OPS)
        };
        let fid = fid_ep {
            fid: fid { fclass: fclass as usize, ..new_fid::<Self>(context) },
            ops: table_pointer(&OPS),
            cm: table_pointer(&CONNECTION_OPS),
            msg: table_pointer(msg),
            rma: table_pointer(&rma::OPS),
            tagged: table_pointer(tagged),
            atomic: table_pointer(&atomic::OPS),
            collective: table_pointer(&collective::OPS),
        };
        // SAFETY: passed on from the caller.
        unsafe { publish(self, fid, out) }
    }
}

pub(crate) unsafe extern "C" fn open_plain(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, the info valid, and `out` writable.
    guard(|| unsafe {
        let asked = read_attributes(info)?;
        Endpoint::open(clone_handle(domain), &asked, Role::Plain)?.publish(FI_CLASS_EP, out, context)
    })
}

pub(crate) unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, the info valid, and `out` writable.
    guard(|| unsafe {
        let asked = read_attributes(info)?;
        let own_contexts = |count: usize| if count == SHARED_CONTEXT { 0 } else { count.max(1) };
        let transmit_contexts = own_contexts(asked.endpoint.tx_ctx_cnt);
        let receive_contexts = own_contexts(asked.endpoint.rx_ctx_cnt);
        if transmit_contexts.max(receive_contexts) > CONTEXTS {
            return Err(
                INVALID.because(format_args!("a scalable endpoint has at most {CONTEXTS} contexts each way"))
            );
        }
        let role = Role::Scalable { transmit_contexts, receive_contexts };
        Endpoint::open(clone_handle(domain), &asked, role)?.publish(FI_CLASS_SEP, out, context)
    })
}

/// Reads the attributes of a new endpoint, which must be of a type that rsfab has.
///
/// # Safety
/// `info` is null or valid.
unsafe fn read_attributes(info: *const fi_info) -> Status<Attributes> {
    // SAFETY: passed on from the caller.
    let asked = unsafe { Attributes::read(required(info, "info")?) };
    if !matches!(asked.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM | FI_EP_DGRAM) {
        return Err(INVALID.because("rsfab offers only FI_EP_RDM endpoints"));
    }
    Ok(asked)
}

impl Endpoint {
    /// Opens a new endpoint in the engine.
    fn open(domain: Handle<Domain>, asked: &Attributes, role: Role) -> Status<Self> {
        let caps = capabilities(asked.info.caps);
        if caps & FI_HMEM != 0 && !domain.device_memory.is_carried() {
            return Err(INVALID.because("an endpoint with FI_HMEM needs a domain that was opened with it"));
        }
        let sources = if caps & FI_SOURCE == 0 {
            Sources::Hidden
        } else if caps & FI_SOURCE_ERR == 0 {
            Sources::Shown
        } else {
            Sources::Required
        };
        let options = EndpointOptions {
            identity: identity(asked, domain.address_format, &domain.auth_key),
            sources,
            remote_access: remote_access(caps),
        };
        let backing = Backing::Endpoint(api::Endpoint::open(&domain.engine, options)?);
        let defaults = DefaultFlags { transmit: asked.transmit.op_flags, receive: asked.receive.op_flags };
        Ok(Self::new(domain, role, backing, caps, defaults))
    }
}

/// Opens context number `index` of a scalable endpoint. Without `default_flags` it takes its parent's.
///
/// # Safety
/// The handle is open, and `out` writable.
unsafe fn open_context(
    ep: *mut fid_ep,
    side: Side,
    index: c_int,
    default_flags: Option<u64>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: passed on from the caller.
    guard(|| unsafe {
        let parent = clone_handle::<Endpoint>(ep);
        let Role::Scalable { transmit_contexts, receive_contexts } = parent.role else {
            return Err(UNSUPPORTED);
        };
        let count = if side == Side::Transmit { transmit_contexts } else { receive_contexts };
        let Some(context_index) = u8::try_from(index).ok().filter(|&index| usize::from(index) < count) else {
            return Err(INVALID.because(format_args!("context {index} is not among the endpoint's {count}")));
        };
        let endpoint = parent.new_child(Role::Context { parent: parent.clone(), side }, context_index);
        if let Some(flags) = default_flags {
            endpoint.set_default_flags(side, flags);
        }
        let fclass = if side == Side::Transmit { FI_CLASS_TX_CTX } else { FI_CLASS_RX_CTX };
        endpoint.publish(fclass, out, context)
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
    unsafe { open_context(ep, Side::Transmit, index, attr.as_ref().map(|attr| attr.op_flags), out, context) }
}

unsafe extern "C" fn open_receive_context(
    ep: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is open, `attr` null or valid, and `out` writable.
    unsafe { open_context(ep, Side::Receive, index, attr.as_ref().map(|attr| attr.op_flags), out, context) }
}

/// # Safety
/// `parent` is the body of an open handle, and the alias has a place for the new one.
pub(super) unsafe fn open_alias(parent: &Endpoint, alias: &fi_alias) -> Status {
    // SAFETY: passed on from the caller.
    unsafe {
        let fid = fid_of(parent);
        let endpoint = parent.new_child(Role::Alias { parent: clone_handle(fid) }, parent.context_index());
        endpoint.set_default_flags(side_named_by(alias.flags)?, alias.flags);
        endpoint.publish((*fid).fid.fclass as u32, alias.fid.cast(), (*fid).fid.context)
    }
}
