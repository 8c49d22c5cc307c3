//! Opening, accepting and reading the [TCP connections](crate::transport::tcp) that carry bulk data on a clear link.

use crate::settings::Shortcut;
use crate::sys::tcp::{Connection, TcpPort};
use crate::transport::datagram::packet::{Header, Kind};
use crate::transport::datagram::{CircuitWish, MICROSECOND, Time};
use crate::transport::directory::Directory;
use crate::transport::frame::{Peer, Sink};
use crate::transport::tcp::Greeting;

use super::{Address, Network};

/// For this long after their last data every poll reads the circuits. After that they are read this often, so that
/// short messages do not pay for them.
const BUSY_TIME: Time = 500 * MICROSECOND;
const IDLE_INTERVAL: Time = 5 * MICROSECOND;

/// When the circuits were last read, and when they last had data.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CircuitPace {
    pub last_read: Time,
    last_traffic: Time,
}

impl Network {
    pub(super) fn on_circuit_wish(&mut self, peer: Peer, wish: CircuitWish, directory: &Directory) {
        let (CircuitWish::Open, Some(Address::Udp(socket)), Some((own, theirs)), Some(udp)) =
            (wish, self.engine.address(peer), self.engine.ids(peer), &mut self.wires.udp)
        else {
            return self.wires.outlets.close(peer);
        };
        let connect = || {
            let mut to = socket;
            to.set_port(directory[peer].witness_port()?);
            Connection::begin(udp.bound_source(socket), udp.contested_interface(socket), to, udp.dscp()).ok()
        };
        if self.wires.outlets.open(peer, Greeting { to: theirs.into(), from: own.into() }, connect) {
            let note = Header::new(Kind::Note, own, theirs);
            self.engine.config.send(&mut self.wires, Address::Udp(socket), note, &[]);
        }
    }

    /// Empties the witness port's queue. Connections from strangers are closed, since they would leave no room for knocks.
    pub(super) fn accept_circuits(&mut self, directory: &Directory) {
        let session = |Greeting { to, from }: Greeting| {
            let peer = directory.find_id(directory.endpoint_with_id(to.get())?.index, from.get())?;
            (self.engine.is_open(peer) && self.wires.tcp != Shortcut::Off).then_some(peer)
        };
        let was_watched = self.inlets.readiness().is_some();
        for connection in self.witness_ports.iter().flat_map(TcpPort::accept) {
            _ = self.inlets.admit(connection, session);
        }
        if let Some(readiness) = self.inlets.readiness().filter(|_| !was_watched) {
            self.helper.add_oneshot(readiness);
        }
    }

    #[inline]
    pub(super) fn are_circuits_due(&self, now: Time) -> bool {
        let CircuitPace { last_read, last_traffic } = self.circuit_pace;
        self.inlets.readiness().is_some()
            && (now - last_traffic < BUSY_TIME || now - last_read >= IDLE_INTERVAL)
    }

    /// It keeps `now` up to date.
    #[inline(never)]
    pub(super) fn read_circuits(
        &mut self,
        now: &mut Time,
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> bool {
        let Self { engine, wires, .. } = self;
        let any = self.inlets.read(&mut self.buffer, |peer, header, body| {
            engine.receive_by_circuit(wires, *now, peer, header, body, directory, sink)
        });
        if any {
            *now = self.now();
            self.circuit_pace.last_traffic = *now;
        }
        self.circuit_pace.last_read = *now;
        any
    }

    /// Goes on with the packets that TCP has taken only part of, and tells the engine what has become of its circuits.
    #[cold]
    pub(super) fn follow_outlets(&mut self) {
        self.wires.outlets.send_tails();
        for (peer, news) in self.wires.outlets.news.drain(..) {
            self.engine.note_circuit(peer, news);
        }
    }
}
