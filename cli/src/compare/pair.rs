//! Keeps the two hosts in step. They tell each other how each step went, so both always take the same next one.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kvs::KeyValueStore;
use crate::this_host;

/// Why a step failed, on one host or on both. Unlike an error of the store, it leaves the hosts able to go on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct StepFailed(pub String);

pub(super) struct Pair {
    pub store: KeyValueStore,
    exchanges: usize,
}

impl Pair {
    pub(super) fn new(store: KeyValueStore) -> Self {
        Self { store, exchanges: 0 }
    }

    pub(super) fn is_leader(&self) -> bool {
        self.store.rank == 0
    }

    /// Returns both hosts' values, the leader's first. If either has none, both get [`StepFailed`].
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: Result<T>) -> Result<[T; 2]> {
        self.exchanges += 1;
        let topic = format!("step{}", self.exchanges);
        self.store.publish(&topic, &own.map_err(|error| (this_host::name(), format!("{error:#}"))))?;
        self.store.barrier()?;
        let outcomes: [Result<T, (String, String)>; 2] =
            [self.store.lookup(&topic, 0)?, self.store.lookup(&topic, 1)?];
        let reason = match outcomes {
            [Ok(leaders), Ok(followers)] => return Ok([leaders, followers]),
            [Err((_, one)), Err((_, other))] if one == other => format!("on both hosts, {one}"),
            outcomes => {
                let errors = outcomes.into_iter().filter_map(Result::err);
                Vec::from_iter(errors.map(|(host, error)| format!("on {host}, {error}"))).join("; ")
            }
        };
        Err(StepFailed(reason).into())
    }
}

/// Turns a failed step into a value, and passes any other error on.
pub(super) fn survive<T>(outcome: Result<T>) -> Result<Result<T, String>> {
    match outcome {
        Err(error) if error.is::<StepFailed>() => Ok(Err(format!("{error:#}"))),
        outcome => outcome.map(Ok),
    }
}
