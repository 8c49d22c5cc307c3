//! Joining groups, and running their rounds.

use hashbrown::HashSet;

use crate::completion::Address;
use crate::error::{Error, Failure, Fault, Result};
use crate::protocol::endpoint::Scope;
use crate::protocol::frame::{Frame, Hints};
use crate::protocol::headers::CollectiveHeader;
use crate::protocol::request::{CompletionInfo, Request, RequestKind};
use crate::protocol::transmit;
use crate::protocol::writer::send_frame;
use crate::sys::buffer::Buffer;
use crate::transport::Transport;
use crate::transport::fingerprint::Fingerprint;
use crate::transport::frame::MAX_PAYLOAD;
use crate::transport::name::PeerKey;

use super::frames;
use super::groups::{Group, GroupHandle, MessageKey, OnJoined, Waiter};
use super::round::{CollectiveKind, Neighbours, Round, Stage, Value};
use super::tree::Tree;

/// A collective operation as the application states it.
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    pub kind: CollectiveKind,
    pub element_size: usize,
    /// One member's part has so many elements.
    pub count: usize,
    /// `count` is instead that of all the members' parts together.
    pub count_is_total: bool,
    pub completion: CompletionInfo,
}

/// How many bytes one member gives to a collective, and how many it gets.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveLengths {
    pub input: usize,
    pub result: usize,
}

#[derive(Debug)]
pub struct CollectiveBuffers {
    pub input: Buffer,
    pub result: Buffer,
}

/// Makes a group and starts the sessions with its neighbours, since only a session can tell that one has died.
pub(crate) fn create<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    members: &[Address],
) -> Result<GroupHandle> {
    let names = members.iter().map(|&address| scope.name_at(address)).collect::<Result<Vec<_>>>()?;
    let keys: Vec<PeerKey> = names.iter().map(|name| name.key()).collect();
    if keys.iter().collect::<HashSet<_>>().len() < keys.len() {
        return Err(Error::Invalid("an address-vector set names one endpoint twice".to_owned()));
    }
    let own_key = transport.name(scope.endpoint.index()).key();
    let Some(own) = keys.iter().position(|&key| key == own_key) else {
        return Ok(GroupHandle(scope.endpoint.groups.all.insert(None) as u32));
    };
    let tree =
        Tree::new(names.iter().map(|name| (name.host(), name.socket().map(|socket| socket.ip()))), own);
    let addresses: Vec<Address> = tree.members.iter().map(|&index| members[index]).collect();
    for position in tree.neighbours() {
        transmit::session_for(scope, transport, addresses[position])?;
    }
    let groups = &mut scope.endpoint.groups;
    let group = Group { id: groups.next_id(&keys), tree, addresses, rounds_begun: 0, rounds: Vec::new() };
    Ok(GroupHandle(groups.all.insert(Some(Box::new(group))) as u32))
}

fn membership<'a>(scope: &'a mut Scope<'_>, handle: GroupHandle) -> Option<&'a mut Group> {
    scope.endpoint.groups.all.get_mut(handle.0 as usize)?.as_deref_mut()
}

/// Joining is the group's first round, a barrier.
pub(crate) fn join<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    handle: GroupHandle,
    on_joined: OnJoined,
) {
    let Some(group) = membership(scope, handle) else { return on_joined(Ok(())) };
    let barrier = Round::new(CollectiveKind::Barrier, 0, &Buffer::EMPTY, Buffer::EMPTY, &group.tree);
    group.begin(barrier, Waiter::Join(on_joined));
    progress_group(scope, transport, handle);
    // The application may wait on its event queue alone, which does not poll.
    transport.wake_helper_soon();
}

/// Cancels what the group has under way.
pub(crate) fn leave(scope: &mut Scope<'_>, handle: GroupHandle) {
    let groups = &mut scope.endpoint.groups;
    let Some(group) = groups.all.try_remove(handle.0 as usize).flatten() else { return };
    groups.left.insert(group.id);
    frames::discard(scope, |key| key.group == group.id);
    for pending in group.rounds {
        if let Waiter::Operation(completion) = pending.waiter {
            let failure = Failure::new(Fault::Canceled, "its group was closed");
            scope.endpoint.completions.transmit_failed(completion, &failure);
        }
    }
}

/// `lend` is told how many bytes this member gives and gets, and lends those.
pub(crate) fn start<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    handle: GroupHandle,
    collective: Collective,
    lend: impl FnOnce(CollectiveLengths) -> Result<CollectiveBuffers>,
) -> Result<()> {
    let Collective { mut kind, element_size, count, count_is_total, completion } = collective;
    let invalid = |text: &str| Error::Invalid(text.to_owned());
    let group = membership(scope, handle)
        .ok_or_else(|| invalid("the endpoint is not a member of that collective group"))?;
    if let Some(root) = kind.root_mut() {
        let position = group.addresses.iter().position(|address| address == root);
        *root = position.ok_or_else(|| invalid("the root of a collective is not in its group"))? as u64;
    }
    if count_is_total && !count.is_multiple_of(group.addresses.len()) {
        return Err(invalid("a collective's buffer does not hold an equal part for each member"));
    }
    let part_count = if count_is_total { count / group.addresses.len() } else { count };
    let part_len = part_count.saturating_mul(element_size);
    if part_len.checked_mul(group.addresses.len()).is_none() {
        return Err(invalid("a collective's count is too large"));
    }
    let CollectiveBuffers { input, result } = lend(CollectiveLengths {
        input: kind.parts_given(&group.tree) * part_len,
        result: kind.parts_got(&group.tree) * part_len,
    })?;
    let round = Round::new(kind, part_len, &input, result, &group.tree);
    group.begin(round, Waiter::Operation(completion));
    progress_group(scope, transport, handle);
    Ok(())
}

/// Takes all rounds as far as the messages that have come allow.
pub(crate) fn progress<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    if std::mem::take(&mut scope.endpoint.groups.has_news) {
        for index in 0..scope.endpoint.groups.all.capacity() {
            progress_group(scope, transport, GroupHandle(index as u32));
        }
    }
}

fn progress_group<T: Transport>(scope: &mut Scope<'_>, transport: &mut T, handle: GroupHandle) {
    // The group leaves the endpoint meanwhile, because its rounds send through that.
    let Some(mut group) = scope.endpoint.groups.all.get_mut(handle.0 as usize).and_then(Option::take) else {
        return;
    };
    let mut index = 0;
    while let Some(pending) = group.rounds.get_mut(index) {
        let header = CollectiveHeader {
            group: group.id,
            round: pending.number,
            signature: pending.round.signature(),
            fault: None,
        };
        let mut neighbours = RoundMessages { scope, transport, addresses: &group.addresses, header };
        let Some(outcome) = pending.round.progress(&group.tree, &mut neighbours) else {
            index += 1;
            continue;
        };
        if outcome.is_err() {
            frames::discard(scope, |key| {
                key.group == group.id && key.round == Stage::Direct.label(header.round)
            });
        }
        let completions = &mut scope.endpoint.completions;
        match (group.rounds.remove(index).waiter, outcome) {
            (Waiter::Join(on_joined), outcome) => on_joined(outcome),
            (Waiter::Operation(completion), Ok(())) => completions.transmit_succeeded(completion),
            (Waiter::Operation(completion), Err(failure)) => {
                completions.transmit_failed(completion, &failure)
            }
        }
    }
    scope.endpoint.groups.all[handle.0 as usize] = Some(group);
}

/// Carries the messages of one round.
struct RoundMessages<'a, 'b, T> {
    scope: &'a mut Scope<'b>,
    transport: &'a mut T,
    addresses: &'a [Address],
    header: CollectiveHeader,
}

impl<T: Transport> Neighbours for RoundMessages<'_, '_, T> {
    fn send(&mut self, stage: Stage, position: usize, value: std::result::Result<&[u8], &Failure>) {
        let address = self.addresses[position];
        let fault = value.err().map(|failure| failure.fault);
        let header = CollectiveHeader { round: stage.label(self.header.round), fault, ..self.header };
        let bytes = value.unwrap_or_else(|failure| failure.text.as_bytes());
        let frame = Frame::Collective { header, len: bytes.len() as u64 };
        if T::HAS_FAST_PATH
            && bytes.len() <= MAX_PAYLOAD
            && let Some(peer) = self.scope.clear_session(address)
            && send_frame(self.transport, peer, frame, Hints::NONE, bytes.into())
        {
            return;
        }
        let request = Request::new(
            CompletionInfo::SILENT,
            RequestKind::Collective(header),
            Buffer::owned(bytes.to_vec()),
        );
        // A member that cannot be reached is found so by whoever waits for it.
        _ = transmit::enqueue(self.scope, self.transport, address, request);
    }

    #[inline(always)]
    fn take(&mut self, stage: Stage, position: usize) -> Option<Value> {
        let sender = match self.scope.key_at(self.addresses[position]) {
            Ok(key) => key,
            Err(error) => return Some(Err(Failure::new(Fault::Unreachable, error.to_string()))),
        };
        let endpoint = &mut *self.scope.endpoint;
        let key = MessageKey { group: self.header.group, round: stage.label(self.header.round), sender };
        let Some(message) = endpoint.groups.arrived.remove(&key) else {
            return endpoint.peers.ended.get_mut(&sender).map(|ended| Err(ended.blame().clone()));
        };
        let theirs = message.header;
        let bytes = frames::release(self.scope, message);
        Some(match theirs.fault {
            Some(fault) => Err(Failure::new(fault, String::from_utf8_lossy(&bytes).into_owned())),
            None if theirs.signature == self.header.signature => Ok(bytes),
            None => {
                let text = format!(
                    "peer {} called another collective than its neighbour, or with another type, count or root",
                    Fingerprint::of(sender)
                );
                Err(Failure::new(Fault::Mismatch, text))
            }
        })
    }
}
