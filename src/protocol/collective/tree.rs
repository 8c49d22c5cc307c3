//! The tree of a group. It depends only on the members' order and hosts, so a reduction always combines in one order.

use std::hash::Hash;
use std::ops::Range;

use hashbrown::HashMap;

/// One member's part of the tree. A *position* is a place in the order that keeps each host's members together.
#[derive(Debug, PartialEq)]
pub(crate) struct Tree {
    /// It has the index in the group of the member at each position.
    pub members: Vec<usize>,
    pub own: usize,
    /// Each range has the positions under one child, which is the first of them. The nearest child comes first.
    pub children: Vec<Range<usize>>,
    pub above: Above,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Above {
    Nobody,
    Parent(usize),
    /// The leaders of the two halves exchange what they have, which saves a step against a single root.
    Partner(usize),
}

impl Tree {
    /// `hosts` has each member's host, and `own` is our index among them.
    pub(crate) fn new<H: Hash + Eq>(hosts: impl Iterator<Item = H>, own: usize) -> Self {
        let mut first_on = HashMap::new();
        let mut sorted: Vec<(usize, usize)> =
            hosts.enumerate().map(|(index, host)| (*first_on.entry(host).or_insert(index), index)).collect();
        sorted.sort_unstable();
        let own = sorted.iter().position(|&(_, index)| index == own).expect("we are a member");
        let mut range = 0..sorted.len();
        let mut children = Vec::new();
        let mut above = Above::Nobody;
        while range.len() > 1 {
            // The range is split between hosts while it has several, so that each host has combined before it uses the network.
            let half = range.start.midpoint(range.end + 1);
            let borders =
                (range.start + 1..range.end).filter(|&position| sorted[position - 1].0 != sorted[position].0);
            let middle = borders.min_by_key(|position| position.abs_diff(half)).unwrap_or(half);
            match (range.len() == sorted.len(), own) {
                (true, 0) => above = Above::Partner(middle),
                (true, _) if own == middle => above = Above::Partner(0),
                (false, _) if own == middle => above = Above::Parent(range.start),
                (false, _) if own == range.start => children.insert(0, middle..range.end),
                _ => {}
            }
            range = if own < middle { range.start..middle } else { middle..range.end };
        }
        Self { members: sorted.into_iter().map(|(_, index)| index).collect(), own, children, above }
    }

    /// Lists the positions that we exchange messages with.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        let above = if let Above::Parent(position) | Above::Partner(position) = self.above {
            Some(position)
        } else {
            None
        };
        self.children.iter().map(|range| range.start).chain(above)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn all_members_agree_on_a_tree_that_leaves_each_host_once(hosts in proptest::collection::vec(0..6, 1..40)) {
            let mut trees: Vec<Tree> = (0..hosts.len()).map(|own| Tree::new(hosts.iter(), own)).collect();
            trees.sort_by_key(|tree| tree.own);
            let host_at = |position: usize| hosts[trees[0].members[position]];
            let (mut ends, mut crossings) = (0, 0);
            for tree in &trees {
                let mut covered = tree.own + 1;
                for child in &tree.children {
                    prop_assert_eq!((child.start, trees[child.start].above), (covered, Above::Parent(tree.own)));
                    covered = child.end;
                }
                for other in tree.neighbours() {
                    prop_assert!(trees[other].neighbours().any(|back| back == tree.own));
                    (ends, crossings) = (ends + 1, crossings + usize::from(host_at(other) != host_at(tree.own)));
                }
            }
            let distinct = hosts.iter().collect::<std::collections::HashSet<_>>().len();
            prop_assert_eq!((ends, crossings), (2 * (hosts.len() - 1), 2 * (distinct - 1)));
        }
    }
}
