//! One member's part in one collective operation. Every kind goes up the tree and down again, so none completes before
//! all have begun. A failure takes the place of the data, and so reaches every member that needed that.
//!
//! An all-to-all carries no data on the tree. It learns there that all members have made the same call, and so have
//! room for the parts, which then go straight from each member to each other.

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
    ReduceScatter {
        arithmetic: Arithmetic,
    },
    AllToAll,
}

impl CollectiveKind {
    pub(crate) fn root_mut(&mut self) -> Option<&mut u64> {
        match self {
            Self::Barrier | Self::ReduceScatter { .. } | Self::AllToAll => None,
            Self::Broadcast { root } | Self::Scatter { root } => Some(root),
            Self::Gather { root } | Self::Reduce { root, .. } => root.as_mut(),
        }
    }

    /// Returns how many parts this member gives.
    pub(crate) fn parts_given(self, tree: &Tree) -> usize {
        match self {
            Self::Broadcast { root } if is_own(root, tree) => 1,
            Self::Scatter { root } if is_own(root, tree) => tree.members.len(),
            Self::ReduceScatter { .. } | Self::AllToAll => tree.members.len(),
            Self::Gather { .. } | Self::Reduce { .. } => 1,
            Self::Barrier | Self::Broadcast { .. } | Self::Scatter { .. } => 0,
        }
    }

    /// Returns how many parts this member gets.
    pub(crate) fn parts_got(self, tree: &Tree) -> usize {
        let gets_result = |root: Option<u64>| root.is_none_or(|root| is_own(root, tree));
        match self {
            Self::Broadcast { root } if !is_own(root, tree) => 1,
            Self::Scatter { .. } | Self::ReduceScatter { .. } => 1,
            Self::AllToAll => tree.members.len(),
            Self::Gather { root } if gets_result(root) => tree.members.len(),
            Self::Reduce { root, .. } if gets_result(root) => 1,
            Self::Barrier | Self::Broadcast { .. } | Self::Gather { .. } | Self::Reduce { .. } => 0,
        }
    }

    /// Whether each member's part is all that comes down the tree to it.
    fn scatters(self) -> bool {
        matches!(self, Self::Scatter { .. } | Self::ReduceScatter { .. })
    }
}

fn is_own(position: u64, tree: &Tree) -> bool {
    position == tree.own as u64
}

/// Tells apart the two messages that a round may get from one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Tree,
    Direct,
}

impl Stage {
    const DIRECT_BIT: u64 = 1 << 63;

    /// Returns what a header calls this stage of the round with that number.
    pub(crate) fn label(self, number: u64) -> u64 {
        if self == Self::Direct { number | Self::DIRECT_BIT } else { number }
    }

    /// Returns the stage and the round's number.
    pub(crate) fn of_label(label: u64) -> (Self, u64) {
        (if label & Self::DIRECT_BIT == 0 { Self::Tree } else { Self::Direct }, label & !Self::DIRECT_BIT)
    }
}

/// How a round reaches other members, by their positions.
pub(crate) trait Neighbours {
    fn send(&mut self, stage: Stage, to: usize, value: Result<&[u8], &Failure>);
    fn take(&mut self, stage: Stage, from: usize) -> Option<Value>;
}

/// The direct stage of an all-to-all.
#[derive(Debug)]
struct Swap {
    /// It has a part for each member, in the group's order, until those are sent.
    outgoing: Vec<u8>,
    /// Our own part comes first, once the others are sent. The rest are in the order of [`Self::sender`].
    received: Vec<Vec<u8>>,
}

impl Swap {
    fn has_begun(&self) -> bool {
        !self.received.is_empty()
    }

    /// Each member starts with the position after its own, so that they do not all send to one at first.
    fn receivers(tree: &Tree) -> impl Iterator<Item = usize> {
        (tree.own + 1..tree.members.len()).chain(0..tree.own)
    }

    /// Returns the position whose part is received at `index`.
    fn sender(index: usize, tree: &Tree) -> usize {
        (tree.own + tree.members.len() - index) % tree.members.len()
    }

    fn begin(&mut self, part_len: usize, tree: &Tree, neighbours: &mut impl Neighbours) {
        let outgoing = std::mem::take(&mut self.outgoing);
        let part_for = |position: usize| &outgoing[tree.members[position] * part_len..][..part_len];
        for position in Self::receivers(tree) {
            neighbours.send(Stage::Direct, position, Ok(part_for(position)));
        }
        self.received.push(part_for(tree.own).to_vec());
    }

    /// A member can be lost while the tree's verdict comes down, and then those above it wait for the parts of those
    /// below. A mismatch is found on the way up, so nobody waits after one.
    fn call_off(failure: &Failure, tree: &Tree, neighbours: &mut impl Neighbours) {
        if failure.fault != Fault::Mismatch {
            for position in Self::receivers(tree) {
                neighbours.send(Stage::Direct, position, Err(failure));
            }
        }
    }

    /// It writes nothing until it has every part, so that a failure leaves the result as it was.
    fn progress(
        &mut self,
        part_len: usize,
        result: &mut Buffer,
        tree: &Tree,
        neighbours: &mut impl Neighbours,
    ) -> Option<Result<(), Failure>> {
        while self.received.len() < tree.members.len() {
            match neighbours.take(Stage::Direct, Self::sender(self.received.len(), tree))? {
                Ok(part) if part.len() == part_len => self.received.push(part),
                Ok(_) => return Some(Err(wrong_length())),
                Err(failure) => return Some(Err(failure)),
            }
        }
        for (index, part) in self.received.iter().enumerate() {
            result.write(tree.members[Self::sender(index, tree)] * part_len, part.as_slice().into());
        }
        Some(Ok(()))
    }
}

fn wrong_length() -> Failure {
    Failure::new(Fault::Corrupt, "a member of the group sent the wrong length")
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
    /// Only an all-to-all has one.
    swap: Option<Box<Swap>>,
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
        if kind.scatters() && !bytes.is_empty() {
            bytes = tree
                .members
                .iter()
                .flat_map(|index| &bytes[index * part_len..][..part_len])
                .copied()
                .collect();
        }
        let swap = (kind == CollectiveKind::AllToAll)
            .then(|| Box::new(Swap { outgoing: std::mem::take(&mut bytes), received: Vec::new() }));
        Self { kind, part_len, value: Ok(bytes), result, children_heard: 0, has_gone_up: false, swap }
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
            CollectiveKind::ReduceScatter { arithmetic } => (5, None, Some(arithmetic)),
            CollectiveKind::AllToAll => (6, None, None),
        };
        let terms = arithmetic.map_or(0, |Arithmetic { datatype, op }| datatype as u64 | (op as u64) << 8);
        let call = number | terms << 8 | root.map_or(0, |root| root + 1) << 24;
        // The factor is odd, so no two lengths give the same product.
        call ^ (self.part_len as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Returns the most that a member sends if it has made the same call, a failure's text aside.
    pub(crate) fn longest_message(&self, stage: Stage, tree: &Tree) -> usize {
        match (stage, &self.swap) {
            (Stage::Tree, None) => self.part_len * tree.members.len(),
            (Stage::Direct, Some(_)) => self.part_len,
            _ => 0,
        }
    }

    /// Returns the member whose message it needs next.
    pub(crate) fn awaited(&self, tree: &Tree) -> Option<usize> {
        match &self.swap {
            Some(swap) if swap.has_begun() => Some(Swap::sender(swap.received.len(), tree)),
            _ => tree.neighbours().nth(self.children_heard),
        }
    }

    /// Goes as far as it can, and gives the outcome once there is one.
    pub(crate) fn progress(
        &mut self,
        tree: &Tree,
        neighbours: &mut impl Neighbours,
    ) -> Option<Result<(), Failure>> {
        if !self.swap.as_ref().is_some_and(|swap| swap.has_begun()) {
            // A scatter's value is cut down to the subtree on its way, so only the top starts at position 0.
            let first = if matches!(tree.above, Above::Parent(_)) { tree.own } else { 0 };
            self.go_up_and_down(tree, first, neighbours)?;
            match (&mut self.swap, &self.value) {
                (None, _) => return Some(self.deliver(tree, first)),
                (Some(swap), Ok(_)) => swap.begin(self.part_len, tree, neighbours),
                (Some(_), Err(failure)) => {
                    Swap::call_off(failure, tree, neighbours);
                    return Some(Err(failure.clone()));
                }
            }
        }
        self.swap.as_mut()?.progress(self.part_len, &mut self.result, tree, neighbours)
    }

    /// Returns `None` while it waits for a neighbour. The value that comes down starts at position `first`.
    #[inline(always)]
    fn go_up_and_down(&mut self, tree: &Tree, first: usize, neighbours: &mut impl Neighbours) -> Option<()> {
        while let Some(child) = tree.children.get(self.children_heard) {
            self.append(neighbours.take(Stage::Tree, child.start)?);
            self.children_heard += 1;
        }
        if let Above::Parent(above) | Above::Partner(above) = tree.above {
            if !std::mem::replace(&mut self.has_gone_up, true) {
                neighbours.send(Stage::Tree, above, self.value.as_deref());
            }
            let theirs = neighbours.take(Stage::Tree, above)?;
            match tree.above {
                Above::Partner(_) if above > tree.own => self.append(theirs),
                Above::Partner(_) => {
                    let ours = std::mem::replace(&mut self.value, theirs);
                    self.append(ours);
                }
                _ => self.value = theirs,
            }
        }
        for child in tree.children.iter().rev() {
            let share = self.value.as_ref().map(|bytes| self.share(bytes, child, first));
            neighbours.send(Stage::Tree, child.start, share);
        }
        Some(())
    }

    /// Adds the value of the positions that follow ours.
    fn append(&mut self, theirs: Value) {
        match (&mut self.value, theirs, self.kind) {
            (Err(_), ..) => {}
            (Ok(_), Err(failure), _) => self.value = Err(failure),
            (
                Ok(ours),
                Ok(theirs),
                CollectiveKind::Reduce { arithmetic, .. } | CollectiveKind::ReduceScatter { arithmetic },
            ) => arithmetic.apply(ours, &theirs, &[]),
            (Ok(ours), Ok(theirs), _) if ours.is_empty() => *ours = theirs,
            (Ok(ours), Ok(theirs), _) => ours.extend(theirs),
        }
    }

    /// Returns what the members at `positions` need of `bytes`.
    fn share<'a>(&self, bytes: &'a [u8], positions: &Range<usize>, first: usize) -> &'a [u8] {
        match self.kind {
            kind if kind.scatters() => bytes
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
            return Err(wrong_length());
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
            Round { kind, part_len, value, result, children_heard: 0, has_gone_up: false, swap: None }
                .signature()
        };
        assert_eq!(signature(CollectiveKind::Scatter { root: 2 }, 1), 0x9e37_79b9_7c4a_7c17);
        let sums = [4, 5].map(|datatype| Arithmetic::new(datatype, 2).unwrap());
        let mut kinds = vec![CollectiveKind::Barrier, CollectiveKind::AllToAll];
        kinds.extend(sums.map(|arithmetic| CollectiveKind::ReduceScatter { arithmetic }));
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
