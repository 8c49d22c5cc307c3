//! libibverbs, loaded at run time if it is there. Each object keeps its adapter open, and frees itself when dropped.

#[rustfmt::skip]
mod abi;
mod adapter;
mod arena;
mod circuit;
mod connecting;
mod costs;
mod datagram;
mod fork;
mod library;
mod memory;
mod ports;
mod queue;
mod receiving;
mod reliable;
mod sending;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(crate) use adapter::{Adapter, AddressHandle, Event, Route};
pub(crate) use arena::{Arena, Bytes, PinnedArena};
pub(crate) use circuit::Circuit;
pub(crate) use connecting::QueueParameters;
pub(crate) use costs::{Costs, Count};
pub(crate) use datagram::{
    DatagramConfig, DatagramReceiver, DatagramSender, GRH_LEN, POLL_BATCH, Source, open_datagrams,
    restart_datagrams,
};
pub(crate) use fork::{is_pinning_fork_safe, may_pins_outlast_their_use};
pub(crate) use memory::{Access, Pin, memory_limit, pinning_limit};
pub use ports::{Gid, VerbsPort, device_names, query_ports};
pub(crate) use ports::{efa_device, own_numa_node};
pub(crate) use queue::Membership;
pub(crate) use reliable::{BOUNCE_BYTES, BOUNCE_LEN, Direction, QueueError, RdmaRequest, ReliableQueue};

/// Takes the result of a call that returns an object, or else returns null and sets `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Takes the result of a call that returns an error number, or else -1 with `errno` set.
fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}
