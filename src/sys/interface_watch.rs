//! The kernel's news of links and addresses that come and go.
#![deny(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

#[derive(Debug)]
pub(crate) struct InterfaceWatch(OwnedFd);

impl InterfaceWatch {
    pub(crate) fn open() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Returns whether anything has changed since the last call. `ENOBUFS` stands for news that did not fit.
    pub(crate) fn take_news(&self) -> bool {
        let read = || net::recv(&self.0, &mut [0u8; 1], RecvFlags::empty());
        std::iter::repeat_with(read).take_while(|news| matches!(news, Ok(_) | Err(Errno::NOBUFS))).count() > 0
    }
}
