//! The queue pairs of one connection, and how its two ends agree on them.

use arrayvec::ArrayVec;

use crate::sys::span::Span;
use crate::sys::verbs::{QueueParameters, ReliableQueue, Route};

use super::interface::BulkError;
use super::route::{Ends, MOST_ROUTES};

/// Work of this length and more is split over both rails. Below it, the second would save less than it costs.
pub(super) const STRIPE_LEN: usize = 64 << 10;
/// The first rail's share is a multiple of this.
const STRIPE_UNIT: usize = 4 << 10;
const WORDS_PER_RAIL: usize = 5;

/// A connection's queue pair on one route.
pub(super) struct Rail {
    pub queue: ReliableQueue,
    pub route: Route,
    pub ends: Ends,
    /// Once connected, this is the speed of the slower port.
    pub gigabits: u32,
    /// Its place among the routes that the connection was opened with.
    pub index: usize,
}

pub(super) type Rails = ArrayVec<Rail, MOST_ROUTES>;

/// What the peer has said of one of its rails.
#[derive(Clone, Copy)]
struct PeersRail {
    /// These are as we see them.
    ends: Ends,
    queue: QueueParameters,
    gigabits: u32,
}

/// Encodes our side of a connection. The rails are ordered as the side with the higher `precedence` has them.
pub(super) fn describe(rails: &Rails, precedence: u64) -> Vec<u8> {
    let words = |rail: &Rail| -> [u64; WORDS_PER_RAIL] {
        let QueueParameters { number, first_sequence, mtu, reads } = rail.queue.parameters();
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let Ends { own, theirs } = rail.ends;
        [own, theirs, pair(number, first_sequence), pair(mtu, reads.into()), rail.gigabits.into()]
    };
    [precedence].into_iter().chain(rails.iter().flat_map(words)).flat_map(u64::to_le_bytes).collect()
}

fn decode_rail(words: Span<'_>) -> PeersRail {
    let [theirs, own, queue, limits, gigabits] = std::array::from_fn(|index| words.word(index));
    let queue = QueueParameters {
        number: queue as u32,
        first_sequence: (queue >> 32) as u32,
        mtu: limits as u32,
        reads: (limits >> 32) as u8,
    };
    PeersRail { ends: Ends { own, theirs }, queue, gigabits: gigabits as u32 }
}

/// Keeps the rails that the peer has offered too, puts them in the order that it will, and connects them.
pub(super) fn connect(rails: &mut Rails, precedence: u64, parameters: Span<'_>) -> Result<(), BulkError> {
    let offered =
        (0..MOST_ROUTES).map(|index| parameters.skip(size_of::<u64>() * (1 + index * WORDS_PER_RAIL)));
    let offered: ArrayVec<PeersRail, MOST_ROUTES> =
        offered.take_while(|words| !words.is_empty()).map(decode_rail).collect();
    let position = |rail: &Rail| offered.iter().position(|peers| peers.ends == rail.ends);
    rails.retain(|rail| position(rail).is_some());
    if rails.is_empty() {
        log::info!("transfers with a peer are copied for now, because the two sides have no route in common");
        return Err(BulkError::Unusable);
    }
    if parameters.word(0) > precedence {
        rails.sort_by_key(position);
    }
    for rail in rails {
        let Some(peers) = position(rail).map(|position| offered[position]) else { continue };
        rail.gigabits = rail.gigabits.min(peers.gigabits).max(1);
        rail.queue.connect(rail.route, peers.queue).map_err(|error| BulkError::Broken(error.to_string()))?;
    }
    Ok(())
}

/// Returns the rails that memory of this length is registered on, and that work of this length uses.
#[inline]
pub(super) fn for_len(rails: &[Rail], len: usize) -> &[Rail] {
    if len < STRIPE_LEN { &rails[..1] } else { rails }
}

/// Returns how much of some striped work the first rail takes, which leaves some for the second.
pub(super) fn first_share(len: usize, gigabits: [u32; 2]) -> usize {
    let [first, second] = gigabits.map(|speed| speed as usize);
    (len * first / (first + second)).next_multiple_of(STRIPE_UNIT).clamp(STRIPE_UNIT, len - STRIPE_UNIT)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_the_speeds_and_are_never_empty() {
        assert_eq!(first_share(1 << 20, [200, 200]), 512 << 10);
        assert_eq!(first_share(1 << 20, [100, 300]), 256 << 10);
        assert_eq!(first_share(STRIPE_LEN, [u32::MAX, 1]), STRIPE_LEN - STRIPE_UNIT);
        assert_eq!(first_share(STRIPE_LEN, [1, u32::MAX]), STRIPE_UNIT);
    }
}
