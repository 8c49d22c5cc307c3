//! Applications that exchange active messages, each in a process of its own. A sender uses its rank as the handler.

mod rma;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rsfab::api::{
    Access, Completion, CompletionQueue, Destination, Event, Failed, Flags, Flush, LONGEST_ACTIVE,
    MAX_PAYLOAD, Read, Readers, Side, Signal, Span,
};
use rsfab::error::Fault;
use rsfab::simulation::EndpointConfig;

use crate::Rank;

use super::cluster::{Application, Cluster, Report};
use super::coverage::reach;
use super::memory::{Arena, assert_same, content};
use super::model::Route;
use super::network::Status;
use super::plan::{Pace, Plan, one_in, pick};
use super::transport::{name_of, rank_with_key};
use rma::Transfer;

/// The messages from one rank to another.
struct Flow {
    destination: Destination,
    /// It has the length of each message that was taken.
    sent: Vec<usize>,
    received: usize,
    /// A flush has said that so many would outlive their sender.
    flushed: usize,
}

/// A flush that has begun.
#[derive(Debug)]
struct PendingFlush {
    route: Route,
    /// It covers so many messages.
    count: usize,
}

pub(super) struct ActiveTrial<const FAST: bool> {
    cluster: Cluster<FAST>,
    flows: BTreeMap<Route, Flow>,
    /// The sender of each of these has been told that the receiver is down.
    down: BTreeSet<Route>,
    /// Both of these go by context. A transfer stays after its end, since its region is still there.
    flushes: BTreeMap<u64, PendingFlush>,
    transfers: BTreeMap<u64, Transfer>,
    last_context: u64,
    arena: Arena,
    queues: Vec<Arc<CompletionQueue>>,
    /// A rank that has been refused a send sleeps on its signal.
    signals: Vec<Arc<Signal>>,
}

fn payload(route: Route, index: usize, len: usize) -> Vec<u8> {
    content((index << 6 | route.from << 3 | route.to) as u64, len)
}

impl<const FAST: bool> ActiveTrial<FAST> {
    pub(super) fn new(plan: Plan) -> Self {
        let mut cluster = Cluster::new(plan);
        let mut flows = BTreeMap::new();
        let signals: Vec<Arc<Signal>> = (0..cluster.plan.ranks).map(|_| Arc::default()).collect();
        let mut queues = Vec::new();
        for (from, signal) in signals.iter().enumerate() {
            cluster.start_process();
            cluster.open_endpoint(EndpointConfig {
                active_signal: Some(signal.clone()),
                remote_access: Access::all(),
                ..Default::default()
            });
            let queue = Arc::new(CompletionQueue::new(Readers::One, signal.clone()));
            cluster
                .endpoint(from)
                .bind_queue(0, Side::Transmit, queue.clone())
                .expect("nothing is bound yet");
            queues.push(queue);
            for to in 0..cluster.plan.ranks {
                let destination = Destination::new(name_of(to));
                flows.insert(
                    Route { from, to },
                    Flow { destination, sent: Vec::new(), received: 0, flushed: 0 },
                );
            }
        }
        Self {
            cluster,
            flows,
            down: BTreeSet::new(),
            flushes: BTreeMap::new(),
            transfers: BTreeMap::new(),
            last_context: 0,
            arena: Arena::default(),
            queues,
            signals,
        }
    }

    fn trusts_peers(&self) -> bool {
        self.cluster.plan.pace != Pace::Hostile
    }

    fn flow(&mut self, route: Route) -> &mut Flow {
        self.flows.get_mut(&route).expect("every route has a flow")
    }

    fn record(&mut self, rank: Rank, context: usize, len: usize, fault: Option<Fault>) {
        let completion = Completion { len: len as u64, ..Completion::bare(context as u64, Flags::empty()) };
        self.cluster.reports.push(Report { time: self.cluster.now(), rank, completion, fault, overflow: 0 });
    }

    fn send(&mut self, route: Route, len: usize) {
        let flow = self.flows.get_mut(&route).expect("every route has a flow");
        let bytes = payload(route, flow.sent.len(), len);
        let span = &mut Span::from(&bytes[..]);
        let handler = route.from as u8;
        let mut endpoint = self.cluster.endpoint(route.from);
        let was_clear = endpoint.is_clear(&flow.destination);
        let mut taken = if FAST { endpoint.try_send_active(&flow.destination, handler, span) } else { None };
        if taken.is_none() {
            taken = endpoint.send_active(&flow.destination, handler, span);
            assert!(taken.is_some() || !was_clear, "a send on {route:?} is refused though it is clear");
        }
        match taken {
            Some(taken) => flow.sent.push(taken),
            None => reach("an active message that is refused"),
        }
        assert!(taken.is_none_or(|taken| taken == len), "a part of an active message was taken");
        self.cluster.keep_step(route.from);
    }

    /// The buffer is lent only for the call, so it is poisoned at once.
    fn send_long(&mut self, route: Route, len: usize) {
        let flow = self.flows.get_mut(&route).expect("every route has a flow");
        let block = self.arena.any(len, &mut self.cluster.rng);
        block.write(&payload(route, flow.sent.len(), len));
        let mut endpoint = self.cluster.endpoint(route.from);
        if endpoint.send_long_active(&flow.destination, route.from as u8, block.lend()).is_some() {
            flow.sent.push(len);
        }
        block.poison();
        self.cluster.keep_step(route.from);
    }

    fn next_context(&mut self) -> u64 {
        self.last_context += 1;
        self.last_context
    }

    fn flush(&mut self, route: Route) {
        let context = self.next_context();
        let flow = self.flows.get_mut(&route).expect("every route has a flow");
        let flush = PendingFlush { route, count: flow.sent.len() };
        match self.cluster.endpoint(route.from).flush(&flow.destination, Some(context)) {
            Flush::Done => self.on_flushed(context, flush),
            Flush::Begun => _ = self.flushes.insert(context, flush),
            Flush::Refused => {}
        }
    }

    fn on_flushed(&mut self, context: u64, PendingFlush { route, count }: PendingFlush) {
        self.flow(route).flushed = count.max(self.flow(route).flushed);
        self.check_flushed_transfers(route, context);
    }

    fn on_completion(&mut self, context: u64, fault: Option<Fault>) {
        let Some(flush) = self.flushes.remove(&context) else {
            return self.on_transfer_ended(context, fault);
        };
        reach("a flush that has waited");
        match fault {
            Some(fault) => self.on_failure(flush.route, fault),
            None => self.on_flushed(context, flush),
        }
    }

    fn take_completions(&mut self, rank: Rank) {
        let queue = self.queues[rank].clone();
        while queue.waiting() > 0 {
            let mut context = 0;
            if queue.read(1, |_, completion| context = completion.context) != Read::FailureNext {
                self.on_completion(context, None);
            } else if let Some(Failed { completion, failure, .. }) = queue.read_failure() {
                self.on_completion(completion.context, Some(failure.fault));
            }
        }
    }

    fn on_message(&mut self, rank: Rank, handler: u8, bytes: &[u8]) {
        assert!(bytes.len() <= LONGEST_ACTIVE, "a handler gets more than it has room for");
        self.record(rank, handler.into(), bytes.len(), None);
        if self.trusts_peers() {
            let route = Route { from: handler.into(), to: rank };
            let flow = self.flow(route);
            let index = flow.received;
            assert_same(
                bytes,
                &payload(route, index, flow.sent[index]),
                format_args!("message {index} on {route:?}"),
            );
            flow.received += 1;
            self.pass_fences(route, index);
        }
    }

    fn on_failure(&mut self, route: Route, fault: Fault) {
        let is_explained = self.cluster.network.borrow_mut().explains(fault, route.from, route.to);
        assert!(is_explained || !self.trusts_peers(), "{route:?} has no reason to fail with {fault:?}");
        self.record(route.from, route.to, 0, Some(fault));
    }

    fn on_event(&mut self, rank: Rank, event: Event) {
        match event {
            Event::Message { handler, bytes } => {
                reach("an active message that has waited");
                self.on_message(rank, handler, &bytes);
            }
            Event::Down { key, failure, .. } => {
                reach("a peer that is down");
                let route = Route { from: rank, to: rank_with_key(key) };
                assert!(self.down.insert(route), "{route:?} is down twice");
                self.on_failure(route, failure.fault);
            }
        }
    }

    /// Polls as the application does, and takes at most `most_events`.
    fn take_messages(&mut self, rank: Rank, most_events: usize) {
        let mut handled = Vec::new();
        self.cluster.endpoint(rank).poll_active(|handler, payload| handled.push((handler, payload.to_vec())));
        for (handler, bytes) in handled {
            reach("an active message in place");
            self.on_message(rank, handler, &bytes);
        }
        self.take_completions(rank);
        for _ in 0..most_events {
            let Some(event) = self.cluster.endpoint(rank).next_event() else { break };
            self.on_event(rank, event);
        }
    }

    /// Lists the ranks to which a send of `from` would be refused.
    fn blocked_destinations(&mut self, from: Rank) -> Vec<Rank> {
        if !self.cluster.is_open(from) {
            return Vec::new();
        }
        let mut endpoint = self.cluster.endpoint(from);
        let own = self.flows.iter().filter(|(route, _)| route.from == from);
        own.filter(|(_, flow)| !endpoint.is_clear(&flow.destination)).map(|(route, _)| route.to).collect()
    }

    /// Makes progress as the helper thread does, which must wake the application if that may now send again.
    fn progress_while_asleep(&mut self, rank: Rank) {
        let blocked_before = self.blocked_destinations(rank);
        self.signals[rank].arm();
        self.cluster.engines[rank].progress();
        let blocked_now = self.blocked_destinations(rank);
        if blocked_before.iter().any(|to| !blocked_now.contains(to)) {
            reach("a sleeper that may send again");
            assert!(!self.signals[rank].is_armed(), "rank {rank} sleeps on though it may send again");
        }
    }

    /// Call this once a rank has closed or died.
    fn forget_operations(&mut self, rank: Rank) {
        self.flushes.retain(|_, flush| flush.route.from != rank);
        self.abandon_transfers_of(rank);
    }
}

impl<const FAST: bool> Application<FAST> for ActiveTrial<FAST> {
    fn cluster(&mut self) -> &mut Cluster<FAST> {
        &mut self.cluster
    }

    fn act(&mut self, rank: Rank) {
        self.cluster.keep_step(rank);
        let route = Route { from: rank, to: self.cluster.draw_other(rank) };
        let rng = &mut self.cluster.rng;
        let len = pick(rng, &[0, 8, 1000, MAX_PAYLOAD - 1, MAX_PAYLOAD]);
        let has_losses = self.cluster.plan.has_losses;
        match rng.u8(..200) {
            0..20 => self.take_messages(rank, 5),
            20 if has_losses => self.close(rank),
            21 if has_losses => self.cluster.corrupt_a_session(rank),
            22 if has_losses => {
                self.cluster.kill(rank);
                self.forget_operations(rank);
            }
            _ if self.down.contains(&route) => {}
            23..50 => self.flush(route),
            50..70 => (0..20).for_each(|_| self.send(route, len)),
            _ if self.arena.is_running_low() => self.send(route, len),
            70..90 => {
                let len = pick(rng, &[MAX_PAYLOAD + 1, 3 * MAX_PAYLOAD, LONGEST_ACTIVE]);
                self.send_long(route, len);
            }
            90..130 => self.transfer(route),
            130 => self.withdraw(route),
            _ => self.send(route, len),
        }
        self.cluster.keep_step(rank);
    }

    /// Mostly it is the helper thread that polls, so that messages pile up.
    fn poll(&mut self, process: usize) {
        if self.cluster.is_open(process) && one_in(&mut self.cluster.rng, 8) {
            self.take_messages(process, usize::MAX);
        } else {
            self.progress_while_asleep(process);
        }
        self.cluster.keep_step(process);
        self.cluster.network.borrow_mut().arrivals.clear();
    }

    fn wind_down(&mut self) -> bool {
        let open = self.cluster.ranks_with(Status::Open);
        for &rank in &open {
            self.take_messages(rank, usize::MAX);
        }
        self.flushes.is_empty()
            && self.transfers_under_way().is_empty()
            && open.into_iter().all(|rank| self.cluster.endpoint(rank).is_flushed())
            && self.cluster.is_quiet()
    }

    fn close(&mut self, rank: Rank) {
        self.cluster.endpoint(rank).begin_close();
        self.forget_operations(rank);
    }

    fn check_delivery(&mut self) {
        if !self.trusts_peers() {
            return;
        }
        let mut network = self.cluster.network.borrow_mut();
        for (route, flow) in &self.flows {
            if network.must_deliver(route.from, route.to) {
                assert_eq!(flow.received, flow.sent.len(), "active messages on {route:?} are lost");
            } else if network.statuses[route.to] == Status::Open
                && !network.link(route.from, route.to).is_broken
            {
                assert!(flow.received >= flow.flushed, "flushed messages on {route:?} are lost");
            }
        }
    }

    fn check_memory(&mut self) {
        self.close_regions();
        self.arena.assert_untouched();
    }

    fn describe_waits(&self) -> String {
        format!("the flushes {:?} and the transfers {:?}", self.flushes, self.transfers_under_way())
    }
}
