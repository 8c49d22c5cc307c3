//! Reliable, ordered frames to each peer, and each peer's liveness.

mod directory;
pub mod frame;
pub mod name;
pub(crate) mod shm;
pub mod stats;

use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Fault, Result};
use crate::helper::Watch;
use crate::settings::Settings;
use crate::sys::span::Span;

use directory::Directory;
use frame::{Mark, Peer, Sink};
use name::{EndpointId, Name};
use shm::Shm;

const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(30);
const SILENCE_WARNING: Duration = Duration::from_secs(10);

/// All the paths of one endpoint.
///
/// A [`Sink`] cannot send while it is handed a frame: it queues its replies and sends them when the poll returns.
/// That is what lets a frame borrow the path's memory safely.
pub struct Transport {
    shm: Shm,
    directory: Directory,
    name: Name,
    settings: Arc<Settings>,
    watch: Arc<Watch>,
}

impl Transport {
    pub fn open(settings: Arc<Settings>, watch: Arc<Watch>) -> Result<Self> {
        let name = Name::generate()?;
        Ok(Self { shm: Shm::open(name, &watch)?, directory: Directory::default(), name, settings, watch })
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn find(&self, id: EndpointId) -> Option<Peer> {
        self.directory.find(id)
    }

    /// The session with `name`, started now if there is none. A failure arrives through [`Sink::down`].
    pub fn connect(&mut self, name: &Name) -> Peer {
        if let Some(peer) = self.find(name.id()) {
            return peer;
        }
        let peer = self.directory.add(*name);
        if name.shares_host_with(&self.name) {
            self.shm.dial(peer, &mut self.directory, &self.watch);
        } else {
            let cause =
                "is on another host or in another network namespace, which shared memory cannot reach";
            self.directory.fail(peer, Fault::Unreachable, cause);
        }
        peer
    }

    pub fn describe(&self, peer: Peer) -> impl Display {
        &self.directory[peer]
    }

    /// Sends a frame of at most [`frame::MAX_WORDS`] and [`frame::MAX_PAYLOAD`]. False if there is no room yet.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        self.shm.send(peer, kind, words, payload)
    }

    /// Sends a frame with as much of `payload` as suits the path, and returns how much. `None` if there is no room.
    #[inline]
    pub fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        self.shm.stream(peer, kind, words, payload)
    }

    /// The mark that [`Self::consumed`] reaches once the peer has handled every frame sent so far.
    #[inline(always)]
    pub fn sent(&mut self, peer: Peer) -> Mark {
        self.shm.sent(peer)
    }

    #[inline(always)]
    pub fn consumed(&mut self, peer: Peer) -> Mark {
        self.shm.consumed(peer)
    }

    /// Hands `sink` what has arrived. True if there was anything.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let any = self.shm.poll(&mut self.directory, sink);
        if self.directory.has_fallen() {
            self.reap(sink);
            return true;
        }
        any
    }

    #[cold]
    fn reap(&mut self, sink: &mut impl Sink) {
        while let Some((peer, record, failure)) = self.directory.remove_fallen() {
            let consumed = self.shm.remove(peer, failure.fault);
            sink.down(peer, record.name.id(), consumed, failure);
        }
    }

    /// The work that is too slow for every poll. Due when the helper nudges.
    pub fn service(&mut self, sink: &mut impl Sink) {
        self.shm.service(&mut self.directory, &self.watch, sink);
    }

    /// Checks on every peer. `elapsed` leaves out time in which this process did not run.
    pub fn tick(&mut self, elapsed: Duration) {
        self.shm.tick(elapsed, &mut self.directory);
    }

    /// Says that something waits for `peer`, so that its silence matters. Due about once a second.
    pub fn await_peer(&mut self, peer: Peer) {
        let (silence, timeout) = (self.shm.silence(peer), self.settings.peer_timeout);
        let limit = humantime::format_duration(timeout);
        let record = &mut self.directory[peer];
        let was_warned = std::mem::replace(&mut record.warned_of_silence, silence >= SILENCE_WARNING);
        if silence >= timeout {
            let cause = format_args!("was silent for {limit} (FI_RSFAB_PEER_TIMEOUT)");
            self.directory.fail(peer, Fault::PeerSilent, cause);
        } else if record.warned_of_silence && !was_warned {
            log::warn!(
                "{record} has been silent for {} s: is it stopped, or in a debugger? Operations that wait for it fail \
                 after {limit} (FI_RSFAB_PEER_TIMEOUT)",
                silence.as_secs()
            );
        }
    }

    /// Has arrivals wake the helper. Poll once more afterwards.
    pub fn doze(&mut self, sink: &mut impl Sink) {
        if self.shm.doze(&mut self.directory, sink) {
            self.watch.hurry();
        }
    }

    /// Undoes [`Self::doze`].
    pub fn rouse(&mut self) {
        self.shm.rouse();
    }

    #[inline(always)]
    pub fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        if self.settings.stats {
            let (id, pid) = (self.name.id(), std::process::id());
            let lines = ["self", "shm"].into_iter().zip(self.shm.carried());
            let lines = lines.map(|(path, carried)| {
                format!("rsfab: stats endpoint={id:016x} pid={pid} path={path} {carried}\n")
            });
            // In one write, so that the ranks of a job do not mix their lines.
            _ = std::io::stderr().write_all(lines.collect::<String>().as_bytes());
        }
    }
}
