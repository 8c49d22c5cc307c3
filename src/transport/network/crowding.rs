//! Noticing that ranks outnumber the cores.
//!
//! An application that polls is then away for milliseconds at a time. A helper thread that stood in for it would be woken
//! by each datagram, and would keep all the ranks away for longer still.

use std::time::Duration;

use crate::sys::process::{Usage, usage};

/// A process counts as crowded out if it has lost its core so often in a tick, and has had less than a third of it.
const LEAST_SWITCHES: u64 = 5;

#[derive(Debug, Default)]
pub(super) struct Crowding {
    last: Option<Usage>,
    pub is_crowded: bool,
}

impl Crowding {
    pub(super) fn tick(&mut self, elapsed: Duration) {
        let (before, now) = (self.last, usage());
        self.last = now;
        self.is_crowded = before.zip(now).is_some_and(|(before, now)| {
            now.forced_switches >= before.forced_switches + LEAST_SWITCHES
                && now.time < before.time + elapsed / 3
        });
    }
}
