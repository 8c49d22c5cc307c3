//! One open port: its UD queue pair, its circuits and its address handles, and how it is kept working.

use std::io;
use std::sync::Arc;

use zerocopy::IntoBytes;

use crate::bulk::{Ends, RailRoute, RdmaPool};
use crate::sys::verbs::{
    self, Adapter, Arena, Circuit, DatagramReceiver, DatagramSender, Event, Gid, Membership, PinnedArena,
    Route, Source, VerbsPort,
};
use crate::transport::datagram::packet::{Header, Kind, Packet};
use crate::transport::name::UdAddress;
use crate::warn_once;

use super::choice::{Partition, choose_partition, find_gid_again};
use super::circuits::{Circuits, Outgoing, SessionIds};
use super::handles::{Handle, Handles};
use super::listing::{ListedRail, port_id};
use super::opening::Setup;

/// A shorter body costs less to copy than to describe to the adapter.
const LEAST_SENT_IN_PLACE: usize = 256;
/// This is DSCP 26 with ECN, which lossless RoCE networks are most often set up for, and which UCX takes too.
const ROCE_TRAFFIC_CLASS: u8 = 106;
const MEANWHILE: &str =
    "Traffic takes another rail or UDP if it can, and otherwise waits up to FI_RSFAB_PEER_TIMEOUT";

/// What [`Rail::service`] has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Checkup {
    Unchanged,
    /// The rail has gone down or come up, or its RC queue pairs no longer fit the port.
    Changed,
    /// It must be closed. Opening it again may work.
    BeyondRepair,
}

/// The transport's arena, which a rail registers when it first has use for it.
enum RailArena {
    Unpinned(Arc<Arena>),
    Pinned(Arc<PinnedArena>),
    None,
}

impl RailArena {
    /// Returns it if `bytes` may lie there.
    #[inline]
    fn pinned(&mut self, adapter: &Arc<Adapter>, bytes: &[u8]) -> Option<&Arc<PinnedArena>> {
        if let Self::Unpinned(arena) = self
            && arena.contains(bytes)
        {
            let pinned = PinnedArena::new(adapter, arena.clone());
            let pinned = pinned.inspect_err(|error| log::info!("datagrams are copied once more: {error}"));
            *self = pinned.map_or(Self::None, |pinned| Self::Pinned(Arc::new(pinned)));
        }
        if let Self::Pinned(pinned) = self { Some(pinned) } else { None }
    }
}

/// The local end of routes: one port of one adapter, with the GID and the partition in use.
///
/// The fields are dropped in this order, so that no queue pair outlasts what its requests name.
pub(crate) struct Rail {
    /// The network takes it out while it reads, so that the engine can send while it handles a datagram.
    pub receiver: Option<Box<DatagramReceiver>>,
    circuits: Circuits,
    sender: DatagramSender,
    handles: Handles,
    arena: RailArena,
    adapter: Arc<Adapter>,
    pub port: VerbsPort,
    pub(super) gid: Gid,
    partition: Partition,
    service_level: u8,
    traffic_class: u8,
    is_down: bool,
    needs_checkup: bool,
    /// So many datagrams can wait in its receive queue.
    pub receives: usize,
}

fn traffic_class(port: &VerbsPort, gid: Gid, setup: &Setup) -> u8 {
    let usual = if gid.is_roce_v2 { port.traffic_class.unwrap_or(ROCE_TRAFFIC_CLASS) } else { 0 };
    setup.settings.traffic_class.unwrap_or(setup.dscp.map_or(usual, |dscp| dscp.with_ecn_of(usual)))
}

/// Returns a port and the GID that was in use on it, as they are among `ports`. It fails if they cannot be used.
fn find_again(ports: Vec<VerbsPort>, port: &VerbsPort, gid: Gid) -> io::Result<(VerbsPort, Gid)> {
    let port = ports.into_iter().find(|found| found.number == port.number && found.is_active);
    let port = port.ok_or_else(|| io::Error::other("it is not active"))?;
    let gid = find_gid_again(&port, gid).ok_or_else(|| io::Error::other("it has lost its address"))?;
    Ok((port, gid))
}

impl Rail {
    /// `others` are the addresses of the transport's other rails.
    pub(super) fn open(
        port: &VerbsPort,
        gid: Gid,
        others: &[UdAddress],
        setup: &Setup,
    ) -> io::Result<Box<Self>> {
        let settings = &setup.settings;
        let adapter = Adapter::open(&port.device)?;
        let Some(partition) = choose_partition(adapter.partition_keys(port.number)?, settings.partition)
        else {
            let keys: Vec<u16> = adapter.partition_keys(port.number)?.filter(|&key| key << 1 != 0).collect();
            return Err(io::Error::other(format!("FI_RSFAB_PKEY is not among its partitions {keys:04x?}")));
        };
        let config = setup.datagram_config(&adapter, port, gid)?;
        // Two fabrics can give a host the same LID. Only the queue pair's number then tells peers which rail they reach.
        let namesakes = others.iter().filter(|other| !port.is_ethernet && other.lid == port.lid);
        let taken: Vec<u32> = namesakes.map(|other| other.queue).collect();
        let (sender, receiver) = verbs::open_datagrams(&adapter, config, partition.index, &taken)?;
        setup.helper.add_descriptor(adapter.events());
        setup.helper.add_oneshot(adapter.notifications());
        receiver.arm();
        log::info!(
            "verbs on {port}, GID {} ({}), MTU {}, {} receives",
            gid.index,
            gid.value,
            port.mtu,
            config.receives
        );
        Ok(Box::new(Self {
            receiver: Some(Box::new(receiver)),
            circuits: Circuits::new(if config.circuit_receives > 0 { settings.rc_limit } else { 0 }),
            sender,
            handles: Handles::new(adapter.clone()),
            arena: setup.arena.clone().map_or(RailArena::None, RailArena::Unpinned),
            adapter,
            port: port.clone(),
            gid,
            partition,
            service_level: settings.service_level,
            traffic_class: traffic_class(port, gid, setup),
            is_down: false,
            needs_checkup: false,
            receives: config.receives,
        }))
    }

    /// Opens a port that may have changed since it was described.
    pub(super) fn open_again(
        port: &VerbsPort,
        gid: Gid,
        others: &[UdAddress],
        setup: &Setup,
    ) -> io::Result<Box<Self>> {
        let (port, gid) = find_again(verbs::query_ports(&port.device)?, port, gid)?;
        Self::open(&port, gid, others, setup)
    }

    pub(crate) fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }

    pub(crate) fn address(&self) -> UdAddress {
        UdAddress { gid: self.gid.value, lid: self.port.lid, queue: self.sender.queue_number() }
    }

    pub(super) fn port_id(&self) -> u64 {
        port_id(self.gid.value)
    }

    pub(super) fn is_up(&self) -> bool {
        !self.is_down
    }

    pub(super) fn has_rdma(&self, rdma: &RdmaPool) -> bool {
        rdma.connections().flat_map(|(_, ends)| ends).any(|ends| ends.own == self.port_id())
    }

    fn membership(&self) -> Membership {
        Membership { port: self.port.number, partition_index: self.partition.index }
    }

    #[inline]
    fn route(&self, to: UdAddress) -> Route {
        Route {
            port: self.port.number,
            own_gid_index: self.gid.index,
            service_level: self.service_level,
            traffic_class: self.traffic_class,
            lid: to.lid,
            gid: to.gid,
        }
    }

    /// Describes the way to a peer's rail for RDMA. `to` is its address from here.
    pub(crate) fn rdma_route(&self, to: UdAddress, theirs: &ListedRail) -> RailRoute {
        RailRoute {
            adapter: self.adapter.clone(),
            membership: self.membership(),
            route: self.route(to),
            mtu: self.port.mtu,
            longest_transfer: self.port.longest_transfer,
            gigabits: self.port.gigabits,
            ends: Ends { own: self.port_id(), theirs: theirs.port_id() },
        }
    }

    /// Sends as [`Wire::send`](crate::transport::datagram::Wire::send) does. Only the stream goes by a circuit, so that a
    /// hello can show a peer to be there when its circuit is not.
    #[inline]
    pub(super) fn send(&mut self, to: UdAddress, packets: &[Packet<'_>]) -> bool {
        let first = &packets[0];
        let kind = first.header().kind_bits();
        let is_of_stream = kind == Kind::Data as u8 || kind == Kind::Ack as u8;
        let route = self.route(to);
        let arena = if first.body.len() >= LEAST_SENT_IN_PLACE {
            self.arena.pinned(&self.adapter, first.body)
        } else {
            None
        };
        let datagrams = packets.iter().map(|packet| [packet.head(), packet.body]);
        if is_of_stream && let Some(circuit) = self.circuits.ready(to) {
            if circuit.takes([first.head(), first.body], arena) {
                return circuit.send(datagrams, arena);
            }
            self.circuits.pass_over(to);
        }
        if self.is_down || self.sender.has_failed() || first.head().len() + first.body.len() > self.port.mtu {
            return true;
        }
        let has_left = match self.handles.get(route) {
            Handle::Ready(handle) => self.sender.send(handle, to.queue, datagrams, arena),
            Handle::Due { .. } | Handle::Resolving { .. } => false,
            Handle::FailedAt(_) => return true,
        };
        if has_left && kind == Kind::Data as u8 && self.circuits.count_demand(to, packets.len()) {
            self.offer_circuit(to, first.header());
        }
        has_left
    }

    /// Answers as [`Wire::long_mtu`](crate::transport::datagram::Wire::long_mtu) does.
    pub(crate) fn long_mtu(&mut self, to: UdAddress, bytes: &[u8]) -> usize {
        let can_send = self.circuits.ready(to).is_some()
            && self.arena.pinned(&self.adapter, bytes).is_some_and(|arena| arena.contains(bytes));
        if can_send { Circuit::MTU } else { 0 }
    }

    /// Returns the address that a datagram stands to have come from, unless its circuit has ended.
    #[inline]
    pub(crate) fn address_of(&mut self, source: Source) -> Option<UdAddress> {
        match source {
            Source::Queue { gid, lid, queue } => Some(UdAddress { gid, lid, queue }),
            Source::Circuit(number) => self.circuits.source(number),
        }
    }

    #[cold]
    fn offer_circuit(&mut self, to: UdAddress, header: &Header) {
        let membership = self.membership();
        self.circuits.offer(to, header, || self.sender.open_circuit(membership));
        self.send_notes();
    }

    pub(crate) fn on_note(&mut self, from: UdAddress, ids: SessionIds, body: &[u8]) {
        let (membership, route) = (self.membership(), self.route(from));
        let find_route = || self.handles.is_neighbour_known(route).then_some(route);
        self.circuits.on_note(from, ids, body, find_route, || self.sender.open_circuit(membership));
        self.send_notes();
    }

    pub(crate) fn close_circuit(&mut self, to: UdAddress) {
        self.circuits.close_to(to);
        self.send_notes();
    }

    pub(super) fn forget_session(&mut self, ids: SessionIds) {
        self.circuits.forget_session(ids);
    }

    fn send_notes(&mut self) {
        for Outgoing { to, ids, note } in std::mem::take(&mut self.circuits.outgoing) {
            // There are no circuits where datagrams have checksums.
            let is_checked = false;
            self.send(
                to,
                &[Packet::new(Header::new(Kind::Note, ids.own, ids.theirs), note.as_bytes(), is_checked)],
            );
        }
    }

    pub(super) fn tick(&mut self) {
        self.circuits.tick();
        self.send_notes();
    }

    /// Has the next [`Self::service`] ask the adapter about the port.
    pub(super) fn ask_for_checkup(&mut self) {
        self.needs_checkup = true;
    }

    /// Hears of the port's state, and mends the queue pair. What is lost meanwhile is resent as any loss is.
    pub(super) fn service(&mut self, rdma: &mut RdmaPool) -> Checkup {
        let was_down = self.is_down;
        self.adapter.clear_notifications();
        let mut has_stopped = false;
        while let Some(event) = self.adapter.next_event() {
            match event {
                Event::PortDown(port) if port == self.port.number => self.go_down("is down"),
                Event::PortChanged(port) => self.needs_checkup |= port == self.port.number,
                Event::QueuePairFailed(number) if number == self.sender.queue_number() => has_stopped = true,
                Event::QueuePairFailed(number) => {
                    _ = self.circuits.queue_failed(number) || rdma.queue_failed(self.port_id(), number);
                }
                Event::QueueFailed => return self.give_up("has had a queue fail, and is opened again"),
                Event::DeviceFailed => return self.give_up("has failed with its device"),
                Event::PortDown(_) | Event::Other => {}
            }
        }
        self.sender.reap();
        if self.adapter.has_failed() {
            return self.give_up("has had a queue fail, and is opened again");
        }
        let mut checkup =
            if std::mem::take(&mut self.needs_checkup) { self.check_port() } else { Checkup::Unchanged };
        has_stopped |=
            self.sender.has_failed() || self.receiver.as_ref().is_some_and(|receiver| receiver.has_failed);
        if checkup == Checkup::Changed || has_stopped && checkup == Checkup::Unchanged {
            checkup = self.restart(checkup);
        }
        if checkup == Checkup::Unchanged && self.is_down != was_down {
            checkup = Checkup::Changed;
        }
        if checkup == Checkup::Changed {
            self.circuits.close_all();
        }
        self.send_notes();
        checkup
    }

    fn go_down(&mut self, cause: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.is_down, true) {
            warn_once!("RDMA port {} {cause}. {MEANWHILE}. Check the link", self.port);
        }
    }

    fn give_up(&self, cause: &str) -> Checkup {
        warn_once!("RDMA port {} {cause}. {MEANWHILE}. See the kernel's log", self.port);
        Checkup::BeyondRepair
    }

    /// Compares the port with what it was. [`Checkup::Changed`] means that an index has moved.
    fn check_port(&mut self) -> Checkup {
        let ports = self.adapter.query_ports(&self.port.device);
        let (port, gid) = match ports.and_then(|ports| find_again(ports, &self.port, self.gid)) {
            Ok(found) => found,
            Err(error) => {
                self.go_down(format_args!("is down, since {error}"));
                return Checkup::Unchanged;
            }
        };
        let keys = self.adapter.partition_keys(port.number).into_iter().flatten();
        let Some(partition) = choose_partition(keys, Some(self.partition.key)) else {
            self.go_down("is down, since it has lost its partition");
            return Checkup::Unchanged;
        };
        if (port.lid, port.mtu, gid.value) != (self.port.lid, self.port.mtu, self.gid.value) {
            log::info!("{port} has a new address or MTU, and is opened again");
            return Checkup::BeyondRepair;
        }
        self.is_down = false;
        let has_moved = (gid.index, partition.index) != (self.gid.index, self.partition.index);
        self.gid = gid;
        self.partition = partition;
        if has_moved { Checkup::Changed } else { Checkup::Unchanged }
    }

    /// Returns `checkup` if the queue pair could be restarted.
    fn restart(&mut self, checkup: Checkup) -> Checkup {
        let receiver = self.receiver.as_mut().expect("the receiver is out only while it is being read");
        if let Err(error) = verbs::restart_datagrams(&mut self.sender, receiver, self.partition.index) {
            log::info!("the datagram queue of {} cannot be restarted, and is replaced: {error}", self.port);
            return Checkup::BeyondRepair;
        }
        log::info!("restarted the datagram queue of {}", self.port);
        if checkup == Checkup::Changed {
            self.handles = Handles::new(self.adapter.clone());
        }
        checkup
    }
}
