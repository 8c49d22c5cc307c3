//! Arming an interface: for a program that goes to sleep, or for UCP, which polls only the interfaces that it sees in use.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::error::Result;

use crate::abi::*;
use crate::interface::Interface;
use crate::ucx::UcpInterface;

/// What an interface knows of whoever polls it or waits for it.
pub(crate) struct Sleep {
    /// Its progress is enabled. UCP may change that on another thread.
    pub is_polled: AtomicBool,
    ucp: Option<UcpInterface>,
}

impl Sleep {
    pub(crate) fn new(ucp: Option<UcpInterface>) -> Self {
        Self { is_polled: false.into(), ucp }
    }
}

/// In its tests of gets and atomics `ucx_perftest` goes to sleep for events that never come, on UCX's own transports too.
/// So it is kept awake.
fn is_perftest() -> bool {
    static IS_PERFTEST: LazyLock<bool> =
        LazyLock::new(|| std::env::current_exe().is_ok_and(|program| program.ends_with("ucx_perftest")));
    *IS_PERFTEST
}

impl Interface {
    /// Has the next event make the descriptor readable, or returns `UCS_ERR_BUSY` if there is something to do now.
    pub(crate) fn arm(&self) -> Result<Status> {
        let may_sleep = !self.is_progressing.get() && self.port.arm()? && !self.has_ready_endpoint()?;
        let may_sleep = may_sleep && !(is_perftest() && self.port.is_target_of_rma()?);
        let Some(ucp) = self.sleep.ucp.filter(|_| !self.sleep.is_polled.load(Relaxed)) else {
            return Ok(if may_sleep { OK } else { BUSY });
        };
        // UCP takes RMA to need nothing of its target, and would leave all of it to the helper thread.
        if !self.is_progressing.get() && self.port.is_target_of_rma()? {
            // SAFETY: UCP is calling the interface.
            unsafe { ucp.activate() };
            return Ok(BUSY);
        }
        // After a refusal, UCP would neither poll this interface nor wait for it while its program slept.
        if !may_sleep {
            self.port.wake();
        }
        Ok(OK)
    }

    /// This must follow the arming, so that a peer which gets room meanwhile is seen here or wakes the caller.
    fn has_ready_endpoint(&self) -> Result<bool> {
        for endpoint in &*self.waiting.borrow() {
            if endpoint.is_ready()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
