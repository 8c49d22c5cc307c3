//! Buffers that take many messages, and knowing when the last message has left one.

use slab::Slab;

use crate::protocol::request::Receive;

use super::message::Envelope;

/// The default of `FI_OPT_MIN_MULTI_RECV`.
pub(crate) const MIN_MULTI_RECEIVE: usize = 64;

/// Counts the users of each multi-receive buffer: the transfers into it, and one more while it is posted.
#[derive(Debug, Default)]
pub(crate) struct MultiReceives {
    users: Slab<usize>,
}

impl MultiReceives {
    /// Call this for each receive as it is posted.
    pub(crate) fn add(&mut self, receive: &mut Receive) {
        if receive.is_multi_receive() {
            receive.multi_receive_index = self.users.insert(1) as u32;
        }
    }

    /// Counts one more user of a receive's buffer.
    pub(crate) fn share(&mut self, receive: &Receive) {
        if receive.is_multi_receive() {
            self.users[receive.multi_receive_index as usize] += 1;
        }
    }

    /// Cuts room for a message off a multi-receive buffer, which then stays posted. Returns `None` if the message uses
    /// the receive up, as it does any other kind, or a buffer that it leaves with less than `min_room`.
    pub(crate) fn split_off(
        &mut self,
        receive: &mut Receive,
        envelope: &Envelope,
        min_room: usize,
    ) -> Option<Receive> {
        if !receive.is_multi_receive() {
            return None;
        }
        let room_left = (receive.buffer.len() as u64).saturating_sub(envelope.len);
        if room_left < min_room.max(1) as u64 {
            return None;
        }
        self.share(receive);
        Some(Receive { buffer: receive.buffer.split_front(envelope.len as usize), ..*receive })
    }

    /// Call this for each receive as it ends. Returns true if no other uses its buffer.
    pub(crate) fn release(&mut self, receive: &Receive) -> bool {
        if !receive.is_multi_receive() {
            return true;
        }
        let index = receive.multi_receive_index as usize;
        self.users[index] -= 1;
        let is_last = self.users[index] == 0;
        if is_last {
            self.users.remove(index);
        }
        is_last
    }
}
