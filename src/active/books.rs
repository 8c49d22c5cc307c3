//! All of a port that a frame can change.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};

use crate::error::Fault;
use crate::sys::process::return_free_memory;
use crate::sys::span::Span;
use crate::transport::frame::{MAX_PAYLOAD, Origin, Peer, RawFrame, SequenceNumber, Sink, Violation};
use crate::transport::frame::{SessionEnd, SessionMerge};
use crate::transport::name::PeerKey;

use super::{Event, HANDLERS};

/// The bits of a frame's kind that are not the paths'. Below [`HANDLERS`] they name one.
const PURPOSE: u16 = 0x3f;
/// The receiver is away, and keeps as much as it will.
pub const PAUSE: u16 = HANDLERS as u16;
const RESUME: u16 = PAUSE + 1;
/// What a kept message costs beside its payload.
pub const MESSAGE_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Books {
    /// Each peer's key while nothing holds up a send to it, and otherwise 0.
    pub clear: Vec<PeerKey>,
    /// Whether each peer has sent anything.
    heard: Vec<bool>,
    /// A frame that the path had no room for. Taking one spares the sender asking first.
    pub held: HashMap<Peer, (u16, Vec<u8>)>,
    pub paused_by: HashSet<Peer>,
    pausing: HashSet<Peer>,
    /// [`PAUSE`] or [`RESUME`], yet to be sent.
    pub notes: HashMap<Peer, u16>,
    pub flushes: Vec<(Peer, SequenceNumber, usize)>,
    pub events: VecDeque<Event>,
    /// Among the events.
    pub downs: usize,
    kept_bytes: usize,
    pub limit: usize,
    /// Much has been kept since memory was last returned.
    has_peaked: bool,
    /// There is something to wake a sleeper for.
    pub has_news: bool,
    /// No event will reach the application any more.
    pub is_closing: bool,
}

impl Books {
    pub fn block(&mut self, peer: Peer) {
        self.clear.get_mut(peer).into_iter().for_each(|key| *key = 0);
    }

    #[inline(always)]
    pub fn has_heard(&self, peer: Peer) -> bool {
        self.heard.get(peer) == Some(&true)
    }

    #[cold]
    fn hear_first(&mut self, peer: Peer) {
        self.heard.resize(self.heard.len().max(peer + 1), false);
        self.heard[peer] = true;
    }

    pub fn report(&mut self, event: Event) {
        self.events.push_back(event);
        self.has_news = true;
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front();
        match &event {
            Some(Event::Message { bytes, .. }) => self.kept_bytes -= MESSAGE_OVERHEAD + bytes.len(),
            Some(Event::Down { .. }) => self.downs -= 1,
            Some(Event::Flushed { .. }) | None => {}
        }
        if self.events.is_empty() {
            self.notes.extend(self.pausing.drain().map(|peer| (peer, RESUME)));
        }
        event
    }

    /// Gives back what a flood took up, once it has been handed over. Other messages may have come since.
    pub fn return_memory(&mut self) {
        if self.kept_bytes <= self.limit / 8 && std::mem::take(&mut self.has_peaked) {
            self.events.shrink_to_fit();
            return_free_memory();
        }
    }

    fn keep(&mut self, from: Peer, handler: u8, payload: Span<'_>) {
        self.kept_bytes += MESSAGE_OVERHEAD + payload.len();
        self.has_peaked |= self.kept_bytes > self.limit / 8;
        if self.kept_bytes > self.limit && self.pausing.insert(from) {
            self.notes.insert(from, PAUSE);
        }
        self.report(Event::Message { handler, bytes: payload.to_vec() });
    }

    #[cold]
    fn take_note(&mut self, from: Peer, note: u16) -> Result<(), Violation> {
        match note {
            PAUSE => _ = self.paused_by.insert(from),
            RESUME => self.has_news |= self.paused_by.remove(&from),
            _ => return Err(Violation(&"a frame is of no known kind")),
        }
        self.block(from);
        Ok(())
    }
}

/// What becomes of a message.
pub trait Handle {
    fn handle(&mut self, books: &mut Books, from: Peer, handler: u8, payload: Span<'_>);
}

/// Keeps it for later.
pub struct Keep;

impl Handle for Keep {
    fn handle(&mut self, books: &mut Books, from: Peer, handler: u8, payload: Span<'_>) {
        books.keep(from, handler, payload);
    }
}

impl<F: FnMut(u8, Span<'_>)> Handle for F {
    #[inline(always)]
    fn handle(&mut self, _: &mut Books, _: Peer, handler: u8, payload: Span<'_>) {
        self(handler, payload);
    }
}

pub struct Intake<'a, H>(pub &'a mut Books, pub H);

impl<H: Handle> Sink for Intake<'_, H> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        // Handlers copy into buffers of the size that was advertised.
        if frame.payload.len() > MAX_PAYLOAD {
            return Err(Violation(&"a message over the longest"));
        }
        if !self.0.has_heard(from.peer) {
            self.0.hear_first(from.peer);
        }
        match frame.kind & PURPOSE {
            handler @ ..PAUSE => self.1.handle(self.0, from.peer, handler as u8, frame.payload),
            note => self.0.take_note(from.peer, note)?,
        }
        Ok(())
    }

    fn session_ended(&mut self, SessionEnd { peer, key, consumed, failure, .. }: SessionEnd) {
        let books = &mut *self.0;
        log::info!("{failure}");
        books.block(peer);
        if books.held.remove(&peer).is_some() && books.is_closing && failure.fault == Fault::PeerSilent {
            log::warn!("closing an endpoint drops a message: {failure}");
        }
        books.notes.remove(&peer);
        books.paused_by.remove(&peer);
        books.pausing.remove(&peer);
        for (_, mark, token) in books.flushes.extract_if(.., |flush| flush.0 == peer) {
            let failure = (!consumed.has_reached(mark)).then(|| failure.clone());
            books.events.push_back(Event::Flushed { token, failure });
        }
        books.downs += 1;
        let has_spoken = books.heard.get_mut(peer).is_some_and(std::mem::take);
        books.report(Event::Down { key, failure, has_spoken });
    }

    /// Only socket addresses merge, and a port sends to none.
    fn session_merged(&mut self, _: SessionMerge) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_handler_sees_a_message_over_the_longest() {
        let (mut books, mut seen) = (Books::default(), Vec::new());
        let bytes = [0; MAX_PAYLOAD + 1];
        for len in [MAX_PAYLOAD, MAX_PAYLOAD + 1] {
            let frame = RawFrame { kind: 0, words: bytes[..0].into(), payload: bytes[..len].into() };
            let handler = |_, payload: Span<'_>| seen.push(payload.len());
            assert_eq!(
                Intake(&mut books, handler).frame(Origin::nobody(), frame).is_ok(),
                len == MAX_PAYLOAD
            );
        }
        assert_eq!(seen, [MAX_PAYLOAD]);
    }
}
