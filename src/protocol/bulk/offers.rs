//! The keys that an RTS lists, and keeping them until its message is matched.

use hashbrown::HashMap;

use crate::bulk::RemoteMemory;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::limits::{MOST_CHUNKS, OUT_OF_TURN};

/// Further offers are not kept, so their messages come in frames.
const MOST_OFFERS: usize = 1 << 16;
/// The same goes once the offers list so many chunks.
const MOST_LISTED: usize = 1 << 17;

/// A part of the lender's memory, with its key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub len: u64,
    pub memory: RemoteMemory,
}

impl Chunk {
    const WORDS: usize = 3;
    const ENCODED_LEN: usize = Self::WORDS * size_of::<u64>();

    pub(crate) fn encode(self) -> [u64; Self::WORDS] {
        [self.len, self.memory.address, self.memory.remote_key].map(u64::to_le)
    }

    fn decode(list: Span<'_>, index: usize) -> Self {
        let word = |offset| list.word(index * Self::WORDS + offset);
        Self { len: word(0), memory: RemoteMemory { address: word(1), remote_key: word(2) } }
    }
}

/// The peer's messages that may be read, and that no receive has taken yet. They are known by their transfers' numbers.
#[derive(Default)]
pub(crate) struct Offers {
    chunks: HashMap<u64, Vec<Chunk>>,
    listed: usize,
}

impl Offers {
    /// `list` is the payload of the RTS.
    pub(crate) fn insert(&mut self, number: u64, list: Span<'_>) -> Result<(), Violation> {
        let count = list.len() / Chunk::ENCODED_LEN;
        if count > MOST_CHUNKS || self.chunks.contains_key(&number) {
            return Err(OUT_OF_TURN);
        }
        if self.chunks.len() < MOST_OFFERS && self.listed < MOST_LISTED {
            self.listed += count;
            self.chunks.insert(number, (0..count).map(|index| Chunk::decode(list, index)).collect());
        }
        Ok(())
    }

    /// Takes the first chunk of an offer that listed none. One for no offer has crossed our plain CTS.
    pub(crate) fn on_chunk(&mut self, number: u64, chunk: Chunk) -> Result<(), Violation> {
        match self.chunks.get_mut(&number) {
            Some(chunks) if chunks.is_empty() => {
                chunks.push(chunk);
                self.listed += 1;
                Ok(())
            }
            Some(_) => Err(OUT_OF_TURN),
            None => Ok(()),
        }
    }

    pub(crate) fn take(&mut self, number: u64) -> Option<Vec<Chunk>> {
        self.chunks.remove(&number).inspect(|chunks| self.listed -= chunks.len())
    }

    /// The offers stand, but their keys must be asked for.
    pub(crate) fn forget_keys(&mut self) {
        if std::mem::take(&mut self.listed) > 0 {
            self.chunks.values_mut().for_each(|chunks| *chunks = Vec::new());
        }
    }

    /// Gives back the memory of a flood.
    pub(crate) fn shrink(&mut self) {
        self.chunks.shrink_to(4 * self.chunks.len().max(MOST_CHUNKS));
    }
}
