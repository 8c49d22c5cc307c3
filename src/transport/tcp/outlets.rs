//! The sending ends of circuits.

use std::io::{self, IoSlice};
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::sys::span::SpanMut;
use crate::sys::tcp::Connection;
use crate::transport::datagram::CircuitNews;
use crate::transport::datagram::packet::Header;
use crate::transport::frame::Peer;

use super::{Greeting, Head, MOST_CIRCUITS};

/// A circuit is closed after so many ticks in which it has carried nothing, whether or not it has become ready.
pub(super) const IDLE_TICKS: u8 = 30;
/// TCP is asked about the network after so many bytes.
const CHECKED_STRETCH: usize = 2 << 20;
/// It is in a queue if its round trip is this much too long at so many checks in a row. Datagrams allow about as much.
const LONG_QUEUE: Duration = Duration::from_micros(300);
const QUEUED_CHECKS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Connecting,
    Greeted,
    Ready,
}

#[derive(Debug)]
struct Outlet {
    peer: Peer,
    greeting: Greeting,
    connection: Connection,
    stage: Stage,
    /// The kernel has had no room for this end of a packet.
    tail: Vec<u8>,
    idle_ticks: u8,
    /// So many bytes have left since the last check, and TCP had then resent so many packets.
    unchecked: usize,
    resent: u32,
    queued_checks: u8,
}

impl Outlet {
    /// Takes the steps towards being ready that need no waiting.
    fn advance(&mut self) -> io::Result<()> {
        if self.stage == Stage::Connecting
            && self.connection.send(&[IoSlice::new(self.greeting.as_bytes())])? > 0
        {
            self.stage = Stage::Greeted;
        }
        if self.stage == Stage::Greeted
            && self.connection.receive([[0][..].as_mut().into(), SpanMut::EMPTY])? > 0
        {
            self.stage = Stage::Ready;
        }
        Ok(())
    }

    /// Returns whether no tail is left.
    fn send_tail(&mut self) -> io::Result<bool> {
        if !self.tail.is_empty() {
            let len = self.connection.send(&[IoSlice::new(&self.tail)])?;
            self.tail.drain(..len);
        }
        Ok(self.tail.is_empty())
    }

    /// Returns whether TCP has begun to take the packet.
    fn send(&mut self, header: &Header, body: &[u8]) -> io::Result<bool> {
        if !self.send_tail()? {
            return Ok(false);
        }
        let head = Head { header: *header, body_len: (body.len() as u32).into() };
        let head = head.as_bytes();
        let len = self.connection.send(&[head, body].map(IoSlice::new))?;
        if len > 0 {
            self.tail.extend_from_slice(&head[len.min(head.len())..]);
            self.tail.extend_from_slice(&body[len.saturating_sub(head.len())..]);
            self.unchecked += body.len();
            self.idle_ticks = 0;
        }
        Ok(len > 0)
    }

    /// Whether a check is due, and finds loss or a queue.
    fn is_congested(&mut self) -> bool {
        if self.unchecked < CHECKED_STRETCH {
            return false;
        }
        self.unchecked = 0;
        let Ok(conditions) = self.connection.conditions() else { return true };
        self.queued_checks =
            if conditions.queueing > LONG_QUEUE { self.queued_checks.saturating_add(1) } else { 0 };
        let has_lost = conditions.resent > std::mem::replace(&mut self.resent, conditions.resent);
        has_lost || self.queued_checks >= QUEUED_CHECKS
    }
}

/// The circuits by which a transport sends. While it [`Self::has_errands`], its owner calls [`Self::send_tails`] and passes
/// [`Self::news`] on to the engine.
#[derive(Debug, Default)]
pub(crate) struct Outlets {
    outlets: Vec<Outlet>,
    /// Some outlet may have a tail.
    has_tails: bool,
    pub news: Vec<(Peer, CircuitNews)>,
}

impl Outlets {
    /// Whether there are tails or news.
    #[inline]
    pub(crate) fn has_errands(&self) -> bool {
        self.has_tails || !self.news.is_empty()
    }

    /// Begins or continues to open a circuit. Returns true if `peer` is to be told to accept it.
    pub(crate) fn open(
        &mut self,
        peer: Peer,
        greeting: Greeting,
        connect: impl FnOnce() -> Option<Connection>,
    ) -> bool {
        let index = self.outlets.iter().position(|outlet| outlet.peer == peer).unwrap_or(self.outlets.len());
        if index == self.outlets.len() {
            let Some(connection) = (index < MOST_CIRCUITS).then(connect).flatten() else {
                self.news.push((peer, CircuitNews::Ended));
                return false;
            };
            self.outlets.push(Outlet {
                peer,
                greeting,
                connection,
                stage: Stage::Connecting,
                tail: Vec::new(),
                idle_ticks: 0,
                unchecked: 0,
                resent: 0,
                queued_checks: 0,
            });
        }
        let outlet = &mut self.outlets[index];
        match outlet.advance().map(|()| outlet.stage) {
            Ok(Stage::Connecting) => {}
            Ok(Stage::Greeted) => return true,
            Ok(Stage::Ready) => self.news.push((peer, CircuitNews::Ready)),
            Err(error) => self.end(index, &error),
        }
        false
    }

    /// Sends as [`Wire::send_by_circuit`](crate::transport::datagram::Wire::send_by_circuit) does.
    pub(crate) fn send(&mut self, header: &Header, body: &[u8]) -> bool {
        let greeting = Greeting { to: header.to, from: header.from };
        let Some(index) = self.outlets.iter().position(|outlet| outlet.greeting == greeting) else {
            return true;
        };
        let outlet = &mut self.outlets[index];
        let sent = outlet.send(header, body);
        self.has_tails |= !outlet.tail.is_empty();
        if outlet.is_congested() {
            self.news.push((outlet.peer, CircuitNews::Congested));
        }
        sent.inspect_err(|error| self.end(index, error)).unwrap_or(true)
    }

    pub(crate) fn send_tails(&mut self) {
        self.has_tails = false;
        for index in (0..self.outlets.len()).rev() {
            match self.outlets[index].send_tail() {
                Ok(is_done) => self.has_tails |= !is_done,
                Err(error) => self.end(index, &error),
            }
        }
    }

    fn end(&mut self, index: usize, error: &io::Error) {
        log::info!("bulk data to a peer goes by UDP, since TCP has failed: {error}");
        self.news.push((self.outlets.swap_remove(index).peer, CircuitNews::Ended));
    }

    /// Closes a circuit that the engine has given up, or whose session is over.
    pub(crate) fn close(&mut self, peer: Peer) {
        self.outlets.retain(|outlet| outlet.peer != peer);
        self.news.retain(|&(of, _)| of != peer);
    }

    pub(crate) fn tick(&mut self) {
        let is_idle = |outlet: &mut Outlet| {
            outlet.idle_ticks += 1;
            outlet.idle_ticks == IDLE_TICKS
        };
        self.news
            .extend(self.outlets.extract_if(.., is_idle).map(|outlet| (outlet.peer, CircuitNews::Ended)));
    }
}
