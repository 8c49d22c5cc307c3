//! Puts and gets beside active messages. Each has a region of its own, as the buffer of a rendezvous has under UCX.

use rsfab::api::{
    Access, CompletionInfo, Direction, Flags, MAX_PAYLOAD, RegionOptions, RemoteAddress, Request, Span,
};
use rsfab::error::Fault;

use crate::Rank;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, assert_same, content};
use crate::engine::model::Route;
use crate::engine::plan::pick;

use super::ActiveTrial;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    UnderWay,
    Complete,
    /// It has failed or been withdrawn, so any part of it may have taken effect.
    Abandoned,
}

/// A put or a get. Its context is also the key of its region.
pub(super) struct Transfer {
    route: Route,
    direction: Direction,
    local: Block,
    region: Block,
    state: State,
    /// A fence lies between it and the message with this index.
    fenced_before: Option<usize>,
    is_region_open: bool,
}

impl<const FAST: bool> ActiveTrial<FAST> {
    pub(super) fn transfer(&mut self, route: Route) {
        if !self.cluster.is_open(route.to) {
            return;
        }
        let context = self.next_context();
        let longest = self.cluster.plan.longest_payload.min(200_000);
        let rng = &mut self.cluster.rng;
        let len = pick(rng, &[1, 1000, MAX_PAYLOAD, longest / 2, longest]);
        let direction = pick(rng, &[Direction::Read, Direction::Write]);
        let (is_fenced, is_copied, keeps_its_pages) = (rng.bool(), rng.bool(), rng.bool());
        let (local, region) = (self.arena.plain(len), self.arena.plain(len));
        let bytes = content(context, len);
        (if direction == Direction::Write { &local } else { &region }).write(&bytes);

        let options = RegionOptions {
            memory: region.lend(),
            base: 0,
            access: Access::all(),
            auth_key: None,
            keeps_its_pages,
        };
        self.cluster.engine(route.to).register(context, options).expect("the key is new");

        let flow = &self.flows[&route];
        let mut endpoint = self.cluster.endpoint(route.from);
        let flags = if direction == Direction::Write { Flags::WRITE } else { Flags::READ };
        let completion = CompletionInfo { context, flags: flags | Flags::RMA | Flags::REPORT };
        let remote = RemoteAddress { key: context, address: 0 };
        let is_taken = if is_copied && direction == Direction::Write && len <= MAX_PAYLOAD {
            endpoint.write_copy(&flow.destination, completion, remote, &mut Span::from(&bytes[..])).is_some()
        } else {
            let request = Request::rma(completion, direction, remote, local.lend());
            endpoint.transfer(&flow.destination, request).is_some()
        };
        if is_fenced {
            endpoint.fence(Some(&flow.destination));
        }
        let fenced_before = (is_taken && is_fenced).then_some(flow.sent.len());
        let transfer = Transfer {
            route,
            direction,
            local,
            region,
            state: State::UnderWay,
            fenced_before,
            is_region_open: true,
        };
        self.transfers.insert(context, transfer);
        if !is_taken {
            self.end_transfer(context, State::Abandoned);
        }
        self.cluster.keep_step(route.from);
    }

    /// The application has its buffer back from here on.
    fn end_transfer(&mut self, context: u64, state: State) {
        let transfer = self.transfers.get_mut(&context).expect("the context is a transfer's");
        transfer.state = state;
        transfer.local.poison();
    }

    pub(super) fn on_transfer_ended(&mut self, context: u64, fault: Option<Fault>) {
        let Transfer { route, direction, local, region, state, is_region_open, .. } =
            &self.transfers[&context];
        let (route, len) = (*route, local.len());
        assert_eq!(*state, State::UnderWay, "transfer {context} ends twice");
        if let Some(fault) = fault {
            self.end_transfer(context, State::Abandoned);
            return self.on_failure(route, fault);
        }
        if self.trusts_peers() && (*direction == Direction::Read || *is_region_open) {
            let filled = if *direction == Direction::Read { local } else { region };
            assert_same(&filled.read(), &content(context, len), format_args!("transfer {context}"));
        }
        self.end_transfer(context, State::Complete);
        self.record(route.from, context as usize, len, None);
    }

    /// A message tells its receiver that the transfers fenced before it are over, so their regions are closed and reused.
    pub(super) fn pass_fences(&mut self, route: Route, message_index: usize) {
        let is_passed = |transfer: &Transfer| {
            transfer.route == route
                && transfer.is_region_open
                && transfer.state != State::Abandoned
                && transfer.fenced_before.is_some_and(|index| index <= message_index)
        };
        for context in self.contexts_where(is_passed) {
            reach("a message behind a fence");
            let region = &self.transfers[&context].region;
            let what = format_args!("the region of the fenced transfer {context}");
            assert_same(&region.read(), &content(context, region.len()), what);
            self.close_region(context);
        }
    }

    pub(super) fn check_flushed_transfers(&self, route: Route, flush: u64) {
        let is_left = |context: &u64| *context < flush && self.transfers[context].route == route;
        let left: Vec<u64> = self.transfers_under_way().into_iter().filter(is_left).collect();
        assert!(left.is_empty(), "flush {flush} has ended before the transfers {left:?}");
    }

    /// Takes back the buffers of all the transfers on a route, as closing a UCT endpoint does.
    pub(super) fn withdraw(&mut self, route: Route) {
        let is_transfer = |context| self.transfers.contains_key(&context);
        let contexts =
            self.cluster.endpoint(route.from).withdraw(&self.flows[&route].destination, is_transfer);
        for context in contexts {
            reach("a transfer that is withdrawn");
            self.end_transfer(context, State::Abandoned);
        }
        self.take_completions(route.from);
        let left =
            self.contexts_where(|transfer| transfer.route == route && transfer.state == State::UnderWay);
        assert!(left.is_empty(), "the transfers {left:?} have neither ended nor been withdrawn");
    }

    pub(super) fn abandon_transfers_of(&mut self, rank: Rank) {
        for context in
            self.contexts_where(|transfer| transfer.route.from == rank && transfer.state == State::UnderWay)
        {
            self.end_transfer(context, State::Abandoned);
        }
    }

    pub(super) fn transfers_under_way(&self) -> Vec<u64> {
        self.contexts_where(|transfer| transfer.state == State::UnderWay)
    }

    fn contexts_where(&self, is_chosen: impl Fn(&Transfer) -> bool) -> Vec<u64> {
        self.transfers
            .iter()
            .filter(|(_, transfer)| is_chosen(transfer))
            .map(|(&context, _)| context)
            .collect()
    }

    fn close_region(&mut self, key: u64) {
        let transfer = self.transfers.get_mut(&key).expect("the key is a transfer's");
        self.cluster.engine(transfer.route.to).deregister(key);
        transfer.is_region_open = false;
        transfer.region.poison();
    }

    pub(super) fn close_regions(&mut self) {
        for key in self.contexts_where(|transfer| transfer.is_region_open) {
            self.close_region(key);
        }
    }
}
