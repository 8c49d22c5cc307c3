//! The bits of a frame's kind.
//!
//! A transport carries a frame as a 15-bit kind, up to five words and a payload. The kind is made of:
//!
//! ```text
//!  14       10   9    6    5       4     3      0
//! +-----------+---------+------+--------+--------+
//! | selector  |  hints  | DATA | TAGGED | opcode |
//! +-----------+---------+------+--------+--------+
//! ```
//!
//! The hints are for the transport. The selector is the receive context, the step of a bulk transfer or of a connection,
//! or the handler of an active message. A context that does not fit, such as a connection, follows in a last word.

use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::limits::{ContextIndex, HANDLERS};

pub(super) const OPCODE: u16 = 0xf;
pub(super) const TAGGED: u16 = 1 << 4;
pub(super) const DATA: u16 = 1 << 5;
/// An active message has no tag, and this bit says that it comes in several frames.
pub(super) const IN_PARTS: u16 = TAGGED;
/// A region's key has its access in the place of those two bits.
pub(super) const ACCESS_SHIFT: u32 = 4;
const SELECTOR_SHIFT: u32 = 10;
pub(super) const SELECTOR: u16 = 0x1f << SELECTOR_SHIFT;
const _: () = assert!(HANDLERS <= 32, "a handler must fit the selector");
/// This selector says that the context is in the last word.
pub(super) const FAR_CONTEXT: u8 = 31;

pub(super) const MALFORMED: Violation = Violation(&"a frame of unknown kind");

#[inline(always)]
pub(super) fn bit_if(condition: bool, bit: u16) -> u16 {
    if condition { bit } else { 0 }
}

#[inline(always)]
pub(super) fn selecting(selector: u8) -> u16 {
    u16::from(selector) << SELECTOR_SHIFT
}

#[inline(always)]
pub(super) fn selector_of(kind: u16) -> u8 {
    ((kind & SELECTOR) >> SELECTOR_SHIFT) as u8
}

/// Calls `send` for a request. Its last word is its context, which is left out if the selector can hold that.
#[inline(always)]
pub(super) fn send_for_context<const WORDS: usize, R>(
    kind: u16,
    words: [u64; WORDS],
    send: impl FnOnce(u16, &[u64]) -> R,
) -> R {
    let selector = words[WORDS - 1].min(FAR_CONTEXT.into()) as u8;
    send(kind | selecting(selector), &words[..WORDS - usize::from(selector != FAR_CONTEXT)])
}

/// Returns the context of a request, which is in its word number `last` if the selector cannot hold it.
#[inline(always)]
pub(super) fn context_of(kind: u16, words: Span<'_>, last: usize) -> ContextIndex {
    match selector_of(kind) {
        FAR_CONTEXT => words.word(last) as ContextIndex,
        selector => selector.into(),
    }
}
