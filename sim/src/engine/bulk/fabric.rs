//! The queue pairs of all adapters, and what becomes of the work that is posted on them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use rsfab::api::Direction;
use rsfab::simulation::{Alert, BulkError, Peer, RemoteMemory};

use crate::engine::coverage::reach;
use crate::engine::memory::Block;
use crate::engine::network::Tick;
use crate::engine::plan::{Pace, Plan, pick};

use super::pins::{Domain, Pins};

pub(super) struct Work {
    pub direction: Direction,
    /// It is `None` for work that is bounced.
    pub local: Option<Block>,
    pub bounce_buffer: Vec<u8>,
    pub len: usize,
    pub remote: RemoteMemory,
    /// It is carried out at this time, and then this becomes the time at which its completion comes.
    pub due: Tick,
    pub is_executed: bool,
}

#[derive(Default)]
pub(super) struct QueuePair {
    pub adapter: usize,
    pub domain: Domain,
    pub peer: Peer,
    pub depth: usize,
    pub longest_transfer: usize,
    /// Its work is carried out in any order, as on two rails.
    pub is_striped: bool,
    pub remote: Option<u64>,
    pub posted: VecDeque<Work>,
    /// Each entry has the bytes of a bounced read, or none.
    pub finished: VecDeque<Vec<u8>>,
    /// Its work is still carried out, but it hears nothing of that, and fails at this time.
    pub deaf_until: Option<Tick>,
    pub error: Option<BulkError>,
    pub last_used: Tick,
    /// It gets this at the next tick.
    pub next_alert: Option<Alert>,
    pub alert: Option<Alert>,
}

/// A write that was on the wire when its queue pair was destroyed.
struct Stray {
    from: u64,
    to: u64,
    work: Work,
}

pub(super) struct State {
    pub rng: Rng,
    pub now: Tick,
    pub queue_pairs: BTreeMap<u64, QueuePair>,
    pub pins: Pins,
    /// Each is an adapter, and a peer whose connection it must look at.
    pub alerts: Vec<(usize, Peer)>,
    strays: Vec<Stray>,
    fault_percent: u8,
    lost_acknowledgement_percent: u8,
    renewal_percent: u8,
    are_peers_honest: bool,
    last_number: u64,
    executed_work: u64,
}

impl State {
    pub(super) fn fails(&mut self, what: &'static str) -> bool {
        let fails = self.rng.u8(..100) < self.fault_percent;
        if fails {
            reach(what);
        }
        fails
    }

    /// No number is used twice.
    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn queue_pair(&mut self, id: u64) -> &mut QueuePair {
        self.queue_pairs.get_mut(&id).expect("a queue pair lasts as long as its connection")
    }

    pub(super) fn destroy(&mut self, id: u64) {
        let Some(QueuePair { remote: Some(to), posted, .. }) = self.queue_pairs.remove(&id) else { return };
        for mut work in
            posted.into_iter().filter(|work| work.direction == Direction::Write && !work.is_executed)
        {
            if let Some(local) = work.local.take() {
                work.bounce_buffer = local.read();
            }
            work.due = self.now + pick(&mut self.rng, &[1, 1, 10, 30]);
            self.strays.push(Stray { from: id, to, work });
        }
    }

    /// Carries out one piece of work that queue pair `from` has sent to `to`.
    fn execute(&mut self, from: u64, to: u64, work: &mut Work) -> Result<(), BulkError> {
        let other =
            self.queue_pairs.get(&to).filter(|other| other.remote == Some(from) && other.error.is_none());
        let domain = other.ok_or_else(|| BulkError::Broken("nobody answers".to_owned()))?.domain;
        let needed = work.direction.access();
        let Some(target) = self.pins.open(work.remote, work.len, needed, domain, self.are_peers_honest)
        else {
            reach("bulk work on withdrawn memory");
            // Not every adapter raises an event.
            let is_told = self.rng.bool();
            let other = self.queue_pair(to);
            other.error = Some(BulkError::Interrupted);
            other.next_alert = is_told.then_some(Alert::End).or(other.next_alert);
            return Err(BulkError::Interrupted);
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
        Ok(())
    }

    /// Does what is due for the work of one queue pair, which has been taken out of it meanwhile.
    fn advance_work(&mut self, id: u64, posted: &mut VecDeque<Work>) -> Result<(), BulkError> {
        let now = self.now;
        let &mut QueuePair { remote: Some(to), is_striped, error: None, .. } = self.queue_pair(id) else {
            return Ok(());
        };
        for work in posted.iter_mut().filter(|work| !work.is_executed) {
            if work.due > now && !is_striped {
                break;
            } else if work.due <= now {
                self.execute(id, to, work)?;
                work.is_executed = true;
                self.executed_work += 1;
                work.due = now + self.rng.u64(..3);
                if self.rng.u8(..100) < self.lost_acknowledgement_percent {
                    reach("a lost acknowledgement");
                    let until = now + self.rng.u64(..25);
                    self.queue_pair(id).deaf_until.get_or_insert(until);
                }
            }
        }
        let queue_pair = self.queue_pair(id);
        match queue_pair.deaf_until {
            Some(until) if until <= now => {
                return Err(BulkError::Broken("an acknowledgement was lost".to_owned()));
            }
            Some(_) => {}
            None => {
                while let Some(work) = posted.pop_front_if(|work| work.is_executed && work.due <= now) {
                    queue_pair.finished.push_back(work.bounce_buffer);
                }
            }
        }
        Ok(())
    }

    fn advance_queue_pair(&mut self, id: u64) {
        let mut posted = std::mem::take(&mut self.queue_pair(id).posted);
        let outcome = self.advance_work(id, &mut posted);
        let renewal = (self.rng.u8(..100) < self.renewal_percent).then(|| {
            reach("a renewal");
            pick(&mut self.rng, &[Alert::Drain, Alert::End])
        });
        let queue_pair = self.queue_pair(id);
        queue_pair.posted = posted;
        if let Err(error) = outcome {
            queue_pair.error = Some(error);
        }
        if let Some(alert) = queue_pair.next_alert.take().or(renewal)
            && queue_pair.alert != Some(Alert::End)
        {
            queue_pair.alert = Some(alert);
            let alert = (queue_pair.adapter, queue_pair.peer);
            self.alerts.push(alert);
        }
    }
}

/// All the adapters of a trial.
#[derive(Clone)]
pub(crate) struct Fabric(Arc<Mutex<State>>);

impl Fabric {
    pub(crate) fn new(plan: &Plan, rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng,
            now: 0,
            queue_pairs: BTreeMap::new(),
            pins: Pins::default(),
            alerts: Vec::new(),
            strays: Vec::new(),
            fault_percent: plan.bulk_fault_percent,
            lost_acknowledgement_percent: plan.lost_acknowledgement_percent,
            renewal_percent: plan.renewal_percent,
            are_peers_honest: plan.pace != Pace::Hostile,
            last_number: 0,
            executed_work: 0,
        })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        // Connections are dropped while a failed check unwinds.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn advance(&self) {
        let state = &mut *self.state();
        state.now += 1;
        for id in state.queue_pairs.keys().copied().collect::<Vec<u64>>() {
            state.advance_queue_pair(id);
        }
        let now = state.now;
        let due: Vec<Stray> = state.strays.extract_if(.., |stray| stray.work.due <= now).collect();
        for Stray { from, to, mut work } in due {
            if state.execute(from, to, &mut work).is_ok() {
                reach("a write that outlives its queue pair");
            }
        }
    }

    /// Returns how many reads and writes have been carried out.
    pub(crate) fn executed_work(&self) -> u64 {
        self.state().executed_work
    }

    /// Checks that no device works on memory that its application has back, and that none will from now on.
    pub(crate) fn assert_out_of_reach(&self, block: &Block) {
        let mut state = self.state();
        state.pins.note_returned(block);
        let mut posted = state.queue_pairs.values().flat_map(|queue_pair| &queue_pair.posted);
        let is_in_use = posted.any(|work| work.local.as_ref().is_some_and(|local| local.overlaps(block)));
        assert!(!is_in_use, "bulk work is still posted on memory that the application has back");
    }

    pub(crate) fn assert_unused(&self) {
        let state = self.state();
        assert!(state.queue_pairs.is_empty() && state.pins.has_only_kept(), "the bulk layer has leaked");
    }
}
