//! A message between two members of a group, from its first frame until its round takes it.

use crate::sys::span::Span;
use crate::transport::frame::{Peer, Violation};

use super::Heading;
use crate::endpoint::budget::{Budget, Charge};
use crate::endpoint::limits::MESSAGE_OVERHEAD;
use crate::endpoint::session::Sessions;

#[derive(Debug)]
pub struct Message {
    pub(super) heading: Heading,
    /// As announced.
    pub len: u64,
    bytes: Vec<u8>,
    /// `None` once its session has ended.
    pub(super) sender: Option<Peer>,
    /// What came before the application had asked for it, and so counts against the budget.
    charged: usize,
}

impl Message {
    pub fn new(sender: Peer, heading: Heading, len: u64) -> Self {
        Self { heading, len, bytes: Vec::new(), sender: Some(sender), charged: 0 }
    }

    #[inline(always)]
    pub fn append(
        &mut self,
        payload: Span<'_>,
        is_expected: bool,
        budget: &mut Budget,
        sessions: &mut Sessions,
    ) -> Result<(), Violation> {
        payload.append_to(&mut self.bytes);
        let Some(sender) = self.sender.filter(|_| !is_expected) else { return Ok(()) };
        // A hash table's entry costs up to twice its size.
        let cost = payload.len() + if self.charged == 0 { 2 * MESSAGE_OVERHEAD } else { 0 };
        self.charged += cost;
        budget.hold(Charge::bytes(cost), sender, sessions)
    }

    pub fn forget_sender(&mut self) {
        self.sender = None;
    }

    /// Every message must end here, or the budget would stay charged. Returns the payload.
    #[inline(always)]
    pub fn release(self, budget: &mut Budget, sessions: &mut Sessions) -> Vec<u8> {
        budget.release(Charge::bytes(self.charged), self.sender, sessions);
        self.bytes
    }
}
