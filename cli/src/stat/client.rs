//! The client of the stat server in each process. It finds their sockets, and gets a snapshot from each.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rsfab::stat::Process;
use rsfab::stat::socket::{self, Reply, Request, VERSION};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::IgnoredAny;

use crate::process::{self, State};

/// A process gets this long to reply, which is longer than it tries for its own locks.
const TIMEOUT: Duration = Duration::from_secs(6);
/// A process that looks stopped gets this long. Under strace, or a debugger that stops single threads, it still
/// replies.
const STOPPED_TIMEOUT: Duration = Duration::from_millis(500);
const STATE_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_REPLY: usize = 1 << 30;

/// There is no process to ask. The text says why not.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NotFound(String);

/// Why one process gave no snapshot.
#[derive(Debug, thiserror::Error)]
pub(super) enum QueryError {
    #[error("it is stopped, so it cannot answer. Resume it (fg, or kill -CONT) and ask again")]
    Stopped,
    #[error("it is held by a debugger, so it cannot answer. Let it continue and ask again")]
    Traced,
    #[error("it did not answer in {} s: is it frozen, starved of CPU, or out of descriptors?", TIMEOUT.as_secs())]
    Silent,
    #[error("it has ended")]
    Gone,
    #[error("it answers only its own user and root")]
    Refused,
    #[error(
        "it answers in version {0} and this command reads {VERSION}: use the rsfab command of the job's release"
    )]
    Version(u32),
    #[error("its answer cannot be read: {0}")]
    Unreadable(String),
}

pub(super) struct Response {
    /// This is the PID in the command's namespace, if the process can be seen from there.
    pub pid: Option<u32>,
    pub snapshot: Result<Process, QueryError>,
}

struct Connection {
    pid: Option<u32>,
    /// This is `None` if so many connections wait already that the kernel takes no more.
    stream: Option<UnixStream>,
}

/// Gets a snapshot from process `pid`, or from all of the caller's processes.
pub(super) fn query(pid: Option<u32>, limit: usize) -> Result<Vec<Response>> {
    let request = serde_json::to_string(&Request { limit })? + "\n";
    let inner_pid = pid.map(process::inner_pid);
    let mut connections = Vec::new();
    // Every request is sent before any reply is read, so that the snapshots are of one moment and the waits overlap.
    for (claimed, name) in
        sockets()?.into_iter().filter(|(claimed, _)| inner_pid.is_none_or(|pid| pid == *claimed))
    {
        let connection = Connection::open(&name, claimed, pid).context("cannot call a process")?;
        if let Some(mut stream) = connection.as_ref().and_then(|connection| connection.stream.as_ref()) {
            // A refusal closes the socket at once, and can still be read.
            _ = stream.write_all(request.as_bytes());
        }
        connections.extend(connection);
    }
    let start = Instant::now();
    let responses = connections
        .into_iter()
        .map(|connection| Response { pid: connection.pid, snapshot: connection.read_reply(start) });
    // A forked child keeps its dead parent's socket open.
    let responses: Vec<Response> =
        responses.filter(|response| !matches!(response.snapshot, Err(QueryError::Gone))).collect();
    match (pid, &responses[..]) {
        (_, []) => Err(NotFound(explain_absence(pid)).into()),
        (
            Some(pid),
            [Response { snapshot: Err(error @ (QueryError::Refused | QueryError::Version(_))), .. }],
        ) => {
            bail!("cannot ask process {pid}: {error}")
        }
        _ => Ok(responses),
    }
}

/// Lists the names of the stat sockets in this network namespace, each after the PID that it claims.
fn sockets() -> Result<BTreeSet<(u32, String)>> {
    // Any user can bind a name with a newline or bad UTF-8 in it, so a line that makes no sense is skipped.
    let table = std::fs::read("/proc/net/unix").context("cannot list sockets in /proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    Ok(names.filter_map(|name| Some((socket::claimed_pid(name)?, name.to_owned()))).collect())
}

fn explain_absence(pid: Option<u32>) -> String {
    match pid {
        None => "none of your processes uses rsfab on this host, in this network namespace".to_owned(),
        Some(pid) if process::state(pid) == State::Gone => format!("there is no process {pid}"),
        Some(pid) if process::is_in_other_network(pid) => {
            format!("process {pid} is in another network namespace: run nsenter -t {pid} -n rsfab stat {pid}")
        }
        Some(pid) => format!(
            "process {pid} does not use rsfab, or has not opened it yet. Name a rank, not its launcher; without a PID, \
             rsfab stat finds them all"
        ),
    }
}

impl Connection {
    /// Connects to a socket. It returns `None` unless the socket belongs to process `wanted`, or, if no process is
    /// wanted in particular, to the caller's user.
    fn open(name: &str, claimed: u32, wanted: Option<u32>) -> io::Result<Option<Self>> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let stream =
            UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        match SocketAddrUnix::new_abstract_name(name.as_bytes()).and_then(|to| net::connect(&stream, &to)) {
            Ok(()) => {}
            Err(rustix::io::Errno::AGAIN) => {
                let pid = wanted.or(process::is_own(claimed).then_some(claimed));
                return Ok(pid.map(|pid| Self { pid: Some(pid), stream: None }));
            }
            Err(_) => return Ok(None),
        }
        let listener = socket::other_end(&stream)?;
        let is_wanted = if wanted.is_some() { listener.pid == wanted } else { listener.is_own_user() };
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(STATE_CHECK_INTERVAL))?;
        Ok(is_wanted.then_some(Self { pid: listener.pid, stream: Some(stream) }))
    }

    fn read_reply(&self, start: Instant) -> Result<Process, QueryError> {
        let mut stream =
            self.stream.as_ref().ok_or_else(|| self.known_obstacle().unwrap_or(QueryError::Silent))?;
        let (mut reply, mut piece) = (Vec::new(), vec![0; 1 << 16]);
        while reply.last() != Some(&b'\n') {
            match stream.read(&mut piece) {
                Ok(1..) if reply.len() > LONGEST_REPLY || start.elapsed() >= 2 * TIMEOUT => {
                    return Err(QueryError::Unreadable("it does not end".to_owned()));
                }
                Ok(len @ 1..) => reply.extend(&piece[..len]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    match self.known_obstacle() {
                        Some(error) if start.elapsed() >= STOPPED_TIMEOUT => return Err(error),
                        _ if start.elapsed() >= TIMEOUT => return Err(QueryError::Silent),
                        _ => {}
                    }
                }
                // A process that is ending closes its sockets some time before /proc shows it.
                Ok(0) | Err(_) => {
                    std::thread::sleep(STOPPED_TIMEOUT.saturating_sub(start.elapsed()));
                    return Err(self
                        .known_obstacle()
                        .unwrap_or(QueryError::Unreadable("it is cut short".to_owned())));
                }
            }
        }
        decode(&reply)
    }

    /// Returns why the process cannot reply, if /proc knows.
    fn known_obstacle(&self) -> Option<QueryError> {
        match process::state(self.pid?) {
            State::Running => None,
            State::Stopped => Some(QueryError::Stopped),
            State::Traced => Some(QueryError::Traced),
            State::Gone => Some(QueryError::Gone),
        }
    }
}

fn decode(reply: &[u8]) -> Result<Process, QueryError> {
    let unreadable = |error: serde_json::Error| QueryError::Unreadable(error.to_string());
    match serde_json::from_slice::<Reply<IgnoredAny>>(reply).map_err(unreadable)?.version {
        VERSION => {
            serde_json::from_slice::<Reply>(reply).map_err(unreadable)?.snapshot.ok_or(QueryError::Refused)
        }
        other => Err(QueryError::Version(other)),
    }
}
