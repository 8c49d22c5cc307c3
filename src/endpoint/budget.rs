//! Bounds on the memory that a fast sender can make either side hold.

use std::time::{Duration, Instant};

use crate::path::frame::Peer;

use super::session::{Notice, Sessions};

/// Payloads up to this size live in the envelope, so holding them costs nothing extra.
pub const FREE_PAYLOAD: usize = 30;
/// Except over UDP, longer messages are offered, and move only once they are matched.
pub const LONG_LIMIT: usize = 32 << 10;
/// The same over UDP, where the offer's round trip takes as long as copying 200 KiB.
pub const UDP_LONG_LIMIT: usize = 256 << 10;
/// Injects that may queue for one peer, in bytes, before the caller is told to poll.
pub const INJECT_BACKLOG: usize = 1 << 20;
/// What a queued inject costs beside its payload.
pub const INJECT_OVERHEAD: usize = 128;
/// A sender that never polls would never hear a throttle, so it is made to after this many bytes.
pub const BYTES_BETWEEN_POLLS: usize = 256 << 10;
/// Slows a flood of throttled injects to about 200 MB/s.
const INJECT_PACE: Duration = Duration::from_micros(20);

/// Which payloads a receiver wants a sender to keep until they are pulled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Throttle {
    #[default]
    Off,
    /// All over [`LONG_LIMIT`], even on a path with a slow round trip.
    Long,
    All,
}

impl Throttle {
    pub fn from_word(word: u64) -> Self {
        [Self::Off, Self::Long].get(word as usize).copied().unwrap_or(Self::All)
    }

    /// The longest payload that goes without an offer.
    pub fn eager_limit(self, is_on_udp: bool) -> usize {
        match self {
            Self::Off if is_on_udp => UDP_LONG_LIMIT,
            Self::Off | Self::Long => LONG_LIMIT,
            Self::All => FREE_PAYLOAD,
        }
    }
}

/// Payloads held for messages that have no receive.
#[derive(Debug)]
pub struct UnexpectedBudget {
    limit: usize,
    held: usize,
    /// The most that any sender has been asked for.
    asked: Throttle,
    warned: bool,
}

impl UnexpectedBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: 0, asked: Throttle::Off, warned: false }
    }

    /// What holding `held` calls for.
    fn throttle_at(&self, held: usize) -> Throttle {
        match held {
            _ if held > self.limit => Throttle::All,
            _ if held > self.limit / 8 => Throttle::Long,
            _ => Throttle::Off,
        }
    }

    pub fn hold(&mut self, len: usize, sender: Peer, sessions: &mut Sessions) {
        self.held += len;
        let wanted = self.throttle_at(self.held);
        if wanted <= sessions.get(sender).throttling || wanted == Throttle::Long && len <= LONG_LIMIT {
            return;
        }
        ask(sender, wanted, sessions);
        self.asked = self.asked.max(wanted);
        if wanted == Throttle::All && !std::mem::replace(&mut self.warned, true) {
            log::warn!(
                "messages without a receive hold more than {} bytes in process {}, so senders now keep their data \
                 until it is asked for. Post receives earlier, or raise FI_RSFAB_UNEXPECTED_LIMIT",
                self.limit,
                std::process::id()
            );
        }
    }

    pub fn release(&mut self, len: usize, sessions: &mut Sessions) {
        self.held -= len;
        let enough = self.throttle_at(2 * self.held);
        if self.asked <= enough {
            return;
        }
        self.asked = enough;
        let stricter =
            sessions.iter_mut().filter_map(|(peer, session)| (session.throttling > enough).then_some(peer));
        stricter.collect::<Vec<Peer>>().into_iter().for_each(|peer| ask(peer, enough, sessions));
    }
}

fn ask(sender: Peer, throttle: Throttle, sessions: &mut Sessions) {
    sessions.get(sender).throttling = throttle;
    sessions.activate(sender).notices.push_back(Notice::Throttle(throttle));
}

/// Slows injects to a throttled peer, whose copies this side must keep. It never stops them: the receive that would
/// free the memory may be for a later message.
#[derive(Debug, Default)]
pub struct InjectPacer {
    last: Option<Instant>,
}

impl InjectPacer {
    pub fn admits(&mut self) -> bool {
        let now = Instant::now();
        let admits = self.last.is_none_or(|last| now - last >= INJECT_PACE);
        if admits {
            self.last = Some(now);
        }
        admits
    }
}
