//! The bytes that payloads are made of.

use std::sync::LazyLock;

/// Also the longest slice.
pub(crate) const PERIOD: usize = 300_007;

/// A slice of an endless random pattern.
pub(crate) fn slice(position: usize, len: usize) -> &'static [u8] {
    static TWO_PERIODS: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; PERIOD];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        bytes.repeat(2)
    });
    &TWO_PERIODS[position % PERIOD..][..len]
}
