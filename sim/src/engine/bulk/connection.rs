//! The engine's view of the fabric: an adapter for each transport, and the [`Bulk`] connections that it opens.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};

use rsfab::api::{Access, Buffer, Direction, Span};
use rsfab::simulation::{
    Alert, BOUNCE_LEN, Bulk, BulkError, Opened, Part, Peer, RegionScope, Registration, RemoteMemory, Run,
    Usage, WorkRequest,
};

use crate::engine::coverage::reach;
use crate::engine::memory::Block;
use crate::engine::network::Tick;
use crate::engine::plan::{one_in, pick};

use super::fabric::{Fabric, QueuePair, State, Work};
use super::pins::{Domain, Life};

/// A connection can be evicted once it has not been used for so long.
const IDLE_TICKS: Tick = 5;

/// How an adapter registers memory. It goes by addresses and draws no random number, since the general path looks for
/// registrations more often than the fast one.
#[derive(Clone, Copy)]
struct Habits {
    chunk_len: usize,
    keeps_registrations: bool,
}

impl Habits {
    /// Returns one of `count` numbers, which is the same whenever it is asked for this memory.
    fn lot(block: &Block, count: usize) -> usize {
        fastrand::Rng::with_seed(block.start() as u64).usize(..count)
    }

    fn may_keep(self, buffer: &Buffer) -> bool {
        self.keeps_registrations && !buffer.is_owned() && Self::lot(&Block::of(buffer.run_at(0)), 4) != 0
    }

    fn chunk(self, part: Part<'_>) -> Block {
        assert!(part.offset < part.end, "the engine registers no bytes");
        let most = (part.end - part.offset).min(self.chunk_len - part.offset % self.chunk_len);
        Block::of(part.buffer.run_at(part.offset).take(most))
    }

    /// No byte is lent twice in a trial, so it pretends that most chunks have been used before.
    fn is_registered(self, part: Part<'_>) -> bool {
        self.may_keep(part.buffer) && Self::lot(&self.chunk(part), 7) > 1
    }
}

/// The device of one transport, which has two rails.
pub(crate) struct Adapter {
    fabric: Fabric,
    number: usize,
    habits: Habits,
    connection_limit: usize,
    /// The routes to these peers are being checked until then.
    checks: BTreeMap<Peer, Tick>,
}

impl Adapter {
    pub(crate) fn new(fabric: &Fabric) -> Self {
        let state = &mut *fabric.state();
        let habits = Habits {
            chunk_len: pick(&mut state.rng, &[700, 10_000, 30_000, usize::MAX]),
            keeps_registrations: !one_in(&mut state.rng, 4),
        };
        Self {
            fabric: fabric.clone(),
            number: state.next_number() as usize,
            habits,
            connection_limit: pick(&mut state.rng, &[1, 2, 64, 64]),
            checks: BTreeMap::new(),
        }
    }

    pub(crate) fn may_keep(&self, buffer: &Buffer) -> bool {
        self.habits.may_keep(buffer)
    }

    pub(crate) fn open(&mut self, peer: Peer) -> Opened {
        let state = &mut *self.fabric.state();
        let checked_at =
            self.checks.entry(peer).or_insert_with(|| state.now + pick(&mut state.rng, &[0, 0, 3]));
        if *checked_at > state.now {
            reach("a connection that opens later");
            return Opened::Later;
        }
        self.checks.remove(&peer);
        if state.fails("no bulk connection") || !self.make_room(state) {
            return Opened::Refused;
        }
        let id = state.next_number();
        let domain = 2 * self.number + state.rng.usize(..2);
        let queue_pair = QueuePair {
            adapter: self.number,
            domain,
            peer,
            depth: pick(&mut state.rng, &[1, 4, 64, 64]),
            longest_transfer: pick(&mut state.rng, &[20_000, usize::MAX]),
            is_striped: state.rng.bool(),
            last_used: state.now,
            ..QueuePair::default()
        };
        state.queue_pairs.insert(id, queue_pair);
        Opened::Ready(Box::new(Connection { fabric: self.fabric.clone(), habits: self.habits, id, domain }))
    }

    /// Evicts a connection if that is needed. Returns false if none is idle.
    fn make_room(&self, state: &mut State) -> bool {
        let is_live =
            |pair: &&mut QueuePair| pair.adapter == self.number && pair.next_alert.or(pair.alert).is_none();
        let live: Vec<&mut QueuePair> = state.queue_pairs.values_mut().filter(is_live).collect();
        if live.len() < self.connection_limit {
            return true;
        }
        let idle =
            live.into_iter().find(|pair| pair.posted.is_empty() && pair.last_used + IDLE_TICKS < state.now);
        let Some(idle) = idle else { return false };
        reach("an eviction");
        idle.next_alert = Some(Alert::Drain);
        true
    }

    pub(crate) fn next_alert(&self) -> Option<Peer> {
        let alerts = &mut self.fabric.state().alerts;
        let position = alerts.iter().position(|&(adapter, _)| adapter == self.number)?;
        Some(alerts.remove(position).1)
    }
}

struct Connection {
    fabric: Fabric,
    habits: Habits,
    id: u64,
    domain: Domain,
}

impl Connection {
    fn state(&self) -> MutexGuard<'_, State> {
        self.fabric.state()
    }

    fn pin(&self, memory: Block, usage: Usage, life: Life) -> Registration {
        let len = memory.len();
        let key = self.state().pins.insert(memory, usage, self.domain, life);
        let pin: Arc<dyn Any + Send + Sync> = Arc::new(Pin { fabric: self.fabric.clone(), key });
        Registration {
            remote: RemoteMemory { address: 0, remote_key: key },
            len,
            is_on_device: false,
            pins: [pin].into_iter().collect(),
        }
    }

    fn pin_anew(&self, buffer: &Buffer, memory: Block, usage: Usage) -> Option<Registration> {
        let life = if self.habits.may_keep(buffer) { Life::Kept } else { Life::SingleUse };
        let fails = self.state().fails("a failed registration");
        (!fails).then(|| self.pin(memory, usage, life))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.state().destroy(self.id);
    }
}

impl Bulk for Connection {
    fn parameters(&self) -> Vec<u8> {
        self.id.to_le_bytes().to_vec()
    }

    fn connect(&mut self, parameters: Span<'_>) -> Result<(), BulkError> {
        let mut state = self.state();
        if state.fails("a failed bulk connect") {
            return Err(BulkError::Broken("there is no route".to_owned()));
        }
        state.queue_pair(self.id).remote = Some(parameters.word(0));
        Ok(())
    }

    fn begin_batch(&mut self) {}

    fn find(&self, part: Part<'_>) -> Option<Registration> {
        self.habits.is_registered(part).then(|| self.pin(self.habits.chunk(part), part.usage, Life::Kept))
    }

    fn register(&self, part: Part<'_>, may_pin_once: bool) -> Option<Registration> {
        let is_allowed = may_pin_once || self.habits.may_keep(part.buffer);
        is_allowed.then(|| self.pin_anew(part.buffer, self.habits.chunk(part), part.usage))?
    }

    fn register_region(&self, memory: &Buffer, scope: u64, access: Access) -> Option<Registration> {
        self.pin_anew(memory, Block::of(memory.run_at(0)), Usage::Region { scope, access })
    }

    fn new_region_scope(&self) -> Box<dyn RegionScope> {
        Box::new(Scope { fabric: self.fabric.clone(), id: self.state().next_number() })
    }

    fn domains(&self) -> [usize; 2] {
        [self.domain, 0]
    }

    // Such work waits for a poll.
    fn uses_processor(&self, _: RemoteMemory) -> bool {
        self.id.is_multiple_of(3)
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Result<Option<usize>, BulkError> {
        let WorkRequest { direction, local: Run::Host(bytes), registration, remote } = work else {
            unreachable!("the simulator has no device memory")
        };
        assert!(!bytes.is_empty(), "the engine posts work of no bytes");
        let state = &mut *self.state();
        let queue_pair = state.queue_pair(self.id);
        if queue_pair.posted.len() + queue_pair.finished.len() == queue_pair.depth {
            return Ok(None);
        }
        let bytes = bytes.take(if registration.is_some() { queue_pair.longest_transfer } else { BOUNCE_LEN });
        if one_in(&mut state.rng, 20) && state.fails("work that cannot be posted") {
            return Err(BulkError::Unusable);
        }
        let local = registration.map(|registration| {
            let memory = Block::of(bytes);
            let is_covered = state.pins.covers(registration.remote.remote_key, &memory, self.domain);
            assert!(
                is_covered,
                "the engine posts work with the registration of other memory, or of another rail"
            );
            memory
        });
        let is_bounced_write = local.is_none() && direction == Direction::Write;
        let bounce_buffer = if is_bounced_write { bytes.to_vec() } else { Vec::new() };
        let (now, len) = (state.now, bytes.len());
        let due = now + state.rng.u64(1..6);
        let queue_pair = state.queue_pair(self.id);
        queue_pair.posted.push_back(Work {
            direction,
            local,
            bounce_buffer,
            len,
            remote,
            due,
            is_executed: false,
        });
        queue_pair.last_used = now;
        Ok(Some(len))
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        let done = std::mem::take(&mut self.state().queue_pair(self.id).finished);
        for bounced in done {
            finished(bounced[..].into());
        }
        self.state().queue_pair(self.id).error.clone().map_or(Ok(()), Err)
    }

    fn alert(&self) -> Option<Alert> {
        self.state().queue_pair(self.id).alert
    }

    fn arm(&self) {}

    fn count_second(&mut self) {
        let mut state = self.state();
        let queue_pair = state.queue_pair(self.id);
        if queue_pair.error.is_some() && queue_pair.posted.is_empty() {
            queue_pair.alert = Some(Alert::End);
        }
    }

    fn note_peer_draining(&self) {}

    fn expect_unseen_use(&self) {}

    fn count_served(&self, _: Direction, _: usize, _: bool) {}

    fn count_frame(&self) {}
}

struct Pin {
    fabric: Fabric,
    key: u64,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.fabric.state().pins.release(self.key);
    }
}

struct Scope {
    fabric: Fabric,
    id: u64,
}

impl RegionScope for Scope {
    fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.fabric.state().pins.forget_scope(self.id);
    }
}
