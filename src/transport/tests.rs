//! Endpoints that share a [`SystemTransport`], in shared memory and over UDP on loopback.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Fault;
use crate::settings::Settings;
use crate::stat::{Counters, Path};

use super::frame::{
    COUNTED, EndpointIndex, Origin, Peer, RawFrame, SessionEnd, SessionMerge, Sink, Violation,
};
use super::name::{Name, PeerKey};
use super::secret::Secret;
use super::{CloseMode, CloseRequest, Identity, Purpose, SystemTransport, Transport};

const WATCHDOG: Duration = Duration::from_secs(60);
/// Each round of a wait counts as this much time, so first contact times out after 3,000 rounds.
const TICK: Duration = Duration::from_millis(10);
/// Indices belong to the domain, so they need not be dense or start at 0.
const SIBLINGS: [EndpointIndex; 3] = [7, 900, 2];

#[derive(Default)]
struct Arrivals {
    /// The bytes that each local endpoint has had from each peer.
    streams: HashMap<(EndpointIndex, PeerKey), Vec<u8>>,
    ends: Vec<SessionEnd>,
}

impl Sink for Arrivals {
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        self.streams.entry((from.endpoint, from.key)).or_default().extend(frame.payload.to_vec());
        Ok(())
    }

    fn session_ended(&mut self, end: SessionEnd) {
        self.ends.push(end);
    }

    fn session_merged(&mut self, _: SessionMerge) {
        unreachable!("no endpoint is known by a socket address");
    }
}

/// One endpoint of a [`Pair`].
#[derive(Clone, Copy, Debug)]
struct Member {
    side: usize,
    index: EndpointIndex,
    name: Name,
}

/// Two transports that each have the [`SIBLINGS`].
struct Pair {
    path: Path,
    transports: [SystemTransport; 2],
    arrivals: [Arrivals; 2],
    members: Vec<Member>,
}

fn open(paths: &str, index: EndpointIndex, identity: Identity) -> SystemTransport {
    let settings = Settings::read(|name| match name {
        "PATHS" => Some(paths.to_owned()),
        "IFACE" => Some("127.0.0.0/8".to_owned()),
        _ => None,
    });
    let helper = crate::progress::start().unwrap().without_client();
    SystemTransport::open(index, identity, Arc::new(settings.unwrap()), Arc::new(helper)).unwrap()
}

/// Returns bytes that only this sender sends to this receiver.
fn pattern(from: Member, to: Member, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(from.name.id() ^ to.name.id().rotate_left(1)).fill(&mut bytes);
    bytes
}

impl Pair {
    /// `keys` has the `auth_key` of each sibling.
    fn new(path: Path, keys: [&str; 3]) -> Self {
        let identities =
            keys.map(|key| Identity { secret: Secret::new(key.as_bytes()), ..Identity::default() });
        let mut members = Vec::new();
        let transports = [0, 1].map(|side| {
            let mut transport =
                open(if path == Path::Shm { "shm" } else { "udp" }, SIBLINGS[0], identities[0]);
            for sibling in 1..SIBLINGS.len() {
                assert!(transport.try_add_endpoint(SIBLINGS[sibling], identities[sibling]).unwrap());
            }
            members.extend(SIBLINGS.map(|index| Member { side, index, name: *transport.name(index) }));
            transport
        });
        Self { path, transports, arrivals: Default::default(), members }
    }

    fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < WATCHDOG, "{what} never happened on {:?}", self.path);
            for (transport, arrivals) in self.transports.iter_mut().zip(&mut self.arrivals) {
                transport.service(arrivals, Some(TICK));
                transport.poll(arrivals);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Returns the session, and starts it if there is none.
    fn session(&mut self, from: Member, to: Member) -> Peer {
        self.transports[from.side].connect(from.index, &to.name, Purpose::Send)
    }

    fn send(&mut self, from: Member, to: Member, len: usize) {
        let bytes = pattern(from, to, len);
        let peer = self.session(from, to);
        let mut done = 0;
        self.run_until("a send", |pair| {
            let transport = &mut pair.transports[from.side];
            while done < len
                && let Some(part) = transport.stream(peer, COUNTED, &[], bytes[done..].into())
            {
                done += part;
            }
            transport.flush(peer);
            done == len
        });
    }

    fn receive(&mut self, from: Member, to: Member, len: usize) {
        let key = (to.index, from.name.key());
        self.run_until("an arrival", |pair| {
            pair.arrivals[to.side].streams.get(&key).is_some_and(|bytes| bytes.len() >= len)
        });
        let bytes = self.arrivals[to.side].streams.remove(&key).unwrap();
        assert!(bytes == pattern(from, to, len), "{to:?} has the wrong bytes from {from:?}");
    }

    fn deliver(&mut self, from: Member, to: Member, len: usize) {
        self.send(from, to, len);
        self.receive(from, to, len);
    }

    fn close(&mut self, member: Member) {
        self.transports[member.side].begin_close(member.index);
        let request = CloseRequest { mode: CloseMode::Goodbye, is_overdue: false };
        self.run_until("a close", |pair| pair.transports[member.side].continue_close(member.index, request));
        self.transports[member.side].remove_endpoint(member.index);
        self.arrivals[member.side].ends.retain(|end| end.endpoint != member.index);
    }

    fn await_end(&mut self, at: Member, peer: Member) -> SessionEnd {
        let position = |pair: &Self| {
            pair.arrivals[at.side]
                .ends
                .iter()
                .position(|end| end.endpoint == at.index && end.key == peer.name.key())
        };
        self.run_until("a session's end", |pair| position(pair).is_some());
        let position = position(self).unwrap();
        self.arrivals[at.side].ends.remove(position)
    }

    fn totals(&self, member: Member, path: Path) -> Counters {
        let totals = self.transports[member.side].totals(member.index);
        totals.into_iter().find(|(other, _)| *other == path).unwrap().1
    }

    fn assert_nothing_else_came(&self) {
        for arrivals in &self.arrivals {
            assert!(arrivals.streams.is_empty() && arrivals.ends.is_empty(), "{:?}", arrivals.ends);
        }
    }

    fn assert_absent(&mut self, caller: Member, closed: Member) {
        let failure = self.await_end(caller, closed).failure;
        assert_eq!(failure.fault, Fault::Unreachable);
        assert!(failure.to_string().contains("has closed its endpoint or died"), "{failure}");
    }
}

#[test]
fn every_endpoint_reaches_every_other_and_counts_its_own_traffic() {
    for path in [Path::Shm, Path::Udp] {
        let mut pair = Pair::new(path, [""; 3]);
        let members = pair.members.clone();
        let len_from = |from: Member| 70_000 + from.index;
        for &from in &members {
            for &to in &members {
                pair.send(from, to, len_from(from));
            }
        }
        for &to in &members {
            for &from in &members {
                pair.receive(from, to, len_from(from));
            }
        }
        pair.assert_nothing_else_came();
        let sent_to_each: usize = members.iter().map(|&from| len_from(from)).sum();
        for member in members {
            let own = len_from(member);
            assert_eq!(pair.totals(member, Path::Own).sent_bytes as usize, own);
            assert_eq!(pair.totals(member, path).sent_bytes as usize, 5 * own);
            assert_eq!(pair.totals(member, path).received_bytes as usize, sent_to_each - own);
            assert_eq!(pair.transports[member.side].snapshot(member.index).peers.len(), 6);
        }
    }
}

#[test]
fn each_sibling_has_its_own_key() {
    for path in [Path::Shm, Path::Udp] {
        let mut pair = Pair::new(path, ["one", "two", ""]);
        let members = pair.members.clone();
        for (position, &from) in members[..3].iter().enumerate() {
            pair.deliver(from, members[3 + position], 100);
            for to in [members[(position + 1) % 3], members[3 + (position + 1) % 3]] {
                pair.transports[0].connect(from.index, &to.name, Purpose::Send);
                assert_eq!(pair.await_end(from, to).failure.fault, Fault::AccessDenied);
            }
        }
        pair.assert_nothing_else_came();
    }
}

#[test]
fn one_sibling_closes_while_the_others_go_on() {
    for path in [Path::Shm, Path::Udp] {
        let mut pair = Pair::new(path, [""; 3]);
        let [closing, sibling, _, remote, late_caller, _] = pair.members[..].try_into().unwrap();
        pair.deliver(sibling, remote, 100);
        // In shared memory these are still in their lanes when the sender is removed.
        pair.send(closing, sibling, 50_000);
        pair.send(closing, remote, 200_000);
        pair.close(closing);
        pair.deliver(sibling, remote, 300_000);
        pair.receive(closing, sibling, 50_000);
        pair.receive(closing, remote, 200_000);
        for peer in [sibling, remote] {
            assert_eq!(pair.await_end(peer, closing).failure.fault, Fault::PeerClosed);
        }

        // The index goes to a new endpoint, which is not the one that its old name stands for.
        assert!(pair.transports[0].try_add_endpoint(closing.index, Identity::default()).unwrap());
        let successor = Member { name: *pair.transports[0].name(closing.index), ..closing };
        pair.transports[1].connect(late_caller.index, &closing.name, Purpose::Send);
        pair.assert_absent(late_caller, closing);
        assert_eq!(pair.totals(successor, path).sent_bytes, 0);
        pair.deliver(remote, successor, 100);
        pair.assert_nothing_else_came();
    }
}

#[test]
fn a_released_session_delivers_everything_and_can_be_followed_by_another() {
    for path in [Path::Shm, Path::Udp] {
        let mut pair = Pair::new(path, [""; 3]);
        let [client, sibling, _, server, ..] = pair.members[..] else { unreachable!() };
        pair.deliver(sibling, server, 100);
        for (from, to) in [(client, server), (client, server), (server, client), (client, sibling)] {
            pair.send(from, to, 200_000);
            let peer = pair.session(from, to);
            let sent = pair.transports[from.side].sent(peer);
            pair.transports[from.side].release(peer);
            let [own, theirs] = [pair.await_end(from, to), pair.await_end(to, from)];
            assert_eq!([own.failure.fault, theirs.failure.fault], [Fault::PeerClosed; 2]);
            assert_eq!(own.consumed, sent);
            pair.receive(from, to, 200_000);
            assert_eq!(pair.transports.each_ref().map(|side| side.directory().iter().count()), [1, 1]);
        }
        pair.deliver(server, sibling, 100);
        pair.assert_nothing_else_came();
    }
}

#[test]
fn a_session_that_is_released_before_first_contact_or_by_both_sides_ends_too() {
    for path in [Path::Shm, Path::Udp] {
        let mut pair = Pair::new(path, [""; 3]);
        let [client, _, _, server, ..] = pair.members[..] else { unreachable!() };
        let both_ways = [(client, server), (server, client)];
        for releases in [&both_ways[..1], &both_ways] {
            if releases.len() == 2 {
                pair.deliver(client, server, 100);
            }
            for &(from, to) in releases {
                let peer = pair.session(from, to);
                pair.transports[from.side].release(peer);
            }
            for (at, peer) in both_ways {
                assert_eq!(pair.await_end(at, peer).failure.fault, Fault::PeerClosed, "{path:?}");
            }
        }
        pair.assert_nothing_else_came();
    }
}

#[test]
fn a_hello_may_come_before_the_release_has_been_noticed() {
    let mut pair = Pair::new(Path::Shm, [""; 3]);
    let [client, _, _, server, ..] = pair.members[..] else { unreachable!() };
    pair.deliver(client, server, 100);
    let peer = pair.session(client, server);
    pair.transports[0].release(peer);
    pair.transports[0].poll(&mut pair.arrivals[0]);
    assert_eq!(pair.arrivals[0].ends.pop().unwrap().failure.fault, Fault::PeerClosed);
    let peer = pair.session(client, server);
    pair.run_until("a second contact", |pair| {
        assert!(pair.arrivals[0].ends.is_empty(), "{:?}", pair.arrivals[0].ends);
        !pair.transports[0].directory()[peer].is_connecting()
    });
    assert_eq!(pair.await_end(server, client).failure.fault, Fault::PeerClosed);
    pair.deliver(client, server, 200);
    pair.assert_nothing_else_came();
}

#[test]
fn a_hello_may_stand_in_for_the_answer_to_a_goodbye() {
    let mut pair = Pair::new(Path::Udp, [""; 3]);
    let [client, _, _, server, ..] = pair.members[..] else { unreachable!() };
    pair.deliver(client, server, 100);
    let peer = pair.session(client, server);
    pair.run_until("an acknowledgement", |pair| !pair.transports[0].is_resending_to(peer));
    // The server forgets the session without a word, which is how a lost answer looks to the client.
    let forgotten = pair.session(server, client);
    pair.transports[1].directory.fail(forgotten, Fault::PeerClosed, "is forgotten");
    pair.transports[1].poll(&mut pair.arrivals[1]);
    pair.arrivals[1].ends.clear();
    pair.session(server, client);
    pair.transports[0].release(peer);
    assert_eq!(pair.await_end(client, server).failure.fault, Fault::PeerClosed);
    pair.deliver(server, client, 200);
    pair.assert_nothing_else_came();
}

#[test]
fn a_caller_learns_of_a_close_though_no_refusal_reaches_it() {
    let mut pair = Pair::new(Path::Shm, [""; 3]);
    let [closed, _, _, caller, ..] = pair.members[..] else { unreachable!() };
    // The caller's queue is full of wake-ups when its hello is refused.
    let filler = crate::sys::local_socket::LocalSocket::unnamed;
    let socket = format!("rsfab-{:032x}", caller.name.transport_digest());
    while filler().unwrap().send(&socket, &[], &[]).is_ok() {}
    pair.close(closed);
    pair.transports[1].connect(caller.index, &closed.name, Purpose::Send);
    pair.assert_absent(caller, closed);
}

#[test]
fn a_poll_that_stands_in_for_the_helper_counts_as_work() {
    let mut pair = Pair::new(Path::Udp, [""; 3]);
    let [caller, _, _, called, ..] = pair.members[..] else { unreachable!() };
    pair.transports[0].connect(caller.index, &called.name, Purpose::Send);
    // Polls pass over a network that has no session, so only one that stands in can read the hello.
    let start = Instant::now();
    let mut has_worked = false;
    while pair.transports[1].snapshot(called.index).peers.is_empty() {
        assert!(start.elapsed() < WATCHDOG, "no poll stood in");
        pair.transports[0].service(&mut pair.arrivals[0], None);
        pair.transports[1].helper.make_late();
        has_worked = pair.transports[1].poll(&mut pair.arrivals[1]);
    }
    assert!(has_worked, "a caller could sleep without seeing what this poll read");
}

#[test]
fn a_datagram_for_no_endpoint_is_counted_once() {
    let mut pair = Pair::new(Path::Udp, [""; 3]);
    let [first, second, third, ..] = pair.members[..] else { unreachable!() };
    let dropped = |pair: &Pair, members: &[Member]| -> u64 {
        members.iter().map(|&member| pair.totals(member, Path::Udp).dropped_packets).sum()
    };
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let send_stray = || socket.send_to(b"stray", first.name.addresses().next().unwrap()).unwrap();
    send_stray();
    pair.run_until("a drop", |pair| dropped(pair, &[first]) == 1);
    assert_eq!(dropped(&pair, &[second, third]), 0);
    pair.close(first);
    assert_eq!(dropped(&pair, &[second, third]), 0);
    send_stray();
    pair.run_until("a drop", |pair| dropped(pair, &[second, third]) == 1);
}

#[test]
fn an_endpoint_with_a_socket_address_shares_with_nobody() {
    let listener = Identity { address: Some("127.0.0.1:0".parse().unwrap()), ..Identity::default() };
    assert!(!open("udp", 0, Identity::default()).try_add_endpoint(1, listener).unwrap());
    assert!(!open("udp", 0, listener).try_add_endpoint(1, Identity::default()).unwrap());
}
