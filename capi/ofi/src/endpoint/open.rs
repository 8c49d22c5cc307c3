//! Opening endpoints, contexts and aliases.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use rsfab::api::{CONTEXTS, ContextIndex, EndpointOptions, Side, Sources};

use super::connected::Ends;
use super::identity::identity;
use super::{
    Endpoint, Role, SideFlags, atomic, collective, connected, message, options, rma, side_named_by, tagged,
};
use crate::abi::*;
use crate::domain::Domain;
use crate::info::attributes::Attributes;
use crate::info::negotiate::capabilities;
use crate::info::supported::{ORDERS_ON_REQUEST, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::object::*;
use crate::status::*;

static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: options::cancel, getopt: options::get, setopt: options::set, tx_ctx: open_transmit_context,
    rx_ctx: open_receive_context, rx_size_left: options::room_left, tx_size_left: options::room_left
} up to tx_size_left);

/// The `op_flags` that a new endpoint starts with.
pub(super) struct DefaultFlags {
    pub(super) transmit: u64,
    pub(super) receive: u64,
}

impl Endpoint {
    pub(super) fn new(domain: Handle<Domain>, role: Role, caps: u64, defaults: DefaultFlags) -> Self {
        let side_flags = |defaults: u64| SideFlags { default_flags: defaults.into(), forced_flags: 0.into() };
        Self {
            backing: OnceLock::new(),
            options: Mutex::default(),
            shared_receives: None,
            ends: None,
            size_limits: OnceLock::new(),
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

    /// Makes an alias or a context, which posts to the same object of the engine as this endpoint. An alias has its
    /// parent's context.
    fn new_child(&self, role: Role, context_index: Option<ContextIndex>) -> Status<Self> {
        let defaults = DefaultFlags {
            transmit: self.transmit.default_flags.load(Relaxed),
            receive: self.receive.default_flags.load(Relaxed),
        };
        let mut child = Self::new(self.domain.clone(), role, self.caps, defaults);
        child.shared_receives = self.shared_receives.clone();
        if !self.is_shared_receive() {
            let endpoint = self.backing_endpoint()?;
            child.backing = endpoint.context(context_index.unwrap_or(endpoint.context_index())).into();
        }
        Ok(child)
    }

    /// Hands the endpoint to the application, as an object of the class `fclass`.
    ///
    /// # Safety
    /// `out` is writable.
    pub(super) unsafe fn publish(self, fclass: u32, out: *mut *mut fid_ep, context: *mut c_void) -> Status {
        let (msg, tagged) = if !self.domain.device_memory.is_absent() {
            (&message::OPS_WITH_GPUS, &tagged::OPS_WITH_GPUS)
        } else if self.is_connected_type() {
            (&message::CONNECTED_OPS, &tagged::CONNECTED_OPS)
        } else if self.domain.keeps_its_pages() {
            (&message::DESCRIBED_OPS, &tagged::DESCRIBED_OPS)
        } else {
            (&message::OPS, &tagged::OPS)
        };
        let fid = fid_ep {
            fid: fid { fclass: fclass as usize, ..new_fid::<Self>(context) },
            ops: table_pointer(&OPS),
            cm: table_pointer(&connected::OPS),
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
        Endpoint::open(clone_handle(domain), asked, Role::Plain)?.publish(FI_CLASS_EP, out, context)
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
        if asked.endpoint.type_ == FI_EP_MSG {
            return Err(INVALID.because("a connected endpoint cannot be scalable"));
        }
        let own_contexts = |count: usize| if count == SHARED_CONTEXT { 0 } else { count.max(1) };
        let transmit_contexts = own_contexts(asked.endpoint.tx_ctx_cnt);
        let receive_contexts = own_contexts(asked.endpoint.rx_ctx_cnt);
        if transmit_contexts.max(receive_contexts) > CONTEXTS {
            return Err(
                INVALID.because(format_args!("a scalable endpoint has at most {CONTEXTS} contexts each way"))
            );
        }
        let role = Role::Scalable { transmit_contexts, receive_contexts };
        Endpoint::open(clone_handle(domain), asked, role)?.publish(FI_CLASS_SEP, out, context)
    })
}

/// Reads the attributes of a new endpoint, which must be of a type that rsfab has.
///
/// # Safety
/// `info` is null or valid.
unsafe fn read_attributes(info: *const fi_info) -> Status<Attributes> {
    // SAFETY: passed on from the caller.
    let asked = unsafe { Attributes::read(required(info, "info")?) };
    if !matches!(asked.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM | FI_EP_DGRAM | FI_EP_MSG) {
        return Err(INVALID.because("rsfab offers only FI_EP_RDM, FI_EP_MSG and FI_EP_DGRAM endpoints"));
    }
    Ok(asked)
}

impl Endpoint {
    /// # Safety
    /// The `handle` among the attributes is null or open.
    unsafe fn open(domain: Handle<Domain>, mut asked: Attributes, role: Role) -> Status<Self> {
        let is_connection = asked.endpoint.type_ == FI_EP_MSG;
        let caps = effective_caps(capabilities(asked.info.caps), is_connection);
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
        if asked.domain.tclass == FI_TC_UNSPEC {
            asked.domain.tclass = domain.tclass;
        }
        // SAFETY: passed on from the caller.
        let ends = is_connection.then(|| unsafe { Ends::new(&mut asked) }).transpose()?;
        let options = EndpointOptions {
            identity: identity(&asked, domain.address_format, &domain.auth_key)?,
            sources,
            remote_access: remote_access(caps),
            keeps_order: (asked.transmit.msg_order | asked.receive.msg_order) & ORDERS_ON_REQUEST != 0,
            has_datagrams: asked.endpoint.type_ == FI_EP_DGRAM,
            is_connection,
        };
        if asked.endpoint.rx_ctx_cnt == SHARED_CONTEXT {
            domain.engine.expect_shared_receives()?;
        }
        // A port that cannot be had is best reported here.
        let may_wait = matches!(role, Role::Plain)
            && !options.has_chosen_port()
            && (is_connection || domain.engine.places_by_queues()?);
        let defaults = DefaultFlags { transmit: asked.transmit.op_flags, receive: asked.receive.op_flags };
        let endpoint = Self {
            options: Mutex::new(Some(options.into())),
            ends: ends.map(|ends| Box::new(ends.into())),
            ..Self::new(domain, role, caps, defaults)
        };
        if asked.endpoint.type_ == FI_EP_DGRAM && asked.endpoint.max_msg_size != 0 {
            endpoint.limit_transfers(asked.endpoint.max_msg_size);
        }
        if !may_wait {
            endpoint.place(None)?;
        }
        Ok(endpoint)
    }
}

/// Returns the capabilities as the endpoint acts on them.
pub(super) fn effective_caps(caps: u64, is_connection: bool) -> u64 {
    const DIRECTED: u64 = FI_DIRECTED_RECV | FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV;
    if is_connection {
        // It has one peer, and that has no address.
        caps & !(DIRECTED | FI_SOURCE | FI_SOURCE_ERR)
    } else if caps & DIRECTED == FI_EXACT_DIRECTED_RECV {
        caps | FI_DIRECTED_RECV
    } else {
        caps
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
        let Some(context_index) =
            ContextIndex::try_from(index).ok().filter(|&index| (index as usize) < count)
        else {
            return Err(INVALID.because(format_args!("context {index} is not among the endpoint's {count}")));
        };
        let endpoint =
            parent.new_child(Role::Context { parent: parent.clone(), side }, Some(context_index))?;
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
        let endpoint = parent.new_child(Role::Alias { parent: clone_handle(fid) }, None)?;
        endpoint.set_default_flags(side_named_by(alias.flags)?, alias.flags);
        endpoint.publish((*fid).fid.fclass as u32, alias.fid.cast(), (*fid).fid.context)
    }
}
