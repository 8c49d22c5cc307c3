//! Work that waits for a counter to reach a threshold.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::completion::{Address, Counter, Flags, Outcome};
use crate::error::{Failure, Fault};
use crate::protocol::{
    CompletionInfo, ContextIndex, EndpointHandle, Engine, Filter, Receive, Redirect, Request, Side,
};
use crate::transport::SystemTransport;

/// When some work is due.
#[derive(Clone)]
pub struct Trigger {
    pub counter: Arc<Counter>,
    pub threshold: u64,
    pub kind: TriggerKind,
    /// The application cancels the work by this.
    pub id: u64,
}

/// The two ways in which libfabric lets work wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TriggerKind {
    /// An operation with `FI_TRIGGER`, for which only successes count.
    Operation,
    /// Work in the domain's queue, for which failures count too.
    DeferredWork,
}

impl Trigger {
    fn is_due(&self) -> bool {
        let failures = if self.kind == TriggerKind::DeferredWork { self.counter.failures() } else { 0 };
        self.counter.successes().saturating_add(failures) >= self.threshold
    }
}

/// An operation that has yet to be posted.
#[derive(Debug)]
pub enum Transfer {
    Transmit { to: Address, request: Request },
    Receive { filter: Filter, receive: Receive },
}

impl Transfer {
    pub fn flags_mut(&mut self) -> &mut Flags {
        match self {
            Self::Transmit { request, .. } => &mut request.completion.flags,
            Self::Receive { receive, .. } => &mut receive.flags,
        }
    }

    /// Returns the application's word for the operation.
    pub fn context(&self) -> u64 {
        self.completion().context
    }

    fn completion(&self) -> CompletionInfo {
        match self {
            Self::Transmit { request, .. } => request.completion,
            Self::Receive { receive, .. } => {
                CompletionInfo { context: receive.context, flags: receive.flags | Flags::RECEIVE }
            }
        }
    }

    fn side(&self) -> Side {
        if matches!(self, Self::Transmit { .. }) { Side::Transmit } else { Side::Receive }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum CounterChange {
    Add(u64),
    Set(u64),
}

/// A change that the application makes to a counter.
pub struct CounterUpdate {
    pub counter: Arc<Counter>,
    /// It changes the count of these.
    pub outcome: Outcome,
    pub change: CounterChange,
}

impl CounterUpdate {
    pub(super) fn apply(&self) {
        self.counter.update(self.outcome, |count| match self.change {
            CounterChange::Add(more) => count.wrapping_add(more),
            CounterChange::Set(value) => value,
        });
    }
}

pub(super) enum Work {
    Transfer { endpoint: EndpointHandle, transfer: Transfer, redirect: Redirect },
    Count(CounterUpdate),
}

impl Work {
    fn is_for(&self, handle: EndpointHandle) -> bool {
        matches!(self, Self::Transfer { endpoint, .. } if *endpoint == handle)
    }

    fn is_for_context(
        &self,
        handle: EndpointHandle,
        context_index: ContextIndex,
        side: Option<Side>,
    ) -> bool {
        matches!(self, Self::Transfer { endpoint, transfer, redirect } if *endpoint == handle
            && redirect.context_index == context_index
            && side.is_none_or(|side| transfer.side() == side))
    }

    fn cancel(self, engine: &mut Engine<SystemTransport>) {
        if let Self::Transfer { endpoint, transfer, redirect } = self
            && let Some(mut endpoint) = engine.endpoint(endpoint)
        {
            endpoint.report_failure(transfer.completion(), &redirect, &Failure::cancelled());
        }
    }

    /// Nobody waits for a return value any more, so an operation that is refused gets an error completion.
    fn start(self, engine: &mut Engine<SystemTransport>) {
        match self {
            Self::Count(update) => update.apply(),
            Self::Transfer { endpoint, transfer, redirect } => {
                let Some(mut endpoint) = engine.endpoint(endpoint) else { return };
                let completion = transfer.completion();
                let posted = match transfer {
                    Transfer::Transmit { to, request } => {
                        endpoint.transmit(to, Request { was_triggered: true, ..request }, redirect.clone())
                    }
                    Transfer::Receive { filter, receive } => {
                        endpoint.receive(filter, receive, redirect.clone())
                    }
                };
                if let Err(error) = posted {
                    endpoint.report_failure(
                        completion,
                        &redirect,
                        &Failure::new(Fault::Unreachable, error.to_string()),
                    );
                }
            }
        }
    }
}

struct Waiting {
    trigger: Trigger,
    work: Work,
}

/// Work runs by its threshold, and then in the order of submission.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    threshold: u64,
    serial: u64,
}

type Queue = BTreeMap<Rank, Waiting>;

/// All the work of a shard that waits. Each poll calls [`Self::run_due`].
#[derive(Default)]
pub(super) struct Triggers {
    /// There is one for each counter and [`TriggerKind`] in use, so that a poll looks only at their fronts.
    queues: Vec<Queue>,
    next_serial: u64,
}

impl Triggers {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Adds work, and runs it now if it is due.
    pub(super) fn add(&mut self, trigger: Trigger, work: Work, engine: &mut Engine<SystemTransport>) {
        let is_alike = |other: &Waiting| {
            Arc::ptr_eq(&other.trigger.counter, &trigger.counter) && other.trigger.kind == trigger.kind
        };
        let existing = self.queues.iter().position(|queue| queue.values().next().is_some_and(is_alike));
        let index = existing.unwrap_or_else(|| {
            self.queues.push(Queue::new());
            self.queues.len() - 1
        });
        self.next_serial += 1;
        self.queues[index].insert(
            Rank { threshold: trigger.threshold, serial: self.next_serial },
            Waiting { trigger, work },
        );
        self.run_due(engine);
    }

    /// Returns true if anything was due. What has once been due runs, even if earlier work lowers its counter.
    #[cold]
    pub(super) fn run_due(&mut self, engine: &mut Engine<SystemTransport>) -> bool {
        let mut ready = VecDeque::new();
        self.take_due(&mut ready);
        let was_any_due = !ready.is_empty();
        while let Some(work) = ready.pop_front() {
            work.start(engine);
            self.take_due(&mut ready);
        }
        was_any_due
    }

    fn take_due(&mut self, ready: &mut VecDeque<Work>) {
        let mut due = Queue::new();
        for queue in &mut self.queues {
            while let Some(first) = queue.first_entry().filter(|first| first.get().trigger.is_due()) {
                let (rank, waiting) = first.remove_entry();
                due.insert(rank, waiting);
            }
        }
        if !due.is_empty() {
            self.queues.retain(|queue| !queue.is_empty());
            ready.extend(due.into_values().map(|waiting| waiting.work));
        }
    }

    /// Removes the work that `is_chosen`, without running or reporting it.
    pub(super) fn withdraw(&mut self, is_chosen: impl Fn(&Trigger, &Work) -> bool) -> Vec<Work> {
        let mut withdrawn = Vec::new();
        for queue in &mut self.queues {
            let chosen = queue.extract_if(.., |_, waiting| is_chosen(&waiting.trigger, &waiting.work));
            withdrawn.extend(chosen.map(|(_, waiting)| waiting.work));
        }
        self.queues.retain(|queue| !queue.is_empty());
        withdrawn
    }

    pub(super) fn forget_endpoint(&mut self, handle: EndpointHandle) {
        self.withdraw(|_, work| work.is_for(handle));
    }

    /// Drops the operations of one side of a context, or with `None` of both.
    pub(super) fn forget_context(
        &mut self,
        handle: EndpointHandle,
        context_index: ContextIndex,
        side: Option<Side>,
    ) {
        self.withdraw(|_, work| work.is_for_context(handle, context_index, side));
    }

    /// Ends an endpoint's operations that have this id, each with an error completion.
    pub(super) fn cancel(&mut self, handle: EndpointHandle, id: u64, engine: &mut Engine<SystemTransport>) {
        for work in self.withdraw(|trigger, work| trigger.id == id && work.is_for(handle)) {
            work.cancel(engine);
        }
    }

    /// Does the same for all the operations of a context.
    pub(super) fn cancel_context(
        &mut self,
        handle: EndpointHandle,
        context_index: ContextIndex,
        engine: &mut Engine<SystemTransport>,
    ) {
        for work in self.withdraw(|_, work| work.is_for_context(handle, context_index, None)) {
            work.cancel(engine);
        }
    }
}
