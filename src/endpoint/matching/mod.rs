//! Matching in MPI's order, at a cost that does not grow with the length of the queues.
//!
//! Both queues are scanned while the match is near the front, as it mostly is, and hashed when it is not. A hash needs
//! an exact key, so entries are grouped by [`Shape`]: which bits a receive ignores, and whether it names a source.
//! The cost grows only with the number of shapes in use at once, of which an MPI has a handful.

mod chains;
mod fifo;
mod posted;
mod unexpected;

pub use posted::{Context, Contextual, Posted};
pub use unexpected::Unexpected;

use crate::transport::name::PeerKey;

/// How far a scan goes before hashing pays.
const SCAN_LIMIT: usize = 16;
pub const ANY_SOURCE: PeerKey = 0;

/// What a message offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub source: PeerKey,
    pub tag: u64,
}

/// What a receive asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub source: PeerKey,
    pub tag: u64,
    pub ignore: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    directed: bool,
    ignore: u64,
}

impl Pattern {
    #[inline(always)]
    fn matches(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && (self.source == label.source || self.source == ANY_SOURCE)
    }

    fn shape(&self) -> Shape {
        Shape { directed: self.source != ANY_SOURCE, ignore: self.ignore }
    }

    fn key(&self) -> Label {
        Label { source: self.source, tag: self.tag & !self.ignore }
    }
}

impl Shape {
    /// The key of the patterns of this shape that match `label`.
    #[inline(always)]
    fn key(self, label: Label) -> Label {
        Label { source: if self.directed { label.source } else { ANY_SOURCE }, tag: label.tag & !self.ignore }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_queues_agree_with_a_plain_list(
            bias in 1..9u8,
            masks in 1..24u64,
            steps in prop::collection::vec((0..11u8, 0..4u64, 0..96u64, 0..24u64), 0..1500),
        ) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut posted_list, mut unexpected_list) = (Vec::<(Pattern, usize)>::new(), Vec::<(Label, usize)>::new());
            for (serial, (action, source, tag, ignore)) in steps.into_iter().enumerate() {
                let context = |serial: usize| serial as u64 % 50;
                if action == 10 {
                    let expected = posted_list.iter().position(|(_, serial)| context(*serial) == tag);
                    let found = posted.find_context((tag, false)).map(|place| posted.remove(place));
                    prop_assert_eq!(found, expected.map(|at| posted_list.remove(at).1));
                } else if (action < bias) == (serial / 300 % 2 == 0) {
                    let pattern = Pattern { source, tag, ignore: ignore % masks };
                    let expected = unexpected_list.iter().position(|(label, _)| pattern.matches(*label));
                    let found = unexpected.find(&pattern).map(|place| unexpected.remove(place));
                    prop_assert_eq!(found, expected.map(|at| unexpected_list.remove(at).1));
                    if found.is_none() {
                        posted.push(pattern, serial);
                        posted_list.push((pattern, serial));
                    }
                } else {
                    let label = Label { source: source % 3 + 1, tag };
                    let expected = posted_list.iter().position(|(pattern, _)| pattern.matches(label));
                    let found = posted.find(label).map(|place| posted.remove(place));
                    prop_assert_eq!(found, expected.map(|at| posted_list.remove(at).1));
                    if found.is_none() {
                        unexpected.push(label, serial);
                        unexpected_list.push((label, serial));
                    }
                }
            }
            let oldest = posted.oldest(7).map(|(_, serial)| serial);
            prop_assert!(oldest.eq(posted_list.iter().take(7).map(|(_, serial)| serial)));
            prop_assert!(unexpected.oldest_first().eq(unexpected_list.iter().map(|(_, serial)| serial)));
        }
    }

    impl Contextual for usize {
        fn context(&self) -> Context {
            (*self as u64 % 50, false)
        }
    }
}
