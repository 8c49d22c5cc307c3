//! All that a domain's lock covers.

use std::sync::Arc;

use slab::Slab;

use crate::completion::{Address, Counter};
use crate::endpoint::{Endpoint, Presence, Resources, Sharers};
use crate::error::Result;
use crate::progress::{CloseStep, Due, Handoff, HelperHandle, Progress};
use crate::transport::CloseMode;

use super::triggers::Triggers;

pub struct State {
    pub endpoints: Slab<Endpoint>,
    pub resources: Resources,
    pub triggers: Triggers,
    handoff: Handoff,
}

impl State {
    pub(super) fn new(watch: Arc<HelperHandle>, automatic_progress: bool) -> Self {
        Self {
            endpoints: Slab::new(),
            resources: Resources::default(),
            triggers: Triggers::default(),
            handoff: Handoff::new(watch, automatic_progress),
        }
    }

    pub fn remove_address(&mut self, address_vector: usize, address: Address) -> Result<()> {
        let addresses = &mut self.resources.address_vectors[address_vector];
        let key = addresses.remove(address)?.key();
        let gone = addresses.find(key).is_none().then_some(key);
        for (_, endpoint) in
            self.endpoints.iter_mut().filter(|(_, user)| user.ledger.address_vector == Some(address_vector))
        {
            endpoint.forget_address(address, gone);
        }
        Ok(())
    }

    pub fn count_writes(&mut self, key: u64, counter: Arc<Counter>) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.withdraw_region(key));
        self.resources.regions.attach(key, counter);
    }

    pub fn sharers(&mut self, index: usize) -> Sharers<'_> {
        Sharers { endpoints: &mut self.endpoints, resources: &mut self.resources, index }
    }

    pub fn remove_region(&mut self, key: u64) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.withdraw_region(key));
        self.resources.regions.remove(key);
    }

    /// Lets go of the application's memory in every endpoint.
    pub(super) fn begin_exit(&mut self) {
        for (index, endpoint) in &mut self.endpoints {
            self.triggers.forget_endpoint(index);
            endpoint.begin_close();
        }
    }

    pub(super) fn continue_exit(&mut self, is_overdue: bool) -> CloseStep {
        self.service();
        let mut all = CloseStep { has_worked: self.progress(), ..CloseStep::DONE };
        for (_, endpoint) in &mut self.endpoints {
            let CloseStep { is_done, delivered, .. } = endpoint.continue_close(CloseMode::Silent, is_overdue);
            all.is_done &= is_done;
            all.delivered = all.delivered.wrapping_add(delivered);
        }
        all
    }

    /// The application's poll. True if anything happened.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        self.begin_poll();
        self.progress()
    }
}

impl Progress for State {
    #[inline(always)]
    fn handoff(&mut self) -> &mut Handoff {
        &mut self.handoff
    }

    #[inline(always)]
    fn progress(&mut self) -> bool {
        let mut any = false;
        for (_, endpoint) in &mut self.endpoints {
            any |= endpoint.progress(&mut self.resources);
        }
        any | (!self.triggers.is_empty() && self.run_triggered())
    }

    fn upkeep(&mut self, Due { elapsed, review }: Due) {
        for (_, endpoint) in &mut self.endpoints {
            endpoint.service(&mut self.resources, elapsed);
            if review {
                endpoint.review(&mut self.resources);
                endpoint.admit_unattended(&self.resources, self.handoff.has_automatic_progress());
            }
        }
    }

    fn arm(&mut self) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.arm(&mut self.resources));
    }

    fn disarm(&mut self) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.disarm());
    }

    fn has_stopped_senders(&self) -> bool {
        self.endpoints.iter().any(|(_, endpoint)| endpoint.has_stopped_senders())
    }

    fn note_presence(&mut self) {
        for (_, endpoint) in &mut self.endpoints {
            endpoint.note_presence(&mut self.resources, Presence::Poll);
        }
    }
}
