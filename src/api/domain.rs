//! What endpoints share, spread over the shards that let threads work side by side.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use crate::completion::Counter;
use crate::error::Result;
use crate::memory;
use crate::protocol::{Engine, ProgressModel, RegionOptions};
use crate::settings::Settings;
use crate::sys::locked;

use super::shard::Shard;
use super::state::State;
use super::triggers::{CounterUpdate, Trigger, TriggerKind, Work};

/// Each shard has descriptors and pools of its own, and a set of them must fit a word.
const MOST_SHARDS: usize = 64;

/// What is fixed when a [`Domain`] is opened.
#[derive(Clone, Copy, Debug)]
pub struct DomainOptions {
    pub model: ProgressModel,
    /// Endpoints with queues of their own get shards of their own, as far as the process has cores.
    pub may_spread: bool,
}

/// Address vectors, regions and endpoints. Any thread may make any call at any time.
///
/// The endpoints live in *shards*, each an engine with a lock and a transport. Most domains have one. Every shard has a
/// copy of the address vectors and the regions, so that no data call needs a second lock.
pub struct Domain {
    shards: Box<[OnceLock<Arc<Shard>>]>,
    shard_count: AtomicUsize,
    /// Whoever adds a shard, changes what they all have a copy of, or settles where a queue lives holds this first.
    layout: Mutex<Layout>,
}

#[derive(Default)]
pub(super) struct Layout {
    /// Shared receives live in the first shard, and any later endpoint may be bound to them.
    pub has_shared_receives: bool,
}

impl Domain {
    pub fn open(settings: Arc<Settings>, options: DomainOptions) -> Result<Arc<Self>> {
        memory::set_cache_limit(settings.verbs.cache_limit);
        // A range of ports has been sized for one to a domain.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let most = if options.may_spread && settings.ports.is_none() { cores.min(MOST_SHARDS) } else { 1 };
        let first = Shard::open(settings, options.model, 0, Engine::default())?;
        let shards = std::iter::once(first.into()).chain((1..most).map(|_| OnceLock::new())).collect();
        Ok(Arc::new(Self { shards, shard_count: 1.into(), layout: Mutex::default() }))
    }

    /// Returns false in a forked child, which must leave the domain as it is.
    pub fn is_in_own_process(&self) -> bool {
        self.first().is_in_own_process()
    }

    pub(super) fn first(&self) -> &Arc<Shard> {
        self.shard(0)
    }

    pub(super) fn shard(&self, number: usize) -> &Arc<Shard> {
        self.shards[number].get().expect("a shard is there before it is counted")
    }

    pub(super) fn shard_count(&self) -> usize {
        self.shard_count.load(Acquire)
    }

    pub fn has_one_shard(&self) -> bool {
        self.shard_count() == 1
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = &Arc<Shard>> {
        (0..self.shard_count()).map(|number| self.shard(number))
    }

    pub(super) fn may_spread(&self) -> bool {
        self.shards.len() > 1
    }

    pub(super) fn layout(&self) -> Result<MutexGuard<'_, Layout>> {
        // A forked child may have inherited the mutex held.
        self.first().check_process()?;
        Ok(locked(&self.layout))
    }

    /// Keeps all later endpoints in the first shard, where shared receives live.
    pub fn expect_shared_receives(&self) -> Result<()> {
        self.layout()?.has_shared_receives = true;
        Ok(())
    }

    /// Whether the shard of a new endpoint depends on the queues that it will be bound to.
    pub fn places_by_queues(&self) -> Result<bool> {
        let layout = self.layout()?;
        let has_endpoints = self.shards().any(|shard| shard.members.load(Relaxed) > 0);
        Ok(self.may_spread() && !layout.has_shared_receives && has_endpoints)
    }

    /// Returns the shard with the fewest endpoints, which is a new one if none is empty and there may be more.
    pub(super) fn emptiest_shard(&self, layout: &Layout) -> Result<&Arc<Shard>> {
        if layout.has_shared_receives {
            return Ok(self.first());
        }
        let emptiest = self.shards().min_by_key(|shard| shard.members.load(Relaxed)).unwrap_or(self.first());
        let number = self.shard_count();
        if number == self.shards.len() || emptiest.members.load(Relaxed) == 0 {
            return Ok(emptiest);
        }
        let shard = self.first().open_sibling(number)?;
        let shard = self.shards[number].get_or_init(|| shard);
        self.shard_count.store(number + 1, Release);
        Ok(shard)
    }

    /// Makes the same change in every shard. They all give the same outcome, which is returned.
    pub(super) fn change_all<R>(&self, mut change: impl FnMut(&mut State) -> R) -> Result<R> {
        let _layout = self.layout()?;
        let outcome = self.first().control(&mut change)?;
        for shard in self.shards().skip(1) {
            shard.control(&mut change)?;
        }
        Ok(outcome)
    }

    /// Lets peers reach a region by `key`.
    pub fn register(&self, key: u64, options: RegionOptions) -> Result<()> {
        self.change_all(|state| state.engine.register(key, options.lend_again()))?
    }

    /// When this returns, no peer touches the region any more.
    pub fn deregister(&self, key: u64) -> Result<()> {
        let mut is_revoking = false;
        self.change_all(|state| {
            state.engine.deregister(key);
            is_revoking |= state.engine.is_revoking();
        })?;
        self.shards().filter(|_| is_revoking).try_for_each(|shard| shard.await_revocations())
    }

    /// Has each write to a region counted. The counter's poller must [admit all](super::Poller::admit_all).
    pub fn bind_region_counter(&self, key: u64, counter: &Arc<Counter>) -> Result<()> {
        self.change_all(|state| state.engine.bind_region_counter(key, counter.clone()))
    }

    /// The same goes for the counter that this changes.
    pub fn update_counter_when(&self, trigger: Trigger, update: CounterUpdate) -> Result<()> {
        self.first().enter(|state| {
            state.triggers.add(trigger, Work::Count(update), &mut state.engine);
            Ok(())
        })
    }

    /// Drops the waiting work that `is_chosen`. Returns false if there was none.
    fn withdraw_work(&self, is_chosen: impl Fn(&Trigger) -> bool) -> Result<bool> {
        self.shards().try_fold(false, |has_found, shard| {
            let withdrawn =
                shard.control(|state| state.triggers.withdraw(|trigger, _| is_chosen(trigger)))?;
            Ok(has_found || !withdrawn.is_empty())
        })
    }

    /// Drops the waiting work that has this id. Returns false if there was none.
    pub fn cancel_work(&self, id: u64) -> Result<bool> {
        self.withdraw_work(|trigger| trigger.id == id)
    }

    /// Drops the deferred work that waits for `counter`, or with `None` all of it.
    pub fn flush_work(&self, counter: Option<&Arc<Counter>>) -> Result<()> {
        let is_flushed = |trigger: &Trigger| {
            trigger.kind == TriggerKind::DeferredWork
                && counter.is_none_or(|only| Arc::ptr_eq(only, &trigger.counter))
        };
        self.withdraw_work(is_flushed).map(drop)
    }

    /// Drops all work that waits for a counter which is being closed.
    pub fn forget_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        self.withdraw_work(|trigger| Arc::ptr_eq(&trigger.counter, counter)).map(drop)
    }

    /// Delivers what closed connections have left behind. All endpoints must be closed first.
    pub fn close(&self) -> Result<()> {
        for shard in self.shards() {
            for hub in shard.control(|state| std::mem::take(&mut state.hubs))? {
                shard.close_endpoint(hub.handle)?;
            }
        }
        Ok(())
    }
}
