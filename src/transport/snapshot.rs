//! What the paths know of each peer, and what they have carried.

use crate::stat::{self, Counters, Party, Path};

use super::SystemTransport;
use super::datagram::Counts;
use super::fingerprint::Fingerprint;
use super::frame::{EndpointIndex, Peer};
use super::stats::{Carried, PathCounts};
use crate::settings::Paths;

impl SystemTransport {
    /// Describes the endpoint and its peers. The protocol adds their addresses and operations.
    pub(crate) fn snapshot(&self, endpoint: EndpointIndex) -> stat::Endpoint {
        stat::Endpoint {
            id: Fingerprint::of(self.directory.endpoint(endpoint).name.id()),
            totals: self.totals(endpoint).into(),
            peers: self.directory.peers(endpoint).map(|peer| self.peer_snapshot(peer)).collect(),
            ..Default::default()
        }
    }

    pub(crate) fn peer_snapshot(&self, peer: Peer) -> stat::Peer {
        let record = &self.directory[peer];
        let measured = if record.is_connecting() {
            Some(stat::Peer { silence_ms: record.contact_time.as_millis() as u64, ..Default::default() })
        } else {
            self.shm.snapshot(peer).or_else(|| self.network.as_ref()?.engine.snapshot(peer))
        };
        stat::Peer {
            party: Party::new(record.key),
            process: record.process.as_ref().map(|process| (process.pid, process.host.to_string())),
            path: match record.path {
                Paths::SHM if record.name.id() == self.directory.endpoint_of(peer).name.id() => Path::Own,
                Paths::SHM => Path::Shm,
                Paths::UDP => Path::Udp,
                Paths::VERBS => Path::Verbs,
                _ => Path::Connecting,
            },
            ..measured.unwrap_or_default()
        }
    }

    /// Returns what each path has carried for the endpoint, in sessions that have ended too.
    pub(crate) fn totals(&self, endpoint: EndpointIndex) -> [(Path, Counters); 4] {
        let PathCounts { own, shm, udp, verbs, .. } = self.path_counts(endpoint);
        [
            (Path::Own, own.into()),
            (Path::Shm, shm.into()),
            (Path::Udp, udp.into()),
            (Path::Verbs, verbs.into()),
        ]
    }
}

impl From<Carried> for Counters {
    fn from(carried: Carried) -> Self {
        Counts { carried, ..Counts::default() }.into()
    }
}

impl From<Counts> for Counters {
    fn from(Counts { carried, resent_packets, dropped_packets, corrupt_packets, .. }: Counts) -> Self {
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
