//! All that the libfabric face, the UCX face and the command know of the engine.
//!
//! A [`Domain`] owns engines and their locks. Most other objects are handles into one: [`Endpoint`], [`AddressVector`] and
//! [`SharedReceives`]. A [`Listener`], and for active messages a [`Port`], have an engine to themselves. Their calls take
//! the lock, so none can reach an engine's state. A handle is closed by a call and not by dropping it, because closing
//! can wait or fail, and a forked child must not do it at all.
//!
//! Operations report to a [`CompletionQueue`] or a [`Counter`], which are read without the lock. Each has a [`Poller`].

mod address_vector;
mod connection;
mod domain;
mod endpoint;
pub mod host;
mod options;
mod poller;
mod port;
mod registry;
mod shard;
mod shared_receives;
mod state;
mod triggers;

pub use address_vector::AddressVector;
pub use connection::Listener;
pub use domain::{Domain, DomainOptions};
pub use endpoint::Endpoint;
pub use options::EndpointOptions;
pub use poller::{EventPoller, Poller, SleepEnd};
pub use port::{Description, Port};
pub use registry::Registry;
pub use shared_receives::SharedReceives;
pub use triggers::{CounterChange, CounterUpdate, Transfer, Trigger, TriggerKind};

pub use crate::arithmetic::{Arithmetic, Datatype, Op};
pub use crate::bulk::{Access, Direction};
pub use crate::completion::{
    Address, Completion, CompletionQueue, Counter, Failed, Flags, NO_ADDRESS, Outcome, Read, Readers,
};
pub use crate::memory::Descriptor;
pub use crate::protocol::{
    ATOMIC_LIMIT, AddressChange, AddressChanges, AddressOptions, Atomic, AtomicInputs, CONTEXTS, Client,
    Collective, CollectiveBuffers, CollectiveKind, CollectiveLengths, CompletionInfo, ConnectionEvent,
    ConnectionRequest, ContextIndex, DATAGRAM_SIZE, Destination, Event, Filter, Flush, GroupHandle, HANDLERS,
    INJECT_LIMIT, LONGEST_ACTIVE, Lifetime, OnEvent, OnJoined, OnRequest, PRIVATE_DATA_LIMIT, PeekMode,
    Polled, ProgressModel, Receive, RegionOptions, RemoteAddress, Request, ShortAtomic, ShortMessage, Side,
    Sources, Update,
};
pub use crate::sys::buffer::{Buffer, CudaError, DescriptorId};
pub use crate::sys::locked;
pub use crate::sys::pages::read_if_mapped;
pub use crate::sys::signal::Signal;
pub use crate::sys::span::{Span, SpanMut};
pub use crate::transport::Identity;
pub use crate::transport::fingerprint::Fingerprint;
pub use crate::transport::frame::{Gathered, MAX_PAYLOAD, Packed, Payload};
pub use crate::transport::name::{Name, PeerKey, WIRE_VERSION};
pub use crate::transport::secret::{Secret, SecretTag};
