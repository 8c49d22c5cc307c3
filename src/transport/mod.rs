//! Reliable, ordered frames to each peer, and each peer's liveness.
//!
//! [`Transport`] is all that the protocol knows of this layer. [`SystemTransport`] is the one that ships: it takes
//! each peer by a *path*, which is shared memory, UDP or verbs. The simulator has another, in memory.

mod choice;
pub(crate) mod datagram;
pub(crate) mod directory;
pub(crate) mod fingerprint;
pub(crate) mod frame;
mod interface;
mod liveness;
pub(crate) mod name;
mod network;
pub(crate) mod secret;
pub(crate) mod shm;
mod snapshot;
pub(crate) mod stats;
mod system;
mod tcp;
#[cfg(all(test, not(loom)))]
mod tests;
mod udp;
mod verbs;
mod verify;

pub use interface::{
    Awaited, BulkThresholds, CloseMode, CloseRequest, Host, LongTransfer, Means, PathLimits, Purpose,
    Transport,
};
pub use system::Identity;
pub(crate) use system::SystemTransport;
pub use udp::first_card as ip_card;
pub use verbs::{first_card as rdma_card, has_device as has_verbs_device};

// Each of these causes continues a sentence that starts with the peer.
const CLOSED: &str = "closed its endpoint";
const HAD_GOODBYE: &str = "has had our goodbye";
const GAVE_UP: &str = "gave up on this endpoint; its log says why";
const OTHER_KEY: &str = "does not have the same auth_key as this endpoint";
