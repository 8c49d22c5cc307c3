//! The messages from one rank to another, and the check of each byte that arrives.

use anyhow::{Result, ensure};
use fastrand::Rng;
use rsfab::api::MAX_PAYLOAD;
use rsfab::simulation::datagram::{MICROSECOND, MILLISECOND, NEVER, Time};
use rsfab::simulation::{AWAITED, FOLLOWED, MAX_WORDS, RawFrame};

use crate::node::Node;
use crate::{Rank, noise};

struct Message {
    due: Time,
    kind: u16,
    /// There are none in a message that is streamed, and so may arrive in pieces.
    words: Vec<u64>,
    payload: &'static [u8],
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    message: usize,
    offset: usize,
}

impl Cursor {
    /// Returns true at the end of the message.
    fn advance(&mut self, len: usize, message: &Message) -> bool {
        self.offset += len;
        let is_end = self.offset == message.payload.len();
        if is_end {
            *self = Self { message: self.message + 1, offset: 0 };
        }
        is_end
    }
}

#[derive(Default)]
pub(super) struct Flow {
    messages: Vec<Message>,
    sent: Cursor,
    received: Cursor,
    last_arrival: Time,
}

impl Flow {
    /// Makes a flow of at least `volume` bytes. Half of the flows start at once, so that hellos cross.
    pub(super) fn new(volume: usize, random: &mut Rng) -> Self {
        let mut messages = Vec::new();
        let mut total = 0;
        let mut due = if random.bool() { 0 } else { random.u64(..5 * MILLISECOND) };
        let bulk_percent = [0, 2, 20][random.usize(..3)];
        while total < volume {
            let (words, len) = match random.u32(..100) {
                percent if percent < bulk_percent => (0, random.usize(1..=noise::PERIOD)),
                ..80 => (random.usize(1..=MAX_WORDS), random.usize(..64)),
                _ => (random.usize(1..=MAX_WORDS), random.usize(..=MAX_PAYLOAD)),
            };
            let kind = random.u16(..64) | random.u16(..) & (AWAITED | FOLLOWED);
            let words = (0..words).map(|_| random.u64(..)).collect();
            messages.push(Message {
                due,
                kind,
                words,
                payload: noise::slice(random.usize(..noise::PERIOD), len),
            });
            total += len;
            due += match random.u32(..400) {
                // Long enough for the window to restart, and sometimes for the buffers to be given back.
                0 => random.u64(..400 * MILLISECOND),
                1..80 => random.u64(..300 * MICROSECOND),
                _ => 0,
            };
        }
        Self { messages, ..Self::default() }
    }

    /// Sends what is due and has room. Returns when the next is due.
    pub(super) fn send(&mut self, node: &mut Node, to: Rank) -> Time {
        while let Some(message) = self.messages.get(self.sent.message) {
            if node.now < message.due {
                return message.due;
            }
            let rest = &message.payload[self.sent.offset..];
            let len = if message.words.is_empty() {
                Some(node.stream(to, message.kind, rest))
            } else {
                node.send(to, message.kind, &message.words, rest).then_some(rest.len())
            };
            if !len.is_some_and(|len| self.sent.advance(len, message)) {
                break;
            }
        }
        NEVER
    }

    pub(super) fn receive(&mut self, now: Time, frame: RawFrame<'_>) -> Result<()> {
        let Cursor { message: index, offset } = self.received;
        ensure!(!self.is_received(), "a frame came after the last");
        let message = &self.messages[index];
        let payload = frame.payload.to_vec();
        let words: Vec<u64> = (0..frame.words.len() / 8).map(|index| frame.words.word(index)).collect();
        ensure!(frame.kind == message.kind && words == message.words, "message {index} has the wrong header");
        let rest = &message.payload[offset..];
        let is_right = if words.is_empty() { rest.starts_with(&payload) } else { rest == payload };
        ensure!(is_right, "message {index} has the wrong bytes after its first {offset}");
        self.received.advance(payload.len(), message);
        self.last_arrival = now;
        Ok(())
    }

    pub(super) fn is_sent(&self) -> bool {
        self.sent.message == self.messages.len()
    }

    pub(super) fn is_received(&self) -> bool {
        self.received.message == self.messages.len()
    }

    pub(super) fn last_arrival(&self) -> Time {
        self.last_arrival
    }

    /// Since when the receiver has waited for something that is due.
    pub(super) fn waits_since(&self) -> Time {
        self.messages.get(self.received.message).map_or(NEVER, |message| message.due.max(self.last_arrival))
    }
}
