//! The libfabric face of rsfab: argument checks and flag translation around the engine.
//!
//! Every `extern "C"` function here trusts its pointers as far as the man pages let it: handles are open objects of
//! this provider, and other pointers are valid for their stated lengths, or anything at all for a length of 0.
#![allow(unsafe_code)]

mod abi;
mod address_vector;
mod counter;
mod domain;
mod endpoint;
mod error_data;
mod event_queue;
mod fabric;
mod info;
mod libfabric;
mod naming;
mod object;
mod poll_set;
mod provider;
mod queue;
mod region;
mod status;
mod wait;
