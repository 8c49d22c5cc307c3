//! The paths between hosts: a clock, a socket and the rails around the datagram protocol.

mod circuits;
mod crowding;
mod events;
mod hosts;
mod queries;
mod reading;
mod routing;
mod search;
mod survey;
mod wires;
mod witness;

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use crate::bulk::RdmaPool;
use crate::error::{Doing, Result};
use crate::progress::{HelperHandle, Urgency};
use crate::settings::{CongestionSignals, Paths, Settings};
use crate::sys::interface_watch::InterfaceWatch;
use crate::sys::process::{host_name, random_word};
use crate::sys::span::Span;
use crate::sys::tcp::TcpPort;
use crate::sys::verbs::Costs;

use super::Identity;
use super::datagram::packet::Position;
use super::datagram::{
    ByCarrier, Capacity, Carrier, Config, DatagramEngine, Goodbyes, MICROSECOND, MILLISECOND, Time,
};
use super::directory::{Directory, Process};
use super::frame::{EndpointIndex, Peer, SequenceNumber};
use super::name::Name;
use super::tcp::{Inlets, Outlets};
use super::udp::{self, Interfaces};
use super::verbs::{SessionIds, Verbs, native_provider_notice};
use circuits::CircuitPace;
use crowding::Crowding;
pub(super) use events::Caller;
use hosts::{HostKey, KnownHost, Reach};
pub(super) use queries::Found;
use queries::Query;
use reading::{Pace, STAMPS_WORTH_IT, WallClock};
use routing::Routes;
use wires::{Address, Wires};
pub(super) use wires::{UDP, VERBS};
use witness::Witnesses;

/// The helper thread is woken for timers that are due within this time. Later ones are left to its tick.
const WAKE_HORIZON: Time = 16 * MILLISECOND;

/// Sends that are further apart come from an application that computes between them, and are not held back.
const SEND_GAP: Time = 10 * MICROSECOND;

/// A change of this host's addresses is announced at so many ticks, since a route may follow a moment later.
const ANNOUNCEMENTS: u8 = 5;

/// The UDP and verbs paths of a transport, which its endpoints share. It gives the datagram [`DatagramEngine`] its clock and
/// its I/O, and chooses the addresses that first contact tries.
///
/// [`Self::dial`] begins a first contact, and [`Self::query`] one with a bare socket address. [`Self::poll`] and
/// [`Self::service`] read what has come, after which the owner must empty [`Self::found`] and [`Self::callers`]. The
/// calls that take a session do nothing for one that is not on the network.
pub(super) struct Network {
    pub engine: DatagramEngine<Wires>,
    pub rdma: RdmaPool,
    wires: Wires,
    /// It is opened with the first session by UDP.
    interface_watch: Option<InterfaceWatch>,
    /// So many more ticks tell all peers of a change of address.
    announcements_left: u8,
    /// Peers knock here to learn whether this process lives, and open circuits.
    witness_ports: Vec<TcpPort>,
    witnesses: Witnesses,
    inlets: Inlets,
    circuit_pace: CircuitPace,
    /// The answer to a search must quote this random value.
    search_token: Position,
    ticks: u32,
    hosts: HashMap<HostKey, KnownHost>,
    /// New peers on verbs, with how many more ticks may say hello to each by UDP.
    greetings: Vec<(Peer, u8)>,
    /// It holds the ids of the remote ports that the first rail does not reach.
    reach: HashMap<u64, Reach>,
    /// These are the routes to each peer that offers verbs, by its index.
    routes: Vec<Option<Box<Routes>>>,
    /// The user is told this at the first contact.
    notice: Option<String>,
    queries: HashMap<Peer, Query>,
    pub found: Vec<Found>,
    pub callers: Vec<Caller>,
    /// The sockets are read into this.
    buffer: Box<[u8]>,
    /// When the last send ended.
    last_send: Time,
    /// Until then a transfer may be under way. Polls put off the alarm for its sake too, since it may have no timer.
    transfer_until: Time,
    crowding: Crowding,
    pace: Pace,
    wall_clock: WallClock,
    helper: Arc<HelperHandle>,
}

impl Network {
    /// Opens what the settings allow and the host has, and completes `name` with it. The socket is at the address
    /// in `identity`, if there is one.
    pub(super) fn open(
        name: &mut Name,
        identity: Identity,
        settings: &Settings,
        helper: Arc<HelperHandle>,
    ) -> Result<Self> {
        let Identity { address, dscp, verbs_dscp, .. } = identity;
        let interfaces = Interfaces::list(&settings.interfaces)?;
        let mut receive_capacity = ByCarrier::from_fn(|_| Capacity::Bytes(0));
        let mut wires = Wires {
            udp: None,
            verbs: None,
            outlets: Outlets::default(),
            tcp: settings.tcp,
            interfaces,
            name: *name,
            heeds_delay: settings.congestion == CongestionSignals::Delay,
            helper: helper.clone(),
            events: Vec::new(),
        };
        if settings.paths.contains(Paths::VERBS)
            && let Some(verbs) = Verbs::open(settings, wires.interfaces.networks(), verbs_dscp, &helper)
            && let Some(first) = verbs.rail(0)
        {
            *name = name.with_queue(first.address());
            if first.port.needs_gids {
                *name = name.needing_gids();
            }
            // The other half is for probes, and for the peers that may begin to send.
            let receives = verbs.rails().map(|rail| rail.receives).min().unwrap_or(0);
            receive_capacity[VERBS] = Capacity::Slots(receives / 2);
            wires.verbs = Some(verbs);
        }
        // A socket address needs the socket for its queries, even if that may carry nothing else.
        if settings.paths.contains(Paths::UDP) || address.is_some() {
            match udp::open(name, address, &wires.interfaces, settings) {
                Ok(udp) => wires.udp = Some(udp),
                // A chosen address or port that cannot be had is the user's to correct.
                Err(error) if udp::is_refused(&error) && address.is_none() && settings.ports.is_none() => {
                    crate::warn_once!("process {} cannot use UDP: {error}", std::process::id());
                    *name = name.without(Paths::UDP);
                }
                Err(error) => return Err(error),
            }
        }
        if let (Some(udp), Some(dscp)) = (&mut wires.udp, dscp) {
            udp.set_dscp(dscp).doing("give a UDP socket the traffic class that was asked for")?;
        }
        for socket in wires.udp.iter().flat_map(|udp| udp.sockets()) {
            // The kernel charges a full datagram of 1,500 bytes as 2,304, and acknowledgements need room too.
            receive_capacity[UDP] = Capacity::Bytes(socket.receive_buffer() / 2);
            helper.add_oneshot(socket);
        }
        wires.name = *name;
        // Without it, a death shows by ICMP alone.
        let (witness_ports, witness_port) =
            wires.udp.as_ref().and_then(|udp| udp::open_witness_port(udp, settings).ok()).unwrap_or_default();
        let config = Config {
            process: Process { pid: std::process::id(), host: host_name().into(), witness_port },
            receive_capacity,
            arena: wires.verbs.as_ref().and_then(Verbs::arena),
            checked: settings.verify,
            first_position: |random| random.u64(..),
        };
        let mut wall_clock = WallClock::default();
        wall_clock.compare(|| helper.alarm.now());
        let draw = || random_word().doing("draw a random number");
        Ok(Self {
            engine: DatagramEngine::new(config, draw()?),
            rdma: RdmaPool::new(settings.verbs.rc_limit),
            notice: native_provider_notice(wires.verbs.as_ref(), settings),
            wires,
            interface_watch: None,
            announcements_left: 0,
            witness_ports,
            witnesses: Witnesses::default(),
            inlets: Inlets::default(),
            circuit_pace: CircuitPace::default(),
            search_token: Position::of(draw()?),
            ticks: 0,
            hosts: HashMap::new(),
            greetings: Vec::new(),
            reach: HashMap::new(),
            routes: Vec::new(),
            queries: HashMap::new(),
            found: Vec::new(),
            callers: Vec::new(),
            buffer: vec![0; 64 << 10].into(),
            last_send: 0,
            transfer_until: 0,
            crowding: Crowding::default(),
            pace: Pace::default(),
            wall_clock,
            helper,
        })
    }

    fn now(&self) -> Time {
        self.helper.alarm.now()
    }

    pub(super) fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        let pushed = self.engine.push(peer, kind, words, payload);
        if pushed {
            self.end_batch(peer, kind);
        }
        pushed
    }

    pub(super) fn stream(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: Span<'_>,
    ) -> Option<usize> {
        let len = self.engine.push_part(peer, kind, words, payload)?;
        self.flush_bursts(peer);
        Some(len)
    }

    fn flush_bursts(&mut self, peer: Peer) {
        if self.engine.has_burst(peer) {
            let now = self.now();
            self.note_sending(now, peer);
            if let Some(Address::Udp(_)) = self.engine.address(peer) {
                self.want_stamps(STAMPS_WORTH_IT);
            }
            self.last_send = self.engine.flush_bursts(&mut self.wires, now, peer);
        }
    }

    /// Notes a send, and returns whether a pause came before it.
    fn ends_pause(&mut self, now: Time) -> bool {
        now - std::mem::replace(&mut self.last_send, now) > SEND_GAP
    }

    pub(super) fn continues_run(&mut self) -> bool {
        let now = self.now();
        self.note_transfer_at(now);
        !self.ends_pause(now)
    }

    /// Says that a transfer has further steps to take, for which the helper thread must be at hand.
    pub(super) fn note_transfer(&mut self) {
        self.note_transfer_at(self.now());
    }

    fn note_transfer_at(&mut self, now: Time) {
        self.helper.alarm.set(now, Urgency::Transfer);
        self.transfer_until = now + WAKE_HORIZON;
    }

    /// Whether this process must often wait for a core.
    pub(super) fn is_crowded(&self) -> bool {
        self.crowding.is_crowded && self.is_in_use()
    }

    fn timer_urgency(&self) -> Urgency {
        if self.is_crowded() { Urgency::SlowTimer } else { Urgency::Timer }
    }

    fn set_alarm_after_send(&mut self, peer: Peer) {
        if self.engine.has_unsent(peer) || self.wires.outlets.has_errands() {
            self.note_transfer_at(self.last_send);
        } else {
            self.helper.alarm.set(self.last_send, self.timer_urgency());
        }
    }

    pub(super) fn end_batch(&mut self, peer: Peer, kind: u16) {
        let now = self.now();
        if self.ends_pause(now) {
            self.engine.note_pause();
        }
        if self.engine.end_batch(peer, kind) {
            self.flush_at(now, peer);
        } else {
            self.flush_bursts(peer);
        }
        self.set_alarm_after_send(peer);
    }

    pub(super) fn flush(&mut self, peer: Peer) {
        self.flush_at(self.now(), peer);
        self.set_alarm_after_send(peer);
    }

    pub(super) fn resume_run(&mut self, peer: Peer) {
        if self.engine.address(peer).is_some() {
            self.engine.resume_run(peer);
            self.last_send = self.now();
            self.set_alarm_after_send(peer);
        }
    }

    fn flush_at(&mut self, now: Time, peer: Peer) {
        self.note_sending(now, peer);
        self.last_send = self.engine.flush(&mut self.wires, now, peer);
    }

    fn note_sending(&mut self, now: Time, peer: Peer) {
        if let Some(Address::Udp(_)) = self.engine.address(peer) {
            self.pace.last_traffic = now;
            self.pace.bulk_bytes = 0;
        }
    }

    /// Whether polls should read the network. Without peers that is left to the helper thread.
    #[inline(always)]
    pub(super) fn is_in_use(&self) -> bool {
        self.engine.has_peers() || !self.queries.is_empty()
    }

    #[inline]
    fn uses(&self, carrier: Carrier) -> bool {
        self.engine.uses(carrier) || !self.queries.is_empty()
    }

    fn advance(&mut self, now: Time, directory: &mut Directory) {
        if self.wires.outlets.has_errands() {
            self.follow_outlets();
        }
        self.engine.advance(&mut self.wires, now, directory);
        if !self.wires.events.is_empty() {
            self.handle_events(directory);
        }
        if self.wires.outlets.has_errands() {
            self.note_transfer_at(now);
        }
        let deadline = if self.queries.is_empty() {
            self.engine.deadline()
        } else {
            self.engine.deadline().min(self.send_queries(now, directory))
        };
        if now < self.transfer_until {
            self.helper.alarm.put_off(now, Urgency::Transfer);
        } else if deadline < now + WAKE_HORIZON + 2 * self.engine.ack_delay() {
            self.helper.alarm.put_off(now, self.timer_urgency());
        }
    }

    pub(super) fn tick(&mut self, elapsed: Duration, directory: &mut Directory) {
        let now = self.now();
        self.ticks = self.ticks.wrapping_add(1);
        if self.is_in_use() {
            self.crowding.tick(elapsed);
        }
        self.follow_interfaces();
        self.engine.tick(&mut self.wires, now, elapsed, directory);
        self.wires.udp.iter_mut().for_each(|udp| udp.tick());
        self.wires.outlets.tick();
        self.inlets.tick();
        self.tick_witnesses(directory);
        self.search_for_unanswered(directory);
        self.tick_queries(elapsed, directory);
        self.rdma.tick();
        if let Some(verbs) = &mut self.wires.verbs {
            if let reopened @ [_, ..] = &verbs.tick(&mut self.rdma)[..] {
                self.on_rails_changed(reopened);
            }
            self.widen_first_contacts(directory);
            self.tick_routes(directory);
            self.repeat_greetings(directory);
        }
    }

    /// Notices the links and addresses that have come or gone.
    fn follow_interfaces(&mut self) {
        if self.interface_watch.as_ref().is_some_and(InterfaceWatch::take_news)
            && self.wires.interfaces.refresh()
        {
            self.announcements_left = ANNOUNCEMENTS;
        }
        if self.announcements_left > 0 {
            self.announcements_left -= 1;
            self.engine.announce(&mut self.wires);
        }
    }

    /// Starts goodbyes as [`DatagramEngine::say_goodbye`] does, and sends them at once.
    pub(super) fn say_goodbye(
        &mut self,
        endpoint: EndpointIndex,
        to_whom: Goodbyes,
        directory: &mut Directory,
    ) {
        let now = self.now();
        self.engine.say_goodbye(now, endpoint, to_whom, directory);
        self.advance(now, directory);
    }

    pub(super) fn say_goodbye_to(&mut self, peer: Peer, directory: &mut Directory) {
        let now = self.now();
        self.engine.say_goodbye_to(now, peer);
        self.advance(now, directory);
    }

    /// Forgets an endpoint whose sessions have been removed. It must still be in the directory.
    pub(super) fn remove_endpoint(&mut self, endpoint: EndpointIndex, directory: &Directory) {
        if directory.is_lead(endpoint) {
            self.engine.restart_shared_counts();
        }
        self.rdma.remove_endpoint(endpoint);
        if let Some(verbs) = self.wires.verbs.as_ref().filter(|_| directory.is_lead(endpoint)) {
            verbs.costs().for_each(Costs::restart);
        }
    }

    /// Forgets a session as [`DatagramEngine::remove`] does, or a query.
    pub(super) fn remove(&mut self, peer: Peer) -> Option<SequenceNumber> {
        self.queries.remove(&peer);
        self.witnesses.forget(peer);
        self.wires.outlets.close(peer);
        self.inlets.close(peer);
        if self.routes.get_mut(peer).and_then(Option::take).is_some()
            && let Some((verbs, (own, theirs))) = self.wires.verbs.as_mut().zip(self.engine.ids(peer))
        {
            verbs.forget_session(SessionIds { own, theirs });
        }
        self.engine.remove(peer)
    }

    pub(super) fn verbs_gigabits(&self) -> Option<u32> {
        self.wires.verbs.as_ref().map(|verbs| verbs.port(0).gigabits)
    }

    /// Returns what an endpoint has asked of the adapter. The lead endpoint's costs include those of datagrams.
    pub(super) fn verbs_costs(&self, endpoint: EndpointIndex, directory: &Directory) -> Costs {
        let costs = self.rdma.costs(endpoint);
        let Some(verbs) = &self.wires.verbs else { return costs };
        if directory.is_lead(endpoint) {
            verbs.costs().for_each(|part| costs.include(part));
        }
        costs
    }
}
