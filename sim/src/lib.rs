//! The shipping protocol engine on a seeded network with virtual time. `docs/simulation.md` describes the model.
#![forbid(unsafe_code)]

#[cfg(test)]
mod carriers;
#[cfg(test)]
mod circuits;
pub mod engine;
#[cfg(test)]
mod ethernet;
pub mod footprint;
pub mod gpcnet;
pub mod incast;
pub mod mangle;
mod network;
mod node;
mod noise;
#[cfg(test)]
mod refusals;
#[cfg(test)]
mod routes;
pub mod seeds;
#[cfg(test)]
mod siblings;
#[cfg(test)]
mod stream;
pub mod trial;
mod world;

use rsfab::simulation::datagram::{MILLISECOND, Time};

const SECOND: Time = 1000 * MILLISECOND;

/// A node's index, which is also its address.
type Rank = usize;
