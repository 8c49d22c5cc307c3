//! What each path has carried.

use std::fmt;
use std::io::Write;
use std::ops::AddAssign;

use crate::sys::verbs::Costs;

use super::SystemTransport;
use super::datagram::Carrier;
use super::fingerprint::Fingerprint;
use super::frame::COUNTED;
use super::network::Network;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn count(&mut self, kind: u16, payload_len: usize) {
        self.messages += u64::from(kind & COUNTED != 0);
        self.bytes += payload_len as u64;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Carried {
    pub sent: Tally,
    pub received: Tally,
}

impl AddAssign for Carried {
    fn add_assign(&mut self, other: Self) {
        for (sum, part) in [(&mut self.sent, other.sent), (&mut self.received, other.received)] {
            sum.messages += part.messages;
            sum.bytes += part.bytes;
        }
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, received } = self;
        write!(f, "sent_messages={} sent_bytes={} ", sent.messages, sent.bytes)?;
        write!(f, "received_messages={} received_bytes={}", received.messages, received.bytes)
    }
}

impl Drop for SystemTransport {
    fn drop(&mut self) {
        if self.settings.stats {
            let (id, pid, [own, shm]) =
                (Fingerprint::of(self.name.id()), std::process::id(), self.shm.carried());
            let counts = self.network_counts();
            let absent = Costs::default();
            let costs = self.network.as_ref().and_then(Network::verbs_costs).unwrap_or(&absent);
            let verbs = format!("{} {costs}", counts[Carrier::Verbs]);
            let paths: [(&str, &dyn fmt::Display); 4] =
                [("self", &own), ("shm", &shm), ("udp", &counts[Carrier::Udp]), ("verbs", &verbs)];
            let lines = paths
                .map(|(path, counts)| format!("rsfab: stats endpoint={id} pid={pid} path={path} {counts}\n"));
            // In one write, so that the ranks of a job do not mix their lines.
            _ = std::io::stderr().write_all(lines.concat().as_bytes());
        }
    }
}
