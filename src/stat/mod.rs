//! What a process waits for, as plain data: the reply to `rsfab stat`, and the source of the libfabric extension.
//!
//! A survey only reads what the engine keeps anyway. Readers ignore fields that they do not know, so a new field needs
//! a default but no new [`socket::VERSION`].

pub mod socket;

use serde::{Deserialize, Serialize};

use crate::transport::fingerprint::Fingerprint;
use crate::transport::name::PeerKey;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    /// In its own PID namespace.
    pub pid: u32,
    pub host: String,
    pub build: String,
    pub endpoints: Vec<Endpoint>,
    /// Domains and ports that are left out because the application kept their lock.
    pub busy: usize,
    /// Those left out because an internal error has made them unusable.
    pub broken: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: Fingerprint,
    /// False for active messages, whose caller has the posted receives and the tags.
    pub matches_tags: bool,
    pub totals: Vec<(Path, Counters)>,
    pub peers: Vec<Peer>,
    pub receives: Listing<Operation>,
    pub unexpected: Listing<Operation>,
    pub sends: Listing<Operation>,
}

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

/// What one path has carried, for past peers too. Bytes are payload.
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

/// How the application and the engine know a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    /// Its endpoint's id, or a hash of the socket address that names it. It never leaves this process.
    #[serde(skip)]
    pub(crate) key: PeerKey,
    #[serde(rename = "key")]
    pub id: Fingerprint,
    /// Its place in the address vector.
    pub address: Option<u64>,
}

impl Party {
    pub(crate) fn new(key: PeerKey) -> Self {
        Self { key, id: Fingerprint::of(key), address: None }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub party: Party,
    /// The peer's own word for its process and host.
    pub process: Option<(u32, String)>,
    pub path: Path,
    /// Between hosts these two include each frame's header, and leave out what went by RDMA.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    /// Smoothed. Shared memory has none.
    pub round_trip_ns: Option<u64>,
    /// How long it has owed a sign of life.
    pub silence_ms: u64,
    /// Why the session has [`Path::Ended`].
    pub ending: Option<String>,
}

/// The first few of many.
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
    /// Takes the fronts of several queues, each oldest first. Nothing records which of two queues' items is older, so
    /// they take turns, and a long queue cannot hide a short one.
    pub(crate) fn merge(queues: impl IntoIterator<Item = Self>, limit: usize) -> Self {
        let (mut total, mut placed) = (0, Vec::new());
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

    pub(crate) fn of(mut items: impl Iterator<Item = T>, limit: usize) -> Self {
        let oldest: Vec<T> = items.by_ref().take(limit).collect();
        Self { total: oldest.len() + if oldest.len() == limit { items.count() } else { 0 }, oldest }
    }
}

/// A receive, a message or a send.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub kind: Kind,
    /// `None` for a receive from anyone, and where it is not kept.
    pub peer: Option<Party>,
    pub tag: Option<u64>,
    /// The bits of the tag that a receive does not compare.
    pub ignore: u64,
    /// The word for the receiver's completion.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// A message that matches.
    Message,
    /// A receive that matches.
    Receive,
    /// The rest of a payload that is matched and on its way.
    Payload,
    /// First contact.
    Contact,
    /// Room on the path, or the operations ahead of it.
    Room,
    /// Earlier operations, because of a fence.
    Fence,
    /// The peer's word that it has consumed or done it.
    Answer,
    /// A poll by the application that it has come to.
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
