//! Opening a session, and finding the address that works.
//!
//! Hellos go to the peer's addresses and are answered with a welcome. A session opens on a welcome, or on any packet
//! that shows our welcome to have arrived; either proves a round trip. Both sides follow the same rules, so
//! simultaneous hellos merge by themselves.

use std::time::Duration;

use crate::error::Fault;
use crate::transport::directory::{Directory, EndpointState};
use crate::transport::frame::{EndpointIndex, Peer};
use crate::transport::{CLOSED, GAVE_UP, HAD_GOODBYE, OTHER_KEY};

use super::config::has_key_of;
use super::grants::Grant;
use super::packet::{Header, Introduction, Kind, Position, Reason, Received};
use super::path_mtu::LEAST_MTU;
use super::receiver::Receiver;
use super::refusal::Refusal;
use super::round_trip::MAX_PROBE_INTERVAL;
use super::sender::Sender;
use super::session::Session;
use super::{ByCarrier, Carrier, DatagramEngine, Event, MILLISECOND, Time, Wire, ack_delay};

/// The best address has this head start, and it is the first of the doubling intervals between rounds.
const FIRST_INTERVAL: Time = 2 * MILLISECOND;
/// For so many rounds, half a second's worth, only the preferred carrier is tried. It gets as many again once the basic
/// one has shown the peer to be awake.
const PREFERRED_ROUNDS: u8 = 8;
/// The peer must be heard twice at the end of those, this far apart. One that has only just run again may answer by the
/// basic carrier first.
const LEAST_WAKEFULNESS: Time = 150 * MILLISECOND;
/// The engine's owner has this long to find an address for which a name had no room.
const SEARCH_TIME: Duration = Duration::from_secs(3);
const MOST_CANDIDATES: usize = 80;

/// An address at which the peer may be.
#[derive(Clone, Copy, Debug)]
struct Candidate<A> {
    address: A,
    refusal: Option<Refusal>,
}

/// What a peer's hello or welcome says of its side of the session.
#[derive(Clone, Copy, Debug)]
pub(super) struct PeerParameters {
    first: Position,
    grant: Grant,
    pub mtu: u16,
}

/// A session whose handshake is under way.
#[derive(Debug)]
pub(super) struct Opening<A> {
    /// The best comes first. A hello's serial is its index here, which the answer quotes.
    candidates: Vec<Candidate<A>>,
    /// Our stream will start here.
    first: Position,
    /// What the peer has said in a hello by each carrier.
    theirs: ByCarrier<Option<PeerParameters>>,
    rounds: u8,
    /// The peer has been heard by the basic carrier, while the preferred one is being tried.
    is_peer_awake: bool,
    /// When it was first heard in the last of the rounds that followed.
    heard_late_at: Option<Time>,
    /// The last hello by the preferred carrier could not leave, most likely because its route is still being found.
    awaits_route: bool,
    pub hello_at: Time,
}

/// A first contact that is under way, and prefers the preferred carrier.
#[derive(Clone, Copy, Debug)]
pub struct PreferredOpening {
    pub peer: Peer,
    /// The peer has an address on the basic carrier too.
    pub has_basic: bool,
    /// It has been heard there.
    pub is_peer_awake: bool,
}

impl<A: PartialEq + std::fmt::Display> Opening<A> {
    /// Lists the addresses and what has come of each, for a message.
    fn tried(&self) -> String {
        let each = self.candidates.iter().map(|Candidate { address, refusal }| {
            format!("{address} ({})", if refusal.is_some() { "refused" } else { "no answer" })
        });
        each.collect::<Vec<String>>().join(", ")
    }

    fn at(&mut self, address: A) -> impl Iterator<Item = &mut Candidate<A>> {
        self.candidates.iter_mut().filter(move |candidate| candidate.address == address)
    }

    fn fail_if_all_refuse(&self, peer: Peer, directory: &mut Directory) {
        let may_be_found =
            directory[peer].name.omits_addresses() && directory[peer].contact_time < SEARCH_TIME;
        if !may_be_found
            && self.candidates.iter().all(|candidate| candidate.refusal.is_some_and(Refusal::is_certain))
        {
            let cause = format_args!(
                "is not there: tried {}. It has closed its endpoint or died, or a firewall rejects UDP",
                self.tried()
            );
            directory.fail(peer, Fault::Unreachable, cause);
        }
    }

    /// Returns the address of the hello that `answer` quotes, if it quotes one of ours.
    fn answered_address(&self, answer: &Header) -> Option<&A> {
        let candidate = self.candidates.get(usize::from(answer.serial.get()))?;
        (answer.acknowledged == self.first).then_some(&candidate.address)
    }
}

impl<W: Wire> DatagramEngine<W> {
    fn tries(opening: &Opening<W::Address>, carrier: Carrier) -> bool {
        opening.candidates.iter().any(|candidate| W::carrier(&candidate.address) == carrier)
    }

    /// Starts a session with `peer`, whose addresses are given best first.
    pub fn dial(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        addresses: Vec<W::Address>,
        directory: &Directory,
    ) {
        self.begin_opening(now, peer, addresses);
        self.say_hello(wire, now, peer, directory);
    }

    fn begin_opening(&mut self, now: Time, peer: Peer, addresses: Vec<W::Address>) {
        let opening = Opening {
            candidates: addresses.into_iter().map(|address| Candidate { address, refusal: None }).collect(),
            first: Position::of((self.config.first_position)(&mut self.random)),
            theirs: ByCarrier::default(),
            rounds: 0,
            is_peer_awake: false,
            heard_late_at: None,
            awaits_route: false,
            hello_at: now + FIRST_INTERVAL,
        };
        self.deadline = self.deadline.min(opening.hello_at);
        self.openings.insert(peer, opening);
    }

    /// Sends one round of hellos, and sets the time of the next.
    pub(super) fn say_hello(&mut self, wire: &mut W, now: Time, peer: Peer, directory: &Directory) {
        let grants = ByCarrier::from_fn(|carrier| self.grant(carrier));
        let Some(opening) = self.openings.get_mut(&peer) else { return };
        let local = directory.endpoint_of(peer);
        let head_start = if Self::tries(opening, Carrier::Preferred) {
            PREFERRED_ROUNDS - u8::from(opening.is_peer_awake)
        } else {
            1
        };
        opening.awaits_route = false;
        for (index, &Candidate { address, .. }) in opening.candidates.iter().enumerate() {
            let carrier = W::carrier(&address);
            if opening.rounds < head_start && index > 0 && carrier == Carrier::Basic {
                continue;
            }
            let header = grants[carrier].stated_in(Header {
                position: opening.first,
                serial: (index as u16).into(),
                ..Header::new(Kind::Hello, local.name.id(), directory[peer].name.id())
            });
            let has_left = self.config.introduce(wire, address, local, header);
            // Further routes do not hold first contact up, since there may always be one that is being sought.
            opening.awaits_route |=
                !has_left && index == 0 && opening.rounds < PREFERRED_ROUNDS && carrier == Carrier::Preferred;
        }
        let interval = (FIRST_INTERVAL << opening.rounds.min(16)).min(MAX_PROBE_INTERVAL);
        opening.hello_at = now + interval - self.random.u64(..interval / 4);
        if !opening.awaits_route {
            opening.rounds = opening.rounds.saturating_add(1);
        }
    }

    pub fn preferred_openings(&self) -> impl Iterator<Item = PreferredOpening> {
        let openings = self.openings.iter().filter(|(_, opening)| Self::tries(opening, Carrier::Preferred));
        openings.map(|(&peer, opening)| PreferredOpening {
            peer,
            has_basic: Self::tries(opening, Carrier::Basic),
            is_peer_awake: opening.is_peer_awake,
        })
    }

    /// Lists the first contacts whose peers have not been heard at all.
    pub fn unanswered_openings(&self, directory: &Directory) -> impl Iterator<Item = Peer> {
        self.openings.keys().copied().filter(|&peer| directory[peer].process.is_none())
    }

    /// Has a first contact try further addresses, and start its rounds afresh.
    pub fn add_candidates(&mut self, now: Time, peer: Peer, addresses: impl IntoIterator<Item = W::Address>) {
        let Some(opening) = self.openings.get_mut(&peer) else { return };
        for address in addresses {
            let is_new = opening.candidates.iter().all(|candidate| candidate.address != address);
            if is_new && opening.candidates.len() < MOST_CANDIDATES {
                opening.candidates.push(Candidate { address, refusal: None });
                opening.rounds = 0;
                opening.heard_late_at = None;
                opening.hello_at = now;
                self.deadline = now;
            }
        }
    }

    /// Takes a packet with an introduction for `endpoint`. Returns false if it is stray.
    pub(super) fn handle_handshake(
        &mut self,
        wire: &mut W,
        now: Time,
        from: W::Address,
        endpoint: EndpointIndex,
        packet: Received<'_>,
        directory: &mut Directory,
    ) -> bool {
        let Received { kind, header, body, .. } = packet;
        let Some(theirs) = Introduction::parse(body).filter(|theirs| theirs.name.id() == header.from.get())
        else {
            return false;
        };
        let local = directory.endpoint(endpoint);
        let wires_part = &body[size_of::<Introduction>()..];
        if !has_key_of(local, header, &theirs, wires_part) {
            self.config.reset(wire, from, header, Reason::WrongKey);
            return false;
        }
        let peer = match directory.find_id(endpoint, theirs.name.id()) {
            Some(peer) => peer,
            None if kind == Kind::Hello && local.state != EndpointState::SayingGoodbye => {
                let peer = directory.add(endpoint, theirs.name);
                self.begin_opening(now, peer, vec![from]);
                peer
            }
            None => {
                self.config.reset(wire, from, header, Reason::NoSession);
                return false;
            }
        };
        let carrier = W::carrier(&from);
        let parameters =
            PeerParameters { first: header.position, grant: Grant::of(header), mtu: theirs.mtu.get() };
        match kind {
            Kind::Challenge => return self.handle_challenge(wire, peer, from, header, directory),
            Kind::Response => {
                return self.handle_response(wire, now, peer, header, parameters.mtu, wires_part, directory);
            }
            _ => {}
        }
        if !wires_part.is_empty() {
            wire.notify(Event::Introduced { peer, body: wires_part.into() });
        }
        if matches!(kind, Kind::Move | Kind::Moved) {
            return self.handle_move(wire, now, peer, from, header, parameters, directory);
        }
        if carrier == Carrier::Preferred
            && self.openings.get(&peer).is_some_and(|opening| !Self::tries(opening, Carrier::Preferred))
        {
            // The peer will settle there, so we must not settle for an answer by the basic carrier that comes first.
            self.add_candidates(now, peer, [from]);
        }
        if carrier == Carrier::Basic && self.holds_out_for_preferred(now, peer) {
            directory[peer].process = Some(theirs.process());
            return true;
        }
        let first = match (self.openings.get_mut(&peer), self.sessions.get_mut(peer).and_then(Option::as_mut))
        {
            (Some(opening), _) if kind == Kind::Hello => {
                directory[peer].process = Some(theirs.process());
                opening.theirs[carrier] = Some(parameters);
                opening.candidates.iter_mut().for_each(|candidate| candidate.refusal = None);
                opening.first
            }
            (Some(opening), _) => {
                let Some(&address) = opening.answered_address(header) else { return false };
                directory[peer].process = Some(theirs.process());
                self.open(wire, now, peer, address, parameters, directory);
                return true;
            }
            (None, Some(session)) if session.their_first == header.position => {
                session.refused = None;
                session.own_first
            }
            // The answer to our goodbye has been lost or overtaken.
            (None, Some(session)) if kind == Kind::Hello && session.goodbye.is_some() => {
                directory.fail(peer, Fault::PeerClosed, HAD_GOODBYE);
                return true;
            }
            // The peer has given this session up, and what it had not acknowledged is lost.
            (None, Some(_)) if kind == Kind::Hello => {
                directory.fail(peer, Fault::PeerDied, GAVE_UP);
                return true;
            }
            (None, None) if kind == Kind::Hello && directory[peer].is_connecting() => {
                wire.notify(Event::Called { peer, address: from });
                return true;
            }
            (None, _) => return false,
        };
        if kind == Kind::Hello {
            let welcome =
                self.grant(carrier).stated_in(Header { position: first, ..header.reply(Kind::Welcome) });
            self.config.introduce(wire, from, directory.endpoint(endpoint), welcome);
            // By the basic carrier it would overtake what lies unread in a circuit, which the peer would then give up.
            if self.address(peer).is_some_and(|address| W::carrier(&address) == Carrier::Preferred) {
                self.acknowledge_with_answer(wire, now, peer);
            }
        } else {
            wire.notify(Event::Answered { peer, address: from, token: header.serial.get() });
        }
        true
    }

    /// Call it when the peer says hello or welcome by the basic carrier. Returns true if that must be left unanswered for
    /// now, since the session would open there before the preferred carrier has had its chance.
    fn holds_out_for_preferred(&mut self, now: Time, peer: Peer) -> bool {
        let opening = self.openings.get_mut(&peer).filter(|opening| Self::tries(opening, Carrier::Preferred));
        let Some(opening) = opening else { return false };
        if !std::mem::replace(&mut opening.is_peer_awake, true) {
            // The peer may have been asleep until now, so the preferred carrier gets its rounds again.
            opening.rounds = 0;
            opening.hello_at = now;
            self.deadline = now;
        }
        if opening.rounds < PREFERRED_ROUNDS {
            return true;
        }
        let heard_late_at = *opening.heard_late_at.get_or_insert(now);
        opening.rounds == PREFERRED_ROUNDS || now < heard_late_at + LEAST_WAKEFULNESS
    }

    /// Opens the session if `header` shows that the peer has had our welcome.
    pub(super) fn confirm_opening(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        from: W::Address,
        header: &Header,
        directory: &mut Directory,
    ) {
        if let Some(opening) = self.openings.get(&peer)
            && opening.first == header.acknowledged
            && let Some(theirs) = opening.theirs[W::carrier(&from)]
        {
            self.open(wire, now, peer, from, theirs, directory);
        }
    }

    pub(super) fn agree_on_mtu(wire: &mut W, address: W::Address, their_mtu: usize) -> usize {
        wire.mtu(address).min(their_mtu).max(LEAST_MTU)
    }

    fn open(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        address: W::Address,
        theirs: PeerParameters,
        directory: &mut Directory,
    ) {
        let Some(opening) = self.openings.remove(&peer) else { return };
        let mtu = Self::agree_on_mtu(wire, address, theirs.mtu.into());
        let local = directory.endpoint_of(peer);
        let mut session = Session {
            own_id: local.name.id(),
            their_id: directory[peer].name.id(),
            endpoint_number: local.number as u32,
            address,
            routes: None,
            sender: Sender::new(opening.first.first(), mtu, theirs.grant, self.config.checked),
            receiver: Receiver::new(theirs.first.first()),
            own_first: opening.first,
            their_first: theirs.first,
            silent_milliseconds: 0,
            idle_milliseconds: 0,
            stalled_milliseconds: 0,
            stalled_at: 0,
            expects_answer: false,
            is_translated: false,
            hears_side_ports: false,
            moves_sent: 0,
            last_move: 0,
            refused: None,
            poll: 0,
            sends: 0,
            counted_period: 0,
            is_scheduled: false,
            goodbye: None,
        };
        session.describe_route(wire, &directory[peer].name);
        // This acknowledgement opens the peer's side, should we have nothing to send.
        session.receiver.acknowledge_at = now + ack_delay::LEAST;
        if self.sessions.len() <= peer {
            self.sessions.resize_with(peer + 1, || None);
        }
        self.sessions[peer] = Some(session.into());
        let carrier = W::carrier(&address);
        self.open_sessions[carrier] += 1;
        directory.establish(peer, W::path(carrier));
        wire.notify(Event::Opened { peer, address, their_mtu: theirs.mtu.into() });
        self.schedule(peer, now);
    }

    /// Takes ICMP's word that nothing listens at `address`, where a hello or a welcome was sent.
    pub(super) fn hello_refused(&mut self, peer: Peer, address: W::Address) {
        let follows_another_port = self.last_refused.replace(address);
        for candidate in self.openings.get_mut(&peer).into_iter().flat_map(|opening| opening.at(address)) {
            candidate.refusal.get_or_insert(Refusal::OF_CONTACT).note_error(follows_another_port);
        }
    }

    /// Takes a reset that should quote one of our hellos or welcomes. Returns false if it does not.
    pub(super) fn handle_reset_of_opening(
        &mut self,
        peer: Peer,
        header: &Header,
        reason: Reason,
        directory: &mut Directory,
    ) -> bool {
        let Some(opening) = self.openings.get_mut(&peer) else { return false };
        let Some(&address) = opening.answered_address(header) else { return false };
        match reason {
            Reason::WrongKey => directory.fail(peer, Fault::AccessDenied, OTHER_KEY),
            Reason::NoSession => directory.fail(peer, Fault::PeerClosed, CLOSED),
            Reason::OtherEndpoint => {
                opening.at(address).for_each(|candidate| candidate.refusal = Some(Refusal::CERTAIN));
                opening.fail_if_all_refuse(peer, directory);
            }
        }
        true
    }

    pub(super) fn tick_openings(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, opening) in &mut self.openings {
            for refusal in opening.candidates.iter_mut().filter_map(|candidate| candidate.refusal.as_mut()) {
                refusal.tick(elapsed);
            }
            opening.fail_if_all_refuse(peer, directory);
            directory.time_first_contact(peer, elapsed, || {
                let has_basic = Self::tries(opening, Carrier::Basic);
                let advice = W::advice(if has_basic { Carrier::Basic } else { Carrier::Preferred });
                format!(": tried {}. Is it stopped, or {advice}", opening.tried())
            });
        }
    }
}
