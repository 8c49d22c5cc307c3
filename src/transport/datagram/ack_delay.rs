//! How long an acknowledgement waits for a data packet to carry it.
//!
//! A process that computes between messages, or shares its core, is slow to read and as slow to reply. Prompt
//! acknowledgements and the probes that ask for them would then triple its datagrams. The ranks of a job are alike, so
//! each also allows its peers the delay that it takes itself.

use super::{MICROSECOND, MILLISECOND, Time};

pub(super) const LEAST: Time = 50 * MICROSECOND;
const MOST: Time = 20 * MILLISECOND;
/// It is so many times as long as short datagrams wait to be read.
const PER_READ_DELAY: Time = 8;
/// That is a mean over about so many.
const SAMPLES: Time = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AckDelay {
    read_delay: Time,
}

impl AckDelay {
    #[inline]
    pub(super) fn note_read(&mut self, delay: Time) {
        self.read_delay = ((SAMPLES - 1) * self.read_delay + delay.min(MOST)) / SAMPLES;
    }

    /// Without this, one late read would stand for as long as only bulk data follows.
    pub(super) fn tick(&mut self) {
        self.read_delay /= 2;
    }

    #[inline]
    pub(super) fn get(self) -> Time {
        (PER_READ_DELAY * self.read_delay).clamp(LEAST, MOST)
    }
}
