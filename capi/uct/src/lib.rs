//! The UCX face of rsfab: a UCT transport around the engine's active messages.
//!
//! Every `extern "C"` function here trusts its pointers as far as UCT lets it: handles are open objects of this
//! transport, and calls on one worker never overlap, but for the making of an endpoint. They may nest inside a callback.
#![allow(unsafe_code)]

mod abi;
mod attributes;
mod component;
mod device;
mod endpoint;
mod interface;
mod progress;
mod ucx;
