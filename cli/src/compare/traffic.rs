//! The loops that are timed. Both hosts run them at once, and the leader's clock gives the result.

use std::fmt::{self, Display};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::output;
use crate::sys::fabric::{Endpoint, MOST_IN_FLIGHT};

/// A stream has this many messages in flight, each with its own buffer, but fewer if they would exceed `WINDOW_BYTES`.
pub(super) const WINDOW: usize = 64;
pub(super) const WINDOW_BYTES: usize = 16 << 20;
const _: () = assert!(WINDOW + 2 <= MOST_IN_FLIGHT);
const CACHE_LINE: usize = 64;
/// A batch is at most this many times as long as the one before, whose time may have been a fluke.
const FASTEST_GROWTH: f64 = 10.0;

/// The memory starts with the number of steps in the next batch. The buffers follow from the next page on.
const STEPS: Range<usize> = 0..size_of::<u64>();
const FIRST_BUFFER: usize = 4096;

const DATA_TAG: u64 = 1;
const STEPS_TAG: u64 = 2;
/// This marks an empty message, by which the follower says that its receives are posted.
const READY_TAG: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Pattern {
    PingPong,
    Stream,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Measurement {
    pub pattern: Pattern,
    pub size: usize,
}

impl Display for Measurement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pattern = if self.pattern == Pattern::PingPong { "ping-pong" } else { "stream" };
        write!(out, "the {pattern} of {}", output::bytes(self.size as u64))
    }
}

impl Measurement {
    /// A step is one round trip, or one window of a stream. Each of its messages has a buffer.
    fn messages_per_step(self) -> usize {
        match self.pattern {
            Pattern::PingPong => 2,
            Pattern::Stream => (WINDOW_BYTES / self.size).clamp(2, WINDOW),
        }
    }

    fn buffer(self, message: usize) -> Range<usize> {
        let start = FIRST_BUFFER + message * self.size.next_multiple_of(CACHE_LINE);
        start..start + self.size
    }

    pub(super) fn memory_len(self) -> usize {
        self.buffer(self.messages_per_step()).start
    }

    fn is_from_leader(self, message: usize) -> bool {
        self.pattern == Pattern::Stream || message == 0
    }
}

/// One host's end of the traffic.
pub(super) struct Traffic {
    pub endpoint: Endpoint,
    is_leader: bool,
    /// Payloads derive from this count, so that what an earlier batch left in a buffer passes no check.
    batches: u64,
}

/// Returns the words of a payload, which differ from each other and from those of other batches and buffers.
fn payload(batch: u64, message: usize) -> impl Iterator<Item = [u8; 8]> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let first = batch << 40 | (message as u64) << 32;
    (first..).map(|number| number.wrapping_mul(ODD).to_be_bytes())
}

impl Traffic {
    pub(super) fn new(endpoint: Endpoint, is_leader: bool) -> Self {
        Self { endpoint, is_leader, batches: 0 }
    }

    /// Runs ever longer batches until one lasts for `time`. The leader returns that one's seconds for each message.
    pub(super) fn measure(&mut self, measurement: Measurement, time: Duration) -> Result<Option<f64>> {
        if !self.is_leader {
            while let steps @ 1.. = self.agree_on_steps(0)? {
                self.run_batch(measurement, steps)?;
            }
            return Ok(None);
        }
        // The first batch pays for connecting and registering, so it never counts.
        self.agree_on_steps(1)?;
        self.run_batch(measurement, 1)?;
        let mut steps = 1;
        loop {
            self.agree_on_steps(steps)?;
            let took = self.run_batch(measurement, steps)?;
            if took >= time {
                self.agree_on_steps(0)?;
                return Ok(Some(took.as_secs_f64() / steps as f64 / measurement.messages_per_step() as f64));
            }
            // It aims beyond the time, so that it seldom falls just short.
            steps = (steps as f64 * (1.2 * time.div_duration_f64(took)).min(FASTEST_GROWTH)).ceil() as u64;
        }
    }

    /// Returns the leader's number to both. Zero ends the measurement.
    fn agree_on_steps(&mut self, steps: u64) -> Result<u64> {
        self.endpoint.memory()[STEPS].copy_from_slice(&steps.to_le_bytes());
        if self.is_leader {
            self.endpoint.send(STEPS, STEPS_TAG)?;
        } else {
            self.endpoint.receive(STEPS, STEPS_TAG)?;
        }
        self.endpoint.wait()?;
        Ok(u64::from_le_bytes(self.endpoint.memory()[STEPS].try_into()?))
    }

    /// Returns the leader's time, which leaves out the writing and the checking of payloads.
    fn run_batch(&mut self, measurement: Measurement, steps: u64) -> Result<Duration> {
        self.batches += 1;
        let (outgoing, incoming): (Vec<_>, Vec<_>) = (0..measurement.messages_per_step())
            .partition(|&message| measurement.is_from_leader(message) == self.is_leader);
        for message in outgoing {
            let buffer = &mut self.endpoint.memory()[measurement.buffer(message)];
            for (bytes, word) in buffer.chunks_mut(8).zip(payload(self.batches, message)) {
                bytes.copy_from_slice(&word[..bytes.len()]);
            }
        }
        let took = if self.is_leader {
            self.lead(measurement, steps)?
        } else {
            self.follow(measurement, steps).map(|()| Duration::ZERO)?
        };
        for message in incoming {
            let buffer = &self.endpoint.memory()[measurement.buffer(message)];
            let mut words = buffer.chunks(8).zip(payload(self.batches, message));
            ensure!(words.all(|(bytes, word)| word.starts_with(bytes)), "a message arrived damaged");
        }
        Ok(took)
    }

    fn lead(&mut self, measurement: Measurement, steps: u64) -> Result<Duration> {
        let (endpoint, messages) = (&mut self.endpoint, measurement.messages_per_step());
        endpoint.receive(0..0, READY_TAG)?;
        endpoint.wait()?;
        let start = Instant::now();
        for _ in 0..steps {
            if measurement.pattern == Pattern::PingPong {
                endpoint.receive(measurement.buffer(1), DATA_TAG)?;
                endpoint.send(measurement.buffer(0), DATA_TAG)?;
            } else {
                endpoint.receive(0..0, READY_TAG)?;
                (0..messages).try_for_each(|message| endpoint.send(measurement.buffer(message), DATA_TAG))?;
            }
            endpoint.wait()?;
        }
        Ok(start.elapsed())
    }

    /// Posts each step's receives before it answers the step before, so that no message is unexpected.
    fn follow(&mut self, measurement: Measurement, steps: u64) -> Result<()> {
        let is_ping_pong = measurement.pattern == Pattern::PingPong;
        let receives = if is_ping_pong { 1 } else { measurement.messages_per_step() };
        for step in 0..=steps {
            for message in 0..if step < steps { receives } else { 0 } {
                self.endpoint.receive(measurement.buffer(message), DATA_TAG)?;
            }
            if is_ping_pong && step > 0 {
                self.endpoint.send(measurement.buffer(1), DATA_TAG)?;
            } else {
                self.endpoint.send(0..0, READY_TAG)?;
            }
            self.endpoint.wait()?;
        }
        Ok(())
    }
}
