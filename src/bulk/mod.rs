//! Moving long payloads straight from one process's memory to another's, outside frames.
//!
//! [`Bulk`] is all that the protocol knows of this layer. [`RdmaPool`] opens connections between hosts, [`Ipc`] is one
//! between the GPUs of a host, and the simulator has others. They are trait objects, since one indirect call is nothing
//! beside a transfer, and a type parameter would spread to every part of the protocol.

mod interface;
mod ipc;
mod pinning;
mod pool;
mod rails;
mod rdma;
mod route;
mod status;

pub use interface::{
    Access, Alert, BOUNCE_LEN, Bulk, BulkError, Direction, Opened, Part, RegionScope, Registration,
    RemoteMemory, Usage, WorkRequest,
};
pub(crate) use ipc::{Ipc, IpcBytes};
pub(crate) use pool::RdmaPool;
pub(crate) use route::{Ends, MOST_ROUTES, RailRoute};
