//! The report, which is also what `--json` prints. It adds what this host knows to the snapshots: each process's rank,
//! and what the tags mean to its MPI.

use std::collections::{BTreeMap, HashMap};

use rsfab::api::Fingerprint;
use rsfab::stat::{self, Counters, Kind, Listing, Path, Wait};
use serde::Serialize;

use super::client::Response;
use super::mpi::{self, Envelope, Layout};
use crate::output::Verdict;
use crate::process;

#[derive(Serialize)]
pub(super) struct Report {
    pub processes: Vec<Process>,
}

#[derive(Default, Serialize)]
pub(super) struct Process {
    /// This is `None` if the process is outside the command's PID namespace.
    pub pid: Option<u32>,
    /// This is the PID in the process's own namespace, by which its peers know it.
    pub own_pid: Option<u32>,
    pub name: Option<String>,
    pub host: Option<String>,
    pub build: Option<String>,
    pub rank: Option<u32>,
    pub tag_layout: Option<Layout>,
    /// This says why the report of this process is incomplete.
    pub problem: Option<String>,
    /// This is `None` unless it has moved device memory.
    pub cuda: Option<stat::DeviceBytes>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Serialize)]
pub(super) struct Endpoint {
    pub id: String,
    pub matches_tags: bool,
    pub totals: BTreeMap<String, Counters>,
    pub peers: Vec<Peer>,
    pub receives: Listing<Operation>,
    pub unexpected: Listing<Operation>,
    pub sends: Listing<Operation>,
}

/// Who a peer is, in every way that the command can tell.
#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Party {
    pub id: String,
    /// This is the peer's `fi_addr_t`, which need not be its rank.
    pub address: Option<u64>,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub host: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Peer {
    #[serde(flatten)]
    pub party: Party,
    pub path: Path,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub resent_packets: u64,
    pub round_trip_ns: Option<u64>,
    pub silence_ms: u64,
    pub ending: Option<String>,
}

/// An operation that waits. Its 64-bit words are hexadecimal strings, which no JSON reader rounds.
#[derive(PartialEq, Serialize)]
pub(super) struct Operation {
    pub kind: Kind,
    pub peer: Option<Party>,
    pub tag: Option<String>,
    pub ignore: Option<String>,
    pub data: Option<String>,
    pub bytes: Option<u64>,
    pub waits_for: Wait,
    pub mpi: Option<Envelope>,
}

/// The MPI rank of each endpoint, by the endpoint's id.
type Ranks = HashMap<Fingerprint, u32>;

impl Report {
    pub(super) fn new(responses: Vec<Response>) -> Self {
        let mut ranks = Ranks::new();
        for response in &responses {
            if let (Some(rank), Ok(snapshot)) = (response.pid.and_then(mpi::rank), &response.snapshot) {
                ranks.extend(snapshot.endpoints.iter().map(|endpoint| (endpoint.id, rank)));
            }
        }
        let mut processes: Vec<_> =
            responses.into_iter().map(|response| Process::new(response, &mut ranks)).collect();
        processes.sort_by_key(|process| (process.rank, process.pid));
        Self { processes }
    }

    pub(super) fn verdict(&self) -> Verdict {
        let is_whole = self.processes.iter().all(|process| process.problem.is_none());
        if is_whole { Verdict::Healthy } else { Verdict::Faulty }
    }
}

impl Process {
    fn new(Response { pid, snapshot }: Response, ranks: &mut Ranks) -> Self {
        let known =
            Self { pid, name: pid.and_then(process::name), rank: pid.and_then(mpi::rank), ..Self::default() };
        let snapshot = match snapshot {
            Ok(snapshot) => snapshot,
            Err(error) => return Self { problem: Some(error.to_string()), ..known },
        };
        // This finds the ranks of peers on this host that were not asked or did not reply. Their PIDs mean something
        // only if the process shares the command's PID namespace.
        let peers = snapshot.endpoints.iter().flat_map(|endpoint| &endpoint.peers);
        for peer in peers.filter(|peer| peer.path == Path::Shm && pid == Some(snapshot.pid)) {
            if !ranks.contains_key(&peer.party.id)
                && let Some((peer_pid, _)) = peer.process
                && let Some(rank) = mpi::rank(peer_pid)
            {
                ranks.insert(peer.party.id, rank);
            }
        }
        let receives = || snapshot.endpoints.iter().flat_map(|endpoint| &endpoint.receives.oldest);
        let tag_layout = pid.and_then(Layout::of_process).filter(|layout| {
            snapshot.endpoints.iter().any(|endpoint| endpoint.matches_tags)
                && receives().all(|receive| receive.tag.is_none() || layout.fits(receive))
        });
        let problem = match (snapshot.busy, snapshot.broken) {
            (0, 0) => None,
            (busy, 0) => Some(format!(
                "busy: the application kept the lock of {busy} of its domains or UCX interfaces, so they are left out. \
                 If that lasts, it is stuck in a call or a UCX callback"
            )),
            (_, broken) => {
                Some(format!("an internal error, printed in its log, has broken {broken} of its domains"))
            }
        };
        Self {
            endpoints: snapshot
                .endpoints
                .iter()
                .map(|endpoint| Endpoint::new(endpoint, ranks, tag_layout))
                .collect(),
            own_pid: Some(snapshot.pid),
            host: Some(snapshot.host),
            build: Some(snapshot.build),
            cuda: snapshot.cuda,
            tag_layout,
            problem,
            ..known
        }
    }
}

impl Endpoint {
    fn new(snapshot: &stat::Endpoint, ranks: &Ranks, layout: Option<Layout>) -> Self {
        let processes: HashMap<Fingerprint, &(u32, String)> =
            snapshot.peers.iter().filter_map(|peer| Some((peer.party.id, peer.process.as_ref()?))).collect();
        let party = |stat::Party { id, address, .. }| {
            let (pid, host) = processes.get(&id).map(|&process| process.clone()).unzip();
            Party { id: id.to_string(), address, rank: ranks.get(&id).copied(), pid, host }
        };
        let hex = |word: u64| format!("{word:#x}");
        let operation = |operation: &stat::Operation| Operation {
            kind: operation.kind,
            peer: operation.peer.map(party),
            tag: operation.tag.map(hex),
            ignore: operation
                .tag
                .filter(|_| operation.waits_for == Wait::Message)
                .map(|_| hex(operation.ignore)),
            data: operation.data.map(hex),
            bytes: operation.bytes,
            waits_for: operation.waits_for,
            mpi: layout.and_then(|layout| layout.decode(operation)),
        };
        let list = |list: &Listing<_>| Listing {
            total: list.total,
            oldest: list.oldest.iter().map(operation).collect(),
        };
        let peer = |peer: &stat::Peer| Peer {
            party: party(peer.party),
            path: peer.path,
            sent_bytes: peer.sent_bytes,
            received_bytes: peer.received_bytes,
            resent_packets: peer.resent_packets,
            round_trip_ns: peer.round_trip_ns,
            silence_ms: peer.silence_ms,
            ending: peer.ending.clone(),
        };
        let mut peers: Vec<Peer> = snapshot.peers.iter().map(peer).collect();
        peers.sort_by_key(|peer| (peer.party.address.is_none(), peer.party.address, peer.party.rank));
        Self {
            id: snapshot.id.to_string(),
            matches_tags: snapshot.matches_tags,
            totals: snapshot.totals.iter().map(|(path, counters)| (word(path), *counters)).collect(),
            peers,
            receives: list(&snapshot.receives),
            unexpected: list(&snapshot.unexpected),
            sends: list(&snapshot.sends),
        }
    }
}

/// Returns the name that an enum's variant has in JSON.
pub(super) fn word(variant: impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|value| Some(value.as_str()?.to_owned())).unwrap_or_default()
}
