//! What waits for the application of an endpoint that carries active messages.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::error::Failure;
use crate::sys::signal::Signal;
use crate::transport::frame::{MAX_PAYLOAD, Peer};
use crate::transport::name::PeerKey;

#[derive(Debug)]
pub enum Event {
    /// A message came while the application was not polling.
    Message {
        handler: u8,
        bytes: Vec<u8>,
    },
    Flushed {
        token: usize,
        failure: Option<Failure>,
    },
    /// Nothing more may be sent to the peer, since a new session would hide what this one has lost.
    Down {
        key: PeerKey,
        failure: Failure,
        has_spoken: bool,
    },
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
    /// The application has taken a message or an event in the last second.
    pub was_in_use: bool,
    /// A payload that cannot be written into the path's memory is written here first.
    pub scratch: Box<[u8]>,
}

impl ActiveState {
    pub(super) fn new(signal: Arc<Signal>) -> Self {
        Self {
            events: VecDeque::new(),
            unseen_downs: 0,
            signal,
            was_in_use: false,
            scratch: vec![0; MAX_PAYLOAD].into(),
        }
    }

    pub(super) fn push(&mut self, event: Event, sender: Option<Peer>) {
        self.unseen_downs += usize::from(matches!(event, Event::Down { .. }));
        self.events.push_back(QueuedEvent { event, sender });
        self.signal.notify();
    }

    pub(super) fn pop(&mut self) -> Option<QueuedEvent> {
        let queued = self.events.pop_front()?;
        self.unseen_downs -= usize::from(matches!(queued.event, Event::Down { .. }));
        Some(queued)
    }
}
