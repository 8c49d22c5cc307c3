//! What sending a greeting takes, kept from one to the next. On a full host most tries find the peer's queue full, and
//! making a socket and a segment for each would cost ten times the try itself.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::sys::local_socket::LocalSocket;
use crate::sys::segment::{self, Mapping};
use crate::sys::sync::Ordering::Relaxed;

use super::ring::Ring;

/// An unread datagram counts against its sender's buffer, which holds some 270. So greetings do not leave by the
/// transport's own socket, and stopped peers cannot use up any.
const GREETINGS_PER_SOCKET: u32 = 32;

/// It holds descriptors, so replace it with the default once no greeting is owed.
#[derive(Default)]
pub(super) struct Courier {
    socket: Option<LocalSocket>,
    sent: u32,
    /// This ring has been offered to nobody.
    spare: Option<(OwnedFd, Mapping<Ring>)>,
}

impl Courier {
    pub(super) fn send(
        &mut self,
        to: &str,
        greeting: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => LocalSocket::unnamed()?,
        };
        let outcome = socket.send(to, greeting, descriptors);
        self.sent = (self.sent + u32::from(outcome.is_ok())) % GREETINGS_PER_SOCKET;
        self.socket = (outcome.is_err() || self.sent > 0).then_some(socket);
        Ok(outcome?)
    }

    /// Sends a new ring with the other two segments, and returns it.
    pub(super) fn send_ring(
        &mut self,
        to: &str,
        greeting: &[u8],
        [pool, life]: [BorrowedFd<'_>; 2],
        is_watched: bool,
    ) -> io::Result<Mapping<Ring>> {
        let (segment, ring) = match self.spare.take() {
            Some(spare) => spare,
            None => {
                let segment = segment::create("rsfab-ring", size_of::<Ring>())?;
                let ring = Mapping::writable(&segment, 0)?;
                (segment, ring)
            }
        };
        ring.notes.0.is_watched.store(is_watched.into(), Relaxed);
        match self.send(to, greeting, &[segment.as_fd(), pool, life]) {
            Ok(()) => Ok(ring),
            Err(error) => {
                self.spare = Some((segment, ring));
                Err(error)
            }
        }
    }
}
