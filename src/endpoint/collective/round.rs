//! One member's part in one collective operation. Every kind goes up the tree and down again, so none completes before
//! all have begun. A failure takes the place of the data, and so reaches every member that needed that.

use std::ops::Range;

use crate::arithmetic::Arithmetic;
use crate::error::{Failure, Fault};
use crate::sys::buffer::Buffer;

use super::tree::{Above, Tree};

pub type Value = Result<Vec<u8>, Failure>;

/// A root is an address when the call is made, and a position afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Barrier,
    Broadcast {
        root: u64,
    },
    Scatter {
        root: u64,
    },
    /// Without a root, every member gets the result.
    Gather {
        root: Option<u64>,
    },
    Reduce {
        root: Option<u64>,
        arithmetic: Arithmetic,
    },
}

impl Pattern {
    pub(super) fn root_mut(&mut self) -> Option<&mut u64> {
        match self {
            Self::Barrier => None,
            Self::Broadcast { root } | Self::Scatter { root } => Some(root),
            Self::Gather { root } | Self::Reduce { root, .. } => root.as_mut(),
        }
    }

    /// How many parts a member with this position gives, and how many it gets.
    pub(super) fn parts(self, position: usize, members: usize) -> (usize, usize) {
        let is = |root: Option<u64>| usize::from(root.is_none_or(|root| root == position as u64));
        match self {
            Self::Barrier => (0, 0),
            Self::Broadcast { root } => (is(Some(root)), 1 - is(Some(root))),
            Self::Scatter { root } => (is(Some(root)) * members, 1),
            Self::Gather { root } => (1, is(root) * members),
            Self::Reduce { root, .. } => (1, is(root)),
        }
    }
}

/// How a round reaches its neighbours, by their positions.
pub trait Post {
    fn send(&mut self, to: usize, value: Result<&[u8], &Failure>);
    fn take(&mut self, from: usize) -> Option<Value>;
}

#[derive(Debug)]
pub struct Round {
    pattern: Pattern,
    /// The bytes of one member's part.
    part: usize,
    value: Value,
    result: Buffer,
    children_heard: usize,
    has_gone_up: bool,
}

impl Round {
    pub fn new(pattern: Pattern, part: usize, input: &Buffer, result: Buffer, tree: &Tree) -> Self {
        let mut bytes =
            if pattern.parts(tree.own, tree.members.len()).0 > 0 { input.to_vec() } else { Vec::new() };
        if matches!(pattern, Pattern::Scatter { .. }) && !bytes.is_empty() {
            bytes = tree.members.iter().flat_map(|index| &bytes[index * part..][..part]).copied().collect();
        }
        Self { pattern, part, value: Ok(bytes), result, children_heard: 0, has_gone_up: false }
    }

    /// Differs between members whose calls differ in one respect, and almost surely if they do in several. It is
    /// computed for every message, so it is no cryptographic hash.
    pub fn signature(&self) -> u64 {
        let (kind, root, arithmetic) = match self.pattern {
            Pattern::Barrier => (0, None, None),
            Pattern::Broadcast { root } => (1, Some(root), None),
            Pattern::Scatter { root } => (2, Some(root), None),
            Pattern::Gather { root } => (3, root, None),
            Pattern::Reduce { root, arithmetic } => (4, root, Some(arithmetic)),
        };
        let terms = arithmetic.map_or(0, |Arithmetic { datatype, op }| datatype as u64 | (op as u64) << 8);
        let call = kind | terms << 8 | root.map_or(0, |root| root + 1) << 24;
        // The factor is odd, so no two lengths give the same product.
        call ^ (self.part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// What a neighbour that has made the same call sends at most, a failure's text aside.
    pub fn longest_message(&self, tree: &Tree) -> usize {
        self.part * tree.members.len()
    }

    /// The neighbour whose message it needs next.
    pub fn awaited(&self, tree: &Tree) -> Option<usize> {
        tree.neighbours().nth(self.children_heard)
    }

    /// Goes as far as it can, and gives the outcome once there is one.
    pub fn advance(&mut self, tree: &Tree, post: &mut impl Post) -> Option<Result<(), Failure>> {
        while let Some(child) = tree.children.get(self.children_heard) {
            self.append(post.take(child.start)?);
            self.children_heard += 1;
        }
        if let Above::Parent(above) | Above::Partner(above) = tree.above {
            if !std::mem::replace(&mut self.has_gone_up, true) {
                post.send(above, self.value.as_deref());
            }
            let theirs = post.take(above)?;
            match tree.above {
                Above::Partner(_) if above > tree.own => self.append(theirs),
                Above::Partner(_) => {
                    let ours = std::mem::replace(&mut self.value, theirs);
                    self.append(ours);
                }
                _ => self.value = theirs,
            }
        }
        // A scatter's value is cut down to the subtree on its way, so only the top starts at position 0.
        let first = if matches!(tree.above, Above::Parent(_)) { tree.own } else { 0 };
        for child in tree.children.iter().rev() {
            post.send(child.start, self.value.as_ref().map(|bytes| self.share(bytes, child, first)));
        }
        Some(self.deliver(tree, first))
    }

    /// Adds the value of the positions that follow ours.
    fn append(&mut self, theirs: Value) {
        match (&mut self.value, theirs, self.pattern) {
            (Err(_), ..) => {}
            (Ok(_), Err(failure), _) => self.value = Err(failure),
            (Ok(ours), Ok(theirs), Pattern::Reduce { arithmetic, .. }) => {
                arithmetic.apply(ours, &theirs, &[])
            }
            (Ok(ours), Ok(theirs), _) if ours.is_empty() => *ours = theirs,
            (Ok(ours), Ok(theirs), _) => ours.extend(theirs),
        }
    }

    /// What the members at `positions` need of `bytes`.
    fn share<'a>(&self, bytes: &'a [u8], positions: &Range<usize>, first: usize) -> &'a [u8] {
        match self.pattern {
            Pattern::Scatter { .. } => bytes
                .get((positions.start - first) * self.part..(positions.end - first) * self.part)
                .unwrap_or_default(),
            Pattern::Gather { root: Some(root) } | Pattern::Reduce { root: Some(root), .. }
                if !positions.contains(&(root as usize)) =>
            {
                &[]
            }
            _ => bytes,
        }
    }

    fn deliver(&mut self, tree: &Tree, first: usize) -> Result<(), Failure> {
        let all = std::mem::replace(&mut self.value, Ok(Vec::new()))?;
        let (bytes, (_, parts)) = (
            self.share(&all, &(tree.own..tree.own + 1), first),
            self.pattern.parts(tree.own, tree.members.len()),
        );
        if parts * self.part == 0 {
            return Ok(());
        } else if bytes.len() != parts * self.part {
            return Err(Failure::new(Fault::Corrupt, "a member of the group sent the wrong length"));
        }
        match self.pattern {
            Pattern::Gather { .. } => {
                let places = tree.members.iter().map(|index| index * self.part);
                places
                    .zip(bytes.chunks(self.part))
                    .for_each(|(place, part)| self.result.write(place, part.into()));
            }
            _ => self.result.write(0, bytes.into()),
        }
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn signatures_are_fixed_and_tell_calls_apart() {
        let signature = |pattern, part| {
            let (value, result) = (Ok(Vec::new()), Buffer::EMPTY);
            Round { pattern, part, value, result, children_heard: 0, has_gone_up: false }.signature()
        };
        assert_eq!(signature(Pattern::Scatter { root: 2 }, 1), 0x9e37_79b9_7c4a_7c17);
        let sums = [4, 5].map(|datatype| Arithmetic::new(datatype, 2).unwrap());
        let mut patterns = vec![Pattern::Barrier];
        for root in [None, Some(0), Some(1), Some(70_000)] {
            patterns.extend(
                root.into_iter().flat_map(|root| [Pattern::Broadcast { root }, Pattern::Scatter { root }]),
            );
            patterns.extend(sums.map(|arithmetic| Pattern::Reduce { root, arithmetic }));
            patterns.push(Pattern::Gather { root });
        }
        let all = patterns.iter().flat_map(|&pattern| (0..1000).map(move |part| signature(pattern, part)));
        assert_eq!(all.collect::<hashbrown::HashSet<u64>>().len(), patterns.len() * 1000);
    }
}
