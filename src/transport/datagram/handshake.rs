//! Opening a session, and finding the address that works.
//!
//! Hellos go to the peer's addresses and are answered with a welcome. A session opens on a welcome, or on any packet
//! that shows our welcome to have arrived; either proves a round trip. Both sides follow the same rules, so
//! simultaneous hellos merge by themselves.

use std::time::Duration;

use crate::error::Fault;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::{CLOSED, GAVE_UP, OTHER_KEY};

use super::congestion::MAX_PROBE_INTERVAL;
use super::packet::{Header, Introduction, Kind, Position, Reason, Received};
use super::receiver::Receiver;
use super::sender::Sender;
use super::session::Session;
use super::{ByCarrier, Carrier, Engine, MILLISECOND, News, Time, Wire};

/// The best address has this head start, and it is the first of the doubling intervals between rounds.
const FIRST_INTERVAL: Time = 2 * MILLISECOND;
/// The rounds, half a second's worth, in which only verbs is tried. It gets as many again once UDP has shown the peer
/// to be awake.
const VERBS_ROUNDS: u8 = 8;
/// Below this, headers would leave no room for data.
const LEAST_MTU: usize = 256;

#[derive(Debug)]
pub struct Opening<A> {
    /// Best first, with whether each has refused.
    addresses: Vec<(A, bool)>,
    first: Position,
    /// The header and MTU of the peer's hello.
    theirs: ByCarrier<Option<(Header, u16)>>,
    rounds: u8,
    has_answered_by_udp: bool,
    /// The last hello by verbs could not leave, most likely because its route is still being found.
    awaits_route: bool,
    pub hello_at: Time,
    pub waited: Duration,
}

impl<A: Copy + PartialEq + std::fmt::Display> Opening<A> {
    fn tried(&self) -> String {
        let each = self.addresses.iter().map(|(address, refused)| {
            format!("{address} ({})", if *refused { "refused" } else { "no answer" })
        });
        each.collect::<Vec<String>>().join(", ")
    }
}

impl<W: Wire> Engine<W> {
    /// Starts a session with `peer`, whose addresses are given best first.
    pub fn dial(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        addresses: Vec<W::Address>,
        directory: &Directory,
    ) {
        self.begin(now, peer, addresses);
        self.say_hello(wire, now, peer, directory);
    }

    fn begin(&mut self, now: Time, peer: Peer, addresses: Vec<W::Address>) {
        let addresses = addresses.into_iter().map(|address| (address, false)).collect();
        let (first, hello_at) =
            (Position::of((self.config.first_position)(&mut self.random)), now + FIRST_INTERVAL);
        self.openings.insert(
            peer,
            Opening {
                addresses,
                first,
                theirs: ByCarrier::default(),
                rounds: 0,
                has_answered_by_udp: false,
                awaits_route: false,
                hello_at,
                waited: Duration::ZERO,
            },
        );
        self.deadline = self.deadline.min(hello_at);
    }

    pub(super) fn say_hello(&mut self, wire: &mut W, now: Time, peer: Peer, directory: &Directory) {
        let templates = self.templates();
        let Some(opening) = self.openings.get_mut(&peer) else { return };
        let to = directory[peer].name.id().into();
        let head_start = if W::carrier(&opening.addresses[0].0) == Carrier::Verbs { VERBS_ROUNDS } else { 1 };
        let count = if opening.rounds < head_start { 1 } else { usize::MAX };
        for (index, &(address, _)) in opening.addresses.iter().enumerate().take(count) {
            let header = Header {
                to,
                position: opening.first,
                serial: (index as u16).into(),
                ..templates[W::carrier(&address)].with_kind(Kind::Hello)
            };
            let has_left = self.config.introduce(wire, address, header);
            opening.awaits_route = !has_left && W::carrier(&address) == Carrier::Verbs;
        }
        let interval = (FIRST_INTERVAL << opening.rounds.min(16)).min(MAX_PROBE_INTERVAL);
        opening.hello_at = now + interval - self.random.u64(..interval / 4);
        opening.rounds = opening.rounds.saturating_add(u8::from(!opening.awaits_route));
    }

    /// Repeats the hello of an open session to another address. A peer that is there answers, and nothing changes.
    pub fn knock(&mut self, wire: &mut W, peer: Peer, address: W::Address) {
        if let Some(session) = self.session(peer) {
            let hello = self.templates()[W::carrier(&address)].with_kind(Kind::Hello);
            self.config.introduce(
                wire,
                address,
                Header { to: session.id.into(), position: session.firsts[0], ..hello },
            );
        }
    }

    /// A hello or a welcome. False if it is stray.
    pub(super) fn greeted(
        &mut self,
        wire: &mut W,
        now: Time,
        from: W::Address,
        packet: Received<'_>,
        directory: &mut Directory,
    ) -> bool {
        let Received { kind, header, body, .. } = packet;
        let Some(theirs) = Introduction::parse(body).filter(|theirs| theirs.name.id() == header.from.get())
        else {
            return false;
        };
        if !self.config.accepts(header, &theirs) {
            self.config.reset(wire, from, header, Reason::WrongKey);
            return false;
        }
        let peer = match directory.find_id(theirs.name.id()) {
            Some(peer) => peer,
            None if kind == Kind::Hello && !self.closing => {
                let peer = directory.add(theirs.name);
                self.begin(now, peer, vec![from]);
                peer
            }
            None => {
                self.config.reset(wire, from, header, Reason::NoSession);
                return false;
            }
        };
        let first = match (self.openings.get_mut(&peer), self.sessions.get(peer).and_then(Option::as_ref)) {
            // An answer by UDP would have the peer give up on verbs.
            (Some(opening), _) if opening.awaits_route && W::carrier(&from) == Carrier::Udp => return true,
            (Some(opening), _) if kind == Kind::Hello => {
                directory[peer].process = Some(theirs.process());
                opening.theirs[W::carrier(&from)] = Some((*header, theirs.mtu.get()));
                opening.first
            }
            (Some(opening), _) => {
                let address =
                    opening.addresses.get(usize::from(header.serial.get())).map(|(address, _)| *address);
                let Some(address) = address.filter(|_| header.acknowledged == opening.first) else {
                    return false;
                };
                directory[peer].process = Some(theirs.process());
                let is_second_best = W::carrier(&address) != W::carrier(&opening.addresses[0].0);
                if is_second_best && !std::mem::replace(&mut opening.has_answered_by_udp, true) {
                    (opening.rounds, opening.hello_at, self.deadline) = (0, now, now);
                } else if !is_second_best || opening.rounds > VERBS_ROUNDS {
                    self.open(wire, now, peer, address, (*header, theirs.mtu.get()), directory);
                }
                return true;
            }
            (None, Some(session)) if session.firsts[1] == header.position => session.firsts[0],
            // The peer has given this session up, and what it had not acknowledged is lost.
            (None, Some(_)) if kind == Kind::Hello => {
                directory.fail(peer, Fault::PeerDied, GAVE_UP);
                return true;
            }
            (None, None) if kind == Kind::Hello && directory[peer].path.is_empty() => {
                wire.tell(News::Called { peer, address: from });
                return true;
            }
            (None, _) => return false,
        };
        if kind == Kind::Hello {
            let window = self.templates()[W::carrier(&from)].window;
            self.config.introduce(
                wire,
                from,
                Header { position: first, window, ..header.reply(Kind::Welcome) },
            );
        } else {
            wire.tell(News::Answered { peer, address: from });
        }
        true
    }

    /// Opens the session if `header` shows that the peer has had our welcome.
    pub(super) fn confirm(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        from: W::Address,
        header: &Header,
        directory: &mut Directory,
    ) {
        let opening = self.openings.get(&peer).filter(|opening| opening.first == header.acknowledged);
        if let Some(theirs) = opening.and_then(|opening| opening.theirs[W::carrier(&from)]) {
            self.open(wire, now, peer, from, theirs, directory);
        }
    }

    fn open(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        address: W::Address,
        (theirs, their_mtu): (Header, u16),
        directory: &mut Directory,
    ) {
        let Some(opening) = self.openings.remove(&peer) else { return };
        let mtu = wire.mtu(address).min(their_mtu.into()).max(LEAST_MTU);
        let mut session = Session {
            id: theirs.from.get(),
            address,
            sender: Sender::new(opening.first.first(), mtu, theirs.window.get(), self.config.checked),
            receiver: Receiver::new(theirs.position.first()),
            firsts: [opening.first, theirs.position],
            silence: Duration::ZERO,
            idle_milliseconds: 0,
            expects_answer: false,
            poll: 0,
            sends: 0,
            bulk_period: 0,
            listed: false,
            parting: None,
        };
        // Opens the peer's side, should we have nothing to send.
        session.receiver.acknowledge_at = now + super::ACK_DELAY;
        if self.sessions.len() <= peer {
            self.sessions.resize_with(peer + 1, || None);
        }
        self.sessions[peer] = Some(session.into());
        self.open_sessions[W::carrier(&address)] += 1;
        directory.establish(peer, W::carrier(&address).path());
        wire.tell(News::Opened { peer, address, their_mtu: their_mtu.into() });
        self.enlist(peer, now);
    }

    /// The host at `address` has no endpoint with the peer's id, or will not have us.
    pub(super) fn hello_refused(
        &mut self,
        peer: Peer,
        address: W::Address,
        reason: Reason,
        directory: &mut Directory,
    ) {
        let Some(opening) = self.openings.get_mut(&peer) else { return };
        opening
            .addresses
            .iter_mut()
            .filter(|(tried, _)| *tried == address)
            .for_each(|(_, refused)| *refused = true);
        match reason {
            Reason::WrongKey => directory.fail(peer, Fault::AccessDenied, OTHER_KEY),
            Reason::NoSession => directory.fail(peer, Fault::PeerClosed, CLOSED),
            Reason::OtherEndpoint if opening.addresses.iter().all(|(_, refused)| *refused) => {
                let cause = format_args!(
                    "is not there: tried {}. It has closed its endpoint or died, or a firewall rejects UDP",
                    opening.tried()
                );
                directory.fail(peer, Fault::Unreachable, cause);
            }
            Reason::OtherEndpoint => {}
        }
    }

    /// A reset that quotes one of our hellos or welcomes.
    pub(super) fn opening_reset(
        &mut self,
        peer: Peer,
        header: &Header,
        reason: Reason,
        directory: &mut Directory,
    ) -> bool {
        let opening = self.openings.get(&peer).filter(|opening| opening.first == header.acknowledged);
        let address = opening.and_then(|opening| opening.addresses.get(usize::from(header.serial.get())));
        address
            .map(|(address, _)| *address)
            .map(|address| self.hello_refused(peer, address, reason, directory))
            .is_some()
    }

    pub(super) fn check_openings(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, opening) in &mut self.openings {
            opening.waited += elapsed;
            if opening.waited >= directory[peer].contact_limit {
                let cause = format_args!(
                    "did not answer a first contact for {} s: tried {}. Is it stopped, or {}",
                    opening.waited.as_secs(),
                    opening.tried(),
                    match opening.addresses.last().map(|(address, _)| W::carrier(address)) {
                        Some(Carrier::Verbs) =>
                            "on another fabric? FI_RSFAB_DEVICE, FI_RSFAB_GID and FI_RSFAB_PKEY choose it",
                        _ =>
                            "does a firewall drop UDP? FI_RSFAB_PORTS and FI_RSFAB_IFACE choose the ports and the network",
                    }
                );
                directory.fail(peer, Fault::Unreachable, cause);
            }
        }
    }
}
