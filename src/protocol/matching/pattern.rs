//! The rule by which a message matches a receive.

use crate::transport::name::PeerKey;

/// A scan that goes further than this makes hashing pay.
pub(crate) const SCAN_LIMIT: usize = 16;
pub(crate) const ANY_SOURCE: PeerKey = 0;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub source: PeerKey,
    pub tag: u64,
}

/// What a receive asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub source: PeerKey,
    pub tag: u64,
    pub ignore: u64,
}

/// Which parts of a label a pattern compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    is_directed: bool,
    pub ignore: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn matches(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && (self.source == label.source || self.source == ANY_SOURCE)
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape { is_directed: self.source != ANY_SOURCE, ignore: self.ignore }
    }

    /// Returns what the pattern is hashed by, among those of its shape.
    pub(crate) fn key(&self) -> Label {
        Label { source: self.source, tag: self.tag & !self.ignore }
    }
}

impl Shape {
    /// Returns the key of the patterns of this shape that match `label`.
    #[inline(always)]
    pub(crate) fn key(self, label: Label) -> Label {
        let source = if self.is_directed { label.source } else { ANY_SOURCE };
        Label { source, tag: label.tag & !self.ignore }
    }
}
