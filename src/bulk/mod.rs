//! Moving long payloads straight from one process's memory to another's, outside frames.
//!
//! [`Bulk`] is all that the protocol knows of this layer. [`Rdma`] is the one that ships, and the simulator has
//! another. They are trait objects, since one indirect call is nothing beside a transfer, and a type parameter would
//! spread to every part of the protocol.

mod interface;
mod pool;
mod rdma;
mod route;
mod status;

pub use interface::{
    Access, Bulk, BulkError, ConnectionParameters, Direction, Opened, Registration, RemoteMemory, WorkRequest,
};
pub(crate) use pool::RdmaPool;
pub(crate) use route::{Ends, RailRoute};
