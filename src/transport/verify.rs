//! `FI_RSFAB_VERIFY`: a checksum on every frame, from the sender's buffer to the copy that the receiver is given.

use arrayvec::ArrayVec;

use crate::sys::span::Span;

use super::frame::{
    Fill, MAX_WORDS, Origin, RawFrame, SessionEnd, SessionMerge, Sink, VERIFIED, Violation, out_of_line,
};

fn checksum(kind: u16, words: &[u8], payload: &[u8]) -> u64 {
    [&kind.to_le_bytes(), words, payload].into_iter().fold(0, crc32c::crc32c_append).into()
}

/// Returns the frame's kind and words with its checksum added as a last word.
pub(super) fn seal(kind: u16, words: &[u64], payload: Span<'_>) -> (u16, ArrayVec<u64, MAX_WORDS>) {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    (kind | VERIFIED, words.iter().copied().chain([checksum(kind, &bytes, &payload.to_vec())]).collect())
}

/// A sink that checks the frames that are sealed, and passes everything on.
pub(super) struct Verifying<'a, S> {
    pub sink: &'a mut S,
}

impl<S: Sink> Verifying<'_, S> {
    #[cold]
    fn check(sink: &mut S, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let RawFrame { kind, words, payload } = frame;
        let kind = kind & !VERIFIED;
        // The copies are checked and handed over, since the peer can still write the originals.
        let words = words.to_vec();
        let payload = payload.to_vec();
        let sound = words
            .split_last_chunk()
            .filter(|(words, sum)| checksum(kind, words, &payload) == u64::from_le_bytes(**sum));
        let (words, _) =
            sound.ok_or(Violation(&"a frame failed its checksum, so the fabric or memory has damaged it"))?;
        sink.frame(from, RawFrame { kind, words: words.into(), payload: payload[..].into() })
    }
}

impl<S: Sink> Sink for Verifying<'_, S> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        if frame.kind & VERIFIED == 0 {
            self.sink.frame(from, frame)
        } else {
            let sink = &mut *self.sink;
            out_of_line(move || Self::check(sink, from, frame))
        }
    }

    #[inline]
    fn place(&mut self, from: Origin<'_>, kind: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        if kind & VERIFIED == 0 { self.sink.place(from, kind, fill) } else { Ok(None) }
    }

    #[inline(always)]
    fn should_pause(&mut self) -> bool {
        self.sink.should_pause()
    }

    fn session_ended(&mut self, end: SessionEnd) {
        self.sink.session_ended(end);
    }

    fn session_merged(&mut self, merge: SessionMerge) {
        self.sink.session_merged(merge);
    }
}
