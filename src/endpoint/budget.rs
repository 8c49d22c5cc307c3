//! Bounds on the memory that a fast sender can make either side hold.

use std::time::{Duration, Instant};

use crate::path::frame::Peer;

use super::session::{Notice, Sessions};

/// Payloads up to this size live in the envelope, so holding them costs nothing extra.
pub const FREE_PAYLOAD: usize = 30;
/// Injects that may queue for one peer, in bytes, before the caller is told to poll.
pub const INJECT_BACKLOG: usize = 1 << 20;
/// What a queued inject costs beside its payload.
pub const INJECT_OVERHEAD: usize = 128;
/// A sender that never polls would never hear a throttle, so it is made to after this many bytes.
pub const BYTES_BETWEEN_POLLS: usize = 256 << 10;
/// Slows a flood of throttled injects to about 200 MB/s.
const INJECT_PACE: Duration = Duration::from_micros(20);

/// Payloads held for messages that have no receive.
#[derive(Debug)]
pub struct UnexpectedBudget {
    limit: usize,
    held: usize,
    throttling: bool,
    warned: bool,
}

impl UnexpectedBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: 0, throttling: false, warned: false }
    }

    pub fn hold(&mut self, len: usize, sender: Peer, sessions: &mut Sessions) {
        self.held += len;
        if self.held <= self.limit || std::mem::replace(&mut sessions.get(sender).throttling, true) {
            return;
        }
        sessions.activate(sender).notices.push_back(Notice::Throttle(true));
        self.throttling = true;
        if !std::mem::replace(&mut self.warned, true) {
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
        if !self.throttling || self.held > self.limit / 2 {
            return;
        }
        self.throttling = false;
        let throttled = sessions
            .iter_mut()
            .filter_map(|(peer, session)| std::mem::take(&mut session.throttling).then_some(peer));
        for peer in throttled.collect::<Vec<Peer>>() {
            sessions.activate(peer).notices.push_back(Notice::Throttle(false));
        }
    }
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
