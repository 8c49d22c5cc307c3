//! The frames that are on their way between endpoints, and the fate of each endpoint and session.

use std::collections::VecDeque;

use fastrand::Rng;
use rsfab::api::MAX_PAYLOAD;
use rsfab::error::Fault;
use rsfab::settings::Paths;
use rsfab::simulation::{BulkThresholds, Frame, Hints, PathLimits, Throttle};

use crate::Rank;

use super::coverage::reach;
use super::plan::{Pace, Plan, one_in, pick};

/// Virtual time is counted in these.
pub(super) type Tick = u64;

/// A frame takes up so much room beside its payload.
const FRAME_OVERHEAD: usize = 64;
const UDP_EAGER_LIMIT: usize = 256 << 10;
/// The positions of every stream wrap around early in a trial.
const FIRST_POSITION: u32 = u32::MAX - 20;

#[derive(Clone, Debug)]
pub(super) struct WireFrame {
    pub kind: u16,
    pub words: Vec<u64>,
    pub payload: Vec<u8>,
}

impl WireFrame {
    /// Every kind of endpoint takes this frame at any time, if there is such a level.
    pub(super) fn throttle(level: u64) -> Self {
        let kind = Frame::Throttle(Throttle::Off).encode(Hints::NONE, |kind, _| kind);
        Self { kind, words: vec![level], payload: Vec::new() }
    }
}

/// A frame that an endpoint has been handed.
#[derive(Debug)]
pub(super) struct Arrival {
    pub from: Rank,
    pub to: Rank,
    pub frame: Frame,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Open,
    Closing,
    Closed,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contact {
    None,
    DueAt(Tick),
    Made,
    Refused,
}

/// What the two directions between a pair of endpoints have in common.
pub(super) struct Link {
    pub path: Paths,
    pub limits: PathLimits,
    /// Each side of a session on verbs can move to UDP and back. The lower rank's comes first.
    is_on_udp: [bool; 2],
    pub contact: Contact,
    /// One side has broken the protocol.
    pub is_broken: bool,
    /// One side has asked for a new session, which starts once the other has seen the last one end.
    pub awaits_renewal: bool,
    rng: Rng,
}

pub(super) struct InTransit {
    pub frame: WireFrame,
    due: Tick,
    /// It is 0 for a frame that no engine has sent.
    room: usize,
}

/// The news that a frame has been consumed, on its way back to the sender.
struct Acknowledgement {
    due: Tick,
    room: usize,
}

/// The news that the sender has gone, which follows its last frame.
#[derive(Clone, Copy)]
struct Ending {
    due: Tick,
    fault: Fault,
}

/// One direction of a link. It has its own random numbers, so that its timing depends only on what it carries.
pub(super) struct Pipe {
    pub frames: VecDeque<InTransit>,
    pub sent: u32,
    pub consumed: u32,
    /// The receiver's session has ended.
    pub is_abandoned: bool,
    acknowledgements: VecDeque<Acknowledgement>,
    ending: Option<Ending>,
    used: usize,
    capacity: usize,
    longest_piece: usize,
    longest_delay: Tick,
    pace: Pace,
    rng: Rng,
}

impl Pipe {
    fn new(pace: Pace, mut rng: Rng) -> Self {
        let mut pipe = Self {
            frames: VecDeque::new(),
            sent: FIRST_POSITION,
            consumed: FIRST_POSITION,
            is_abandoned: false,
            acknowledgements: VecDeque::new(),
            ending: None,
            used: 0,
            capacity: 0,
            longest_piece: pick(&mut rng, &[3000, 9000, 32 << 10, 64 << 10]),
            longest_delay: pick(&mut rng, &[1, 1, 3, 8]),
            pace,
            rng,
        };
        pipe.draw_capacity();
        pipe
    }

    fn draw_capacity(&mut self) {
        // Only the largest lets a turn of the scheduler end before the room does, which would put it out of step.
        let largest = if self.pace == Pace::Lockstep { 128 << 10 } else { 1 << 20 };
        self.capacity = pick(&mut self.rng, &[200, 4 << 10, 28 << 10, 28 << 10, 128 << 10, largest]);
    }

    fn delay(&mut self) -> Tick {
        self.rng.u64(1..=self.longest_delay)
    }

    pub(super) fn has_room(&self, len: usize) -> bool {
        let needed = if self.pace == Pace::Lockstep { 1 } else { len + FRAME_OVERHEAD };
        let has_room = self.used == 0 || self.used + needed <= self.capacity;
        if !has_room {
            reach("a full path");
        }
        has_room
    }

    /// Returns how much of a stream's `len` bytes the next frame takes, which is some if there are any.
    pub(super) fn draw_piece(&mut self, len: usize) -> usize {
        // Only the general path streams a collective's short message, which must not put it out of step.
        if self.pace == Pace::Lockstep && len <= MAX_PAYLOAD {
            return len;
        }
        let longest = if one_in(&mut self.rng, 10) { 8 } else { self.longest_piece };
        self.rng.usize(1..=longest).min(len)
    }

    pub(super) fn push(&mut self, frame: WireFrame, now: Tick) {
        let room = frame.payload.len() + FRAME_OVERHEAD;
        self.used += room;
        self.sent = self.sent.wrapping_add(1);
        let due = now + self.delay();
        self.frames.push_back(InTransit { frame, due, room });
    }

    /// Pushes a frame of a stream, which may arrive in two pieces if it has no words.
    pub(super) fn push_streamed(&mut self, mut frame: WireFrame, now: Tick) {
        if frame.words.is_empty() && frame.payload.len() > 1 && one_in(&mut self.rng, 4) {
            reach("a frame in pieces");
            let rest = frame.payload.split_off(self.rng.usize(1..frame.payload.len()));
            self.push(frame.clone(), now);
            frame.payload = rest;
        }
        self.push(frame, now);
    }

    /// Puts a frame that no engine has sent before all the others.
    pub(super) fn forge(&mut self, frame: WireFrame) {
        self.frames.push_front(InTransit { frame, due: 0, room: 0 });
    }

    pub(super) fn pop(&mut self, now: Tick) -> Option<WireFrame> {
        let InTransit { frame, room, .. } = self.frames.pop_front_if(|first| first.due <= now)?;
        if room > 0 {
            let due = now + self.delay();
            self.acknowledgements.push_back(Acknowledgement { due, room });
        }
        Some(frame)
    }

    /// Returns why the sender has gone, once the receiver has all that it will get.
    pub(super) fn ending(&self, now: Tick) -> Option<Fault> {
        self.ending.filter(|ending| ending.due <= now && self.frames.is_empty()).map(|ending| ending.fault)
    }

    fn advance(&mut self, now: Tick) {
        while let Some(acknowledgement) = self.acknowledgements.pop_front_if(|first| first.due <= now) {
            self.used -= acknowledgement.room;
            self.consumed = self.consumed.wrapping_add(1);
            if one_in(&mut self.rng, 30) {
                self.draw_capacity();
            }
        }
    }
}

/// All that lies between the transports.
pub(super) struct Network {
    pub now: Tick,
    pub pace: Pace,
    pub statuses: Vec<Status>,
    /// The model takes these, in the order in which the engines got them.
    pub arrivals: Vec<Arrival>,
    /// It counts the frames that have been handed over.
    pub frames_delivered: u64,
    /// Only hubs may have a second session with a peer. For any other endpoint it would hide what the first has lost.
    pub renews_sessions: bool,
    renewal_percent: u8,
    links: Vec<Link>,
    pipes: Vec<Pipe>,
}

impl Network {
    pub(super) fn new(plan: &Plan, rng: &mut Rng) -> Self {
        let mut links = Vec::new();
        let mut pipes = Vec::new();
        for _ in 0..plan.ranks * plan.ranks {
            let path = pick(rng, &[Paths::SHM, Paths::UDP, Paths::VERBS, Paths::VERBS]);
            let path = if plan.favours_rma { Paths::VERBS } else { path };
            let limits = PathLimits {
                device_bulk: None,
                eager_limit: if path == Paths::UDP {
                    UDP_EAGER_LIMIT
                } else {
                    pick(rng, &[8 << 10, 32 << 10])
                },
                bulk: (path == Paths::VERBS).then(|| {
                    let kept = pick(rng, &[1, 12_000]);
                    BulkThresholds { kept, single_use: pick(rng, &[kept, 30_000]) }
                }),
            };
            links.push(Link {
                path,
                limits,
                is_on_udp: [false; 2],
                contact: Contact::None,
                is_broken: false,
                awaits_renewal: false,
                rng: rng.fork(),
            });
            pipes.push(Pipe::new(plan.pace, rng.fork()));
        }
        let statuses = vec![Status::Open; plan.ranks];
        Self {
            now: 0,
            pace: plan.pace,
            statuses,
            arrivals: Vec::new(),
            frames_delivered: 0,
            renews_sessions: false,
            renewal_percent: plan.renewal_percent,
            links,
            pipes,
        }
    }

    pub(super) fn ranks(&self) -> std::ops::Range<Rank> {
        0..self.statuses.len()
    }

    pub(super) fn link(&mut self, one: Rank, other: Rank) -> &mut Link {
        &mut self.links[one.min(other) * self.statuses.len() + one.max(other)]
    }

    /// Returns what the path to `remote` is good at, as `local` sees it now.
    pub(super) fn limits(&mut self, local: Rank, remote: Rank) -> PathLimits {
        let link = self.link(local, remote);
        if link.is_on_udp[usize::from(local > remote)] {
            return PathLimits { eager_limit: UDP_EAGER_LIMIT, bulk: None, device_bulk: None };
        }
        link.limits
    }

    fn change_path(&mut self, local: Rank, remote: Rank) {
        let percent = self.renewal_percent.into();
        let link = self.link(local, remote);
        let is_on_udp = &mut link.is_on_udp[usize::from(local > remote)];
        // It comes back soon, so that most of a trial has a bulk layer.
        if link.path == Paths::VERBS && link.rng.u32(..if *is_on_udp { 100 } else { 500 }) < percent {
            reach("a change of path");
            *is_on_udp ^= true;
        }
    }

    pub(super) fn pipe(&mut self, from: Rank, to: Rank) -> &mut Pipe {
        &mut self.pipes[from * self.statuses.len() + to]
    }

    pub(super) fn is_gone(&self, rank: Rank) -> bool {
        matches!(self.statuses[rank], Status::Closed | Status::Dead)
    }

    /// Whether an operation of `rank` that needs `peer` may fail with `fault`.
    pub(super) fn explains(&mut self, fault: Fault, rank: Rank, peer: Rank) -> bool {
        match fault {
            Fault::Corrupt => self.link(rank, peer).is_broken,
            Fault::PeerDied => self.statuses[peer] == Status::Dead,
            Fault::PeerClosed => self.statuses[peer] != Status::Open,
            Fault::Unreachable => self.link(rank, peer).contact == Contact::Refused,
            _ => false,
        }
    }

    /// Whether what `from` has injected or seen complete must reach the application of `to`.
    pub(super) fn must_deliver(&mut self, from: Rank, to: Rank) -> bool {
        self.statuses[from] != Status::Dead
            && self.statuses[to] == Status::Open
            && !self.link(from, to).is_broken
    }

    pub(super) fn start_contact(&mut self, from: Rank, to: Rank) {
        let now = self.now;
        let link = self.link(from, to);
        if link.contact == Contact::None {
            link.contact = Contact::DueAt(now + pick(&mut link.rng, &[1, 2, 5, 30]));
        }
    }

    /// Has `to` learn that `from` has gone. Only the frames in a ring are sure to arrive before that.
    pub(super) fn end(&mut self, from: Rank, to: Rank, fault: Fault) {
        let is_ring = self.link(from, to).path == Paths::SHM;
        let now = self.now;
        let pipe = self.pipe(from, to);
        if pipe.ending.is_some() {
            return;
        }
        if !is_ring {
            let survivors = pipe.rng.usize(..=pipe.frames.len());
            pipe.frames.truncate(survivors);
        }
        pipe.ending = Some(Ending { due: now + pipe.delay(), fault });
    }

    pub(super) fn remove(&mut self, rank: Rank, status: Status) {
        self.statuses[rank] = status;
        let fault = if status == Status::Dead { Fault::PeerDied } else { Fault::PeerClosed };
        for other in self.ranks() {
            self.end(rank, other, fault);
        }
    }

    /// Has `from` send a frame that no endpoint accepts.
    pub(super) fn corrupt(&mut self, from: Rank, to: Rank) {
        self.link(from, to).is_broken = true;
        self.start_contact(from, to);
        self.pipe(from, to).forge(WireFrame::throttle(u64::MAX));
    }

    /// Whether no frame, and no news of a session's end, is on its way to an endpoint that will take it.
    pub(super) fn is_quiet(&mut self) -> bool {
        self.ranks().all(|from| {
            self.ranks().all(|to| {
                let contact = self.link(from, to).contact;
                let is_heard = !self.is_gone(to) && contact != Contact::Refused;
                let pipe = self.pipe(from, to);
                !is_heard
                    || pipe.is_abandoned
                    || pipe.frames.is_empty() && (pipe.ending.is_none() || contact != Contact::Made)
            })
        })
    }

    fn renew_session(&mut self, one: Rank, other: Rank) {
        let ways = [(one, other), (other, one)];
        if self.link(one, other).awaits_renewal
            && ways.into_iter().all(|(from, to)| self.is_gone(to) || self.pipe(from, to).is_abandoned)
        {
            reach("a second session");
            for (from, to) in ways {
                let pipe = self.pipe(from, to);
                *pipe = Pipe::new(pipe.pace, pipe.rng.fork());
            }
            let link = self.link(one, other);
            (link.awaits_renewal, link.is_broken, link.contact) = (false, false, Contact::None);
            self.start_contact(one, other);
        }
    }

    pub(super) fn advance(&mut self) {
        self.now += 1;
        let now = self.now;
        for from in self.ranks() {
            for to in self.ranks() {
                self.pipe(from, to).advance(now);
                self.change_path(from, to);
                self.renew_session(from, to);
                if self.link(from, to).contact == Contact::DueAt(now) {
                    let is_refused = self.is_gone(from) || self.is_gone(to);
                    self.link(from, to).contact = if is_refused { Contact::Refused } else { Contact::Made };
                }
            }
        }
    }
}
