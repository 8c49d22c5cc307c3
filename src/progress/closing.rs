//! Waiting, at close or at exit, until what was reported complete no longer depends on this process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::lock::LockError;

use super::{Client, Helper, TICK};

const NAP: Duration = Duration::from_micros(200);
/// A process that exits with an error is likely to be ending its job, which a stuck peer must not hold up for long.
const PATIENCE_AFTER_ERROR: Duration = Duration::from_secs(10);
/// A lock that stays held for this long belongs to the exiting thread, which a signal has interrupted.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// How a step of closing went.
#[derive(Clone, Copy, Debug)]
pub struct CloseStep {
    pub is_done: bool,
    pub has_worked: bool,
    /// Changes whenever a peer takes something.
    pub delivered: u32,
}

impl CloseStep {
    pub const DONE: Self = Self { is_done: true, has_worked: false, delivered: 0 };
}

/// Repeats `step` until it is done. It is told once no peer has taken anything for `patience`, and must be done then.
pub fn linger<E>(patience: Duration, mut step: impl FnMut(bool) -> Result<CloseStep, E>) -> Result<(), E> {
    let (mut last_step, mut stalled, mut delivered) = (Instant::now(), Duration::ZERO, 0);
    loop {
        let closing = step(stalled >= patience)?;
        if closing.is_done {
            return Ok(());
        } else if !closing.has_worked {
            // A long wait need not keep a core busy.
            std::thread::sleep((stalled / 16).clamp(NAP, TICK / 10));
        }
        // A longer gap means that this process was stopped, for which its peers are not blamed.
        stalled += std::mem::replace(&mut last_step, Instant::now()).elapsed().min(3 * TICK);
        if std::mem::replace(&mut delivered, closing.delivered) != closing.delivered {
            stalled = Duration::ZERO;
        }
    }
}

/// Delivers for the endpoints that are still open as the process exits.
pub(super) fn finish_clients(helper: &Helper, has_failed: bool) {
    let clients: Vec<Arc<dyn Client>> =
        helper.clients().iter().filter_map(|(_, (client, _))| client.as_ref()?.upgrade()).collect();
    for client in clients {
        let Ok(patience) = retry(|| client.begin_exit()) else {
            log::warn!(
                "process {} exits from inside a call to rsfab, so messages that it has sent may be lost",
                std::process::id()
            );
            continue;
        };
        // The acknowledgement of the last message received falls due meanwhile.
        std::thread::sleep(NAP);
        let patience = if has_failed { patience.min(PATIENCE_AFTER_ERROR) } else { patience };
        _ = linger(patience, |is_overdue| retry(|| client.continue_exit(is_overdue)));
    }
}

fn retry<R>(mut visit: impl FnMut() -> Result<R, LockError>) -> Result<R, LockError> {
    let mut waited = Duration::ZERO;
    loop {
        match visit() {
            Err(LockError::Busy) if waited < LOCK_PATIENCE => std::thread::sleep(NAP),
            outcome => return outcome,
        }
        waited += NAP;
    }
}
