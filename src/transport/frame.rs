//! What a path carries, and how it hands it over.

use crate::error::Failure;
use crate::sys::span::{Span, SpanMut};

use super::directory::Directory;
use super::name::PeerKey;

/// The largest payload that every path takes whole.
pub const MAX_PAYLOAD: usize = 8 << 10;
/// The most header words in a frame.
pub const MAX_WORDS: usize = 6;

// The bits of a frame's kind that paths understand. The top bit must be 0.
/// Someone waits for the peer to consume the frame.
pub const AWAITED: u16 = 1 << 6;
/// The frame counts as a message in the statistics.
pub(crate) const COUNTED: u16 = 1 << 7;
/// Another frame follows at once.
pub const FOLLOWED: u16 = 1 << 8;
/// The last word is a checksum. The transport sets this bit, and clears it before a [`Sink`] sees the frame.
pub(crate) const VERIFIED: u16 = 1 << 9;

/// A session's index among those of its transport. It is reused after [`Sink::session_ended`].
pub type Peer = usize;

/// A local endpoint's index within its domain. It is reused once the endpoint has been removed.
pub type EndpointIndex = usize;

/// The session that a frame came by.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// The local endpoint that the frame is for.
    pub endpoint: EndpointIndex,
    pub peer: Peer,
    pub key: PeerKey,
    pub(super) directory: &'a Directory,
}

impl Origin<'_> {
    pub fn name(&self) -> super::name::Name {
        self.directory[self.peer].name
    }

    /// Whether the path may have RDMA, which is worth using for any read or write.
    pub fn has_rdma(&self) -> bool {
        self.directory[self.peer].path == crate::settings::Paths::VERBS
    }

    pub fn is_on_host(&self) -> bool {
        !self.directory[self.peer].is_on_network()
    }
}

#[cfg(test)]
impl Origin<'static> {
    pub fn nobody() -> Self {
        Self { endpoint: 0, peer: 0, key: 1, directory: Box::leak(Box::default()) }
    }
}

impl std::fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.directory[self.peer].fmt(f)
    }
}

/// A position in the stream of frames to one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceNumber(pub u32);

impl SequenceNumber {
    #[inline(always)]
    pub fn has_reached(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) as i32 >= 0
    }
}

/// The payload of a frame to be sent. It is written at most once, and only when there is room for it.
pub trait Payload {
    /// Returns the longest that it can turn out to be.
    fn most(&self) -> usize;
    /// Writes it at the start of `room`, and returns its length.
    fn write(&mut self, room: SpanMut<'_>) -> usize;

    /// May be called in place of [`Self::write`]. Returns the bytes, in `scratch` unless they lie ready.
    fn staged<'a>(&'a mut self, scratch: &'a mut [u8]) -> Span<'a> {
        let len = self.write((&mut *scratch).into());
        scratch[..len].into()
    }

    /// May be called in place of [`Self::write`], to have `copy` write each of its pieces.
    fn write_by(&mut self, room: SpanMut<'_>, scratch: &mut [u8], copy: CopyInto) -> usize {
        copy(room, self.staged(scratch))
    }
}

/// Copies as many of the bytes as fit, and returns how many.
type CopyInto = fn(SpanMut<'_>, Span<'_>) -> usize;

impl Payload for Span<'_> {
    #[inline(always)]
    fn most(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn write(&mut self, mut room: SpanMut<'_>) -> usize {
        room.fill(*self)
    }

    #[inline(always)]
    fn staged<'a>(&'a mut self, _: &'a mut [u8]) -> Span<'a> {
        *self
    }
}

/// A payload that a function writes in place.
pub struct Packed<F> {
    max_len: usize,
    pack: F,
}

impl<F> Packed<F> {
    /// `pack` is given room for `max_len` bytes, and returns how many it has written.
    #[inline(always)]
    pub fn new(max_len: usize, pack: F) -> Self {
        Self { max_len, pack }
    }
}

impl<F: FnMut(SpanMut<'_>) -> usize> Payload for Packed<F> {
    #[inline(always)]
    fn most(&self) -> usize {
        self.max_len
    }

    #[inline(always)]
    fn write(&mut self, room: SpanMut<'_>) -> usize {
        (self.pack)(room).min(self.max_len)
    }
}

/// A payload that lies in several pieces.
pub struct Gathered<I> {
    len: usize,
    pieces: I,
}

impl<'a, I: Iterator<Item = Span<'a>> + Clone> Gathered<I> {
    #[inline(always)]
    pub fn new(pieces: I) -> Self {
        Self { len: pieces.clone().fold(0, |len: usize, piece| len.saturating_add(piece.len())), pieces }
    }
}

impl<'a, I: Iterator<Item = Span<'a>> + Clone> Payload for Gathered<I> {
    #[inline(always)]
    fn most(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn write(&mut self, room: SpanMut<'_>) -> usize {
        self.write_by(room, &mut [], |mut room, piece| room.fill(piece))
    }

    #[inline(always)]
    fn write_by(&mut self, mut room: SpanMut<'_>, _: &mut [u8], copy: CopyInto) -> usize {
        self.pieces.clone().fold(0, |done, piece| done + copy(room.reborrow().skip(done), piece))
    }
}

/// Runs a [`Sink`]'s slow path. Its [`Origin`] and frame are then stored only where this is called. As plain arguments
/// they would be stored for every frame, ahead of the fast path.
#[inline(never)]
pub(crate) fn out_of_line<R>(slow_path: impl FnOnce() -> R) -> R {
    slow_path()
}

/// A received frame. The peer may still be able to write its bytes, so read each once.
#[derive(Clone, Copy, Debug)]
pub struct RawFrame<'a> {
    pub kind: u16,
    pub words: Span<'a>,
    pub payload: Span<'a>,
}

/// The peer did something that no rsfab does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static &'static str);

/// A session that is over. Its [`Peer`] index may go to the next.
#[derive(Clone, Debug)]
pub struct SessionEnd {
    pub endpoint: EndpointIndex,
    pub peer: Peer,
    pub key: PeerKey,
    /// The peer had consumed the frames up to here.
    pub consumed: SequenceNumber,
    pub failure: Failure,
}

/// A socket address has answered with its endpoint's name. Nothing had been sent to it.
#[derive(Clone, Copy, Debug)]
pub struct SessionMerge {
    pub endpoint: EndpointIndex,
    /// The session that was started for the socket address.
    pub from: Peer,
    /// The key of that address.
    pub alias: PeerKey,
    /// The session that goes on. It is another one if the endpoint was known already.
    pub into: Peer,
    /// The key that the endpoint calls itself by.
    pub key: PeerKey,
}

/// Writes the next bytes of a payload at the start of the room that it is given, and returns how many. That may be none.
pub type Fill<'a> = &'a mut dyn FnMut(SpanMut<'_>) -> usize;

/// The layer above. It never refuses a well-formed frame.
pub trait Sink {
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation>;
    /// Takes a piece of a frame without words, as [`Self::frame`] would, by having `fill` write it where it belongs.
    /// Returns its length, or `None` if there is no such place.
    fn place(&mut self, _from: Origin<'_>, _kind: u16, _fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        Ok(None)
    }
    /// This is asked after each frame, where the next can wait in place at no cost. Returning true leaves that for the
    /// next poll.
    #[inline(always)]
    fn should_pause(&mut self) -> bool {
        false
    }
    fn session_ended(&mut self, end: SessionEnd);
    fn session_merged(&mut self, merge: SessionMerge);
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sent corrupt data: {}", self.0)
    }
}
