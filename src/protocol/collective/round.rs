//! One member's part in one collective operation. Every kind goes up the tree and down again, so none completes before
//! all have begun. A failure takes the place of the data, and so reaches every member that needed that.

use std::ops::Range;

use crate::arithmetic::Arithmetic;
use crate::error::{Failure, Fault};
use crate::sys::buffer::Buffer;

use super::tree::{Above, Tree};

/// What a member passes to its neighbour.
pub(crate) type Value = Result<Vec<u8>, Failure>;

/// A root is an address when the call is made, and a position afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveKind {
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

impl CollectiveKind {
    pub(crate) fn root_mut(&mut self) -> Option<&mut u64> {
        match self {
            Self::Barrier => None,
            Self::Broadcast { root } | Self::Scatter { root } => Some(root),
            Self::Gather { root } | Self::Reduce { root, .. } => root.as_mut(),
        }
    }

    /// Returns how many parts this member gives.
    pub(crate) fn parts_given(self, tree: &Tree) -> usize {
        match self {
            Self::Broadcast { root } if is_own(root, tree) => 1,
            Self::Scatter { root } if is_own(root, tree) => tree.members.len(),
            Self::Gather { .. } | Self::Reduce { .. } => 1,
            Self::Barrier | Self::Broadcast { .. } | Self::Scatter { .. } => 0,
        }
    }

    /// Returns how many parts this member gets.
    pub(crate) fn parts_got(self, tree: &Tree) -> usize {
        let gets_result = |root: Option<u64>| root.is_none_or(|root| is_own(root, tree));
        match self {
            Self::Broadcast { root } if !is_own(root, tree) => 1,
            Self::Scatter { .. } => 1,
            Self::Gather { root } if gets_result(root) => tree.members.len(),
            Self::Reduce { root, .. } if gets_result(root) => 1,
            Self::Barrier | Self::Broadcast { .. } | Self::Gather { .. } | Self::Reduce { .. } => 0,
        }
    }
}

fn is_own(position: u64, tree: &Tree) -> bool {
    position == tree.own as u64
}

/// How a round reaches its neighbours, by their positions.
pub(crate) trait Neighbours {
    fn send(&mut self, to: usize, value: Result<&[u8], &Failure>);
    fn take(&mut self, from: usize) -> Option<Value>;
}

/// It gathers its children's values, sends the result up, takes what comes down, and passes that on.
#[derive(Debug)]
pub(crate) struct Round {
    kind: CollectiveKind,
    /// One member's part has so many bytes.
    part_len: usize,
    value: Value,
    result: Buffer,
    children_heard: usize,
    has_gone_up: bool,
}

impl Round {
    #[inline(always)]
    pub(crate) fn new(
        kind: CollectiveKind,
        part_len: usize,
        input: &Buffer,
        result: Buffer,
        tree: &Tree,
    ) -> Self {
        let mut bytes = if kind.parts_given(tree) > 0 { input.to_vec() } else { Vec::new() };
        if matches!(kind, CollectiveKind::Scatter { .. }) && !bytes.is_empty() {
            bytes = tree
                .members
                .iter()
                .flat_map(|index| &bytes[index * part_len..][..part_len])
                .copied()
                .collect();
        }
        Self { kind, part_len, value: Ok(bytes), result, children_heard: 0, has_gone_up: false }
    }

    /// Differs between members whose calls differ in one respect, and almost surely if they do in several. It is
    /// computed for every message, so it is no cryptographic hash.
    #[inline(always)]
    pub(crate) fn signature(&self) -> u64 {
        let (number, root, arithmetic) = match self.kind {
            CollectiveKind::Barrier => (0, None, None),
            CollectiveKind::Broadcast { root } => (1, Some(root), None),
            CollectiveKind::Scatter { root } => (2, Some(root), None),
            CollectiveKind::Gather { root } => (3, root, None),
            CollectiveKind::Reduce { root, arithmetic } => (4, root, Some(arithmetic)),
        };
        let terms = arithmetic.map_or(0, |Arithmetic { datatype, op }| datatype as u64 | (op as u64) << 8);
        let call = number | terms << 8 | root.map_or(0, |root| root + 1) << 24;
        // The factor is odd, so no two lengths give the same product.
        call ^ (self.part_len as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Returns the most that a neighbour sends if it has made the same call, a failure's text aside.
    pub(crate) fn longest_message(&self, tree: &Tree) -> usize {
        self.part_len * tree.members.len()
    }

    /// Returns the neighbour whose message it needs next.
    pub(crate) fn awaited(&self, tree: &Tree) -> Option<usize> {
        tree.neighbours().nth(self.children_heard)
    }

    /// Goes as far as it can, and gives the outcome once there is one.
    pub(crate) fn progress(
        &mut self,
        tree: &Tree,
        neighbours: &mut impl Neighbours,
    ) -> Option<Result<(), Failure>> {
        while let Some(child) = tree.children.get(self.children_heard) {
            self.append(neighbours.take(child.start)?);
            self.children_heard += 1;
        }
        if let Above::Parent(above) | Above::Partner(above) = tree.above {
            if !std::mem::replace(&mut self.has_gone_up, true) {
                neighbours.send(above, self.value.as_deref());
            }
            let theirs = neighbours.take(above)?;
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
            neighbours.send(child.start, self.value.as_ref().map(|bytes| self.share(bytes, child, first)));
        }
        Some(self.deliver(tree, first))
    }

    /// Adds the value of the positions that follow ours.
    fn append(&mut self, theirs: Value) {
        match (&mut self.value, theirs, self.kind) {
            (Err(_), ..) => {}
            (Ok(_), Err(failure), _) => self.value = Err(failure),
            (Ok(ours), Ok(theirs), CollectiveKind::Reduce { arithmetic, .. }) => {
                arithmetic.apply(ours, &theirs, &[])
            }
            (Ok(ours), Ok(theirs), _) if ours.is_empty() => *ours = theirs,
            (Ok(ours), Ok(theirs), _) => ours.extend(theirs),
        }
    }

    /// Returns what the members at `positions` need of `bytes`.
    fn share<'a>(&self, bytes: &'a [u8], positions: &Range<usize>, first: usize) -> &'a [u8] {
        match self.kind {
            CollectiveKind::Scatter { .. } => bytes
                .get((positions.start - first) * self.part_len..(positions.end - first) * self.part_len)
                .unwrap_or_default(),
            CollectiveKind::Gather { root: Some(root) } | CollectiveKind::Reduce { root: Some(root), .. }
                if !positions.contains(&(root as usize)) =>
            {
                &[]
            }
            _ => bytes,
        }
    }

    #[inline(always)]
    fn deliver(&mut self, tree: &Tree, first: usize) -> Result<(), Failure> {
        let all = std::mem::replace(&mut self.value, Ok(Vec::new()))?;
        let bytes = self.share(&all, &(tree.own..tree.own + 1), first);
        let parts = self.kind.parts_got(tree);
        if parts * self.part_len == 0 {
            return Ok(());
        } else if bytes.len() != parts * self.part_len {
            return Err(Failure::new(Fault::Corrupt, "a member of the group sent the wrong length"));
        }
        match self.kind {
            CollectiveKind::Gather { .. } => {
                let offsets = tree.members.iter().map(|index| index * self.part_len);
                offsets
                    .zip(bytes.chunks(self.part_len))
                    .for_each(|(offset, part)| self.result.write(offset, part.into()));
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
        let signature = |kind, part_len| {
            let (value, result) = (Ok(Vec::new()), Buffer::EMPTY);
            Round { kind, part_len, value, result, children_heard: 0, has_gone_up: false }.signature()
        };
        assert_eq!(signature(CollectiveKind::Scatter { root: 2 }, 1), 0x9e37_79b9_7c4a_7c17);
        let sums = [4, 5].map(|datatype| Arithmetic::new(datatype, 2).unwrap());
        let mut kinds = vec![CollectiveKind::Barrier];
        for root in [None, Some(0), Some(1), Some(70_000)] {
            kinds.extend(
                root.into_iter()
                    .flat_map(|root| [CollectiveKind::Broadcast { root }, CollectiveKind::Scatter { root }]),
            );
            kinds.extend(sums.map(|arithmetic| CollectiveKind::Reduce { root, arithmetic }));
            kinds.push(CollectiveKind::Gather { root });
        }
        let all = kinds.iter().flat_map(|&kind| (0..1000).map(move |part| signature(kind, part)));
        assert_eq!(all.collect::<hashbrown::HashSet<u64>>().len(), kinds.len() * 1000);
    }
}
