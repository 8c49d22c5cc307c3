//! The lines that `FI_RSFAB_STATS=1` prints when an endpoint closes.

use std::collections::HashMap;

use anyhow::{Context, Result};

const PREFIX: &str = "rsfab: stats ";

/// What one endpoint moved over one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathStats {
    pub endpoint: String,
    pub pid: u64,
    pub path: String,
    pub sent_messages: u64,
    pub sent_bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    /// Only paths that can lose packets have this.
    pub resent_packets: Option<u64>,
}

impl PathStats {
    fn parse(text: &str) -> Result<Self> {
        let fields: HashMap<_, _> =
            text.split_whitespace().filter_map(|field| field.split_once('=')).collect();
        let word = |key| fields.get(key).copied().with_context(|| format!("no {key}"));
        let count = |key| word(key)?.parse::<u64>().with_context(|| format!("{key} is not a count"));
        Ok(Self {
            endpoint: word("endpoint")?.to_owned(),
            pid: count("pid")?,
            path: word("path")?.to_owned(),
            sent_messages: count("sent_messages")?,
            sent_bytes: count("sent_bytes")?,
            received_messages: count("received_messages")?,
            received_bytes: count("received_bytes")?,
            resent_packets: count("resent_packets").ok(),
        })
    }
}

/// Splits what a job wrote to stderr into its stats and all the other lines.
pub fn split_stats(stderr: &str) -> Result<(Vec<PathStats>, Vec<&str>)> {
    let (mut stats, mut others) = (Vec::new(), Vec::new());
    for line in stderr.lines() {
        match line.strip_prefix(PREFIX) {
            Some(text) => {
                stats.push(PathStats::parse(text).with_context(|| format!("bad stats line: {line}"))?)
            }
            None => others.push(line),
        }
    }
    Ok((stats, others))
}
