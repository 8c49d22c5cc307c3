//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{CounterChange, CounterUpdate, Outcome};

use crate::abi::*;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, Seen, Source, Wait, Watched};

pub(crate) struct Counter {
    pub(crate) domain: Handle<Domain>,
    pub(crate) counts: Arc<rsfab::api::Counter>,
    pub(crate) wait: Wait,
    /// As the application last read it.
    seen: Seen,
}

impl Counter {
    pub(crate) fn source(&self, seen: Seen) -> Source {
        Source::Counter { counts: self.counts.clone(), seen }
    }
}

impl Kind for Counter {
    type Fid = fid_cntr;
    const CLASS: u32 = FI_CLASS_CNTR;

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        Some(&self.domain.engine)
    }

    fn close(&self) -> Status {
        Ok(self.domain.engine.forget_counter(&self.counts)?)
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

static OPS: fi_ops_cntr = table!(fi_ops_cntr {
    read: read::<false>, readerr: read::<true>, add: change::<false, true>, set: change::<false, false>,
    wait: wait_for, adderr: change::<true, true>, seterr: change::<true, false>
} up to seterr);

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the domain is open, `attr` valid and `out` writable.
    guard(|| unsafe {
        let attr = required(attr, "attr")?;
        if attr.events != FI_CNTR_EVENTS_COMP || attr.flags != 0 {
            return Err(UNSUPPORTED);
        }
        let wait = Wait::new(attr.wait_obj, attr.wait_set)?;
        let counts = Arc::new(rsfab::api::Counter::new(wait.signal.clone()));
        let counter = Counter { domain: share(domain), counts, wait, seen: Seen::default() };
        let (engine, source) = (Some(counter.domain.engine.clone()), counter.source(counter.seen.clone()));
        counter.wait.watch(Watched { engine, source });
        publish(counter, fid_cntr { fid: header::<Counter>(context), ops: table_pointer(&OPS) }, out)
    })
}

unsafe extern "C" fn read<const FAILURES: bool>(counter: *mut fid_cntr) -> u64 {
    catch_panic(0, || {
        // SAFETY: the handle is open.
        let counter = unsafe { body::<Counter>(counter) };
        // This call cannot return an error; the next one that can will.
        _ = counter.domain.engine.poll();
        let count = if FAILURES { counter.counts.failures() } else { counter.counts.successes() };
        counter.seen[usize::from(FAILURES)].store(count, Relaxed);
        count
    })
}

unsafe extern "C" fn change<const FAILURES: bool, const ADDS: bool>(
    counter: *mut fid_cntr,
    value: u64,
) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let counter = unsafe { body::<Counter>(counter) };
        let outcome = if FAILURES { Outcome::Failure } else { Outcome::Success };
        let change = if ADDS { CounterChange::Add(value) } else { CounterChange::Set(value) };
        // It is a control call, because a counter is how one thread wakes another at any threading level.
        Ok(counter.domain.engine.update_counter(CounterUpdate {
            counter: counter.counts.clone(),
            outcome,
            change,
        })?)
    })
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let Counter { domain, counts, wait, .. } = unsafe { body::<Counter>(counter) };
        let failures = counts.failures();
        let outcome = domain.engine.wait(&wait.signal, wait::timeout(timeout), |_| {
            let reached = (counts.successes() >= threshold).then_some(Ok(()));
            reached.or_else(|| (counts.failures() != failures).then_some(Err(FAILURE_AVAILABLE)))
        })?;
        outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
