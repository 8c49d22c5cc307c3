//! `fid_ep`: opening, binding and options.

mod message;
mod rma;
mod tagged;
mod transfer;

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use rsfab::endpoint::{COUNTED_EVENTS, Options};
use rsfab::path::Identity;
use rsfab::path::secret::Secret;
pub(crate) use transfer::lend;

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::event_queue::EventQueue;
use crate::info::check::capabilities;
use crate::info::offer::{Attributes, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::naming;
use crate::object::*;
use crate::queue::Queue;
use crate::status::*;

/// The flags of one direction.
struct Direction {
    /// For calls that take none.
    defaults: AtomicU64,
    /// `FI_COMPLETION`, unless completions are selective.
    forced: AtomicU64,
}

pub(crate) struct Endpoint {
    engine: Arc<rsfab::domain::Domain>,
    /// `index` once enabled, and until then none that the engine knows, so that transfers need no check of their own.
    enabled_index: AtomicUsize,
    transmit: Direction,
    receive: Direction,
    caps: u64,
    index: usize,
    domain: Handle<Domain>,
    /// What must stay open for as long as this endpoint.
    bound: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Kind for Endpoint {
    type Fid = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;

    fn engine(&self) -> Option<&rsfab::domain::Domain> {
        Some(&self.engine)
    }

    fn close(&self) -> Status {
        Ok(self.engine.close_endpoint(self.index)?)
    }

    fn bind(&self, other: AnyHandle, flags: u64) -> Status {
        if self.enabled_index.load(Relaxed) == self.index {
            return Err(BAD_STATE.because("an endpoint must be bound before it is enabled"));
        }
        let bound: Arc<dyn Any + Send + Sync> = if let Some(addresses) = other.get::<AddressVector>() {
            self.configure(&addresses.domain, |ours| fill(&mut ours.ledger.address_vector, addresses.index))?;
            addresses
        } else if let Some(queue) = other.get::<Queue>() {
            self.bind_queue(&queue, flags)?;
            queue
        } else if let Some(counter) = other.get::<Counter>() {
            self.configure(&counter.domain, |ours| {
                let slots = COUNTED_EVENTS.iter().zip(&mut ours.ledger.reports.counters);
                let mut chosen = slots.filter(|(event, _)| flags & u64::from(event.bits()) != 0);
                chosen.try_for_each(|(_, slot)| fill(slot, counter.counts.clone()))
            })?;
            counter
        } else {
            other
                .get::<EventQueue>()
                .ok_or_else(|| INVALID.because("an endpoint cannot be bound to this object"))?
        };
        self.bound.lock().unwrap_or_else(PoisonError::into_inner).push(bound);
        Ok(())
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        match command {
            FI_ENABLE => self.enable(),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                // SAFETY: both commands take a pointer to the flags.
                let flags = unsafe { argument.cast::<u64>().as_mut() }.ok_or(INVALID)?;
                let (direction, allowed) = match *flags & (FI_SEND | FI_RECV) {
                    FI_SEND => (&self.transmit, TRANSMIT_DEFAULTS),
                    FI_RECV => (&self.receive, RECEIVE_DEFAULTS),
                    _ => {
                        return Err(
                            INVALID.because("operation flags belong to either FI_TRANSMIT or FI_RECV")
                        );
                    }
                };
                match command {
                    FI_GETOPSFLAG => *flags = direction.defaults.load(Relaxed),
                    _ => direction.defaults.store(*flags & allowed, Relaxed),
                }
                Ok(())
            }
            _ => Err(UNSUPPORTED),
        }
    }
}

fn fill<T>(slot: &mut Option<T>, value: T) -> Status {
    if slot.is_some() {
        return Err(INVALID.because("the endpoint is already bound to such an object"));
    }
    *slot = Some(value);
    Ok(())
}

impl Endpoint {
    fn inspect<R>(&self, work: impl FnOnce(&mut rsfab::endpoint::Endpoint) -> Status<R>) -> Status<R> {
        self.engine.control(|state| Ok(work(&mut state.endpoints[self.index])))?
    }

    /// Binds something of `domain`.
    fn configure(
        &self,
        domain: &Handle<Domain>,
        work: impl FnOnce(&mut rsfab::endpoint::Endpoint) -> Status,
    ) -> Status {
        if !Arc::ptr_eq(domain, &self.domain) {
            return Err(
                Errno(FI_EDOMAIN as c_int).because("an endpoint binds only to objects of its own domain")
            );
        }
        self.inspect(work)
    }

    fn bind_queue(&self, queue: &Queue, flags: u64) -> Status {
        if flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) != 0 || flags & (FI_SEND | FI_RECV) == 0 {
            return Err(BAD_FLAGS.because("a completion queue is bound with FI_TRANSMIT, FI_RECV or both"));
        }
        self.configure(&queue.domain, |ours| {
            let transmit = (FI_SEND, &mut ours.ledger.reports.transmit_queue, &self.transmit);
            let receive = (FI_RECV, &mut ours.ledger.reports.receive_queue, &self.receive);
            for (_, slot, direction) in [transmit, receive].into_iter().filter(|(flag, ..)| flags & flag != 0)
            {
                fill(slot, queue.entries.clone())?;
                direction
                    .forced
                    .store(if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 }, Relaxed);
            }
            Ok(())
        })
    }

    fn enable(&self) -> Status {
        self.inspect(|ours| {
            let reports = &ours.ledger.reports;
            if ours.ledger.address_vector.is_none() {
                return Err(Errno(FI_ENOAV as c_int).because("an endpoint needs an address vector"));
            }
            if reports.transmit_queue.is_none()
                && reports.receive_queue.is_none()
                && reports.counters.iter().all(Option::is_none)
            {
                return Err(
                    Errno(FI_ENOCQ as c_int).because("an endpoint needs a completion queue or a counter")
                );
            }
            self.enabled_index.store(self.index, Relaxed);
            Ok(())
        })
    }
}

static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel: cancel, getopt: get_option, setopt: set_option, tx_ctx: unsupported5, rx_ctx: unsupported5,
    rx_size_left: unsupported_size, tx_size_left: unsupported_size
} up to tx_size_left);

static CONNECTION_OPS: fi_ops_cm = table!(fi_ops_cm {
    setname: unsupported3, getname: get_name, getpeer: unsupported3, connect: unsupported4, listen: unsupported1,
    accept: unsupported3, reject: unsupported4, shutdown: unsupported2, join: unsupported5
} up to join);

/// Only the queries, by which a caller learns that there is nothing more.
static NO_ATOMICS: fi_ops_atomic = table!(fi_ops_atomic {
    writevalid: unsupported4, readwritevalid: unsupported4, compwritevalid: unsupported4
} up to compwritevalid);

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    fence(|| {
        // SAFETY: the domain is open and the info valid.
        let (domain, asked) = unsafe { (share::<Domain>(domain), Attributes::read(required(info, "info")?)) };
        if !matches!(asked.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM) {
            return Err(INVALID.because("rsfab offers only FI_EP_RDM endpoints"));
        }
        let caps = capabilities(asked.info.caps);
        let remote_access = engine_flags(caps, FI_REMOTE_READ | FI_REMOTE_WRITE);
        let is_by_socket = naming::SOCKET_FORMATS.contains(&domain.address_format);
        let address = is_by_socket
            .then(|| asked.source.unwrap_or(naming::wildcard(domain.address_format == FI_SOCKADDR_IN6, 0)));
        let secret =
            Secret::new(if asked.endpoint_key.is_empty() { &domain.key } else { &asked.endpoint_key });
        let identity = Identity { address, secret };
        let index = domain.engine.open_endpoint(Options {
            identity,
            reports_source: caps & FI_SOURCE != 0,
            remote_access,
        })?;
        let direction = |defaults: u64| Direction { defaults: defaults.into(), forced: 0.into() };
        let endpoint = Endpoint {
            engine: domain.engine.clone(),
            enabled_index: usize::MAX.into(),
            transmit: direction(asked.transmit.op_flags & TRANSMIT_DEFAULTS),
            receive: direction(asked.receive.op_flags & RECEIVE_DEFAULTS),
            caps,
            index,
            domain,
            bound: Mutex::default(),
        };
        let fid = fid_ep {
            fid: header::<Endpoint>(context),
            ops: table_pointer(&OPS),
            cm: table_pointer(&CONNECTION_OPS),
            msg: table_pointer(&message::OPS),
            rma: table_pointer(&rma::OPS),
            tagged: table_pointer(&tagged::OPS),
            atomic: table_pointer(&NO_ATOMICS),
            ..Default::default()
        };
        // SAFETY: `out` is writable.
        unsafe { publish(endpoint, fid, out) }
    })
}

unsafe extern "C" fn get_name(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    fence(|| unsafe {
        let name = body::<Endpoint>(ep.cast()).inspect(|ours| Ok(naming::bytes_of(ours.name())))?;
        let copied = copy_out(&name, out, len.replace(name.len()));
        if copied == name.len() { Ok(()) } else { Err(TOO_SMALL) }
    })
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    fence_transfer(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { body::<Endpoint>(ep.cast()) };
        Ok(endpoint.engine.with_endpoint(endpoint.index, |ours, resources| {
            ours.cancel(resources, context as u64);
            Ok(())
        })?)
    })
}

fn check_option(level: c_int, name: c_int, len: usize) -> Status {
    match (level as u32, name as u32) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) if len >= size_of::<usize>() => Ok(()),
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Err(TOO_SMALL),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    }
}

unsafe extern "C" fn get_option(
    ep: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the handle is open, and `value` has room for `*len` bytes.
    fence(|| unsafe {
        check_option(level, name, *len)?;
        *value.cast() = body::<Endpoint>(ep.cast()).inspect(|ours| Ok(*ours.least_multi_receive()))?;
        *len = size_of::<usize>();
        Ok(())
    })
}

unsafe extern "C" fn set_option(
    ep: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the handle is open, and `value` holds `len` bytes.
    fence(|| unsafe {
        check_option(level, name, len)?;
        body::<Endpoint>(ep.cast()).inspect(|ours| {
            *ours.least_multi_receive() = *value.cast();
            Ok(())
        })
    })
}
