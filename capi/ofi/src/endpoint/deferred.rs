//! Triggered operations, and a domain's queue of deferred work.

use std::ffi::c_void;
use std::sync::Arc;

use rsfab::completion::Flags;
use rsfab::domain::{Action, Trigger};
use rsfab::endpoint::INJECT_LIMIT;
use rsfab::sys::buffer::Buffer;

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
unsafe fn counts_of(domain: &Domain, fid: *mut fid_cntr) -> Status<Arc<rsfab::completion::Counter>> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { counter_of(domain, fid) }?.counts.clone())
}

fn flags_and_context(action: &mut Action) -> Option<(&mut Flags, u64)> {
    match action {
        Action::Transmit { operation, .. } => Some((&mut operation.ticket.flags, operation.ticket.context)),
        Action::Receive { receive, .. } => Some((&mut receive.flags, receive.context)),
        Action::Count { .. } => None,
    }
}

fn defer(domain: &Domain, trigger: Trigger, mut action: Action) -> Status {
    // The application has its buffer back when this call returns, not when the trigger fires.
    if let Action::Transmit { operation, .. } = &mut action
        && operation.ticket.flags.contains(Flags::INJECT)
    {
        if operation.buffer.len() > INJECT_LIMIT {
            return Err(INVALID.because(format_args!("an inject is over the limit of {INJECT_LIMIT} bytes")));
        }
        operation.buffer = Buffer::owned(operation.buffer.to_vec());
        operation.ticket.flags -= Flags::INJECT;
    }
    Ok(domain.engine.enter(|state| state.defer(trigger, action))?)
}

impl Endpoint {
    /// Starts an operation, or has it wait if it carries `FI_TRIGGER`.
    ///
    /// # Safety
    /// The context of such a one is an `fi_triggered_context`.
    pub(super) unsafe fn launch(&self, mut action: Action) -> Status {
        let Some((flags, handle)) =
            flags_and_context(&mut action).filter(|(flags, _)| flags.contains(Flags::ROUTED))
        else {
            return Ok(self.engine.enter(|state| state.start(action))?);
        };
        *flags -= Flags::ROUTED;
        // SAFETY: passed on from the caller.
        let trigger = unsafe {
            let context = required(handle as *const fi_triggered_context, "context")?;
            if context.event_type != FI_TRIGGER_THRESHOLD {
                return Err(UNSUPPORTED);
            }
            let fi_trigger_threshold { cntr, threshold } = context.trigger.threshold;
            Trigger {
                counter: counts_of(&self.domain, cntr)?,
                threshold: threshold as u64,
                counts_failures: false,
                handle,
            }
        };
        defer(&self.domain, trigger, action)
    }
}

/// # Safety
/// The work is valid, and lends its memory until it completes.
unsafe fn action_of(domain: &Domain, work: &fi_deferred_work) -> Status<(Action, u64)> {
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
                ($call.action(endpoint($op.ep)?)?, $op.flags)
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
                (counter_of(domain, cntr)?.edit(false, work.op_type == FI_OP_CNTR_ADD, value), 0)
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
    let (work, handle) = (argument.cast::<fi_deferred_work>(), argument as u64);
    // SAFETY: passed on from the caller.
    unsafe {
        if command == FI_CANCEL_WORK {
            let found = domain
                .engine
                .enter(|state| Ok(state.triggers.withdraw(|trigger, _| trigger.handle == handle).len()))?;
            return if found > 0 { Ok(()) } else { Err(Errno(FI_ENOENT)) };
        } else if command == FI_FLUSH_WORK {
            let only = work.as_ref().map(|work| counts_of(domain, work.triggering_cntr)).transpose()?;
            let is_doomed = |trigger: &Trigger, _: &Action| {
                trigger.counts_failures
                    && only.as_ref().is_none_or(|only| Arc::ptr_eq(only, &trigger.counter))
            };
            domain.engine.enter(|state| Ok(state.triggers.withdraw(is_doomed)))?;
            return Ok(());
        }
        let work = required(work, "work")?;
        let (mut action, asked) = action_of(domain, work)?;
        if let Some((flags, _)) = flags_and_context(&mut action) {
            flags.remove(Flags::ROUTED);
            flags.set(Flags::REPORT, asked & FI_COMPLETION != 0);
        }
        if let Action::Transmit { route, .. } | Action::Receive { route, .. } = &mut action {
            route.is_deferred = true;
            route.counter = (!work.completion_cntr.is_null())
                .then(|| counts_of(domain, work.completion_cntr))
                .transpose()?;
        }
        let counter = counts_of(domain, work.triggering_cntr)?;
        defer(domain, Trigger { counter, threshold: work.threshold, counts_failures: true, handle }, action)
    }
}
