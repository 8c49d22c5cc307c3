//! The groups that an endpoint is in, and the messages that wait for their rounds.

use hashbrown::{HashMap, HashSet};
use sha2::{Digest, Sha256};
use slab::Slab;

use crate::completion::Address;
use crate::error::Failure;
use crate::protocol::request::CompletionInfo;
use crate::transport::name::PeerKey;

use super::message::CollectiveMessage;
use super::round::{Round, Stage};
use super::tree::Tree;

/// Names one of an endpoint's groups, until it is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupHandle(pub u32);

/// The engine calls this once all the members have joined, or one has failed. It must not call the engine.
pub type OnJoined = Box<dyn FnOnce(Result<(), Failure>) + Send>;

/// Who is told when a round ends.
pub(crate) enum Waiter {
    Operation(CompletionInfo),
    Join(OnJoined),
}

pub(crate) struct PendingRound {
    /// Every member counts the group's rounds in the same order.
    pub number: u64,
    pub round: Round,
    pub waiter: Waiter,
}

/// A group that this endpoint is a member of.
pub(crate) struct Group {
    /// It is the same on every member.
    pub id: u64,
    pub tree: Tree,
    /// These are the members' addresses, by their positions in the tree.
    pub addresses: Vec<Address>,
    pub rounds_begun: u64,
    pub rounds: Vec<PendingRound>,
}

impl Group {
    #[inline(always)]
    pub(crate) fn begin(&mut self, round: Round, waiter: Waiter) {
        self.rounds.push(PendingRound { number: self.rounds_begun, round, waiter });
        self.rounds_begun += 1;
    }

    fn under_way(&self, number: u64) -> Option<&Round> {
        let index = self.rounds.binary_search_by_key(&number, |pending| pending.number).ok()?;
        Some(&self.rounds[index].round)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MessageKey {
    pub group: u64,
    /// This is the round's number, with its [`Stage::label`].
    pub round: u64,
    pub sender: PeerKey,
}

impl MessageKey {
    #[inline(always)]
    pub(crate) fn of(message: &CollectiveMessage, sender: PeerKey) -> Self {
        Self { group: message.header.group, round: message.header.round, sender }
    }
}

/// One endpoint's part in collectives. `frames` adds the messages that come, and `exchange` runs the rounds on them.
#[derive(Default)]
pub(crate) struct Groups {
    /// An entry is `None` for a group that this endpoint is not a member of.
    pub all: Slab<Option<Box<Group>>>,
    /// It counts how often each list of members has been joined, which tells its groups apart.
    joins: HashMap<u64, u64>,
    pub arrived: HashMap<MessageKey, CollectiveMessage>,
    /// These groups have been left, so their late messages are dropped.
    pub left: HashSet<u64>,
    /// A message has come or a session has ended since the rounds last made progress.
    pub has_news: bool,
}

impl Groups {
    fn joined(&self) -> impl Iterator<Item = &Group> {
        self.all.iter().filter_map(|(_, group)| group.as_deref())
    }

    pub(crate) fn is_joined(&self, id: u64) -> bool {
        self.joined().any(|group| group.id == id)
    }

    /// Returns the id of the next group with these members.
    pub(crate) fn next_id(&mut self, members: &[PeerKey]) -> u64 {
        let membership = digest(members);
        let earlier_joins = *self.joins.entry(membership).and_modify(|count| *count += 1).or_default();
        digest(&[membership, earlier_joins])
    }

    /// Whether a round that the application has begun needs a message like this, and has none from that sender yet.
    pub(crate) fn expects(&self, message: &CollectiveMessage, sender: PeerKey) -> bool {
        let key = MessageKey::of(message, sender);
        let (stage, number) = Stage::of_label(key.round);
        let needs_it = |group: &Group| {
            let round = group.under_way(number);
            round.is_some_and(|round| message.len <= round.longest_message(stage, &group.tree) as u64)
        };
        self.joined().any(|group| group.id == key.group && needs_it(group))
            && !self.arrived.contains_key(&key)
    }

    /// Whether no round will take this message. Only a failed all-to-all ends before it has heard from everyone.
    #[inline(always)]
    pub(crate) fn is_too_late(&self, key: MessageKey) -> bool {
        let (stage, number) = Stage::of_label(key.round);
        let has_ended = |group: &Group| number < group.rounds_begun && group.under_way(number).is_none();
        self.left.contains(&key.group)
            || stage == Stage::Direct && self.joined().any(|group| group.id == key.group && has_ended(group))
    }

    pub(crate) fn is_joining(&self) -> bool {
        self.joined()
            .any(|group| matches!(group.rounds.first(), Some(PendingRound { waiter: Waiter::Join(_), .. })))
    }

    /// Lists the members that a round waits for.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = Address> {
        self.joined().flat_map(|group| {
            let positions = group.rounds.iter().filter_map(|pending| pending.round.awaited(&group.tree));
            positions.map(|position| group.addresses[position])
        })
    }
}

/// It is the same in every build, as whatever goes on the wire must be.
fn digest(words: &[u64]) -> u64 {
    let hash =
        words.iter().fold(Sha256::new(), |hash, word| hash.chain_update(word.to_le_bytes())).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn a_groups_id_is_the_start_of_a_sha256() {
        // The value is from `printf '\1\0\0\0\0\0\0\0' | sha256sum`.
        assert_eq!(super::digest(&[1]).to_le_bytes(), [0x7c, 0x9f, 0xa1, 0x36, 0xd4, 0x41, 0x3f, 0xa6]);
    }
}
