//! How a snapshot is asked for: a line of JSON each way, over an abstract Unix stream socket of the process.

use std::io;
use std::os::fd::AsFd;

use nix::sys::socket::{getsockopt, sockopt};
use serde::{Deserialize, Serialize};

use super::Process;

/// This rises when a reader of the previous version would misread a reply.
pub const VERSION: u32 = 1;
/// No list holds more operations than this, whatever a request asks for.
pub const MOST_LISTED: usize = 10_000;
const PREFIX: &str = "rsfab-stat.";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Each list of the reply holds at most this many operations.
    pub limit: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply<T = Process> {
    pub version: u32,
    /// This is `None` if the caller is refused. Its name on the wire is fixed by [`VERSION`].
    #[serde(rename = "survey")]
    pub snapshot: Option<T>,
}

/// Makes a name for this process's socket. Its random part tells apart equal PIDs of different namespaces, and keeps
/// others from taking the name first.
pub(crate) fn new_name() -> io::Result<String> {
    Ok(format!("{PREFIX}{}.{:016x}", std::process::id(), crate::sys::process::random_word()?))
}

/// Returns the PID, in its own namespace, that a socket's name claims. Anyone can take any name, so only [`other_end`]
/// may be trusted.
pub fn claimed_pid(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.split_once('.')?.0.parse().ok()
}

/// Who is at the other end of a socket, as the kernel tells it in the terms of the caller's namespaces.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// This is `None` for a process outside the caller's PID namespace.
    pub pid: Option<u32>,
    /// This is `None` for a user whom the caller's user namespace cannot tell from others.
    pub uid: Option<u32>,
}

impl Credentials {
    pub fn is_own_user(self) -> bool {
        self.uid == Some(rustix::process::geteuid().as_raw())
    }
}

pub fn other_end(socket: &impl AsFd) -> io::Result<Credentials> {
    // rustix's call would not do, because its type cannot hold the PID of 0 that a process of another namespace gets.
    let theirs = getsockopt(socket, sockopt::PeerCredentials)?;
    Ok(Credentials {
        pid: u32::try_from(theirs.pid()).ok().filter(|&pid| pid != 0),
        uid: Some(theirs.uid()).filter(|&uid| crate::sys::users::is_mapped(uid)),
    })
}
