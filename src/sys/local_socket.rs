//! Abstract Unix datagram sockets that carry descriptors and their sender's credentials.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::cmsg_space;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use rustix::process::Pid;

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
    /// This is the sender's process, or `None` if it is outside our PID namespace too.
    pub pid: Option<Pid>,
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

    /// This calls libc, because rustix's credentials cannot hold a pid of 0, and nix drops all control messages if the
    /// descriptors were cut short.
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> Result<Datagram> {
        let mut control = [0_usize;
            cmsg_space!(ScmCredentials(1), ScmRights(MAX_DESCRIPTORS)).div_ceil(size_of::<usize>())];
        let mut payload = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: zeros are an empty header.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (&raw mut payload, 1);
        (header.msg_control, header.msg_controllen) =
            (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        // SAFETY: the header describes buffers that outlast the call.
        let len = unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC) };
        let mut datagram = Datagram { len: len as usize, uid: None, pid: None, descriptors: Vec::new() };
        if len >= 0 {
            // SAFETY: the kernel has just filled it.
            unsafe { datagram.take_control_messages(&header) };
        } else if let Some(error) =
            Errno::from_io_error(&io::Error::last_os_error()).filter(|&error| is_transient(error))
        {
            return Err(error);
        } else {
            // The bytes alone still serve to wake us, and to turn the sender down.
            datagram.len = net::recv(self, bytes, RecvFlags::empty())?.0;
        }
        Ok(datagram)
    }
}

impl Datagram {
    /// # Safety
    /// `header` is as a successful `recvmsg` has left it, and nothing owns its descriptors yet.
    unsafe fn take_control_messages(&mut self, header: &libc::msghdr) {
        // SAFETY: the kernel has written whole messages, each aligned and as long as it says.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(header);
            while let Some(message) = next.as_ref() {
                #[allow(clippy::unnecessary_cast, reason = "the length has another type in musl")]
                let (data, len) =
                    (libc::CMSG_DATA(next), message.cmsg_len as usize - libc::CMSG_LEN(0) as usize);
                match (message.cmsg_level, message.cmsg_type) {
                    (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                        let numbers =
                            std::slice::from_raw_parts(data.cast::<RawFd>(), len / size_of::<RawFd>());
                        self.descriptors.extend(numbers.iter().map(|&number| OwnedFd::from_raw_fd(number)));
                    }
                    (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) if len >= size_of::<libc::ucred>() => {
                        let sender = data.cast::<libc::ucred>().read();
                        (self.uid, self.pid) = (Some(sender.uid), Pid::from_raw(sender.pid));
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(header, next);
            }
        }
    }
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
