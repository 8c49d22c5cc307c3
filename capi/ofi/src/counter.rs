//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rsfab::api::{CounterChange, CounterUpdate, Outcome, Poller};

use crate::abi::*;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, SeenCounts, Wait, WaitSource, Waitable};

/// The object behind a `fid_cntr`.
///
/// The engine adds to `counts` as the operations of bound endpoints and regions complete. Reading takes no lock, while
/// a change goes through the engine, because it may start triggered operations.
pub(crate) struct Counter {
    pub(crate) domain: Handle<Domain>,
    pub(crate) counts: Arc<rsfab::api::Counter>,
    pub(crate) poller: Arc<Poller>,
    pub(crate) wait: Wait,
    /// These are the values that the application last read, for which `wait` need not wake it.
    seen: Arc<SeenCounts>,
}

impl Counter {
    /// Returns this counter as something to wait for, which is ready whenever it differs from `seen`.
    pub(crate) fn wait_source(&self, seen: Arc<SeenCounts>) -> WaitSource {
        WaitSource::Counter { counts: self.counts.clone(), seen }
    }

    /// Polls the domain, and returns one of the two counts. It is inlined, because applications spin on it.
    #[inline(always)]
    fn read(&self, outcome: Outcome) -> u64 {
        // `fi_cntr_read` cannot return an error. The next call that can will meet it again.
        _ = self.poller.poll();
        let count = match outcome {
            Outcome::Success => self.counts.successes(),
            Outcome::Failure => self.counts.failures(),
        };
        self.seen.record(outcome, count);
        count
    }
}

impl FidClass for Counter {
    type Fid = fid_cntr;
    const CLASS: u32 = FI_CLASS_CNTR;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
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
    read: read_successes, readerr: read_failures, add: add_successes, set: set_successes, wait: wait_for,
    adderr: add_failures, seterr: set_failures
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
        let domain = clone_handle::<Domain>(domain);
        let poller = Arc::new(Poller::new(&domain.engine));
        let counter = Counter { domain, counts, poller, wait, seen: Arc::default() };
        let source = counter.wait_source(counter.seen.clone());
        counter.wait.attach(Waitable { poller: Some(counter.poller.clone()), source });
        publish(counter, fid_cntr { fid: new_fid::<Counter>(context), ops: table_pointer(&OPS) }, out)
    })
}

unsafe extern "C" fn read_successes(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the handle is open.
    catch_panic(0, || unsafe { body::<Counter>(counter) }.read(Outcome::Success))
}

unsafe extern "C" fn read_failures(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the handle is open.
    catch_panic(0, || unsafe { body::<Counter>(counter) }.read(Outcome::Failure))
}

unsafe extern "C" fn add_successes(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the handle is open.
    unsafe { update(counter, Outcome::Success, CounterChange::Add(value)) }
}

unsafe extern "C" fn set_successes(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the handle is open.
    unsafe { update(counter, Outcome::Success, CounterChange::Set(value)) }
}

unsafe extern "C" fn add_failures(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the handle is open.
    unsafe { update(counter, Outcome::Failure, CounterChange::Add(value)) }
}

unsafe extern "C" fn set_failures(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the handle is open.
    unsafe { update(counter, Outcome::Failure, CounterChange::Set(value)) }
}

/// # Safety
/// The handle is open.
unsafe fn update(counter: *mut fid_cntr, outcome: Outcome, change: CounterChange) -> c_int {
    guard(|| {
        // SAFETY: passed on from the caller.
        let counter = unsafe { body::<Counter>(counter) };
        // It is a control call, because a counter is how one thread wakes another at any threading level.
        Ok(counter.poller.update_counter(CounterUpdate {
            counter: counter.counts.clone(),
            outcome,
            change,
        })?)
    })
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let Counter { poller, counts, wait, .. } = unsafe { body::<Counter>(counter) };
        let failures = counts.failures();
        let outcome = poller.wait(&wait.signal, wait::timeout(timeout), |_| {
            if counts.successes() >= threshold {
                Some(Ok(()))
            } else if counts.failures() != failures {
                Some(Err(FAILURE_AVAILABLE))
            } else {
                None
            }
        })?;
        outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
