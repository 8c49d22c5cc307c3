//! Atomic operations. Each is one frame, which the target executes as it arrives, so all four orders hold.

use arrayvec::ArrayVec;

use crate::arithmetic::{Arithmetic, Op};
use crate::completion::Flags;
use crate::path::frame::{Frame, MAX_PAYLOAD, Origin, Violation};
use crate::sys::buffer::{Buffer, WIDEST_ELEMENT};
use crate::sys::span::{Span, SpanMut};

use super::arrivals::Arrivals;
use super::regions::Remote;
use super::session::Answer;
use super::wire;

/// The most bytes that one operation changes. A comparing one sends twice that.
pub const ATOMIC_LIMIT: usize = MAX_PAYLOAD / 2;

/// What an operation has beside its buffer, which holds the operands of a plain atomic and takes the results of others.
#[derive(Debug)]
pub struct Atomic {
    pub arithmetic: Arithmetic,
    /// The operands and the values to compare, of one that fetches.
    pub inputs: Option<Box<[Buffer; 2]>>,
}

impl Atomic {
    /// The frame's third word.
    pub(super) fn terms(&self, len: usize) -> u64 {
        let Arithmetic { datatype, op } = self.arithmetic;
        u64::from_le_bytes([datatype as u8, op as u8, self.inputs.is_some().into(), 0, 0, 0, 0, 0])
            | (len as u64) << 32
    }

    /// Calls `send` with the frame's payload.
    pub(super) fn with_payload<R>(&self, buffer: &Buffer, send: impl FnOnce(Span<'_>) -> R) -> R {
        let [first, second] =
            self.inputs.as_deref().map_or([buffer, &Buffer::EMPTY], <[Buffer; 2]>::each_ref);
        match first.whole() {
            Some(payload) if second.is_empty() => send(payload),
            _ => send([first.to_vec(), second.to_vec()].concat()[..].into()),
        }
    }
}

/// The results of a fetch, which are mostly one number.
#[derive(Debug)]
pub enum Fetched {
    Few(ArrayVec<u8, WIDEST_ELEMENT>),
    Many(Vec<u8>),
}

impl Fetched {
    fn with_room(len: usize) -> Self {
        if len <= WIDEST_ELEMENT { Self::Few(ArrayVec::new()) } else { Self::Many(Vec::with_capacity(len)) }
    }

    fn push(&mut self, element: &[u8]) {
        match self {
            Self::Few(bytes) => bytes.extend(element.iter().copied()),
            Self::Many(bytes) => bytes.extend_from_slice(element),
        }
    }

    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Few(bytes) => bytes[..].into(),
            Self::Many(bytes) => bytes[..].into(),
        }
    }
}

impl Arrivals<'_> {
    pub(super) fn execute_atomic(
        &mut self,
        from: Origin<'_>,
        Frame { kind, words, payload }: Frame<'_>,
    ) -> Result<(), Violation> {
        let (remote, terms) = (Remote { key: words.word(0), address: words.word(1) }, words.word(2));
        let ([datatype, op, fetches, ..], len) = (terms.to_le_bytes(), (terms >> 32) as usize);
        let is_sound = |Arithmetic { datatype, op }: &Arithmetic| {
            len <= ATOMIC_LIMIT && len.is_multiple_of(datatype.size()) && payload.len() == len * op.inputs()
        };
        let arithmetic = Arithmetic::new(datatype.into(), op.into())
            .filter(is_sound)
            .ok_or(Violation(&"a malformed atomic"))?;
        let (size, fetches, modifies) = (arithmetic.datatype.size(), fetches != 0, arithmetic.op != Op::Read);
        let mut access = Flags::empty();
        access.set(Flags::REMOTE_READ, fetches);
        access.set(Flags::REMOTE_WRITE, modifies);
        let (region, start) =
            match self.admit(access).and_then(|()| self.regions.open(remote, len as u64, access)) {
                Ok(opened) => opened,
                Err(refusal) => {
                    self.answer(from, Answer::Refused(refusal));
                    return Ok(());
                }
            };
        let mut fetched = fetches.then(|| Fetched::with_room(len));
        let mut inputs = [[0; WIDEST_ELEMENT]; 2];
        for offset in (0..len).step_by(size) {
            for (index, input) in inputs.iter_mut().enumerate().take(arithmetic.op.inputs()) {
                SpanMut::from(&mut input[..size]).fill(payload.skip(index * len + offset));
            }
            let old = region
                .memory
                .update(start + offset, size, |target| arithmetic.apply(target, &inputs[0], &inputs[1]));
            fetched.iter_mut().for_each(|fetched| fetched.push(&old[..size]));
        }
        let event = Flags::ATOMIC | if fetches { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        let data = (kind & wire::DATA != 0).then(|| words.word(3));
        self.report_access(
            from,
            (event, wire::context_index(kind)),
            modifies.then_some(remote.key),
            (len as u64, data),
        );
        self.answer(from, fetched.map_or(Answer::Done(1), Answer::Fetched));
        Ok(())
    }
}
