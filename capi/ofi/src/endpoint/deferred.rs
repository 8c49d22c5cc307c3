//! A domain's queue of deferred work: `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.

use std::ffi::c_void;

use rsfab::api::{CounterChange, CounterUpdate, Direction, Flags, Outcome, Transfer, Trigger, TriggerKind};

use super::atomic::AtomicArgs;
use super::local_memory::LocalMemory::Vector;
use super::triggered::counts_of;
use super::{Endpoint, message, rma, tagged};
use crate::abi::*;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;

/// What an `fi_deferred_work` is to do.
enum Work<'a> {
    Transfer {
        endpoint: &'a Endpoint,
        transfer: Transfer,
        /// The application gave the operation these flags.
        flags: u64,
    },
    UpdateCounter(CounterUpdate),
}

/// Checks the operation that `work` describes, and translates it for the engine.
///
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
                body::<Endpoint>(ep).prepare_to_post()
            } else {
                Err(INVALID.because("deferred work needs an endpoint of its own domain"))
            }
        };
        macro_rules! transfer {
            ($member:ident, |$op:ident| $args:expr) => {{
                let $op = required(work.op.$member, "op")?;
                let endpoint = endpoint($op.ep)?;
                Work::Transfer { endpoint, transfer: $args.into_transfer(endpoint)?, flags: $op.flags }
            }};
        }
        Ok(match work.op_type {
            FI_OP_RECV => transfer!(msg, |op| message::receive_args(&op.msg, op.flags)),
            FI_OP_SEND => transfer!(msg, |op| message::transmit_args(&op.msg, op.flags)),
            FI_OP_TRECV => transfer!(tagged, |op| tagged::receive_args(&op.msg, op.flags)),
            FI_OP_TSEND => transfer!(tagged, |op| tagged::transmit_args(&op.msg, op.flags)),
            FI_OP_READ => transfer!(rma, |op| rma::transmit_args(&op.msg, op.flags, Direction::Read)?),
            FI_OP_WRITE => transfer!(rma, |op| rma::transmit_args(&op.msg, op.flags, Direction::Write)?),
            FI_OP_ATOMIC => transfer!(atomic, |op| AtomicArgs::from_message(&op.msg, op.flags)?),
            FI_OP_FETCH_ATOMIC => {
                transfer!(fetch_atomic, |op| AtomicArgs::from_message(&op.msg, op.flags)?
                    .with_results(Vector { pieces: op.fetch.msg_iov, count: op.fetch.iov_count }))
            }
            FI_OP_COMPARE_ATOMIC => {
                transfer!(compare_atomic, |op| AtomicArgs::from_message(&op.msg, op.flags)?
                    .with_compared(Vector { pieces: op.compare.msg_iov, count: op.compare.iov_count })
                    .with_results(Vector { pieces: op.fetch.msg_iov, count: op.fetch.iov_count }))
            }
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
                Work::UpdateCounter(CounterUpdate {
                    counter: counts_of(domain, cntr)?,
                    outcome: Outcome::Success,
                    change,
                })
            }
            _ => return Err(UNSUPPORTED),
        })
    }
}

/// Queues, cancels or flushes deferred work, which the engine knows by the address of its structure.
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
            Work::UpdateCounter(update) => Ok(domain.engine.update_counter_when(trigger, update)?),
            Work::Transfer { endpoint, mut transfer, flags } => {
                transfer.flags_mut().set(Flags::REPORT, flags & FI_COMPLETION != 0);
                let has_counter = !work.completion_cntr.is_null();
                let counter = has_counter.then(|| counts_of(domain, work.completion_cntr)).transpose()?;
                Ok(endpoint.backing_endpoint()?.post_when(trigger, transfer, counter)?)
            }
        }
    }
}
