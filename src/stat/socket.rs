//! How a survey is asked for: a line of JSON each way, over an abstract Unix stream socket of the process.

use std::io;
use std::os::fd::AsFd;

use nix::sys::socket::{getsockopt, sockopt};
use serde::{Deserialize, Serialize};

use super::Process;

/// Rises when a reader of the previous version would misread a reply.
pub const VERSION: u32 = 1;
/// The most operations that a list can be asked to hold.
pub const MOST_LISTED: usize = 10_000;
const PREFIX: &str = "rsfab-stat.";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Request {
    pub limit: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply<T = Process> {
    pub version: u32,
    /// `None` if the caller is refused.
    pub survey: Option<T>,
}

/// The random part keeps apart equal PIDs of different namespaces, and keeps others from taking the name first.
pub(crate) fn new_name() -> io::Result<String> {
    Ok(format!("{PREFIX}{}.{:016x}", std::process::id(), crate::sys::process::random_word()?))
}

/// The PID, in its own namespace, that a socket's name claims. Anyone can take any name: trust only [`other_end`].
pub fn claimed_pid(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.split_once('.')?.0.parse().ok()
}

/// The kernel's word for who connected, or who listens, in the terms of the caller's namespaces.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// `None` for a process outside the caller's PID namespace.
    pub pid: Option<u32>,
    /// `None` for a user whom the caller's user namespace cannot tell from others.
    pub uid: Option<u32>,
}

impl Credentials {
    pub fn is_own_user(self) -> bool {
        self.uid == Some(rustix::process::geteuid().as_raw())
    }
}

pub fn other_end(socket: &impl AsFd) -> io::Result<Credentials> {
    // Not rustix's call, whose type cannot hold the PID of 0.
    let theirs = getsockopt(socket, sockopt::PeerCredentials)?;
    Ok(Credentials {
        pid: u32::try_from(theirs.pid()).ok().filter(|&pid| pid != 0),
        uid: Some(theirs.uid()).filter(|&uid| crate::sys::users::is_mapped(uid)),
    })
}
