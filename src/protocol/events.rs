//! What waits for the application of an endpoint that carries active messages.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use crate::error::Failure;
use crate::sys::signal::Signal;
use crate::transport::frame::{MAX_PAYLOAD, Peer};
use crate::transport::name::PeerKey;

#[derive(Debug)]
pub enum Event {
    /// A message came while the application was not polling.
    Message { handler: u8, bytes: Vec<u8> },
    /// Nothing more may be sent to the peer, since a new session would hide what this one has lost.
    Down { key: PeerKey, failure: Failure, has_spoken: bool },
}

#[derive(Debug)]
pub(super) struct QueuedEvent {
    pub event: Event,
    /// A message is charged to this session, until that ends.
    pub sender: Option<Peer>,
}

/// The part of an endpoint that only active messages need.
#[derive(Debug)]
pub(super) struct ActiveState {
    pub events: VecDeque<QueuedEvent>,
    /// So many of the events are [`Event::Down`].
    pub unseen_downs: usize,
    /// It fires when there is an event, or a peer has become clear.
    pub signal: Arc<Signal>,
    /// A peer has asked to read, write or update some memory.
    pub is_target_of_rma: bool,
    /// A peer has written or updated memory since the application last asked.
    pub was_written: bool,
    /// These sessions have had reads or writes since the last fence that later ones might overtake.
    pub unfenced: BTreeSet<Peer>,
    /// A payload that cannot be written into the path's memory is written here first.
    pub scratch: Box<[u8]>,
    /// The parts of the last long message were joined in this, which the next may reuse.
    pub joined: Vec<u8>,
    pub taker: Taker,
}

/// Who gets a long message once its parts have been joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Taker {
    Queue,
    /// The application's poll does, as soon as the frame has been handled.
    Poll,
    /// The same, and there is one for this handler.
    Handler(u8),
}

impl ActiveState {
    pub(super) fn new(signal: Arc<Signal>) -> Self {
        Self {
            events: VecDeque::new(),
            unseen_downs: 0,
            signal,
            is_target_of_rma: false,
            was_written: false,
            unfenced: BTreeSet::new(),
            scratch: vec![0; MAX_PAYLOAD].into(),
            joined: Vec::new(),
            taker: Taker::Queue,
        }
    }

    pub(super) fn push(&mut self, event: Event, sender: Option<Peer>) {
        self.unseen_downs += usize::from(matches!(event, Event::Down { .. }));
        self.events.push_back(QueuedEvent { event, sender });
        self.signal.notify();
    }

    /// The first request wakes the application, which may then prefer to poll.
    #[inline]
    pub(super) fn note_request(&mut self) {
        if !self.is_target_of_rma {
            self.is_target_of_rma = true;
            self.signal.notify();
        }
    }

    /// The application may be asleep until the memory changes.
    pub(super) fn note_write(&mut self) {
        self.was_written = true;
        self.signal.notify();
    }

    pub(super) fn pop(&mut self) -> Option<QueuedEvent> {
        let queued = self.events.pop_front()?;
        self.unseen_downs -= usize::from(matches!(queued.event, Event::Down { .. }));
        Some(queued)
    }
}
