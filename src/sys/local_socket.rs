//! Abstract Unix datagram sockets that carry descriptors and their sender's credentials.
#![deny(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::udp::is_refusal;

const MAX_DESCRIPTORS: usize = 3;

/// A non-blocking socket for first contact between the processes of a host.
#[derive(Debug)]
pub(crate) struct LocalSocket(OwnedFd);

/// What came with a received datagram.
#[derive(Debug)]
pub(crate) struct Datagram {
    pub len: usize,
    /// This is the sender's user, or `None` if the kernel was not allowed to say.
    pub uid: Option<u32>,
    /// There are fewer of these than were sent if this process is at its limit, or may not take them.
    pub descriptors: Vec<OwnedFd>,
}

/// Returns whether a call that has failed with `error` may work a little later. `TOOMANYREFS` counts because each user
/// may have only so many descriptors in flight.
pub(crate) fn is_transient(error: Errno) -> bool {
    matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::TOOMANYREFS)
}

impl LocalSocket {
    pub(crate) fn unnamed() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None).map(Self)
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        let socket = Self::unnamed()?;
        net::sockopt::set_socket_passcred(&socket, true)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    /// Checks that a socket has the name, without sending anything. It fails with `CONNREFUSED` if none has.
    pub(crate) fn probe(name: &str) -> Result<()> {
        net::connect(Self::unnamed()?, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    pub(crate) fn send(&self, name: &str, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        match net::sendmsg_addr(self, &address, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
            // A seccomp filter that keeps descriptors from passing must deny the whole call.
            Err(error) if descriptors.is_empty() && is_refusal(&error.into()) => {
                net::sendto(self, bytes, SendFlags::NOSIGNAL, &address).map(drop)
            }
            sent => sent.map(drop),
        }
    }

    pub(crate) fn receive(&self, bytes: &mut [u8]) -> Result<Datagram> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmCredentials(1), ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len =
            match net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) => received.bytes,
                Err(error) if is_transient(error) => return Err(error),
                // The bytes alone still serve to wake us, and to turn the sender down.
                Err(_) => net::recv(self, bytes, RecvFlags::empty())?.0,
            };
        let mut datagram = Datagram { len, uid: None, descriptors: Vec::new() };
        for message in control.drain() {
            match message {
                RecvAncillaryMessage::ScmRights(descriptors) => datagram.descriptors.extend(descriptors),
                RecvAncillaryMessage::ScmCredentials(sender) => datagram.uid = Some(sender.uid.as_raw()),
                _ => {}
            }
        }
        Ok(datagram)
    }
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
