//! Starts a worker, and outlives its crash or its hang.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::de::DeserializeOwned;
use wait_timeout::ChildExt;

use super::RSFAB;
use super::worker::Request;
use crate::plugins;
use crate::probe::{ANSWER_MARK, OwnedChild, TIME_TO_END, explanation, parse_answer};

/// A worker process, which is killed when this is dropped.
pub(super) struct Worker {
    process: OwnedChild,
    answers: Receiver<String>,
    stderr: File,
}

impl Worker {
    /// Its libfabric uses only `provider`, or with `None` whatever it has.
    pub(super) fn start(provider: Option<&str>) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg("compare-worker")
            .env_remove("FI_PROVIDER")
            .envs(provider.map(|name| ("FI_PROVIDER", name)));
        if provider == Some(RSFAB) {
            let plugin = plugins::provider()?;
            let others = plugins::folders_in("FI_PROVIDER_PATH");
            let folders = [plugins::folder_of(&plugin).to_owned()].into_iter().chain(others);
            command.env("FI_PROVIDER_PATH", env::join_paths(folders)?).env("FI_RSFAB_STATS", "1");
        }
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?).spawn()?;
        let stdout = BufReader::new(process.stdout.take().context("the child has no output")?);
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            for line in stdout.split(b'\n').map_while(Result::ok) {
                if let Some(json) = String::from_utf8_lossy(&line).strip_prefix(ANSWER_MARK) {
                    _ = sender.send(json.to_owned());
                }
            }
        });
        Ok(Self { process: OwnedChild(process), answers, stderr })
    }

    /// Returns the answer to a request. After an error the worker is of no more use.
    pub(super) fn ask<T: DeserializeOwned>(&mut self, request: &Request, timeout: Duration) -> Result<T> {
        let line = serde_json::to_string(request)? + "\n";
        // If the worker has ended, its status says more than the broken pipe.
        _ = self.process.0.stdin.as_mut().context("the child has no input")?.write_all(line.as_bytes());
        match self.answers.recv_timeout(timeout) {
            Ok(json) => parse_answer(&json),
            Err(RecvTimeoutError::Timeout) => {
                bail!("it did not finish in {} s{}", timeout.as_secs(), explanation(&self.printed()?))
            }
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.process.0.wait_timeout(TIME_TO_END)?.context("it closed its output")?;
                bail!("it ended with {status}{}", explanation(&self.printed()?))
            }
        }
    }

    /// Returns what the worker has written to standard error.
    pub(super) fn printed(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        self.stderr.rewind()?;
        self.stderr.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
