//! Asking a silent peer's host whether the process lives, by knocking at the TCP port that it holds open.
//!
//! Linux sends only one ICMP error a second, which is too few when all the ranks of a host die. It does not ration TCP's
//! resets. A firewall may send those too, so a host is believed only once a knock there has been answered.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hashbrown::HashMap;

use crate::sys::tcp::Connection;
use crate::transport::datagram::Wire;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;

use super::{Address, Network};

/// A peer that has been silent for this long is asked after at every fifth tick.
const SILENCE: Duration = Duration::from_secs(1);
const TICKS_APART: u32 = 5;
/// Each knock takes a descriptor.
const MOST_KNOCKS: usize = 64;
/// A knock is given up after so many ticks.
const PATIENT_TICKS: u32 = 3;
/// Connections from strangers are closed this often.
const SWEEP_TICKS: u32 = 50;
/// A host is tried so many times, in case the first peers there had just ended.
const TRIALS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trust {
    Failed(u8),
    Earned,
}

#[derive(Debug)]
struct Inquiry {
    peer: Peer,
    /// This is the peer's UDP socket.
    socket: SocketAddr,
    knock: Connection,
    began_at_tick: u32,
}

#[derive(Debug, Default)]
pub(super) struct Witnesses {
    hosts: HashMap<IpAddr, Trust>,
    inquiries: Vec<Inquiry>,
    /// A round goes through the silent peers in order, over several ticks if they are many. It has come to this one.
    next_peer: Peer,
    round_began_at_tick: u32,
}

impl Witnesses {
    pub(super) fn forget(&mut self, peer: Peer) {
        self.inquiries.retain(|inquiry| inquiry.peer != peer);
    }
}

impl Network {
    pub(super) fn tick_witnesses(&mut self, directory: &Directory) {
        if self.ticks.is_multiple_of(SWEEP_TICKS) {
            self.accept_circuits(directory);
        }
        self.take_testimony();
        let Witnesses { next_peer, round_began_at_tick, .. } = &mut self.witnesses;
        if *next_peer == Peer::MAX && self.ticks.wrapping_sub(*round_began_at_tick) >= TICKS_APART {
            (*next_peer, *round_began_at_tick) = (0, self.ticks);
        }
        let first = std::mem::replace(next_peer, Peer::MAX);
        for (peer, record) in directory.iter() {
            let Some(health) = self.engine.health(peer) else { continue };
            let is_due = peer >= first && health.silence >= SILENCE;
            let Some(port) = record.witness_port().filter(|_| is_due || health.idleness < SILENCE) else {
                continue;
            };
            // Behind NAT the port would be another host's.
            let socket = match health.address {
                Address::Udp(socket) => Some(socket).filter(|_| !health.is_translated),
                Address::Ud(_) => self
                    .probe_address(peer, directory)
                    .filter(|&socket| !self.wires.is_translated(&record.name, Address::Udp(socket))),
            };
            let Some(socket) = socket.filter(|socket| !socket.ip().is_loopback()) else { continue };
            let Witnesses { hosts, inquiries, next_peer, .. } = &mut self.witnesses;
            let is_wanted = match *hosts.entry(socket.ip()).or_insert(Trust::Failed(0)) {
                Trust::Earned => is_due,
                Trust::Failed(trials) => {
                    trials < TRIALS && inquiries.iter().all(|other| other.socket.ip() != socket.ip())
                }
            };
            if is_wanted && inquiries.len() == MOST_KNOCKS {
                *next_peer = peer.max(first);
                return;
            }
            if is_wanted && let Some(udp) = &mut self.wires.udp {
                let mut to = socket;
                to.set_port(port);
                match Connection::begin(udp.bound_source(socket), None, to, udp.dscp()) {
                    Ok(knock) => inquiries.push(Inquiry { peer, socket, knock, began_at_tick: self.ticks }),
                    Err(_) => note_failed_trial(hosts, socket),
                }
            }
        }
    }

    fn take_testimony(&mut self) {
        let Witnesses { hosts, inquiries, .. } = &mut self.witnesses;
        inquiries.retain(|Inquiry { peer, socket, knock, began_at_tick }| {
            match knock.is_open() {
                None if self.ticks.wrapping_sub(*began_at_tick) < PATIENT_TICKS => return true,
                Some(is_open) if is_open || hosts.get(&socket.ip()) == Some(&Trust::Earned) => {
                    hosts.insert(socket.ip(), Trust::Earned);
                    self.engine.note_witness(*peer, Address::Udp(*socket), is_open);
                }
                _ => note_failed_trial(hosts, *socket),
            }
            false
        });
    }
}

fn note_failed_trial(hosts: &mut HashMap<IpAddr, Trust>, socket: SocketAddr) {
    if let Some(Trust::Failed(trials)) = hosts.get_mut(&socket.ip()) {
        *trials += 1;
    }
}
