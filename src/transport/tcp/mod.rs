//! The TCP connections behind the datagram engine's circuits. Each carries one session's data in one direction.
//!
//! ```text
//! sender                                   receiver
//!   connects to the witness port  --->
//!   both ids, by TCP              --->
//!   a note, by UDP                --->     accepts the connections that are queued
//!                                 <---     one byte, by TCP
//!   packets                       ===>
//! ```
//!
//! Either side may end a connection at any moment. The engine then resends in datagrams what it has not delivered.
#![forbid(unsafe_code)]

mod inlets;
mod outlets;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::datagram::packet::Header;
pub(super) use inlets::Inlets;
pub(super) use outlets::Outlets;

/// A transport sends by at most so many circuits, and receives by as many. Each takes a descriptor and the kernel's
/// buffers, and a few keep a process busy.
const MOST_CIRCUITS: usize = 16;

/// The first bytes on a connection. As in a datagram, the ids are what a stranger lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Greeting {
    pub to: U64,
    pub from: U64,
}

/// What comes before a packet's body, which is too long for the header's own length.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    header: Header,
    body_len: U32,
}

#[cfg(all(test, not(loom)))]
mod tests;
