//! How much a link may have in flight, and how fast that may leave. `docs/ethernet.md` explains the rules.
//!
//! Delay, ECN's marks and loss each cut the window, at most once in a round trip. Only delay can take it under two
//! datagrams, where it becomes a pause between them: thousands of sessions may share a link that holds thirty.

use super::delay_target::{DelayTarget, Sample, Verdict};
use super::round_trip::{RoundTrip, narrow};
use super::{MILLISECOND, NEVER, Time};

const FIRST_WINDOW: f32 = (64 << 10) as f32;
/// The least window is this share of a datagram.
const LEAST_SHARE: f32 = 1.0 / 256.0;
/// Datagrams are never further apart than this, or than a round trip.
const LONGEST_GAP: Time = 10 * MILLISECOND;
/// On a long link, what leaves at once is as much as it carries in this time.
const BURST_TIME: Time = MILLISECOND;
/// Less than this in flight congests nothing, so it is neither held back nor a reason to cut the window.
pub(super) const TRIFLE: usize = 256;

/// A window keeps so much of itself after a loss, and so much after a mark.
const AFTER_LOSS: f32 = 0.7;
const AFTER_MARK: f32 = 0.8;
/// A cut for delay is this share of the one that would drain the excess before the next answer.
const DELAY_GAIN: f32 = 0.3;
/// Queueing of so many times its target is not met by small steps.
const SWAMPED: f32 = 4.0;
/// The delay that goes with a loss may show only in the next few samples.
const SAMPLES_AFTER_LOSS: u8 = 4;

/// Behind a queue that is near its target, a window gains at most this share of a datagram with each answer.
const GENTLE_STEP: f32 = 1.0 / 360.0;
/// A queue under this share of its target counts as empty.
const CALM_LOAD: f32 = 0.25;
/// After so many round trips with empty queues a window grows in proportion to its size, and faster with each.
const CALM_ROUNDS: f32 = 4.0;
const CALM_GAIN: f32 = 1.0 / 64.0;
/// Under its assured size a window may gain this share of that in each round trip, unless it has ever met loss. One that
/// has become a pause gains the second share of a datagram with each answer.
const ASSURED_GAIN: f32 = 1.0 / 64.0;
const ASSURED_LEAST_STEP: f32 = 1.0 / 8.0;

/// Delay that outlasts this time and so many round trips is put to the test, for so many more at the least window.
const PATIENCE: Time = 10 * MILLISECOND;
const PATIENT_ROUNDS: Time = 3;
const IDLE_ROUNDS: u8 = 4;

/// What one acknowledgement says of a link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Feedback {
    /// So many bytes have arrived that were sent after the last cut.
    pub arrived: usize,
    /// So many were in flight.
    pub in_use: usize,
    /// This is a round trip in the network, less the time of what the sender is excused of its own data.
    pub delay: Option<Time>,
    pub is_marked: bool,
}

/// The sizes between which a window moves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub segment: usize,
    /// A window of up to this size has the loose target.
    pub assured: usize,
    pub most: usize,
}

/// What the latest samples of a link's delay have shown.
#[derive(Debug, Default)]
struct Queue {
    /// These are the parts of the last round trip, as in a [`Verdict`].
    base: u32,
    queueing: u32,
    /// The window moves by this multiple of the target. It is 0 where delay is not measured.
    load: f32,
    last_load: f32,
    mean_load: f32,
    samples_after_loss: u8,
}

#[derive(Debug)]
pub(super) struct Congestion {
    /// These count bytes. Under the threshold the window doubles in each round trip.
    window: f32,
    threshold: f32,
    /// The window before the last cut for loss, and before the delay last rose over its target.
    before_loss: f32,
    before_delay: f32,
    /// For so many round trips the queues have been empty.
    calm_rounds: f32,
    queue: Queue,
    /// If the delay stays over the target until then, the usual cuts have not helped.
    stubborn_at: Time,
    /// What was sent until then has had its cut.
    cut_at: Time,
    paced_until: Time,
    /// So many round trips have passed at the least window, since `stubborn_at`.
    idle_rounds: u8,
    /// The pace has held a datagram back since the last answer.
    was_paced: bool,
}

impl Default for Congestion {
    fn default() -> Self {
        Self {
            window: FIRST_WINDOW,
            threshold: f32::MAX,
            before_loss: 0.0,
            before_delay: FIRST_WINDOW,
            calm_rounds: 0.0,
            queue: Queue::default(),
            stubborn_at: NEVER,
            cut_at: 0,
            paced_until: 0,
            idle_rounds: 0,
            was_paced: false,
        }
    }
}

impl Congestion {
    #[inline]
    pub(super) fn window(&self) -> usize {
        self.window as usize
    }

    /// Whether what was sent at this time can still move the window.
    #[inline]
    pub(super) fn heeds(&self, sent_at: Time) -> bool {
        sent_at >= self.cut_at
    }

    /// Returns when the next datagram may leave.
    #[inline]
    pub(super) fn paced_until(&self) -> Time {
        self.paced_until
    }

    /// Returns whether a datagram must wait until [`Self::paced_until`].
    #[inline]
    pub(super) fn holds_back(&mut self, now: Time) -> bool {
        self.was_paced |= now < self.paced_until;
        now < self.paced_until
    }

    /// Returns the most that may leave in one call.
    #[inline]
    pub(super) fn burst(&self, round_trip: &RoundTrip, segment: usize) -> usize {
        if self.window() < 2 * segment {
            segment
        } else if round_trip.base() > BURST_TIME {
            (self.window() * BURST_TIME as usize / round_trip.base() as usize / segment).max(2) * segment
        } else {
            usize::MAX
        }
    }

    #[inline]
    pub(super) fn on_send(&mut self, now: Time, len: usize, round_trip: &RoundTrip, segment: usize) {
        let base = round_trip.base();
        let share_of = |time: Time| (time as f32 * len as f32 / self.window) as Time;
        if self.window() < 2 * segment {
            self.paced_until = now + share_of(self.queue.base.into()).min(LONGEST_GAP.max(base));
        } else if base > BURST_TIME {
            // The pace is above the window's, or it could not grow. A timer that is late may catch up.
            let time = if self.window < self.threshold { base / 3 } else { base * 3 / 4 };
            self.paced_until = self.paced_until.max(now.saturating_sub(BURST_TIME)) + share_of(time);
        }
    }

    /// Returns true if it has cut the window.
    #[inline]
    pub(super) fn on_ack(
        &mut self,
        now: Time,
        feedback: Feedback,
        round_trip: &RoundTrip,
        bounds: Bounds,
        target: &mut DelayTarget,
    ) -> bool {
        let Feedback { arrived, in_use, delay, is_marked } = feedback;
        let segment = bounds.segment as f32;
        if is_marked {
            target.alert(now);
        }
        let assured = bounds.assured as f32;
        let is_over_loose = delay.is_some_and(|delay| {
            self.measure(now, Sample { delay, least: round_trip.base() }, assured, target)
        });
        if arrived == 0 || in_use < TRIFLE {
            return false;
        }
        // Beside TCP, a window that has become a pause would never win its share back.
        let least =
            if target.is_shared(now) && now <= self.stubborn_at { 2.0 } else { LEAST_SHARE } * segment;
        self.window = self.window.max(least);
        if self.window < 2.0 * segment && delay.is_some() {
            // Without this the window alone would answer a queue, too late, and the two would swing.
            self.paced_until += (Time::from(self.queue.queueing) / 2).min(LONGEST_GAP);
        }
        let is_limited =
            std::mem::take(&mut self.was_paced) || 2 * in_use > self.window().max(2 * bounds.segment);
        match delay.filter(|_| self.queue.load > 1.0) {
            Some(delay) if now > self.stubborn_at => {
                self.test_queue(now, Sample { delay, least: round_trip.base() }, least, target);
            }
            Some(_) => {
                let least = if is_over_loose { least } else { least.max(assured.min(self.window)) };
                self.yield_to_queue(now, in_use as f32, segment, least);
            }
            None if is_marked => {
                self.cut(now, AFTER_MARK, if self.queue.load > 0.5 { least } else { 2.0 * segment })
            }
            None => {
                if is_limited && self.queue.load <= 1.0 {
                    self.grow(now, feedback, bounds, target);
                }
                return false;
            }
        }
        true
    }

    /// Returns whether the delay is over the loose target.
    fn measure(&mut self, now: Time, sample: Sample, assured: f32, target: &mut DelayTarget) -> bool {
        let Verdict { base, queueing, load, common_load, loose_load } =
            target.judge(now, sample, self.window, assured);
        let queue = &mut self.queue;
        let is_near_loss = queue.samples_after_loss > 0;
        // One late datagram is no sign of a queue.
        target.weigh(
            now,
            if is_near_loss { queueing } else { queueing.min(queue.queueing.into()) },
            is_near_loss,
        );
        target.observe(now, sample, load);
        *queue = Queue {
            base: narrow(base),
            queueing: narrow(queueing),
            load: if target.is_alert(now) { load } else { load.min(queue.last_load) },
            last_load: load,
            mean_load: queue.mean_load + (common_load.min(3.0) - queue.mean_load) / 4.0,
            samples_after_loss: queue.samples_after_loss.saturating_sub(1),
        };
        if queue.mean_load <= 1.0 && queue.load <= 1.0 {
            self.before_delay = self.window;
        }
        if queue.mean_load <= 1.0 || common_load < 0.5 {
            self.stubborn_at = NEVER;
            self.idle_rounds = 0;
        } else if self.stubborn_at == NEVER {
            self.stubborn_at = now + PATIENCE + PATIENT_ROUNDS * sample.delay;
        }
        loose_load > 1.0
    }

    /// Cuts the window for delay above the target.
    fn yield_to_queue(&mut self, now: Time, in_use: f32, segment: f32, least: f32) {
        let (base, queueing) = (self.queue.base as f32, self.queue.queueing as f32);
        let target = queueing / self.queue.load;
        // Far over the target, it goes straight to what would arrive in the time allowed.
        let is_swamped = self.queue.load > SWAMPED && self.window >= 2.0 * segment;
        let kept = if is_swamped { in_use * (base + target) / (base + queueing) } else { in_use };
        self.window = self.window.min(kept).max(least);
        let until_next_answer = queueing + base * (segment / self.window).max(1.0);
        self.cut(now, 1.0 - DELAY_GAIN * (queueing - target) / until_next_answer.max(1.0), least);
    }

    /// Finds out whether delay that has outlasted the usual cuts is rsfab's at all, by sending next to nothing. If the
    /// queue drains, the window doubles its way back.
    #[cold]
    fn test_queue(&mut self, now: Time, sample: Sample, least: f32, target: &mut DelayTarget) {
        self.idle_rounds += u8::from(self.window <= least);
        self.window = (self.window / 4.0).max(least);
        self.cut_at = now + 1;
        if self.idle_rounds == IDLE_ROUNDS {
            target.concede(now, sample);
            self.window = self.before_delay;
            self.threshold = if self.before_loss == 0.0 { f32::MAX } else { self.window };
            self.paced_until = now;
            self.stubborn_at = NEVER;
            self.idle_rounds = 0;
        }
    }

    fn grow(&mut self, now: Time, feedback: Feedback, bounds: Bounds, target: &DelayTarget) {
        let segment = bounds.segment as f32;
        let is_calm = self.queue.load < CALM_LOAD;
        let rounds = (feedback.arrived as f32 / self.window.max(segment)).min(1.0);
        if feedback.delay.is_some() {
            self.calm_rounds =
                if is_calm && !target.is_shared(now) { self.calm_rounds + rounds } else { 0.0 };
        }
        let step = if target.is_shared(now) {
            self.step_beside_tcp(now, segment)
        } else if self.window() < bounds.assured && bounds.assured >= 2 * bounds.segment {
            (1.0 - self.queue.load) * self.assured_step(bounds)
        } else if self.window < 2.0 * segment || target.is_alert(now) && !is_calm {
            GENTLE_STEP * (1.0 - self.queue.load)
        } else {
            1.0
        } * segment;
        let growth = if self.window < self.threshold {
            self.window
        } else if self.calm_rounds > CALM_ROUNDS {
            step.max(self.window * (self.calm_rounds * CALM_GAIN).min(0.5))
        } else {
            step
        };
        self.window = (self.window + growth * rounds).min(bounds.most as f32);
    }

    /// Returns how many datagrams a window under its assured size gains in a round trip, if the queues are empty.
    fn assured_step(&self, Bounds { segment, assured, .. }: Bounds) -> f32 {
        if self.window() < 2 * segment {
            ASSURED_LEAST_STEP
        } else if self.before_loss == 0.0 {
            (assured as f32 * ASSURED_GAIN / segment as f32).max(1.0)
        } else {
            1.0
        }
    }

    /// Returns how many datagrams the window gains in a round trip beside TCP. As with Cubic, that is Reno's rate on a
    /// short link, and on a long one it rises with the time since the last cut.
    fn step_beside_tcp(&self, now: Time, segment: f32) -> f32 {
        let seconds = |time: Time| time as f32 * 1e-9;
        let round_trip = seconds(Time::from(self.queue.base) + Time::from(self.queue.queueing));
        let since_cut = seconds(now.saturating_sub(self.cut_at)).min(10.0);
        // Reno halves its window, so a gentler cut must go with a smaller step.
        let as_reno =
            if self.window > 10.0 * segment { 3.0 * (1.0 - AFTER_LOSS) / (1.0 + AFTER_LOSS) } else { 1.0 };
        as_reno.max(12.0 * (1.0 + since_cut).powi(2) * round_trip)
    }

    fn cut(&mut self, now: Time, factor: f32, least: f32) {
        self.window = (self.window * factor).max(least.min(self.window));
        self.threshold = self.window;
        self.calm_rounds = 0.0;
        self.cut_at = now + 1;
    }

    /// Takes the first loss of a round trip.
    pub(super) fn on_loss(&mut self, now: Time, segment: usize, target: &mut DelayTarget) {
        target.weigh(now, self.queue.queueing.into(), true);
        self.queue.samples_after_loss = SAMPLES_AFTER_LOSS;
        self.before_loss = self.window;
        self.cut(now, AFTER_LOSS, 2.0 * segment as f32);
    }

    /// Takes back the last cut for loss, since everything has arrived after all.
    pub(super) fn undo_loss(&mut self) {
        self.window = self.window.max(self.before_loss);
    }

    /// Takes the news that this host's own queue had no room for the last of so many bytes.
    pub(super) fn on_overflow(&mut self, now: Time, wanted: usize, round_trip: &RoundTrip, segment: usize) {
        self.window = self.window.min(wanted as f32);
        self.cut(now, AFTER_LOSS, 2.0 * segment as f32);
        self.paced_until = now + round_trip.smoothed() / 4;
    }

    /// Call it after a pause, when what was learnt about the network is stale.
    pub(super) fn restart(&mut self, segment: usize) {
        self.threshold = self.threshold.max(self.window).max(FIRST_WINDOW);
        self.window = self.window.max(2.0 * segment as f32).min(FIRST_WINDOW);
        self.queue = Queue::default();
        self.stubborn_at = NEVER;
    }
}
