//! All that a domain's lock covers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::completion::{Address, Counter};
use crate::endpoint::{Endpoint, Resources, Sharers};
use crate::error::Result;
use crate::helper::{Attended, TICK, Watch};
use crate::sys::signal::Signal;

use super::triggers::Triggers;

const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// How long the helper keeps the lock at a time, and so how long a returning application can wait for it.
const HELPER_SLICE: Duration = Duration::from_micros(200);
/// How long the helper polls after work, since more is likely and a wake-up costs the peer a system call.
const HELPER_LINGER: Duration = Duration::from_micros(10);

pub struct State {
    pub endpoints: Slab<Endpoint>,
    pub resources: Resources,
    pub triggers: Triggers,
    watch: Arc<Watch>,
    /// Those that threads may be asleep on.
    signals: Vec<Arc<Signal>>,
    automatic_progress: bool,
    last_tick: Instant,
    since_review: Duration,
}

impl State {
    pub(super) fn new(watch: Arc<Watch>, automatic_progress: bool) -> Self {
        Self {
            endpoints: Slab::new(),
            resources: Resources::default(),
            triggers: Triggers::default(),
            watch,
            signals: Vec::new(),
            automatic_progress,
            last_tick: Instant::now(),
            since_review: Duration::ZERO,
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

    /// Changes a counter's count of successes, or of failures.
    pub fn change_counter(&mut self, counter: &Counter, failures: bool, change: impl FnOnce(u64) -> u64) {
        counter.change(failures, change);
        self.run_triggered();
    }

    /// The application's poll. True if anything happened.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        if self.watch.is_nudged() {
            self.answer_nudge();
        }
        self.progress()
    }

    #[inline(always)]
    pub(super) fn progress(&mut self) -> bool {
        let mut any = false;
        for (_, endpoint) in &mut self.endpoints {
            any |= endpoint.progress(&mut self.resources);
        }
        any | (!self.triggers.is_empty() && self.run_triggered())
    }

    #[cold]
    fn answer_nudge(&mut self) {
        self.watch.set_nudged(false);
        self.service();
        if self.has_sleepers() {
            self.doze();
            return;
        }
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.rouse());
        if self.automatic_progress {
            self.watch.hurry();
        }
    }

    pub(super) fn service(&mut self) {
        let now = Instant::now();
        // A longer gap means that this process was stopped, most likely with its whole job. Peers are not blamed.
        let elapsed = (now - self.last_tick >= TICK / 2).then(|| (now - self.last_tick).min(3 * TICK));
        if let Some(elapsed) = elapsed {
            self.last_tick = now;
            self.since_review += elapsed;
        }
        let review = self.since_review >= REVIEW_PERIOD;
        if review {
            self.since_review = Duration::ZERO;
        }
        for (_, endpoint) in &mut self.endpoints {
            endpoint.service(&mut self.resources, elapsed);
            if review {
                endpoint.review(&mut self.resources);
            }
        }
    }

    fn has_sleepers(&mut self) -> bool {
        self.signals.retain(|signal| signal.is_armed());
        !self.signals.is_empty()
    }

    /// Hands progress to the helper. False if something happened meanwhile, and the hand-over may be incomplete.
    fn doze(&mut self) -> bool {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.doze(&mut self.resources));
        !self.progress()
    }

    pub(super) fn prepare_sleep(&mut self, signal: &Arc<Signal>) -> bool {
        if !self.signals.iter().any(|known| Arc::ptr_eq(known, signal)) {
            self.signals.push(signal.clone());
        }
        if self.watch.is_nudged() {
            self.service();
        }
        self.watch.set_nudged(true);
        self.doze()
    }

    /// The helper's turn.
    pub(super) fn attend(&mut self, away: bool) -> Attended {
        self.service();
        let start = Instant::now();
        let mut last_work = None;
        loop {
            let worked = self.progress();
            if !away && !self.has_sleepers() {
                return Attended::Done;
            }
            let now = Instant::now();
            if now - start >= HELPER_SLICE {
                return Attended::More;
            } else if worked {
                last_work = Some(now);
            } else if last_work.is_none_or(|last| now - last >= HELPER_LINGER) && self.doze() {
                return Attended::Done;
            }
        }
    }
}
