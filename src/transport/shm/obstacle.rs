//! Why a pair cannot share memory.

use std::{fmt, io};

use rustix::io::Errno;

// These are the reasons in a refusal. Any other number is the sender's `errno`.
const OTHER_KEY: u32 = u32::MAX;
const OTHER_USER: u32 = u32::MAX - 1;
const WITHDRAWN: u32 = u32::MAX - 2;
const ABSENT: u32 = u32::MAX - 3;

#[derive(Debug)]
pub(crate) enum Obstacle {
    /// No socket here has an endpoint with its name: it has ended, or is on another host with the same identity.
    Absent,
    OtherKey,
    /// The kernel does not say that both run as one user.
    OtherUser,
    /// The peer has given up on this contact.
    Withdrawn,
    /// A system call has failed in this process.
    Ours(io::Error),
    /// A system call has failed in the peer.
    Theirs(io::Error),
}

impl Obstacle {
    /// Returns the reason that a refusal gives for it. [`Self::Absent`] is then about the refusal's own sender.
    pub(crate) fn code(&self) -> u32 {
        match self {
            Self::Absent => ABSENT,
            Self::OtherKey => OTHER_KEY,
            Self::OtherUser => OTHER_USER,
            Self::Ours(error) => error.raw_os_error().unwrap_or(libc::EPROTO) as u32,
            Self::Withdrawn | Self::Theirs(_) => WITHDRAWN,
        }
    }

    pub(crate) fn from_code(code: u32) -> Self {
        match code {
            ABSENT => Self::Absent,
            OTHER_KEY => Self::OtherKey,
            OTHER_USER => Self::OtherUser,
            WITHDRAWN => Self::Withdrawn,
            errno => Self::Theirs(io::Error::from_raw_os_error(errno as i32)),
        }
    }
}

/// The text continues a sentence that starts with the peer.
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("is not on this host, or has closed its endpoint or died"),
            Self::OtherKey => f.write_str(crate::transport::OTHER_KEY),
            Self::OtherUser => f.write_str("runs as another user, who gets no shared memory"),
            Self::Withdrawn => f.write_str("has given up on shared memory; its log says why"),
            Self::Ours(error) => write!(f, "cannot be given shared memory: {error}{}", hint(error)),
            Self::Theirs(error) => write!(f, "refused shared memory: {error}{}", hint(error)),
        }
    }
}

pub(super) fn hint(error: &io::Error) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::TOOMANYREFS) => "; raise ulimit -n",
        Some(Errno::NOMEM) => "; raise ulimit -v or vm.max_map_count",
        Some(Errno::FBIG) => "; raise ulimit -f",
        _ => "",
    }
}
