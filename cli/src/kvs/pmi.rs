//! The PMI-1 wire protocol, which Hydra and Slurm's pmi2 plugin speak on an inherited socket.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};

use anyhow::{Context, Result, ensure};

use super::{Backend, KeyValueStore};
use crate::sys;

struct Pmi {
    socket: BufReader<File>,
    kvs_name: String,
}

pub(super) fn join() -> Result<KeyValueStore> {
    let number = |name| {
        env::var(name)
            .ok()
            .and_then(|text| text.parse().ok())
            .with_context(|| format!("{name} is not a number"))
    };
    let rank: usize = number("PMI_RANK")?;
    let size: usize = number("PMI_SIZE")?;
    ensure!(rank < size, "PMI_RANK is not below PMI_SIZE");
    let socket = BufReader::new(sys::inherited(number("PMI_FD")?.try_into()?)?);
    let mut pmi = Pmi { socket, kvs_name: String::new() };
    pmi.request("init pmi_version=1 pmi_subversion=1")?;
    pmi.kvs_name = pmi.request("get_my_kvsname")?.remove("kvsname").context("the launcher names no store")?;
    Ok(KeyValueStore { backend: Box::new(pmi), rank, size })
}

impl Pmi {
    /// Sends one command, and returns the fields of the launcher's response.
    fn request(&mut self, command: &str) -> Result<HashMap<String, String>> {
        self.socket.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
        let mut line = String::new();
        ensure!(self.socket.read_line(&mut line)? > 0, "the launcher has gone");
        let fields = line.split_whitespace().filter_map(|field| field.split_once('='));
        let fields: HashMap<_, _> = fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        ensure!(fields.get("rc").is_none_or(|code| code == "0"), "the launcher answered: {}", line.trim());
        Ok(fields)
    }
}

impl Backend for Pmi {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.request(&format!("put kvsname={} key={key} value={value}", self.kvs_name)).map(drop)
    }

    fn barrier(&mut self) -> Result<()> {
        self.request("barrier_in").map(drop)
    }

    fn get(&mut self, _: usize, key: &str) -> Result<String> {
        let mut answer = self.request(&format!("get kvsname={} key={key}", self.kvs_name))?;
        answer.remove("value").with_context(|| format!("the launcher has no {key}"))
    }

    fn finalize(&mut self) -> Result<()> {
        self.request("finalize").map(drop)
    }
}
