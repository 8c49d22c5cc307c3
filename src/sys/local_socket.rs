//! Abstract Unix datagram sockets that carry descriptors and their sender's credentials.
#![deny(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const MAX_DESCRIPTORS: usize = 3;

#[derive(Debug)]
pub struct LocalSocket(OwnedFd);

#[derive(Debug)]
pub struct Datagram {
    pub len: usize,
    pub uid: u32,
    /// Fewer than were sent if this process is at its limit.
    pub descriptors: Vec<OwnedFd>,
}

impl LocalSocket {
    pub fn unnamed() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None).map(Self)
    }

    pub fn named(name: &str) -> Result<Self> {
        let socket = Self::unnamed()?;
        net::sockopt::set_socket_passcred(&socket, true)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    /// Fails with `CONNREFUSED` if no socket has the name. Sends nothing.
    pub fn probe(name: &str) -> Result<()> {
        net::connect(Self::unnamed()?, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    pub fn send(&self, name: &str, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        net::sendmsg_addr(self, &address, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    pub fn receive(&self, bytes: &mut [u8]) -> Result<Datagram> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmCredentials(1), ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut datagram = Datagram { len: received.bytes, uid: u32::MAX, descriptors: Vec::new() };
        for message in control.drain() {
            match message {
                RecvAncillaryMessage::ScmRights(descriptors) => datagram.descriptors.extend(descriptors),
                RecvAncillaryMessage::ScmCredentials(sender) => datagram.uid = sender.uid.as_raw(),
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
