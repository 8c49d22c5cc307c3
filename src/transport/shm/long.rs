//! Choosing between lanes and the single copy for long transfers, and taking the measurements that this needs.

use std::sync::Arc;
use std::time::Instant;

use crate::bulk::single_copy::SingleCopy;
use crate::bulk::single_copy::ledger::SizeClass;
use crate::progress::HelperHandle;
use crate::settings::Shortcut;
use crate::transport::frame::Peer;
use crate::transport::{LongTransfer, Means};

use super::habits::{Bursts, PollNumber};
use super::reminder::{Reminder, Step};
use super::ring_pair::RingPair;
use super::trials::{BYTES_PER_SAMPLE, Sampler, Trials};
use super::{CHUNK, Shm, pair_of};

/// A sender that has not begun after so many polls is not helping, and would spoil the sample anyway.
const MOST_TIMED_POLLS: u16 = 1000;

/// What a session knows of its long transfers. It is made for the first.
#[derive(Debug, Default)]
pub(super) struct LongTransfers {
    pub trials: Trials,
    sends: Sampler,
    /// No receive is timed until so many bytes have come from the peer.
    untimed_until: u64,
    /// The next whole piece that goes into a lane is timed for this class.
    pub timed_send: Option<SizeClass>,
    reminder: Reminder,
    bursts: Bursts,
}

/// The first poll that takes a whole piece from this peer's lane is timed.
#[derive(Debug)]
pub(super) struct TimedReceive {
    peer: Peer,
    class: SizeClass,
    polls_left: u16,
}

/// What [`Shm::begin_timed_poll`] has seen.
pub(crate) struct PollStart {
    time: Instant,
    received_bytes: u64,
    received_from_watched: u64,
}

impl Shm {
    pub(crate) fn choose_means(&mut self, peer: Peer, transfer: LongTransfer, poll: PollNumber) -> Means {
        let is_forced = self.single_copy == Shortcut::Always;
        let Some(pair) = pair_of(&mut self.pairs, peer).filter(|pair| !pair.is_own()) else {
            return Means::Frames;
        };
        match transfer {
            LongTransfer::Rma(_) if pair.their_ledger().is_ruled_out() => Means::Frames,
            LongTransfer::Rma(len) => {
                let was_away = pair.long.as_mut().is_some_and(|long| long.reminder.spend_credit(len));
                if is_forced || was_away || pair.is_peer_armed() { Means::Bulk } else { Means::Frames }
            }
            LongTransfer::Message(_) if is_forced && !pair.outbound.ledger.0.is_ruled_out() => Means::Bulk,
            LongTransfer::Message(len) => self.choose_for_message(peer, len, poll).unwrap_or(Means::Frames),
        }
    }

    fn choose_for_message(&mut self, peer: Peer, len: usize, poll: PollNumber) -> Option<Means> {
        let pair = pair_of(&mut self.pairs, peer)?;
        let (ledger, long) = (&pair.outbound.ledger.0, pair.long.get_or_insert_default());
        let has_single_copy = !ledger.is_ruled_out();
        let (is_sample, is_alone) = (long.sends.picks(len), long.bursts.is_alone(poll));
        let (cannot_help, is_exchange) = (self.habits.cannot_help(), self.habits.exchanges());
        let is_chosen = has_single_copy && (cannot_help || long.trials.choose(len, is_exchange, ledger));
        if is_sample && !is_chosen {
            long.timed_send = Some(SizeClass::of(len));
        }
        let has_lane = !is_chosen && self.lane(peer).is_some();
        // Only a rendezvous has the answer that ends a watch, and the CTS at which the receiver takes a sample.
        if has_lane && is_alone && !is_sample && self.habits.is_in_step() {
            return Some(Means::FramesAtOnce);
        }
        self.habits.note_send(peer, len, is_sample, poll, Instant::now);
        Some(if has_single_copy && !has_lane { Means::Bulk } else { Means::Frames })
    }

    pub(crate) fn note_answer(&mut self) {
        self.habits.note_answer();
    }

    pub(crate) fn note_receive(&mut self, peer: Peer, len_in_frames: Option<usize>, poll: PollNumber) {
        let Some(pair) = pair_of(&mut self.pairs, peer) else { return };
        self.habits.note_receive(poll);
        let (received, long) = (pair.carried.received.bytes, pair.long.get_or_insert_default());
        if let Some(len) = len_in_frames.filter(|&len| len > CHUNK && received >= long.untimed_until) {
            // The sender's samples may be its only messages that are not eager, and none of them must be missed.
            long.untimed_until = received + BYTES_PER_SAMPLE as u64 / 2;
            self.timed_receive =
                Some(TimedReceive { peer, class: SizeClass::of(len), polls_left: MOST_TIMED_POLLS });
        }
    }

    /// Says that the scheduler has just done some work.
    #[inline]
    pub(crate) fn note_work(&mut self) {
        self.habits.note_work(Instant::now);
    }

    /// While this holds, each poll must lie between [`Self::begin_timed_poll`] and [`Self::end_timed_poll`].
    #[inline]
    pub(crate) fn wants_timed_polls(&self) -> bool {
        self.habits.wants_polls() || self.timed_receive.is_some()
    }

    fn timed_pair(&self) -> Option<&RingPair> {
        self.pairs.get(self.timed_receive.as_ref()?.peer)?.as_deref()
    }

    fn received_from_watched(&self) -> u64 {
        let pair = self.habits.watched_peer().and_then(|peer| self.pairs.get(peer)?.as_deref());
        pair.map_or(0, |pair| pair.carried.received.bytes)
    }

    pub(crate) fn begin_timed_poll(&mut self, time: Instant) -> PollStart {
        self.habits.note_poll(time);
        PollStart {
            time,
            received_bytes: self.timed_pair().map_or(0, |pair| pair.carried.received.bytes),
            received_from_watched: self.received_from_watched(),
        }
    }

    pub(crate) fn end_timed_poll(&mut self, start: PollStart, has_worked: bool) {
        if has_worked {
            self.note_work();
        }
        // The peer's side of an exchange may be eager.
        if self.received_from_watched() > start.received_from_watched + CHUNK as u64 {
            self.habits.note_exchange();
        }
        let Some(pair) = self.timed_pair() else { return self.timed_receive = None };
        let len = pair.carried.received.bytes.saturating_sub(start.received_bytes) as usize;
        if let Some(timed) = self.timed_receive.as_ref().filter(|_| len >= CHUNK) {
            pair.their_ledger().out_of_lane().note(timed.class, start.time.elapsed(), len);
        }
        self.timed_receive.take_if(|timed| {
            timed.polls_left -= 1;
            len >= CHUNK || timed.polls_left == 0
        });
    }

    /// Does what [`Transport::remind`](crate::transport::Transport::remind) says.
    pub(crate) fn remind(&mut self, peer: Peer) -> bool {
        let Some(pair) = pair_of(&mut self.pairs, peer).filter(|pair| !pair.is_own()) else { return false };
        // A peer that is copying our memory does not stand still, however long that takes.
        let Some(position) = pair.position() else { return true };
        let step = pair.long.get_or_insert_default().reminder.step(position, Instant::now());
        if step == Step::Wake {
            pair.wake_peer(&self.socket);
        }
        step == Step::Wait
    }

    /// Returns our end of a new connection, unless the session is an endpoint's with itself.
    pub(crate) fn open_single_copy(&mut self, peer: Peer, helper: Arc<HelperHandle>) -> Option<SingleCopy> {
        Some(SingleCopy::new(pair_of(&mut self.pairs, peer)?.neighbourhood()?, helper, self.random.u64(..)))
    }
}
