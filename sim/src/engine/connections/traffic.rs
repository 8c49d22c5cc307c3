//! The messages, reads and writes on connections, and their completions.

use rsfab::api::{
    Access, CompletionInfo, Direction, Filter, Flags, INJECT_LIMIT, NO_ADDRESS, Receive, RegionOptions,
    RemoteAddress, Request,
};
use rsfab::error::{Error, Fault};
use rsfab::simulation::Redirect;

use crate::engine::cluster::Report;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, assert_same, content};
use crate::engine::model::Id;
use crate::engine::network::Status;
use crate::engine::plan::{one_in, pick};

use super::ConnectionTrial;
use super::ends::End;

const CLASSES: [Flags; 2] = [Flags::MESSAGE, Flags::TAGGED];
const REGION_LEN: usize = 200_000;
/// A trial of long payloads would run out of memory before many connections had ended.
const LONGEST_PAYLOAD: usize = 100_000;

/// No byte of it is used by two operations.
pub(super) struct Region {
    process: usize,
    block: Block,
    used: usize,
}

/// A message or a write, for as long as the trial lasts.
#[derive(Debug)]
pub(super) struct Sent {
    id: Id,
    flags: Flags,
    len: usize,
    /// A write goes here.
    target: Option<Block>,
    /// It was injected on an open connection, or has been reported complete.
    is_promised: bool,
    /// This receive has taken the message. For a write it is 0 once the target has been told.
    taken_by: Option<Id>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Owner {
    End(usize),
    /// A connection that closes takes along the shared receives that its messages have matched, and which those are
    /// is not known here.
    Shared {
        process: usize,
        may_be_gone: bool,
    },
}

#[derive(Debug)]
pub(super) struct Operation {
    owner: Owner,
    flags: Flags,
    /// The engine may touch this until the operation completes.
    block: Block,
    /// A read comes from here.
    source: Option<Block>,
}

impl ConnectionTrial {
    fn next_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Is due when the application has some memory back.
    fn release(&self, block: &Block) {
        self.cluster.fabric.assert_out_of_reach(block);
        block.poison();
    }

    fn draw_len(&mut self) -> usize {
        let rng = &mut self.cluster.rng;
        let longest = pick(rng, &[64, 64, INJECT_LIMIT, 20_000, 50_000, LONGEST_PAYLOAD]);
        rng.usize(..=longest)
    }

    fn draw_flags(&mut self, may_inject: bool) -> Flags {
        let rng = &mut self.cluster.rng;
        let mut flags = Flags::REPORT;
        if may_inject && rng.bool() {
            flags = pick(rng, &[Flags::INJECT, Flags::INJECT | Flags::REPORT]);
        }
        flags.set(Flags::FENCE, self.cluster.plan.has_fences && one_in(rng, 20));
        flags
    }

    pub(super) fn send_any(&mut self, end: usize) {
        let len = self.draw_len();
        let mut flags = self.draw_flags(len <= INJECT_LIMIT) | pick(&mut self.cluster.rng, &CLASSES);
        if flags.contains(Flags::REPORT) && one_in(&mut self.cluster.rng, 4) {
            flags |= pick(&mut self.cluster.rng, &[Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE]);
        }
        self.send(end, len, flags);
    }

    /// Injects enough at once to have the receiver pause the connection, and then stop the session.
    pub(super) fn flood(&mut self, end: usize) {
        let count = if self.trusts_peers { pick(&mut self.cluster.rng, &[5, 20, 50]) } else { 20 };
        let class = pick(&mut self.cluster.rng, &CLASSES);
        _ = (0..count).all(|_| self.send(end, INJECT_LIMIT, Flags::INJECT | class));
    }

    pub(super) fn probe(&mut self, end: usize) {
        if self.ends[end].is_usable() && !self.ends[end].has_probed {
            self.ends[end].has_probed = self.send(end, 8, Flags::REPORT | Flags::MESSAGE);
        }
    }

    pub(super) fn send(&mut self, end: usize, len: usize, flags: Flags) -> bool {
        let id = self.next_id();
        let flags = flags | Flags::SEND | Flags::DATA;
        let block = self.arena.any(len, &mut self.cluster.rng);
        block.write(&content(id, len));
        let request = Request::message(CompletionInfo { context: id, flags }, 0, block.lend());
        self.transmit(end, request, block, None)
    }

    /// Returns some bytes of a region in a process, and their address.
    fn draw_remote(&mut self, process: usize, len: usize) -> (Block, RemoteAddress) {
        let has_room = |region: &Region| region.process == process && region.used + len <= REGION_LEN;
        let key = self.regions.iter().position(has_room).unwrap_or_else(|| {
            let (key, block) = (self.regions.len(), self.arena.plain(REGION_LEN));
            block.write(&content(key as u64, REGION_LEN));
            let options = RegionOptions {
                memory: block.lend(),
                base: 0,
                access: Access::all(),
                auth_key: None,
                keeps_its_pages: self.cluster.rng.bool(),
            };
            self.cluster.engines[process].register(key as u64, options).expect("the key is new");
            self.regions.push(Region { process, block, used: 0 });
            key
        });
        let region = &mut self.regions[key];
        let start = region.used;
        region.used += len;
        (region.block.part(start..start + len), RemoteAddress { key: key as u64, address: start as u64 })
    }

    pub(super) fn close_regions(&mut self) {
        for (key, region) in self.regions.iter().enumerate() {
            self.cluster.engines[region.process].deregister(key as u64);
            self.release(&region.block);
        }
    }

    pub(super) fn read_or_write(&mut self, end: usize) {
        let (id, len) = (self.next_id(), self.draw_len());
        let (memory, remote) = self.draw_remote(self.process_of(self.ends[end].remote_rank), len);
        let block = self.arena.any(len, &mut self.cluster.rng);
        let direction = pick(&mut self.cluster.rng, &[Direction::Read, Direction::Write]);
        let flags = if direction == Direction::Write {
            block.write(&content(id, len));
            let data = pick(&mut self.cluster.rng, &[Flags::DATA, Flags::empty()]);
            Flags::WRITE | data | self.draw_flags(len <= INJECT_LIMIT)
        } else {
            Flags::READ | self.draw_flags(false)
        };
        let completion = CompletionInfo { context: id, flags: flags | Flags::RMA };
        self.transmit(end, Request::rma(completion, direction, remote, block.lend()), block, Some(memory));
    }

    /// Returns false if the engine refuses the request.
    fn transmit(&mut self, end: usize, mut request: Request, block: Block, remote: Option<Block>) -> bool {
        let CompletionInfo { context: id, flags } = request.completion;
        let End { rank, context_index, is_connected, .. } = self.ends[end];
        let (len, is_usable) = (block.len(), self.ends[end].is_usable());
        request.data = id;
        let redirect = Redirect { context_index, ..Redirect::default() };
        let outcome = self.cluster.endpoint(rank).transmit(NO_ADDRESS, request, redirect);
        crate::trace!("{}: end {end} posts {id} of {len} bytes, {flags:?}: {outcome:?}", self.cluster.now());
        let is_inject = flags.contains(Flags::INJECT);
        if is_inject || outcome.is_err() {
            self.release(&block);
        }
        match outcome {
            Ok(()) => {
                let (source, target) =
                    if flags.contains(Flags::READ) { (remote, None) } else { (None, remote) };
                if source.is_none() {
                    let is_promised = is_inject && is_usable && !flags.contains(Flags::MATCH_COMPLETE);
                    self.ends[end].sent.push(Sent { id, flags, len, target, is_promised, taken_by: None });
                }
                let block = if is_inject { Block::default() } else { block };
                self.operations.insert(id, Operation { owner: Owner::End(end), flags, block, source });
            }
            Err(Error::Again) if is_usable => reach("a send that must be tried again"),
            Err(Error::NotConnected) if !is_connected => {}
            Err(ref error) => panic!("a good operation is refused: {error}"),
        }
        self.observe();
        outcome.is_ok()
    }

    /// Lists the messages of a class that an end has yet to receive, and that are promised or under way.
    fn incoming(&self, end: usize, class: Flags) -> impl Iterator<Item = &Sent> {
        let sent = self.ends[end].peer.into_iter().flat_map(|peer| &self.ends[peer].sent);
        // A client whose request was repeated can have a second server, which is never connected.
        sent.filter(move |sent| {
            self.ends[end].is_connected
                && sent.flags.contains(class)
                && sent.taken_by.is_none()
                && (sent.is_promised || self.operations.contains_key(&sent.id))
        })
    }

    fn receiver(&self, end: usize) -> Owner {
        match self.ends[end] {
            End { shares_receives: true, rank, .. } => {
                Owner::Shared { process: self.process_of(rank), may_be_gone: false }
            }
            _ => Owner::End(end),
        }
    }

    fn count_receives(&self, end: usize, class: Flags) -> usize {
        let owner = self.receiver(end);
        let is_counted =
            |posted: &&Operation| posted.owner == owner && posted.flags.contains(class | Flags::RECEIVE);
        self.operations.values().filter(is_counted).count()
    }

    pub(super) fn receive_any(&mut self, end: usize) {
        let class = pick(&mut self.cluster.rng, &CLASSES);
        let next = self.incoming(end, class).nth(self.count_receives(end, class)).map(|sent| sent.len);
        let len = next.unwrap_or_else(|| self.draw_len());
        self.receive(end, class, len);
    }

    pub(super) fn receive_all(&mut self, end: usize) {
        for (index, class) in CLASSES.into_iter().enumerate() {
            if !self.ends[end].is_drained[index] && self.count_receives(end, class) == 0 {
                let lengths: Vec<usize> = self.incoming(end, class).take(8).map(|sent| sent.len).collect();
                lengths.into_iter().for_each(|len| self.receive(end, class, len));
            }
        }
    }

    pub(super) fn receive(&mut self, end: usize, class: Flags, len: usize) {
        let (id, owner) = (self.next_id(), self.receiver(end));
        crate::trace!("{}: {owner:?} posts receive {id} of {len} bytes, {class:?}", self.cluster.now());
        let End { rank, context_index, .. } = self.ends[end];
        let block = self.arena.any(len, &mut self.cluster.rng);
        let flags = Flags::RECEIVE | Flags::REPORT | class;
        let filter = Filter { from: NO_ADDRESS, tag: 0, ignore: 0, context_index };
        let receive = || Receive::new(block.lend(), id, flags);
        let handle = self.cluster.members[rank].handle;
        let outcome = if let Owner::Shared { process, .. } = owner {
            let shared = self.shared_receives[process].expect("the process lives");
            self.cluster.engine(rank).shared_receives(shared).receive(filter, receive())
        } else if self.cluster.engine(rank).try_receive_connected(handle, filter, flags, receive) {
            reach("a receive by the fast path");
            Ok(())
        } else {
            let redirect = Redirect { context_index, ..Redirect::default() };
            self.cluster.endpoint(rank).receive(filter, receive(), redirect)
        };
        outcome.expect("a good receive is accepted");
        self.operations.insert(id, Operation { owner, flags, block, source: None });
        self.observe();
    }

    fn withdraw(&mut self, is_withdrawn: impl Fn(Owner) -> bool) {
        let withdrawn = self.operations.extract_if(.., |_, operation| is_withdrawn(operation.owner));
        for (_, operation) in withdrawn.collect::<Vec<_>>() {
            self.release(&operation.block);
        }
    }

    pub(super) fn withdraw_operations(&mut self, end: usize) {
        self.withdraw(|owner| owner == Owner::End(end));
        let receiver = self.receiver(end);
        for operation in self.operations.values_mut().filter(|operation| operation.owner == receiver) {
            if let Owner::Shared { may_be_gone, .. } = &mut operation.owner {
                *may_be_gone = true;
            }
        }
    }

    pub(super) fn forget_shared_receives(&mut self, process: usize) {
        self.withdraw(|owner| matches!(owner, Owner::Shared { process: own, .. } if own == process));
    }

    /// Cancels the shared receives that no close can have taken along, each of which must then complete.
    pub(super) fn cancel_shared_receives(&mut self) {
        for end in self.open_ends() {
            let owner = self.receiver(end);
            let Owner::Shared { process, .. } = owner else { continue };
            let shared = self.shared_receives[process].expect("the process lives");
            let posted = self.operations.iter().filter(|(_, operation)| operation.owner == owner);
            for id in posted.map(|(&id, _)| id).collect::<Vec<Id>>() {
                self.cluster.engines[process].shared_receives(shared).cancel(id).expect("it has a member");
                let mut queues = self.ends.iter().map(|end| &end.inbox.queue);
                let failed = queues.find_map(|queue| queue.read_failure());
                assert_eq!(
                    failed.map(|failed| failed.completion.context),
                    Some(id),
                    "a shared receive is lost"
                );
                let cancelled = self.operations.remove(&id).expect("it has been listed");
                self.release(&cancelled.block);
            }
        }
    }

    /// Is due once all connections have been closed.
    pub(super) fn close_shared_receives(&mut self) {
        for process in 0..self.shared_receives.len() {
            if let Some(shared) = self.shared_receives[process].take() {
                self.cluster.engines[process].close_shared_receives(shared);
                self.forget_shared_receives(process);
            }
        }
    }

    pub(super) fn take_completions(&mut self, end: usize) {
        while let Some(report) =
            Report::read(&self.ends[end].inbox.queue, self.cluster.now(), self.ends[end].rank)
        {
            crate::trace!("end {end}: {report:?}");
            assert!(!self.ends[end].is_closed, "end {end} reports after its close: {report:?}");
            if report.completion.flags.contains(Flags::REMOTE_WRITE) {
                if self.trusts_peers {
                    reach("remote CQ data");
                    self.take_sent(end, &report, 0);
                }
            } else {
                self.check(end, &report);
            }
            self.cluster.reports.push(report);
        }
    }

    fn check(&mut self, end: usize, report: &Report) {
        let id = report.completion.context;
        let operation = self.operations.remove(&id);
        let operation = operation.unwrap_or_else(|| panic!("no operation is due to give {report:?}"));
        let is_own = match operation.owner {
            Owner::Shared { process, .. } => {
                self.receiver(end) == Owner::Shared { process, may_be_gone: false }
            }
            owner => owner == Owner::End(end),
        };
        assert!(is_own, "end {end} reports another's {operation:?}");
        match report.fault {
            _ if !self.trusts_peers => {}
            None | Some(Fault::Truncated) if operation.flags.contains(Flags::RECEIVE) => {
                reach(if operation.owner == Owner::End(end) { "a message" } else { "a shared receive" });
                let (message, len) = (report.completion.data, report.completion.len as usize);
                self.take_sent(end, report, id);
                let found = operation.block.part(0..len).read();
                assert_same(&found, &content(message, len), format_args!("message {message}"));
            }
            None => self.check_success(end, id, &operation),
            Some(_) => self.check_failure(end, report, &operation),
        }
        self.release(&operation.block);
    }

    /// Notes that something which the peer of an end has sent has come.
    fn take_sent(&mut self, end: usize, report: &Report, receive: Id) {
        // A client that shuts down as it joins is never told of its server, and may still get messages.
        let server = || self.ends.iter().position(|server| server.peer == Some(end) && server.is_connected);
        let peer = self.ends[end].peer.or_else(server).expect("only an end with a peer gets anything");
        let sent = &mut self.ends[peer].sent;
        let position =
            sent.iter().position(|sent| sent.id == report.completion.data && sent.taken_by.is_none());
        let position = position.unwrap_or_else(|| panic!("end {peer} has not sent what gives {report:?}"));
        let Sent { flags, len, .. } = sent[position];
        assert_eq!(len as u64, report.completion.len + report.overflow, "a length is wrong in {report:?}");
        sent[position].taken_by = Some(receive);
        // All receives take any message of their class, so those that are posted later must get later ones.
        for class in CLASSES.into_iter().filter(|&class| flags.contains(class)) {
            let of_class = sent.iter().filter(|sent| sent.flags.contains(class));
            assert!(of_class.filter_map(|sent| sent.taken_by).is_sorted(), "{report:?} is out of order");
        }
    }

    fn check_success(&mut self, end: usize, id: Id, operation: &Operation) {
        assert!(
            operation.flags.contains(Flags::REPORT),
            "operation {id} reports a success that it was not to"
        );
        if let Some(source) = &operation.source {
            assert_same(&operation.block.read(), &source.read(), format_args!("the result of read {id}"));
        } else if let Some(sent) = self.ends[end].sent.iter_mut().find(|sent| sent.id == id) {
            sent.is_promised = true;
            sent.check_target();
        }
    }

    fn check_failure(&mut self, end: usize, report: &Report, operation: &Operation) {
        reach("an operation that fails");
        let is_cut_off = self.may_be_cut_off(end);
        let end = &mut self.ends[end];
        let is_promised =
            end.sent.iter().any(|sent| sent.id == report.completion.context && sent.is_promised);
        let has_failed_handshake = end.has_ended && !end.is_connected;
        let is_explained = is_cut_off || has_failed_handshake || end.is_shut_down && !is_promised;
        assert!(is_explained, "{operation:?} has no reason to give {report:?}");
        // Only a receive that has been matched shows the message's data.
        if end.has_ended
            && operation.flags.contains(Flags::RECEIVE)
            && !report.completion.flags.contains(Flags::DATA)
        {
            end.is_drained[usize::from(operation.flags.contains(Flags::TAGGED))] = true;
        }
    }

    /// Is due after a shutdown, when the application has all its memory back.
    pub(super) fn check_all_cancelled(&self, end: usize) {
        let mut own = self.operations.values().filter(|operation| operation.owner == Owner::End(end));
        let left = own.find(|operation| !operation.flags.contains(Flags::INJECT));
        assert!(left.is_none(), "{left:?} outlasts the shutdown of end {end}");
    }

    /// Whether an end must get all that its peer has been promised.
    fn must_get_all(&self, end: usize) -> bool {
        let end = &self.ends[end];
        let is_peer_dead = self.cluster.network.borrow().statuses[end.remote_rank] == Status::Dead;
        !(end.has_left() || end.may_break || is_peer_dead)
    }

    pub(super) fn must_complete(&self, operation: &Operation) -> bool {
        let Owner::End(end) = operation.owner else { return false };
        operation.flags.contains(Flags::REPORT)
            && (self.ends[end].has_ended || !operation.flags.contains(Flags::RECEIVE))
    }

    pub(super) fn awaits_traffic(&self, end: usize) -> bool {
        let is_missing = |class: usize| {
            !self.ends[end].is_drained[class]
                && self.incoming(end, CLASSES[class]).any(|sent| sent.is_promised)
        };
        self.ends[end].is_usable() && !self.ends[end].has_probed
            || self.must_get_all(end) && (is_missing(0) || is_missing(1))
    }

    pub(super) fn check_promises(&self) {
        for (index, end) in self.ends.iter().enumerate() {
            let Some(peer) = end.peer.filter(|&peer| self.must_get_all(peer)) else { continue };
            for sent in end.sent.iter().filter(|sent| sent.is_promised) {
                if end.has_left() {
                    reach("a promise that is kept through a shutdown or a close");
                }
                let is_told = sent.taken_by.is_some() || !sent.flags.contains(Flags::DATA);
                assert!(is_told, "end {peer} never hears of {sent:?} from end {index}");
                sent.check_target();
            }
        }
    }
}

impl Sent {
    fn check_target(&self) {
        if let Some(target) = &self.target {
            let id = self.id;
            assert_same(&target.read(), &content(id, self.len), format_args!("the target of write {id}"));
        }
    }
}
