//! Agreeing on a bulk connection. Both sides follow the same rules, so two that start at once end up with one.
//!
//! Each Connect is met by exactly one frame from the other side: its own Connect, or else Unavailable. So the two sides
//! always pair the same ends, and what comes while ours is ready was sent for this very connection.
//!
//! A write that is under way when its connection ends must be repeated, though it may have landed. So a connection that
//! still works is *drained* first: neither side posts more, and it ends once both have seen their work finish.

use crate::bulk::{Alert, Bulk, BulkError, Opened};
use crate::protocol::in_flight::{Control, InFlight};
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::frame::BulkFrame;
use super::limits::OUT_OF_TURN;

/// Each refusal or failure doubles the rest that follows it, up to this.
const LONGEST_REST_SECONDS: u8 = 64;

#[derive(Default)]
enum State {
    #[default]
    Absent,
    /// The peer's Connect has come, and waits for our end to open.
    Asked {
        number: u64,
        parameters: Vec<u8>,
    },
    /// Our Connect has been sent, and the peer's has not come.
    Connecting(Box<dyn Bulk>),
    /// As that, but our end had to be destroyed meanwhile.
    Cancelled,
    Ready(Box<dyn Bulk>),
}

/// Why a side rests.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Cause {
    /// The peer's Connect is still answered, since things may have changed.
    #[default]
    Refusal,
    /// The peer's Connect is refused. A lender sees no failure, and would start a connection for each message.
    Failure,
}

/// The state of the bulk connection with one peer. The `on_` methods take the peer's frames.
#[derive(Default)]
pub(crate) struct Connection {
    state: State,
    /// The number of our last Connect.
    number: u64,
    /// Data has moved on this connection.
    is_proven: bool,
    has_sent_drained: bool,
    is_peer_drained: bool,
    /// We start no connection for so many seconds.
    rest_left: u8,
    last_rest: u8,
    rest_cause: Cause,
}

impl Connection {
    /// Whether transfers must go in frames for now.
    pub(crate) fn is_resting(&self) -> bool {
        self.rest_left > 0 && self.is_absent()
    }

    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub(crate) fn is_asked(&self) -> bool {
        matches!(self.state, State::Asked { .. })
    }

    pub(crate) fn ready(&self) -> Option<&dyn Bulk> {
        if let State::Ready(bulk) = &self.state { Some(&**bulk) } else { None }
    }

    pub(crate) fn ready_mut(&mut self) -> Option<&mut (dyn Bulk + 'static)> {
        if let State::Ready(bulk) = &mut self.state { Some(&mut **bulk) } else { None }
    }

    #[inline]
    pub(crate) fn alert(&self) -> Option<Alert> {
        match &self.state {
            State::Connecting(bulk) => bulk.alert().map(|_| Alert::End),
            State::Ready(bulk) => bulk.alert().or(self.is_peer_drained.then_some(Alert::Drain)),
            _ => None,
        }
    }

    /// Call this while it drains, once our own work has finished. Returns true if the peer's has too.
    pub(crate) fn note_drained(&mut self, in_flight: &mut InFlight) -> bool {
        if !self.is_peer_drained && !std::mem::replace(&mut self.has_sent_drained, true) {
            in_flight.push_bulk(BulkFrame::Drained);
        }
        self.is_peer_drained
    }

    /// Takes the transport's answer, while the connection is absent or the peer has asked for one.
    pub(crate) fn open(&mut self, opened: Opened, in_flight: &mut InFlight) {
        let bulk = match opened {
            Opened::Ready(bulk) => bulk,
            Opened::Later => return,
            Opened::Refused => {
                self.end(in_flight);
                return self.rest(Cause::Refusal);
            }
        };
        self.number += 1;
        let connect = Control::Connect { number: self.number, parameters: bulk.parameters().into() };
        let is_sent = match std::mem::take(&mut self.state) {
            State::Asked { number, parameters } => self.join(bulk, number, parameters[..].into(), in_flight),
            _ => {
                self.state = State::Connecting(bulk);
                true
            }
        };
        if is_sent {
            in_flight.control.push_back(connect);
        }
    }

    /// Connects our end to the one that the peer's Connect describes. Returns false if that fails.
    fn join(
        &mut self,
        mut bulk: Box<dyn Bulk>,
        peers_number: u64,
        parameters: Span<'_>,
        in_flight: &mut InFlight,
    ) -> bool {
        let Err(error) = bulk.connect(parameters) else {
            self.state = State::Ready(bulk);
            self.is_proven = false;
            self.has_sent_drained = false;
            self.is_peer_drained = false;
            return true;
        };
        if let BulkError::Broken(cause) = error {
            crate::warn_once!(
                "cannot connect an RC queue pair ({cause}), so large transfers may be copied. Check the link"
            );
        }
        in_flight.push_bulk(BulkFrame::Unavailable { connect: peers_number });
        self.rest(Cause::Failure);
        false
    }

    /// Destroys our end, whatever it has come to, and tells the peer.
    pub(crate) fn end(&mut self, in_flight: &mut InFlight) {
        match std::mem::take(&mut self.state) {
            State::Absent => {}
            State::Asked { number, .. } => in_flight.push_bulk(BulkFrame::Unavailable { connect: number }),
            State::Connecting(_) | State::Cancelled => self.state = State::Cancelled,
            State::Ready(_) => in_flight.push_bulk(BulkFrame::Disconnect),
        }
    }

    /// Call this once the connection has ended with an error. One that has worked gets a successor at once, which may
    /// well have other routes.
    pub(crate) fn blame(&mut self, error: &BulkError) {
        match error {
            BulkError::Interrupted => {}
            BulkError::Broken(_) if self.is_proven => {}
            BulkError::Broken(_) | BulkError::Unusable => self.rest(Cause::Failure),
        }
    }

    fn rest(&mut self, cause: Cause) {
        self.last_rest = (2 * self.last_rest).clamp(1, LONGEST_REST_SECONDS);
        self.rest_left = self.last_rest;
        self.rest_cause = cause;
    }

    pub(crate) fn note_data_moved(&mut self) {
        self.is_proven = true;
        self.rest_left = 0;
        self.last_rest = 0;
    }

    pub(crate) fn count_second(&mut self) {
        self.rest_left = self.rest_left.saturating_sub(1);
        if let Some(bulk) = self.ready_mut() {
            bulk.count_second();
        }
    }

    pub(crate) fn on_connect(
        &mut self,
        number: u64,
        parameters: Span<'_>,
        in_flight: &mut InFlight,
    ) -> Result<(), Violation> {
        if matches!(self.state, State::Asked { .. } | State::Ready(_)) {
            return Err(OUT_OF_TURN);
        }
        match std::mem::take(&mut self.state) {
            State::Connecting(bulk) => _ = self.join(bulk, number, parameters, in_flight),
            State::Cancelled => in_flight.push_bulk(BulkFrame::Disconnect),
            _ if self.rest_left > 0 && self.rest_cause == Cause::Failure => {
                in_flight.push_bulk(BulkFrame::Unavailable { connect: number });
            }
            _ => self.state = State::Asked { number, parameters: parameters.to_vec() },
        }
        Ok(())
    }

    /// Returns true if that ends a connection that was ready.
    pub(crate) fn on_unavailable(&mut self, connect: u64) -> bool {
        // It is old news if we have ended that connection ourselves.
        if connect != self.number || self.is_absent() || self.is_asked() {
            return false;
        }
        self.rest(Cause::Refusal);
        matches!(std::mem::take(&mut self.state), State::Ready(_))
    }

    pub(crate) fn on_notice(&mut self, notice: Span<'_>) -> Result<(), Violation> {
        self.ready_mut().map_or(Ok(()), |bulk| bulk.on_notice(notice))
    }

    pub(crate) fn on_drained(&mut self) {
        self.is_peer_drained = true;
        if let Some(bulk) = self.ready() {
            bulk.note_peer_draining();
        }
    }

    /// Returns true if that ends our connection. It is old news if both sides saw the same failure.
    pub(crate) fn on_disconnect(&mut self) -> bool {
        let is_current = self.ready().is_some();
        if is_current {
            self.state = State::Absent;
        }
        is_current
    }
}
