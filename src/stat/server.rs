//! The server that answers `rsfab stat`. Nothing here waits, either for a caller or for a shard's lock.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use crate::sys::lock::LockError;
use crate::sys::process::host_name;

use super::socket::{self, MOST_LISTED, Reply, Request, VERSION};
use super::{Endpoint, Process};

/// One more connection than this ends the oldest, so that idle callers cannot shut others out or use up the
/// descriptors.
const MOST_CONNECTIONS: usize = 8;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// A lock is tried for this long, since an application that spins on its queue holds it much of the time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// The server comes back after this long to a lock that was held, or to callers that it left waiting.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// The server comes back after this long when `accept` has failed, most likely for lack of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_REQUEST: usize = 1024;

/// Describes the endpoints of one domain or port without blocking. It is given the most operations to list.
pub(crate) type Source = Box<dyn Fn(usize) -> Result<Vec<Endpoint>, LockError>>;

/// What the server needs of the thread that runs it.
pub(crate) trait EventLoop {
    /// Has the thread call [`Server::serve`] whenever `socket` becomes readable or writable.
    fn add(&self, socket: BorrowedFd<'_>);
    fn remove(&self, socket: BorrowedFd<'_>);
    /// Returns a source for each domain and port that is open.
    fn sources(&self) -> Vec<Source>;
}

/// A process's stat socket, and the connections to it.
///
/// The helper thread opens one, and calls [`Self::serve`] each time that it wakes. A connection reads one request,
/// collects a snapshot, writes it, and ends.
pub(crate) struct Server {
    listener: UnixListener,
    connections: VecDeque<Connection>,
    /// The server has work at this time even if no socket has an event.
    due: Option<Instant>,
}

struct Connection {
    stream: UnixStream,
    began: Instant,
    stage: CallState,
}

enum CallState {
    Reading { request: Vec<u8> },
    Collecting { limit: usize, left: Vec<Source>, snapshot: Process, until: Instant },
    Writing { reply: Vec<u8>, written: usize },
}

impl Server {
    /// Starts to listen. A failure is only logged, since the job can do without the server.
    pub(crate) fn open(event_loop: &impl EventLoop) -> Option<Self> {
        let open = || {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket::new_name()?)?)?;
            listener.set_nonblocking(true)?;
            event_loop.add(listener.as_fd());
            io::Result::Ok(Self { listener, connections: VecDeque::new(), due: None })
        };
        open().inspect_err(|error| log::info!("rsfab stat will not find this process: {error}")).ok()
    }

    /// Does all that can be done without waiting, and returns when to call again even if no socket has an event.
    pub(crate) fn serve(&mut self, event_loop: &impl EventLoop, has_event: bool) -> Option<Instant> {
        if has_event || self.due.is_some_and(|due| Instant::now() >= due) {
            self.due = self.accept(event_loop);
            self.connections.retain_mut(|connection| {
                let Ok(Some(due)) = catch_unwind(AssertUnwindSafe(|| connection.advance(event_loop))) else {
                    connection.end(event_loop);
                    return false;
                };
                self.due = Some(self.due.map_or(due, |other| other.min(due)));
                true
            });
        }
        self.due
    }

    /// Accepts only a few callers, so that a flood of them cannot hold up the thread's other work. It returns when to
    /// go on, if any may be left.
    fn accept(&mut self, event_loop: &impl EventLoop) -> Option<Instant> {
        for _ in 0..MOST_CONNECTIONS {
            match self.listener.accept() {
                Ok((stream, _)) => _ = self.admit(event_loop, stream),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) => return Some(Instant::now() + ACCEPT_BACKOFF),
            }
        }
        Some(Instant::now() + RETRY_INTERVAL)
    }

    /// Keeps a connection from this process's user or from root, and refuses any other.
    fn admit(&mut self, event_loop: &impl EventLoop, stream: UnixStream) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let caller = socket::other_end(&stream)?;
        if !caller.is_own_user() && caller.uid != Some(0) {
            return send(&stream, &encode(None)?).map(drop);
        }
        event_loop.add(stream.as_fd());
        if self.connections.len() == MOST_CONNECTIONS
            && let Some(oldest) = self.connections.pop_front()
        {
            oldest.end(event_loop);
        }
        let stage = CallState::Reading { request: Vec::new() };
        self.connections.push_back(Connection { stream, began: Instant::now(), stage });
        Ok(())
    }
}

impl Connection {
    /// Goes as far as it can, and returns when to come again, or `None` if the connection is over.
    fn advance(&mut self, event_loop: &impl EventLoop) -> Option<Instant> {
        let end = self.began + CONNECTION_TIMEOUT;
        match self.try_advance(event_loop) {
            Ok(due) => due,
            Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < end => Some(end),
            Err(_) => None,
        }
    }

    fn try_advance(&mut self, event_loop: &impl EventLoop) -> io::Result<Option<Instant>> {
        loop {
            match &mut self.stage {
                CallState::Reading { request } if request.contains(&b'\n') => {
                    let Request { limit } = serde_json::from_slice(request)?;
                    self.stage = CallState::Collecting {
                        limit: limit.min(MOST_LISTED),
                        left: event_loop.sources(),
                        snapshot: Process {
                            pid: std::process::id(),
                            host: host_name(),
                            build: crate::BUILD.to_owned(),
                            cuda: super::DeviceBytes::total(),
                            ..Process::default()
                        },
                        until: Instant::now() + LOCK_TIMEOUT,
                    };
                }
                CallState::Reading { request } => {
                    // A request that fills the buffer leaves no room to read, which ends the connection.
                    let mut bytes = [0; LONGEST_REQUEST];
                    match self.stream.read(&mut bytes[request.len()..])? {
                        0 => return Ok(None),
                        len => request.extend(&bytes[request.len()..][..len]),
                    }
                }
                CallState::Collecting { limit, left, snapshot, until } => {
                    for source in std::mem::take(left) {
                        match source(*limit) {
                            Ok(endpoints) => snapshot.endpoints.extend(endpoints),
                            Err(LockError::Busy) => left.push(source),
                            Err(LockError::Poisoned) => snapshot.broken += 1,
                        }
                    }
                    if !left.is_empty() && Instant::now() < *until {
                        return Ok(Some(Instant::now() + RETRY_INTERVAL));
                    }
                    snapshot.busy = left.len();
                    self.stage = CallState::Writing { reply: encode(Some(snapshot))?, written: 0 };
                }
                CallState::Writing { reply, written } if *written == reply.len() => return Ok(None),
                CallState::Writing { reply, written } => *written += send(&self.stream, &reply[*written..])?,
            }
        }
    }

    /// Ends the connection. Closing the socket would not be enough, since a child forked meanwhile has it too.
    fn end(&self, event_loop: &impl EventLoop) {
        event_loop.remove(self.stream.as_fd());
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Encodes a reply as one line. No snapshot means a refusal.
fn encode(snapshot: Option<&Process>) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Reply { version: VERSION, snapshot })?;
    line.push(b'\n');
    Ok(line)
}

fn send(stream: &UnixStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(stream, bytes, SendFlags::NOSIGNAL)?)
}
