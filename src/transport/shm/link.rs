//! An established pair of rings with one peer.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;

use crate::error::Fault;
use crate::sys::life::Life;
use crate::sys::local_socket::LocalSocket;
use crate::sys::segment::Mapping;
use crate::sys::sync::Ordering::{Acquire, Release};
use crate::transport::frame::{Peer, RawFrame, SequenceNumber, Violation};
use crate::transport::name::{EndpointId, Name, PeerKey};
use crate::transport::stats::Carried;
use crate::transport::{CLOSED, GAVE_UP};

use super::distance::Distance;
use super::doorbell::Interest;
use super::greeting;
use super::obstacle::Obstacle;
use super::pool::PoolView;
use super::ring::{Consumer, Producer, Ring};

/// A producer's last word. The values are unlikely garbage.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Goodbye = 0x600d_b1e5,
    GaveUp = 0x6a7e_0bad,
}

impl Ending {
    pub fn write_to(self, outbound: &Ring) {
        outbound.notes.0.ending.store(self as u32, Release);
    }
}

/// What a peer's offer gives access to.
pub struct Offered {
    ring: Mapping<Ring>,
    pool: PoolView,
    /// `None` for the endpoint itself.
    life: Option<Mapping<Life>>,
    /// Our index at the peer, which picks our bell.
    ringer: Peer,
}

impl Offered {
    pub fn accept(descriptors: &[OwnedFd], ringer: Peer, is_writable: bool) -> Result<Self, Obstacle> {
        let map = || {
            let [ring, pool, life] = descriptors else { return Err(io::Error::from(Errno::MFILE)) };
            let (ring, life) = (Mapping::writable(ring, 0)?, Some(Mapping::read_only(life, 0)?));
            Ok(Self { ring, pool: PoolView::map(pool.as_fd(), is_writable)?, life, ringer })
        };
        let offered = map().map_err(Obstacle::Ours)?;
        if offered.ring.accept() { Ok(offered) } else { Err(Obstacle::Withdrawn) }
    }

    /// For an endpoint's link to itself.
    pub fn own(ring: Mapping<Ring>, pool: PoolView, ringer: Peer) -> Self {
        Self { ring, pool, life: None, ringer }
    }

    fn has_died(&self) -> bool {
        self.life.as_ref().is_some_and(|life| life.has_ended())
    }
}

/// Has the helper of the endpoint `id` attend to it. If its queue is full it wakes anyway, and its tick covers any other
/// failure.
pub fn wake(id: EndpointId, socket: Option<&LocalSocket>) {
    if let Some(socket) = socket {
        _ = socket.send(&greeting::socket_name(id), &[], &[]);
    }
}

pub struct Link {
    pub outbound: Mapping<Ring>,
    pub producer: Producer,
    pub lane: Option<usize>,
    pub distance: Distance,
    theirs: Offered,
    consumer: Consumer,
    pub key: PeerKey,
    pub id: EndpointId,
    pub carried: Carried,
    heartbeat: Option<u64>,
    pub silence: Duration,
}

impl Link {
    pub fn new(name: &Name, outbound: Mapping<Ring>, theirs: Offered) -> Self {
        Self {
            outbound,
            producer: Producer::default(),
            lane: None,
            distance: Distance::default(),
            heartbeat: theirs.life.as_deref().map(Life::heartbeat),
            theirs,
            consumer: Consumer::default(),
            key: name.key(),
            id: name.id(),
            carried: Carried::default(),
            silence: Duration::ZERO,
        }
    }

    /// Rings the peer's bell if it wants to hear of `news`.
    #[inline(always)]
    pub fn tell(&self, news: Interest, socket: &Option<LocalSocket>) {
        if news.is_covered_by(&self.outbound) {
            self.ring_bell(socket);
        }
    }

    #[cold]
    fn ring_bell(&self, socket: &Option<LocalSocket>) {
        if self.theirs.pool.doorbell.ring(self.theirs.ringer) {
            wake(self.id, socket.as_ref());
        }
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.consumer.has_frame(&self.theirs.ring)
    }

    #[inline(always)]
    pub fn drain(
        &mut self,
        mut handle: impl FnMut(RawFrame<'_>) -> Result<bool, Violation>,
    ) -> Result<(), Violation> {
        let received = &mut self.carried.received;
        self.consumer.drain(
            (&self.theirs.ring, &self.theirs.pool.lanes),
            #[inline(always)]
            |frame| {
                received.count(frame.kind, frame.payload.len());
                handle(frame)
            },
        )
    }

    pub fn declare(&self, interest: Interest) {
        interest.declare(&self.theirs.ring);
    }

    /// Asks to hear of the peer's progress, if it has any to make. True if it had not been asked.
    pub fn ask_for_room(&mut self) -> bool {
        let ask = self.consumed() != self.producer.sent()
            && !Interest::FramesAndRoom.is_covered_by(&self.theirs.ring);
        if ask {
            self.declare(Interest::FramesAndRoom);
        }
        ask
    }

    #[inline(always)]
    pub fn consumed(&mut self) -> SequenceNumber {
        self.producer.consumed(&self.outbound)
    }

    pub fn end(&self, ending: Ending, socket: &Option<LocalSocket>) {
        ending.write_to(&self.outbound);
        self.tell(Interest::Frames, socket);
    }

    /// Whether the peer could still read from its lane. A peer ends its side of the link only after its last read.
    pub fn may_read_lane(&self) -> bool {
        let has_ended = self.theirs.has_died() || self.theirs.ring.notes.0.ending.load(Acquire) != 0;
        !has_ended && !self.producer.is_lane_empty(&self.outbound)
    }

    /// Notes that `elapsed` has passed. Gives the reason if the session is over and its last frame has been read.
    pub fn check(&mut self, elapsed: Duration) -> Option<(Fault, String)> {
        let heartbeat = self.theirs.life.as_deref().map(Life::heartbeat);
        let is_silent = heartbeat.is_some() && heartbeat == self.heartbeat;
        self.silence = if is_silent { self.silence + elapsed } else { Duration::ZERO };
        self.heartbeat = heartbeat;
        // In this order: a process closes before it ends, and sends before it closes.
        let died = self.theirs.has_died();
        let ending = self.theirs.ring.notes.0.ending.load(Acquire);
        if let Err(violation) =
            self.consumer.audit(&self.theirs.ring).and(self.producer.audit(&self.outbound))
        {
            return Some((Fault::Corrupt, violation.to_string()));
        }
        let (fault, cause) = match ending {
            _ if self.has_frame() => return None,
            0 if !died => return None,
            0 => (Fault::PeerDied, "died, or exited without closing its endpoint"),
            _ if ending == Ending::Goodbye as u32 => (Fault::PeerClosed, CLOSED),
            _ if ending == Ending::GaveUp as u32 => (Fault::PeerDied, GAVE_UP),
            _ => return Some((Fault::Corrupt, Violation(&"its ring was overwritten").to_string())),
        };
        Some((fault, cause.to_owned()))
    }
}
