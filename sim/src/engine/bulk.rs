//! A [`Bulk`] layer in memory, which moves data a while after it was asked to, and fails as RC queue pairs do.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use rsfab::api::{Access, Buffer, Direction, Span};
use rsfab::simulation::{Bulk, BulkError, ConnectionParameters, Registration, RemoteMemory, WorkRequest};

use super::coverage::reach;
use super::memory::Block;
use super::network::Tick;
use super::plan::{Plan, pick};

/// Work of up to this length goes through a bounce buffer.
const BOUNCE_LEN: usize = 6000;
/// Work that has waited this long for the other end to connect fails.
const PATIENCE_SECONDS: u32 = 3;

struct Pinned {
    memory: Block,
    access: Access,
    adapter: usize,
}

struct Work {
    direction: Direction,
    /// It is `None` for work that is bounced.
    local: Option<Block>,
    bounce_buffer: Vec<u8>,
    len: usize,
    remote: RemoteMemory,
    due: Tick,
}

#[derive(Default)]
struct QueuePair {
    adapter: usize,
    depth: usize,
    longest_transfer: usize,
    remote: Option<u64>,
    posted: VecDeque<Work>,
    /// Each entry has the bytes of a bounced read, or none.
    finished: VecDeque<Vec<u8>>,
    error: Option<BulkError>,
    idle_seconds: u32,
}

struct State {
    rng: Rng,
    fault_percent: u8,
    now: Tick,
    /// No number is used twice, for a queue pair or for a key.
    last_number: u32,
    queue_pairs: BTreeMap<u64, QueuePair>,
    pinned: BTreeMap<u32, Pinned>,
}

impl State {
    fn fails(&mut self, what: &'static str) -> bool {
        let fails = self.rng.u8(..100) < self.fault_percent;
        if fails {
            reach(what);
        }
        fails
    }

    fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn queue_pair(&mut self, id: u64) -> &mut QueuePair {
        self.queue_pairs.get_mut(&id).expect("a queue pair lasts as long as its connection")
    }

    /// Carries out the work of one queue pair that is due.
    fn execute(&mut self, id: u64) -> Result<(), BulkError> {
        let now = self.now;
        while let QueuePair { remote: Some(remote_id), posted, error: None, .. } = &self.queue_pairs[&id]
            && posted.front().is_some_and(|work| work.due <= now)
        {
            let remote_id = *remote_id;
            let adapter = match self.queue_pairs.get(&remote_id) {
                Some(QueuePair { remote: None, .. }) => break,
                Some(other) if other.remote == Some(id) && other.error.is_none() => other.adapter,
                _ => return Err(BulkError::Broken("nobody answers".to_owned())),
            };
            let mut work = self.queue_pair(id).posted.pop_front().expect("there is work");
            let Some(target) = self.target(&work, adapter) else {
                reach("bulk work on withdrawn memory");
                self.queue_pair(remote_id).error = Some(BulkError::MemoryWithdrawn);
                return Err(BulkError::MemoryWithdrawn);
            };
            match (work.direction, &work.local) {
                (Direction::Write, Some(local)) => target.write(&local.read()),
                (Direction::Write, None) => target.write(&std::mem::take(&mut work.bounce_buffer)),
                (Direction::Read, Some(local)) => local.write(&target.read()),
                (Direction::Read, None) => {
                    reach("a bounced read");
                    work.bounce_buffer = target.read();
                }
            }
            if self.fails("a broken bulk connection") {
                return Err(BulkError::Broken("an acknowledgement was lost".to_owned()));
            }
            let queue_pair = self.queue_pair(id);
            queue_pair.finished.push_back(work.bounce_buffer);
            queue_pair.idle_seconds = 0;
        }
        Ok(())
    }

    /// Returns the remote memory of some work, if a registration that has not been dropped allows it.
    fn target(&self, work: &Work, adapter: usize) -> Option<Block> {
        let pinned = self.pinned.get(&work.remote.remote_key)?;
        let start = work.remote.address as usize;
        let end = start.checked_add(work.len)?;
        let is_allowed = pinned.adapter == adapter && pinned.access.contains(work.direction.access());
        (is_allowed && end <= pinned.memory.len()).then(|| pinned.memory.part(start..end))
    }
}

/// All the adapters of a trial.
#[derive(Clone)]
pub(super) struct Fabric(Arc<Mutex<State>>);

impl Fabric {
    pub(super) fn new(plan: &Plan, rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng,
            fault_percent: plan.bulk_fault_percent,
            now: 0,
            last_number: 0,
            queue_pairs: BTreeMap::new(),
            pinned: BTreeMap::new(),
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        // Connections are dropped while a failed check unwinds.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn adapter(&self) -> Adapter {
        Adapter { fabric: self.clone(), number: self.state().next_number() as usize }
    }

    pub(super) fn advance(&self) {
        let mut state = self.state();
        state.now += 1;
        let busy = state.queue_pairs.iter().filter(|(_, queue_pair)| !queue_pair.posted.is_empty());
        for id in busy.map(|(&id, _)| id).collect::<Vec<u64>>() {
            if let Err(error) = state.execute(id) {
                state.queue_pair(id).error = Some(error);
            }
        }
    }

    /// Checks that no device can reach memory that its application has back.
    pub(super) fn assert_out_of_reach(&self, block: &Block) {
        let state = self.state();
        let is_registered = state.pinned.values().any(|pinned| pinned.memory.overlaps(block));
        assert!(!is_registered, "memory that the application has back is still registered");
        let mut posted = state.queue_pairs.values().flat_map(|queue_pair| &queue_pair.posted);
        let is_in_use = posted.any(|work| work.local.as_ref().is_some_and(|local| local.overlaps(block)));
        assert!(!is_in_use, "bulk work is still posted on memory that the application has back");
    }

    pub(super) fn assert_unused(&self) {
        let state = self.state();
        assert!(state.queue_pairs.is_empty() && state.pinned.is_empty(), "the bulk layer has leaked");
    }
}

/// The device of one transport.
#[derive(Clone)]
pub(super) struct Adapter {
    fabric: Fabric,
    number: usize,
}

impl Adapter {
    pub(super) fn open(&self) -> Option<Box<dyn Bulk>> {
        let mut state = self.fabric.state();
        if state.fails("no bulk connection") {
            return None;
        }
        let id = state.next_number().into();
        let queue_pair = QueuePair {
            adapter: self.number,
            depth: pick(&mut state.rng, &[1, 4, 64]),
            longest_transfer: pick(&mut state.rng, &[20_000, usize::MAX]),
            ..QueuePair::default()
        };
        state.queue_pairs.insert(id, queue_pair);
        Some(Box::new(Connection { adapter: self.clone(), id }))
    }
}

struct Connection {
    adapter: Adapter,
    id: u64,
}

impl Connection {
    fn state(&self) -> MutexGuard<'_, State> {
        self.adapter.fabric.state()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.state().queue_pairs.remove(&self.id);
    }
}

impl Bulk for Connection {
    fn parameters(&self) -> ConnectionParameters {
        ConnectionParameters { id: self.id, opaque: [0; 3] }
    }

    fn connect(&mut self, peer: ConnectionParameters) -> std::io::Result<()> {
        let mut state = self.state();
        if state.fails("a failed bulk connect") {
            return Err(std::io::ErrorKind::HostUnreachable.into());
        }
        state.queue_pair(self.id).remote = Some(peer.id);
        Ok(())
    }

    fn adapter(&self) -> usize {
        self.adapter.number
    }

    fn register(
        &self,
        buffer: &Buffer,
        offset: usize,
        max_len: usize,
        access: Access,
    ) -> Option<Arc<dyn Registration>> {
        let run = buffer.run_at(offset).take(max_len);
        assert!(!run.is_empty(), "the engine registers no bytes");
        let mut state = self.state();
        if state.fails("a failed registration") {
            return None;
        }
        let key = state.next_number();
        state.pinned.insert(key, Pinned { memory: Block::of(run), access, adapter: self.adapter.number });
        Some(Arc::new(Pin { adapter: self.adapter.clone(), key, len: run.len() }))
    }

    fn has_room(&self) -> bool {
        let mut state = self.state();
        let queue_pair = state.queue_pair(self.id);
        queue_pair.posted.len() + queue_pair.finished.len() < queue_pair.depth
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Option<usize> {
        assert!(self.has_room(), "the engine posts work without room");
        let WorkRequest { direction, buffer, offset, max_len, remote } = work;
        let mut state = self.state();
        let run = buffer.run_at(offset).take(max_len.min(state.queue_pair(self.id).longest_transfer));
        let len = run.len();
        assert!(len > 0, "the engine posts work of no bytes");
        if state.fails("memory that cannot be posted") {
            return None;
        }
        let local = (len > BOUNCE_LEN).then(|| Block::of(run));
        let is_bounced_write = local.is_none() && direction == Direction::Write;
        let bounce_buffer = if is_bounced_write { run.to_vec() } else { Vec::new() };
        let due = state.now + state.rng.u64(1..6);
        state.queue_pair(self.id).posted.push_back(Work {
            direction,
            local,
            bounce_buffer,
            len,
            remote,
            due,
        });
        Some(len)
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        let done = std::mem::take(&mut self.state().queue_pair(self.id).finished);
        for bounced in done {
            finished(bounced[..].into());
        }
        self.state().queue_pair(self.id).error.clone().map_or(Ok(()), Err)
    }

    fn alert(&self) -> Option<BulkError> {
        None
    }

    fn arm(&self) {}

    fn count_second(&mut self) {
        let mut state = self.state();
        let queue_pair = state.queue_pair(self.id);
        queue_pair.idle_seconds = if queue_pair.posted.is_empty() { 0 } else { queue_pair.idle_seconds + 1 };
        if queue_pair.idle_seconds > PATIENCE_SECONDS {
            queue_pair.error = Some(BulkError::Broken("it has stalled".to_owned()));
        }
    }
}

struct Pin {
    adapter: Adapter,
    key: u32,
    len: usize,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.adapter.fabric.state().pinned.remove(&self.key);
    }
}

impl Registration for Pin {
    fn remote_memory(&self) -> RemoteMemory {
        RemoteMemory { address: 0, remote_key: self.key }
    }

    fn size(&self) -> usize {
        self.len
    }

    fn adapter(&self) -> usize {
        self.adapter.number
    }

    fn count_transfer(&self, _: Direction) {}
}
