//! The rsfab engine: reliable, ordered, matched messaging and RMA between processes.
//!
//! Each layer uses only those after it: [`domain`], [`endpoint`], [`arithmetic`], [`completion`], [`active`],
//! [`path`], [`helper`], [`survey`], [`sys`].
//! `docs/architecture.md` gives the reasons for the shape.

pub mod active;
pub mod arithmetic;
pub mod completion;
pub mod domain;
pub mod endpoint;
pub mod error;
pub mod logging;
pub mod progress;
pub mod settings;
pub mod stat;
pub mod sys;
pub mod transport;

#[cfg(all(test, loom))]
mod models;

/// Version and commit of this build.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("RSFAB_COMMIT"), ")");
