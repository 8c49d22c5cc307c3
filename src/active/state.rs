//! All that a port's lock covers.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;

use crate::progress::{CloseStep, Due, Handoff, HelperHandle, Progress};
use crate::sys::signal::Signal;
use crate::sys::span::Span;
use crate::transport::CloseMode;
use crate::transport::frame::{COUNTED, FOLLOWED, MAX_PAYLOAD, Payload, Peer};
use crate::transport::{Host as _, Transport as _};
use crate::transport::{Purpose, SystemTransport};

use super::books::{Books, Intake, Keep, MESSAGE_OVERHEAD};
use super::{Destination, Event, Flush, Polled};

/// A payload this long is most likely a piece of a longer message, so the network may wait for the next.
const FULL: usize = MAX_PAYLOAD - 128;
/// A sender that never polls would be slow to hear a pause, so it is made to listen after this many bytes.
const BYTES_BETWEEN_POLLS: usize = 4 << 20;

pub struct State {
    pub(super) transport: SystemTransport,
    pub(super) books: Books,
    handoff: Handoff,
    signal: Arc<Signal>,
    /// A poll has handed over a message since the last review.
    was_in_use: bool,
    sent_since_poll: usize,
    /// For payloads that cannot be written in place.
    scratch: Box<[u8]>,
}

impl State {
    pub fn new(
        transport: SystemTransport,
        watch: Arc<HelperHandle>,
        signal: Arc<Signal>,
        limit: usize,
    ) -> Self {
        let mut books = Books::default();
        books.limit = limit;
        Self {
            transport,
            books,
            handoff: Handoff::new(watch, false),
            signal,
            was_in_use: false,
            sent_since_poll: 0,
            scratch: vec![0; MAX_PAYLOAD].into(),
        }
    }

    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        to: &Destination,
        handler: u8,
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let peer = to.peer.get();
        (*self.books.clear.get(peer)? == to.key).then_some(())?;
        let len = self.transport.send_in_place(peer, u16::from(handler) | COUNTED, &[], payload)?;
        self.count_sent(len);
        Some(len)
    }

    #[inline(always)]
    fn count_sent(&mut self, len: usize) {
        self.sent_since_poll += len + MESSAGE_OVERHEAD;
        if self.sent_since_poll > BYTES_BETWEEN_POLLS {
            self.listen_for_pause();
        }
    }

    #[cold]
    #[inline(never)]
    fn listen_for_pause(&mut self) {
        self.sent_since_poll = 0;
        self.service();
        self.progress();
    }

    pub fn send(&mut self, to: &Destination, handler: u8, payload: &mut impl Payload) -> Option<usize> {
        let peer = self.clear_session(to)?;
        if let Some(len) = self.send_at_once(to, handler, payload) {
            return Some(len);
        }
        let len = payload.write((&mut self.scratch[..]).into());
        let (kind, bytes) =
            (u16::from(handler) | COUNTED | if len > FULL { FOLLOWED } else { 0 }, &self.scratch[..len]);
        if !self.transport.send(peer, kind, &[], bytes.into()) {
            self.books.held.insert(peer, (kind, bytes.to_vec()));
            self.books.block(peer);
            self.transport.await_room(peer);
            // The application owes a message that was taken no poll.
            self.transport.wake_helper_soon();
        }
        self.count_sent(len);
        Some(len)
    }

    /// The session with `to`, started if there is none, unless something holds it up.
    fn clear_session(&mut self, to: &Destination) -> Option<Peer> {
        if self.books.clear.get(to.peer.get()) != Some(&to.key) {
            self.is_clear(to).then_some(())?;
            let peer = self.transport.connect(0, &to.name, Purpose::Send);
            self.books.clear.resize(self.books.clear.len().max(peer + 1), 0);
            self.books.clear[peer] = to.key;
            to.peer.set(peer);
        }
        Some(to.peer.get())
    }

    pub fn is_clear(&self, to: &Destination) -> bool {
        let Books { held, paused_by, downs, .. } = &self.books;
        let is_blocked = |peer| held.contains_key(&peer) || paused_by.contains(&peer);
        *downs == 0 && !self.transport.find(to.key).is_some_and(is_blocked)
    }

    pub fn flush(&mut self, to: &Destination, token: Option<usize>) -> Flush {
        match self.transport.find(to.key) {
            peer if self.books.downs > 0 || peer.is_some_and(|peer| self.books.held.contains_key(&peer)) => {
                Flush::Refused
            }
            Some(peer) if self.transport.is_resending_to(peer) => {
                self.transport.flush(peer);
                self.books.flushes.extend(token.map(|token| (peer, self.transport.sent(peer), token)));
                Flush::Begun
            }
            _ => Flush::Done,
        }
    }

    pub fn is_flushed(&mut self) -> bool {
        self.books.held.is_empty() && self.books.flushes.is_empty() && !self.transport.is_resending()
    }

    #[inline(always)]
    pub fn poll(&mut self, mut handle: impl FnMut(u8, Span<'_>)) -> Polled {
        // Whoever armed it is polling now, or is another thread that would miss what this poll takes.
        self.signal.notify();
        self.begin_poll();
        self.sent_since_poll = 0;
        let mut messages = 0;
        if !self.has_events() {
            self.transport.poll(&mut Intake(
                &mut self.books,
                #[inline(always)]
                |handler, payload: Span<'_>| {
                    messages += 1;
                    handle(handler, payload);
                },
            ));
        }
        self.was_in_use |= messages > 0;
        self.do_chores();
        Polled { messages, has_events: self.has_events() }
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.books.events.is_empty()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.books.next_event();
        self.was_in_use |= event.is_some();
        if !self.has_events() {
            self.do_chores();
        }
        event
    }

    /// True if any got done.
    #[inline(always)]
    fn do_chores(&mut self) -> bool {
        let Books { held, notes, flushes, .. } = &self.books;
        (held.len() | notes.len() | flushes.len()) != 0 && self.catch_up()
    }

    #[inline(never)]
    fn catch_up(&mut self) -> bool {
        let Self { transport, books, .. } = self;
        books.notes.retain(|&peer, &mut note| !transport.send(peer, note, &[], Span::EMPTY));
        let sent =
            books.held.extract_if(|&peer, (kind, bytes)| transport.send(peer, *kind, &[], bytes[..].into()));
        let mut any = sent.count() > 0;
        for (_, _, token) in
            books.flushes.extract_if(.., |(peer, mark, _)| transport.consumed(*peer).has_reached(*mark))
        {
            books.events.push_back(Event::Flushed { token, failure: None });
            any = true;
        }
        books.has_news |= any;
        any
    }

    fn review(&mut self) {
        let Self { transport, books, .. } = self;
        let mut awaited: HashSet<Peer> = transport.peers().collect();
        // Until its first answer, UCP sends a peer no keepalives that would show its death.
        awaited.retain(|&peer| !books.has_heard(peer) || transport.consumed(peer) != transport.sent(peer));
        awaited.extend(books.held.keys().chain(&books.paused_by));
        transport.review(awaited);
        books.return_memory();
        // `ucx_perftest` 1.22 goes to sleep after its last message, and would hang on any transport but for this.
        if std::mem::take(&mut self.was_in_use) {
            self.signal.notify();
        }
    }

    /// Returns how long to wait for a peer that takes nothing.
    pub fn begin_close(&mut self) -> Duration {
        self.transport.begin_close(0);
        self.books.is_closing = true;
        self.transport.patience()
    }

    pub fn continue_close(&mut self, parting: CloseMode, is_overdue: bool) -> CloseStep {
        self.service();
        let has_worked = self.progress();
        while self.books.next_event().is_some() {}
        for &peer in self.books.held.keys().filter(|_| is_overdue) {
            log::warn!(
                "closing an endpoint drops a message that {} has not taken",
                self.transport.describe(peer)
            );
        }
        CloseStep {
            is_done: (self.books.held.is_empty() || is_overdue)
                && self
                    .transport
                    .continue_close(0, crate::transport::CloseRequest { mode: parting, is_overdue }),
            has_worked,
            delivered: self.transport.delivered(),
        }
    }
}

impl Progress for State {
    #[inline(always)]
    fn handoff(&mut self) -> &mut Handoff {
        &mut self.handoff
    }

    fn progress(&mut self) -> bool {
        let any = self.transport.poll(&mut Intake(&mut self.books, Keep)) | self.do_chores();
        if std::mem::take(&mut self.books.has_news) {
            self.signal.notify();
        }
        any
    }

    fn upkeep(&mut self, Due { elapsed, review }: Due) {
        self.transport.service(&mut Intake(&mut self.books, Keep), elapsed);
        if review {
            self.review();
        }
    }

    fn arm(&mut self) {
        self.transport.arm(&mut Intake(&mut self.books, Keep));
    }

    fn disarm(&mut self) {
        self.transport.disarm();
    }
}
