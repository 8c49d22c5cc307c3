//! One endpoint: the engine, driven as the UDP path drives it.

use std::time::Duration;

use fastrand::Rng;
use rsfab::api::{Name, Secret};
use rsfab::error::Failure;
use rsfab::settings::Paths;
use rsfab::simulation::datagram::{
    Arrival, ByCarrier, Capacity, Carrier, Config, Counts, DatagramEngine, Goodbyes, Sent, SourcePort, Time,
    Wire,
};
use rsfab::simulation::packet::Packet;
use rsfab::simulation::{
    Directory, EndpointId, EndpointIndex, FailedSession, Origin, Peer, Process, RawFrame, SessionEnd,
    SessionMerge, Sink, Violation,
};

use crate::Rank;
use crate::network::Datagram;

/// The index of the one endpoint on each node.
const ENDPOINT: EndpointIndex = 0;
const LONG_MTU: usize = 8320;
const FIRST_ID: EndpointId = 0x5157_1d00_0000_0000;

pub(crate) fn id_of(rank: Rank) -> EndpointId {
    FIRST_ID + rank as u64
}

fn rank_of(id: EndpointId) -> Rank {
    id.wrapping_sub(FIRST_ID) as Rank
}

/// Returns the plainest set-up of a rank's engine.
pub(crate) fn config(rank: Rank, capacity: Capacity) -> Config {
    Config {
        process: Process { pid: rank as u32, host: "simulated".into(), witness_port: 0 },
        receive_capacity: ByCarrier::from_fn(|_| capacity),
        arena: None,
        checked: false,
        first_position: |random| random.u64(..),
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub mtu: usize,
    /// The size of the socket's send buffer, and of its receive buffer.
    pub buffer: usize,
    /// With this, each datagram takes one of so many slots in the place of the receive buffer.
    pub slots: Option<usize>,
    /// Sessions change their routes and the length of their datagrams, as rails and circuits come and go.
    pub wavers: bool,
    pub checked: bool,
    /// Streams start just short of the end of their 48 bits.
    pub wraps: bool,
    /// Senders heed delay, and take their links to have this speed.
    pub megabits: Option<u32>,
}

impl Setup {
    /// Ethernet, with Linux's usual socket buffers.
    pub(crate) const USUAL: Self = Self {
        mtu: 1472,
        buffer: 416 << 10,
        slots: None,
        wavers: false,
        checked: false,
        wraps: false,
        megabits: Some(25_000),
    };
}

/// A node's wire. What it sends waits in [`Self::sent`] for the world to take.
pub(crate) struct Socket {
    rank: Rank,
    mtu: usize,
    /// Datagrams may have this length for now, if it is not 0.
    long_mtu: usize,
    megabits: Option<u32>,
    /// What the send buffer still takes. Like the kernel's, it takes any one send while it is not full.
    pub room: isize,
    pub sent: Vec<Datagram>,
}

impl Wire for Socket {
    type Address = Rank;

    fn carrier(_: &Rank) -> Carrier {
        Carrier::Basic
    }

    fn path(_: Carrier) -> Paths {
        Paths::UDP
    }

    fn advice(_: Carrier) -> &'static str {
        "is the network cut?"
    }

    fn send(&mut self, to: Rank, port: SourcePort, packets: &[Packet<'_>]) -> Sent {
        if self.room <= 0 {
            return Sent::NoRoom;
        }
        for (index, packet) in packets.iter().enumerate() {
            let bytes = [packet.head(), packet.body].concat();
            assert!(
                bytes.len() <= self.mtu.max(self.long_mtu),
                "a datagram of {} bytes exceeds the MTU",
                bytes.len()
            );
            assert!(
                index + 1 == packets.len() || packet.body.len() == packets[0].body.len(),
                "an uneven burst"
            );
            self.room -= bytes.len() as isize;
            self.sent.push(Datagram { from: self.rank, to, port, is_marked: false, bytes });
        }
        Sent::Taken
    }

    fn megabits(&mut self, _: Rank) -> Option<u32> {
        self.megabits
    }

    fn mtu(&mut self, _: Rank) -> usize {
        self.mtu
    }

    fn long_mtu(&mut self, _: Rank, _: &[u8]) -> usize {
        self.long_mtu
    }
}

pub(crate) struct Deliver<F> {
    pub deliver: F,
}

impl<F: FnMut(Rank, RawFrame<'_>)> Sink for Deliver<F> {
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        (self.deliver)(rank_of(from.key), frame);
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
pub(crate) struct EndedSession {
    pub peer: Rank,
    pub failure: Failure,
    /// The peer had acknowledged everything.
    pub was_acknowledged: bool,
}

/// One rank: a datagram engine with one endpoint. The world sets [`Self::now`] before each call.
pub(crate) struct Node {
    pub rank: Rank,
    pub now: Time,
    pub engine: DatagramEngine<Socket>,
    pub directory: Directory,
    pub socket: Socket,
    pub has_exited: bool,
    /// This times the changes of a node that wavers.
    wavering: Option<Rng>,
}

impl Node {
    pub(crate) fn new(rank: Rank, setup: Setup, seed: u64) -> Self {
        let first_position: fn(&mut Rng) -> u64 = if setup.wraps {
            // It is near either the unsigned or the signed edge.
            |random| (random.u64(1..=2) << 47) - random.u64(..20_000)
        } else {
            |random| random.u64(..)
        };
        let capacity =
            setup.slots.map_or(Capacity::Bytes(setup.buffer / 2), |slots| Capacity::Slots(slots / 2));
        let config = Config { checked: setup.checked, first_position, ..config(rank, capacity) };
        let socket = Socket {
            rank,
            mtu: setup.mtu,
            long_mtu: 0,
            megabits: setup.megabits,
            room: setup.buffer as isize,
            sent: Vec::new(),
        };
        let mut engine = DatagramEngine::new(config, seed);
        let mut directory = Directory::default();
        let name = Name::new(id_of(rank), Paths::UDP);
        engine.add_endpoint(directory.add_endpoint(ENDPOINT, name, Secret::default()));
        Self {
            rank,
            now: 0,
            engine,
            directory,
            socket,
            has_exited: false,
            wavering: setup.wavers.then(|| Rng::with_seed(seed)),
        }
    }

    fn connect(&mut self, rank: Rank) -> Peer {
        self.directory.find_id(ENDPOINT, id_of(rank)).unwrap_or_else(|| {
            let peer = self.directory.add(ENDPOINT, Name::new(id_of(rank), Paths::UDP));
            self.engine.dial(&mut self.socket, self.now, peer, vec![rank], &self.directory);
            peer
        })
    }

    fn end_batch(&mut self, peer: Peer, kind: u16) {
        if self.engine.end_batch(peer, kind) {
            self.engine.flush(&mut self.socket, self.now, peer);
        }
    }

    /// Sends a whole frame. Returns false if there is no room yet.
    pub(crate) fn send(&mut self, to: Rank, kind: u16, words: &[u64], payload: &[u8]) -> bool {
        let peer = self.connect(to);
        let pushed = self.engine.push(peer, kind, words, payload.into());
        if pushed {
            self.end_batch(peer, kind);
        }
        pushed
    }

    /// Sends as much of `payload` as there is room for, and returns how much.
    pub(crate) fn stream(&mut self, to: Rank, kind: u16, payload: &[u8]) -> usize {
        let peer = self.connect(to);
        let mut done = 0;
        while done < payload.len()
            && let Some(len) = self.engine.push_part(peer, kind, &[], payload[done..].into())
        {
            done += len;
            if self.engine.has_burst(peer) {
                self.engine.flush_bursts(&mut self.socket, self.now, peer);
            }
        }
        if done > 0 {
            self.end_batch(peer, kind);
        }
        done
    }

    /// Queries are no part of the engine, so one that comes back is counted here, as the UDP path counts a stray one.
    pub(crate) fn receive(
        &mut self,
        from: Rank,
        arrival: Arrival,
        bytes: &[u8],
        deliver: impl FnMut(Rank, RawFrame<'_>),
    ) {
        let sink = &mut Deliver { deliver };
        if self
            .engine
            .receive(&mut self.socket, self.now, from, arrival, bytes, &mut self.directory, sink)
            .is_some()
        {
            self.engine.count_dropped(from, bytes, &self.directory);
        }
    }

    /// Takes the ICMP error for a datagram to `rank`.
    pub(crate) fn port_unreachable(&mut self, rank: Rank) {
        if let Some(peer) = self.directory.find_id(ENDPOINT, id_of(rank)) {
            self.engine.port_unreachable(peer, rank);
        }
    }

    fn waver(&mut self) {
        let Some(random) = &mut self.wavering else { return };
        if random.u8(..20) == 0 {
            self.socket.long_mtu = if random.bool() { LONG_MTU } else { 0 };
        }
        let peer = random.usize(..200);
        if let Some(address) = self.engine.address(peer) {
            let mtu = random.usize(300..=self.socket.mtu);
            self.engine.move_to(&mut self.socket, self.now, peer, address, mtu, &mut self.directory);
        }
    }

    pub(crate) fn tick(&mut self, elapsed: Duration) {
        self.engine.tick(&mut self.socket, self.now, elapsed, &mut self.directory);
    }

    pub(crate) fn advance(&mut self) {
        self.waver();
        self.engine.advance(&mut self.socket, self.now, &mut self.directory);
    }

    pub(crate) fn say_goodbye(&mut self) {
        self.engine.say_goodbye(self.now, ENDPOINT, Goodbyes::OnceAcknowledged, &mut self.directory);
    }

    pub(crate) fn counts(&self) -> Counts {
        self.engine.counts(ENDPOINT, &self.directory)[Carrier::Basic]
    }

    /// Removes one of the sessions that are over.
    pub(crate) fn take_ended(&mut self) -> Option<EndedSession> {
        let FailedSession { peer, record, failure } = self.directory.take_failed()?;
        let was_acknowledged = self.engine.sent(peer) == self.engine.remove(peer);
        Some(EndedSession { peer: rank_of(record.key), failure, was_acknowledged })
    }
}
