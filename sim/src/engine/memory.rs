//! The applications' memory.
//!
//! A trial uses no byte of the arena twice. Bytes that the engine may not touch hold poison, so a stray write shows at
//! the end of the trial, and a stray read shows in what is received.

use std::ops::Range;
use std::sync::atomic::AtomicU8;

use rsfab::api::{Buffer, Span};

use crate::noise;

const ARENA_LEN: usize = 24 << 20;
/// A trial starts nothing new with less than this left, which is enough to finish what it has started.
const RESERVE: usize = 14 << 20;
/// At least so much poison lies between two pieces.
const GUARD_LEN: usize = 8;
static POISON: [u8; 4096] = [0xdb; 4096];

thread_local! {
    static CELLS: &'static [AtomicU8] = Vec::from_iter((0..ARENA_LEN).map(|_| AtomicU8::new(0))).leak();
}

fn cells() -> &'static [AtomicU8] {
    CELLS.with(|cells| *cells)
}

/// Returns bytes that differ for each `id`.
pub(super) fn content(id: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let position = id as usize * 7919 + bytes.len();
        bytes.extend_from_slice(noise::slice(position, (len - bytes.len()).min(noise::PERIOD)));
    }
    bytes
}

/// Panics with the place of the first difference, if there is one.
#[track_caller]
pub(super) fn assert_same(found: &[u8], expected: &[u8], what: std::fmt::Arguments<'_>) {
    if found != expected {
        let offset = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        panic!("{what} has {} bytes for {}, and is wrong at offset {offset}", found.len(), expected.len());
    }
}

/// Some memory in the arena, in any number of pieces.
#[derive(Clone, Debug, Default)]
pub(super) struct Block {
    pieces: Vec<Range<usize>>,
}

impl Block {
    fn in_one_piece(range: Range<usize>) -> Self {
        Self { pieces: vec![range] }
    }

    /// Finds the memory of a span that the engine has taken from a lent buffer.
    pub(super) fn of(span: Span<'_>) -> Self {
        let start = span.start().addr().wrapping_sub(cells().as_ptr().addr());
        assert!(start < ARENA_LEN, "the bulk layer was given memory that no application has lent");
        Self::in_one_piece(start..start + span.len())
    }

    pub(super) fn len(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// Returns the place in the arena of a block that is in one piece.
    pub(super) fn start(&self) -> usize {
        self.pieces[0].start
    }

    /// Both must be in one piece.
    pub(super) fn contains(&self, other: &Self) -> bool {
        self.start() <= other.start() && other.start() + other.len() <= self.start() + self.len()
    }

    pub(super) fn lend(&self) -> Buffer {
        let cells = cells();
        Buffer::of_cells(self.pieces.iter().map(|piece| &cells[piece.clone()]))
    }

    pub(super) fn read(&self) -> Vec<u8> {
        self.lend().to_vec()
    }

    pub(super) fn write(&self, bytes: &[u8]) {
        self.lend().write(0, bytes.into());
    }

    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let mut pieces = Vec::new();
        let mut offset = 0;
        for piece in &self.pieces {
            let start = range.start.saturating_sub(offset);
            let end = range.end.saturating_sub(offset).min(piece.len());
            if start < end {
                pieces.push(piece.start + start..piece.start + end);
            }
            offset += piece.len();
        }
        Self { pieces }
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let meets = |ours: &Range<usize>| {
            other.pieces.iter().any(|theirs| ours.start.max(theirs.start) < ours.end.min(theirs.end))
        };
        self.pieces.iter().any(meets)
    }

    pub(super) fn poison(&self) {
        let mut buffer = self.lend();
        for offset in (0..self.len()).step_by(POISON.len()) {
            buffer.write(offset, POISON[..].into());
        }
    }
}

/// Hands out this thread's memory for one trial.
#[derive(Default)]
pub(super) struct Arena {
    used: usize,
}

impl Arena {
    pub(super) fn is_running_low(&self) -> bool {
        self.used > ARENA_LEN - RESERVE
    }

    /// Returns poisoned memory in one piece, which is aligned for atomics.
    pub(super) fn plain(&mut self, len: usize) -> Block {
        let start = self.used;
        self.used = (start + len + GUARD_LEN).next_multiple_of(size_of::<u64>());
        Block::in_one_piece(start..self.used).poison();
        Block::in_one_piece(start..start + len)
    }

    /// Returns poisoned memory that is now and then in several pieces, of which some may be empty.
    pub(super) fn any(&mut self, len: usize, rng: &mut fastrand::Rng) -> Block {
        let cuts = if rng.u8(..5) == 0 { rng.usize(1..8) } else { 0 };
        let mut pieces = Vec::new();
        let mut left = len;
        for _ in 0..cuts {
            let piece_len = rng.usize(..=left) >> rng.u32(..4);
            pieces.append(&mut self.plain(piece_len).pieces);
            left -= piece_len;
        }
        pieces.append(&mut self.plain(left).pieces);
        Block { pieces }
    }

    /// Is due once the applications have all their memory back, and have poisoned what they expected to be written.
    pub(super) fn assert_untouched(&self) {
        for start in (0..self.used).step_by(POISON.len()) {
            let found = Block::in_one_piece(start..self.used.min(start + POISON.len())).read();
            let what = format_args!("memory that the engine was not to write, from {start} in the arena,");
            assert_same(&found, &POISON[..found.len()], what);
        }
    }
}
