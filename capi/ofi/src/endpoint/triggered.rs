//! Operations posted with `FI_TRIGGER`, which wait for a counter to reach a threshold.

use std::sync::Arc;

use rsfab::api::{Transfer, Trigger, TriggerKind};

use super::Endpoint;
use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;

/// Returns the engine's counter behind `fid`, which must be a counter of `domain`.
///
/// # Safety
/// `fid` is null or open.
pub(super) unsafe fn counts_of(domain: &Domain, fid: *mut fid_cntr) -> Status<Arc<rsfab::api::Counter>> {
    // SAFETY: passed on from the caller.
    match unsafe { AnyHandle::new(fid.cast()) }.get::<Counter>() {
        Some(counter) if std::ptr::eq(&**counter.domain, domain) => {
            counter.poller.admit_all(&counter.counts)?;
            Ok(counter.counts.clone())
        }
        _ => Err(INVALID.because("a trigger needs counters of its own domain")),
    }
}

impl Endpoint {
    /// Has the engine start `transfer` once the trigger in its context fires.
    ///
    /// # Safety
    /// The operation's context is an `fi_triggered_context`.
    #[cold]
    pub(super) unsafe fn post_when_triggered(&self, transfer: Transfer) -> Status {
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
