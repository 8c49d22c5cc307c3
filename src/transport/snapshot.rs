//! What the paths know of each peer, and what they have carried.

use crate::stat::{self, Counters, Party, Path};

use super::SystemTransport;
use super::datagram::{ByCarrier, Carrier, Counts};
use super::fingerprint::Fingerprint;
use super::frame::{EndpointIndex, Peer};
use super::network::Network;
use crate::settings::Paths;

impl SystemTransport {
    /// The endpoint, with its peers but without addresses or operations.
    pub fn snapshot(&self, endpoint: EndpointIndex) -> stat::Endpoint {
        let peers = self.directory.iter().map(|(peer, _)| self.peer_snapshot(peer)).collect();
        stat::Endpoint {
            id: Fingerprint::of(self.name.id()),
            totals: self.totals(endpoint).into(),
            peers,
            ..Default::default()
        }
    }

    pub fn peer_snapshot(&self, peer: Peer) -> stat::Peer {
        let record = &self.directory[peer];
        let measured = self.shm.snapshot(peer).or_else(|| self.network.as_ref()?.snapshot(peer));
        stat::Peer {
            party: self.party(peer),
            process: record.process.as_ref().map(|(pid, host)| (*pid, host.to_string())),
            path: match record.path {
                Paths::SHM if record.name.id() == self.name.id() => Path::Own,
                Paths::SHM => Path::Shm,
                Paths::UDP => Path::Udp,
                Paths::VERBS => Path::Verbs,
                _ => Path::Connecting,
            },
            ..measured.unwrap_or_default()
        }
    }

    pub fn party(&self, peer: Peer) -> Party {
        Party::new(self.directory[peer].key)
    }

    pub fn is_connecting(&self, peer: Peer) -> bool {
        self.directory[peer].path.is_empty()
    }

    pub fn totals(&self, _endpoint: EndpointIndex) -> [(Path, Counters); 4] {
        let [own, shm] = self.shm.carried().map(|carried| Counts { carried, ..Counts::default() });
        let ByCarrier([udp, verbs]) = self.network_counts();
        [(Path::Own, own), (Path::Shm, shm), (Path::Udp, udp), (Path::Verbs, verbs)]
            .map(|(path, counts)| (path, counts.into()))
    }

    /// With the bytes that went by RDMA.
    pub(super) fn network_counts(&self) -> ByCarrier<Counts> {
        let mut counts = self.network.as_ref().map(|network| network.engine.counts).unwrap_or_default();
        if let Some(costs) = self.network.as_ref().and_then(Network::verbs_costs) {
            counts[Carrier::Verbs].carried.sent.bytes += costs.rdma_sent_bytes.get();
            counts[Carrier::Verbs].carried.received.bytes += costs.rdma_received_bytes.get();
        }
        counts
    }
}

impl From<Counts> for Counters {
    fn from(Counts { carried, resent_packets, dropped_packets, corrupt_packets }: Counts) -> Self {
        Self {
            sent_messages: carried.sent.messages,
            sent_bytes: carried.sent.bytes,
            received_messages: carried.received.messages,
            received_bytes: carried.received.bytes,
            resent_packets,
            dropped_packets,
            corrupt_packets,
        }
    }
}
