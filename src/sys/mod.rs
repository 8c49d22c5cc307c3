//! Safe wrappers over raw memory and Linux.
#![allow(unsafe_code)]

pub mod buffer;
pub mod life;
pub mod local_socket;
pub mod lock;
pub mod process;
pub mod segment;
pub mod signal;
pub mod span;
pub mod sync;
pub mod udp;
pub mod verbs;
