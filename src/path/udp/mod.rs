//! The UDP path: one socket and a clock around the protocol engine.

mod interfaces;
mod queries;
mod wire;

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::error::{Doing, Error, Fault, Result};
use crate::helper::Watch;
use crate::settings::Settings;
use crate::sys::process::host_name;
use crate::sys::span::Span;
use crate::sys::udp::UdpSocket;

use super::datagram::packet::{self, Introduction};
use super::datagram::{Config, Engine, MICROSECOND, MILLISECOND, Time};
use super::directory::Directory;
use super::frame::{Mark, Peer, Sink};
use super::name::Name;
use super::secret::Secret;
use interfaces::Interfaces;
pub use queries::Found;
use queries::Query;
use wire::UdpWire;

/// For this long after traffic every poll reads the socket.
const BUSY_TIME: Time = 200 * MICROSECOND;
/// After that it is read this often, so that an idle socket does not slow shared memory.
const IDLE_INTERVAL: Time = 2 * MICROSECOND;
/// Bounds the time that a flood can take from one poll.
const READS_PER_POLL: usize = 32;
/// Later timers are left to the helper's tick.
const HURRY_HORIZON: Time = 16 * MILLISECOND;

pub struct Udp {
    pub engine: Engine<UdpWire>,
    wire: UdpWire,
    interfaces: Interfaces,
    queries: HashMap<Peer, Query>,
    pub found: Vec<Found>,
    buffer: Box<[u8]>,
    start: Instant,
    last_read: Time,
    last_traffic: Time,
    /// The last read found something.
    streaming: bool,
    watch: Arc<Watch>,
}

impl Udp {
    /// Opens the socket, at `address` if the application has chosen one, and completes `name` with it.
    pub fn open(
        name: Name,
        address: Option<SocketAddr>,
        secret: Secret,
        settings: &Settings,
        watch: Arc<Watch>,
    ) -> Result<Self> {
        let interfaces = Interfaces::survey(&settings.interfaces)?;
        let any: IpAddr = if interfaces.addresses().any(|ip| ip.is_ipv6()) {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let socket = bind(address.unwrap_or((any, 0).into()), settings, name.id())?;
        let port = socket.port().doing("read a socket's port")?;
        let name = match address.map(|address| address.ip()) {
            None => name.listening(port, interfaces.addresses()),
            Some(ip) if ip.is_unspecified() => {
                let loopback =
                    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
                name.at((
                    interfaces.addresses().find(|own| own.is_ipv4() == ip.is_ipv4()).unwrap_or(loopback),
                    port,
                )
                    .into())
            }
            Some(ip) => name.at((ip, port).into()),
        };
        let config = Config {
            introduction: Introduction::new(name, &secret, std::process::id(), &host_name()),
            secret,
            // The kernel charges a full datagram of 1,500 bytes as 2,304, and acknowledgements need room too.
            receive_capacity: socket.receive_buffer().doing("read a socket's buffer size")? / 2,
            checked: settings.verify,
            first_position: |random| random.u64(..),
        };
        watch.observe_once(&socket, true)?;
        Ok(Self {
            engine: Engine::new(config, name.id()),
            wire: UdpWire::new(socket),
            interfaces,
            queries: HashMap::new(),
            found: Vec::new(),
            buffer: vec![0; 64 << 10].into(),
            start: Instant::now(),
            last_read: 0,
            last_traffic: 0,
            streaming: false,
            watch,
        })
    }

    pub fn name(&self) -> &Name {
        &self.engine.config.introduction.name
    }

    fn now(&self) -> Time {
        self.start.elapsed().as_nanos() as Time
    }

    /// `address` is one at which the peer has just answered.
    pub fn dial(&mut self, peer: Peer, address: Option<SocketAddr>, directory: &mut Directory) {
        let name = &directory[peer].name;
        let mut candidates = address.map_or_else(
            || self.interfaces.candidates(name, name.shares_host_with(self.name())),
            |address| vec![address],
        );
        candidates.retain(|&candidate| self.wire.socket.can_reach(candidate));
        if candidates.is_empty() {
            let offered: Vec<String> = name.addresses().map(|address| address.to_string()).collect();
            let cause = format_args!(
                "is on another host, and offers no address that leads there from here: [{}]. Check that both have a \
                 network up, and FI_RSFAB_IFACE",
                offered.join(", ")
            );
            return directory.fail(peer, Fault::Unreachable, cause);
        }
        let now = self.now();
        self.engine.dial(&mut self.wire, now, peer, candidates, directory);
        self.last_traffic = now;
        self.watch.hurry();
    }

    pub fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        let pushed = self.engine.push(peer, kind, words, payload);
        if pushed {
            self.settle(peer, kind);
        }
        pushed
    }

    pub fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        let len = self.engine.push_part(peer, kind, words, payload)?;
        if self.engine.has_burst(peer) {
            self.last_traffic = self.now();
            self.engine.flush_bursts(&mut self.wire, self.last_traffic, peer);
        }
        Some(len)
    }

    pub fn settle(&mut self, peer: Peer, kind: u16) {
        if self.engine.settle(peer, kind) {
            self.flush(peer);
        }
        self.watch.hurry();
    }

    pub fn flush(&mut self, peer: Peer) {
        self.last_traffic = self.now();
        self.engine.flush(&mut self.wire, self.last_traffic, peer);
        self.watch.hurry();
    }

    /// Without peers the socket is left to the helper.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.engine.has_peers() || !self.queries.is_empty()
    }

    /// It reads the clock, since counting polls would make an application that seldom polls wait many of them.
    #[inline(never)]
    pub fn poll(&mut self, directory: &mut Directory, sink: &mut impl Sink) -> bool {
        let now = self.now();
        let is_due = now - self.last_traffic < BUSY_TIME || now - self.last_read >= IDLE_INTERVAL;
        // After a wait the first datagram is most likely the only one, and someone waits for it.
        let most =
            if self.streaming || now - self.last_read > 10 * IDLE_INTERVAL { READS_PER_POLL } else { 1 };
        let any = is_due && self.read(now, most, directory, sink);
        self.advance(now, directory);
        any
    }

    fn read(&mut self, now: Time, most: usize, directory: &mut Directory, sink: &mut impl Sink) -> bool {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut any = false;
        for _ in 0..most {
            match self.wire.socket.receive(&mut buffer) {
                Ok((from, len)) => {
                    any = true;
                    for bytes in packet::split(&buffer[..len]) {
                        if let Some(packet) =
                            self.engine.receive(&mut self.wire, now, (from, bytes), directory, sink)
                        {
                            self.engine.counts.dropped_packets +=
                                u64::from(!self.hear(from, packet, directory));
                        }
                    }
                }
                // Errors only after the datagrams, which may hold the goodbye that explains them.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.read_errors(directory);
                    break;
                }
                Err(_) => self.wire.has_errors = true,
            }
        }
        (self.buffer, self.streaming, self.last_read) = (buffer, any, now);
        if any {
            self.last_traffic = now;
        }
        any
    }

    #[inline]
    fn read_errors(&mut self, directory: &mut Directory) {
        if !std::mem::take(&mut self.wire.has_errors) {
            return;
        }
        let mut quoted = [0; packet::HEADER_LEN];
        while let Ok(error) = self.wire.socket.receive_error(&mut quoted) {
            // Anything but a closed port may pass, like a link that is down, and is left to the timeouts.
            match packet::addressee(&quoted[..error.len]).filter(|_| error.is_port_closed) {
                Some(0) => self.query_refused(error.to, directory),
                Some(id) => self.engine.refused(id, error.to, directory),
                None => {}
            }
        }
    }

    fn advance(&mut self, now: Time, directory: &mut Directory) {
        self.engine.advance(&mut self.wire, now, directory);
        let deadline = if self.queries.is_empty() {
            self.engine.deadline()
        } else {
            self.engine.deadline().min(self.ask(now))
        };
        if deadline < now + HURRY_HORIZON {
            self.watch.hurry();
        }
    }

    pub fn service(&mut self, directory: &mut Directory, sink: &mut impl Sink) {
        let now = self.now();
        self.wire.has_errors = true;
        self.read(now, READS_PER_POLL, directory, sink);
        self.advance(now, directory);
        if !self.is_in_use() {
            self.doze();
        }
    }

    /// Has the next datagram wake the helper.
    pub fn doze(&mut self) {
        // The socket is registered, so this cannot fail; and the tick would make up for it.
        _ = self.watch.observe_once(&self.wire.socket, false);
        self.last_read = 0;
    }

    pub fn tick(&mut self, elapsed: Duration, directory: &mut Directory) {
        self.engine.tick(self.now(), elapsed, directory);
        self.check_queries(elapsed, directory);
    }

    /// As [`Engine::probe`].
    pub fn probe(&mut self, peer: Peer, patience: Duration) -> Option<Duration> {
        self.queries
            .get(&peer)
            .map(|query| query.waited)
            .or_else(|| self.engine.probe(self.now(), peer, patience))
    }

    /// As [`Engine::part`], sending the goodbyes at once.
    pub fn part(&mut self, all: bool, directory: &mut Directory) {
        let now = self.now();
        self.engine.part(now, all);
        self.advance(now, directory);
    }

    /// As [`Engine::remove`].
    pub fn remove(&mut self, peer: Peer) -> Option<Mark> {
        self.queries.remove(&peer);
        self.engine.remove(peer)
    }
}

/// Binds to `address`, or if its port is 0 to a free one that the settings allow.
fn bind(address: SocketAddr, settings: &Settings, seed: u64) -> Result<UdpSocket> {
    let Some(ports) = settings.ports.clone().filter(|_| address.port() == 0) else {
        return UdpSocket::bind(address).map_err(|source| Error::System {
            action: format!("bind a UDP socket to {address}").into(),
            source,
        });
    };
    // From a random start, so that the ranks of a host do not all try the same ports in turn.
    for port in ports.clone().cycle().skip(seed as usize % ports.len()).take(ports.len()) {
        match UdpSocket::bind((address.ip(), port).into()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return bound.doing("bind a UDP socket to a port of FI_RSFAB_PORTS"),
        }
    }
    let action = format!(
        "find a free port in FI_RSFAB_PORTS={}-{}; each endpoint needs one",
        ports.start(),
        ports.end()
    );
    Err(Error::System { action: action.into(), source: rustix::io::Errno::ADDRINUSE.into() })
}
