//! Where messages meet receives.

use hashbrown::HashMap;
use slab::Slab;

use crate::completion::{Address, Completion, Flags, NO_ADDRESS};
use crate::error::{Failure, Fault};
use crate::path::frame::Peer;
use crate::sys::buffer::Buffer;
use crate::sys::span::{Span, SpanMut};

use super::addresses::AddressVector;
use super::budget::{FREE_PAYLOAD, UnexpectedBudget};
use super::matching::{Contextual, Label, Pattern, Posted, Unexpected};
use super::reports::Reports;
use super::routes::Routes;
use super::session::{Filling, Notice, Sessions};
use crate::path::name::PeerKey;

/// All of a message but its payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub label: Label,
    pub data: u64,
    pub len: u64,
    /// As its completion shows them.
    pub flags: Flags,
}

#[derive(Debug)]
pub struct Receive {
    pub buffer: Buffer,
    pub context: u64,
    pub flags: Flags,
    /// With [`Flags::MULTI_RECEIVE`], an index into `Inbox::shares`.
    share: u32,
}

impl Receive {
    #[inline(always)]
    pub fn new(buffer: Buffer, context: u64, flags: Flags) -> Self {
        Self { buffer, context, flags, share: 0 }
    }

    #[inline(always)]
    fn is_multiple(&self) -> bool {
        self.flags.contains(Flags::MULTI_RECEIVE)
    }
}

impl Contextual for Receive {
    fn context(&self) -> u64 {
        self.context
    }
}

#[derive(Debug)]
pub enum Body {
    Small([u8; FREE_PAYLOAD]),
    Bytes(Vec<u8>),
    Offered {
        peer: Peer,
        offer: u64,
    },
    /// Offered by a peer that has gone since.
    Lost(Box<Failure>),
}

impl Body {
    pub fn copy_of(payload: Span<'_>) -> Self {
        if payload.len() > FREE_PAYLOAD {
            return Self::Bytes(payload.to_vec());
        }
        let mut bytes = [0; FREE_PAYLOAD];
        SpanMut::from(&mut bytes[..]).fill(payload);
        Self::Small(bytes)
    }
}

#[derive(Debug)]
pub struct Held {
    pub envelope: Envelope,
    pub body: Body,
}

#[derive(Debug, Default)]
pub struct Queues {
    pub posted: Posted<Receive>,
    pub unexpected: Unexpected<Held>,
}

/// What completing a receive needs beside the inbox.
pub struct Outlet<'a> {
    pub reports: &'a Reports,
    pub sessions: &'a mut Sessions,
    pub addresses: &'a AddressVector,
    pub routes: &'a mut Routes,
}

impl Outlet<'_> {
    pub fn address_of(&self, key: PeerKey) -> Option<Address> {
        self.routes.address_of(key, self.addresses)
    }
}

#[derive(Debug)]
pub struct Inbox {
    /// Untagged, then tagged.
    pub queues: [Queues; 2],
    /// By the context of the peek that claimed them.
    pub claimed: HashMap<u64, Held>,
    /// For each multi-receive buffer: the transfers into it, plus one while it is posted.
    shares: Slab<usize>,
    /// A multi-receive buffer is released once it has less room than this.
    pub least_multi_receive: usize,
    pub reports_source: bool,
    budget: UnexpectedBudget,
}

impl Inbox {
    pub fn new(unexpected_limit: usize, reports_source: bool) -> Self {
        Self {
            queues: Default::default(),
            claimed: HashMap::new(),
            shares: Slab::new(),
            least_multi_receive: 64,
            reports_source,
            budget: UnexpectedBudget::new(unexpected_limit),
        }
    }

    #[inline(always)]
    pub fn queues(&mut self, flags: Flags) -> &mut Queues {
        &mut self.queues[usize::from(flags.contains(Flags::TAGGED))]
    }

    pub fn post(&mut self, pattern: Pattern, mut receive: Receive, outlet: &mut Outlet<'_>) {
        if receive.is_multiple() {
            receive.share = self.shares.insert(1) as u32;
        }
        self.repost(pattern, receive, outlet);
    }

    /// As [`Self::post`], for a receive that has been through that.
    #[inline]
    pub fn repost(&mut self, pattern: Pattern, mut receive: Receive, outlet: &mut Outlet<'_>) {
        let class = receive.flags;
        while let Some(place) = self.queues(class).unexpected.find(&pattern) {
            let held = self.queues(class).unexpected.remove(place);
            let Some(part) = carve(&mut receive, &held.envelope, self.least_multi_receive, &mut self.shares)
            else {
                return self.deliver_held(receive, held, outlet);
            };
            self.deliver_held(part, held, outlet);
        }
        self.queues(class).posted.push(pattern, receive);
    }

    /// The usual case of a whole message: it fits the oldest receive, which is a plain one. False if it is not that.
    #[inline(always)]
    pub fn deliver_to_front(&mut self, envelope: Envelope, payload: Span<'_>, reports: &Reports) -> bool {
        let reports_source = self.reports_source;
        let posted = &mut self.queues(envelope.flags).posted;
        let Some(receive) = posted.front_for(envelope.label) else { return false };
        if receive.is_multiple() || reports_source || !receive.buffer.write_if_plain(payload) {
            return false;
        }
        if receive.flags.contains(Flags::REPORT) {
            reports.queue_received(plain_completion(receive, &envelope));
        }
        reports.count(Flags::RECEIVE, false);
        // A plain buffer owns nothing, which the compiler cannot know here.
        std::mem::forget(posted.pop_front());
        true
    }

    /// The receive that a message goes to.
    pub fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        let posted = &mut self.queues[usize::from(envelope.flags.contains(Flags::TAGGED))].posted;
        let place = posted.find(envelope.label)?;
        let part = carve(posted.get_mut(place), envelope, self.least_multi_receive, &mut self.shares);
        Some(part.unwrap_or_else(|| posted.remove(place)))
    }

    pub fn hold(&mut self, sender: Peer, held: Held, sessions: &mut Sessions) {
        if let Body::Bytes(bytes) = &held.body {
            self.budget.hold(bytes.len(), sender, sessions);
        }
        self.queues(held.envelope.flags).unexpected.push(held.envelope.label, held);
    }

    /// Delivers a message that has been through [`Self::hold`].
    pub fn deliver_held(&mut self, receive: Receive, held: Held, outlet: &mut Outlet<'_>) {
        if let Body::Bytes(bytes) = &held.body {
            self.budget.release(bytes.len(), outlet.sessions);
        }
        self.deliver(receive, held, outlet);
    }

    pub fn deliver(&mut self, mut receive: Receive, Held { envelope, body }: Held, outlet: &mut Outlet<'_>) {
        match body {
            Body::Small(bytes) => receive.buffer.write(0, Span::from(&bytes[..]).take(envelope.len as usize)),
            Body::Bytes(bytes) => receive.buffer.write(0, Span::from(&bytes[..])),
            Body::Offered { peer, offer } => {
                let pull = Notice::Pull { offer, filling: Filling { receive, envelope } };
                return outlet.sessions.activate(peer).notices.push_back(pull);
            }
            Body::Lost(failure) => return self.fail(receive, Some(&envelope), *failure, outlet),
        }
        self.complete(receive, &envelope, outlet);
    }

    /// Reports a receive whose buffer has been filled.
    pub fn complete(&mut self, receive: Receive, envelope: &Envelope, outlet: &Outlet<'_>) {
        let mut completion = self.completion(&receive, envelope, outlet);
        completion.flags |= self.leave_share(&receive);
        let room =
            if receive.flags.contains(Flags::DISCARD) { envelope.len } else { receive.buffer.len() as u64 };
        let truncated = envelope.len > room;
        if truncated {
            let text = format!(
                "a message of {} bytes from peer {:016x} met a receive of {room}",
                envelope.len, envelope.label.source
            );
            let failure = Failure::new(Fault::Truncated, text);
            outlet.reports.queue_receive_failure(
                Completion { len: room, ..completion },
                envelope.len - room,
                failure,
            );
        } else if receive.flags.contains(Flags::REPORT) {
            outlet.reports.queue_received(completion);
        } else if completion.flags.contains(Flags::MULTI_RECEIVE) {
            outlet.reports.queue_received(Completion::bare(receive.context, Flags::MULTI_RECEIVE));
        }
        outlet.reports.count(Flags::RECEIVE, truncated);
    }

    pub fn fail(
        &mut self,
        receive: Receive,
        envelope: Option<&Envelope>,
        failure: Failure,
        outlet: &Outlet<'_>,
    ) {
        let class = receive.flags & (Flags::MESSAGE | Flags::TAGGED) | Flags::RECEIVE;
        let mut completion = match envelope {
            Some(envelope) => Completion { len: 0, ..self.completion(&receive, envelope, outlet) },
            None => Completion::bare(receive.context, class),
        };
        completion.flags |= self.leave_share(&receive);
        outlet.reports.queue_receive_failure(completion, 0, failure);
        outlet.reports.count(Flags::RECEIVE, true);
    }

    pub fn completion(&self, receive: &Receive, envelope: &Envelope, outlet: &Outlet<'_>) -> Completion {
        let source = self.reports_source.then(|| outlet.address_of(envelope.label.source)).flatten();
        Completion { source: source.unwrap_or(NO_ADDRESS), ..plain_completion(receive, envelope) }
    }

    /// [`Flags::MULTI_RECEIVE`] if this was the last use of such a buffer.
    fn leave_share(&mut self, receive: &Receive) -> Flags {
        if !receive.is_multiple() {
            return Flags::empty();
        }
        let users = &mut self.shares[receive.share as usize];
        *users -= 1;
        if *users > 0 {
            return Flags::empty();
        }
        self.shares.remove(receive.share as usize);
        Flags::MULTI_RECEIVE
    }

    pub fn held_mut(&mut self) -> impl Iterator<Item = &mut Held> {
        self.queues
            .iter_mut()
            .flat_map(|queues| queues.unexpected.iter_mut())
            .chain(self.claimed.values_mut())
    }
}

#[inline(always)]
fn plain_completion(receive: &Receive, envelope: &Envelope) -> Completion {
    let Envelope { label, data, len, flags } = *envelope;
    let buffer = receive.buffer.address();
    Completion { context: receive.context, flags, len, buffer, data, tag: label.tag, source: NO_ADDRESS }
}

/// Cuts room for a message off a multi-receive that then stays posted. `None` if the message uses `receive` up.
fn carve(
    receive: &mut Receive,
    envelope: &Envelope,
    least: usize,
    shares: &mut Slab<usize>,
) -> Option<Receive> {
    let left = (receive.buffer.len() as u64).saturating_sub(envelope.len);
    if !receive.is_multiple() || left < least.max(1) as u64 {
        return None;
    }
    shares[receive.share as usize] += 1;
    Some(Receive { buffer: receive.buffer.split_front(envelope.len as usize), ..*receive })
}
