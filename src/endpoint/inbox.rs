//! Where messages meet receives.

use hashbrown::HashMap;

use crate::completion::Flags;
use crate::error::Failure;
use crate::sys::buffer::Buffer;
use crate::sys::span::{Span, SpanMut};
use crate::transport::frame::{Peer, Violation};

use super::budget::{Budget, Charge};
use super::limits::FREE_PAYLOAD;
use super::matching::{Context, Contextual, Label, Pattern, Posted, Unexpected};
use super::multi_receive::Shares;
use super::outlet::{Outlet, plain_completion};
use super::reports::Bindings;
use super::session::{Filling, Notice, Sessions};
use super::shared_receives::SharedReceives;

pub const LEAST_MULTI_RECEIVE: usize = 64;

/// All of a message but its payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub label: Label,
    pub data: u64,
    pub len: u64,
    /// As its completion shows them.
    pub flags: Flags,
    /// The receive context that it is for.
    pub context_index: u8,
}

#[derive(Debug)]
pub struct Receive {
    pub buffer: Buffer,
    pub context: u64,
    pub flags: Flags,
    /// With [`Flags::MULTI_RECEIVE`], an index into the [`Shares`].
    pub(super) share: u32,
}

impl Receive {
    #[inline(always)]
    pub fn new(buffer: Buffer, context: u64, flags: Flags) -> Self {
        Self { buffer, context, flags, share: 0 }
    }

    #[inline(always)]
    pub(super) fn is_multiple(&self) -> bool {
        self.flags.contains(Flags::MULTI_RECEIVE)
    }
}

impl Contextual for Receive {
    fn context(&self) -> Context {
        (self.context, self.flags.contains(Flags::ROUTED))
    }
}

#[derive(Debug)]
pub enum Body {
    Small([u8; FREE_PAYLOAD]),
    Bytes(Vec<u8>),
    Offered(u64),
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
    /// Whose account it is charged to, or [`NO_SENDER`]. It is this narrow to keep a flood small.
    sender: u32,
}

const NO_SENDER: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct Queues {
    pub posted: Posted<Receive>,
    pub unexpected: Unexpected<Held>,
}

#[derive(Debug)]
pub struct Inbox {
    /// Untagged, then tagged.
    first: [Queues; 2],
    /// The same for the further contexts of a scalable endpoint.
    others: Vec<[Queues; 2]>,
    /// By the context of the peek that claimed them.
    pub claimed: HashMap<u64, Held>,
    /// A multi-receive buffer is released once it has less room than this.
    pub least_multi_receive: usize,
    pub(super) budget: Budget,
}

impl Inbox {
    pub fn new(unexpected_limit: usize) -> Self {
        let budget = Budget::new(unexpected_limit);
        Self {
            first: Default::default(),
            others: Vec::new(),
            claimed: HashMap::new(),
            least_multi_receive: LEAST_MULTI_RECEIVE,
            budget,
        }
    }

    #[inline(always)]
    pub fn queues(&mut self, context_index: u8, flags: Flags) -> &mut Queues {
        let both = if context_index == 0 { &mut self.first } else { self.other(context_index.into()) };
        &mut both[usize::from(flags.contains(Flags::TAGGED))]
    }

    #[cold]
    fn other(&mut self, context_index: usize) -> &mut [Queues; 2] {
        self.others.resize_with(self.others.len().max(context_index), Default::default);
        &mut self.others[context_index - 1]
    }

    pub fn all_queues(&self) -> impl Iterator<Item = &Queues> {
        self.first.iter().chain(self.others.iter().flatten())
    }

    /// Each with its receive context.
    pub fn all_posted(&mut self) -> impl Iterator<Item = (u8, &mut Posted<Receive>)> {
        let contexts = (0..).zip(std::iter::once(&mut self.first).chain(&mut self.others));
        contexts.flat_map(|(context_index, both)| {
            both.iter_mut().map(move |queues| (context_index, &mut queues.posted))
        })
    }

    /// For a receive that has entered the [`Shares`].
    #[inline]
    pub fn post(&mut self, context_index: u8, pattern: Pattern, receive: Receive, outlet: &mut Outlet<'_>) {
        if let Some(receive) = self.fill_from_unexpected(context_index, pattern, receive, outlet) {
            self.queues(context_index, receive.flags).posted.push(pattern, receive);
        }
    }

    /// Returns the receive, unless the messages that were waiting have used it up.
    #[inline]
    pub fn fill_from_unexpected(
        &mut self,
        context_index: u8,
        pattern: Pattern,
        mut receive: Receive,
        outlet: &mut Outlet<'_>,
    ) -> Option<Receive> {
        let class = receive.flags;
        while let Some(place) = self.queues(context_index, class).unexpected.find(&pattern) {
            let held = self.queues(context_index, class).unexpected.remove(place);
            let Some(part) = outlet.shares.carve(&mut receive, &held.envelope, self.least_multi_receive)
            else {
                self.deliver_held(receive, held, outlet);
                return None;
            };
            self.deliver_held(part, held, outlet);
        }
        Some(receive)
    }

    /// The usual case of a whole message: it fits the oldest receive, which is a plain one. Returns how many
    /// recent receives are left, or `None` if it is not that case.
    #[inline(always)]
    pub fn deliver_to_front(
        &mut self,
        envelope: Envelope,
        payload: Span<'_>,
        bindings: &Bindings,
    ) -> Option<usize> {
        let posted = &mut self.queues(0, envelope.flags).posted;
        let receive = posted.front_for(envelope.label)?;
        if receive.flags.intersects(Flags::MULTI_RECEIVE | Flags::ROUTED)
            || !receive.buffer.write_if_plain(payload)
        {
            return None;
        }
        if receive.flags.contains(Flags::REPORT) {
            bindings.queue_received(plain_completion(receive, &envelope));
        }
        bindings.count(Flags::RECEIVE, false);
        // A plain buffer owns nothing, which the compiler cannot know here.
        std::mem::forget(posted.pop_front());
        Some(posted.recent_count())
    }

    /// The receive that a message goes to.
    #[inline]
    pub fn take_receive(
        &mut self,
        envelope: &Envelope,
        shared: Option<&mut SharedReceives>,
        shares: &Shares,
    ) -> Option<Receive> {
        let least = self.least_multi_receive;
        let take = |posted: &mut Posted<Receive>, least| {
            let place = posted.find(envelope.label)?;
            Some(shares.carve(posted.get_mut(place), envelope, least).unwrap_or_else(|| posted.remove(place)))
        };
        take(&mut self.queues(envelope.context_index, envelope.flags).posted, least).or_else(|| {
            shared.and_then(|shared| {
                take(
                    &mut shared.posted[usize::from(envelope.flags.contains(Flags::TAGGED))],
                    shared.least_multi_receive,
                )
            })
        })
    }

    pub fn hold(&mut self, held: Held, sessions: &mut Sessions) -> Result<(), Violation> {
        let (Envelope { label, flags, context_index, .. }, charge) = (held.envelope, held.charge());
        let sender = held.sender as Peer;
        self.queues(context_index, flags).unexpected.push(label, held);
        self.budget.hold(charge, sender, sessions)
    }

    /// Delivers a message that has been through [`Self::hold`].
    pub fn deliver_held(&mut self, receive: Receive, held: Held, outlet: &mut Outlet<'_>) {
        let sender = (held.sender != NO_SENDER).then_some(held.sender as Peer);
        self.budget.release(held.charge(), sender, outlet.sessions);
        held.deliver(receive, outlet);
    }

    /// The session with `peer` has ended, and the next may get its index.
    pub fn forget_sender(&mut self, peer: Peer, failure: &Failure) {
        for held in self.held_mut().filter(|held| held.sender as Peer == peer) {
            held.sender = NO_SENDER;
            if matches!(held.body, Body::Offered(_)) {
                held.body = Body::Lost(failure.clone().into());
            }
        }
    }

    pub fn held_mut(&mut self) -> impl Iterator<Item = &mut Held> {
        let queues = self.first.iter_mut().chain(self.others.iter_mut().flatten());
        queues.flat_map(|queues| queues.unexpected.iter_mut()).chain(self.claimed.values_mut())
    }
}

impl Held {
    pub fn new(sender: Peer, envelope: Envelope, body: Body) -> Self {
        Self { envelope, body, sender: sender as u32 }
    }

    fn charge(&self) -> Charge {
        Charge::message(if let Body::Bytes(bytes) = &self.body { bytes.len() } else { 0 })
    }

    pub fn deliver(self, mut receive: Receive, outlet: &mut Outlet<'_>) {
        let Self { envelope, body, sender } = self;
        match body {
            Body::Small(bytes) => receive.buffer.write(0, Span::from(&bytes[..]).take(envelope.len as usize)),
            Body::Bytes(bytes) => receive.buffer.write(0, Span::from(&bytes[..])),
            Body::Offered(offer) => {
                let pull = Notice::Pull { offer, filling: Filling { receive, envelope } };
                return outlet.sessions.activate(sender as Peer).notices.push_back(pull);
            }
            Body::Lost(failure) => return outlet.fail(receive, &envelope, *failure),
        }
        outlet.complete(receive, &envelope);
    }
}
