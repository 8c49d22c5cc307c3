//! Triggered operations, and a domain's queue of deferred work.

use std::ffi::c_void;
use std::sync::Arc;

use rsfab::api::{CounterChange, CounterUpdate, Flags, Outcome, Transfer, Trigger, TriggerKind};

use super::atomic::Call;
use super::local::Local::Vector;
use super::{Endpoint, message, rma, tagged};
use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;

/// # Safety
/// `fid` is null or open.
unsafe fn counter_of(domain: &Domain, fid: *mut fid_cntr) -> Status<Handle<Counter>> {
    // SAFETY: passed on from the caller.
    let counter = unsafe { AnyHandle::new(fid.cast()) }
        .get::<Counter>()
        .filter(|counter| std::ptr::eq(&**counter.domain, domain));
    counter.ok_or_else(|| INVALID.because("a trigger needs counters of its own domain"))
}

/// # Safety
/// As for [`counter_of`].
unsafe fn counts_of(domain: &Domain, fid: *mut fid_cntr) -> Status<Arc<rsfab::api::Counter>> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { counter_of(domain, fid) }?.counts.clone())
}

impl Endpoint {
    /// Starts an operation, or has it wait if it carries `FI_TRIGGER`.
    ///
    /// # Safety
    /// The context of such a one is an `fi_triggered_context`.
    #[inline(always)]
    pub(super) unsafe fn launch(&self, mut transfer: Transfer) -> Status {
        if transfer.flags_mut().contains(Flags::TRIGGER) {
            // SAFETY: passed on from the caller.
            return unsafe { self.post_when_triggered(transfer) };
        }
        let endpoint = self.backing_endpoint()?;
        match transfer {
            Transfer::Transmit { to, request } => Ok(endpoint.transmit(to, request)?),
            Transfer::Receive { filter, receive } => Ok(endpoint.receive(filter, receive)?),
        }
    }

    /// # Safety
    /// The operation's context is an `fi_triggered_context`.
    #[cold]
    unsafe fn post_when_triggered(&self, transfer: Transfer) -> Status {
        let id = transfer.context();
        // SAFETY: passed on from the caller.
        let trigger = unsafe {
            let context = required(id as *const fi_triggered_context, "context")?;
            if context.event_type != FI_TRIGGER_THRESHOLD {
                return Err(UNSUPPORTED);
            }
            let fi_trigger_threshold { cntr, threshold } = context.trigger.threshold;
            Trigger {
                counter: counts_of(&self.domain, cntr)?,
                threshold: threshold as u64,
                kind: TriggerKind::Operation,
                id,
            }
        };
        Ok(self.backing_endpoint()?.post_when(trigger, transfer, None)?)
    }
}

/// What an `fi_deferred_work` is to do.
enum Work<'a> {
    /// `flags` are those that the application gave the operation.
    Transfer {
        endpoint: &'a Endpoint,
        transfer: Transfer,
        flags: u64,
    },
    Count(CounterUpdate),
}

/// # Safety
/// The work is valid, and lends its memory until it completes.
unsafe fn read_work<'a>(domain: &Domain, work: &'a fi_deferred_work) -> Status<Work<'a>> {
    // SAFETY: passed on from the caller; the type says which member of the union is meant.
    unsafe {
        let endpoint = |ep: *mut fid_ep| {
            let known = AnyHandle::new(ep.cast())
                .get::<Endpoint>()
                .is_some_and(|endpoint| std::ptr::eq(&**endpoint.domain, domain));
            if known {
                body::<Endpoint>(ep).ready()
            } else {
                Err(INVALID.because("deferred work needs an endpoint of its own domain"))
            }
        };
        macro_rules! transfer {
            ($member:ident, |$op:ident| $call:expr) => {{
                let $op = required(work.op.$member, "op")?;
                let endpoint = endpoint($op.ep)?;
                Work::Transfer { endpoint, transfer: $call.transfer(endpoint)?, flags: $op.flags }
            }};
        }
        Ok(match work.op_type {
            FI_OP_RECV => transfer!(msg, |op| message::receipt(&op.msg, op.flags)),
            FI_OP_SEND => transfer!(msg, |op| message::transmit(&op.msg, op.flags)),
            FI_OP_TRECV => transfer!(tagged, |op| tagged::receipt(&op.msg, op.flags)),
            FI_OP_TSEND => transfer!(tagged, |op| tagged::transmit(&op.msg, op.flags)),
            FI_OP_READ | FI_OP_WRITE => {
                transfer!(rma, |op| rma::transmit(&op.msg, op.flags, work.op_type == FI_OP_WRITE)?)
            }
            FI_OP_ATOMIC => transfer!(atomic, |op| Call::of(&op.msg, op.flags)?),
            FI_OP_FETCH_ATOMIC => {
                transfer!(fetch_atomic, |op| Call::of(&op.msg, op.flags)?
                    .fetching(Vector(op.fetch.msg_iov, op.fetch.iov_count)))
            }
            FI_OP_COMPARE_ATOMIC => transfer!(compare_atomic, |op| Call::of(&op.msg, op.flags)?
                .comparing(Vector(op.compare.msg_iov, op.compare.iov_count))
                .fetching(Vector(op.fetch.msg_iov, op.fetch.iov_count))),
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD if !work.completion_cntr.is_null() => {
                return Err(INVALID.because("a deferred change of a counter takes no completion counter"));
            }
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
                let &fi_op_cntr { cntr, value } = required(work.op.cntr, "op")?;
                let change = if work.op_type == FI_OP_CNTR_ADD {
                    CounterChange::Add(value)
                } else {
                    CounterChange::Set(value)
                };
                Work::Count(CounterUpdate {
                    counter: counts_of(domain, cntr)?,
                    outcome: Outcome::Success,
                    change,
                })
            }
            _ => return Err(UNSUPPORTED),
        })
    }
}

/// `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.
///
/// # Safety
/// `argument` is an `fi_deferred_work`, or for a flush null.
pub(crate) unsafe fn control_work(domain: &Domain, command: u32, argument: *mut c_void) -> Status {
    let work = argument.cast::<fi_deferred_work>();
    let id = argument as u64;
    // SAFETY: passed on from the caller.
    unsafe {
        if command == FI_CANCEL_WORK {
            return if domain.engine.cancel_work(id)? { Ok(()) } else { Err(Errno(FI_ENOENT)) };
        } else if command == FI_FLUSH_WORK {
            let only = work.as_ref().map(|work| counts_of(domain, work.triggering_cntr)).transpose()?;
            return Ok(domain.engine.flush_work(only.as_ref())?);
        }
        let work = required(work, "work")?;
        let to_do = read_work(domain, work)?;
        let counter = counts_of(domain, work.triggering_cntr)?;
        let trigger = Trigger { counter, threshold: work.threshold, kind: TriggerKind::DeferredWork, id };
        match to_do {
            Work::Count(update) => Ok(domain.engine.update_counter_when(trigger, update)?),
            Work::Transfer { endpoint, mut transfer, flags } => {
                transfer.flags_mut().set(Flags::REPORT, flags & FI_COMPLETION != 0);
                let has_counter = !work.completion_cntr.is_null();
                let counter = has_counter.then(|| counts_of(domain, work.completion_cntr)).transpose()?;
                Ok(endpoint.backing_endpoint()?.post_when(trigger, transfer, counter)?)
            }
        }
    }
}
