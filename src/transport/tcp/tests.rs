//! Both ends of a circuit, on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use crate::sys::tcp::{Connection, TcpPort};
use crate::transport::datagram::packet::{Header, Kind, Position};
use crate::transport::datagram::{CircuitNews, Source};
use crate::transport::frame::Peer;

use super::{Greeting, Inlets, Outlets};

const PEER: Peer = 3;
const WATCHDOG: Duration = Duration::from_secs(60);

/// Returns both ends once the sender has had news. The receiver finds the session if it is `known`.
fn open(is_known: bool) -> (Outlets, Inlets) {
    let port = TcpPort::listen((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port.number().unwrap()));
    let greeting = Greeting { to: 2.into(), from: 1.into() };
    let (mut outlets, mut inlets, started) = (Outlets::default(), Inlets::default(), Instant::now());
    while outlets.news.is_empty() {
        assert!(started.elapsed() < WATCHDOG);
        if outlets.open(PEER, greeting, || Connection::begin(None, None, address, None).ok()) {
            for connection in port.accept() {
                inlets.admit(connection, |theirs| (theirs == greeting && is_known).then_some(PEER)).unwrap();
            }
        }
    }
    (outlets, inlets)
}

#[test]
fn a_stranger_is_turned_away() {
    let (outlets, inlets) = open(false);
    assert!(outlets.news == [(PEER, CircuitNews::Ended)] && inlets.readiness().is_none());
}

#[test]
fn packets_arrive_whole_however_they_are_cut_and_taken() {
    let (mut outlets, mut inlets) = open(true);
    assert_eq!(outlets.news, [(PEER, CircuitNews::Ready)]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut stream = vec![0; 24 << 20];
    random.fill(&mut stream);
    let (mut sent, mut received, mut buffer) = (0, Vec::new(), vec![0; 64 << 10]);
    let (mut has_had_tail, started) = (false, Instant::now());
    while received.len() < stream.len() {
        assert!(started.elapsed() < WATCHDOG);
        // Sending until the socket is full makes it take part of a packet.
        while sent < stream.len() && (!has_had_tail || random.u8(..8) > 0) {
            let longest = random.choice([60, 3000, 300_000]).unwrap();
            let len = random.usize(1..longest).min(stream.len() - sent);
            let header = Header { position: Position::of(sent as u64), ..Header::new(Kind::Data, 1, 2) };
            if !outlets.send(&header, &stream[sent..][..len]) {
                break;
            }
            sent += len;
            outlets.news.clear();
            has_had_tail |= outlets.has_errands();
        }
        outlets.send_tails();
        inlets.read(&mut buffer, |peer, header, body| {
            assert_eq!((peer, header.position), (PEER, Position::of(received.len() as u64)));
            loop {
                let mut room = vec![0; random.usize(1..40_000)];
                let len = if random.bool() {
                    body.fill(room[..].as_mut().into())
                } else {
                    room = body.peek().iter().copied().take(room.len()).collect();
                    body.consume(room.len());
                    room.len()
                };
                received.extend_from_slice(&room[..len]);
                if len == 0 {
                    return true;
                }
            }
        });
    }
    assert!(has_had_tail && received == stream);
}
