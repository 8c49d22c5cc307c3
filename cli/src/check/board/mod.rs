//! How the processes of a check share notes. It never uses rsfab, so it works where rsfab does not.

mod direct;
mod pmi;

use std::env;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::pmix::Pmix;
pub use direct::{DEFAULT_PORT, call, serve};

/// Launchers take values of up to 1,024 characters, without spaces.
const PIECE: usize = 480;
const MORE: char = '+';

/// A store of short values, each put once.
trait Store {
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    /// Waits for every rank. What they have put can then be got.
    fn fence(&mut self) -> Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String>;
    fn leave(&mut self) -> Result<()>;
}

pub struct Board {
    store: Box<dyn Store>,
    pub rank: usize,
    pub size: usize,
}

impl Board {
    pub fn of_launcher() -> Result<Self> {
        if env::var_os("PMI_FD").is_some() {
            pmi::join().context("cannot talk to the launcher by PMI")
        } else if env::var_os("PMIX_RANK").is_some() {
            let pmix = Pmix::connect()?;
            Ok(Self { rank: pmix.rank(), size: pmix.size()?, store: Box::new(pmix) })
        } else if env::var_os("SLURM_STEP_ID").is_some() {
            bail!("this job step has no PMI; start the check with `srun --mpi=pmi2` or `srun --mpi=pmix`")
        } else {
            bail!(
                "start the check with mpiexec or srun; or run `rsfab check --server` on one host and \
                 `rsfab check HOST` on another"
            )
        }
    }

    pub fn pin(&mut self, topic: &str, note: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(note)?;
        for (index, piece) in json.chunks(PIECE).enumerate() {
            let mut value = hex::encode(piece);
            value.extend(((index + 1) * PIECE < json.len()).then_some(MORE));
            self.store.put(&key(topic, self.rank, index), &value)?;
        }
        Ok(())
    }

    pub fn fence(&mut self) -> Result<()> {
        self.store.fence()
    }

    /// What `rank` pinned before the last fence.
    pub fn read<T: DeserializeOwned>(&mut self, topic: &str, rank: usize) -> Result<T> {
        let mut json = Vec::new();
        for index in 0.. {
            let value = self.store.get(rank, &key(topic, rank, index))?;
            json.extend(hex::decode(value.trim_end_matches(MORE))?);
            if !value.ends_with(MORE) {
                break;
            }
        }
        serde_json::from_slice(&json).with_context(|| format!("rank {rank} runs another version of rsfab"))
    }

    pub fn leave(mut self) -> Result<()> {
        self.store.fence()?;
        self.store.leave()
    }
}

fn key(topic: &str, rank: usize, piece: usize) -> String {
    format!("rsfab-{topic}-{rank}-{piece}")
}

impl Store for Pmix {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        Self::put(self, key, value)
    }

    fn fence(&mut self) -> Result<()> {
        Self::fence(self)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        Self::get(self, rank, key)
    }

    fn leave(&mut self) -> Result<()> {
        self.finalize()
    }
}
