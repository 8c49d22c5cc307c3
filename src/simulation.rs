//! The layers that `sim` runs by themselves, which have no I/O. This is no interface for any other program.

pub use crate::bulk::{
    AccessEnd, Alert, BOUNCE_LEN, Bulk, BulkError, Opened, Part, RegionScope, Registration, RemoteMemory,
    Usage, WorkRequest,
};
pub use crate::protocol::{
    Answer, BulkFrame, EndpointConfig, EndpointHandle, EndpointMut, Engine, Frame, Hints, Holdings, Redirect,
    SharedReceivesHandle, Step, Throttle,
};
pub use crate::sys::buffer::Run;
pub use crate::transport::directory::{Directory, FailedSession, Process};
pub use crate::transport::frame::{
    AWAITED, EndpointIndex, FOLLOWED, Fill, MAX_WORDS, Origin, Peer, RawFrame, SequenceNumber, SessionEnd,
    SessionMerge, Sink, Violation,
};
pub use crate::transport::name::EndpointId;
pub use crate::transport::{
    Awaited, BulkThresholds, CloseMode, CloseRequest, Host, LongTransfer, Means, PathLimits, Purpose,
    Transport,
};

/// The reliable datagram protocol.
pub mod datagram {
    pub use crate::transport::datagram::{
        Arrival, ByCarrier, Capacity, Carrier, CircuitNews, CircuitWish, Config, Counts, DatagramEngine,
        Event, Goodbyes, MAIN_PORT, MICROSECOND, MILLISECOND, NEVER, Route, Sent, Source, SourcePort, Time,
        Wire,
    };
}

/// The format of its datagrams.
pub mod packet {
    pub use crate::transport::datagram::packet::{
        HEADER_LEN, Header, Kind, Packet, Position, SAFE_MTU, addressee, decode, split_first,
    };
}
