//! Circuits: RC queue pairs that carry the datagrams of a rail's busiest peers in place of UD.
//!
//! A circuit takes longer datagrams, and its adapter resends by itself and waits for a receive. The datagram protocol
//! still numbers and acknowledges all that it carries, so a circuit can end at any moment.
//!
//! ```text
//!   Offer       --->     connects
//!   connects    <---     Accept
//!   datagrams   ===>     uses it too, from the first arrival
//! ```
//!
//! Two offers that cross are each accepted, and make one circuit. An offer that is not wanted gets no answer.

use std::io;

use hashbrown::HashMap;
use slab::Slab;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::sys::verbs::{Circuit, QueueParameters, Route};
use crate::transport::datagram::packet::Header;
use crate::transport::name::{EndpointId, UdAddress};

/// A peer gets a circuit after so many datagrams, which about pay for the millisecond that making one takes.
const BUSY: i32 = 256;
/// After a failure or a refusal it takes so many more.
const PENALTY: i32 = 16 * BUSY;
/// The counts are halved after so many ticks, so that a trickle never adds up.
const HALF_LIFE_TICKS: u32 = 100;
/// Only a circuit that has been idle for so many ticks makes way for another, or an all-to-all would replace them for ever.
const EVICTION_TICKS: u32 = 10;
/// A circuit that is not in use after so many ticks is given up. Its offer is repeated at each.
const SET_UP_TICKS: u32 = 10;
/// A stopped circuit is kept for so many ticks, by when its last receives have completed and been polled.
const DRAIN_TICKS: u32 = 10;
/// Its peer is told at so many ticks, or it would send into the void until its silence gave that away.
const CLOSE_TICKS: u32 = 3;

/// The session in whose name the two ends of a circuit talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SessionIds {
    pub own: EndpointId,
    pub theirs: EndpointId,
}

impl SessionIds {
    /// Both ends see sessions in the same order by this.
    fn precedence(self) -> (EndpointId, EndpointId) {
        (self.own.min(self.theirs), self.own.max(self.theirs))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
enum Step {
    Offer,
    Accept,
    Close,
}

/// The body of a note.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Note {
    step: Step,
    number: U32,
    first_sequence: U32,
    mtu: U16,
    /// This is the first sequence number of the other end, if that is known.
    quoted: U32,
}

impl Note {
    fn end(&self) -> QueueParameters {
        QueueParameters {
            number: self.number.get(),
            first_sequence: self.first_sequence.get(),
            mtu: self.mtu.get().into(),
            reads: 0,
        }
    }
}

/// A note that the rail must send by UD.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub to: UdAddress,
    pub ids: SessionIds,
    pub note: Note,
}

struct Member {
    circuit: Circuit,
    to: UdAddress,
    ids: SessionIds,
    /// Our end is connected to this.
    theirs: Option<QueueParameters>,
    /// The peer's end is known to be connected too.
    is_ready: bool,
    /// The tick of its last use, or of its opening until it is ready.
    used_at: u32,
    /// Nothing is sent by it before this tick.
    passed_over_until: u32,
}

impl Member {
    fn note(&self, step: Step) -> Outgoing {
        let QueueParameters { number, first_sequence, mtu, .. } = self.circuit.own_end();
        let quoted = self.theirs.map_or(0, |theirs| theirs.first_sequence).into();
        let note = Note {
            step,
            number: number.into(),
            first_sequence: first_sequence.into(),
            mtu: (mtu as u16).into(),
            quoted,
        };
        Outgoing { to: self.to, ids: self.ids, note }
    }
}

/// The circuits of one rail, by the UD addresses that they stand in for. After each call that is given a way to open
/// one, and after [`Self::tick`], the rail sends what is in [`Self::outgoing`].
#[derive(Default)]
pub(super) struct Circuits {
    limit: usize,
    members: Slab<Member>,
    by_address: HashMap<UdAddress, usize>,
    by_number: HashMap<u32, usize>,
    /// So many datagrams have gone to each address by UD lately.
    demand: HashMap<UdAddress, i32>,
    /// Each comes with the tick at which it was stopped.
    stopped: Vec<(Circuit, u32)>,
    /// These notes are repeated, and come with the tick at which each was first sent.
    closes: Vec<(Outgoing, u32)>,
    ticks: u32,
    pub outgoing: Vec<Outgoing>,
}

impl Circuits {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Returns the circuit to an address, if there is one that can be used.
    #[inline]
    pub(super) fn ready(&mut self, to: UdAddress) -> Option<&mut Circuit> {
        let member = &mut self.members[*self.by_address.get(&to)?];
        (member.is_ready && self.ticks >= member.passed_over_until && !member.circuit.has_failed()).then(
            || {
                member.used_at = self.ticks;
                &mut member.circuit
            },
        )
    }

    /// Has all datagrams to an address go by UD for a while, because some must. Those that a circuit took would overtake
    /// them, which looks like loss.
    #[cold]
    pub(super) fn pass_over(&mut self, to: UdAddress) {
        if let Some(&index) = self.by_address.get(&to) {
            self.members[index].passed_over_until = self.ticks + 2;
        }
    }

    /// Takes note of an arrival on our queue pair with this number, and returns whose circuit that is.
    #[inline]
    pub(super) fn source(&mut self, number: u32) -> Option<UdAddress> {
        let member = &mut self.members[*self.by_number.get(&number)?];
        member.is_ready = true;
        member.used_at = self.ticks;
        Some(member.to)
    }

    /// Counts datagrams that have gone by UD, and returns true once their address is busy.
    #[inline]
    pub(super) fn count_demand(&mut self, to: UdAddress, datagrams: usize) -> bool {
        if self.limit == 0 {
            return false;
        }
        let demand = self.demand.entry(to).or_default();
        *demand += datagrams as i32;
        *demand >= BUSY
    }

    /// Offers a circuit to a busy address, in the session of one of its datagrams.
    #[cold]
    pub(super) fn offer(
        &mut self,
        to: UdAddress,
        header: &Header,
        open: impl FnOnce() -> io::Result<Circuit>,
    ) {
        self.demand.remove(&to);
        let ids = SessionIds { own: header.from.get(), theirs: header.to.get() };
        if !self.by_address.contains_key(&to)
            && let Some(index) = self.add(to, ids, open)
        {
            self.outgoing.push(self.members[index].note(Step::Offer));
        }
    }

    fn add(
        &mut self,
        to: UdAddress,
        ids: SessionIds,
        open: impl FnOnce() -> io::Result<Circuit>,
    ) -> Option<usize> {
        if self.members.len() >= self.limit {
            let (index, least_used) = self.members.iter().min_by_key(|(_, member)| member.used_at)?;
            if self.ticks - least_used.used_at < EVICTION_TICKS {
                return None;
            }
            self.close(index);
        }
        // A peer that offers one circuit after another must not use up the adapter's queue pairs.
        if self.stopped.len() > 2 * self.limit {
            return None;
        }
        let circuit = open().inspect_err(|error| log::info!("short messages to {to} stay on UD: {error}"));
        let Ok(circuit) = circuit else {
            self.demand.insert(to, -PENALTY);
            return None;
        };
        let number = circuit.own_end().number;
        let index = self.members.insert(Member {
            circuit,
            to,
            ids,
            theirs: None,
            is_ready: false,
            used_at: self.ticks,
            passed_over_until: 0,
        });
        self.by_address.insert(to, index);
        self.by_number.insert(number, index);
        Some(index)
    }

    /// Ends a circuit, and tells its peer.
    fn close(&mut self, index: usize) {
        let close = self.members[index].note(Step::Close);
        self.outgoing.push(close);
        self.closes.push((close, self.ticks));
        self.stop(index);
    }

    fn stop(&mut self, index: usize) {
        let Member { circuit, to, .. } = self.members.remove(index);
        self.by_address.remove(&to);
        self.by_number.remove(&circuit.own_end().number);
        circuit.stop();
        self.stopped.push((circuit, self.ticks));
    }

    fn give_up(&mut self, index: usize) {
        self.demand.insert(self.members[index].to, -PENALTY);
        self.close(index);
    }

    /// Takes a note from the other end. One that needs a route which is not yet found is left to be repeated.
    pub(super) fn on_note(
        &mut self,
        from: UdAddress,
        ids: SessionIds,
        body: &[u8],
        find_route: impl FnOnce() -> Option<Route>,
        open: impl FnOnce() -> io::Result<Circuit>,
    ) {
        let Ok(note) = Note::try_read_from_bytes(body) else { return };
        let known = self.by_address.get(&from).copied();
        let is_same = |index: &usize| self.members[*index].theirs.is_none_or(|theirs| theirs == note.end());
        let same = known.filter(is_same);
        let is_connected = same.is_some_and(|index| self.members[index].theirs.is_some());
        let is_quoted =
            same.is_some_and(|index| note.quoted == self.members[index].circuit.own_end().first_sequence);
        let index = match (note.step, same) {
            (Step::Close, Some(index)) if is_connected || is_quoted => return self.stop(index),
            (Step::Close, _) => return,
            (Step::Accept, _) if !is_quoted => return,
            (_, Some(index)) if is_connected => Some(index),
            _ => find_route().and_then(|route| {
                let index = same.or_else(|| {
                    // The peer has let go of the circuit that there was.
                    known.inspect(|&index| self.stop(index));
                    self.add(from, ids, open)
                })?;
                self.connect(index, route, note.end())
            }),
        };
        let Some(member) = index.map(|index| &mut self.members[index]) else { return };
        // Offers can cross in different sessions, and both ends must end the circuit with the same one.
        member.ids = std::cmp::min_by_key(member.ids, ids, |ids| ids.precedence());
        match note.step {
            Step::Offer => self.outgoing.push(member.note(Step::Accept)),
            _ => member.is_ready = true,
        }
    }

    /// Returns the index again, unless the circuit has had to be given up.
    fn connect(&mut self, index: usize, route: Route, theirs: QueueParameters) -> Option<usize> {
        let member = &mut self.members[index];
        member.theirs = Some(theirs);
        let Err(error) = member.circuit.connect(route, theirs) else { return Some(index) };
        log::info!("short messages to {} stay on UD: {error}", member.to);
        self.give_up(index);
        None
    }

    /// Ends the circuit to an address, which may be what has kept its datagrams from arriving.
    pub(super) fn close_to(&mut self, to: UdAddress) {
        self.by_address.get(&to).copied().inspect(|&index| self.close(index));
    }

    /// Ends the circuits that the peer ends too, without a word, when this session is over.
    pub(super) fn forget_session(&mut self, ids: SessionIds) {
        self.closes.retain(|(close, _)| close.ids != ids);
        while let Some(index) = self.find(|member| member.ids == ids) {
            self.stop(index);
        }
    }

    pub(super) fn close_all(&mut self) {
        while let Some(index) = self.find(|_| true) {
            self.close(index);
        }
    }

    fn find(&self, is_wanted: impl Fn(&Member) -> bool) -> Option<usize> {
        self.members.iter().find(|(_, member)| is_wanted(member)).map(|(index, _)| index)
    }

    /// Takes note that the adapter has stopped a queue pair. Returns false if that is no circuit's.
    pub(super) fn queue_failed(&mut self, number: u32) -> bool {
        self.by_number.get(&number).copied().inspect(|&index| self.give_up(index)).is_some()
    }

    pub(super) fn tick(&mut self) {
        self.ticks += 1;
        let now = self.ticks;
        self.stopped.retain(|(_, stopped_at)| now - stopped_at < DRAIN_TICKS);
        self.closes.retain(|(_, closed_at)| now - closed_at < CLOSE_TICKS);
        self.outgoing.extend(self.closes.iter().map(|&(close, _)| close));
        if now.is_multiple_of(HALF_LIFE_TICKS) {
            self.demand.retain(|_, demand| {
                *demand /= 2;
                *demand != 0
            });
        }
        for (_, member) in &mut self.members {
            member.circuit.reap();
            if !member.is_ready {
                self.outgoing.push(member.note(Step::Offer));
            }
        }
        let is_lost = |member: &Member| {
            member.circuit.has_failed() || !member.is_ready && now - member.used_at > SET_UP_TICKS
        };
        while let Some(index) = self.find(is_lost) {
            self.give_up(index);
        }
    }
}
