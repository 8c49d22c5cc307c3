//! A message between two members of a group, from its first frame until its round takes it.

use crate::protocol::headers::CollectiveHeader;
use crate::transport::frame::Peer;

#[derive(Debug)]
pub(crate) struct CollectiveMessage {
    pub header: CollectiveHeader,
    /// Its sender has announced so many bytes.
    pub len: u64,
    pub bytes: Vec<u8>,
    /// It is `None` once the session has ended.
    pub sender: Option<Peer>,
    /// This much came before the application had asked for it, and so counts against the budget.
    pub charged: usize,
}

impl CollectiveMessage {
    #[inline(always)]
    pub(crate) fn new(sender: Peer, header: CollectiveHeader, len: u64) -> Self {
        Self { header, len, bytes: Vec::new(), sender: Some(sender), charged: 0 }
    }
}
