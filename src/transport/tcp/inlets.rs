//! The receiving ends of circuits.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;

use arrayvec::ArrayVec;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::sys::span::SpanMut;
use crate::sys::tcp::Connection;
use crate::transport::datagram::Source;
use crate::transport::datagram::packet::{Header, Position};
use crate::transport::frame::Peer;

use super::{Greeting, Head, MOST_CIRCUITS, outlets};

/// The sender closes an idle circuit, unless its host has gone.
const IDLE_TICKS: u8 = 2 * outlets::IDLE_TICKS;
/// One poll takes about so much from each circuit.
const BYTES_PER_POLL: usize = 512 << 10;
/// What is read ahead must be copied once more. This much holds all that comes before a long payload.
const SHORT_READ_AHEAD: usize = 1280;
/// Reading in place pays for its system call from here on.
const LONG_PAYLOAD: usize = 8 << 10;

#[derive(Debug)]
struct Inlet {
    peer: Peer,
    connection: Connection,
    /// This much of the next header has come.
    head: ArrayVec<u8, { size_of::<Head>() }>,
    /// This is the header of the packet that is under way, with the position and the length of what is left.
    header: Header,
    left: usize,
    /// The last packet was mostly of a payload that could be read in place.
    expects_long_payload: bool,
    idle_ticks: u8,
}

/// An inlet while it is read. As a [`Source`] it yields the body of one packet.
pub(crate) struct Reader<'a> {
    inlet: &'a mut Inlet,
    buffer: &'a mut [u8],
    /// This part of the buffer has been read ahead.
    ahead: Range<usize>,
    /// So much more may be read. It is 0 once the connection has run dry.
    budget: usize,
    /// So much of the packet has gone straight to its place.
    placed: usize,
    has_ended: bool,
}

impl Reader<'_> {
    /// Reads into `room`, and then ahead. Returns how much the room has got. Nothing may have been read ahead yet.
    fn read(&mut self, room: SpanMut<'_>) -> usize {
        if self.budget == 0 {
            return 0;
        }
        let is_short = self.inlet.expects_long_payload || room.len() >= LONG_PAYLOAD;
        let (wanted, most_ahead) = (room.len(), if is_short { SHORT_READ_AHEAD } else { self.buffer.len() });
        let received = self.inlet.connection.receive([room, self.buffer[..most_ahead].as_mut().into()]);
        self.has_ended = received.is_err();
        let len = received.unwrap_or(0);
        self.budget = if len < wanted + most_ahead { 0 } else { self.budget.saturating_sub(len) };
        self.ahead = 0..len.saturating_sub(wanted);
        len.min(wanted)
    }

    /// Returns false if the next header has not come in full.
    fn begin_packet(&mut self) -> bool {
        while !self.inlet.head.is_full() {
            if self.ahead.is_empty() {
                self.read(SpanMut::EMPTY);
            }
            let len = self.ahead.len().min(self.inlet.head.remaining_capacity());
            if len == 0 {
                return false;
            }
            self.inlet.head.extend(self.buffer[self.ahead.start..][..len].iter().copied());
            self.ahead.start += len;
        }
        let Head { header, body_len } = Head::read_from_bytes(&self.inlet.head.take()).expect("it is full");
        (self.inlet.header, self.inlet.left) = (header, body_len.get() as usize);
        self.placed = 0;
        true
    }

    /// Gives `take` each packet, or as much of it as has come. Returns false if the circuit is over.
    fn run(mut self, take: &mut impl FnMut(Peer, &Header, &mut Self) -> bool) -> bool {
        while self.inlet.left > 0 || self.begin_packet() {
            let Inlet { peer, header, left, .. } = *self.inlet;
            if !take(peer, &header, &mut self) {
                return false;
            }
            if self.inlet.left > 0 {
                self.inlet.header.position =
                    Position::of(header.position.first() + (left - self.inlet.left) as u64);
                break;
            }
            if left >= LONG_PAYLOAD {
                self.inlet.expects_long_payload = self.placed > left / 2;
            }
        }
        !self.has_ended
    }
}

impl Source for Reader<'_> {
    fn left(&self) -> usize {
        self.inlet.left
    }

    fn peek(&mut self) -> &[u8] {
        if self.ahead.is_empty() && self.inlet.left > 0 {
            self.read(SpanMut::EMPTY);
            // The guess was wrong if this is not where a long payload begins.
            self.inlet.expects_long_payload = false;
        }
        &self.buffer[self.ahead.start..][..self.ahead.len().min(self.inlet.left)]
    }

    fn consume(&mut self, len: usize) {
        self.ahead.start += len;
        self.inlet.left -= len;
    }

    fn fill(&mut self, room: SpanMut<'_>) -> usize {
        let mut room = room.take(self.inlet.left);
        let mut len = room.fill(self.buffer[self.ahead.clone()].into());
        self.ahead.start += len;
        if len < room.len() {
            len += self.read(room.skip(len));
        }
        self.inlet.left -= len;
        self.placed += len;
        len
    }
}

/// The circuits by which a transport receives.
#[derive(Debug, Default)]
pub(crate) struct Inlets {
    inlets: Slab<Inlet>,
    /// This epoll set finds those that have data in one system call. It is there only while they are.
    readiness: Option<OwnedFd>,
}

impl Inlets {
    /// Returns a descriptor that is readable while any circuit is, if there are circuits.
    #[inline]
    pub(crate) fn readiness(&self) -> Option<&OwnedFd> {
        self.readiness.as_ref()
    }

    /// Keeps a connection that has been accepted, if there is room and `session` finds the peer that its greeting names.
    pub(crate) fn admit(
        &mut self,
        connection: Connection,
        session: impl FnOnce(Greeting) -> Option<Peer>,
    ) -> io::Result<()> {
        let mut greeting = Greeting::new_zeroed();
        let len = connection.receive([greeting.as_mut_bytes().into(), SpanMut::EMPTY])?;
        let Some(peer) = session(greeting).filter(|_| len == size_of::<Greeting>()) else { return Ok(()) };
        self.retain(|inlet| inlet.peer != peer);
        if self.inlets.len() >= MOST_CIRCUITS {
            return Ok(());
        }
        connection.send(&[IoSlice::new(&[0])])?;
        let readiness = match &self.readiness {
            Some(readiness) => readiness,
            None => self.readiness.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        };
        epoll::add(
            readiness,
            &connection,
            EventData::new_u64(self.inlets.vacant_key() as u64),
            EventFlags::IN,
        )?;
        self.inlets.insert(Inlet {
            peer,
            connection,
            head: ArrayVec::new(),
            header: Header::default(),
            left: 0,
            expects_long_payload: true,
            idle_ticks: 0,
        });
        Ok(())
    }

    /// Gives `take` the packets that have come, each with a source of its body, and returns whether there were any. A
    /// circuit ends if `take` returns false.
    pub(crate) fn read(
        &mut self,
        buffer: &mut [u8],
        mut take: impl FnMut(Peer, &Header, &mut Reader<'_>) -> bool,
    ) -> bool {
        let Some(readiness) = &self.readiness else { return false };
        let mut space = [MaybeUninit::uninit(); MOST_CIRCUITS];
        let Ok((events, _)) = epoll::wait(readiness, &mut space, Some(&Timespec::default())) else {
            return false;
        };
        for key in events.iter().map(|event| { event.data }.u64() as usize) {
            let inlet = &mut self.inlets[key];
            inlet.idle_ticks = 0;
            let reader =
                Reader { inlet, buffer, ahead: 0..0, budget: BYTES_PER_POLL, placed: 0, has_ended: false };
            if !reader.run(&mut |peer, header, body| take(peer, header, body)) {
                _ = epoll::delete(readiness, self.inlets.remove(key).connection);
            }
        }
        !events.is_empty()
    }

    fn retain(&mut self, mut is_kept: impl FnMut(&mut Inlet) -> bool) {
        let Some(readiness) = &self.readiness else { return };
        self.inlets.retain(|_, inlet| {
            // Closing would leave it in the set while a forked child has it too.
            is_kept(inlet) || {
                _ = epoll::delete(readiness, &inlet.connection);
                false
            }
        });
    }

    pub(crate) fn close(&mut self, peer: Peer) {
        self.retain(|inlet| inlet.peer != peer);
    }

    pub(crate) fn tick(&mut self) {
        self.retain(|inlet| {
            inlet.idle_ticks += 1;
            inlet.idle_ticks < IDLE_TICKS
        });
        if self.inlets.is_empty() {
            self.readiness = None;
        }
    }
}
