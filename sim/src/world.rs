//! The event loop: moves datagrams through the network, and polls each node when it has something to do.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{Arrival, Counts, MICROSECOND, MILLISECOND, NEVER, Time};
use slab::Slab;

use crate::Rank;
use crate::network::{Datagram, Faults, Hop, Network, Topology};
use crate::node::{EndedSession, Node, Setup};

const TICK: Time = 100 * MILLISECOND;
const READS_PER_POLL: usize = 32;
/// What a poll takes, and what each datagram that it reads adds.
const POLL_TIME: Time = 500;
const READ_TIME: Time = 300;

/// The application on every node.
pub(crate) trait Job {
    fn frame(&mut self, now: Time, from: Rank, to: Rank, frame: RawFrame<'_>) -> Result<()>;
    /// This is called in each poll. Returns when to poll again if nothing arrives.
    fn act(&mut self, node: &mut Node) -> Result<Time>;
    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()>;
    /// This is called ten times a second. It must fail a job that is stuck.
    fn check_progress(&mut self, now: Time) -> Result<()>;
    fn is_done(&self) -> bool;
}

/// For a time, a rank does not run. Its receive buffer still fills.
#[derive(Clone, Debug)]
pub(crate) struct Pause {
    pub rank: Rank,
    pub time: Range<Time>,
}

#[derive(Clone, Debug)]
pub(crate) struct Conditions {
    pub topology: Topology,
    pub faults: Faults,
    pub setup: Setup,
    pub pauses: Vec<Pause>,
}

impl Conditions {
    /// A sound 25 Gb/s Ethernet with Linux's usual socket buffers.
    pub(crate) fn of_cluster(hosts: usize, ranks_per_host: usize) -> Self {
        let topology = Topology {
            hosts,
            ranks_per_host,
            hosts_per_leaf: 8,
            spines: 4,
            gigabits: 25,
            hop_delay: MICROSECOND,
            queue: 512 << 10,
            marks_above: None,
        };
        Self { topology, faults: Faults::default(), setup: Setup::USUAL, pauses: Vec::new() }
    }
}

enum Event {
    Tick,
    Poll(Rank),
    /// A datagram reaches a switch, having crossed `hop` links.
    Switch {
        datagram: Datagram,
        hop: usize,
    },
    Arrival(Datagram),
    /// ICMP tells `rank` that the port of `peer` is closed.
    PortUnreachable {
        rank: Rank,
        peer: Rank,
    },
}

/// Events in order of time, and then of scheduling.
#[derive(Default)]
struct EventQueue {
    order: BinaryHeap<Reverse<(Time, u64, usize)>>,
    events: Slab<Event>,
    count: u64,
}

impl EventQueue {
    fn add(&mut self, at: Time, event: Event) {
        self.count += 1;
        self.order.push(Reverse((at, self.count, self.events.insert(event))));
    }

    fn next(&mut self) -> (Time, Event) {
        let Reverse((at, _, key)) = self.order.pop().expect("a tick is always due");
        (at, self.events.remove(key))
    }
}

/// What the kernel keeps for a node.
#[derive(Default)]
struct Process {
    /// Each has the time of its arrival.
    inbox: VecDeque<(Time, Datagram)>,
    inbox_bytes: usize,
    /// ICMP has reported the ports of these ranks closed.
    closed_ports: Vec<Rank>,
    poll_at: Option<Time>,
    busy_until: Time,
}

/// The nodes and the network between them, in virtual time. [`Self::run`] drives a [`Job`] on it to its end.
pub(crate) struct World {
    now: Time,
    conditions: Conditions,
    network: Network,
    events_due: EventQueue,
    nodes: Vec<Node>,
    processes: Vec<Process>,
    datagrams: u64,
    buffer_overflows: u64,
}

/// What a run has been through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub time: Time,
    pub datagrams: u64,
    pub resent: u64,
    pub corrupt: u64,
    pub queue_overflows: u64,
    pub buffer_overflows: u64,
}

impl World {
    pub(crate) fn new(conditions: Conditions, random: &mut Rng) -> Self {
        let ranks = 0..conditions.topology.ranks();
        Self {
            now: 0,
            network: Network::new(conditions.topology.clone(), conditions.faults.clone(), random.fork()),
            events_due: EventQueue::default(),
            nodes: ranks.clone().map(|rank| Node::new(rank, conditions.setup, random.u64(..))).collect(),
            processes: ranks.map(|_| Process::default()).collect(),
            conditions,
            datagrams: 0,
            buffer_overflows: 0,
        }
    }

    pub(crate) fn run(&mut self, job: &mut impl Job) -> Result<Totals> {
        self.run_until(NEVER, job)
    }

    /// Runs until the job is done or the time has come. It can be called again, and its totals count from the start.
    pub(crate) fn run_until(&mut self, end: Time, job: &mut impl Job) -> Result<Totals> {
        if self.events_due.count == 0 {
            self.events_due.add(TICK, Event::Tick);
            (0..self.nodes.len()).for_each(|rank| self.wake(rank, 0));
        }
        while !job.is_done() && self.now < end {
            let (now, event) = self.events_due.next();
            self.now = now;
            match event {
                Event::Tick => self.tick(job)?,
                Event::Poll(rank) if self.processes[rank].poll_at == Some(self.now) => {
                    self.poll(rank, job)?
                }
                Event::Poll(_) => {}
                Event::Switch { datagram, hop } => self.forward(datagram, hop),
                Event::Arrival(datagram) => self.arrive(datagram),
                Event::PortUnreachable { rank, peer } => {
                    self.processes[rank].closed_ports.push(peer);
                    self.wake(rank, self.now);
                }
            }
        }
        let sum = |count: fn(&Counts) -> u64| self.nodes.iter().map(|node| count(&node.counts())).sum();
        Ok(Totals {
            time: self.now,
            datagrams: self.datagrams,
            resent: sum(|counts| counts.resent_packets),
            corrupt: sum(|counts| counts.corrupt_packets),
            queue_overflows: self.network.overflows,
            buffer_overflows: self.buffer_overflows,
        })
    }

    pub(crate) fn into_nodes(self) -> Vec<Node> {
        self.nodes
    }

    /// Returns the end of the pause that `rank` is in at `time`.
    fn paused_until(&self, rank: Rank, time: Time) -> Option<Time> {
        let mut pauses = self.conditions.pauses.iter();
        pauses.find(|pause| pause.rank == rank && pause.time.contains(&time)).map(|pause| pause.time.end)
    }

    fn wake(&mut self, rank: Rank, at: Time) {
        let mut at = at.max(self.now).max(self.processes[rank].busy_until);
        while let Some(end) = self.paused_until(rank, at) {
            at = end;
        }
        if at < self.processes[rank].poll_at.unwrap_or(NEVER) && !self.nodes[rank].has_exited {
            self.processes[rank].poll_at = Some(at);
            self.events_due.add(at, Event::Poll(rank));
        }
    }

    /// It wakes a node only for what the tick has done, so that it cannot cover for a timer that the engine forgot.
    fn tick(&mut self, job: &mut impl Job) -> Result<()> {
        self.events_due.add(self.now + TICK, Event::Tick);
        for rank in 0..self.nodes.len() {
            if self.paused_until(rank, self.now).is_none() {
                let node = &mut self.nodes[rank];
                let deadline = node.engine.deadline();
                node.now = self.now;
                node.tick(Duration::from_nanos(TICK));
                if node.directory.has_failed_sessions()
                    || node.engine.deadline() < deadline
                    || !node.socket.sent.is_empty()
                {
                    self.wake(rank, self.now);
                }
            }
        }
        job.check_progress(self.now)
    }

    fn forward(&mut self, mut datagram: Datagram, hop: usize) {
        if hop == 1 {
            let socket = &mut self.nodes[datagram.from].socket;
            let was_full = socket.room <= 0;
            socket.room += datagram.bytes.len() as isize;
            if was_full && socket.room > 0 {
                self.wake(datagram.from, self.now);
            }
        }
        match self.network.forward(self.now, &mut datagram, hop) {
            Hop::Switch(at) => self.events_due.add(at, Event::Switch { datagram, hop: hop + 1 }),
            Hop::Host(at) => {
                self.network.disturb(at, datagram, |at, copy| self.events_due.add(at, Event::Arrival(copy)))
            }
            Hop::Dropped => {}
        }
    }

    fn arrive(&mut self, datagram: Datagram) {
        let rank = datagram.to;
        let Setup { slots, buffer, .. } = self.conditions.setup;
        let process = &mut self.processes[rank];
        if self.nodes[rank].has_exited {
            let at = self.now + 2 * self.conditions.topology.hop_delay;
            self.events_due.add(at, Event::PortUnreachable { rank: datagram.from, peer: rank });
        } else if slots
            .map_or(process.inbox_bytes + charge(&datagram) > buffer, |slots| process.inbox.len() == slots)
        {
            self.buffer_overflows += 1;
        } else {
            process.inbox_bytes += charge(&datagram);
            process.inbox.push_back((self.now, datagram));
            self.wake(rank, self.now);
        }
    }

    fn poll(&mut self, rank: Rank, job: &mut impl Job) -> Result<()> {
        let now = self.now;
        let node = &mut self.nodes[rank];
        let process = &mut self.processes[rank];
        let reads = process.inbox.len().min(READS_PER_POLL);
        let is_stamped = self.conditions.setup.slots.is_none();
        node.now = now;
        process.poll_at = None;
        process.busy_until = now + POLL_TIME + READ_TIME * reads as Time;
        for (at, datagram) in process.inbox.drain(..reads) {
            process.inbox_bytes -= charge(&datagram);
            let mut verdict = Ok(());
            // An RDMA adapter does not say when a datagram has arrived.
            let arrival = Arrival { at: is_stamped.then_some(at), is_marked: datagram.is_marked };
            node.receive(datagram.from, arrival, &datagram.bytes, |from, frame| {
                if verdict.is_ok() {
                    verdict = job.frame(now, from, rank, frame);
                }
            });
            verdict?;
        }
        if process.inbox.is_empty() {
            for peer in process.closed_ports.drain(..) {
                node.port_unreachable(peer);
            }
        }
        node.advance();
        while let Some(ended) = node.take_ended() {
            job.session_ended(rank, ended)?;
        }
        let wanted = job.act(node)?;
        // A node that spins on a full send buffer is woken when there is room, which comes to the same.
        let deadline = if node.socket.room > 0 { node.engine.deadline() } else { NEVER };
        let next = if process.inbox.is_empty() { wanted.min(deadline) } else { now };
        for datagram in std::mem::take(&mut node.socket.sent) {
            self.datagrams += 1;
            self.forward(datagram, 0);
        }
        self.wake(rank, next);
        Ok(())
    }
}

/// Returns what a datagram takes of a receive buffer, with the kernel's bookkeeping.
fn charge(datagram: &Datagram) -> usize {
    datagram.bytes.len() + 832
}
