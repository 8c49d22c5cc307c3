//! The protocol: matched messages, RMA, atomics, collectives, connections and active messages between endpoints.
//!
//! Beyond writing to the log and copying its buffers, it makes no system call and reads no clock. All that it knows of the
//! world is a [`Transport`](crate::transport::Transport) for frames and a [`Bulk`](crate::bulk::Bulk) for long payloads, so
//! the simulator and the fuzzer run the code that ships. [`Engine`] is the way in.
//!
//! No two of its files import each other, directly or not. Each imports only from its own row and those above it:
//!
//! | Layer | Files |
//! |---|---|
//! | Terms | `limits`, `handles`, `frame_kind`, `headers`, `{bulk, connection}/frame`, `frame`, `request`, `lease` |
//! | Tables and queues | `matching/*`, `collective/{tree, round, message, groups}`, `completions`, `address_vector`, `peers`, `regions`, `events`, `connection/table` |
//! | One session's state | `operations`, `in_flight`, `bulk/*` but for `frame`, `exchange` and `offload`, `channel` |
//! | One endpoint's state | `budget`, `endpoint` |
//! | Common steps | `writer`, `connection/pause`, `unexpected`, `report`, `response`, `withdrawal` |
//! | Protocols, each with both directions | `eager`, `rendezvous`, `rma`, `atomic`, `active`, `collective/frames`, `bulk/{exchange, offload}`, `connection/traffic` |
//! | Sending what is queued, and joining what comes in parts | `scheduler`, `reassembly` |
//! | Posting | `transmit`, `receive`, `one_sided`, `collective/exchange` |
//! | Work on a whole endpoint | `close`, `connection/{ending, handshake}`, `sessions`, `pressure`, `liveness`, `snapshot` |
//! | The way in | `dispatch`, `multiplexer`, `endpoint_mut`, `connection_calls`, `shared_receives`, `engine` |

#![forbid(unsafe_code)]

mod active;
mod address_vector;
mod atomic;
mod budget;
mod bulk;
mod channel;
mod close;
mod collective;
mod completions;
mod connection;
mod connection_calls;
mod dispatch;
mod eager;
mod endpoint;
mod endpoint_mut;
mod engine;
mod events;
mod frame;
mod frame_kind;
mod handles;
mod headers;
mod in_flight;
mod lease;
mod limits;
mod liveness;
mod matching;
mod multiplexer;
mod one_sided;
mod operations;
mod peers;
mod pressure;
mod reassembly;
mod receive;
mod regions;
mod rendezvous;
mod report;
mod request;
mod response;
mod rma;
mod scheduler;
mod sessions;
mod shared_receives;
mod snapshot;
mod transmit;
mod unexpected;
mod withdrawal;
mod writer;

pub use active::Destination;
pub use address_vector::{AddressChange, AddressChanges, AddressOptions};
pub use bulk::frame::BulkFrame;
pub use collective::exchange::{Collective, CollectiveBuffers, CollectiveLengths};
pub use collective::groups::{GroupHandle, OnJoined};
pub use collective::round::CollectiveKind;
pub use completions::{Redirect, Side};
pub use connection::frame::Step;
pub use connection::handshake::Answer;
pub(crate) use connection::handshake::check_private_data;
pub use connection::table::{Client, ConnectionEvent, ConnectionRequest, OnEvent, OnRequest};
pub use connection_calls::Holdings;
pub use endpoint::{EndpointConfig, Sources};
pub use endpoint_mut::{EndpointMut, Polled};
pub use engine::Engine;
pub use events::Event;
pub use frame::{Frame, Hints};
pub(crate) use handles::AddressVectorHandle;
pub use handles::{EndpointHandle, SharedReceivesHandle};
pub use headers::RemoteAddress;
pub use lease::Lifetime;
pub(crate) use lease::{Lease, RegionSource, SharedRegion};
pub use limits::{
    ATOMIC_LIMIT, CONTEXTS, ContextIndex, DATAGRAM_SIZE, HANDLERS, INJECT_LIMIT, LONGEST_ACTIVE,
    PRIVATE_DATA_LIMIT, Throttle,
};
pub use one_sided::{Flush, Update};
pub use pressure::ProgressModel;
pub use regions::RegionOptions;
pub use request::{
    Atomic, AtomicInputs, CompletionInfo, Filter, PeekMode, Receive, Request, ShortAtomic, ShortMessage,
};
