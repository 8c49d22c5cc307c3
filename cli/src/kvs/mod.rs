//! The key-value store through which the ranks of a subcommand exchange their names and results. It never uses rsfab,
//! so it works where rsfab does not.

mod direct;
mod pmi;

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::pmix::Pmix;

/// A value is stored in hexadecimal, in pieces of this many bytes. Launchers take up to 1,024 characters, without
/// spaces.
const PIECE: usize = 480;
/// This ends every piece of a value but the last.
const MORE: char = '+';

/// The options by which two ranks find each other without a launcher.
#[derive(Args)]
pub(crate) struct Meeting {
    /// Without a launcher: the host where the same subcommand waits, with --server
    #[arg(value_name = "HOST[:PORT]", conflicts_with = "server")]
    host: Option<String>,
    /// Without a launcher: wait for one other host, by default on TCP port 7463
    #[arg(long, value_name = "[ADDRESS:]PORT")]
    server: Option<Option<String>>,
}

impl Meeting {
    /// Joins the other ranks of `subcommand`. No rank may reach a barrier more than twice `timeout` and a minute late.
    pub(crate) fn join(&self, subcommand: &str, timeout: Duration) -> Result<KeyValueStore> {
        match (&self.host, &self.server) {
            (Some(host), _) => direct::connect(subcommand, host, timeout),
            (_, Some(place)) => direct::listen(subcommand, place.as_deref(), timeout),
            _ => KeyValueStore::of_launcher(subcommand),
        }
    }

    /// Whether this rank has a terminal of its own, and so prints the report.
    pub(crate) fn is_reporter(&self, store: &KeyValueStore) -> bool {
        store.rank == 0 || self.host.is_some()
    }
}

/// A launcher's store of short strings, or a stand-in for one. Each key is put only once.
trait Backend {
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    /// Waits for every rank. After that, `get` finds all that they have put.
    fn barrier(&mut self) -> Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String>;
    fn finalize(&mut self) -> Result<()>;
}

/// One rank's connection to the store.
///
/// Every rank calls [`Self::publish`], then [`Self::barrier`], and can then [`Self::lookup`] what any rank has
/// published. Those steps may be repeated with new topics, and [`Self::finalize`] comes last.
pub(crate) struct KeyValueStore {
    backend: Box<dyn Backend>,
    pub rank: usize,
    pub size: usize,
}

impl KeyValueStore {
    /// Connects to the store of the launcher that started this process, by PMI or PMIx.
    fn of_launcher(subcommand: &str) -> Result<Self> {
        if env::var_os("PMI_FD").is_some() {
            pmi::join().context("cannot talk to the launcher by PMI")
        } else if env::var_os("PMIX_RANK").is_some() {
            let pmix = Pmix::connect()?;
            Ok(Self { rank: pmix.rank(), size: pmix.size()?, backend: Box::new(pmix) })
        } else if env::var_os("SLURM_STEP_ID").is_some() {
            bail!(
                "this job step has no PMI; start `rsfab {subcommand}` with `srun --mpi=pmi2` or `srun --mpi=pmix`"
            )
        } else {
            bail!(
                "start `rsfab {subcommand}` with mpiexec or srun; or run `rsfab {subcommand} --server` on one host and \
                 `rsfab {subcommand} HOST` on another"
            )
        }
    }

    pub(crate) fn publish(&mut self, topic: &str, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(value)?;
        for (index, piece) in json.chunks(PIECE).enumerate() {
            let mut text = hex::encode(piece);
            if (index + 1) * PIECE < json.len() {
                text.push(MORE);
            }
            self.backend.put(&key(topic, self.rank, index), &text)?;
        }
        Ok(())
    }

    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.backend.barrier()
    }

    /// Returns what `rank` published under `topic` before the last barrier.
    pub(crate) fn lookup<T: DeserializeOwned>(&mut self, topic: &str, rank: usize) -> Result<T> {
        let mut json = Vec::new();
        for index in 0.. {
            let value = self.backend.get(rank, &key(topic, rank, index))?;
            json.extend(hex::decode(value.trim_end_matches(MORE))?);
            if !value.ends_with(MORE) {
                break;
            }
        }
        serde_json::from_slice(&json).with_context(|| format!("rank {rank} runs another version of rsfab"))
    }

    pub(crate) fn finalize(mut self) -> Result<()> {
        self.backend.barrier()?;
        self.backend.finalize()
    }
}

fn key(topic: &str, rank: usize, piece: usize) -> String {
    format!("rsfab-{topic}-{rank}-{piece}")
}

impl Backend for Pmix {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        Self::put(self, key, value)
    }

    fn barrier(&mut self) -> Result<()> {
        self.fence()
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        Self::get(self, rank, key)
    }

    fn finalize(&mut self) -> Result<()> {
        Self::finalize(self)
    }
}
