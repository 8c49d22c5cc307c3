//! The rsfab engine: reliable, ordered, matched messaging and RMA between processes.
//!
//! [`api`] is the way in. `docs/architecture.md` draws the layers behind it, and gives the reasons for their shape.

pub mod api;
pub mod error;
pub mod logging;
pub mod settings;
#[doc(hidden)]
pub mod simulation;
pub mod stat;

mod arithmetic;
mod bulk;
mod completion;
mod hint;
mod memory;
mod progress;
mod protocol;
mod sys;
mod transport;

#[cfg(all(test, loom))]
mod models;

/// Version and commit of this build.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("RSFAB_COMMIT"), ")");
