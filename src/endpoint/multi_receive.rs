//! Knowing when the last message has left a multi-receive buffer.

use std::cell::RefCell;

use slab::Slab;

use crate::completion::Flags;

use super::inbox::{Envelope, Receive};

/// For each multi-receive buffer: the transfers into it, plus one while it is posted.
#[derive(Debug, Default)]
pub struct Shares(RefCell<Slab<usize>>);

impl Shares {
    pub fn enter(&self, receive: &mut Receive) {
        if receive.is_multiple() {
            receive.share = self.0.borrow_mut().insert(1) as u32;
        }
    }

    /// Cuts room for a message off a multi-receive that then stays posted. `None` if the message uses `receive` up.
    pub fn carve(&self, receive: &mut Receive, envelope: &Envelope, least: usize) -> Option<Receive> {
        let left = (receive.buffer.len() as u64).saturating_sub(envelope.len);
        if !receive.is_multiple() || left < least.max(1) as u64 {
            return None;
        }
        self.0.borrow_mut()[receive.share as usize] += 1;
        Some(Receive { buffer: receive.buffer.split_front(envelope.len as usize), ..*receive })
    }

    /// [`Flags::MULTI_RECEIVE`] if this was the last use of such a buffer.
    pub fn leave(&self, receive: &Receive) -> Flags {
        if !receive.is_multiple() {
            return Flags::empty();
        }
        let mut shares = self.0.borrow_mut();
        shares[receive.share as usize] -= 1;
        if shares[receive.share as usize] > 0 {
            return Flags::empty();
        }
        shares.remove(receive.share as usize);
        Flags::MULTI_RECEIVE
    }
}
