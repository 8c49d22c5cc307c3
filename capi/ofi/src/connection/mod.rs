//! What `FI_EP_MSG` adds: passive endpoints, and the requests that they report. The calls of a connected endpoint are in
//! `endpoint::connected`.

pub(crate) mod arguments;
pub(crate) mod listener;
pub(crate) mod passive;
pub(crate) mod request;
