//! The libfabric face of rsfab: argument checks and flag translation around the engine.
//!
//! `provider` is where libfabric comes in, and `info` answers `fi_getinfo`. Most other modules implement one class of
//! object: each has the object's type, its table of operations, and the `extern "C"` functions in that table. They
//! share `object` for handles, `status` for return codes and catching panics, and `abi` for libfabric's types. The
//! engine is reached only through [`rsfab::api`].
//!
//! Every `extern "C"` function here trusts its pointers as far as the man pages let it: handles are open objects of
//! this provider, and other pointers are valid for their stated lengths, or anything at all for a length of 0.
#![allow(unsafe_code)]

mod abi;
mod address_vector;
mod completion_queue;
mod connection;
mod counter;
mod device_memory;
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
mod region;
mod status;
mod wait;
mod wait_set;
