//! Frames arrive whole and in order, and no slot or byte is written again while the consumer may read it.

use std::sync::Arc;

use loom::thread::JoinHandle;

use crate::sys::span::Span;
use crate::transport::shm::ring::{Area, Consumer, LANE_BYTES, Lanes, OWN_BYTES, Producer, Ring};

use super::{explore, spawn, spin_until};

/// Where a frame's payload travels, and how long it is.
#[derive(Clone, Copy)]
struct Shape {
    /// This is `None` for a payload that travels in the slot.
    area: Option<Area>,
    len: usize,
}

impl Shape {
    const fn in_area(area: Area, len: usize) -> Self {
        Self { area: Some(area), len }
    }
}

const IN_SLOT: Shape = Shape { area: None, len: 40 };
const WHOLE_LANE: Shape = Shape::in_area(Area::Lane(0), LANE_BYTES);

#[derive(Default)]
struct Memory {
    ring: Ring,
    lanes: Lanes,
}

/// Returns a header word and a payload that differ from those of any other frame.
fn contents(serial: u16, len: usize) -> (u64, Vec<u8>) {
    (!u64::from(serial), (0..len).map(|index| (index * 7) as u8 ^ serial as u8).collect())
}

fn send(producer: &mut Producer, ring: &Ring, lanes: &Lanes, serial: u16, Shape { area, len }: Shape) {
    let (word, bytes) = contents(serial, len);
    let payload = Span::from(&bytes[..]);
    assert_eq!(Producer::fits_slot(1, payload.len()), area.is_none());
    spin_until(|| producer.has_slot(ring));
    match area {
        None => _ = producer.push_in_slot(ring, serial, &[word], &mut { payload }),
        Some(area) => spin_until(|| {
            producer.push_in_area(ring, lanes, area, serial, &[word], &mut { payload }).is_some()
        }),
    }
}

fn spawn_consumer(memory: &Arc<Memory>, shapes: &[Shape]) -> JoinHandle<()> {
    let shapes = shapes.to_vec();
    spawn(memory, move |Memory { ring, lanes }| {
        let mut consumer = Consumer::default();
        let mut serial = 0;
        spin_until(|| {
            let drained = consumer.drain(ring, lanes, |frame| {
                assert_eq!((frame.kind, frame.words.len()), (serial, 8));
                let len = shapes[usize::from(serial)].len;
                assert_eq!((frame.words.word(0), frame.payload.to_vec()), contents(serial, len));
                serial += 1;
                Ok(true)
            });
            assert_eq!(drained, Ok(()));
            usize::from(serial) == shapes.len()
        });
    })
}

fn transfer(shapes: &[Shape]) {
    let shapes = shapes.to_vec();
    explore(move || {
        let memory = Arc::<Memory>::default();
        let mut producer = Producer::default();
        let consumer = spawn_consumer(&memory, &shapes);
        for (serial, shape) in (0..).zip(&shapes) {
            send(&mut producer, &memory.ring, &memory.lanes, serial, *shape);
        }
        consumer.join().unwrap();
        assert_eq!(producer.consumed(&memory.ring), producer.sent());
    });
}

#[test]
pub(super) fn slots_are_reused() {
    transfer(&[IN_SLOT; 4]);
}

/// With a slot for each frame, only the area's own echo orders the reuse.
#[test]
pub(super) fn own_bytes_are_reused() {
    transfer(&[Shape::in_area(Area::Own, OWN_BYTES); 2]);
}

#[test]
pub(super) fn lane_bytes_are_reused() {
    transfer(&[WHOLE_LANE; 2]);
}

#[test]
fn one_ring_mixes_all_three_places() {
    transfer(&[
        Shape::in_area(Area::Own, 49),
        Shape::in_area(Area::Lane(0), 64),
        IN_SLOT,
        Shape::in_area(Area::Own, 63),
    ]);
}

#[test]
fn an_empty_lane_passes_to_another_peer() {
    explore(|| {
        let memory = Arc::<Memory>::default();
        let mut producer = Producer::default();
        let consumer = spawn_consumer(&memory, &[WHOLE_LANE]);
        send(&mut producer, &memory.ring, &memory.lanes, 0, WHOLE_LANE);
        spin_until(|| producer.is_lane_empty(&memory.ring));
        send(&mut Producer::default(), &Ring::default(), &memory.lanes, 1, WHOLE_LANE);
        consumer.join().unwrap();
    });
}

#[test]
fn audits_never_blame_a_sound_ring() {
    explore(|| {
        let memory = Arc::<Memory>::default();
        let sender = spawn(&memory, |Memory { ring, lanes }| {
            let mut producer = Producer::default();
            send(&mut producer, ring, lanes, 0, WHOLE_LANE);
            assert_eq!(producer.audit(ring), Ok(()));
        });
        let mut consumer = Consumer::default();
        assert_eq!(consumer.audit(&memory.ring), Ok(()));
        assert_eq!(consumer.drain(&memory.ring, &memory.lanes, |_| Ok(true)), Ok(()));
        assert_eq!(consumer.audit(&memory.ring), Ok(()));
        sender.join().unwrap();
    });
}
