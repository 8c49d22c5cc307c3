//! What an endpoint has under way with each peer.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use slab::Slab;

use crate::completion::Flags;
use crate::sys::buffer::Buffer;
use crate::transport::frame::{MAX_WORDS, Peer, SequenceNumber};

use super::atomics::{Atomic, Fetched};
use super::budget::Account;
use super::collective::{Heading, Message as CollectiveMessage};
use super::direct::Direct;
use super::inbox::{Envelope, Receive};
use super::limits::Throttle;
use super::regions::Remote;
use super::reports::{NO_CONTEXT_INDEX, Ticket};
use super::wire::Refusal;

/// A send, write or read.
#[derive(Debug)]
pub struct Operation {
    pub ticket: Ticket,
    pub data: u64,
    pub target: Target,
    pub buffer: Buffer,
    /// The peer's receive context.
    pub(super) context_index: u8,
    /// Makes an operation on a region an atomic one.
    pub atomic: Option<Atomic>,
}

impl Operation {
    pub fn new(ticket: Ticket, target: Target, buffer: Buffer) -> Self {
        Self { ticket, data: 0, target, buffer, context_index: 0, atomic: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Tag(u64),
    Region(Remote),
    Member(Heading),
}

/// A send whose envelope has left, and whose payload waits to be pulled.
#[derive(Debug)]
pub struct Offer {
    pub ticket: Ticket,
    pub buffer: Buffer,
    /// These two are for surveys. Serials rise among the offers to one peer.
    pub tag: u64,
    pub serial: u64,
}

/// A matched message whose payload is still to come.
#[derive(Debug)]
pub struct Filling {
    pub receive: Receive,
    pub envelope: Envelope,
}

impl Filling {
    /// How much of the payload has room.
    pub fn wanted(&self) -> usize {
        self.envelope.len.min(self.receive.buffer.len() as u64) as usize
    }

    /// The rest of the payload is dropped, and nobody is told.
    pub fn orphan(&mut self) {
        (self.receive.buffer, self.envelope.context_index) = (Buffer::EMPTY, NO_CONTEXT_INDEX);
    }
}

/// A frame that must not wait behind requests or answers.
#[derive(Debug)]
pub enum Notice {
    Pull {
        offer: u64,
        filling: Filling,
    },
    Throttle(Throttle),
    Abandon,
    /// `completes` is the transfer of which this is the last word.
    Direct {
        kind: u16,
        words: ArrayVec<u64, { MAX_WORDS - 1 }>,
        completes: Option<Ticket>,
    },
}

/// What we owe for a peer's request.
#[derive(Debug)]
pub enum Answer {
    Payload { offer: Offer, len: usize },
    Region { remote: Remote, len: usize, context_index: u8 },
    Fetched(Fetched),
    Done(u64),
    Refused(Refusal),
}

/// A request of ours that the peer has yet to answer.
#[derive(Debug)]
pub struct Expected {
    pub awaiting: Awaiting,
    /// The length of the answer.
    pub len: usize,
}

#[derive(Debug)]
pub enum Awaiting {
    Message(Filling),
    Read(Ticket, Buffer),
    Write(Ticket),
}

impl Awaiting {
    /// Where the answer goes.
    pub fn buffer(&mut self) -> Option<&mut Buffer> {
        match self {
            Self::Message(filling) => Some(&mut filling.receive.buffer),
            Self::Read(_, buffer) => Some(buffer),
            Self::Write(_) => None,
        }
    }
}

/// A peer's request of which `MORE` is to come.
#[derive(Debug)]
pub enum Arriving {
    Matched(Filling),
    /// Matched again once it is whole; nothing from the same peer can overtake it meanwhile.
    Unmatched(Envelope, Vec<u8>),
    Write {
        remote: Remote,
        len: u64,
        data: Option<u64>,
        context_index: u8,
        refusal: Option<Refusal>,
    },
    Collective(CollectiveMessage),
}

/// A queue whose first item can be partly done.
#[derive(Debug)]
pub struct Stream<T> {
    pub items: VecDeque<T>,
    /// Bytes of the first item that are done; `None` before its first frame.
    pub progress: Option<usize>,
}

impl<T> Default for Stream<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), progress: None }
    }
}

impl<T> Stream<T> {
    pub fn finish_first(&mut self) -> Option<T> {
        self.progress = None;
        self.items.pop_front()
    }
}

/// Allocated only for a peer that has had more than small messages lately.
#[derive(Debug, Default)]
pub struct Traffic {
    pub notices: VecDeque<Notice>,
    pub requests: Stream<Operation>,
    pub answers: Stream<Answer>,
    /// Requests and answers take turns at a full path.
    pub answers_first: bool,
    /// Sent, and complete once the peer has consumed up to the mark.
    pub unconfirmed: VecDeque<(SequenceNumber, Ticket)>,
    /// `None` for an offer withdrawn at close, so that its number is not given out again before it is pulled.
    pub offers: Slab<Option<Offer>>,
    pub offers_made: u64,
    pub expected: Stream<Expected>,
    /// With the bytes that have come.
    pub arriving: Option<(Arriving, u64)>,
    /// The cost of the injects among `requests`.
    pub injects_queued: usize,
}

impl Traffic {
    pub fn has_to_send(&self) -> bool {
        !(self.notices.is_empty() && self.requests.items.is_empty() && self.answers.items.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        !self.has_to_send()
            && self.unconfirmed.is_empty()
            && self.offers.iter().all(|(_, offer)| offer.is_none())
            && self.expected.items.is_empty()
            && self.arriving.is_none()
    }

    /// The matched messages that come in frames.
    pub fn fillings(&mut self) -> impl Iterator<Item = &mut Filling> {
        let to_pull = self.notices.iter_mut().filter_map(|notice| match notice {
            Notice::Pull { filling, .. } => Some(filling),
            _ => None,
        });
        let pulled = self.expected.items.iter_mut().filter_map(|expected| match &mut expected.awaiting {
            Awaiting::Message(filling) => Some(filling),
            _ => None,
        });
        let arriving = match &mut self.arriving {
            Some((Arriving::Matched(filling), _)) => Some(filling),
            _ => None,
        };
        to_pull.chain(pulled).chain(arriving)
    }

    /// Of our operations that have not completed, but for those that RDMA is moving.
    pub fn tickets(&mut self) -> impl Iterator<Item = &mut Ticket> {
        let last_words = self.notices.iter_mut().filter_map(|notice| match notice {
            Notice::Direct { completes, .. } => completes.as_mut(),
            _ => None,
        });
        let pulled = self.answers.items.iter_mut().filter_map(|answer| match answer {
            Answer::Payload { offer, .. } => Some(offer),
            _ => None,
        });
        let offered = self.offers.iter_mut().filter_map(|(_, offer)| offer.as_mut());
        let unanswered = self.expected.items.iter_mut().filter_map(|expected| match &mut expected.awaiting {
            Awaiting::Read(ticket, _) | Awaiting::Write(ticket) => Some(ticket),
            Awaiting::Message(_) => None,
        });
        (self.requests.items.iter_mut().map(|operation| &mut operation.ticket))
            .chain(offered.chain(pulled).map(|offer| &mut offer.ticket))
            .chain(self.unconfirmed.iter_mut().map(|(_, ticket)| ticket))
            .chain(last_words.chain(unanswered))
    }

    /// Whether an operation that left earlier has yet to complete. An inject counts as complete.
    pub fn holds_fence(&self) -> bool {
        let is_open = |offer: &Offer| !offer.buffer.is_owned() || offer.ticket.flags.contains(Flags::REPORT);
        !self.unconfirmed.is_empty()
            || self.offers.iter().any(|(_, offer)| offer.as_ref().is_some_and(is_open))
            || self
                .answers
                .items
                .iter()
                .any(|answer| matches!(answer, Answer::Payload { offer, .. } if is_open(offer)))
            || self.expected.items.iter().any(|expected| !matches!(expected.awaiting, Awaiting::Message(_)))
    }
}

#[derive(Debug, Default)]
pub struct Session {
    /// Requests or notices are queued, which a new request must not overtake.
    pub backlogged: bool,
    /// What the peer has asked for.
    pub throttled: Throttle,
    pub account: Account,
    listed: bool,
    pub traffic: Option<Box<Traffic>>,
    pub direct: Option<Box<Direct>>,
}

impl Session {
    fn needs_polling(&self) -> bool {
        self.traffic.as_ref().is_some_and(|traffic| traffic.has_to_send() || !traffic.unconfirmed.is_empty())
            || self.direct.as_ref().is_some_and(|direct| direct.needs_polling())
    }
}

#[derive(Debug, Default)]
pub struct Sessions {
    all: Vec<Session>,
    /// The peers that a poll must look at: with something to send, or unconfirmed.
    active: Vec<Peer>,
}

/// Stands in `Sessions::active` for work that is no one peer's, so that a poll needs no further test for it.
const NOBODY: Peer = Peer::MAX;

impl Sessions {
    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> &mut Session {
        if self.all.len() <= peer {
            self.grow(peer);
        }
        &mut self.all[peer]
    }

    /// Whether a message may leave without queueing.
    #[inline(always)]
    pub fn is_clear(&self, peer: Peer) -> bool {
        self.all.get(peer).is_some_and(|session| !session.backlogged & (session.throttled < Throttle::All))
    }

    /// Whether we have told `peer` to stop sending.
    pub fn is_stopped(&self, peer: Peer) -> bool {
        self.all.get(peer).is_some_and(|session| session.account.is_stopped())
    }

    #[cold]
    fn grow(&mut self, peer: Peer) {
        self.all.resize_with(peer + 1, Session::default);
    }

    #[inline]
    pub fn traffic(&mut self, peer: Peer) -> &mut Traffic {
        self.get(peer).traffic.get_or_insert_default()
    }

    /// As [`Self::traffic`], for adding something that a poll must advance.
    #[inline]
    pub fn activate(&mut self, peer: Peer) -> &mut Traffic {
        if !std::mem::replace(&mut self.get(peer).listed, true) {
            self.active.push(peer);
        }
        self.traffic(peer)
    }

    /// Makes [`Self::any_active`] true until the next [`Self::advance_active`].
    pub fn want_attention(&mut self) {
        if self.active.last() != Some(&NOBODY) {
            self.active.push(NOBODY);
        }
    }

    pub fn activate_direct(&mut self, peer: Peer) -> (&mut Direct, &mut Traffic) {
        self.activate(peer);
        let Session { direct, traffic, .. } = &mut self.all[peer];
        (direct.get_or_insert_default(), traffic.get_or_insert_default())
    }

    pub fn active_direct(&self) -> impl Iterator<Item = &Direct> {
        self.active.iter().filter_map(|&peer| self.all.get(peer)?.direct.as_deref())
    }

    pub fn busy_peers(&self) -> Vec<Peer> {
        self.iter().filter(|(_, session)| session.traffic.is_some()).map(|(peer, _)| peer).collect()
    }

    pub fn direct_peers(&self) -> Vec<Peer> {
        (0..self.all.len()).filter(|&peer| self.all[peer].direct.is_some()).collect()
    }

    #[inline(always)]
    pub fn any_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Calls `advance` for each active peer, and keeps those that still have something to send or to confirm.
    pub fn advance_active(&mut self, mut advance: impl FnMut(Peer, &mut Session)) {
        self.active.retain(|&peer| {
            let Some(session) = self.all.get_mut(peer) else { return false };
            advance(peer, session);
            session.listed = session.needs_polling();
            session.listed
        });
    }

    /// Leaves a fresh session for the next peer with this index.
    pub fn end(&mut self, peer: Peer) -> Traffic {
        self.active.retain(|&active| active != peer);
        std::mem::take(self.get(peer)).traffic.map(|traffic| *traffic).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Session)> {
        self.all.iter().enumerate()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Peer, &mut Session)> {
        self.all.iter_mut().enumerate()
    }
}
