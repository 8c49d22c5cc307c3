//! When a peer's silence is worth a warning, and when it is a failure.

use std::time::Duration;

use log::Level;

use crate::error::Fault;

use super::SystemTransport;
use super::frame::Peer;
use super::interface::Awaited;

const SILENCE_WARNING: Duration = Duration::from_secs(10);
/// A dead host takes many peers with it. Those past this number are named at info level.
const MOST_SILENCE_WARNINGS: usize = 8;
/// How long a peer on the network may go unheard before it is probed, when something waits for it.
const AWAITED_PATIENCE: Duration = Duration::from_millis(500);
/// How long it may go unheard when nothing waits for it. Only peers known by socket address are probed then: they are
/// the clients that come and go, whereas a large job's ranks must not all probe each other.
const IDLE_PATIENCE: Duration = Duration::from_secs(3);

const STARVED_ADVICE: &str = "Check the MTU and the filters of each link on the way";

impl SystemTransport {
    /// Runs every session's timers. `elapsed` leaves out time in which this process did not run.
    pub(super) fn tick(&mut self, elapsed: Duration) {
        self.shm.tick(elapsed, &mut self.directory);
        if let Some(network) = &mut self.network {
            network.tick(elapsed, &mut self.directory);
        }
    }

    /// Judges the silence of the peers in `awaited`, and of those that the transport itself waits for.
    pub(super) fn judge_peers(&mut self, awaited: Awaited) {
        let Awaited { peers: mut awaited, copying } = awaited;
        if let Some(network) = &mut self.network {
            awaited.extend(network.engine.unacknowledged());
            for (peer, record) in self.directory.iter() {
                if record.is_on_network()
                    && record.name.socket().is_some()
                    && let Some(silence) = network.probe(peer, IDLE_PATIENCE, &self.directory)
                    && silence >= self.settings.peer_timeout
                {
                    awaited.insert(peer);
                }
            }
        }
        for peer in awaited {
            self.judge(peer, copying.contains(&peer));
        }
    }

    /// Returns how long `peer` has owed a sign of life, and asks for one where that takes a probe.
    fn silence(&mut self, peer: Peer) -> Option<Duration> {
        let record = &self.directory[peer];
        if record.is_connecting() {
            return Some(record.contact_time);
        }
        self.shm
            .silence(peer)
            .or_else(|| self.network.as_mut()?.probe(peer, AWAITED_PATIENCE, &self.directory))
    }

    fn judge(&mut self, peer: Peer, is_copying: bool) {
        let unheard = self.silence(peer).unwrap_or_default();
        let health = self.network.as_ref().and_then(|network| network.engine.health(peer));
        let stall = health.map_or(Duration::ZERO, |health| health.stall);
        // A peer may answer every probe while all the data is lost on the way.
        let is_starved = stall > unheard + SILENCE_WARNING.min(self.settings.peer_timeout) / 2;
        let silence = if is_starved { stall } else { unheard };
        let timeout = self.settings.peer_timeout;
        let record = &mut self.directory[peer];
        let limit = if record.is_connecting() && record.contact_limit < timeout {
            format!("{} (first contact)", humantime::format_duration(record.contact_limit))
        } else {
            format!("{} (FI_RSFAB_PEER_TIMEOUT)", humantime::format_duration(timeout))
        };
        let was_warned = std::mem::replace(&mut record.warned_of_silence, silence >= SILENCE_WARNING);
        if is_starved {
            if silence >= timeout {
                let cause =
                    format_args!("answers, but data to it made no progress for {limit}. {STARVED_ADVICE}");
                self.directory.fail(peer, Fault::PeerSilent, cause);
            } else if record.warned_of_silence && !was_warned {
                crate::warn_once!(
                    "{record} answers, but data to it has made no progress for {} s. {STARVED_ADVICE}",
                    silence.as_secs()
                );
            }
        } else if silence >= timeout && !is_copying {
            self.directory.fail(peer, Fault::PeerSilent, format_args!("was silent for {limit}"));
        } else if record.warned_of_silence && !was_warned {
            self.silence_warnings += 1;
            let outlook = if is_copying {
                "It may be copying our memory, so it is waited for until it answers or dies".to_owned()
            } else {
                format!("Operations that wait for it fail after {limit}")
            };
            log::log!(
                if self.silence_warnings <= MOST_SILENCE_WARNINGS { Level::Warn } else { Level::Info },
                "{record} has been silent for {} s: is it stopped, in a debugger, or cut off? {outlook}",
                silence.as_secs()
            );
        }
    }
}
