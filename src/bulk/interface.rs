//! What the protocol asks of a bulk layer.

use std::sync::Arc;

use crate::sys::buffer::Buffer;
use crate::sys::span::Span;

bitflags::bitflags! {
    /// What a peer may do with some memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        const READ = 1;
        const WRITE = 2;
    }
}

/// Which way data moves, as seen by the side that posts the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Write,
    Read,
}

impl Direction {
    /// Returns what the other side must allow.
    pub fn access(self) -> Access {
        match self {
            Self::Write => Access::WRITE,
            Self::Read => Access::READ,
        }
    }
}

/// What one end of a connection must tell the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionParameters {
    /// Tells this connection from the earlier ones with the same peer.
    pub id: u64,
    /// Only the bulk layer knows what these mean.
    pub opaque: [u64; 3],
}

/// How a peer names registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    pub address: u64,
    pub remote_key: u32,
}

impl RemoteMemory {
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// Memory that the peer can reach until this is dropped. It must be dropped before the buffer's operation completes,
/// or its region is closed.
pub trait Registration: Send + Sync {
    fn remote_memory(&self) -> RemoteMemory;

    fn size(&self) -> usize;

    /// Connections with the same [`Bulk::adapter`] can share the registration.
    fn adapter(&self) -> usize;

    /// Adds all its bytes to the statistics, since the peer's work leaves no other trace on this side.
    fn count_transfer(&self, peers_direction: Direction);
}

/// One read or write.
#[derive(Debug)]
pub struct WorkRequest<'a> {
    pub direction: Direction,
    /// It stays in use until the work has finished or the connection is dropped.
    pub buffer: &'a Buffer,
    pub offset: usize,
    /// The bulk layer may move less, as where a piece of the buffer ends.
    pub max_len: usize,
    pub remote: RemoteMemory,
}

/// Why a connection is of no more use.
#[derive(Clone, Debug)]
pub enum BulkError {
    /// One side had withdrawn its memory, which is no fault of the fabric.
    MemoryWithdrawn,
    /// The transport wants its queue pairs for another peer, or has better routes.
    Retired,
    Broken(String),
}

/// What has come of asking a transport for a connection.
pub enum Opened {
    Ready(Box<dyn Bulk>),
    /// Routes are being checked, for at most about 100 ms. Ask again at the next poll.
    Later,
    /// The user has been told why, if there is anything to tell.
    Refused,
}

/// One end of a connection to a peer.
///
/// Each side opens one, sends the other its [`Self::parameters`], and passes the other's to [`Self::connect`]. Then the
/// target of a transfer calls [`Self::register`] and sends the key, and the initiator calls [`Self::post`] and
/// [`Self::poll`]. Dropping the connection ends all the access that was posted through it.
pub trait Bulk: Send {
    fn parameters(&self) -> ConnectionParameters;

    fn connect(&mut self, peer: ConnectionParameters) -> std::io::Result<()>;

    /// Identifies the device within this process.
    fn adapter(&self) -> usize;

    /// Registers up to `max_len` bytes from `offset`, as far as they lie in one piece. Returns `None` if it cannot,
    /// after telling the user why.
    fn register(
        &self,
        buffer: &Buffer,
        offset: usize,
        max_len: usize,
        access: Access,
    ) -> Option<Arc<dyn Registration>>;

    /// Whether [`Self::post`] may be called.
    fn has_room(&self) -> bool;

    /// Starts the work and returns its length, which is not 0. Returns `None` if the memory cannot be used.
    fn post(&mut self, work: WorkRequest<'_>) -> Option<usize>;

    /// Calls `finished` for each piece of work that is done, in the order of posting. A read that went through a
    /// bounce buffer comes with its bytes, which the caller copies into place.
    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError>;

    /// Returns why the connection must end, if that is known without a poll.
    fn alert(&self) -> Option<BulkError>;

    /// Has the next finished work wake the helper thread.
    fn arm(&self);

    /// Call this about once a second. It lets [`Self::poll`] notice a device that has stalled.
    fn count_second(&mut self);
}
