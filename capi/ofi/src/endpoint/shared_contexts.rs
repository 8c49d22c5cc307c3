//! Opening shared transmit and receive contexts.

use std::ffi::{c_int, c_void};

use rsfab::api;

use super::open::{DefaultFlags, effective_caps};
use super::{Endpoint, Role, options};
use crate::abi::*;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;

pub(crate) unsafe extern "C" fn open_shared_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, `attr` null or valid, and `out` writable.
    guard(|| unsafe {
        let domain = clone_handle::<Domain>(domain);
        let caps = effective_caps(attr.as_ref().map_or(0, |attr| attr.caps), domain.is_for_connections);
        let defaults = DefaultFlags { transmit: 0, receive: attr.as_ref().map_or(0, |attr| attr.op_flags) };
        let shared_receives = Some(api::SharedReceives::open(&domain.engine)?);
        Endpoint { shared_receives, ..Endpoint::new(domain, Role::SharedReceive, caps, defaults) }.publish(
            FI_CLASS_SRX_CTX,
            out,
            context,
        )
    })
}

/// The object behind a `fid_stx`, which endpoints can bind but which does nothing.
///
/// An endpoint's transmit queue costs nothing until it is used, so there is nothing to share.
pub(super) struct SharedTransmit {
    pub(super) domain: Handle<Domain>,
}

impl FidClass for SharedTransmit {
    type Fid = fid_stx;
    const CLASS: u32 = FI_CLASS_STX_CTX;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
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
    let fid = fid_stx { fid: new_fid::<SharedTransmit>(context), ops: table_pointer(&SHARED_TRANSMIT_OPS) };
    // SAFETY: the domain is open and `out` writable.
    guard(|| unsafe { publish(SharedTransmit { domain: clone_handle(domain) }, fid, out) })
}
