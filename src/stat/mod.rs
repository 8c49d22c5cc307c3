//! Snapshots of what a process waits for, as plain data. They are the reply to `rsfab stat`, and the source of the
//! libfabric extension.
//!
//! A snapshot only reads what the engine keeps anyway. Readers ignore fields that they do not know, so a new field
//! needs a default but no new [`socket::VERSION`].

mod device;
pub(crate) mod server;
pub mod socket;

use serde::{Deserialize, Serialize};

use crate::transport::fingerprint::Fingerprint;
use crate::transport::name::PeerKey;

pub use device::DeviceBytes;
pub(crate) use device::DeviceMeans;

/// The snapshot of a whole process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    /// This is the PID in the process's own namespace.
    pub pid: u32,
    pub host: String,
    pub build: String,
    pub endpoints: Vec<Endpoint>,
    /// This counts the domains and ports that are left out because the application kept their lock.
    pub busy: usize,
    /// This counts those that are left out because an internal error has made them unusable.
    pub broken: usize,
    pub cuda: Option<DeviceBytes>,
}

/// The snapshot of one endpoint, or of one port for active messages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: Fingerprint,
    /// This is false for active messages, whose caller keeps the posted receives and the tags.
    pub matches_tags: bool,
    pub totals: Vec<(Path, Counters)>,
    pub peers: Vec<Peer>,
    pub receives: Listing<Operation>,
    pub unexpected: Listing<Operation>,
    pub sends: Listing<Operation>,
}

/// How a peer is reached, or why it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    /// Nothing has needed the peer yet.
    #[default]
    None,
    Connecting,
    #[serde(rename = "self")]
    Own,
    Shm,
    Udp,
    Verbs,
    /// The peer has closed or failed.
    Ended,
}

/// What one path has carried, to and from past peers too. The bytes are those of payloads.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub sent_messages: u64,
    pub sent_bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    pub dropped_packets: u64,
    pub corrupt_packets: u64,
}

/// A peer, by the names that the application and the engine have for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    /// This is the peer's endpoint id, or a hash of the socket address that names it. It never leaves this process.
    #[serde(skip)]
    pub(crate) key: PeerKey,
    #[serde(rename = "key")]
    pub id: Fingerprint,
    /// This is the peer's index in the address vector.
    pub address: Option<u64>,
}

impl Party {
    pub(crate) fn new(key: PeerKey) -> Self {
        Self { key, id: Fingerprint::of(key), address: None }
    }
}

/// The snapshot of one session.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub party: Party,
    /// This is the PID and the host name that the peer gave for itself.
    pub process: Option<(u32, String)>,
    pub path: Path,
    /// Between hosts these two include each frame's header, and leave out what went by RDMA.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    /// This is the smoothed round-trip time. Shared memory has none.
    pub round_trip_ns: Option<u64>,
    /// This says how long the peer has owed a sign of life.
    pub silence_ms: u64,
    /// This says why the session has [`Path::Ended`].
    pub ending: Option<String>,
}

/// The length of a queue, and its oldest few items.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing<T> {
    pub total: usize,
    pub oldest: Vec<T>,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { total: 0, oldest: Vec::new() }
    }
}

impl<T> Listing<T> {
    /// Counts an item, and makes it only if it is among the first `limit`.
    pub(crate) fn push_with(&mut self, limit: usize, item: impl FnOnce() -> T) {
        self.total += 1;
        if self.oldest.len() < limit {
            self.oldest.push(item());
        }
    }

    /// Takes the fronts of several queues, each oldest first. Nothing records which of two queues' items is older, so
    /// they take turns, and a long queue cannot hide a short one.
    pub(crate) fn merge(queues: impl IntoIterator<Item = Self>, limit: usize) -> Self {
        let mut total = 0;
        let mut placed = Vec::new();
        for queue in queues {
            total += queue.total;
            placed.extend(queue.oldest.into_iter().enumerate());
            if placed.len() / 2 > limit {
                placed.sort_by_key(|(place, _)| *place);
                placed.truncate(limit);
            }
        }
        placed.sort_by_key(|(place, _)| *place);
        Self { total, oldest: placed.into_iter().take(limit).map(|(_, item)| item).collect() }
    }

    /// Counts `items`, and keeps the first `limit` of them.
    pub(crate) fn of(mut items: impl Iterator<Item = T>, limit: usize) -> Self {
        let oldest: Vec<T> = items.by_ref().take(limit).collect();
        Self { total: oldest.len() + if oldest.len() == limit { items.count() } else { 0 }, oldest }
    }
}

/// A posted receive, an unexpected message, or a send that has not completed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub kind: Kind,
    /// This is `None` for a receive from anyone, and where the engine does not keep the peer.
    pub peer: Option<Party>,
    pub tag: Option<u64>,
    /// A receive does not compare these bits of the tag.
    pub ignore: u64,
    /// This is the remote CQ data, which goes into the receiver's completion.
    pub data: Option<u64>,
    pub bytes: Option<u64>,
    pub waits_for: Wait,
}

impl Operation {
    pub(crate) fn new(kind: Kind, waits_for: Wait) -> Self {
        Self { kind, peer: None, tag: None, ignore: 0, data: None, bytes: None, waits_for }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Message,
    Tagged,
    Read,
    Write,
    Atomic,
    Collective,
    Active,
    Flush,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// It waits for a message that matches.
    Message,
    /// It waits for a receive that matches.
    Receive,
    /// It is matched, and the rest of its payload is on its way.
    Payload,
    /// It waits for first contact with the peer.
    Contact,
    /// It waits for room on the path, or for the operations ahead of it.
    Room,
    /// It waits for earlier operations, because of `FI_FENCE`.
    Fence,
    /// It waits for the peer to say that it has consumed the message or done the operation.
    #[serde(rename = "answer")]
    Response,
    /// It has arrived, and waits for the receiving application to poll.
    Poll,
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Listing;

    #[test]
    fn a_long_queue_does_not_hide_a_short_one() {
        let queues = [0..100, 200..201, 300..300, 400..450, 500..550].map(|items| Listing::of(items, 5));
        let Listing { total, oldest } = Listing::merge(queues, 5);
        assert_eq!((total, oldest), (201, vec![0, 200, 400, 500, 1]));
    }
}
