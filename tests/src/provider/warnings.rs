//! What a scenario may print on stderr, besides its stats.

use anyhow::{Result, ensure};
use regex::Regex;
use serde::Deserialize;

/// These are as the provider prints them. The scenarios that provoke them keep them true: see [`Warnings::audit`].
const CORRUPTION: [&str; 2] = [
    "rsfab: peer 0123456789abcdef (pid 7 on host-a) sent corrupt data: a frame in its ring is damaged; \
     operations of process 8 that need it have failed",
    "rsfab: a datagram from 198.18.0.1:5000 failed its checksum: the network damages data. It will be resent",
];
const RDMA_FAILURES: [&str; 2] = [
    "rsfab: RDMA with peer 0123456789abcdef (pid 7 on host-a) has failed (transport retry counter exceeded), \
     so the transfer is copied. Check the link",
    "rsfab: RDMA with peer 0123456789abcdef (pid 7 on host-a) has failed (the adapter has completed nothing for \
     10 s), so the transfer is copied. Check the link",
];

/// The fields of a scenario that concern its warnings. `harness/scenario.h` explains them.
#[derive(Clone, Default, Deserialize)]
pub(super) struct Warnings {
    warns: Option<String>,
    may_warn: Option<String>,
    corrupts_data: bool,
    breaks_rdma: bool,
}

impl Warnings {
    /// Fails unless exactly one line matches `warns`, and every other line matches `may_warn`.
    pub(super) fn check(&self, mut lines: Vec<String>) -> Result<()> {
        if let Some(pattern) = &self.warns {
            let required = Regex::new(pattern)?;
            let count = lines.extract_if(.., |line| required.is_match(line)).count();
            ensure!(count == 1, "expected one warning like {pattern}, but there were {count}");
        }
        if let Some(pattern) = &self.may_warn {
            let allowed = Regex::new(pattern)?;
            lines.retain(|line| !allowed.is_match(line));
        }
        ensure!(lines.is_empty(), "unexpected output: {lines:?}");
        Ok(())
    }

    /// Fails if the patterns are so loose that they would let corruption or a failure of RDMA pass unprovoked.
    ///
    /// A scenario that does provoke one must match a sample of it. Since its pattern must also match what the provider
    /// prints, a change of wording cannot leave the samples behind.
    pub(super) fn audit(&self) -> Result<()> {
        for (field, is_provoked, samples) in [
            ("corrupts_data", self.corrupts_data, CORRUPTION),
            ("breaks_rdma", self.breaks_rdma, RDMA_FAILURES),
        ] {
            match self.first_allowed(&samples)? {
                Some(sample) => ensure!(is_provoked, "it does not set {field}, but allows: {sample}"),
                None => ensure!(!is_provoked, "it sets {field}, but allows none of {samples:?}"),
            }
        }
        Ok(())
    }

    fn first_allowed<'a>(&self, samples: &[&'a str]) -> Result<Option<&'a str>> {
        for pattern in self.warns.iter().chain(&self.may_warn) {
            let allowed = Regex::new(pattern)?;
            if let Some(sample) = samples.iter().find(|sample| allowed.is_match(sample)) {
                return Ok(Some(sample));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowing(pattern: &str) -> Warnings {
        Warnings { may_warn: Some(pattern.to_owned()), ..Warnings::default() }
    }

    #[test]
    fn a_loose_pattern_fails_the_audit() {
        for pattern in [".?", "^rsfab: .*peer [0-9a-f]{16}", "RDMA with", "checksum", "died|have failed"] {
            assert!(allowing(pattern).audit().is_err(), "{pattern}");
        }
        assert!(allowing("^rsfab: peer .* died").audit().is_ok());
    }

    #[test]
    fn a_provoked_fault_excuses_only_itself() {
        assert!(Warnings { corrupts_data: true, ..allowing("sent corrupt data") }.audit().is_ok());
        assert!(Warnings { corrupts_data: true, ..allowing("peer") }.audit().is_err());
        assert!(Warnings { breaks_rdma: true, ..allowing("died") }.audit().is_err());
    }
}
