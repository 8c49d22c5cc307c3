//! Collective operations, on a tree in software.

mod message;
mod round;
mod tree;

use hashbrown::{HashMap, HashSet};
use sha2::{Digest, Sha256};
use slab::Slab;

use crate::completion::Address;
use crate::error::{Error, Failure, Fault, Result};
use crate::sys::buffer::Buffer;
use crate::transport::fingerprint::Fingerprint;
use crate::transport::frame::{MAX_PAYLOAD, Peer};
use crate::transport::name::PeerKey;
use crate::transport::{Host as _, Transport as _};

use super::addresses::unknown;
use super::budget::Budget;
use super::reports::Ticket;
use super::session::{Operation, Sessions, Target};
use super::{Endpoint, Ledger, Resources, wire};
pub use message::Message;
pub use round::Pattern;
use round::{Post, Round, Value};
use tree::Tree;

/// The faults that a message can carry. Any other travels as the first.
const FAULTS: [Fault; 7] = [
    Fault::Corrupt,
    Fault::PeerDied,
    Fault::PeerClosed,
    Fault::PeerSilent,
    Fault::Unreachable,
    Fault::AccessDenied,
    Fault::Mismatch,
];

/// All of a message between members but its payload.
#[derive(Clone, Copy, Debug)]
pub struct Heading {
    group: u64,
    round: u64,
    signature: u64,
    /// 0, or one more than an index into [`FAULTS`]; the payload is then the failure's text.
    status: u64,
}

impl Heading {
    pub(super) fn words(self, len: usize) -> [u64; 5] {
        [self.group, self.round, self.signature, self.status, len as u64]
    }

    pub(super) fn of([group, round, signature, status]: [u64; 4]) -> Self {
        Self { group, round, signature, status }
    }
}

pub struct Collective {
    pub pattern: Pattern,
    /// The bytes of one member's part.
    pub part: usize,
    pub ticket: Ticket,
}

pub type Joined = Box<dyn FnOnce(std::result::Result<(), Failure>) + Send>;

enum Ending {
    Operation(Ticket),
    Join(Joined),
}

struct Group {
    /// The same on every member.
    id: u64,
    tree: Tree,
    /// By position.
    addresses: Vec<Address>,
    rounds_begun: u64,
    rounds: Vec<(u64, Round, Ending)>,
}

#[derive(Default)]
pub struct Collectives {
    /// `None` for a group that we are not in.
    groups: Slab<Option<Group>>,
    /// How often each membership has been joined, which tells its groups apart.
    joins: HashMap<u64, u64>,
    /// By group, round and sender.
    arrived: HashMap<(u64, u64, PeerKey), Message>,
    /// Groups that have been left, whose late messages are dropped.
    left: HashSet<u64>,
    pub(super) has_news: bool,
}

impl Collectives {
    /// Whether a round that the application has begun needs a message like this, and has none from that sender yet.
    pub(super) fn expects(&self, message: &Message, sender: PeerKey) -> bool {
        let Heading { group: id, round: sequence, .. } = message.heading;
        let needs_it = |group: &Group| {
            let round = group.rounds.binary_search_by_key(&sequence, |(begun, ..)| *begun);
            round.is_ok_and(|index| message.len <= group.rounds[index].1.longest_message(&group.tree) as u64)
        };
        self.groups
            .iter()
            .filter_map(|(_, group)| group.as_ref())
            .any(|group| group.id == id && needs_it(group))
            && !self.arrived.contains_key(&(id, sequence, sender))
    }

    #[inline(always)]
    pub(super) fn hear(
        &mut self,
        sender: PeerKey,
        message: Message,
        budget: &mut Budget,
        sessions: &mut Sessions,
    ) {
        let Heading { group, round, .. } = message.heading;
        let dropped = if self.left.contains(&group) {
            Some(message)
        } else {
            self.has_news = true;
            self.arrived.insert((group, round, sender), message)
        };
        dropped.map(|message| message.release(budget, sessions));
    }

    /// The session with `peer` has ended. No group that it was in can be joined any more, but a round under way may
    /// still need its last message.
    pub(super) fn forget_sender(&mut self, peer: Peer, budget: &mut Budget, sessions: &mut Sessions) {
        let is_joined =
            |id| self.groups.iter().any(|(_, group)| group.as_ref().is_some_and(|group| group.id == id));
        let useless = self.arrived.extract_if(|&(group, ..), message| {
            let is_theirs = message.sender == Some(peer);
            if is_theirs {
                message.forget_sender();
            }
            is_theirs && !is_joined(group)
        });
        useless.for_each(|(_, message)| _ = message.release(budget, sessions));
    }

    pub(super) fn is_joining(&self) -> bool {
        let mut groups = self.groups.iter().filter_map(|(_, group)| group.as_ref());
        groups.any(|group| matches!(group.rounds.first(), Some((_, _, Ending::Join(_)))))
    }

    /// The members that something waits for.
    pub(super) fn awaited(&self) -> impl Iterator<Item = Address> {
        self.groups.iter().filter_map(|(_, group)| group.as_ref()).flat_map(|group| {
            group.rounds.iter().filter_map(|(_, round, _)| Some(group.addresses[round.awaited(&group.tree)?]))
        })
    }
}

/// The same in every build, as whatever goes on the wire must be.
fn digest(words: &[u64]) -> u64 {
    let hash =
        words.iter().fold(Sha256::new(), |hash, word| hash.chain_update(word.to_le_bytes())).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

struct Courier<'a> {
    endpoint: &'a mut Endpoint,
    resources: &'a mut Resources,
    addresses: &'a [Address],
    heading: Heading,
}

impl Post for Courier<'_> {
    fn send(&mut self, to: usize, value: std::result::Result<&[u8], &Failure>) {
        let status = |failure: &Failure| {
            FAULTS.iter().position(|&fault| fault == failure.fault).unwrap_or(0) as u64 + 1
        };
        let (status, bytes) =
            value.map_or_else(|failure| (status(failure), failure.text.as_bytes()), |bytes| (0, bytes));
        let (to, heading, Endpoint { ledger, transport, .. }) =
            (self.addresses[to], Heading { status, ..self.heading }, &mut *self.endpoint);
        let is_clear = |peer: &usize| bytes.len() <= MAX_PAYLOAD && ledger.sessions.is_clear(*peer);
        let peer = ledger.routes.get(to).filter(is_clear);
        if !peer.is_some_and(|peer| {
            transport.send(peer, wire::COLLECTIVE, &heading.words(bytes.len()), bytes.into())
        }) {
            let operation =
                Operation::new(Ticket::SILENT, Target::Member(heading), Buffer::owned(bytes.to_vec()));
            // A member that cannot be reached is found so by whoever waits for it.
            _ = self.endpoint.queue(self.resources, to, operation);
        }
    }

    fn take(&mut self, from: usize) -> Option<Value> {
        let (address, endpoint) = (self.addresses[from], &mut *self.endpoint);
        let Some(name) = endpoint.name_at(self.resources, address) else {
            return Some(Err(Failure::new(Fault::Unreachable, unknown(address).to_string())));
        };
        let (key, ours) = (endpoint.ledger.routes.canonical(name.key()), self.heading);
        let Some(message) = endpoint.ledger.collectives.arrived.remove(&(ours.group, ours.round, key)) else {
            return endpoint
                .ledger
                .routes
                .departed
                .get_mut(&key)
                .map(|departure| Err(departure.blame().clone()));
        };
        let theirs = message.heading;
        let bytes = message.release(&mut endpoint.ledger.inbox.budget, &mut endpoint.ledger.sessions);
        Some(
            match theirs.status.checked_sub(1).map(|index| *FAULTS.get(index as usize).unwrap_or(&FAULTS[0]))
            {
                Some(fault) => Err(Failure::new(fault, String::from_utf8_lossy(&bytes).into_owned())),
                None if theirs.signature == ours.signature => Ok(bytes),
                None => {
                    let text = format!(
                        "peer {} called another collective than its neighbour, or with another type, count or root",
                        Fingerprint::of(key)
                    );
                    Err(Failure::new(Fault::Mismatch, text))
                }
            },
        )
    }
}

impl Endpoint {
    /// The number that the next [`Self::join`] gives its group.
    pub fn next_group(&self) -> usize {
        self.ledger.collectives.groups.vacant_key()
    }

    /// `joined` is called once all of `members` have joined too.
    pub fn join(&mut self, resources: &mut Resources, members: &[Address], joined: Joined) -> Result<()> {
        let names =
            members.iter().map(|&address| self.name_at(resources, address).ok_or_else(|| unknown(address)));
        let names = names.collect::<Result<Vec<_>>>()?;
        let keys: Vec<PeerKey> = names.iter().map(|name| name.key()).collect();
        if keys.iter().collect::<HashSet<_>>().len() < keys.len() {
            return Err(Error::Invalid("an address-vector set names one endpoint twice".to_owned()));
        }
        let Some(own) = keys.iter().position(|&key| key == self.name().key()) else {
            joined(Ok(()));
            self.ledger.collectives.groups.insert(None);
            return Ok(());
        };
        let tree =
            Tree::new(names.iter().map(|name| (name.host(), name.socket().map(|socket| socket.ip()))), own);
        let addresses: Vec<Address> = tree.members.iter().map(|&index| members[index]).collect();
        // Only a session can tell that a neighbour has died.
        tree.neighbours()
            .try_for_each(|position| self.session_for(resources, addresses[position]).map(drop))?;
        let Collectives { groups, joins, .. } = &mut self.ledger.collectives;
        let membership = digest(&keys);
        let id = digest(&[membership, *joins.entry(membership).and_modify(|count| *count += 1).or_default()]);
        let barrier = Round::new(Pattern::Barrier, 0, &Buffer::EMPTY, Buffer::EMPTY, &tree);
        let number = groups.insert(Some(Group {
            id,
            tree,
            addresses,
            rounds_begun: 1,
            rounds: vec![(0, barrier, Ending::Join(joined))],
        }));
        self.advance_group(resources, number);
        // The application may wait on its event queue alone, which does not poll.
        self.transport.wake_helper_soon();
        Ok(())
    }

    /// Cancels what the group has under way.
    pub fn leave(&mut self, number: usize) {
        let Ledger { collectives, inbox, sessions, .. } = &mut self.ledger;
        let Some(Group { id, rounds, .. }) = collectives.groups.try_remove(number).flatten() else { return };
        collectives.left.insert(id);
        for (_, message) in collectives.arrived.extract_if(|(group, ..), _| *group == id) {
            message.release(&mut inbox.budget, sessions);
        }
        for (_, _, ending) in rounds {
            if let Ending::Operation(ticket) = ending {
                self.ledger
                    .reports
                    .transmit_failed(ticket, &Failure::new(Fault::Canceled, "its group was closed"));
            }
        }
    }

    /// `buffers` is told how many bytes this member gives and gets, and lends those.
    pub fn start_collective(
        &mut self,
        resources: &mut Resources,
        number: usize,
        Collective { mut pattern, part, ticket }: Collective,
        buffers: impl FnOnce(usize, usize) -> Result<[Buffer; 2]>,
    ) -> Result<()> {
        let invalid = |text: &str| Error::Invalid(text.to_owned());
        let group = self.ledger.collectives.groups.get_mut(number).and_then(Option::as_mut);
        let group = group.ok_or_else(|| invalid("the endpoint is not a member of that collective group"))?;
        if let Some(root) = pattern.root_mut() {
            let position = group.addresses.iter().position(|address| address == root);
            *root = position.ok_or_else(|| invalid("the root of a collective is not in its group"))? as u64;
        }
        part.checked_mul(group.addresses.len())
            .ok_or_else(|| invalid("a collective's count is too large"))?;
        let (given, got) = pattern.parts(group.tree.own, group.addresses.len());
        let [input, result] = buffers(given * part, got * part)?;
        group.rounds.push((
            group.rounds_begun,
            Round::new(pattern, part, &input, result, &group.tree),
            Ending::Operation(ticket),
        ));
        group.rounds_begun += 1;
        self.advance_group(resources, number);
        Ok(())
    }

    #[cold]
    pub(super) fn advance_collectives(&mut self, resources: &mut Resources) {
        while std::mem::take(&mut self.ledger.collectives.has_news) {
            (0..self.ledger.collectives.groups.capacity())
                .for_each(|number| self.advance_group(resources, number));
        }
    }

    fn advance_group(&mut self, resources: &mut Resources, number: usize) {
        let Some(mut group) = self.ledger.collectives.groups.get_mut(number).and_then(Option::take) else {
            return;
        };
        let mut index = 0;
        while let Some((sequence, round, _)) = group.rounds.get_mut(index) {
            let heading =
                Heading { group: group.id, round: *sequence, signature: round.signature(), status: 0 };
            let mut courier = Courier { endpoint: self, resources, addresses: &group.addresses, heading };
            let Some(outcome) = round.advance(&group.tree, &mut courier) else {
                index += 1;
                continue;
            };
            match (group.rounds.remove(index).2, outcome) {
                (Ending::Join(joined), outcome) => joined(outcome),
                (Ending::Operation(ticket), Ok(())) => self.ledger.reports.transmitted(ticket),
                (Ending::Operation(ticket), Err(failure)) => {
                    self.ledger.reports.transmit_failed(ticket, &failure)
                }
            }
        }
        self.ledger.collectives.groups[number] = Some(group);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn a_groups_id_is_the_start_of_a_sha256() {
        // From `printf '\1\0\0\0\0\0\0\0' | sha256sum`.
        assert_eq!(super::digest(&[1]).to_le_bytes(), [0x7c, 0x9f, 0xa1, 0x36, 0xd4, 0x41, 0x3f, 0xa6]);
    }
}
