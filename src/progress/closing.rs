//! Waiting, at close or at exit, until what was reported complete no longer depends on this process.

use std::sync::Weak;
use std::time::{Duration, Instant};

use crate::sys::exit::ExitStatus;
use crate::sys::lock::LockError;

use super::TICK;
use super::helper::Helper;

const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
/// A process that exits with an error is likely to be ending its job, which a stuck peer must not hold up for long.
const TIMEOUT_AFTER_ERROR: Duration = Duration::from_secs(10);
/// A lock that stays held for this long belongs to the exiting thread, which a signal has interrupted.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// How a step of closing went.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CloseStep {
    pub is_done: bool,
    pub has_worked: bool,
    /// This changes whenever a peer takes something. Its value means nothing else.
    pub delivered: u32,
}

impl CloseStep {
    pub(crate) const DONE: Self = Self { is_done: true, has_worked: false, delivered: 0 };
}

/// Repeats `step` until it is done. Its argument says whether the wait is overdue, which it is once no peer has taken
/// anything for `timeout`. The step must then give up, and report that it is done.
pub(crate) fn linger<E>(
    timeout: Duration,
    mut step: impl FnMut(bool) -> Result<CloseStep, E>,
) -> Result<(), E> {
    let mut last_step = Instant::now();
    let mut stalled = Duration::ZERO;
    let mut delivered = 0;
    loop {
        let is_overdue = stalled >= timeout;
        let closing = step(is_overdue)?;
        if closing.is_done {
            return Ok(());
        } else if !closing.has_worked {
            // A long wait need not keep a core busy.
            std::thread::sleep((stalled / 16).clamp(SHORTEST_SLEEP, TICK / 10));
        }
        let now = Instant::now();
        if closing.delivered == delivered {
            // A longer gap means that this process was stopped, for which its peers are not blamed.
            stalled += (now - last_step).min(3 * TICK);
        } else {
            delivered = closing.delivered;
            stalled = Duration::ZERO;
        }
        last_step = now;
    }
}

/// Delivers for the endpoints that are still open as the process exits.
pub(super) fn finish_clients(helper: &Helper, status: ExitStatus) {
    let clients: Vec<_> = helper.registered_clients().iter().filter_map(Weak::upgrade).collect();
    for client in clients {
        let Ok(timeout) = retry(|| client.begin_exit()) else {
            log::warn!(
                "process {} exits from inside a call to rsfab, so messages that it has sent may be lost",
                std::process::id()
            );
            continue;
        };
        // This pause lets the delayed acknowledgement of the last message received fall due, so that the next step
        // sends it.
        std::thread::sleep(SHORTEST_SLEEP);
        let timeout = if status == ExitStatus::Failure { timeout.min(TIMEOUT_AFTER_ERROR) } else { timeout };
        _ = linger(timeout, |is_overdue| retry(|| client.continue_exit(is_overdue)));
    }
}

/// Repeats a call that tries a lock, until it gets the lock or [`LOCK_TIMEOUT`] has passed.
fn retry<R>(mut visit: impl FnMut() -> Result<R, LockError>) -> Result<R, LockError> {
    let mut waited = Duration::ZERO;
    loop {
        match visit() {
            Err(LockError::Busy) if waited < LOCK_TIMEOUT => std::thread::sleep(SHORTEST_SLEEP),
            outcome => return outcome,
        }
        waited += SHORTEST_SLEEP;
    }
}
