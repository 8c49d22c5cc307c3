//! A [`Transport`] on the simulated [`Network`]. It also checks that the engine keeps the trait's rules.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rsfab::api::{Buffer, MAX_PAYLOAD, Name, Payload, Span};
use rsfab::error::Fault;
use rsfab::settings::Paths;
use rsfab::simulation::{
    Awaited, CloseRequest, Directory, EndpointIndex, Frame, Host, LongTransfer, MAX_WORDS, Means, Opened,
    PathLimits, Peer, Purpose, RawFrame, SequenceNumber, SessionEnd, Sink, Transport,
};

use crate::Rank;

use super::bulk::Adapter;
use super::coverage::{reach, reach_frame};
use super::network::{Arrival, Contact, Network, Pipe, Status, WireFrame};
use super::plan::{Pace, Plan, pick};

pub(super) fn name_of(rank: Rank) -> Name {
    Name::new(rank as u64 + 1, Paths::all())
}

pub(super) fn rank_with_key(key: u64) -> Rank {
    key as Rank - 1
}

/// The two ends of a session.
#[derive(Clone, Copy)]
struct Ends {
    local: Rank,
    remote: Rank,
}

/// `FAST` says whether the engine takes its fast paths.
pub(super) struct MemoryTransport<const FAST: bool> {
    directory: Directory,
    endpoints: Vec<EndpointIndex>,
    /// These sessions end once their peers have consumed everything.
    released: Vec<Peer>,
    network: Rc<RefCell<Network>>,
    adapter: Adapter,
    tick: Duration,
    honours_pauses: bool,
    /// A poll takes at most so many frames from one peer.
    frames_per_poll: usize,
}

impl<const FAST: bool> MemoryTransport<FAST> {
    pub(super) fn new(plan: &Plan, network: Rc<RefCell<Network>>, adapter: Adapter, rng: &mut Rng) -> Self {
        Self {
            directory: Directory::default(),
            endpoints: Vec::new(),
            released: Vec::new(),
            network,
            adapter,
            tick: plan.tick,
            // Only the fast path asks for a pause, so that would put the two out of step.
            honours_pauses: rng.bool() && plan.pace != Pace::Lockstep,
            frames_per_poll: pick(rng, &[2, 16, 200]),
        }
    }

    pub(super) fn add_endpoint(&mut self, index: EndpointIndex, rank: Rank) {
        self.directory.add_endpoint(index, name_of(rank), Default::default());
        self.endpoints.push(index);
    }

    fn rank(&self, endpoint: EndpointIndex) -> Rank {
        rank_with_key(self.name(endpoint).key())
    }

    fn ends(&self, peer: Peer) -> Ends {
        let record = &self.directory[peer];
        Ends { local: self.rank(record.endpoint), remote: rank_with_key(record.key) }
    }

    fn pipe_to(&self, peer: Peer) -> RefMut<'_, Pipe> {
        let Ends { local, remote } = self.ends(peer);
        RefMut::map(self.network.borrow_mut(), |network| network.pipe(local, remote))
    }

    fn has_room(&self, peer: Peer, len: usize) -> bool {
        !self.directory[peer].is_connecting() && self.pipe_to(peer).has_room(len)
    }

    fn end_released(&mut self) {
        for peer in self.released.clone() {
            if self.consumed(peer) == self.sent(peer) {
                reach("a session that is released");
                let Ends { local, remote } = self.ends(peer);
                self.directory.fail(peer, Fault::PeerClosed, "has had a goodbye");
                self.network.borrow_mut().end(local, remote, Fault::PeerClosed);
            }
        }
    }

    /// Takes in what one remote endpoint has for one local one. Returns true if there was anything.
    fn poll_link(&mut self, endpoint: EndpointIndex, ends: Ends, sink: &mut impl Sink) -> bool {
        let Ends { local, remote } = ends;
        let network = &mut *self.network.borrow_mut();
        let contact = network.link(local, remote).contact;
        if matches!(contact, Contact::None | Contact::DueAt(_)) || network.pipe(remote, local).is_abandoned {
            return false;
        }
        let name = name_of(remote);
        let known = self.directory.find(endpoint, name.key());
        if contact == Contact::Refused {
            if let Some(peer) = known {
                reach("a failed first contact");
                self.directory.fail(peer, Fault::Unreachable, "did not answer");
            }
            return false;
        }
        let peer = known.unwrap_or_else(|| self.directory.add(endpoint, name));
        let mut has_worked = self.directory[peer].is_connecting();
        self.directory.establish(peer, network.link(local, remote).path);

        let now = network.now;
        for _ in 0..self.frames_per_poll {
            let Some(WireFrame { kind, words, payload }) = network.pipe(remote, local).pop(now) else {
                break;
            };
            has_worked = true;
            network.frames_delivered += 1;
            let words: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            let raw = RawFrame { kind, words: words[..].into(), payload: payload[..].into() };
            let decoded = Frame::decode(kind, raw.words);
            crate::trace!("{now}: {local} gets {decoded:?} with {} bytes from {remote}", payload.len());
            if let Err(violation) = sink.frame(self.directory.origin(peer), raw) {
                let is_forged = network.pace == Pace::Hostile
                    || network.link(local, remote).is_broken && decoded.is_err();
                assert!(is_forged, "rank {local} says that rank {remote} {violation}: {decoded:?}");
                reach("a violation");
                self.directory.fail(peer, Fault::Corrupt, violation);
                network.end(local, remote, Fault::Corrupt);
                return true;
            }
            let frame = decoded.expect("an engine has accepted a frame that does not decode");
            reach_frame(frame, &payload);
            network.arrivals.push(Arrival { from: remote, to: local, frame, payload });
            if self.honours_pauses && sink.should_pause() {
                reach("a paused poll");
                break;
            }
        }
        if let Some(fault) = network.pipe(remote, local).ending(now) {
            self.directory.fail(peer, fault, "has gone");
        }
        has_worked
    }
}

impl<const FAST: bool> Host for MemoryTransport<FAST> {
    fn now(&self) -> Duration {
        self.tick * self.network.borrow().now as u32
    }

    // Every process polls, so there is no helper thread to wake.
    fn wake_helper_soon(&self) {}

    fn return_free_memory(&self) {}

    fn may_keep_registered(&self, buffer: &Buffer) -> bool {
        self.adapter.may_keep(buffer)
    }
}

impl<const FAST: bool> Transport for MemoryTransport<FAST> {
    const HAS_FAST_PATH: bool = FAST;

    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn name(&self, endpoint: EndpointIndex) -> &Name {
        &self.directory.endpoint(endpoint).name
    }

    fn connect(&mut self, endpoint: EndpointIndex, name: &Name, _: Purpose) -> Peer {
        // A listener's name also has a socket address, and a hostile peer may give any id.
        let name = name_of(name.id().wrapping_sub(1) as Rank % self.network.borrow().ranks().len());
        let peer = self.directory.find(endpoint, name.key());
        let peer = peer.unwrap_or_else(|| self.directory.add(endpoint, name));
        let Ends { local, remote } = self.ends(peer);
        let mut network = self.network.borrow_mut();
        if network.pipe(remote, local).is_abandoned {
            assert!(network.renews_sessions, "a new session would hide what the last has lost");
            network.link(local, remote).awaits_renewal = true;
        }
        network.start_contact(local, remote);
        peer
    }

    fn limits(&self, peer: Peer) -> PathLimits {
        if self.directory[peer].is_connecting() {
            return PathLimits { eager_limit: MAX_PAYLOAD, bulk: None, device_bulk: None };
        }
        let Ends { local, remote } = self.ends(peer);
        self.network.borrow_mut().limits(local, remote)
    }

    fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        assert!(words.len() < MAX_WORDS && payload.len() <= MAX_PAYLOAD, "a frame is too long");
        if !self.has_room(peer, payload.len()) {
            return false;
        }
        let now = self.network.borrow().now;
        self.pipe_to(peer).push(WireFrame { kind, words: words.to_vec(), payload: payload.to_vec() }, now);
        true
    }

    fn send_in_place(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        if self.directory[peer].path != Paths::SHM || !self.has_room(peer, payload.most()) {
            return None;
        }
        let mut room = vec![0; payload.most()];
        let len = payload.write((&mut room[..]).into());
        self.send(peer, kind, words, room[..len].into()).then_some(len)
    }

    fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        if !self.has_room(peer, 1) {
            return None;
        }
        let now = self.network.borrow().now;
        let mut pipe = self.pipe_to(peer);
        let len = pipe.draw_piece(payload.len());
        pipe.push_streamed(
            WireFrame { kind, words: words.to_vec(), payload: payload.take(len).to_vec() },
            now,
        );
        Some(len)
    }

    // Frames leave as they are given, so there are no bursts to fill or to end.
    fn end_batch(&mut self, _: Peer, _: u16) {}

    fn flush(&mut self, _: Peer) {}

    fn has_partial_burst(&mut self, _: Peer) -> bool {
        false
    }

    fn suspend_run(&mut self, _: Peer) {}

    fn resume_run(&mut self, _: Peer) {}

    fn continues_run(&mut self, _: Peer) -> bool {
        self.honours_pauses
    }

    fn sent(&mut self, peer: Peer) -> SequenceNumber {
        SequenceNumber(self.pipe_to(peer).sent)
    }

    fn consumed(&mut self, peer: Peer) -> SequenceNumber {
        SequenceNumber(self.pipe_to(peer).consumed)
    }

    fn is_resending_to(&mut self, peer: Peer) -> bool {
        self.directory[peer].is_on_network() && self.consumed(peer) != self.sent(peer)
    }

    fn await_room(&mut self, _: Peer) {}

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut has_worked = false;
        let ranks = self.network.borrow().ranks();
        for position in 0..self.endpoints.len() {
            let endpoint = self.endpoints[position];
            let local = self.rank(endpoint);
            for remote in ranks.clone() {
                has_worked |= self.poll_link(endpoint, Ends { local, remote }, sink);
            }
        }
        self.end_released();
        while let Some(failed) = self.directory.take_failed() {
            self.released.retain(|&peer| peer != failed.peer);
            has_worked = true;
            let endpoint = failed.record.endpoint;
            let key = failed.record.key;
            let local = self.rank(endpoint);
            let mut network = self.network.borrow_mut();
            crate::trace!("{}: {local} learns that {}", network.now, failed.failure);
            network.pipe(rank_with_key(key), local).is_abandoned = true;
            let consumed = SequenceNumber(network.pipe(local, rank_with_key(key)).consumed);
            sink.session_ended(SessionEnd {
                endpoint,
                peer: failed.peer,
                key,
                consumed,
                failure: failed.failure,
            });
        }
        has_worked
    }

    // A poll finds all that there is to find, and no live peer is ever silent.
    fn service(&mut self, _: &mut impl Sink, _: Option<Duration>) {}

    fn check_liveness(&mut self, _: Awaited) {}

    fn arm(&mut self) {}

    fn disarm(&mut self) {}

    // It goes by the length, since the general path asks more often than the fast one.
    fn choose_means(&mut self, _: Peer, transfer: LongTransfer) -> Means {
        let (LongTransfer::Message(len) | LongTransfer::Rma(len)) = transfer;
        match len % 13 {
            5 => Means::Frames,
            7 => Means::FramesAtOnce,
            _ => Means::Bulk,
        }
    }

    fn open_bulk(&mut self, peer: Peer) -> Opened {
        if self.limits(peer).bulk.is_some() { self.adapter.open(peer) } else { Opened::Refused }
    }

    fn note_bulk_work(&mut self, _: Peer) {}

    fn next_bulk_alert(&mut self) -> Option<Peer> {
        self.adapter.next_alert()
    }

    fn release(&mut self, peer: Peer) {
        self.released.push(peer);
    }

    fn begin_close(&mut self, endpoint: EndpointIndex) {
        self.network.borrow_mut().statuses[self.rank(endpoint)] = Status::Closing;
    }

    fn continue_close(&mut self, endpoint: EndpointIndex, _: CloseRequest) -> bool {
        let peers: Vec<Peer> = self.directory.peers(endpoint).collect();
        !peers.into_iter().any(|peer| self.is_resending_to(peer))
    }

    fn remove_endpoint(&mut self, endpoint: EndpointIndex) {
        self.network.borrow_mut().remove(self.rank(endpoint), Status::Closed);
        self.endpoints.retain(|&other| other != endpoint);
        self.released.retain(|&peer| self.directory[peer].endpoint != endpoint);
        self.directory.remove_endpoint(endpoint);
    }
}
