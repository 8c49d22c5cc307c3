//! One direction between two endpoints: a single-producer ring of cache-line slots.
//!
//! ```text
//! slot:     | control: lap 16, kind 16, length 24, words 4, location 4 | body, 56 bytes |
//! body:     | header words | payload |             when both fit
//!           | header words | ... | offset, end |   when the payload is in an area
//! ```
//!
//! An *area* is a byte ring: the pair's own, or a lane of the sender's pool. The consumer frees it by echoing `end`.
//! Payload never lands on a control word, so old bytes cannot pass for a new frame and nothing needs zeroing.
#![allow(unsafe_code)]

use crate::bulk::single_copy::ledger::Ledger;
use crate::sys::segment::Shareable;
use crate::sys::span::{prefetch, prefetch_for_write};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated, SharedBytes, Site};
use crate::transport::frame::{MAX_PAYLOAD, MAX_WORDS, Payload, RawFrame, SequenceNumber, Violation};

pub(crate) const SLOTS: u32 = if cfg!(loom) { 2 } else { 128 };
/// In a run of short frames each side fetches the slot that lies so far ahead, or each frame would wait for its own line.
/// That adds a tenth to the rate between neighbours, and over half between chiplets.
const WRITE_AHEAD: u32 = 4;
const READ_AHEAD: u32 = 2;
const BODY: usize = 56;
const LOCATOR_WORD: usize = 6;
/// This is twice the largest frame, so that one always fits an empty area without wrapping.
pub(crate) const OWN_BYTES: usize = if cfg!(loom) { 128 } else { 2 * MAX_PAYLOAD };
/// A lane is larger than a core's L2, so that the receiver has let go of a line by the time the sender reuses it. That
/// gives 27 GB/s, against 22 at 256 KiB.
pub(crate) const LANE_BYTES: usize = if cfg!(loom) { 128 } else { 1 << 20 };
pub(crate) const LANES: usize = if cfg!(loom) { 1 } else { 8 };

/// Where payloads wait for a sender's peers.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Lanes(SharedBytes<{ LANES * LANE_BYTES }>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Area {
    Own,
    Lane(usize),
}

/// Where an [`Area`] lies.
struct Extent {
    /// The number that stands for the area in a slot.
    location: usize,
    capacity: usize,
    /// Its offset in the ring's bytes, or in the lanes.
    base: usize,
}

impl Area {
    #[inline(always)]
    fn extent(self) -> Extent {
        match self {
            Self::Own => Extent { location: IN_OWN, capacity: OWN_BYTES, base: 0 },
            Self::Lane(lane) => Extent { location: IN_LANE, capacity: LANE_BYTES, base: lane * LANE_BYTES },
        }
    }
}

// A slot says with one of these where its payload is.
const IN_OWN: usize = 0;
const IN_LANE: usize = 1;
const IN_SLOT: usize = 2;

#[derive(Default)]
#[repr(C, align(64))]
struct Slot {
    control: AtomicU64,
    body: SharedBytes<BODY>,
}

/// The consumer writes this. The producer reads it only when it is short of room or awaits delivery.
#[derive(Default)]
#[repr(C)]
struct Consumed {
    frames: AtomicU32,
    area_ends: [AtomicU32; 2],
}

/// These words are seldom written, so that the check after each send hits the cache.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Notes {
    /// What the consumer wants to be told of: an `Interest`.
    pub interest: AtomicU32,
    /// How the producer ended, once it has.
    pub ending: AtomicU32,
    /// Frames sent as of the producer's last audit.
    announced: AtomicU32,
    /// Whether the consumer has accepted this ring, or the producer has withdrawn it. It changes once.
    acceptance: AtomicU32,
    /// The producer was polling for that word when it offered the ring.
    pub is_watched: AtomicU32,
}

const PENDING: u32 = 0;
const ACCEPTED: u32 = 1;
const WITHDRAWN: u32 = 2;

/// The shared memory of one direction. A [`Producer`] in one process writes it, and a [`Consumer`] in another reads it.
#[repr(C)]
pub(crate) struct Ring {
    /// The ring's own area comes first, so that a page-sized payload does not straddle two pages: the hardware
    /// prefetches only within one.
    bytes: SharedBytes<OWN_BYTES>,
    consumed: Isolated<Consumed>,
    /// The consumer writes it after each payload in an area, for the producer to time a read of.
    beacon: Isolated<AtomicU32>,
    pub notes: Isolated<Notes>,
    pub ledger: Isolated<Ledger>,
    slots: [Slot; SLOTS as usize],
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Slot>() == 64 && size_of::<Ring>() <= 32 << 10);
const _: () = assert!(MAX_WORDS <= LOCATOR_WORD);

// SAFETY: it is atomics and shared bytes throughout.
unsafe impl Shareable for Ring {}
// SAFETY: it is atomics only.
unsafe impl Shareable for Ledger {}
// SAFETY: it is shared bytes only.
unsafe impl Shareable for Lanes {}

impl Default for Ring {
    fn default() -> Self {
        let slots = std::array::from_fn(|_| Slot::default());
        Self {
            consumed: Isolated::default(),
            beacon: Isolated::default(),
            notes: Isolated::default(),
            ledger: Isolated::default(),
            slots,
            bytes: SharedBytes::default(),
        }
    }
}

impl Ring {
    /// The consumer calls this once it has mapped all the segments. Returns false if the ring has been withdrawn.
    pub(crate) fn accept(&self) -> bool {
        self.notes.0.acceptance.compare_exchange(PENDING, ACCEPTED, SeqCst, Relaxed).is_ok()
    }

    /// The producer calls this to give first contact up. Returns false if the ring has been accepted.
    pub(crate) fn withdraw(&self) -> bool {
        self.notes.0.acceptance.compare_exchange(PENDING, WITHDRAWN, Relaxed, Relaxed) != Err(ACCEPTED)
    }

    /// Of two sides that each accept a ring and then ask this of their own, at least one gets a yes.
    pub(crate) fn is_accepted(&self) -> bool {
        self.notes.0.acceptance.load(SeqCst) == ACCEPTED
    }

    #[inline(always)]
    pub(crate) fn beacon(&self) -> u32 {
        self.beacon.0.load(Relaxed)
    }

    #[inline(always)]
    fn slot(&self, position: u32) -> &Slot {
        &self.slots[(position % SLOTS) as usize]
    }
}

/// Laps start at 1, since fresh memory is 0.
#[inline(always)]
fn lap(position: u32) -> u16 {
    (position / SLOTS + 1) as u16
}

/// The producer's position in one area.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    end: u32,
    /// The consumer's echo, as last read.
    freed: u32,
}

impl Cursor {
    /// Finds the position of `len` free contiguous bytes that start on a cache line.
    #[inline(always)]
    fn find(&mut self, len: usize, capacity: usize, echo: &AtomicU32) -> Option<u32> {
        let len = len.next_multiple_of(64) as u32;
        let capacity = capacity as u32;
        let to_edge = capacity - (self.end & (capacity - 1));
        let start = if len > to_edge { self.end.wrapping_add(to_edge) } else { self.end };
        let end = start.wrapping_add(len);
        if end.wrapping_sub(self.freed) > capacity {
            self.freed = echo.load(Site::BytesReuse.order(Acquire));
            if end.wrapping_sub(self.freed) > capacity {
                return None;
            }
        }
        Some(start)
    }
}

/// The sender's private state for one ring. Each push must follow a [`Self::has_slot`] that returned true.
#[derive(Debug, Default)]
pub(crate) struct Producer {
    sent: u32,
    /// The consumer's count, as last read.
    freed: u32,
    areas: [Cursor; 2],
}

impl Producer {
    #[inline(always)]
    pub(crate) fn fits_slot(words: usize, len: usize) -> bool {
        len <= BODY - 8 * words
    }

    #[inline(always)]
    pub(crate) fn has_slot(&mut self, ring: &Ring) -> bool {
        self.sent.wrapping_sub(self.freed) < SLOTS || self.sent.wrapping_sub(self.consumed(ring).0) < SLOTS
    }

    /// Needs [`Self::has_slot`] and [`Self::fits_slot`]. Returns the payload's length.
    #[inline(always)]
    pub(crate) fn push_in_slot(
        &mut self,
        ring: &Ring,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> usize {
        let len = payload.write(ring.slot(self.sent).body.write(8 * words.len(), BODY));
        self.publish(ring, kind, words, len, IN_SLOT);
        len
    }

    /// Needs [`Self::has_slot`]. Returns the payload's length, or `None` if the area has no room.
    #[inline(always)]
    pub(crate) fn push_in_area(
        &mut self,
        ring: &Ring,
        lanes: &Lanes,
        area: Area,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let Extent { location, capacity, base } = area.extent();
        let cursor = &mut self.areas[location];
        let most = payload.most();
        let start = cursor.find(most, capacity, &ring.consumed.0.area_ends[location])?;
        let offset = base + (start as usize & (capacity - 1));
        let mut room = match area {
            Area::Own => ring.bytes.write(offset, most),
            Area::Lane(_) => lanes.0.write(offset, most),
        };
        let len = payload.write(room.reborrow());
        if len < most && Self::fits_slot(words.len(), len) {
            // It turned out short, and this saves the consumer a cache miss.
            return Some(self.push_in_slot(ring, kind, words, &mut room.into_span().take(len)));
        }
        cursor.end = start.wrapping_add(len.next_multiple_of(64) as u32);
        let locator = offset as u64 | u64::from(cursor.end) << 32;
        ring.slot(self.sent).body.write(0, BODY).set_word(LOCATOR_WORD, locator);
        self.publish(ring, kind, words, len, location);
        Some(len)
    }

    #[inline(always)]
    pub(crate) fn prepare_next_slot(&self, ring: &Ring) {
        prefetch_for_write(ring.slot(self.sent));
    }

    /// Takes the cache line of a slot that a run of frames will soon need.
    #[inline(always)]
    pub(crate) fn prepare_slot(&self, ring: &Ring) {
        prefetch_for_write(ring.slot(self.sent.wrapping_add(WRITE_AHEAD)));
    }

    /// Takes the cache lines for another payload of `len` bytes from the consumer, if it is done with them. The next
    /// message tends to be like the last, and this moves part of its latency into the wait for the reply.
    #[inline]
    pub(crate) fn prepare_own_area(&mut self, ring: &Ring, len: usize) {
        if let Some(start) = self.areas[IN_OWN].find(len, OWN_BYTES, &ring.consumed.0.area_ends[IN_OWN]) {
            ring.bytes.prefetch_for_write(start as usize % OWN_BYTES, len);
        }
    }

    #[inline(always)]
    fn publish(&mut self, ring: &Ring, kind: u16, words: &[u64], len: usize, location: usize) {
        let slot = ring.slot(self.sent);
        let mut body = slot.body.write(0, BODY);
        words.iter().enumerate().for_each(|(index, word)| body.set_word(index, *word));
        let shape = len as u64 | (words.len() as u64) << 24 | (location as u64) << 28;
        let control = u64::from(lap(self.sent)) | u64::from(kind) << 16 | shape << 32;
        slot.control.store(control, Site::RingPublish.order(Release));
        self.sent = self.sent.wrapping_add(1);
    }

    #[inline(always)]
    pub(crate) fn sent(&self) -> SequenceNumber {
        SequenceNumber(self.sent)
    }

    /// A count that the consumer cannot have reached is ignored here, and reported by [`Self::audit`].
    #[inline(always)]
    pub(crate) fn consumed(&mut self, ring: &Ring) -> SequenceNumber {
        let frames = ring.consumed.0.frames.load(Site::RingReuse.order(Acquire));
        if self.sent.wrapping_sub(frames) <= self.sent.wrapping_sub(self.freed) {
            self.freed = frames;
        }
        SequenceNumber(self.freed)
    }

    pub(crate) fn is_lane_empty(&self, ring: &Ring) -> bool {
        ring.consumed.0.area_ends[IN_LANE].load(Site::BytesReuse.order(Acquire)) == self.areas[IN_LANE].end
    }

    /// Looks for damage that would otherwise be a silent stall.
    pub(crate) fn audit(&mut self, ring: &Ring) -> Result<(), Violation> {
        ring.notes.0.announced.store(self.sent, Release);
        let Consumed { frames, area_ends } = &ring.consumed.0;
        let frames = frames.load(Acquire);
        let counted = self.sent.wrapping_sub(frames) <= self.sent.wrapping_sub(self.freed);
        let echoed = (self.areas.iter().zip(area_ends).zip([OWN_BYTES, LANE_BYTES])).all(
            |((area, echo), capacity)| {
                let in_use = area.end.wrapping_sub(echo.load(Relaxed)) as usize;
                in_use <= if frames == self.sent { 0 } else { capacity }
            },
        );
        if counted && echoed { Ok(()) } else { Err(Violation(&"its ring's counters are damaged")) }
    }
}

/// The receiver's private state for one ring. It trusts nothing that it reads there.
#[derive(Debug, Default)]
pub(crate) struct Consumer {
    next: u32,
}

impl Consumer {
    #[inline(always)]
    pub(crate) fn consumed(&self) -> SequenceNumber {
        SequenceNumber(self.next)
    }

    #[inline(always)]
    pub(crate) fn has_frame(&self, ring: &Ring) -> bool {
        ring.slot(self.next).control.load(Relaxed) as u16 == lap(self.next)
    }

    /// Hands over frames while `handle` returns true, and at most a ring's worth, so that a fast sender cannot hold the
    /// poll.
    #[inline(always)]
    pub(crate) fn drain(
        &mut self,
        ring: &Ring,
        lanes: &Lanes,
        mut handle: impl FnMut(RawFrame<'_>) -> Result<bool, Violation>,
    ) -> Result<(), Violation> {
        const DAMAGED: Violation = Violation(&"a frame in its ring is damaged");
        let consumed = &ring.consumed.0;
        let first = self.next;
        while self.next != first.wrapping_add(SLOTS) {
            let slot = ring.slot(self.next);
            let control = slot.control.load(Site::RingRead.order(Acquire));
            if control as u16 != lap(self.next) {
                break;
            }
            // A third frame is likely to have others behind it, whereas fetching ahead in a dialogue delays the next.
            if self.next.wrapping_sub(first) >= 2 {
                prefetch(ring.slot(self.next.wrapping_add(READ_AHEAD)));
            }
            let kind = (control >> 16) as u16;
            let len = (control >> 32) as usize & 0xff_ffff;
            let header_len = 8 * ((control >> 56) as usize & 0xf);
            let location = (control >> 60) as usize;
            let words = slot.body.read(0, header_len).ok_or(DAMAGED)?;
            let locator = slot.body.read(0, BODY).ok_or(DAMAGED)?.word(LOCATOR_WORD);
            let payload = match location {
                IN_SLOT => slot.body.read(header_len, len),
                IN_OWN => ring.bytes.read(locator as u32 as usize, len),
                IN_LANE => lanes.0.read(locator as u32 as usize, len),
                _ => None,
            };
            let wants_more = handle(RawFrame { kind, words, payload: payload.ok_or(DAMAGED)? })?;
            if let Some(echo) = consumed.area_ends.get(location) {
                echo.store((locator >> 32) as u32, Site::BytesRelease.order(Release));
                #[cfg(not(loom))]
                ring.beacon.0.store(self.next, Relaxed);
            }
            self.next = self.next.wrapping_add(1);
            if !wants_more {
                break;
            }
        }
        if self.next != first {
            consumed.frames.store(self.next, Site::RingRelease.order(Release));
        }
        Ok(())
    }

    /// Looks for damage that would otherwise be a silent stall.
    pub(crate) fn audit(&self, ring: &Ring) -> Result<(), Violation> {
        let is_owed =
            !SequenceNumber(self.next).has_reached(SequenceNumber(ring.notes.0.announced.load(Acquire)));
        match lap(self.next).wrapping_sub(ring.slot(self.next).control.load(Relaxed) as u16) {
            0 => Ok(()),
            1 if !is_owed => Ok(()),
            _ => Err(Violation(&"its ring was overwritten")),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::sys::segment::{self, Mapping};
    use crate::sys::span::{Span, SpanMut};
    use crate::transport::frame::Packed;

    fn mapped<T: Shareable>() -> (std::fs::File, Mapping<T>) {
        let segment = segment::create("test", size_of::<T>()).unwrap();
        let mapping = Mapping::writable(&segment, 0).unwrap();
        (segment.into(), mapping)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_arrive_whole_and_in_order_across_wrap_around(
            steps in prop::collection::vec((0..=MAX_WORDS, prop_oneof![0..60usize, 0..=MAX_PAYLOAD], 0..40u8), 0..800),
        ) {
            let ((_, ring), (_, lanes)) = (mapped::<Ring>(), mapped::<Lanes>());
            let start = 0u32.wrapping_sub(2 * SLOTS);
            let near_wrap = Cursor { end: start, freed: start };
            let mut producer = Producer { sent: start, freed: start, areas: [near_wrap; 2] };
            let mut consumer = Consumer { next: start };
            ring.slots.iter().for_each(|slot| slot.control.store((lap(start) - 1).into(), Relaxed));
            ring.consumed.0.area_ends.iter().chain([&ring.consumed.0.frames]).for_each(|word| word.store(start, Relaxed));
            let mut in_flight = VecDeque::new();
            for (serial, (words, len, choice)) in steps.into_iter().enumerate() {
                let words: Vec<u64> = (0..words as u64).map(|word| word + serial as u64).collect();
                let bytes: Vec<u8> = (0..len).map(|index| (index * 7 + serial) as u8).collect();
                let most = if choice % 3 == 0 { MAX_PAYLOAD } else { len };
                let kind = serial as u16;
                let payload = &mut Packed::new(most, |mut room: SpanMut<'_>| room.fill(Span::from(&bytes[..])));
                let area = if choice % 2 == 0 { Area::Own } else { Area::Lane(3) };
                let sent = producer.has_slot(&ring) && if Producer::fits_slot(words.len(), most) {
                    producer.push_in_slot(&ring, kind, &words, payload) == len
                } else {
                    producer.push_in_area(&ring, &lanes, area, kind, &words, payload) == Some(len)
                };
                prop_assert!(sent || !in_flight.is_empty());
                if sent {
                    in_flight.push_back((kind, words, bytes));
                }
                prop_assert_eq!((producer.audit(&ring), consumer.audit(&ring)), (Ok(()), Ok(())));
                if choice == 0 {
                    consumer.drain(&ring, &lanes, |frame| {
                        let words = (0..frame.words.len() / 8).map(|index| frame.words.word(index)).collect();
                        assert_eq!(in_flight.pop_front(), Some((frame.kind, words, frame.payload.to_vec())));
                        Ok(true)
                    }).unwrap();
                    prop_assert!(in_flight.is_empty() && producer.is_lane_empty(&ring));
                }
            }
        }
    }

    /// Returns a length or an offset that is most likely at one of the edges that the consumer must check.
    fn near_an_edge() -> impl Strategy<Value = usize> {
        let edge = prop::sample::select(vec![0, BODY, OWN_BYTES, LANES * LANE_BYTES]);
        let near = (edge, -40..40isize).prop_map(|(edge, step)| edge.saturating_add_signed(step));
        prop_oneof![4 => near, 1 => 0..1usize << 24]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn garbage_is_never_followed_outside_the_ring(
            location in prop_oneof![6 => 0..=IN_SLOT, 1 => 0..16usize],
            words in prop_oneof![4 => 0..=8usize, 1 => 0..16usize],
            offset in prop_oneof![8 => near_an_edge(), 1 => 0..=u32::MAX as usize],
            len in near_an_edge(),
        ) {
            let ring = Mapping::<Ring>::private().unwrap();
            let lanes = Mapping::<Lanes>::private().unwrap();
            ring.slot(0).body.write(0, BODY).set_word(LOCATOR_WORD, offset as u64);
            let shape = len | words << 24 | location << 28;
            ring.slot(0).control.store(u64::from(lap(0)) | (shape as u64) << 32, Relaxed);
            let lies_inside = 8 * words <= BODY && match location {
                IN_SLOT => 8 * words + len <= BODY,
                IN_OWN => offset + len <= OWN_BYTES,
                IN_LANE => offset + len <= LANES * LANE_BYTES,
                _ => false,
            };
            let mut handed_over = None;
            let result = Consumer::default().drain(&ring, &lanes, |frame| {
                handed_over = Some((frame.words.len(), frame.payload.len()));
                Ok(true)
            });
            prop_assert_eq!(handed_over, lies_inside.then_some((8 * words, len)));
            prop_assert_eq!(result.is_ok(), lies_inside);
        }
    }
}
