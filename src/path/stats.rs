//! What each path has carried.

use std::fmt;
use std::ops::AddAssign;

use super::frame::COUNTED;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn count(&mut self, kind: u16, payload_len: usize) {
        self.messages += u64::from(kind & COUNTED != 0);
        self.bytes += payload_len as u64;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Carried {
    pub sent: Tally,
    pub received: Tally,
}

impl AddAssign for Carried {
    fn add_assign(&mut self, other: Self) {
        for (sum, part) in [(&mut self.sent, other.sent), (&mut self.received, other.received)] {
            sum.messages += part.messages;
            sum.bytes += part.bytes;
        }
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, received } = self;
        write!(f, "sent_messages={} sent_bytes={} ", sent.messages, sent.bytes)?;
        write!(f, "received_messages={} received_bytes={}", received.messages, received.bytes)
    }
}
