//! Answers `rsfab stat`. Nothing here waits: not for a caller, and not for a client's lock.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::net::SendFlags;

use crate::stat::Process;
use crate::stat::socket::{self, MOST_LISTED, Reply, Request, VERSION};
use crate::sys::lock::LockError;
use crate::sys::process::host_name;

use super::{Client, DESK_TOKEN, Helper, NAP, TICK};

/// One more ends the oldest call, so that idle callers cannot shut others out or use up the descriptors.
const MOST_CALLS: usize = 8;
const CALL_LIMIT: Duration = Duration::from_secs(10);
/// How long a lock is tried for. An application that spins on its queue holds it much of the time.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_REQUEST: usize = 1024;

pub struct Desk {
    listener: UnixListener,
    calls: VecDeque<Call>,
    /// When to look again, though no socket has news.
    due: Option<Instant>,
}

struct Call {
    stream: UnixStream,
    began: Instant,
    stage: Stage,
}

enum Stage {
    Reading(Vec<u8>),
    Surveying { limit: usize, left: Vec<Weak<dyn Client>>, survey: Process, until: Instant },
    Writing { reply: Vec<u8>, written: usize },
}

impl Desk {
    /// The job can do without one.
    pub fn open(helper: &Helper) -> Option<Self> {
        let open = || {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket::new_name()?)?)?;
            listener.set_nonblocking(true)?;
            observe(helper, &listener);
            io::Result::Ok(Self { listener, calls: VecDeque::new(), due: None })
        };
        open().inspect_err(|error| log::info!("rsfab stat will not find this process: {error}")).ok()
    }

    /// Returns when to come again.
    pub fn serve(&mut self, helper: &Helper, is_called: bool) -> Option<Instant> {
        if is_called || self.due.is_some_and(|due| Instant::now() >= due) {
            self.due = self.accept(helper);
            self.calls.retain_mut(|call| {
                let due = catch_unwind(AssertUnwindSafe(|| call.advance(helper))).unwrap_or_default();
                self.due = self.due.into_iter().chain(due).min();
                if due.is_none() {
                    call.end(helper);
                }
                due.is_some()
            });
        }
        self.due
    }

    /// Takes a few callers, so that a flood of them cannot hold up the helper's other work. Returns when to go on.
    fn accept(&mut self, helper: &Helper) -> Option<Instant> {
        for _ in 0..MOST_CALLS {
            match self.listener.accept() {
                Ok((stream, _)) => _ = self.admit(helper, stream),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                // Most likely out of descriptors.
                Err(_) => return Some(Instant::now() + TICK),
            }
        }
        Some(Instant::now() + NAP)
    }

    fn admit(&mut self, helper: &Helper, stream: UnixStream) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let caller = socket::other_end(&stream)?;
        if !caller.is_own_user() && caller.uid != Some(0) {
            return send(&stream, &encode(None)?).map(drop);
        }
        observe(helper, &stream);
        if self.calls.len() == MOST_CALLS {
            self.calls.pop_front().inspect(|oldest| oldest.end(helper));
        }
        self.calls.push_back(Call { stream, began: Instant::now(), stage: Stage::Reading(Vec::new()) });
        Ok(())
    }
}

impl Call {
    /// Returns when to come again, or `None` if the call is over.
    fn advance(&mut self, helper: &Helper) -> Option<Instant> {
        let end = self.began + CALL_LIMIT;
        match self.try_advance(helper) {
            Ok(due) => due,
            Err(error) => (error.kind() == ErrorKind::WouldBlock && Instant::now() < end).then_some(end),
        }
    }

    fn try_advance(&mut self, helper: &Helper) -> io::Result<Option<Instant>> {
        loop {
            match &mut self.stage {
                Stage::Reading(request) if request.contains(&b'\n') => {
                    let Request { limit } = serde_json::from_slice(request)?;
                    let (pid, host, build) = (std::process::id(), host_name(), crate::BUILD.to_owned());
                    self.stage = Stage::Surveying {
                        limit: limit.min(MOST_LISTED),
                        left: helper.clients().iter().filter_map(|(_, (client, _))| client.clone()).collect(),
                        survey: Process { pid, host, build, ..Process::default() },
                        until: Instant::now() + LOCK_PATIENCE,
                    };
                }
                Stage::Reading(request) => {
                    let mut bytes = [0; LONGEST_REQUEST];
                    match self.stream.read(&mut bytes[request.len()..])? {
                        0 => return Ok(None),
                        len => request.extend(&bytes[request.len()..][..len]),
                    }
                }
                Stage::Surveying { limit, left, survey, until } => {
                    left.retain(|client| is_busy(client, *limit, survey));
                    if !left.is_empty() && Instant::now() < *until {
                        return Ok(Some(Instant::now() + NAP));
                    }
                    survey.busy = left.len();
                    self.stage = Stage::Writing { reply: encode(Some(survey))?, written: 0 };
                }
                Stage::Writing { reply, written } if *written == reply.len() => return Ok(None),
                Stage::Writing { reply, written } => *written += send(&self.stream, &reply[*written..])?,
            }
        }
    }

    /// CloseStep is not enough: a child forked meanwhile has the socket too.
    fn end(&self, helper: &Helper) {
        helper.wakeups.remove(&self.stream);
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Adds the client to `survey`, unless its lock is held.
fn is_busy(client: &Weak<dyn Client>, limit: usize, survey: &mut Process) -> bool {
    match client.upgrade().map(|client| client.snapshot(limit)) {
        Some(Err(LockError::Busy)) => return true,
        Some(Err(LockError::Poisoned)) => survey.broken += 1,
        Some(Ok(endpoints)) => survey.endpoints.extend(endpoints),
        None => {}
    }
    false
}

fn observe(helper: &Helper, socket: impl AsFd) {
    helper.wakeups.add(socket, DESK_TOKEN, EventFlags::IN | EventFlags::OUT | EventFlags::ET);
}

fn encode(survey: Option<&Process>) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Reply { version: VERSION, survey })?;
    line.push(b'\n');
    Ok(line)
}

fn send(stream: &UnixStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(stream, bytes, SendFlags::NOSIGNAL)?)
}
