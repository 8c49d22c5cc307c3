//! Takes what a transport hands over to the endpoint and the protocol that it is for.

use std::marker::PhantomData;

use slab::Slab;

use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{
    EndpointIndex, Fill, Origin, RawFrame, SessionEnd, SessionMerge, Sink, Violation, out_of_line,
};

use super::bulk::frame::BulkFrame;
use super::channel::Channels;
use super::collective::message::CollectiveMessage;
use super::connection::{handshake, traffic};
use super::endpoint::{Endpoint, Resources, Scope, Sources};
use super::events::Taker;
use super::frame::Frame;
use super::headers::AtomicHeader;
use super::in_flight::ArrivingKind;
use super::limits::LONGEST_EAGER;
use super::{active, atomic, bulk, collective, eager, reassembly, rendezvous, response, rma, sessions};

/// The [`Sink`] for one poll of a transport of type `T`.
pub(super) struct Dispatcher<'a, T> {
    endpoints: &'a mut Slab<Endpoint>,
    channels: &'a mut Channels,
    resources: &'a mut Resources,
    /// The last frame used up the posted receives. The application is likely to post more before it polls again, which
    /// saves the messages behind it a copy and a stay in the unexpected queue.
    should_pause: bool,
    transport: PhantomData<T>,
}

impl<'a, T> Dispatcher<'a, T> {
    #[inline(always)]
    pub(super) fn new(
        endpoints: &'a mut Slab<Endpoint>,
        channels: &'a mut Channels,
        resources: &'a mut Resources,
    ) -> Self {
        Self { endpoints, channels, resources, should_pause: false, transport: PhantomData }
    }

    #[inline(always)]
    fn scope(&mut self, endpoint: EndpointIndex) -> Scope<'_> {
        Scope { endpoint: &mut self.endpoints[endpoint], channels: self.channels, resources: self.resources }
    }

    /// Handles a frame that no fast path has taken.
    #[inline(always)]
    fn any_frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        out_of_line(move || self.decode_and_dispatch(from, frame))
    }

    #[inline(always)]
    fn decode_and_dispatch(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let RawFrame { kind, words, payload } = frame;
        let scope = &mut self.scope(from.endpoint);
        if scope.endpoint.sources == Sources::Required {
            scope.endpoint.peers.sender_names.entry(from.key).or_insert_with(|| from.name());
        }
        if scope.endpoint.active.is_some() {
            return on_frame_for_active_endpoint(scope, from, kind, words, payload);
        }
        on_frame(scope, from, Frame::decode(kind, words)?, payload)
    }
}

impl<T: Transport> Sink for Dispatcher<'_, T> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let RawFrame { kind, words, payload } = frame;
        if T::HAS_FAST_PATH
            && let Some(header) = Frame::decode_plain_eager(kind, words)
            && let Some(endpoint) = self.endpoints.get_mut(from.endpoint)
            && let Some(receives_left) = eager::try_deliver(endpoint, from.key, header, payload)
        {
            self.should_pause = receives_left == 0;
            return Ok(());
        }
        self.should_pause = false;
        self.any_frame(from, frame)
    }

    fn place(&mut self, from: Origin<'_>, kind: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        let scope = &mut self.scope(from.endpoint);
        match Frame::decode(kind, Span::EMPTY)? {
            Frame::Continuation => reassembly::place_continuation(scope, from, fill),
            Frame::Data => Ok(response::place_data(scope, from, fill)),
            _ => Ok(None),
        }
    }

    #[inline(always)]
    fn should_pause(&mut self) -> bool {
        self.should_pause
    }

    fn session_ended(&mut self, end: SessionEnd) {
        sessions::on_ended(&mut self.scope(end.endpoint), end);
    }

    fn session_merged(&mut self, merge: SessionMerge) {
        sessions::on_merged(&mut self.scope(merge.endpoint), merge);
    }
}

#[inline(always)]
fn on_frame(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    frame: Frame,
    payload: Span<'_>,
) -> Result<(), Violation> {
    if let Some(context_index) = frame.context_index() {
        scope.endpoint.check_context(from.peer, context_index)?;
    }
    match frame {
        Frame::Eager(header) => eager::on_eager(scope, from, header, payload),
        Frame::EagerFirst { header, len } => {
            reassembly::check_turn(scope, from)?;
            if len == payload.len() as u64 && payload.len() <= LONGEST_EAGER {
                return eager::on_eager(scope, from, header, payload);
            }
            let kind = eager::on_first(scope, from, header, len)?;
            reassembly::on_first(scope, from, kind, len, payload)
        }
        Frame::Rts { header, len, id, is_offer } => {
            if is_offer {
                bulk::exchange::on_offer(scope, from.peer, id, payload)?;
            }
            rendezvous::on_rts(scope, from, header, len, id)
        }
        Frame::Cts { id, len } => rendezvous::on_cts(scope, from, id, len),
        Frame::Write(header) => {
            rma::on_write(scope, from, &header)?;
            if header.len == payload.len() as u64 {
                let refusal = rma::write_part(scope, &header, 0, payload).err();
                return rma::on_write_complete(scope, from, &header, refusal);
            }
            let kind = ArrivingKind::Write { header, refusal: None };
            reassembly::on_first(scope, from, kind, header.len, payload)
        }
        Frame::Read(header) => rma::on_read(scope, from, header),
        Frame::Atomic(header) => atomic::on_atomic(scope, from, header, payload),
        Frame::Collective { header, len } => {
            reassembly::check_turn(scope, from)?;
            if len == payload.len() as u64 {
                return collective::frames::on_whole(scope, from, header, payload);
            }
            let kind = ArrivingKind::Collective(CollectiveMessage::new(from.peer, header, len));
            reassembly::on_first(scope, from, kind, len, payload)
        }
        Frame::Continuation => reassembly::on_continuation(scope, from, payload),
        Frame::Abort(refusal) => reassembly::on_abort(scope, from, refusal),
        Frame::Throttle(throttle) => {
            scope.channels.get(from.peer).throttle = throttle;
            Ok(())
        }
        Frame::Connection(frame) => handshake::on_frame(scope, from, frame, payload),
        Frame::Bulk(frame) => bulk::exchange::on_frame(scope, from, frame, payload),
        Frame::Data => response::on_data(scope, from, payload),
        Frame::Ack { count } => response::on_ack(scope, from, count),
        Frame::Nak(refusal) => response::on_nak(scope, from, refusal),
        Frame::Active { .. } | Frame::ActiveFirst { .. } => {
            Err(Violation(&"an active message for an endpoint that matches tags"))
        }
    }
}

#[inline(never)]
fn on_frame_for_active_endpoint(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    kind: u16,
    words: Span<'_>,
    payload: Span<'_>,
) -> Result<(), Violation> {
    let frame = Frame::decode(kind, words)?;
    match frame {
        Frame::Active { handler } => return active::on_message(scope, from, handler, payload),
        Frame::ActiveFirst { handler, len } => {
            reassembly::check_turn(scope, from)?;
            let kind = active::on_first(scope.endpoint, handler, len)?;
            return reassembly::on_first(scope, from, kind, len, payload);
        }
        Frame::Eager(_) | Frame::EagerFirst { .. } | Frame::Rts { .. } | Frame::Collective { .. } => {
            return Err(Violation(&"a message to match, for an endpoint that carries active messages"));
        }
        Frame::Throttle(_) => active::on_channel_changed(scope.endpoint),
        Frame::Write(header)
        | Frame::Read(header)
        | Frame::Atomic(AtomicHeader { rma: header, .. })
        | Frame::Bulk(BulkFrame::Rma { header, .. }) => {
            active::state(scope.endpoint).note_request();
            scope.resources.regions.adopt(header.remote.key);
        }
        _ => {}
    }
    on_frame(scope, from, frame, payload)
}

/// The [`Sink`] for a transport that carries connections. In [`Dispatcher`], their fast path would add 5% to the latency
/// of all other messages, and behind a call it would add 10% to their own.
pub(super) struct HubDispatcher<'a, T> {
    pub others: Dispatcher<'a, T>,
}

impl<T: Transport> Sink for HubDispatcher<'_, T> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let RawFrame { kind, words, payload } = frame;
        if let Some(header) = Frame::decode_far_eager(kind, words)
            && let Some(hub) = self.others.endpoints.get_mut(from.endpoint)
            && let Some(receives_left) = traffic::try_deliver(hub, (from.peer, from.key), header, payload)
        {
            self.others.should_pause = receives_left == 0;
            return Ok(());
        }
        self.others.should_pause = false;
        self.others.any_frame(from, frame)
    }

    fn place(&mut self, from: Origin<'_>, kind: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        self.others.place(from, kind, fill)
    }

    #[inline(always)]
    fn should_pause(&mut self) -> bool {
        self.others.should_pause
    }

    fn session_ended(&mut self, end: SessionEnd) {
        self.others.session_ended(end);
    }

    fn session_merged(&mut self, merge: SessionMerge) {
        self.others.session_merged(merge);
    }
}

/// The [`Sink`] for the application's own poll of an endpoint that carries active messages. It gives them to `handle`
/// in place, so that endpoint must be alone on its transport.
pub(super) struct HandlerDispatcher<'a, T, H> {
    pub others: Dispatcher<'a, T>,
    pub handle: H,
}

impl<'a, T, H: FnMut(u8, Span<'_>)> HandlerDispatcher<'a, T, H> {
    /// Has `dispatch` handle a frame, and hands over the message that this may complete.
    #[inline(always)]
    fn taking_joined<R>(
        &mut self,
        from: Origin<'_>,
        dispatch: impl FnOnce(&mut Dispatcher<'a, T>) -> R,
    ) -> R {
        active::state(&mut self.others.endpoints[from.endpoint]).taker = Taker::Poll;
        let outcome = dispatch(&mut self.others);
        let state = active::state(&mut self.others.endpoints[from.endpoint]);
        if let Taker::Handler(handler) = std::mem::replace(&mut state.taker, Taker::Queue) {
            (self.handle)(handler, state.joined[..].into());
        }
        outcome
    }
}

impl<T: Transport, H: FnMut(u8, Span<'_>)> Sink for HandlerDispatcher<'_, T, H> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let RawFrame { kind, payload, .. } = frame;
        let Some(handler) = Frame::decode_active(kind) else {
            return self.taking_joined(from, |others| others.any_frame(from, frame));
        };
        active::accept(self.others.channels, from, payload)?;
        (self.handle)(handler, payload);
        Ok(())
    }

    fn place(&mut self, from: Origin<'_>, kind: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        self.taking_joined(from, |others| others.place(from, kind, fill))
    }

    fn session_ended(&mut self, end: SessionEnd) {
        self.others.session_ended(end);
    }

    fn session_merged(&mut self, merge: SessionMerge) {
        self.others.session_merged(merge);
    }
}
