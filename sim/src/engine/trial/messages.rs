//! Sends, receives, peeks and cancels.

use rsfab::api::{
    Buffer, CompletionInfo, ContextIndex, Filter, Flags, INJECT_LIMIT, NO_ADDRESS, PeekMode, Receive,
    Request, ShortMessage,
};
use rsfab::simulation::Redirect;

use crate::Rank;
use crate::engine::coverage::reach;
use crate::engine::memory::Block;
use crate::engine::model::Id;
use crate::engine::model::matching::{Label, ReceiveKind, Wanted};
use crate::engine::model::transmits::Transmit;
use crate::engine::plan::{one_in, pick};

use super::{Course, Trial};

/// There are few, so that most receives could take several messages. Some differ only in their highest bit.
const TAGS: [u64; 6] = [0, 1, 2, 3, 1 << 63, 1 << 63 | 1];
const IGNORED_BITS: [u64; 7] = [0, 0, 0, 1, 3, 1 << 63, u64::MAX];

fn filter(wanted: Wanted) -> Filter {
    Filter {
        from: wanted.source.map_or(NO_ADDRESS, |source| source as u64),
        tag: wanted.label.tag,
        ignore: wanted.ignore,
        context_index: wanted.label.context_index,
    }
}

impl<const FAST: bool> Trial<FAST> {
    fn draw_label(&mut self, context_index: ContextIndex) -> Label {
        if one_in(&mut self.cluster.rng, 4) {
            return Label { context_index, class: Flags::MESSAGE, tag: 0 };
        }
        Label { context_index, class: Flags::TAGGED, tag: pick(&mut self.cluster.rng, &TAGS) }
    }

    fn draw_wanted(&mut self, rank: Rank) -> Wanted {
        let context_index = self.draw_context();
        let label = self.draw_label(context_index);
        let source = self.draw_course(rank).route.to;
        let rng = &mut self.cluster.rng;
        let ignore = if label.class == Flags::TAGGED { pick(rng, &IGNORED_BITS) } else { 0 };
        Wanted { label, ignore, source: rng.bool().then_some(source) }
    }

    pub(super) fn send_any(&mut self, rank: Rank) {
        let course = self.draw_course(rank);
        let len = self.draw_len();
        let mut flags = self.draw_flags(Some(len));
        if flags.contains(Flags::REPORT) && one_in(&mut self.cluster.rng, 3) {
            let levels = [
                Flags::TRANSMIT_COMPLETE,
                Flags::DELIVERY_COMPLETE,
                Flags::MATCH_COMPLETE,
                Flags::MATCH_COMPLETE | Flags::TRANSMIT_COMPLETE,
            ];
            flags |= pick(&mut self.cluster.rng, &levels);
        }
        self.send(course, len, flags);
    }

    /// Injects enough at once to fill the path, and to make the receiver throttle its sender.
    pub(super) fn flood(&mut self, rank: Rank) {
        let course = self.draw_course(rank);
        let count =
            if self.model.trusts_peers { pick(&mut self.cluster.rng, &[20, 20, 60, 300]) } else { 20 };
        let len = pick(&mut self.cluster.rng, &[8, INJECT_LIMIT, INJECT_LIMIT]);
        for _ in 0..count {
            self.send(course, len, Flags::INJECT);
        }
    }

    fn send(&mut self, course: Course, len: usize, flags: Flags) {
        let id = self.model.next_id();
        let route = course.route;
        let label = self.draw_label(course.remote_context);
        let flags = flags | Flags::SEND | label.class;
        crate::trace!("{}: send {id} of {len} bytes on {route:?}, {label:?}, {flags:?}", self.cluster.now());
        let block = self.payload(id, len);
        let buffer = block.lend();
        let completion = CompletionInfo { context: id, flags };
        let mut endpoint = self.cluster.endpoint(route.from);
        let message =
            |payload| ShortMessage { to: course.address(), completion, tag: label.tag, data: id, payload };
        if FAST
            && course.local_context == 0
            && buffer.whole().is_some_and(|whole| endpoint.try_send(message(whole)))
        {
            reach("a send by the fast path");
        } else if !self.transmit(course, Request::message(completion, label.tag, block.lend())) {
            self.model.release(&block);
            return self.observe_rank(route.from);
        }
        self.model.add_message(id, route, label, len, flags);
        self.model.add_transmit(id, Transmit { inputs: vec![block], ..course.transmit(flags) });
        self.observe_rank(route.from);
    }

    pub(super) fn receive_any(&mut self, rank: Rank) {
        let wanted = self.draw_wanted(rank);
        let len = self.draw_len().max(self.draw_len()).max(self.draw_len());
        if one_in(&mut self.cluster.rng, 8) {
            let block = self.arena.plain(2 * len);
            self.receive(rank, wanted, ReceiveKind::Multi, block);
        } else {
            let block = self.arena.any(len, &mut self.cluster.rng);
            self.receive(rank, wanted, ReceiveKind::Plain, block);
        }
    }

    /// Posts enough receives to make the engine hash them.
    pub(super) fn post_many(&mut self, rank: Rank) {
        for _ in 0..50 {
            let wanted = self.draw_wanted(rank);
            let block = self.arena.plain(INJECT_LIMIT);
            self.receive(rank, wanted, ReceiveKind::Plain, block);
        }
    }

    fn receive(&mut self, rank: Rank, wanted: Wanted, kind: ReceiveKind, block: Block) {
        let id = self.model.next_id();
        crate::trace!(
            "{}: {kind:?} receive {id} of {} bytes at {rank}, {wanted:?}",
            self.cluster.now(),
            block.len()
        );
        let mut flags = Flags::RECEIVE | Flags::REPORT | wanted.label.class;
        flags.set(Flags::MULTI_RECEIVE, kind == ReceiveKind::Multi);
        let receive = || Receive::new(block.lend(), id, flags);
        let context_index = wanted.label.context_index;
        let handle = self.cluster.members[rank].handle;
        if FAST
            && context_index == 0
            && self.cluster.engine(rank).try_receive(handle, filter(wanted), flags, receive)
        {
            reach("a receive by the fast path");
        } else {
            let redirect = Redirect { context_index, ..Redirect::default() };
            let mut endpoint = self.cluster.endpoint(rank);
            endpoint.receive(filter(wanted), receive(), redirect).expect("a good receive is accepted");
        }
        self.model.post_receive(id, rank, wanted, kind, block);
        self.observe_rank(rank);
    }

    pub(super) fn peek(&mut self, rank: Rank) {
        let id = self.model.next_id();
        let mut wanted = self.draw_wanted(rank);
        wanted.label.class = Flags::TAGGED;
        let mut mode = pick(&mut self.cluster.rng, &[PeekMode::Leave, PeekMode::Claim, PeekMode::Discard]);
        if !self.model.trusts_peers && mode == PeekMode::Claim {
            // The model would not know what has been claimed.
            mode = PeekMode::Discard;
        }
        crate::trace!("{}: peek {id} at {rank}, {mode:?}, {wanted:?}", self.cluster.now());
        let receive = Receive::new(Buffer::EMPTY, id, Flags::RECEIVE | Flags::REPORT | Flags::TAGGED);
        self.cluster.endpoint(rank).peek(filter(wanted), receive, mode).expect("a good peek is accepted");
        // A peek polls before it looks.
        self.model.follow_arrivals();
        self.model.peek(id, rank, wanted, mode);
    }

    pub(super) fn receive_claimed(&mut self, rank: Rank) {
        let Some(claim) = self.model.lists[rank].claimed.pop() else { return };
        let kind =
            pick(&mut self.cluster.rng, &[ReceiveKind::Plain, ReceiveKind::Plain, ReceiveKind::Discard]);
        let len = if kind == ReceiveKind::Discard { 0 } else { self.room_for(claim.message) };
        let block = self.arena.any(len, &mut self.cluster.rng);
        let mut flags = Flags::RECEIVE | Flags::REPORT | Flags::TAGGED;
        flags.set(Flags::DISCARD, kind == ReceiveKind::Discard);
        let receive = Receive::new(block.lend(), claim.id, flags);
        self.cluster.endpoint(rank).receive_claimed(receive).expect("a claimed message is there");
        self.model.receive_claimed(claim, kind, block);
        self.observe_rank(rank);
    }

    fn room_for(&mut self, message: Id) -> usize {
        self.model.message(message).len + self.cluster.rng.usize(..2)
    }

    /// Receives all the messages that have come, in any order.
    pub(super) fn receive_all(&mut self, rank: Rank) {
        self.observe_rank(rank);
        while !self.model.lists[rank].claimed.is_empty() {
            self.receive_claimed(rank);
        }
        while let Some(&id) = self.cluster.rng.choice(&self.model.lists[rank].unexpected) {
            let message = self.model.message(id);
            let wanted = Wanted { label: message.label, ignore: 0, source: Some(message.route.from) };
            let oldest = self.model.oldest_unexpected(rank, wanted).expect("one message matches");
            let len = self.room_for(oldest);
            let block = self.arena.any(len, &mut self.cluster.rng);
            self.receive(rank, wanted, ReceiveKind::Plain, block);
        }
    }

    pub(super) fn cancel_any(&mut self, rank: Rank) {
        if let Some(id) = self.cluster.rng.choice(self.model.receives_of(rank)) {
            self.cancel(rank, id);
        }
    }

    pub(super) fn cancel_all(&mut self, rank: Rank) {
        self.observe_rank(rank);
        for id in self.model.receives_of(rank) {
            self.cancel(rank, id);
        }
    }

    fn cancel(&mut self, rank: Rank, id: Id) {
        crate::trace!("{}: {rank} cancels {id}", self.cluster.now());
        self.cluster.endpoint(rank).cancel(0, id);
        self.model.cancel(id);
        self.observe_rank(rank);
    }
}
