//! Work that waits for a counter to reach a threshold.

use std::collections::btree_map::OccupiedEntry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::completion::{Address, Counter, Flags};
use crate::endpoint::{Filter, Operation, Receive, Route, Ticket};
use crate::error::{Error, Failure, Fault, Result};

use super::State;

pub enum Action {
    Transmit {
        endpoint: usize,
        to: Address,
        operation: Operation,
        route: Route,
    },
    Receive {
        endpoint: usize,
        filter: Filter,
        receive: Receive,
        route: Route,
    },
    /// `rewinds` counts the changes that lower the counter. After one, a count that equals an earlier one may be news.
    Count {
        counter: Arc<Counter>,
        rewinds: Arc<AtomicU64>,
        failures: bool,
        adds: bool,
        value: u64,
    },
}

impl Action {
    fn endpoint(&self) -> Option<usize> {
        match self {
            Self::Transmit { endpoint, .. } | Self::Receive { endpoint, .. } => Some(*endpoint),
            Self::Count { .. } => None,
        }
    }
}

#[derive(Clone)]
pub struct Trigger {
    pub counter: Arc<Counter>,
    pub threshold: u64,
    pub counts_failures: bool,
    /// What the application cancels it by.
    pub handle: u64,
}

/// Work for one counter: by threshold, then in the order of submission.
type Queue = BTreeMap<(u64, u64), (Trigger, Action)>;

impl Trigger {
    fn is_due(&self) -> bool {
        let failures = if self.counts_failures { self.counter.failures() } else { 0 };
        self.counter.successes().saturating_add(failures) >= self.threshold
    }
}

#[derive(Default)]
pub struct Triggers {
    /// None is empty.
    queues: Vec<Queue>,
    serial: u64,
}

impl Triggers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Moves all that is due to the end of `ready`, by threshold and then in the order of submission.
    fn take_due(&mut self, ready: &mut VecDeque<Action>) {
        let is_due = |first: &OccupiedEntry<'_, _, (Trigger, Action)>| first.get().0.is_due();
        let mut due = Queue::new();
        for queue in &mut self.queues {
            due.extend(std::iter::from_fn(|| Some(queue.first_entry().filter(is_due)?.remove_entry())));
        }
        if !due.is_empty() {
            self.queues.retain(|queue| !queue.is_empty());
            ready.extend(due.into_values().map(|(_, action)| action));
        }
    }

    pub fn withdraw(&mut self, is_doomed: impl Fn(&Trigger, &Action) -> bool) -> Vec<Action> {
        let doomed = self
            .queues
            .iter_mut()
            .flat_map(|queue| queue.extract_if(.., |_, (trigger, action)| is_doomed(trigger, action)));
        let withdrawn = doomed.map(|(_, (_, action))| action).collect();
        self.queues.retain(|queue| !queue.is_empty());
        withdrawn
    }

    /// Drops the work of one context of a scalable endpoint. `direction` is [`Flags::SEND`] or [`Flags::RECEIVE`].
    pub fn forget_context(&mut self, index: usize, context_index: u8, direction: Flags) {
        self.withdraw(|_, action| match action {
            Action::Transmit { endpoint, route, .. } => {
                (*endpoint, route.context_index, Flags::SEND) == (index, context_index, direction)
            }
            Action::Receive { endpoint, route, .. } => {
                (*endpoint, route.context_index, Flags::RECEIVE) == (index, context_index, direction)
            }
            Action::Count { .. } => false,
        });
    }

    pub(super) fn forget_endpoint(&mut self, index: usize) {
        self.withdraw(|_, action| action.endpoint() == Some(index));
    }
}

impl State {
    pub fn defer(&mut self, trigger: Trigger, action: Action) -> Result<()> {
        if let Action::Transmit { endpoint, to, .. } = action {
            self.endpoints[endpoint].check_address(&self.resources, to)?;
        }
        let Triggers { queues, serial } = &mut self.triggers;
        let is_alike = |(other, _): &(Trigger, Action)| {
            Arc::ptr_eq(&other.counter, &trigger.counter) && other.counts_failures == trigger.counts_failures
        };
        let index = queues
            .iter()
            .position(|queue| queue.values().next().is_some_and(is_alike))
            .unwrap_or(queues.len());
        queues.resize_with(queues.len().max(index + 1), Queue::new);
        *serial += 1;
        queues[index].insert((trigger.threshold, *serial), (trigger, action));
        self.run_triggered();
        Ok(())
    }

    /// Starts an [`Action::Count`], with the work that is due before and after it.
    pub fn edit_counter(&mut self, edit: Action) -> Result<()> {
        // A send that completes as it is posted may have reached a threshold since the last poll.
        self.run_triggered();
        self.start(edit)?;
        self.run_triggered();
        Ok(())
    }

    /// True if anything was due. What has once been due runs, even if earlier work lowers its counter.
    #[cold]
    pub(super) fn run_triggered(&mut self) -> bool {
        let mut ready = VecDeque::new();
        self.triggers.take_due(&mut ready);
        let any = !ready.is_empty();
        while let Some(action) = ready.pop_front() {
            let failing = failing(&action);
            if let (Err(error), Some(failing)) = (self.start(action), failing) {
                self.fail(failing, &Failure::new(Fault::Unreachable, error.to_string()));
            }
            self.triggers.take_due(&mut ready);
        }
        any
    }

    /// Does it now. An operation's completion takes its route.
    pub fn start(&mut self, action: Action) -> Result<()> {
        let not_enabled = || Error::BadState("the endpoint is not enabled");
        match action {
            Action::Transmit { endpoint, to, operation, route } => self
                .endpoints
                .get_mut(endpoint)
                .ok_or_else(not_enabled)?
                .transmit_by(&mut self.resources, to, operation, route),
            Action::Receive { endpoint, filter, receive, route } => self
                .endpoints
                .get_mut(endpoint)
                .ok_or_else(not_enabled)?
                .receive_by(&mut self.resources, filter, receive, route),
            Action::Count { counter, rewinds, failures, adds, value } => {
                counter.change(failures, |old| {
                    let new = if adds { old.wrapping_add(value) } else { value };
                    if new < old {
                        rewinds.fetch_add(1, Relaxed);
                    }
                    new
                });
                Ok(())
            }
        }
    }

    /// Cancels the endpoint's triggered operations that have this context, with an error completion.
    pub fn cancel_triggered(&mut self, index: usize, context: u64) {
        let withdrawn = self
            .triggers
            .withdraw(|trigger, action| trigger.handle == context && action.endpoint() == Some(index));
        for failing in withdrawn.iter().filter_map(failing) {
            self.fail(failing, &Failure::new(Fault::Canceled, "cancelled"));
        }
    }

    fn fail(&mut self, (endpoint, ticket, route): (usize, Ticket, Route), failure: &Failure) {
        self.endpoints[endpoint].ledger.reports.fail_by(ticket, route, failure);
    }
}

/// What it takes to report that an action could not be started.
fn failing(action: &Action) -> Option<(usize, Ticket, Route)> {
    match action {
        Action::Transmit { endpoint, operation, route, .. } => {
            Some((*endpoint, operation.ticket, route.clone()))
        }
        Action::Receive { endpoint, receive, route, .. } => Some((
            *endpoint,
            Ticket { context: receive.context, flags: receive.flags | Flags::RECEIVE },
            route.clone(),
        )),
        Action::Count { .. } => None,
    }
}
