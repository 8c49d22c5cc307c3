//! The report as tables.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use rsfab::stat::{Kind, Listing, Path, Wait};

use super::mpi::Layout;
use super::report::{Endpoint, Operation, Party, Peer, Process, Report, word};
use crate::output::{Table, bytes, printable};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(&self.processes.iter().map(Process::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl Display for Process {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let parts = [
            Some(match self.pid {
                Some(pid) => format!("Process {pid}"),
                None => format!("Process {} of another PID namespace", or_dash(self.own_pid)),
            }),
            self.name.as_ref().map(|name| format!(" ({name})")),
            self.host.as_ref().map(|host| format!(" on {host}")),
            self.rank.map(|rank| format!(", rank {rank}")),
            self.tag_layout.map(|layout| format!(", with the tags of {layout}")),
        ];
        writeln!(out, "{}", printable(&parts.into_iter().flatten().collect::<String>()))?;
        match &self.problem {
            Some(problem) => writeln!(out, "  Problem: {}", printable(problem))?,
            None if self.endpoints.is_empty() => writeln!(out, "  No endpoint is open")?,
            None => {}
        }
        if let Some(rsfab::stat::DeviceBytes { ipc_bytes, staged_bytes, rdma_bytes }) = self.cuda {
            writeln!(
                out,
                "  Device memory: {ipc_bytes} bytes by IPC, {staged_bytes} staged, {rdma_bytes} by RDMA"
            )?;
        }
        for endpoint in &self.endpoints {
            write_endpoint(out, endpoint, self.tag_layout)?;
        }
        Ok(())
    }
}

fn write_endpoint(out: &mut Formatter, endpoint: &Endpoint, layout: Option<Layout>) -> fmt::Result {
    let face = if endpoint.matches_tags { "libfabric" } else { "UCX" };
    writeln!(out, "  Endpoint {} ({face}), peers: {}", endpoint.id, endpoint.peers.len())?;
    if !endpoint.peers.is_empty() {
        write_peers(out, &endpoint.peers)?;
    }
    if endpoint.matches_tags {
        write_operations(out, "Posted receives", "FROM", &endpoint.receives, layout)?;
    } else {
        writeln!(out, "  Posted receives and tags: kept by UCX, out of rsfab's sight")?;
    }
    write_operations(out, "Unexpected messages", "FROM", &endpoint.unexpected, layout)?;
    write_operations(out, "Blocked sends", "TO", &endpoint.sends, layout)
}

fn write_peers(out: &mut Formatter, peers: &[Peer]) -> fmt::Result {
    let mut table =
        Table::new(["PEER", "PROCESS", "PATH", "SENT", "RECEIVED", "RESENDS", "ROUND TRIP", "SILENT"]);
    for peer in peers {
        let is_on_network = matches!(peer.path, Path::Udp | Path::Verbs);
        let is_open = peer.path != Path::Ended;
        table.row([
            peer.party.to_string(),
            or_dash(
                peer.party.pid.zip(peer.party.host.as_ref()).map(|(pid, host)| format!("{pid} on {host}")),
            ),
            word(peer.path),
            or_dash(is_open.then(|| bytes(peer.sent_bytes))),
            or_dash(is_open.then(|| bytes(peer.received_bytes))),
            or_dash(is_on_network.then_some(peer.resent_packets)),
            or_dash(peer.round_trip_ns.map(|time| format!("{:.1?}", Duration::from_nanos(time)))),
            // A healthy neighbour's heartbeat can miss a tick or two.
            or_dash((peer.silence_ms >= 500).then(|| format!("{:.1}s", peer.silence_ms as f64 / 1e3))),
        ]);
    }
    write_indented(out, &table)?;
    peers
        .iter()
        .filter_map(|peer| peer.ending.as_ref())
        .try_for_each(|why| writeln!(out, "    {}", printable(why)))
}

fn write_operations(
    out: &mut Formatter,
    title: &str,
    direction: &str,
    Listing { total, oldest }: &Listing<Operation>,
    layout: Option<Layout>,
) -> fmt::Result {
    let shown = if oldest.len() < *total {
        format!(" (the oldest {}; see --limit)", oldest.len())
    } else {
        String::new()
    };
    writeln!(out, "  {title}: {total}{shown}")?;
    if oldest.is_empty() {
        return Ok(());
    }
    let is_mpi = layout.is_some();
    let headings = ["COUNT", "KIND", direction, "SIZE", "TAG", "IGNORE", "WAITS FOR"];
    let mut table = Table::new(headings.into_iter().chain(is_mpi.then_some("IN MPI'S TERMS")));
    let mut operations: Vec<&Operation> = oldest.iter().collect();
    operations.sort_by_key(|operation| operation.kind != Kind::Tagged);
    for alike in operations.chunk_by(|one, next| one == next) {
        let operation = alike[0];
        let anyone = if operation.waits_for == Wait::Message { "anyone" } else { "-" };
        let own_use = if is_mpi && operation.kind == Kind::Message { "MPI's own use" } else { "" };
        table.row([
            alike.len().to_string(),
            word(operation.kind),
            operation.peer.as_ref().map_or(anyone.to_owned(), Party::to_string),
            or_dash(operation.bytes.map(bytes)),
            or_dash(operation.tag.as_ref()),
            or_dash(operation.ignore.as_ref()),
            explain(operation.waits_for).to_owned(),
            operation.mpi.map_or(own_use.to_owned(), |envelope| envelope.to_string()),
        ]);
    }
    write_indented(out, &table)
}

fn explain(wait: Wait) -> &'static str {
    match wait {
        Wait::Message => "a matching send",
        Wait::Receive => "a matching receive",
        Wait::Payload => "its data to move",
        Wait::Contact => "first contact",
        Wait::Room => "room on the path",
        Wait::Fence => "earlier operations",
        Wait::Response => "the peer's answer",
        Wait::Poll => "the receiver to poll",
    }
}

impl Display for Party {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match (self.rank, self.address) {
            (Some(rank), _) => write!(out, "rank {rank}"),
            (None, Some(address)) => write!(out, "fi_addr {address}"),
            (None, None) => out.write_str(&self.id),
        }
    }
}

fn write_indented(out: &mut Formatter, table: &Table) -> fmt::Result {
    table.to_string().lines().try_for_each(|line| writeln!(out, "    {line}"))
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}
