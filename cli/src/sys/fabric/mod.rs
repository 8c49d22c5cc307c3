//! The host's libfabric, through which `rsfab compare` drives any provider. A provider can crash or hang, so this runs
//! in a child process.

mod endpoint;
mod library;

pub(crate) use endpoint::{Endpoint, MOST_IN_FLIGHT};
pub(crate) use library::{Libfabric, Offer};

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, clippy::use_self, unsafe_op_in_unsafe_fn)]
mod abi {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}
