//! One endpoint: the engine, driven as the UDP path drives it.

use fastrand::Rng;
use rsfab::error::Failure;
use rsfab::settings::Paths;
use rsfab::transport::datagram::packet::{Introduction, Packet};
use rsfab::transport::datagram::{ByCarrier, Carrier, Config, Engine, Time, Wire};
use rsfab::transport::directory::Directory;
use rsfab::transport::frame::{Origin, Peer, RawFrame, SessionEnd, SessionMerge, Sink, Violation};
use rsfab::transport::name::{EndpointId, Name};
use rsfab::transport::secret::Secret;

use crate::Rank;
use crate::network::Datagram;

const FIRST_ID: EndpointId = 0x5157_1d00_0000_0000;

pub fn id_of(rank: Rank) -> EndpointId {
    FIRST_ID + rank as u64
}

fn rank_of(id: EndpointId) -> Rank {
    id.wrapping_sub(FIRST_ID) as Rank
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub mtu: usize,
    /// The size of the socket's send buffer, and of its receive buffer.
    pub buffer: usize,
    pub checked: bool,
    /// Streams start just short of the end of their 48 bits.
    pub wraps: bool,
}

pub struct Socket {
    rank: Rank,
    mtu: usize,
    /// What the send buffer still takes. Like the kernel's, it takes any one send while it is not full.
    pub room: isize,
    pub sent: Vec<Datagram>,
}

impl Wire for Socket {
    type Address = Rank;

    fn carrier(_: &Rank) -> Carrier {
        Carrier::Udp
    }

    fn send(&mut self, to: Rank, packets: &[Packet<'_>]) -> bool {
        if self.room <= 0 {
            return false;
        }
        for (index, packet) in packets.iter().enumerate() {
            let bytes = [packet.head(), packet.body].concat();
            assert!(bytes.len() <= self.mtu, "a datagram of {} bytes exceeds the MTU", bytes.len());
            assert!(
                index + 1 == packets.len() || packet.body.len() == packets[0].body.len(),
                "an uneven burst"
            );
            self.room -= bytes.len() as isize;
            self.sent.push(Datagram { from: self.rank, to, bytes });
        }
        true
    }

    fn mtu(&mut self, _: Rank) -> usize {
        self.mtu
    }
}

struct Deliver<F>(F);

impl<F: FnMut(Rank, RawFrame<'_>)> Sink for Deliver<F> {
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        (self.0)(rank_of(from.key), frame);
        Ok(())
    }

    fn session_ended(&mut self, _: SessionEnd) {
        unreachable!("the engine reports failures through the directory");
    }

    fn session_merged(&mut self, _: SessionMerge) {
        unreachable!("no node is known by a socket address");
    }
}

/// The end of a session.
#[derive(Debug)]
pub struct Fall {
    pub peer: Rank,
    pub failure: Failure,
    /// The peer had acknowledged everything.
    pub was_flushed: bool,
}

pub struct Node {
    pub rank: Rank,
    pub now: Time,
    pub engine: Engine<Socket>,
    pub directory: Directory,
    pub socket: Socket,
    pub has_exited: bool,
}

impl Node {
    pub fn new(rank: Rank, setup: Setup, seed: u64) -> Self {
        let (name, secret) = (Name::new(id_of(rank), Paths::UDP), Secret::default());
        let first_position: fn(&mut Rng) -> u64 = if setup.wraps {
            // Both the unsigned and the signed edge.
            |random| (random.u64(1..=2) << 47) - random.u64(..20_000)
        } else {
            |random| random.u64(..)
        };
        let config = Config {
            introduction: Introduction::new(name, rank as u32, "simulated"),
            secret,
            receive_capacity: ByCarrier([setup.buffer / 2, 0]),
            checked: setup.checked,
            first_position,
        };
        let socket = Socket { rank, mtu: setup.mtu, room: setup.buffer as isize, sent: Vec::new() };
        let (engine, directory) = (Engine::new(config, seed), Directory::default());
        Self { rank, now: 0, engine, directory, socket, has_exited: false }
    }

    fn reach(&mut self, rank: Rank) -> Peer {
        self.directory.find_id(id_of(rank)).unwrap_or_else(|| {
            let peer = self.directory.add(Name::new(id_of(rank), Paths::UDP));
            self.engine.dial(&mut self.socket, self.now, peer, vec![rank], &self.directory);
            peer
        })
    }

    fn settle(&mut self, peer: Peer, kind: u16) {
        if self.engine.settle(peer, kind) {
            self.engine.flush(&mut self.socket, self.now, peer);
        }
    }

    /// Sends a whole frame. False if there is no room yet.
    pub fn send(&mut self, to: Rank, kind: u16, words: &[u64], payload: &[u8]) -> bool {
        let peer = self.reach(to);
        let pushed = self.engine.push(peer, kind, words, payload.into());
        if pushed {
            self.settle(peer, kind);
        }
        pushed
    }

    /// Sends as much of `payload` as there is room for, and returns how much.
    pub fn stream(&mut self, to: Rank, kind: u16, payload: &[u8]) -> usize {
        let (peer, mut done) = (self.reach(to), 0);
        while done < payload.len()
            && let Some(len) = self.engine.push_part(peer, kind, &[], payload[done..].into())
        {
            done += len;
            if self.engine.has_burst(peer) {
                self.engine.flush_bursts(&mut self.socket, self.now, peer);
            }
        }
        if done > 0 {
            self.settle(peer, kind);
        }
        done
    }

    /// Queries are no part of the engine, so one that comes back is counted here, as the UDP path counts a stray one.
    pub fn receive(&mut self, from: Rank, bytes: &[u8], deliver: impl FnMut(Rank, RawFrame<'_>)) {
        let (socket, directory, sink) = (&mut self.socket, &mut self.directory, &mut Deliver(deliver));
        let query = self.engine.receive(socket, self.now, (from, bytes), directory, sink);
        self.engine.counts[Carrier::Udp].dropped_packets += u64::from(query.is_some());
    }

    pub fn advance(&mut self) {
        self.engine.advance(&mut self.socket, self.now, &mut self.directory);
    }

    pub fn reap(&mut self) -> Option<Fall> {
        let (peer, record, failure) = self.directory.remove_fallen()?;
        let was_flushed = self.engine.sent(peer) == self.engine.remove(peer);
        Some(Fall { peer: rank_of(record.key), failure, was_flushed })
    }
}
