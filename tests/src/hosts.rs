//! Pretend hosts, which `scripts/two-hosts` builds afresh for each job.

use crate::{Job, Missing, namespaces, program, repo};

/// The options of `scripts/two-hosts`. Choose them, and then put the hosts [`around`](Self::around) a job.
#[must_use]
pub struct Hosts {
    options: Vec<String>,
    loss_percent: u8,
}

impl Hosts {
    /// Two hosts, joined by one veth pair.
    pub fn pair() -> Self {
        Self { options: Vec::new(), loss_percent: 0 }
    }

    pub fn on_a_switch(count: usize) -> Self {
        Self { options: vec!["--switch".into(), "--count".into(), count.to_string()], loss_percent: 0 }
    }

    /// Cuts bursts into packets before the wire, so that filters and MTUs apply to each packet.
    pub fn without_offload(mut self) -> Self {
        self.options.push("--no-offload".into());
        self
    }

    pub fn losing(self, loss_percent: u8) -> Self {
        Self { loss_percent, ..self }
    }

    /// The job then runs beside the hosts, and enters them by name.
    pub fn around(mut self, job: Job) -> Result<Job, Missing> {
        namespaces()?;
        program("ip")?;
        if self.loss_percent > 0 {
            program("nft")?;
            self.options.extend(["--loss".into(), self.loss_percent.to_string()]);
        }
        Ok(job.behind(self.options).behind([repo().join("scripts/two-hosts")]))
    }
}
