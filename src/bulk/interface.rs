//! What the protocol asks of a bulk layer.

use std::any::Any;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::sys::buffer::Buffer;
use crate::sys::device_buffer::Run;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::route::MOST_ROUTES;

/// Up to here a copy through a bounce buffer costs less than finding a registration.
pub const BOUNCE_LEN: usize = 8 << 10;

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

/// How a peer names registered memory. It is good only for the connection that it was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    pub address: u64,
    /// Only the bulk layer knows what this means.
    pub remote_key: u64,
}

impl RemoteMemory {
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// What memory is registered for.
#[derive(Clone, Copy, Debug)]
pub enum Usage {
    /// Our own work reads or writes it. No peer can reach it.
    Local(Direction),
    /// The peer reads a message from it.
    Send,
    /// The peer reaches the region whose [`RegionScope`] has this id.
    Region { scope: u64, access: Access },
}

/// The bytes of a buffer that a transfer has yet to register. The bulk layer takes one *chunk* from their start.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    /// This is greater than the offset.
    pub end: usize,
    pub usage: Usage,
}

/// A chunk that is registered. It must be dropped before its operation completes or its region is closed.
///
/// The bulk layer may keep the memory registered after that, and its key then stays valid. [`AccessEnd`] says
/// what is sure to end a peer's access.
pub struct Registration {
    /// This names the first byte.
    pub remote: RemoteMemory,
    pub len: usize,
    pub is_on_device: bool,
    /// Only the bulk layer knows what these are.
    pub pins: ArrayVec<Arc<dyn Any + Send + Sync>, MOST_ROUTES>,
}

/// Stands for what the bulk layer keeps of one region. Once this and the region's registrations have been dropped, no
/// key of the region is valid.
pub trait RegionScope: Send {
    fn id(&self) -> u64;
}

/// What ends a peer's access to the memory that it has keys of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessEnd {
    /// Dropping our end of the connection does, and for one region so does dropping its [`RegionScope`].
    Scope,
    /// Only dropping our end does.
    OwnEnd,
    /// The peer's work goes on until it has dropped its own end.
    PeersEnd,
}

/// One read or write.
pub struct WorkRequest<'a> {
    pub direction: Direction,
    /// These bytes stay in use until the work has finished or the connection is dropped. The bulk layer may move only
    /// the first of them.
    pub local: Run<'a>,
    /// It covers those bytes. Without it they are in host memory, and go through a bounce buffer.
    pub registration: Option<&'a Registration>,
    /// The bytes from here lie in one chunk of the peer's.
    pub remote: RemoteMemory,
}

/// Why a connection is of no more use.
#[derive(Clone, Debug)]
pub enum BulkError {
    /// The fabric is not at fault, as when one side has withdrawn its memory or the transport has better routes.
    Interrupted,
    /// This host lacks something, and the user has been told.
    Unusable,
    Broken(String),
}

/// Why a connection is to end though none of its work has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alert {
    /// It has been evicted, or there are better routes. The work that both sides have posted can still finish.
    Drain,
    /// Its work will not finish.
    End,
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
/// side that lends memory registers it and sends the keys, and the other calls [`Self::post`] and [`Self::poll`].
/// Dropping the connection ends our access through it, and the peer's as [`Self::access_end`] says.
pub trait Bulk: Send {
    /// Returns what the other end must know, which fits one frame. Call it before [`Self::connect`].
    fn parameters(&self) -> Vec<u8>;

    fn connect(&mut self, parameters: Span<'_>) -> Result<(), BulkError>;

    /// Call this before [`Self::find`] or a registration, if the application may have run or a frame have come since the
    /// last call. Lookups in one batch share the check that their memory has not been replaced.
    fn begin_batch(&mut self);

    /// Returns the first chunk of a part, if that is registered already. This is quick.
    fn find(&self, part: Part<'_>) -> Option<Registration>;

    /// Finds or registers that chunk, which is slow. Memory whose registration cannot be kept is registered only if
    /// `may_pin_once`. The user is told of a failure.
    fn register(&self, part: Part<'_>, may_pin_once: bool) -> Option<Registration>;

    /// Registers all of a region that is in one piece.
    fn register_region(&self, memory: &Buffer, scope: u64, access: Access) -> Option<Registration>;

    /// The scope serves for every connection of the process.
    fn new_region_scope(&self) -> Box<dyn RegionScope>;

    /// Connections for which this is the same can share registrations.
    fn domains(&self) -> [usize; MOST_ROUTES];

    /// Returns something that the other end must hear before it gets further keys. It fits one frame.
    fn take_notice(&self) -> Option<Vec<u8>> {
        None
    }

    /// Whether there is such a notice. One can come of a registration, and of [`Self::count_second`].
    fn has_notices(&self) -> bool {
        false
    }

    fn on_notice(&mut self, _notice: Span<'_>) -> Result<(), Violation> {
        Err(Violation(&"a notice that its connection has no use for"))
    }

    fn access_end(&self, _is_on_device: bool) -> AccessEnd {
        AccessEnd::Scope
    }

    /// Whether dropping this end would have to wait for the peer.
    fn is_peer_copying(&self) -> bool {
        false
    }

    /// Whether it has a way between these two kinds of memory.
    fn can_move(&self, _local: &Buffer, _remote: RemoteMemory) -> bool {
        true
    }

    /// Whether [`Self::post`] does the work itself, and so keeps its caller until that has finished.
    fn uses_processor(&self, _remote: RemoteMemory) -> bool {
        false
    }

    /// Starts the work and returns its length, which is not 0. Returns `None` if there is no room until some has
    /// finished.
    fn post(&mut self, work: WorkRequest<'_>) -> Result<Option<usize>, BulkError>;

    /// Calls `finished` for each piece of work that is done, in the order of posting. A read that went through a
    /// bounce buffer comes with its bytes, which the caller copies into place.
    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError>;

    fn alert(&self) -> Option<Alert>;

    /// Has the next finished work wake the helper thread.
    fn arm(&self);

    /// Call this about once a second. It lets the connection notice a device that has stalled or stopped.
    fn count_second(&mut self);

    /// Says that the peer is draining the connection, so that our work on it must not stay stuck for long.
    fn note_peer_draining(&self);

    /// Says that the peer has a region's key, so that the connection may be in use when it seems idle.
    fn expect_unseen_use(&self);

    /// Adds bytes that the peer has moved to the statistics, since its work leaves no other trace on this side.
    fn count_served(&self, peers_direction: Direction, len: usize, is_on_device: bool);

    /// Adds a read or a write that needed no frame to the statistics.
    fn count_operation_by_key(&self) {}

    /// Adds a frame that steers a transfer to the statistics.
    fn count_frame(&self);
}
