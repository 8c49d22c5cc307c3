//! The child process that loads one provider, as the hidden `rsfab compare-worker`. It takes a line of JSON for each
//! request, and answers each with one.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::traffic::{Measurement, Traffic};
use crate::output::Verdict;
use crate::probe;
use crate::sys::fabric::{self, Endpoint, Libfabric};

/// Between requests the peer may still need this end's progress, for an acknowledgement or a resend.
const IDLE_POLL_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The answer is a [`Library`].
    Describe,
    /// The answer is an optional [`Offer`].
    Offer {
        provider: String,
    },
    /// The answer is the endpoint's name.
    Open {
        provider: String,
        memory_len: usize,
        is_leader: bool,
    },
    Insert {
        peer: Vec<u8>,
    },
    /// The leader's answer is the seconds that a message took.
    Measure {
        measurement: Measurement,
        time: Duration,
    },
    Close,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Library {
    pub file: PathBuf,
    pub version: String,
    pub providers: Vec<String>,
}

/// What a provider gives an application that names no device.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Offer {
    pub provider: String,
    pub version: String,
    pub domain: String,
}

struct Worker {
    library: Libfabric,
    traffic: Option<Traffic>,
}

pub(crate) fn serve() -> Result<Verdict> {
    let requests = read_requests();
    let mut worker = Worker { library: Libfabric::load()?, traffic: None };
    loop {
        match (requests.recv_timeout(IDLE_POLL_INTERVAL), &mut worker.traffic) {
            (Ok(line), _) => _ = probe::answer(worker.answer(serde_json::from_str(&line)?))?,
            (Err(_), Some(traffic)) => traffic.endpoint.poll()?,
            (Err(_), None) => {}
        }
    }
}

/// The thread that reads them ends the process when the parent has gone, even if a provider hangs.
fn read_requests() -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| _ = sender.send(line));
        _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    });
    receiver
}

impl Worker {
    fn traffic(&mut self) -> Result<&mut Traffic> {
        self.traffic.as_mut().context("no endpoint is open")
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        let library = self.library;
        Ok(match request {
            Request::Describe => to_value(Library {
                file: library.file(),
                version: library.version(),
                providers: library.provider_names()?,
            }),
            Request::Offer { provider } => {
                to_value(library.offer(&provider)?.map(
                    |fabric::Offer { provider, version, domain, .. }| Offer { provider, version, domain },
                ))
            }
            Request::Open { provider, memory_len, is_leader } => {
                let offer = library.offer(&provider)?.context("it no longer offers an endpoint")?;
                self.traffic = Some(Traffic::new(Endpoint::open(library, &offer, memory_len)?, is_leader));
                to_value(self.traffic()?.endpoint.name()?)
            }
            Request::Insert { peer } => to_value(self.traffic()?.endpoint.insert_peer(peer)?),
            Request::Measure { measurement, time } => to_value(self.traffic()?.measure(measurement, time)?),
            Request::Close => to_value(self.traffic.take().context("no endpoint is open")?.endpoint.close()?),
        }?)
    }
}
