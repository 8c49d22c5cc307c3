//! Handing frames to the transport.

use std::ops::Range;

use crate::sys::buffer::{Buffer, CudaError};
use crate::sys::span::Span;
use crate::sys::staging::Reader;
use crate::transport::Transport;
use crate::transport::frame::Peer;

use super::frame::{Frame, Hints};

/// A peer that keeps up could otherwise hold the poll for a whole transfer, while nothing is received.
const BYTES_PER_TURN: usize = 256 << 10;

/// The path is full, or this peer's turn is over.
#[derive(Debug)]
pub(super) struct Blocked;

/// Why no more of a payload has left.
#[derive(Debug)]
pub(super) enum Halt {
    Blocked,
    /// It is in device memory that cannot be read, so the rest never will.
    Failed(Box<CudaError>),
}

impl From<Blocked> for Halt {
    #[inline(always)]
    fn from(_: Blocked) -> Self {
        Self::Blocked
    }
}

/// How far earlier turns have come with the first request.
pub(super) struct RequestProgress<'a> {
    pub sent: &'a mut Option<usize>,
    pub reader: &'a mut Option<Box<Reader>>,
}

/// A buffer that is being sent, with the state that stages it if it is on a device.
pub(super) struct Source<'a> {
    pub buffer: &'a Buffer,
    pub reader: &'a mut Option<Box<Reader>>,
}

/// Sends one whole frame outside any turn, as the fast paths do. Returns false if there is no room.
#[inline(always)]
pub(super) fn send_frame<T: Transport>(
    transport: &mut T,
    peer: Peer,
    frame: Frame,
    hints: Hints,
    payload: Span<'_>,
) -> bool {
    frame.encode(
        hints,
        #[inline(always)]
        |kind, words| transport.send(peer, kind, words, payload),
    )
}

/// Sends frames to one peer for one turn of the scheduler, and keeps count of them.
pub(super) struct FrameWriter<'a, T> {
    pub transport: &'a mut T,
    pub peer: Peer,
    /// It counts the frames and the payload bytes of this turn.
    effort: usize,
    /// The transport decides by this whether to wait for more.
    pub last_kind: u16,
}

impl<'a, T: Transport> FrameWriter<'a, T> {
    #[inline(always)]
    pub(super) fn new(transport: &'a mut T, peer: Peer) -> Self {
        Self { transport, peer, effort: 0, last_kind: 0 }
    }

    #[inline(always)]
    pub(super) fn has_sent(&self) -> bool {
        self.effort > 0
    }

    /// Sends a frame with all of `payload`, which fits one.
    #[inline(always)]
    pub(super) fn send(&mut self, frame: Frame, hints: Hints, payload: Span<'_>) -> Result<(), Blocked> {
        frame.encode(
            hints,
            #[inline(always)]
            |kind, words| self.send_encoded(kind, words, payload),
        )
    }

    fn send_encoded(&mut self, kind: u16, words: &[u64], payload: Span<'_>) -> Result<(), Blocked> {
        if !self.transport.send(self.peer, kind, words, payload) {
            return Err(Blocked);
        }
        self.effort += 1 + payload.len();
        self.last_kind = kind;
        Ok(())
    }

    /// Sends a frame with as much of `payload` as suits the path, and returns how much.
    #[inline(always)]
    pub(super) fn stream(&mut self, frame: Frame, hints: Hints, payload: Span<'_>) -> Result<usize, Blocked> {
        frame.encode(
            hints,
            #[inline(always)]
            |kind, words| self.stream_encoded(kind, words, payload),
        )
    }

    fn stream_encoded(&mut self, kind: u16, words: &[u64], payload: Span<'_>) -> Result<usize, Blocked> {
        if self.effort >= BYTES_PER_TURN && !self.transport.has_partial_burst(self.peer) {
            return Err(Blocked);
        }
        let len = self.transport.stream(self.peer, kind, words, payload).ok_or(Blocked)?;
        self.effort += 1 + len;
        self.last_kind = kind;
        Ok(len)
    }

    /// Does the same for the first of some bytes of a buffer.
    #[inline(always)]
    pub(super) fn stream_from(
        &mut self,
        frame: Frame,
        hints: Hints,
        source: &mut Source<'_>,
        bytes: Range<usize>,
    ) -> Result<usize, Halt> {
        if source.buffer.is_on_device() {
            return self.stream_from_device(frame, hints, source, bytes);
        }
        Ok(self.stream(frame, hints, source.buffer.run_at(bytes.start).take(bytes.end - bytes.start))?)
    }

    #[inline(never)]
    fn stream_from_device(
        &mut self,
        frame: Frame,
        hints: Hints,
        source: &mut Source<'_>,
        bytes: Range<usize>,
    ) -> Result<usize, Halt> {
        let outcome = match source.reader.get_or_insert_default().read(source.buffer, bytes.clone()) {
            Ok(payload) => Ok(self.stream(frame, hints, payload)?),
            Err(error) => Err(Halt::Failed(error.into())),
        };
        if !outcome.as_ref().is_ok_and(|&sent| sent < bytes.len()) {
            *source.reader = None;
        }
        outcome
    }

    /// Sends a request as its `first` frame and then as continuations. `progress` is kept up to date for the next turn.
    #[inline(always)]
    pub(super) fn stream_request(
        &mut self,
        first: Frame,
        hints: Hints,
        buffer: &Buffer,
        progress: RequestProgress<'_>,
    ) -> Result<(), Halt> {
        let RequestProgress { sent: progress, reader } = progress;
        let (source, len) = (&mut Source { buffer, reader }, buffer.len());
        let mut sent = match *progress {
            Some(sent) => sent,
            None => self.stream_from(first, hints, source, 0..len)?,
        };
        while sent < len {
            *progress = Some(sent);
            sent += self.stream_from(Frame::Continuation, hints, source, sent..len)?;
        }
        Ok(())
    }
}
