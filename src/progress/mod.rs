//! The helper thread, of which each process has one. It keeps time for its clients, and does their work when the
//! application does not.
//!
//! At each visit to a client the helper thread sets a flag that requests service. The application's next poll clears
//! the flag, and does the service itself. If the flag is still set at the next visit, the application is away, and only
//! then does the helper thread take the client's lock. So an application that polls is never interrupted by a
//! `membarrier`, and need not read the clock to know when its timers are due.
//!
//! A client implements [`Client`], and the state behind its lock implements [`Progress`]. It calls [`start`], registers
//! itself with the result, and keeps the [`HelperHandle`] that it gets.

mod alarm;
mod client;
mod closing;
mod handle;
mod handoff;
mod helper;
mod wakeups;

use std::time::Duration;

pub(crate) use alarm::{Alarm, Urgency};
pub(crate) use client::{Application, BackgroundOutcome, Client};
pub(crate) use closing::{CloseStep, linger};
pub(crate) use handle::{HelperHandle, start};
pub(crate) use handoff::{Due, Handoff, Progress};

/// Every client is visited at least this often.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A client that has asked to be woken soon is visited this often, a few times.
const FAST_PERIOD: Duration = Duration::from_millis(1);
