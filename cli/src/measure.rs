//! Moves verified data between two endpoints, and times it. One end sends and times while the other responds, and then
//! they change roles.

use std::iter;
use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rsfab::api::Name;
use rsfab::settings::Paths;
use serde::{Deserialize, Serialize};

use crate::sys::endpoint::{Endpoint, Message, PeerConnection};

const SHORT: usize = 8;
const LONG: usize = 1 << 20;
const BATCH: usize = 8;
const PINGS: RangeInclusive<usize> = 16..=1000;
/// There are at least two batches, because the first pays for page faults.
const BATCHES: RangeInclusive<usize> = 2..=1000;
const TIME_FOR_EACH: Duration = Duration::from_millis(200);

/// A tag's low byte says what the message is for. The rest says where in [`PATTERN`] its payload starts.
mod kind {
    pub(super) const PING: u8 = 0;
    pub(super) const PREPARE: u8 = 1;
    pub(super) const READY: u8 = 2;
    pub(super) const BULK: u8 = 3;
    pub(super) const RECEIVED: u8 = 4;
    pub(super) const INTACT: u8 = 5;
    pub(super) const DAMAGED: u8 = 6;
    pub(super) const DONE: u8 = 7;
}

const STARTS: usize = 1 << 16;
/// Every payload is a slice of this. It must be the same in every build, so it is fixed as the top bytes of Knuth's
/// MMIX generator.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    iter::successors(Some(1), next).map(|state| (state >> 56) as u8).take(STARTS + LONG).collect()
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Figures {
    pub path: String,
    /// This is half the best round trip of 8 bytes. The best time is taken because other work on a host disturbs it
    /// least.
    pub latency_us: f64,
    /// This is the rate of the best batch of 1 MiB messages, in millions of bytes a second.
    pub bandwidth_mb_s: f64,
}

pub(crate) fn path_names(paths: Paths) -> String {
    paths.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(",")
}

/// Returns the median, which for an even count is the lower of the two middle values.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}

fn payload(kind: u8, start: usize) -> &'static [u8] {
    &PATTERN[start % STARTS..][..if kind == kind::BULK { LONG } else { SHORT }]
}

fn is_intact(message: &Message) -> bool {
    message.bytes == payload(message.tag as u8, (message.tag >> 8) as usize)
}

/// Which direction one end of a pair takes first. The two ends must choose differently.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    SendFirst,
    ReceiveFirst,
}

/// One end of a measurement that is under way.
struct Measurement<'a> {
    connection: PeerConnection<'a>,
    sent: usize,
}

/// Measures a pair in both directions, and returns the figures for traffic from this end. Both ends call it.
pub(crate) fn both_ways(
    endpoint: &mut Endpoint,
    peer: Name,
    order: Order,
    timeout: Duration,
) -> Result<Figures> {
    let mut measurement = Measurement { connection: endpoint.connect(peer, timeout)?, sent: 0 };
    match order {
        Order::SendFirst => {
            let figures = measurement.send_and_time()?;
            measurement.respond()?;
            Ok(figures)
        }
        Order::ReceiveFirst => {
            measurement.respond()?;
            measurement.send_and_time()
        }
    }
}

/// Returns the shortest time of `run`. It repeats it at least `runs.start()` times, and then until the time for one
/// figure is up or `runs.end()` is reached.
fn best_of(runs: RangeInclusive<usize>, mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let start = Instant::now();
    let mut best = Duration::MAX;
    for _ in (0..*runs.end()).take_while(|done| done < runs.start() || start.elapsed() < TIME_FOR_EACH) {
        best = best.min(run()?);
    }
    Ok(best)
}

impl Measurement<'_> {
    /// Each message starts elsewhere in the pattern, so that stale bytes cannot pass for fresh ones.
    fn send(&mut self, kind: u8) -> Result<()> {
        self.sent += 1;
        self.connection.send((self.sent as u64) << 8 | u64::from(kind), payload(kind, self.sent))
    }

    fn receive(&mut self) -> Result<u8> {
        let slot = self.connection.post_receive(vec![0; SHORT])?;
        let message = self.connection.wait_for_receive(slot)?;
        ensure!(is_intact(&message), "a short message arrived damaged");
        Ok(message.tag as u8)
    }

    fn expect(&mut self, expected: u8) -> Result<()> {
        match self.receive()? {
            kind if kind == expected => Ok(()),
            kind::DAMAGED => bail!("the data arrived damaged"),
            _ => bail!("a message arrived out of order"),
        }
    }

    fn send_and_time(&mut self) -> Result<Figures> {
        let ping = best_of(PINGS, || self.time_ping())?;
        let batch =
            best_of(BATCHES, || self.time_batch()).context("short messages pass, but long ones fail")?;
        let path = path_names(self.connection.path()?);
        self.send(kind::DONE)?;
        self.connection.wait_for_sends()?;
        Ok(Figures {
            path,
            latency_us: ping.as_secs_f64() * 1e6 / 2.0,
            bandwidth_mb_s: (BATCH * LONG) as f64 / 1e6 / batch.as_secs_f64(),
        })
    }

    fn time_ping(&mut self) -> Result<Duration> {
        let start = Instant::now();
        self.send(kind::PING)?;
        self.expect(kind::PING)?;
        Ok(start.elapsed())
    }

    fn time_batch(&mut self) -> Result<Duration> {
        self.send(kind::PREPARE)?;
        self.expect(kind::READY)?;
        let start = Instant::now();
        (0..BATCH).try_for_each(|_| self.send(kind::BULK))?;
        self.expect(kind::RECEIVED)?;
        let time = start.elapsed();
        self.expect(kind::INTACT).map(|()| time)
    }

    fn respond(&mut self) -> Result<()> {
        let mut buffers = Vec::new();
        loop {
            match self.receive()? {
                kind::PING => self.send(kind::PING)?,
                kind::PREPARE => {
                    buffers.resize(BATCH, vec![0; LONG]);
                    buffers = self.take_batch(buffers).context("short messages pass, but long ones fail")?;
                }
                kind::DONE => return Ok(()),
                _ => bail!("a message arrived out of order"),
            }
        }
    }

    /// Receives a batch, and returns its buffers for the next. It checks the data only after the sender has stopped its
    /// clock.
    fn take_batch(&mut self, buffers: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let slots = buffers
            .into_iter()
            .map(|buffer| self.connection.post_receive(buffer))
            .collect::<Result<Vec<_>>>()?;
        self.send(kind::READY)?;
        let messages = slots
            .into_iter()
            .map(|slot| self.connection.wait_for_receive(slot))
            .collect::<Result<Vec<_>>>()?;
        self.send(kind::RECEIVED)?;
        let are_intact =
            messages.iter().all(is_intact) && messages.is_sorted_by(|one, next| one.tag < next.tag);
        self.send(if are_intact { kind::INTACT } else { kind::DAMAGED })?;
        ensure!(are_intact, "the data arrived damaged");
        Ok(messages.into_iter().map(|message| message.bytes).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_stale_or_cut_message_is_damaged() {
        let message = |bytes: &[u8]| Message { tag: 7 << 8 | u64::from(kind::BULK), bytes: bytes.to_vec() };
        let mut sound = message(payload(kind::BULK, 7));
        assert!(is_intact(&sound));
        assert!(!is_intact(&message(payload(kind::BULK, 6))));
        assert!(!is_intact(&message(&sound.bytes[..LONG - 1])));
        sound.bytes[LONG - 1] ^= 1;
        assert!(!is_intact(&sound));
    }
}
