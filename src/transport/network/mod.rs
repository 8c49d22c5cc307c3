//! The paths between hosts: a clock, a socket and a UD queue pair around the datagram protocol.

mod hosts;
mod queries;
mod reading;
mod snapshot;
mod wires;

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use crate::error::{Doing, Result};
use crate::progress::HelperHandle;
use crate::settings::{Paths, Settings};
use crate::sys::process::{host_name, random_word};
use crate::sys::span::Span;
use crate::sys::verbs::{Costs, DatagramReceiver};

use super::datagram::packet::Introduction;
use super::datagram::{ByCarrier, Carrier, Config, Engine, MICROSECOND, MILLISECOND, Time};
use super::directory::Directory;
use super::frame::{Peer, SequenceNumber};
use super::name::Name;
use super::secret::Secret;
use super::udp::{self, Interfaces};
use super::verbs::{Link, Verbs};
pub use hosts::Caller;
use hosts::{Host, HostKey};
pub use queries::Found;
use queries::Query;
use reading::Pace;
use wires::{Address, Wires};

/// Later timers are left to the helper's tick.
const HURRY_HORIZON: Time = 16 * MILLISECOND;

/// Sends that are further apart come from an application that computes between them, and are not held back.
const SEND_GAP: Time = 10 * MICROSECOND;

pub struct Network {
    pub engine: Engine<Wires>,
    wires: Wires,
    ud_receiver: Option<DatagramReceiver>,
    interfaces: Interfaces,
    hosts: HashMap<HostKey, Host>,
    queries: HashMap<Peer, Query>,
    pub found: Vec<Found>,
    pub callers: Vec<Caller>,
    buffer: Box<[u8]>,
    /// When the last send ended.
    last_send: Time,
    pace: Pace,
    watch: Arc<HelperHandle>,
}

impl Network {
    /// Opens what the settings allow and the host has, and completes `name` with it. The socket is at `address` if
    /// the application has chosen one.
    pub fn open(
        name: Name,
        address: Option<SocketAddr>,
        secret: Secret,
        settings: &Settings,
        watch: Arc<HelperHandle>,
    ) -> Result<Self> {
        let interfaces = Interfaces::survey(&settings.interfaces)?;
        let open_verbs = || Verbs::open(&settings.verbs, interfaces.networks(), &watch);
        let (verbs, ud_receiver) = settings.paths.contains(Paths::VERBS).then(open_verbs).flatten().unzip();
        let name = verbs
            .as_ref()
            .map_or(name, |verbs| name.with_queue(verbs.address(), verbs.place.port.needs_gids));
        // A socket address needs the socket for its queries, even if that may carry nothing else.
        let needs_socket = settings.paths.contains(Paths::UDP) || address.is_some();
        let (udp, name) = match needs_socket.then(|| udp::open(name, address, &interfaces, settings)) {
            Some(Ok((udp, listening))) => (Some(udp), listening),
            // A chosen address or port that cannot be had is the user's to correct.
            Some(Err(error)) if udp::is_refused(&error) && address.is_none() && settings.ports.is_none() => {
                crate::warn_once!("process {} cannot use UDP: {error}", std::process::id());
                (None, name.without(Paths::UDP))
            }
            Some(Err(error)) => return Err(error),
            None => (None, name),
        };
        let mut receive_capacity = ByCarrier([0, verbs.as_ref().map_or(0, |verbs| verbs.receive_capacity)]);
        for socket in udp.iter().flat_map(|udp| udp.sockets()) {
            // The kernel charges a full datagram of 1,500 bytes as 2,304, and acknowledgements need room too.
            receive_capacity[Carrier::Udp] = socket.receive_buffer() / 2;
            watch.observe_once(socket, true);
        }
        let config = Config {
            introduction: Introduction::new(name, std::process::id(), &host_name()),
            secret,
            receive_capacity,
            checked: settings.verify,
            first_position: |random| random.u64(..),
        };
        Ok(Self {
            engine: Engine::new(config, random_word().doing("draw a random number")?),
            wires: Wires { udp, verbs, news: Vec::new() },
            ud_receiver,
            interfaces,
            hosts: HashMap::new(),
            queries: HashMap::new(),
            found: Vec::new(),
            callers: Vec::new(),
            buffer: vec![0; 64 << 10].into(),
            last_send: 0,
            pace: Pace::default(),
            watch,
        })
    }

    pub fn name(&self) -> &Name {
        &self.engine.config.introduction.name
    }

    fn now(&self) -> Time {
        self.watch.alarm.now()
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
        self.flush_bursts(peer);
        Some(len)
    }

    fn flush_bursts(&mut self, peer: Peer) {
        if self.engine.has_burst(peer) {
            let now = self.now();
            self.note_sending(now, peer);
            self.engine.flush_bursts(&mut self.wires, now, peer);
            self.last_send = self.now();
        }
    }

    pub fn settle(&mut self, peer: Peer, kind: u16) {
        let now = self.now();
        if now - std::mem::replace(&mut self.last_send, now) > SEND_GAP {
            self.engine.note_pause();
        }
        if self.engine.settle(peer, kind) {
            self.flush_at(now, peer);
        } else {
            self.flush_bursts(peer);
        }
        self.watch.alarm.set(self.last_send);
    }

    pub fn flush(&mut self, peer: Peer) {
        self.flush_at(self.now(), peer);
        self.watch.alarm.set(self.last_send);
    }

    pub fn resume_run(&mut self, peer: Peer) {
        if self.engine.address(peer).is_some() {
            self.engine.resume_run(peer);
            self.last_send = self.now();
            self.watch.alarm.set(self.last_send);
        }
    }

    fn flush_at(&mut self, now: Time, peer: Peer) {
        self.note_sending(now, peer);
        self.engine.flush(&mut self.wires, now, peer);
        self.last_send = self.now();
    }

    fn note_sending(&mut self, now: Time, peer: Peer) {
        if let Some(Address::Udp(_)) = self.engine.address(peer) {
            self.pace.last_traffic = now;
        }
    }

    /// Without peers it is left to the helper.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.engine.has_peers() || !self.queries.is_empty()
    }

    #[inline]
    fn uses(&self, carrier: Carrier) -> bool {
        self.engine.uses(carrier) || !self.queries.is_empty()
    }

    fn advance(&mut self, now: Time, directory: &mut Directory) {
        self.engine.advance(&mut self.wires, now, directory);
        if !self.wires.news.is_empty() {
            self.take_news(directory);
        }
        let deadline = if self.queries.is_empty() {
            self.engine.deadline()
        } else {
            self.engine.deadline().min(self.ask(now))
        };
        if deadline < now + HURRY_HORIZON {
            self.watch.alarm.put_off(now);
        }
    }

    pub fn tick(&mut self, elapsed: Duration, directory: &mut Directory) {
        self.engine.tick(self.now(), elapsed, directory);
        self.check_queries(elapsed, directory);
    }

    /// As [`Engine::part`], sending the goodbyes at once.
    pub fn part(&mut self, all: bool, directory: &mut Directory) {
        let now = self.now();
        self.engine.part(now, all);
        self.advance(now, directory);
    }

    /// As [`Engine::remove`].
    pub fn remove(&mut self, peer: Peer) -> Option<SequenceNumber> {
        self.queries.remove(&peer);
        self.engine.remove(peer)
    }

    /// As [`Link::open`]. `None` too if the peer is not on verbs.
    pub fn open_link<T>(&self, peer: Peer, described: impl Display) -> Option<Link<T>> {
        let Address::Ud(address) = self.engine.address(peer)? else { return None };
        Link::open(&self.wires.verbs.as_ref()?.place, address, described)
    }

    pub fn verbs_gigabits(&self) -> Option<u32> {
        self.wires.verbs.as_ref().map(|verbs| verbs.place.port.gigabits)
    }

    pub fn verbs_costs(&self) -> Option<&Costs> {
        self.wires.verbs.as_ref().map(|verbs| &verbs.place.adapter.costs)
    }
}
