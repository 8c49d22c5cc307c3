//! MPI's matching, by plain lists that are searched from their oldest entry.

use std::ops::Range;

use rsfab::api::{ContextIndex, Flags, NO_ADDRESS, PeekMode};
use rsfab::error::Fault;

use crate::Rank;
use crate::engine::cluster::Report;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, assert_same, content};
use crate::engine::network::{Contact, Status};

use super::{Id, Model, Route};

/// A multi-receive buffer is released once it has less room than this.
const MIN_MULTI_RECEIVE: usize = 64;

/// What a message is matched by, beside its sender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label {
    pub context_index: ContextIndex,
    /// It is [`Flags::TAGGED`] or [`Flags::MESSAGE`].
    pub class: Flags,
    pub tag: u64,
}

/// What a receive asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub label: Label,
    pub ignore: u64,
    pub source: Option<Rank>,
}

impl Wanted {
    fn matches(&self, message: &Message) -> bool {
        self.label.context_index == message.label.context_index
            && self.label.class == message.label.class
            && self.label.tag | self.ignore == message.label.tag | self.ignore
            && self.source.is_none_or(|source| source == message.route.from)
    }
}

#[derive(Debug)]
pub(crate) struct Message {
    pub route: Route,
    pub label: Label,
    pub len: usize,
    flags: Flags,
    /// It was injected or reported complete.
    pub(super) is_promised: bool,
    /// All its payload is with the receiver, or the receiver has dropped it.
    pub(super) is_delivered: bool,
    pub(super) is_matched: bool,
    /// Its sender has closed the endpoint or the context before it completed.
    pub(super) is_withdrawn: bool,
}

/// An eager message of which only a part has arrived.
#[derive(Debug)]
pub(crate) struct Arriving {
    message: Id,
    missing: usize,
}

/// The room that one message has in a receive.
#[derive(Debug)]
struct Part {
    message: Id,
    room: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveKind {
    Plain,
    Multi,
    /// It takes a message and drops the payload.
    Discard,
    /// It only describes a message.
    Peek,
}

#[derive(Debug)]
pub(crate) struct PostedReceive {
    rank: Rank,
    wanted: Wanted,
    kind: ReceiveKind,
    block: Block,
    used: usize,
    /// It can take a further message, or else is to fail.
    is_waiting: bool,
    /// It must fail with this, or because its source has failed.
    due_fault: Option<Fault>,
    /// These have been matched, and have yet to complete.
    parts: Vec<Part>,
}

/// A message that a peek has set aside for a receive with the same id.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub id: Id,
    pub message: Id,
}

/// The queues of one endpoint, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Lists {
    posted: Vec<Id>,
    pub unexpected: Vec<Id>,
    pub claimed: Vec<Claim>,
    /// Its completions name their senders.
    pub shows_sources: bool,
}

impl Model {
    pub(crate) fn add_message(&mut self, id: Id, route: Route, label: Label, len: usize, flags: Flags) {
        let message = Message {
            route,
            label,
            len,
            flags,
            is_promised: flags.contains(Flags::INJECT) && !flags.contains(Flags::MATCH_COMPLETE),
            is_delivered: false,
            is_matched: false,
            is_withdrawn: false,
        };
        self.messages.insert(id, message);
    }

    pub(crate) fn message(&self, id: Id) -> &Message {
        &self.messages[&id]
    }

    pub(super) fn message_mut(&mut self, id: Id) -> &mut Message {
        self.messages.get_mut(&id).expect("a message that arrives has been sent")
    }

    /// Lists the receives of a rank that have yet to complete.
    pub(crate) fn receives_of(&self, rank: Rank) -> Vec<Id> {
        self.receives.iter().filter(|(_, receive)| receive.rank == rank).map(|(&id, _)| id).collect()
    }

    // Arrivals.

    pub(super) fn on_rts(&mut self, id: Id) {
        self.check_order(self.messages[&id].route, id);
        self.match_or_keep(id);
    }

    /// A message that has no receive when it begins joins the unexpected ones only once it is whole.
    pub(super) fn on_eager_start(&mut self, id: Id, first_len: usize) {
        let Message { route, len, .. } = self.messages[&id];
        self.check_order(route, id);
        self.match_with_posted(id);
        self.orders.entry(route).or_default().arriving = Some(Arriving { message: id, missing: len });
        self.on_continuation(route, first_len);
    }

    pub(super) fn on_continuation(&mut self, route: Route, len: usize) {
        let arriving = &mut self.orders.entry(route).or_default().arriving;
        // The continuations of writes and collectives are of no interest here.
        let Some(Arriving { message, missing }) = arriving else { return };
        *missing -= len;
        if *missing == 0 {
            let id = *message;
            *arriving = None;
            self.message_mut(id).is_delivered = true;
            if !self.messages[&id].is_matched {
                self.match_or_keep(id);
            }
        }
    }

    fn match_or_keep(&mut self, id: Id) {
        self.match_with_posted(id);
        let message = &self.messages[&id];
        if !message.is_matched {
            self.lists[message.route.to].unexpected.push(id);
        }
    }

    fn match_with_posted(&mut self, id: Id) {
        let message = &self.messages[&id];
        let posted = &self.lists[message.route.to].posted;
        if let Some(&receive) = posted.iter().find(|receive| self.receives[receive].wanted.matches(message)) {
            reach("an expected message");
            self.give(receive, id);
        }
    }

    fn give(&mut self, receive_id: Id, message_id: Id) {
        self.message_mut(message_id).is_matched = true;
        let len = self.messages[&message_id].len;
        let receive = self.receives.get_mut(&receive_id).expect("the receive has been added");
        receive.is_waiting = receive.kind == ReceiveKind::Multi
            && receive.used + len + MIN_MULTI_RECEIVE <= receive.block.len();
        let end = if receive.is_waiting { receive.used + len } else { receive.block.len() };
        receive.parts.push(Part { message: message_id, room: receive.used..end });
        receive.used = end;
        if !receive.is_waiting {
            self.lists[receive.rank].posted.retain(|&other| other != receive_id);
        }
    }

    // Calls.

    fn add_receive(&mut self, id: Id, rank: Rank, wanted: Wanted, kind: ReceiveKind, block: Block) {
        let parts = Vec::new();
        let receive =
            PostedReceive { rank, wanted, kind, block, used: 0, is_waiting: true, due_fault: None, parts };
        self.receives.insert(id, receive);
    }

    fn find_unexpected(&self, rank: Rank, wanted: Wanted) -> Option<usize> {
        self.lists[rank].unexpected.iter().position(|message| wanted.matches(&self.messages[message]))
    }

    pub(crate) fn oldest_unexpected(&self, rank: Rank, wanted: Wanted) -> Option<Id> {
        self.find_unexpected(rank, wanted).map(|position| self.lists[rank].unexpected[position])
    }

    pub(crate) fn post_receive(
        &mut self,
        id: Id,
        rank: Rank,
        wanted: Wanted,
        kind: ReceiveKind,
        block: Block,
    ) {
        self.add_receive(id, rank, wanted, kind, block);
        self.lists[rank].posted.push(id);
        while self.receives[&id].is_waiting
            && let Some(position) = self.find_unexpected(rank, wanted)
        {
            reach(if position > 16 {
                "a match far down the unexpected queue"
            } else {
                "an unexpected message"
            });
            let message = self.lists[rank].unexpected.remove(position);
            self.give(id, message);
        }
    }

    pub(crate) fn peek(&mut self, id: Id, rank: Rank, wanted: Wanted, mode: PeekMode) {
        let kind = if mode == PeekMode::Discard { ReceiveKind::Discard } else { ReceiveKind::Peek };
        self.add_receive(id, rank, wanted, kind, Block::default());
        let found = self.find_unexpected(rank, wanted);
        let receive = self.receives.get_mut(&id).expect("the peek has been added");
        let Some(position) = found else {
            receive.due_fault = Some(Fault::NoMessage);
            return;
        };
        let lists = &mut self.lists[rank];
        let message = lists.unexpected[position];
        if mode != PeekMode::Leave {
            lists.unexpected.remove(position);
        }
        if mode == PeekMode::Discard {
            reach("a discard");
            return self.give(id, message);
        }
        if mode == PeekMode::Claim {
            reach("a claim");
            lists.claimed.push(Claim { id, message });
        }
        receive.is_waiting = false;
        receive.parts.push(Part { message, room: 0..0 });
    }

    pub(crate) fn receive_claimed(&mut self, claim: Claim, kind: ReceiveKind, block: Block) {
        let Message { route, label, .. } = self.messages[&claim.message];
        self.add_receive(claim.id, route.to, Wanted { label, ignore: 0, source: None }, kind, block);
        self.give(claim.id, claim.message);
    }

    pub(crate) fn cancel(&mut self, id: Id) {
        if let Some(receive) = self.receives.get_mut(&id).filter(|receive| receive.is_waiting) {
            receive.due_fault = Some(Fault::Canceled);
            self.lists[receive.rank].posted.retain(|&other| other != id);
        }
    }

    pub(super) fn withdraw_receives(&mut self, rank: Rank, context_index: ContextIndex) {
        let is_withdrawn = |_: &Id, receive: &mut PostedReceive| {
            receive.rank == rank && receive.wanted.label.context_index == context_index
        };
        for (id, receive) in self.receives.extract_if(.., is_withdrawn).collect::<Vec<_>>() {
            self.lists[rank].posted.retain(|&other| other != id);
            self.release(&receive.block.part(0..if self.trusts_peers { receive.used } else { usize::MAX }));
            for part in receive.parts {
                reach("a matched receive that is withdrawn");
                self.message_mut(part.message).is_delivered = true;
            }
        }
    }

    // Completions.

    /// Whether a receive must complete though no further message is sent.
    pub(super) fn must_complete(&self, receive: &PostedReceive) -> bool {
        let has_failed = |source: Rank| {
            let mut network = self.network.borrow_mut();
            let is_dead = network.statuses[source] == Status::Dead;
            // A goodbye that comes before the nonsense is noticed fails no receive.
            let is_open = network.statuses[source] == Status::Open;
            let link = network.link(receive.rank, source);
            is_dead || link.contact == Contact::Refused || link.is_broken && is_open
        };
        !self.trusts_peers
            || !receive.parts.is_empty()
            || receive.due_fault.is_some()
            || receive.wanted.source.is_some_and(has_failed)
    }

    pub(super) fn check_receive(&mut self, report: &Report) {
        let id = report.completion.context;
        let mut receive = self.receives.remove(&id).expect("the caller has looked");
        assert_eq!(receive.rank, report.rank, "another endpoint reports {receive:?}");
        let is_released =
            receive.kind != ReceiveKind::Multi || report.completion.flags.contains(Flags::MULTI_RECEIVE);
        if self.trusts_peers {
            match receive.parts.iter().position(|part| part.message == report.completion.data) {
                Some(position) => {
                    let part = receive.parts.remove(position);
                    self.check_part(&receive, part, report);
                }
                None => self.check_unmatched(&mut receive, report),
            }
            let is_last = !receive.is_waiting && receive.parts.is_empty();
            assert_eq!(is_released, is_last, "{report:?} is wrong about the release of {receive:?}");
        } else if is_released {
            self.release(&receive.block);
        }
        if is_released {
            self.lists[report.rank].posted.retain(|&other| other != id);
        } else {
            reach("a multi-receive");
            self.receives.insert(id, receive);
        }
    }

    fn check_unmatched(&mut self, receive: &mut PostedReceive, report: &Report) {
        let is_explained = |fault| {
            let has_source_failed = |source| self.network.borrow_mut().explains(fault, receive.rank, source);
            Some(fault) == receive.due_fault
                || fault != Fault::PeerClosed && receive.wanted.source.is_some_and(has_source_failed)
        };
        let is_allowed =
            receive.is_waiting && report.completion.data == 0 && report.fault.is_some_and(is_explained);
        assert!(is_allowed, "{report:?} is not what the model has for {receive:?}");
        reach(match report.fault {
            Some(Fault::Canceled) => "a cancel",
            Some(Fault::NoMessage) => "a peek that finds nothing",
            _ => "a receive from a failed peer",
        });
        receive.is_waiting = false;
        self.lists[report.rank].posted.retain(|&other| other != report.completion.context);
    }

    fn check_part(&mut self, receive: &PostedReceive, part: Part, report: &Report) {
        let message = &self.messages[&part.message];
        let Route { from, to } = message.route;
        let completion = report.completion;
        let flags = message.label.class | Flags::RECEIVE | message.flags & Flags::DATA;
        let source = if self.lists[to].shows_sources { from as u64 } else { NO_ADDRESS };
        let is_described = completion.flags - Flags::MULTI_RECEIVE == flags
            && completion.tag == message.label.tag
            && completion.source == source;
        assert!(is_described, "{report:?} does not describe {message:?}");

        let room = receive.block.part(part.room);
        let has_buffer = matches!(receive.kind, ReceiveKind::Plain | ReceiveKind::Multi);
        let len = if has_buffer { message.len.min(room.len()) } else { message.len };
        let filled = room.part(0..len);
        if let Some(fault) = report.fault.filter(|&fault| fault != Fault::Truncated) {
            reach("a matched receive that fails");
            let is_withdrawn = message.is_withdrawn && !message.is_promised;
            let is_explained = self.network.borrow_mut().explains(fault, to, from);
            let is_allowed = if self.must_deliver(message.route) {
                is_withdrawn && fault == Fault::PeerClosed
            } else {
                is_explained || is_withdrawn
            };
            assert!(is_allowed, "{report:?} has no reason to fail {message:?}");
            return self.release(&filled);
        }
        let is_right = completion.len == len as u64
            && report.overflow == (message.len - len) as u64
            && report.fault.is_some() == (len < message.len);
        assert!(is_right, "{report:?} has the wrong length for {message:?} in {} bytes", room.len());
        if len < message.len {
            reach("a truncation");
        }
        if has_buffer {
            assert_same(
                &filled.read(),
                &content(part.message, len),
                format_args!("the buffer of {report:?}"),
            );
        }
        if receive.kind == ReceiveKind::Multi && len > 0 {
            assert_eq!(completion.buffer, filled.lend().address(), "{report:?} points elsewhere");
        }
        self.release(&filled);
        if receive.kind != ReceiveKind::Peek {
            self.message_mut(part.message).is_delivered = true;
        }
    }

    pub(super) fn check_messages_delivered(&self) {
        for (id, message) in &self.messages {
            if message.is_promised && self.must_deliver(message.route) {
                assert!(message.is_matched && message.is_delivered, "message {id} is lost: {message:?}");
                if message.is_withdrawn {
                    reach("an inject that is delivered through a close");
                }
            }
        }
    }
}
