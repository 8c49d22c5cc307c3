//! Moving long payloads straight from one process's memory to another's, outside frames.
//!
//! [`Bulk`] is all that the protocol knows of this layer. [`RdmaPool`] opens connections between hosts, [`Local`] is one
//! within a host, and the simulator has others. They are trait objects, since one indirect call is nothing
//! beside a transfer, and a type parameter would spread to every part of the protocol.

mod interface;
mod ipc;
mod local;
mod pinning;
mod pool;
mod rails;
mod rdma;
mod route;
pub(crate) mod single_copy;
mod status;

pub use interface::{
    Access, AccessEnd, Alert, BOUNCE_LEN, Bulk, BulkError, Direction, Opened, Part, RegionScope,
    Registration, RemoteMemory, Usage, WorkRequest,
};
pub(crate) use ipc::{Ipc, IpcBytes};
pub(crate) use local::Local;
pub(crate) use pool::RdmaPool;
pub(crate) use route::{Ends, MOST_ROUTES, RailRoute};
