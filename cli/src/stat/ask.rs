//! Finds the processes' sockets, and gets a survey from each.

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

/// Longer than a process tries for its own locks.
const PATIENCE: Duration = Duration::from_secs(6);
/// For one that looks stopped. Under strace, or a debugger that stops single threads, it still answers.
const SHORT_PATIENCE: Duration = Duration::from_millis(500);
const GLANCE: Duration = Duration::from_millis(10);
const LONGEST_REPLY: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(String);

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("it is stopped, so it cannot answer. Resume it (fg, or kill -CONT) and ask again")]
    Stopped,
    #[error("it is held by a debugger, so it cannot answer. Let it continue and ask again")]
    Traced,
    #[error("it did not answer in {} s: is it frozen, starved of CPU, or out of descriptors?", PATIENCE.as_secs())]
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

pub struct Answer {
    /// In our PID namespace, if it can be seen from there.
    pub pid: Option<u32>,
    pub survey: Result<Process, Trouble>,
}

struct Call {
    pid: Option<u32>,
    /// `None` if so many calls wait already that the kernel takes no more.
    stream: Option<UnixStream>,
}

/// Asks `pid`, or all of the caller's processes.
pub fn all(pid: Option<u32>, limit: usize) -> Result<Vec<Answer>> {
    let request = serde_json::to_string(&Request { limit })? + "\n";
    let inner_pid = pid.map(process::inner_pid);
    let mut calls = Vec::new();
    // All are asked before any is heard, so that the surveys are of one moment and the waits overlap.
    for (claimed, name) in
        sockets()?.into_iter().filter(|(claimed, _)| inner_pid.is_none_or(|pid| pid == *claimed))
    {
        let call = Call::place(&name, claimed, pid).context("cannot call a process")?;
        if let Some(mut stream) = call.as_ref().and_then(|call| call.stream.as_ref()) {
            // A refusal closes the socket at once, and can still be read.
            _ = stream.write_all(request.as_bytes());
        }
        calls.extend(call);
    }
    let start = Instant::now();
    let answers = calls.into_iter().map(|call| Answer { pid: call.pid, survey: call.hear(start) });
    // A forked child keeps its dead parent's socket open.
    let answers: Vec<Answer> =
        answers.filter(|answer| !matches!(answer.survey, Err(Trouble::Gone))).collect();
    match (pid, &answers[..]) {
        (_, []) => Err(NotFound(explain_absence(pid)).into()),
        (Some(pid), [Answer { survey: Err(trouble @ (Trouble::Refused | Trouble::Version(_))), .. }]) => {
            bail!("cannot ask process {pid}: {trouble}")
        }
        _ => Ok(answers),
    }
}

/// Each with the PID that its name claims.
fn sockets() -> Result<BTreeSet<(u32, String)>> {
    // procfs rejects the whole table for one name with a newline in it, and any user can bind such a name.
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

impl Call {
    /// `None` unless the socket is that of `wanted`, or without that of one of the caller's processes.
    fn place(name: &str, claimed: u32, wanted: Option<u32>) -> io::Result<Option<Self>> {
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
        stream.set_read_timeout(Some(GLANCE))?;
        Ok(is_wanted.then_some(Self { pid: listener.pid, stream: Some(stream) }))
    }

    fn hear(&self, start: Instant) -> Result<Process, Trouble> {
        let mut stream = self.stream.as_ref().ok_or_else(|| self.excuse().unwrap_or(Trouble::Silent))?;
        let (mut reply, mut piece) = (Vec::new(), vec![0; 1 << 16]);
        while reply.last() != Some(&b'\n') {
            match stream.read(&mut piece) {
                Ok(1..) if reply.len() > LONGEST_REPLY || start.elapsed() >= 2 * PATIENCE => {
                    return Err(Trouble::Unreadable("it does not end".to_owned()));
                }
                Ok(len @ 1..) => reply.extend(&piece[..len]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    match self.excuse() {
                        Some(trouble) if start.elapsed() >= SHORT_PATIENCE => return Err(trouble),
                        _ if start.elapsed() >= PATIENCE => return Err(Trouble::Silent),
                        _ => {}
                    }
                }
                // A process that is ending closes its sockets some time before /proc shows it.
                Ok(0) | Err(_) => {
                    std::thread::sleep(SHORT_PATIENCE.saturating_sub(start.elapsed()));
                    return Err(self.excuse().unwrap_or(Trouble::Unreadable("it is cut short".to_owned())));
                }
            }
        }
        decode(&reply)
    }

    /// Why it cannot answer, if /proc knows.
    fn excuse(&self) -> Option<Trouble> {
        match process::state(self.pid?) {
            State::Running => None,
            State::Stopped => Some(Trouble::Stopped),
            State::Traced => Some(Trouble::Traced),
            State::Gone => Some(Trouble::Gone),
        }
    }
}

fn decode(reply: &[u8]) -> Result<Process, Trouble> {
    let unreadable = |error: serde_json::Error| Trouble::Unreadable(error.to_string());
    match serde_json::from_slice::<Reply<IgnoredAny>>(reply).map_err(unreadable)?.version {
        VERSION => serde_json::from_slice::<Reply>(reply).map_err(unreadable)?.survey.ok_or(Trouble::Refused),
        other => Err(Trouble::Version(other)),
    }
}
