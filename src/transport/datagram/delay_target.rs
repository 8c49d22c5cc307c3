//! How much queueing the sessions of a transport put up with.
//!
//! Short queues need a target of microseconds, but hosts add that much by themselves: adapters put off their interrupts,
//! and processors sleep. So the target is loose until the network has shown that it is congested, and it allows for
//! whatever delay does not yield to slowing down. It is shared, since one session's few datagrams could not tell.

use std::num::NonZeroU32;

use super::{MICROSECOND, MILLISECOND, Time};

/// A host seldom adds this much twice in a row, so it shows a queue.
const LOOSE: Time = 200 * MICROSECOND;
const TIGHT: Time = 24 * MICROSECOND;
/// So many times the mean noise is not taken for a queue.
const PER_NOISE: Time = 3;
/// The tight target is for a window of the first size. It falls for larger ones, up to the second, so that those yield
/// first and all come to the same share.
const USUAL_WINDOW: f32 = 128.0;
const LARGE_WINDOW: f32 = 32_000.0;
const WINDOW_EXPONENT: f32 = 0.35;
/// Noise that has not been learnt would keep a few sessions from filling their link, and one of them could starve the
/// others. So while there are at most so many at either end, they have the loose target for their shares of what the link
/// carries in a round trip and this time.
const FEW_SESSIONS: usize = 8;
const ASSURED_TIME: Time = 100 * MICROSECOND;
/// The target stays tight for so long after a sign of congestion.
const ALERT_TIME: Time = 1000 * MILLISECOND;
/// A base round trip is believed up to the first of these, and from the second on.
const NEAR: Time = 12 * MICROSECOND;
const DISTANT: Time = 10 * MILLISECOND;
/// A concession ends at the next multiple of this on the wall clock. So all hosts test a queue together, and find out if
/// it is only they who still fill it.
const CONCESSION_PERIOD: Time = 4000 * MILLISECOND;
/// The noise is the least mean that a run of so many samples has had.
const RUN_SAMPLES: Time = 16;
/// After so many runs without congestion, only data that might cause some is timed.
const TELLING_RUNS: u8 = 16;
/// A sample of more than so many times its target breaks a run.
const SETTLED_LOAD: f32 = 2.0;

/// One round trip in the network, and the least that its link has had.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub delay: Time,
    pub least: Time,
}

/// A sample, set against its target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    /// So much of the round trip is taken for distance, and so much for queues.
    pub base: Time,
    pub queueing: Time,
    /// This is the queueing as a multiple of its target.
    pub load: f32,
    /// This is the same for a window of any size.
    pub common_load: f32,
    /// This is the same for the loose target.
    pub loose_load: f32,
}

/// Samples in a row that have been near their target, or under it.
#[derive(Debug, Default)]
struct Run {
    count: Time,
    /// This is the sum of what they took beyond their links' least round trips, and this the least of those.
    excess: Time,
    nearest: Time,
    /// This is the latest one's excess, and the sum of the steps from each to the next.
    last: Time,
    changes: Time,
    has_congestion: bool,
}

#[derive(Debug, Default)]
pub(super) struct DelayTarget {
    alert_until: Time,
    /// The hosts add this much to a round trip by themselves, on average.
    noise: Option<Time>,
    /// So many runs have had no congestion.
    quiet_runs: u8,
    run: Run,
    /// A base round trip this long has outlasted a run, or slowing down.
    proven_base: Time,
    conceded: Time,
    conceded_until: Time,
    /// So many of the transport's sessions have something under way.
    pub busy_sessions: usize,
    /// The wall clock is this much ahead of the engine's.
    pub wall_clock_lead: Time,
}

impl DelayTarget {
    /// Returns how much of a link's `least` round trip is taken for distance.
    #[inline]
    fn base(&self, least: Time) -> Time {
        // A session that has begun behind a full queue has never seen it empty, and would keep it full.
        if least >= DISTANT { least } else { least.min(self.proven_base.max(NEAR)) }
    }

    /// Returns the window up to which a link has the loose target, if its receiver has so many `senders`.
    #[inline]
    pub(super) fn assured_window(&self, megabits: NonZeroU32, least: Time, senders: usize) -> usize {
        let crowd = senders.max(self.busy_sessions).max(1);
        let of_link = Time::from(megabits.get()) * (self.base(least) + ASSURED_TIME) / 8000;
        // On a long link the target is no tighter than any noise, and the way may be far slower than its ends.
        if crowd <= FEW_SESSIONS && least < MILLISECOND { of_link as usize / crowd } else { 0 }
    }

    /// Judges a sample of a link that has this window. Up to the `assured` one, its target is loose.
    #[inline]
    pub(super) fn judge(
        &self,
        now: Time,
        Sample { delay, least }: Sample,
        window: f32,
        assured: f32,
    ) -> Verdict {
        let base = self.base(least);
        let queueing = delay.saturating_sub(base + PER_NOISE * self.noise.unwrap_or(0));
        let allowed = TIGHT.max(base / 2) + self.concession(now);
        let loose_load = queueing as f32 / (allowed + LOOSE) as f32;
        if !self.is_alert(now) || window <= assured {
            return Verdict { base, queueing, load: loose_load, common_load: loose_load, loose_load };
        }
        let common_load = queueing as f32 / allowed as f32;
        let scale = (USUAL_WINDOW / window.min(LARGE_WINDOW)).powf(WINDOW_EXPONENT);
        let load =
            queueing as f32 / ((TIGHT as f32 * scale).max(base as f32 / 2.0) + self.concession(now) as f32);
        Verdict { base, queueing, load, common_load, loose_load }
    }

    #[inline]
    pub(super) fn is_alert(&self, now: Time) -> bool {
        now < self.alert_until
    }

    /// Whether the samples of short messages, which congest nothing, have no more to tell.
    #[inline]
    pub(super) fn knows_noise(&self) -> bool {
        self.quiet_runs >= TELLING_RUNS
    }

    /// Whether other traffic keeps a queue filled.
    #[inline]
    pub(super) fn is_shared(&self, now: Time) -> bool {
        self.concession(now) > LOOSE
    }

    #[inline]
    fn concession(&self, now: Time) -> Time {
        if now < self.conceded_until { self.conceded } else { 0 }
    }

    /// Learns what round trips are like from a sample with this `load`.
    #[inline]
    pub(super) fn observe(&mut self, now: Time, Sample { delay, least }: Sample, load: f32) {
        let before = std::mem::take(&mut self.run);
        if load > SETTLED_LOAD {
            return;
        }
        let excess = delay.saturating_sub(least).min(LOOSE);
        let run = Run {
            last: excess,
            changes: if before.count == 0 { 0 } else { before.changes + excess.abs_diff(before.last) },
            count: before.count + 1,
            excess: before.excess + excess,
            nearest: if before.count == 0 { least } else { least.min(before.nearest) },
            has_congestion: before.has_congestion || self.is_alert(now),
        };
        if run.count < RUN_SAMPLES {
            self.run = run;
            return;
        }
        // Other peers of a cluster are a few switches further away.
        self.proven_base = self.proven_base.max(2 * run.nearest);
        match (run.has_congestion, self.quiet_runs) {
            (true, 1..) => return,
            (false, 0) => self.noise = None,
            _ => {}
        }
        self.quiet_runs = self.quiet_runs.saturating_add(u8::from(!run.has_congestion));
        // Behind a queue, noise shows only in that it changes faster.
        let mean = if run.has_congestion { 3 * run.changes / 2 } else { run.excess } / RUN_SAMPLES;
        // It creeps up, or one lucky run would stand for good.
        self.noise = Some(self.noise.map_or(mean, |noise| mean.min(noise + noise / 256 + 1)));
    }

    /// Takes a measure of queueing. Short of a long queue it shows congestion only beside a loss,
    /// and a loss without it comes from a bad cable.
    #[inline]
    pub(super) fn weigh(&mut self, now: Time, queueing: Time, is_near_loss: bool) {
        if queueing > TIGHT + self.concession(now) + if is_near_loss { 0 } else { LOOSE } {
            self.alert(now);
        }
    }

    /// Takes a sign that a queue is full or filling.
    pub(super) fn alert(&mut self, now: Time) {
        self.alert_until = now + ALERT_TIME;
    }

    /// Allows for a delay that is not rsfab's doing. Up to the link's least round trip it is distance, and above that
    /// most likely a queue that TCP keeps filled.
    pub(super) fn concede(&mut self, now: Time, Sample { delay, least }: Sample) {
        if least < DISTANT {
            self.proven_base = self.proven_base.max(least * 5 / 4);
        }
        self.conceded = self.concession(now).max(2 * delay.saturating_sub(least));
        self.conceded_until =
            now + CONCESSION_PERIOD - now.wrapping_add(self.wall_clock_lead) % CONCESSION_PERIOD;
    }
}
