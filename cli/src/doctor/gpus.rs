//! The GPUs, and whether their memory can be carried.

use std::fmt::{self, Display};

use serde::Serialize;

use super::section;
use crate::findings::Findings;
use crate::gpu_proof::{GpuProof, Outcome};
use crate::probe::Probe;
use crate::status_line::StatusLine;

#[derive(Serialize)]
pub(super) struct Gpus(Vec<GpuProof>);

pub(super) fn examine(findings: &mut Findings, status_line: &StatusLine) -> Gpus {
    status_line.show(format_args!("moving data between GPUs"));
    // The network has proofs of its own, and IPC needs shared memory.
    let proofs = match Probe::new("gpus", None).env("FI_RSFAB_PATHS", "shm,udp").run::<Vec<GpuProof>>() {
        Ok((proofs, _)) => proofs,
        Err(error) => {
            findings.warn(
                format!("device memory cannot be carried: {error:#}"),
                "check the driver with nvidia-smi, unless no job needs a GPU here",
            );
            Vec::new()
        }
    };
    for GpuProof { ordinal, outcome, .. } in &proofs {
        match outcome {
            Outcome::Works { uses_ipc: true } => {}
            Outcome::Works { uses_ipc: false } => findings.warn(
                format!("the memory of GPU {ordinal} passes through the host, since CUDA IPC does not reach the next GPU"),
                "see `nvidia-smi topo -p2p r`, and unset FI_HMEM_DISABLE_P2P",
            ),
            Outcome::Busy { reason } => findings
                .warn(format!("no transfer was tried on GPU {ordinal}: {reason}"), "run this again when the GPU is idle"),
            Outcome::Failed { reason } => findings.fault(
                format!("a transfer from GPU {ordinal} failed: {reason}"),
                "check the GPU with nvidia-smi, and the kernel's log for Xid errors",
            ),
        }
    }
    Gpus(proofs)
}

impl Display for Gpus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let row = |gpu: &GpuProof| {
            let transfer = match gpu.outcome {
                Outcome::Works { uses_ipc: true } => "works, by IPC",
                Outcome::Works { uses_ipc: false } => "works, staged",
                Outcome::Busy { .. } => "not tried",
                Outcome::Failed { .. } => "failed",
            };
            [
                gpu.ordinal.to_string(),
                gpu.name.clone(),
                gpu.pci_address.clone(),
                format!("{} GiB", gpu.memory_bytes >> 30),
                (if gpu.has_dmabuf { "yes" } else { "no" }).to_owned(),
                transfer.to_owned(),
            ]
        };
        section(out, ["GPU", "NAME", "PCI", "MEMORY", "DMA-BUF", "TRANSFER"], self.0.iter().map(row))
    }
}
