//! The UCX face of rsfab: a UCT transport around the engine's active messages and RMA.
//!
//! Every `extern "C"` function here trusts its pointers as far as UCT lets it: handles are open objects of this
//! transport, and calls on one worker never overlap, but for the making of an endpoint. They may nest inside a callback.
#![allow(unsafe_code)]

mod abi;
mod address;
mod alias;
mod atomics;
mod attributes;
mod component;
mod device;
mod endpoint;
mod estimate;
mod interface;
mod memory;
mod messages;
mod opening;
mod operations;
mod progress;
mod rma;
mod sleep;
mod ucx;
