//! Reliable, ordered frames to each peer, and each peer's liveness.
//!
//! [`Transport`] is all that the protocol knows of this layer. [`SystemTransport`] is the one that ships: it takes
//! each peer by a *path*, which is shared memory, UDP or verbs. The simulator has another, in memory.

mod choice;
pub mod datagram;
pub mod directory;
pub mod fingerprint;
pub mod frame;
mod interface;
mod liveness;
pub mod name;
mod network;
pub mod secret;
pub(crate) mod shm;
mod snapshot;
pub mod stats;
mod system;
#[cfg(all(test, not(loom)))]
mod tests;
mod udp;
mod verbs;
mod verify;

pub use interface::{CloseMode, CloseRequest, Host, PathLimits, Purpose, Transport};
pub use system::{Identity, SystemTransport};
pub use verbs::has_device as has_verbs_device;

// Each of these causes continues a sentence that starts with the peer.
const CLOSED: &str = "closed its endpoint";
const GAVE_UP: &str = "gave up on this endpoint; its log says why";
const OTHER_KEY: &str = "does not have the same auth_key as this endpoint";
