//! The key-value store through which the ranks of a check exchange their names and results. It never uses rsfab, so it
//! works where rsfab does not.

mod direct;
mod pmi;

use std::env;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::pmix::Pmix;
pub(super) use direct::{DEFAULT_PORT, connect, listen};

/// A value is stored in hexadecimal, in pieces of this many bytes. Launchers take up to 1,024 characters, without
/// spaces.
const PIECE: usize = 480;
/// This ends every piece of a value but the last.
const MORE: char = '+';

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
pub(super) struct KeyValueStore {
    backend: Box<dyn Backend>,
    pub rank: usize,
    pub size: usize,
}

impl KeyValueStore {
    /// Connects to the store of the launcher that started this process, by PMI or PMIx.
    pub(super) fn of_launcher() -> Result<Self> {
        if env::var_os("PMI_FD").is_some() {
            pmi::join().context("cannot talk to the launcher by PMI")
        } else if env::var_os("PMIX_RANK").is_some() {
            let pmix = Pmix::connect()?;
            Ok(Self { rank: pmix.rank(), size: pmix.size()?, backend: Box::new(pmix) })
        } else if env::var_os("SLURM_STEP_ID").is_some() {
            bail!("this job step has no PMI; start the check with `srun --mpi=pmi2` or `srun --mpi=pmix`")
        } else {
            bail!(
                "start the check with mpiexec or srun; or run `rsfab check --server` on one host and \
                 `rsfab check HOST` on another"
            )
        }
    }

    pub(super) fn publish(&mut self, topic: &str, value: &impl Serialize) -> Result<()> {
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

    pub(super) fn barrier(&mut self) -> Result<()> {
        self.backend.barrier()
    }

    /// Returns what `rank` published under `topic` before the last barrier.
    pub(super) fn lookup<T: DeserializeOwned>(&mut self, topic: &str, rank: usize) -> Result<T> {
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

    pub(super) fn finalize(mut self) -> Result<()> {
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
