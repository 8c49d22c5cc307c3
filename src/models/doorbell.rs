//! A frame gets its receiver's attention, whether the bell is heard, lost, or rung while the receiver falls asleep.

use std::sync::Arc;

use loom::thread::JoinHandle;

use crate::sys::span::Span;
use crate::transport::frame::Peer;
use crate::transport::shm::doorbell::{Doorbell, Interest};
use crate::transport::shm::poll_set::{PollSet, Rings};
use crate::transport::shm::ring::{Consumer, Lanes, Producer, Ring};

use super::{explore, explore_reaching, spawn};

/// Under loom a period and the time between spot checks are two polls each, and an idle ring lasts three periods.
const POLLS_TO_GO_QUIET: usize = 6;
const POLLS_PER_SPOT_CHECK: usize = 2;
const PAYLOAD: &[u8] = b"payload";

struct Memory {
    rings: Vec<Ring>,
    lanes: Lanes,
    doorbell: Doorbell,
}

struct Inbound {
    memory: Arc<Memory>,
    consumers: Vec<Consumer>,
    delivered: usize,
}

impl Inbound {
    fn drain(&mut self, peer: Peer) -> bool {
        let before = self.delivered;
        let drained = self.consumers[peer].drain(&self.memory.rings[peer], &self.memory.lanes, |frame| {
            assert_eq!(frame.payload.to_vec(), PAYLOAD);
            self.delivered += 1;
            Ok(true)
        });
        assert_eq!(drained, Ok(()));
        self.delivered != before
    }
}

impl Rings for Inbound {
    fn bound(&self) -> usize {
        self.consumers.len()
    }

    fn has_frame(&self, peer: Peer) -> bool {
        self.consumers[peer].has_frame(&self.memory.rings[peer])
    }

    fn declare(&mut self, peer: Peer, interest: Interest) {
        interest.declare(&self.memory.rings[peer]);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Told {
    Nothing,
    Rang,
    Woke,
}

struct Receiver {
    poll_set: PollSet,
    inbound: Inbound,
}

impl Receiver {
    /// Makes a receiver with new rings, which every poll reads.
    fn polling(peers: usize) -> Self {
        let rings = (0..peers).map(|_| Ring::default()).collect();
        let memory = Arc::new(Memory { rings, lanes: Lanes::default(), doorbell: Doorbell::default() });
        let consumers = (0..peers).map(|_| Consumer::default()).collect();
        let mut poll_set = PollSet::default();
        (0..peers).for_each(|peer| poll_set.admit(peer));
        Self { poll_set, inbound: Inbound { memory, consumers, delivered: 0 } }
    }

    /// Makes a receiver whose rings have left the poll set. Its next poll does not read a quiet ring.
    fn quiet(peers: usize) -> Self {
        let mut receiver = Self::polling(peers);
        assert_eq!(receiver.poll(POLLS_TO_GO_QUIET), 0);
        receiver
    }

    fn doorbell(&self) -> &Doorbell {
        &self.inbound.memory.doorbell
    }

    /// Returns how many frames have been delivered in all.
    fn poll(&mut self, times: usize) -> usize {
        let memory = self.inbound.memory.clone();
        for _ in 0..times {
            self.poll_set.poll(&memory.doorbell, &mut self.inbound, Inbound::drain);
        }
        self.inbound.delivered
    }

    /// Arms the receiver as `Shm::arm` does. It returns true if a sender may miss the request for the bell.
    fn arm(&mut self) -> bool {
        let asked = self.poll_set.ask_for_bells(&mut self.inbound);
        self.doorbell().arm();
        asked
    }

    /// Sends one frame, as `Shm::send` does.
    fn spawn_sender(&self, peer: Peer) -> JoinHandle<Told> {
        spawn(&self.inbound.memory, move |memory| {
            let ring = &memory.rings[peer];
            Producer::default().push_in_slot(ring, 0, &[], &mut Span::from(PAYLOAD));
            match Interest::Frames.is_covered_by(ring).then(|| memory.doorbell.ring(peer)) {
                None => Told::Nothing,
                Some(false) => Told::Rang,
                Some(true) => Told::Woke,
            }
        })
    }
}

#[test]
pub(super) fn a_heard_bell_delivers_in_that_poll() {
    explore_reaching("a heard bell", || {
        let mut receiver = Receiver::quiet(1);
        let sender = receiver.spawn_sender(0);
        let heard = receiver.doorbell().has_rung();
        let delivered = receiver.poll(1);
        assert!(delivered == 1 || !heard, "the bell was heard but the frame was not delivered");
        assert_eq!(sender.join().unwrap(), Told::Rang);
        heard
    });
}

#[test]
fn a_frame_is_delivered_though_its_bell_is_lost() {
    explore_reaching("a lost bell on a ring that had left the poll set", || {
        let mut receiver = Receiver::polling(1);
        let sender = receiver.spawn_sender(0);
        receiver.poll(POLLS_TO_GO_QUIET);
        let told = sender.join().unwrap();
        // The frame is visible by now, so only a ring that is no longer polled can hide it.
        let is_stranded = receiver.poll(1) == 0;
        assert!(!is_stranded || told == Told::Nothing, "a bell was ignored");
        assert_eq!(receiver.poll(POLLS_PER_SPOT_CHECK - 1), 1, "the glance missed the frame");
        is_stranded
    });
}

#[test]
pub(super) fn a_sleeper_is_woken_or_finds_the_frame() {
    for outcome in [Told::Rang, Told::Woke] {
        explore_reaching(&format!("a sender that {outcome:?}"), move || {
            let mut receiver = Receiver::quiet(1);
            let sender = receiver.spawn_sender(0);
            assert!(!receiver.arm(), "every sender had been asked already");
            let delivered = receiver.poll(1);
            let told = sender.join().unwrap();
            assert!(delivered == 1 || told == Told::Woke, "the receiver sleeps on a frame");
            told == outcome
        });
    }
}

/// A sender that is asked for the bell just now can miss that. The receiver is warned, and rereads a little later.
#[test]
fn a_sleeper_that_has_only_just_asked_rereads() {
    explore_reaching("a frame that only the rereading found", || {
        let mut receiver = Receiver::polling(1);
        let sender = receiver.spawn_sender(0);
        let must_reread = receiver.arm();
        let delivered = receiver.poll(1);
        let is_missed = sender.join().unwrap() != Told::Woke && delivered == 0;
        assert!(must_reread || !is_missed, "the receiver sleeps on a frame");
        receiver.poll_set.admit_all_ready(&mut receiver.inbound);
        assert_eq!(receiver.poll(1), 1);
        is_missed
    });
}

#[test]
fn one_of_two_senders_wakes_the_sleeper() {
    explore(|| {
        let mut receiver = Receiver::quiet(2);
        let senders = [0, 1].map(|peer| receiver.spawn_sender(peer));
        receiver.arm();
        let delivered = receiver.poll(1);
        let told = senders.map(|sender| sender.join().unwrap());
        assert!(delivered == 2 || told.contains(&Told::Woke), "the receiver sleeps on a frame");
        assert_ne!(told, [Told::Woke; 2]);
        assert_eq!(receiver.poll(1), 2);
    });
}
