//! The bulk layer of the verbs path: RDMA on an RC queue pair for each rail.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::memory::{self, Checked};
use crate::stat::DeviceMeans;
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::sys::verbs::{self, Costs, QueueError};

use super::interface::{
    Access, Alert, BOUNCE_LEN, Bulk, BulkError, Direction, Part, RegionScope, Registration, Usage,
    WorkRequest,
};
use super::pinning::{self, KeptScope};
use super::rails::{self, Rails};
use super::route::MOST_ROUTES;
use super::status::Status;

/// Longer work is cut, so that a transfer can resume from near where it stopped, and a slow one shows its progress.
const LONGEST_WORK: usize = 1 << 20;
const _: () = assert!(BOUNCE_LEN == verbs::BOUNCE_LEN);

/// A connection with one peer.
pub(crate) struct Rdma {
    rails: Rails,
    longest_work: usize,
    /// It is random, and settles whose order of the rails counts.
    precedence: u64,
    /// For each piece of work that has yet to be reported, this has the number of rails that it is on.
    posted: VecDeque<usize>,
    status: Arc<Status>,
    checked: Checked,
}

impl Rdma {
    /// No port may be given more than `longest_transfer` bytes in one work request.
    pub(super) fn new(rails: Rails, longest_transfer: usize, status: Arc<Status>) -> Self {
        Self {
            rails,
            longest_work: longest_transfer.min(LONGEST_WORK),
            precedence: fastrand::u64(..),
            posted: VecDeque::new(),
            status,
            checked: Checked::default(),
        }
    }

    fn costs(&self) -> &Costs {
        &self.rails[0].queue.adapter().costs
    }

    fn post_on_rail(&mut self, index: usize, work: &WorkRequest<'_>) -> Result<(), BulkError> {
        let request = verbs::RdmaRequest {
            direction: match work.direction {
                Direction::Read => verbs::Direction::Read,
                Direction::Write => verbs::Direction::Write,
            },
            local: work.local,
            pin: work.registration.map(|registration| pinning::pin_on_rail(registration, index)),
            address: work.remote.address,
            remote_key: pinning::key_on_rail(work.remote, index),
        };
        self.rails[index].queue.post(request).map_err(blame)
    }
}

fn blame(error: QueueError) -> BulkError {
    if error.is_withdrawal() { BulkError::Interrupted } else { BulkError::Broken(error.to_string()) }
}

impl Bulk for Rdma {
    fn parameters(&self) -> Vec<u8> {
        rails::describe(&self.rails, self.precedence)
    }

    fn connect(&mut self, parameters: Span<'_>) -> Result<(), BulkError> {
        rails::connect(&mut self.rails, self.precedence, parameters)?;
        for (index, is_gone) in self.status.is_queue_gone.iter().enumerate() {
            is_gone.set(!self.rails.iter().any(|rail| rail.index == index));
        }
        Ok(())
    }

    fn begin_batch(&mut self) {
        self.checked = Checked::default();
    }

    fn find(&self, part: Part<'_>) -> Option<Registration> {
        pinning::find(&self.rails, &self.checked, part)
    }

    fn register(&self, part: Part<'_>, may_pin_once: bool) -> Option<Registration> {
        pinning::register(&self.rails, &self.checked, part, pinning::chunk_len(part), may_pin_once)
    }

    fn register_region(&self, memory: &Buffer, scope: u64, access: Access) -> Option<Registration> {
        let part =
            Part { buffer: memory, offset: 0, end: memory.len(), usage: Usage::Region { scope, access } };
        let may_pin_once = true;
        pinning::register(&self.rails, &self.checked, part, usize::MAX, may_pin_once)
    }

    fn new_region_scope(&self) -> Box<dyn RegionScope> {
        Box::new(KeptScope::new())
    }

    fn domains(&self) -> [usize; MOST_ROUTES] {
        std::array::from_fn(|index| {
            self.rails.get(index).map_or(0, |rail| Arc::as_ptr(rail.queue.adapter()).addr())
        })
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Result<Option<usize>, BulkError> {
        let is_bounced = work.registration.is_none();
        if is_bounced {
            let prepared = memory::with_room(verbs::BOUNCE_BYTES, || self.rails[0].queue.prepare_bouncing());
            prepared.inspect_err(pinning::explain).map_err(|_| BulkError::Unusable)?;
        }
        let local = work.local.take(if is_bounced { BOUNCE_LEN } else { self.longest_work });
        let used = rails::for_len(&self.rails, local.len());
        if !used.iter().all(|rail| rail.queue.has_room(is_bounced)) {
            return Ok(None);
        }
        self.posted.push_back(used.len());
        if let [first, second] = used {
            let share = rails::first_share(local.len(), [first.gigabits, second.gigabits]);
            self.post_on_rail(0, &WorkRequest { local: local.take(share), ..work })?;
            let remote = work.remote.skip(share as u64);
            self.post_on_rail(1, &WorkRequest { local: local.skip(share), remote, ..work })?;
        } else {
            self.post_on_rail(0, &WorkRequest { local, ..work })?;
        }
        if work.registration.is_some_and(|registration| registration.is_on_device) {
            DeviceMeans::Rdma.count(local.len());
        }
        self.status.was_used.set(true);
        self.status.has_work.set(true);
        Ok(Some(local.len()))
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        let outcome = self.rails.iter_mut().try_for_each(|rail| rail.queue.poll());
        while let Some(count) = self
            .posted
            .pop_front_if(|count| self.rails[..*count].iter().all(|rail| rail.queue.has_finished()))
        {
            for rail in &mut self.rails[1..count] {
                rail.queue.take_finished();
            }
            self.status.has_finished_work.set(true);
            finished(self.rails[0].queue.take_finished());
        }
        self.status.has_work.set(!self.posted.is_empty());
        outcome.map_err(blame)
    }

    fn alert(&self) -> Option<Alert> {
        self.status.alert()
    }

    fn arm(&self) {
        for rail in &self.rails {
            rail.queue.arm();
        }
    }

    fn count_second(&mut self) {
        for rail in &mut self.rails {
            rail.queue.count_second();
            if rail.queue.has_stopped_while_idle() {
                self.status.must_end.set(true);
            }
        }
    }

    fn note_peer_draining(&self) {
        self.status.must_drain.set(true);
    }

    fn expect_unseen_use(&self) {
        self.status.has_unseen_use.set(true);
    }

    fn count_served(&self, peers_direction: Direction, len: usize, is_on_device: bool) {
        if is_on_device {
            DeviceMeans::Rdma.count(len);
        }
        self.status.was_used.set(true);
        match peers_direction {
            Direction::Read => self.costs().rdma_sent_bytes.add(len),
            Direction::Write => self.costs().rdma_received_bytes.add(len),
        }
    }

    fn count_frame(&self) {
        self.status.was_used.set(true);
        self.costs().rdma_frames.add(1);
    }
}
