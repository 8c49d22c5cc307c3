//! Atomic operations. Each is one frame, which the target executes as it arrives, so all four orders hold.

use arrayvec::ArrayVec;

use crate::arithmetic::{Arithmetic, Op};
use crate::completion::{Address, Flags};
use crate::sys::buffer::{Buffer, WIDEST_ELEMENT};
use crate::sys::span::{Span, SpanMut};
use crate::transport::Transport as _;
use crate::transport::frame::{MAX_PAYLOAD, Origin, RawFrame, Violation};

use super::arrivals::Arrivals;
use super::limits::fits_answer_window;
use super::regions::Remote;
use super::reports::Ticket;
use super::session::{Answer, Awaiting, Expected};
use super::{Endpoint, Ledger, Resources, wire};

/// The most bytes that one operation changes. A comparing one sends twice that.
pub const ATOMIC_LIMIT: usize = MAX_PAYLOAD / 2;

/// What an operation has beside its buffer, which holds the operands of a plain atomic and takes the results of others.
#[derive(Debug)]
pub struct Atomic {
    pub arithmetic: Arithmetic,
    /// The operands and the values to compare, of one that fetches.
    pub inputs: Option<Box<[Buffer; 2]>>,
}

/// The frame's third word.
#[inline(always)]
fn terms(Arithmetic { datatype, op }: Arithmetic, fetches: bool, len: usize) -> u64 {
    datatype as u64 | (op as u64) << 8 | u64::from(fetches) << 16 | (len as u64) << 32
}

impl Endpoint {
    /// As [`Self::send_at_once`], for an atomic whose only input is `operands`. One with [`Flags::READ`] fetches into
    /// `results`, which is as long.
    #[inline(always)]
    pub fn update_at_once(
        &mut self,
        resources: &mut Resources,
        (to, remote): (Address, Remote),
        (ticket, data): (Ticket, u64),
        (arithmetic, operands): (Arithmetic, Span<'_>),
        results: impl FnOnce() -> Buffer,
    ) -> bool {
        let Ledger { routes, sessions, .. } = &mut self.ledger;
        let Some(peer) = routes.get(to).filter(|&peer| sessions.is_clear(peer)) else { return false };
        let (len, fetches) = (operands.len(), ticket.flags.contains(Flags::READ));
        let kind = wire::kind(wire::ATOMIC, ticket.flags - wire::AWAITS_DELIVERY);
        let words = [remote.key, remote.address, terms(arithmetic, fetches, len), data];
        let expected = &mut sessions.traffic(peer).expected.items;
        if len > ATOMIC_LIMIT
            || !fits_answer_window(expected.len(), if fetches { len } else { 0 })
            || !ticket.leaves_at_once(len)
            || !self.transport.send(peer, kind, &words, operands)
        {
            return false;
        }
        if fetches {
            expected.push_back(Expected { awaiting: Awaiting::Read(ticket, results()), len });
        } else {
            expected.push_back(Expected { awaiting: Awaiting::Write(ticket), len: 0 });
            // An application that only injects would never take the answers.
            self.listen_for_throttle(resources, peer, len);
        }
        true
    }
}

impl Atomic {
    pub(super) fn terms(&self, len: usize) -> u64 {
        terms(self.arithmetic, self.inputs.is_some(), len)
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
        RawFrame { kind, words, payload }: RawFrame<'_>,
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
        self.check_request(from, if fetches { len } else { 0 })?;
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
        self.answer(from, fetched.map_or(Answer::Done(1), Answer::Fetched));
        self.report_access(
            from,
            (event, wire::context_index(kind)),
            modifies.then_some(remote.key),
            (len as u64, data),
        )
    }
}
