//! One transport with the endpoints that share it, and making progress on it.

use std::time::Duration;

use slab::Slab;

use crate::hint::unlikely;
use crate::sys::span::Span;
use crate::transport::frame::{EndpointIndex, Peer};
use crate::transport::{Awaited, Transport};

use super::channel::Channels;
use super::connection::{handshake, pause};
use super::dispatch::{Dispatcher, HandlerDispatcher, HubDispatcher};
use super::endpoint::{Endpoint, Resources, Scope};
use super::pressure::ProgressModel;
use super::scheduler::{self, Occasion};
use super::{collective, liveness, pressure};

/// A sender that never polls would never hear a throttle, so it is made to after this many bytes.
const BYTES_BETWEEN_POLLS: usize = 256 << 10;
/// So many idle polls take some 50 µs, beside which a look at a thousand channels is short.
const POLLS_PER_REMINDER: u16 = 2048;

/// The state of a domain that any of its transports may need.
#[derive(Default)]
pub(super) struct Shared {
    pub endpoints: Slab<Endpoint>,
    pub resources: Resources,
}

/// A transport, and the channels of all the endpoints on it. What a poll costs depends only on what has arrived and
/// what is scheduled, and not on the number of endpoints.
pub(super) struct Multiplexer<T> {
    pub transport: T,
    pub channels: Channels,
    pub endpoints: Vec<EndpointIndex>,
    /// It was opened for a hub.
    carries_connections: bool,
    /// So much has been sent since a send last made it poll.
    bytes_since_poll: usize,
    polls: u16,
}

impl<T: Transport> Multiplexer<T> {
    pub(super) fn new(transport: T, carries_connections: bool) -> Self {
        Self {
            transport,
            channels: Channels::default(),
            endpoints: Vec::new(),
            carries_connections,
            bytes_since_poll: 0,
            polls: 0,
        }
    }

    /// Borrows one of its endpoints, and the transport beside it.
    #[inline(always)]
    pub(super) fn borrow<'a>(
        &'a mut self,
        shared: &'a mut Shared,
        index: EndpointIndex,
    ) -> Option<(Scope<'a>, &'a mut T)> {
        let endpoint = shared.endpoints.get_mut(index)?;
        Some((
            Scope { endpoint, channels: &mut self.channels, resources: &mut shared.resources },
            &mut self.transport,
        ))
    }

    pub(super) fn for_each_endpoint(
        &mut self,
        shared: &mut Shared,
        mut work: impl FnMut(&mut Scope<'_>, &mut T),
    ) {
        for &index in &self.endpoints {
            let endpoint = &mut shared.endpoints[index];
            let mut scope =
                Scope { endpoint, channels: &mut self.channels, resources: &mut shared.resources };
            work(&mut scope, &mut self.transport);
        }
    }

    /// Takes in what has arrived, and then sends what is queued. Returns true if anything happened.
    #[inline(always)]
    pub(super) fn progress(&mut self, shared: &mut Shared) -> bool {
        let has_received = if T::HAS_FAST_PATH && self.carries_connections {
            unlikely();
            self.poll_hub(shared)
        } else {
            let (endpoints, resources) = (&mut shared.endpoints, &mut shared.resources);
            self.transport.poll(&mut Dispatcher::<T>::new(endpoints, &mut self.channels, resources))
        };
        let has_worked = has_received | self.run_scheduled(shared, Occasion::Poll);
        self.count_poll();
        has_worked
    }

    #[inline(never)]
    fn poll_hub(&mut self, shared: &mut Shared) -> bool {
        let others = Dispatcher::<T>::new(&mut shared.endpoints, &mut self.channels, &mut shared.resources);
        self.transport.poll(&mut HubDispatcher { others })
    }

    #[inline(always)]
    fn count_poll(&mut self) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_REMINDER) {
            self.remind_peers();
        }
    }

    /// Has the transport call on the peers that owe an answer, in case their applications are not polling. Returns true if
    /// it wants to be asked again.
    #[inline(never)]
    fn remind_peers(&mut self) -> bool {
        self.channels.peers_that_owe_answers().fold(false, |again, peer| again | self.transport.remind(peer))
    }

    /// Does the first half of [`Self::progress`], and gives active messages to `handle` in place.
    #[inline(always)]
    pub(super) fn poll_into(&mut self, shared: &mut Shared, handle: impl FnMut(u8, Span<'_>)) -> bool {
        self.bytes_since_poll = 0;
        self.count_poll();
        let others = Dispatcher::<T>::new(&mut shared.endpoints, &mut self.channels, &mut shared.resources);
        self.transport.poll(&mut HandlerDispatcher { others, handle })
    }

    /// Does the second half. Returns true if anything was sent or completed.
    #[inline(always)]
    pub(super) fn run_scheduled(&mut self, shared: &mut Shared, occasion: Occasion) -> bool {
        self.channels.has_scheduled_work() && self.run_scheduled_work(shared, occasion)
    }

    #[inline(never)]
    fn run_scheduled_work(&mut self, shared: &mut Shared, occasion: Occasion) -> bool {
        let transport = &mut self.transport;
        let mut has_worked = false;
        self.channels.run_scheduled(
            #[inline(always)]
            |peer, channel| {
                let record = &transport.directory()[peer];
                // Nothing can leave yet, and as a job starts there are hundreds of these.
                if record.is_connecting() {
                    return;
                }
                let endpoint = &mut shared.endpoints[record.endpoint];
                has_worked |=
                    scheduler::run(transport, peer, channel, endpoint, &mut shared.resources, occasion);
            },
        );
        while let Some(index) = self.channels.next_scheduled_endpoint() {
            has_worked |= self.run_endpoint(shared, index);
        }
        has_worked
    }

    /// Returns true if it has queued frames, which the next poll must send.
    #[inline(never)]
    fn run_endpoint(&mut self, shared: &mut Shared, index: EndpointIndex) -> bool {
        let Some((mut scope, transport)) = self.borrow(shared, index) else { return false };
        let has_dialled = !scope.endpoint.connections.to_dial.is_empty();
        collective::exchange::progress(&mut scope, transport);
        handshake::dial(&mut scope, transport);
        if scope.endpoint.budget.take_trim_request() {
            if let Some(active) = &mut scope.endpoint.active {
                active.events.shrink_to(2 * active.events.len());
            }
            transport.return_free_memory();
        }
        has_dialled
    }

    /// Call this after each send that its receiver may have to keep, with what that costs the receiver.
    #[inline(always)]
    pub(super) fn count_sent(&mut self, shared: &mut Shared, peer: Peer, bytes: usize) {
        self.bytes_since_poll += bytes;
        if self.bytes_since_poll > BYTES_BETWEEN_POLLS {
            self.poll_between_sends(shared, peer);
        }
    }

    #[inline(never)]
    fn poll_between_sends(&mut self, shared: &mut Shared, peer: Peer) {
        self.bytes_since_poll = 0;
        // Offers are too short to fill a burst, and the link may be waiting for them.
        if !self
            .channels
            .find(peer)
            .and_then(|channel| channel.bulk.as_ref())
            .is_some_and(|bulk| bulk.has_transfers())
        {
            self.transport.suspend_run(peer);
        }
        self.progress(shared);
        self.transport.resume_run(peer);
    }

    pub(super) fn service(&mut self, shared: &mut Shared, elapsed: Option<Duration>) {
        let mut dispatcher =
            Dispatcher::<T>::new(&mut shared.endpoints, &mut self.channels, &mut shared.resources);
        self.transport.service(&mut dispatcher, elapsed);
        while let Some(peer) = self.transport.next_bulk_alert() {
            if self.channels.find(peer).is_some_and(|channel| channel.bulk.is_some()) {
                self.channels.schedule(peer);
            }
        }
    }

    pub(super) fn check_liveness(&mut self, shared: &mut Shared, model: ProgressModel) {
        let mut awaited = Awaited::default();
        self.for_each_endpoint(shared, |scope, transport| {
            liveness::collect_awaited(scope, transport, &mut awaited);
            handshake::repeat_slow_accepts(scope);
            handshake::release_listeners(scope, transport);
            pause::resume_awaited(scope);
            pressure::on_second(scope, transport.directory(), model);
        });
        self.transport.check_liveness(awaited);
    }

    pub(super) fn arm(&mut self) {
        self.transport.arm();
        if self.remind_peers() {
            self.transport.wake_helper_soon();
        }
        for bulk in self.channels.scheduled().filter_map(|channel| channel.bulk.as_ref()) {
            bulk.arm();
        }
    }
}
