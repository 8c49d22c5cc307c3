//! When a peer's silence is worth a warning, and when it is a failure.

use std::time::Duration;

use log::Level;

use crate::error::Fault;

use super::SystemTransport;
use super::frame::Peer;

const SILENCE_WARNING: Duration = Duration::from_secs(10);
/// A dead host takes many peers with it. Those past this number are named at info level.
const MOST_SILENCE_WARNINGS: usize = 8;
/// How long a peer on the network may go unheard before it is probed, when something waits for it.
const AWAITED_PATIENCE: Duration = Duration::from_millis(500);
/// The same when nothing does. Only peers known by socket address are probed then: they are the clients that come and
/// go, whereas a large job's ranks must not all probe each other.
const IDLE_PATIENCE: Duration = Duration::from_secs(3);

impl SystemTransport {
    /// Checks on every peer. `elapsed` leaves out time in which this process did not run.
    pub fn tick(&mut self, elapsed: Duration) {
        self.shm.tick(elapsed, &mut self.directory);
        if let Some(network) = &mut self.network {
            network.tick(elapsed, &mut self.directory);
        }
    }

    /// Judges the silence of the peers that something waits for. Due about once a second.
    pub fn review(&mut self, mut awaited: hashbrown::HashSet<Peer>) {
        if let Some(network) = &mut self.network {
            awaited.extend(network.engine.unflushed());
            let clients = self
                .directory
                .iter()
                .filter(|(_, record)| record.is_on_network() && record.name.socket().is_some());
            for peer in clients.map(|(peer, _)| peer).collect::<Vec<Peer>>() {
                if network
                    .probe(peer, IDLE_PATIENCE, &self.directory)
                    .is_some_and(|silence| silence >= self.settings.peer_timeout)
                {
                    awaited.insert(peer);
                }
            }
        }
        awaited.into_iter().for_each(|peer| self.judge(peer));
    }

    fn judge(&mut self, peer: Peer) {
        let silence = self
            .shm
            .silence(peer)
            .or_else(|| self.network.as_mut()?.probe(peer, AWAITED_PATIENCE, &self.directory))
            .unwrap_or_default();
        let (record, timeout) = (&mut self.directory[peer], self.settings.peer_timeout);
        let limit = match record.path.is_empty() && record.contact_limit < timeout {
            true => format!("{} (first contact)", humantime::format_duration(record.contact_limit)),
            false => format!("{} (FI_RSFAB_PEER_TIMEOUT)", humantime::format_duration(timeout)),
        };
        let was_warned = std::mem::replace(&mut record.warned_of_silence, silence >= SILENCE_WARNING);
        if silence >= timeout {
            self.directory.fail(peer, Fault::PeerSilent, format_args!("was silent for {limit}"));
        } else if record.warned_of_silence && !was_warned {
            self.silence_warnings += 1;
            log::log!(
                if self.silence_warnings <= MOST_SILENCE_WARNINGS { Level::Warn } else { Level::Info },
                "{record} has been silent for {} s: is it stopped, in a debugger, or cut off? Operations that wait for \
                 it fail after {limit}",
                silence.as_secs()
            );
        }
    }
}
