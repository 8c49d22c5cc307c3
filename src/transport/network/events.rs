//! What the network does with the datagram engine's events.

use std::net::SocketAddr;

use crate::sys::interface_watch::InterfaceWatch;
use crate::transport::datagram::Event;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::verbs::SessionIds;
use crate::warn_once;

use super::{Address, Network};

/// A peer that has said hello while shared memory is still being tried.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub peer: Peer,
    /// It is `None` for a hello by verbs.
    pub address: Option<SocketAddr>,
}

impl Network {
    #[cold]
    pub(super) fn handle_events(&mut self, directory: &mut Directory) {
        for event in std::mem::take(&mut self.wires.events) {
            match event {
                Event::Called { peer, address } => {
                    let address = if let Address::Udp(socket) = address { Some(socket) } else { None };
                    self.callers.push(Caller { peer, address });
                }
                Event::Opened { peer, address, their_mtu } => {
                    self.notice.take().inspect(|notice| warn_once!("{notice}"));
                    if let Address::Udp(socket) = address {
                        self.on_opened_by_udp(peer, socket, directory);
                    }
                    self.on_opened(peer, address, their_mtu, directory);
                }
                Event::Rerouted { peer, addresses, lost } => {
                    let addresses =
                        addresses.iter().map(Address::to_string).collect::<Vec<String>>().join(" and ");
                    match lost {
                        Some(lost) => warn_once!(
                            "UDP has stopped reaching {} at {lost}, so {addresses} is used until it does again. Check \
                             the link",
                            directory[peer]
                        ),
                        None => log::info!("{} is now reached at {addresses}", directory[peer]),
                    }
                }
                Event::Circuit { peer, wish } => self.on_circuit_wish(peer, wish, directory),
                Event::Note { address: Address::Udp(_), .. } => self.accept_circuits(directory),
                _ if self.wires.verbs.is_none() => {}
                Event::Introduced { peer, body } => self.on_introduced(peer, &body),
                Event::Answered { peer, address, token } => {
                    if let Address::Udp(socket) = address {
                        self.note_answered_at(&directory[peer].name, socket);
                    }
                    self.on_answered(peer, token, directory);
                }
                Event::Agreed { peer, token, their_mtu } => self.on_agreed(peer, token, their_mtu, directory),
                Event::Moved { peer, former } => self.on_moved(peer, former, directory),
                Event::Note { peer, address: Address::Ud(route), body } => {
                    if let Some((rail, (own, theirs))) =
                        self.wires.rail(route.rail).zip(self.engine.ids(peer))
                    {
                        rail.on_note(route.to, SessionIds { own, theirs }, &body);
                    }
                }
            }
        }
    }

    /// Call it when a session has come to `address`, which may be the first to depend on this host's interfaces.
    pub(super) fn watch_interfaces(&mut self, address: Address) {
        if self.interface_watch.is_none()
            && matches!(address, Address::Udp(socket) if !socket.ip().is_loopback())
        {
            self.interface_watch = InterfaceWatch::open().ok();
        }
    }

    fn on_opened_by_udp(&mut self, peer: Peer, socket: SocketAddr, directory: &Directory) {
        self.watch_interfaces(Address::Udp(socket));
        // The first hello to be answered need not be the one by the best link.
        let name = &directory[peer].name;
        if name.has_several_addresses() && self.sockets_of(name).first() != Some(&socket) {
            self.engine.review_routes(peer);
        }
    }

    /// Says why a session is slower than it could be, if it is.
    fn on_opened(&mut self, peer: Peer, address: Address, their_mtu: usize, directory: &Directory) {
        let Some(verbs) = &self.wires.verbs else { return };
        let record = &directory[peer];
        match address {
            Address::Ud(route) => {
                let port = verbs.port(route.rail);
                if port.mtu > their_mtu {
                    warn_once!(
                        "{record} has an RDMA MTU of {their_mtu} and {port} one of {}, so the smaller is used. Give all \
                         ports the same MTU",
                        port.mtu
                    );
                }
                self.note_reached_by(route, &record.name);
                self.greet_by_udp(peer, directory);
            }
            Address::Udp(_) if record.name.queue().is_none() => warn_once!(
                "{record} does not offer verbs, so it is reached by UDP, which is slower. Check its host's RDMA device \
                 and its FI_RSFAB_PATHS"
            ),
            Address::Udp(_) => {
                warn_once!(
                    "verbs on {} does not reach {record}, so UDP is used until it does, which is slower. Check that \
                     both are on one fabric, and FI_RSFAB_DEVICE, FI_RSFAB_GID and FI_RSFAB_PKEY",
                    verbs.port(0)
                );
                self.note_beyond_verbs(&record.name);
            }
        }
    }
}
