//! Connections: ordered pairs of queues between two endpoints, which share the session between those.
//!
//! An endpoint that carries connections is a *hub*. Each of its connections is one of its contexts, with its own receives
//! and completion queues, and every request names the context that it is for. So a connection costs no socket, ring or
//! poll. A hub that takes requests for connections is a *listener*.

pub(super) mod ending;
pub(super) mod frame;
pub(super) mod handshake;
pub(super) mod pause;
pub(super) mod table;
pub(super) mod traffic;
