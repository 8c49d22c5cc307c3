//! Proves that device memory moves between two processes: from each GPU to the next one in a child, and back.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rsfab::api::Name;
use rsfab::api::host::{self, Gpu};
use rsfab::stat::DeviceBytes;
use serde::{Deserialize, Serialize};

use crate::probe::{self, ANSWER_MARK, OwnedChild, parse_answer};
use crate::sys::endpoint::{Endpoint, PeerConnection};
use crate::sys::gpu::DeviceMemory;

/// The first is staged, and the second goes by IPC where that works.
const LENGTHS: [usize; 2] = [1000, LONGEST];
const LONGEST: usize = 1 << 20;
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuProof {
    pub ordinal: i32,
    pub name: String,
    pub pci_address: String,
    pub memory_bytes: usize,
    pub has_dmabuf: bool,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub(crate) enum Outcome {
    Works {
        uses_ipc: bool,
    },
    /// The transfer could not be tried, as when a job has the GPU to itself.
    Busy {
        reason: String,
    },
    Failed {
        reason: String,
    },
}

/// Returns an entry for each GPU, and none on a host without the driver or a GPU.
pub(crate) fn prove() -> Result<Vec<GpuProof>> {
    match host::check_for_gpu() {
        Err(old @ rsfab::api::CudaError::OldDriver(_)) => return Err(old.into()),
        Err(_) => return Ok(Vec::new()),
        Ok(()) => {}
    }
    let (gpus, mut endpoint) = (host::gpus()?, Endpoint::from_environment()?);
    let mut proofs = Vec::new();
    for (gpu, next) in gpus.iter().zip(gpus.iter().cycle().skip(1)) {
        let outcome = match RoundTrip::prepare(&endpoint, gpu, next) {
            Ok(trip) => trip
                .run(&mut endpoint)
                .unwrap_or_else(|error| Outcome::Failed { reason: format!("{error:#}") }),
            Err(error) => Outcome::Busy { reason: format!("{error:#}") },
        };
        let Gpu { ordinal, name, pci_address, memory_bytes, has_dmabuf } = gpu.clone();
        proofs.push(GpuProof { ordinal, name, pci_address, memory_bytes, has_dmabuf, outcome });
    }
    Ok(proofs)
}

struct RoundTrip {
    pattern: Vec<u8>,
    source: DeviceMemory,
    target: DeviceMemory,
    peer: Name,
    _echo: OwnedChild,
}

impl RoundTrip {
    fn prepare(endpoint: &Endpoint, gpu: &Gpu, peers_gpu: &Gpu) -> Result<Self> {
        let pattern: Vec<u8> = (0..LONGEST).map(|index| (index % 251 + 1) as u8).collect();
        let (source, target) =
            (DeviceMemory::new(gpu, &pattern)?, DeviceMemory::new(gpu, &vec![0; LONGEST])?);
        let own_name = serde_json::to_string(endpoint.name.bytes())?;
        let mut command = Command::new("/proc/self/exe");
        command.args(["probe", "gpu-echo", &peers_gpu.ordinal.to_string(), &own_name]).stdout(Stdio::piped());
        let mut echo = OwnedChild(command.spawn()?);
        let mut lines = BufReader::new(echo.0.stdout.take().context("the child has no output")?).lines();
        let answer = lines.find_map(|line| Some(line.ok()?.strip_prefix(ANSWER_MARK)?.to_owned()));
        let answer = answer.context("a second process ended early")?;
        let peer = Name::parse(&parse_answer::<Vec<u8>>(&answer).context("in a second process")?)?;
        Ok(Self { pattern, source, target, peer, _echo: echo })
    }

    fn run(self, endpoint: &mut Endpoint) -> Result<Outcome> {
        let ipc_bytes = || DeviceBytes::total().unwrap_or_default().ipc_bytes;
        let ipc_bytes_before = ipc_bytes();
        let mut connection = endpoint.connect(self.peer, PEER_TIMEOUT)?;
        for len in LENGTHS {
            send(&mut connection, &self.source, len)?;
            connection.receive_into(self.target.lend(len)?)?;
            ensure!(self.target.to_vec()?[..len] == self.pattern[..len], "{len} bytes came back changed");
        }
        Ok(Outcome::Works { uses_ipc: ipc_bytes() > ipc_bytes_before })
    }
}

fn send(connection: &mut PeerConnection<'_>, memory: &DeviceMemory, len: usize) -> Result<()> {
    connection.send_buffer(0, memory.lend(len)?)?;
    connection.wait_for_sends()
}

/// The child's part. It answers with its name, and then sends back each message that comes.
pub(crate) fn echo(ordinal: usize, peers_name: &str) -> Result<()> {
    let set_up = || {
        let memory =
            DeviceMemory::new(host::gpus()?.get(ordinal).context("no such GPU")?, &vec![0; LONGEST])?;
        anyhow::Ok((memory, Endpoint::from_environment()?))
    };
    let (memory, mut endpoint) = match set_up() {
        Ok(both) => both,
        Err(error) => return probe::answer(Err::<(), _>(error)).map(drop),
    };
    probe::answer(Ok(endpoint.name.bytes()))?;
    let mut connection =
        endpoint.connect(Name::parse(&serde_json::from_str::<Vec<u8>>(peers_name)?)?, PEER_TIMEOUT)?;
    for len in LENGTHS {
        connection.receive_into(memory.lend(len)?)?;
        send(&mut connection, &memory, len)?;
    }
    Ok(())
}
