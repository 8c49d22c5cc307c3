//! When a session sends its bulk data by a *circuit*: a TCP connection that carries its long packets in place of UDP.
//!
//! A circuit costs both hosts less for each byte. But it fills queues, and is slow to recover from loss. So it is taken
//! only while the hosts are the limit and not the network, and only while it keeps up with what datagrams did.
//! `docs/ethernet.md` has the rules.

use crate::settings::Shortcut;

use super::{MILLISECOND, Time};

/// The rate is measured over so many bytes, which is several windows.
const EPOCH: u32 = 4 << 20;
/// Under so many bytes a nanosecond, the cost of datagrams does not matter.
const LEAST_RATE: f32 = 0.4;
/// A longer wait for an acknowledgement is most likely for an application that computes.
const LONGEST_WAIT: Time = 2 * MILLISECOND;
/// A circuit is left once it has under the first share of the datagrams' rate in two epochs in a row, or under the
/// second in one.
const SLOW: f32 = 0.9;
const VERY_SLOW: f32 = 0.5;
/// It is then not tried for so many epochs. That doubles with each setback, up to the second number.
const FIRST_REST: u16 = 4;
const LONGEST_REST: u16 = 256;
/// So many epochs on a circuit make up for the earlier setbacks.
const PROVING_EPOCHS: u16 = 16;
/// The owner is asked for a circuit after each stretch of so many bytes.
const ASKING_STRETCH: u32 = 256 << 10;

/// What the engine asks of its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitWish {
    /// It is repeated until the circuit is ready or has ended.
    Open,
    Close,
}

/// What the owner tells the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitNews {
    Ready,
    /// It has met loss or a queue. It still delivers what it has been given.
    Congested,
    /// It could not be had, has broken or has been closed.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// Datagrams carry the data, for at least so many more epochs.
    Resting(u16),
    Opening,
    InUse {
        epochs: u16,
        was_slow: bool,
    },
}

/// One session's use of a circuit. Call [`Self::note_progress`] whenever more of the stream is acknowledged, and pass
/// [`Self::wish`] on.
#[derive(Debug)]
pub(super) struct Circuit {
    stage: Stage,
    pub wish: Option<CircuitWish>,
    /// The stream has gone by the circuit up to here.
    pub carried_until: u64,
    /// More was last acknowledged then.
    pub progress_at: Time,
    /// So many bytes of this epoch have been acknowledged, and have been waited for so long.
    bytes: u32,
    busy: Time,
    rate_of_datagrams: f32,
    next_rest: u16,
}

impl Default for Circuit {
    fn default() -> Self {
        Self {
            stage: Stage::Resting(0),
            wish: None,
            carried_until: 0,
            progress_at: 0,
            bytes: 0,
            busy: 0,
            rate_of_datagrams: 0.0,
            next_rest: FIRST_REST,
        }
    }
}

impl Circuit {
    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        matches!(self.stage, Stage::InUse { .. })
    }

    /// Takes the acknowledgement of so many `bytes`, the first of which were sent at this time.
    pub(super) fn note_progress(&mut self, now: Time, sent_at: Time, bytes: u32, usage: Shortcut) {
        let waited_since = std::mem::replace(&mut self.progress_at, now).max(sent_at);
        self.busy += now.saturating_sub(waited_since).min(LONGEST_WAIT);
        self.bytes += bytes;
        let rate = self.bytes as f32 / self.busy as f32;
        match self.stage {
            Stage::Opening if self.bytes >= ASKING_STRETCH => self.ask(),
            Stage::Resting(0) if usage == Shortcut::Always => self.ask(),
            _ if self.bytes < EPOCH => {}
            Stage::Resting(0) if usage == Shortcut::WhereFaster && rate >= LEAST_RATE => {
                self.rate_of_datagrams = rate;
                self.ask();
            }
            Stage::Resting(epochs) => self.enter(Stage::Resting(epochs.saturating_sub(1))),
            Stage::InUse { epochs, was_slow } => {
                let share = rate / self.rate_of_datagrams;
                if usage != Shortcut::Always && share < if was_slow { SLOW } else { VERY_SLOW } {
                    return self.leave();
                }
                if epochs == PROVING_EPOCHS {
                    self.next_rest = FIRST_REST;
                }
                self.enter(Stage::InUse { epochs: epochs.saturating_add(1), was_slow: share < SLOW });
            }
            Stage::Opening => {}
        }
    }

    fn ask(&mut self) {
        self.wish = Some(CircuitWish::Open);
        self.enter(Stage::Opening);
    }

    /// Begins an epoch too.
    fn enter(&mut self, stage: Stage) {
        (self.stage, self.bytes, self.busy) = (stage, 0, 0);
    }

    pub(super) fn note_ready(&mut self) {
        if self.stage == Stage::Opening {
            self.enter(Stage::InUse { epochs: 0, was_slow: false });
        }
    }

    /// Takes a sign of loss or of a queue, from TCP or from datagrams.
    pub(super) fn note_congestion(&mut self, usage: Shortcut) {
        if usage != Shortcut::Always {
            self.leave();
        }
    }

    /// Goes back to datagrams, or if they are in use discards their epoch.
    pub(super) fn leave(&mut self) {
        if let Stage::Resting(_) = self.stage {
            return self.enter(self.stage);
        }
        self.enter(Stage::Resting(self.next_rest));
        self.next_rest = (2 * self.next_rest).min(LONGEST_REST);
    }
}
