//! Agreeing on a bulk connection. Both sides follow the same rules, so two that start at once end up with one.

use crate::bulk::{Bulk, ConnectionParameters, Opened};
use crate::protocol::frame::BulkFrame;
use crate::protocol::in_flight::InFlight;
use crate::transport::frame::Violation;

use super::chunks::OUT_OF_TURN;

/// Each failure costs a second of retries, so a fabric that carries only datagrams is not tried for every message.
const MOST_FAILURES: u8 = 3;

#[derive(Default)]
enum State {
    #[default]
    Absent,
    /// Our parameters have been sent, and the peer's have not come.
    Connecting(Box<dyn Bulk>),
    Ready(Box<dyn Bulk>),
    /// One side has said that there will be none in this session.
    Unavailable,
}

/// The state of the bulk connection with one peer. Progress calls [`Self::open`] once either side wants one, and then
/// [`Self::finish_connecting`]. The `on_` methods take the peer's frames.
#[derive(Default)]
pub(crate) struct Connection {
    state: State,
    peers_parameters: Option<ConnectionParameters>,
    /// So many have failed since one last worked.
    pub failures: u8,
}

impl Connection {
    pub(crate) fn is_possible(&self) -> bool {
        !matches!(self.state, State::Unavailable)
    }

    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub(crate) fn ready(&self) -> Option<&dyn Bulk> {
        if let State::Ready(bulk) = &self.state { Some(&**bulk) } else { None }
    }

    pub(crate) fn ready_mut(&mut self) -> Option<&mut (dyn Bulk + 'static)> {
        if let State::Ready(bulk) = &mut self.state { Some(&mut **bulk) } else { None }
    }

    pub(crate) fn is_wanted_by_peer(&self) -> bool {
        self.peers_parameters.is_some()
    }

    /// Opens our end, unless there is one or there can be none, and tells the peer the outcome.
    pub(crate) fn open(&mut self, open_bulk: impl FnOnce() -> Opened, in_flight: &mut InFlight) {
        if !self.is_absent() {
            return;
        }
        match if self.failures < MOST_FAILURES { open_bulk() } else { Opened::Refused } {
            Opened::Later => {}
            Opened::Ready(bulk) => {
                in_flight.push_bulk(BulkFrame::Connect(bulk.parameters()));
                self.state = State::Connecting(bulk);
            }
            Opened::Refused => {
                in_flight.push_bulk(BulkFrame::Unavailable);
                self.state = State::Unavailable;
            }
        }
    }

    /// Joins the two ends, if both have just been opened.
    pub(crate) fn finish_connecting(&mut self, in_flight: &mut InFlight) {
        let Some(parameters) = self.peers_parameters else { return };
        match std::mem::take(&mut self.state) {
            State::Connecting(mut bulk) => {
                let connected = bulk.connect(parameters);
                self.state = State::Ready(bulk);
                if let Err(error) = connected {
                    crate::warn_once!(
                        "cannot connect an RC queue pair ({error}), so large transfers may be copied. Check the link"
                    );
                    self.failures += 1;
                    self.disconnect(in_flight);
                }
            }
            unchanged => self.state = unchanged,
        }
    }

    /// Destroys a connection that is ready. The next transfer makes a new one.
    pub(crate) fn disconnect(&mut self, in_flight: &mut InFlight) {
        if let Some(bulk) = self.ready() {
            in_flight.push_bulk(BulkFrame::Disconnect { connection: bulk.parameters().id });
            self.peers_parameters = None;
            self.state = State::Absent;
        }
    }

    pub(crate) fn on_connect(&mut self, parameters: ConnectionParameters) -> Result<(), Violation> {
        if self.peers_parameters.replace(parameters).is_some() { Err(OUT_OF_TURN) } else { Ok(()) }
    }

    pub(crate) fn on_unavailable(&mut self) {
        self.state = State::Unavailable;
    }

    /// Returns true if that ends our connection. It is old news if both sides saw the same failure.
    pub(crate) fn on_disconnect(&mut self, connection: u64) -> bool {
        let is_current = self.peers_parameters.take_if(|parameters| parameters.id == connection).is_some();
        if is_current && self.is_possible() {
            self.state = State::Absent;
        }
        is_current
    }
}
