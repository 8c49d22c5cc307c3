//! Many senders and one receiver that is not polling, on a wire where each datagram takes a slot, as on verbs.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{MILLISECOND, NEVER, Time};

use crate::node::{EndedSession, Node};
use crate::world::{Conditions, Job, Pause, Totals, World};
use crate::{Rank, SECOND, noise};

/// The senders have met the receiver one after another by then, and fallen idle.
const START: Time = 400 * MILLISECOND;
/// The receiver stays away for so long, as an application that computes does until the helper thread stands in.
const ABSENCE: Time = 100 * MILLISECOND;

/// What each sender sends to rank 0.
#[derive(Clone, Copy, Debug)]
pub struct Incast {
    pub senders: usize,
    pub messages: usize,
    pub message_len: usize,
    pub mtu: usize,
    /// The receiver has so many slots.
    pub slots: usize,
}

struct Gather {
    incast: Incast,
    /// These count the greeting too.
    sent: Vec<usize>,
    received: usize,
}

impl Incast {
    pub fn run(self) -> Result<Totals> {
        let mut conditions = Conditions::of_cluster(self.senders + 1, 1);
        // The fabric itself loses nothing.
        conditions.topology.queue = usize::MAX >> 8;
        conditions.setup.mtu = self.mtu;
        conditions.setup.slots = Some(self.slots);
        conditions.pauses.push(Pause { rank: 0, time: START..START + ABSENCE });
        let mut gather = Gather { incast: self, sent: vec![0; self.senders + 1], received: 0 };
        World::new(conditions, &mut Rng::with_seed(0)).run(&mut gather)
    }
}

impl Job for Gather {
    fn frame(&mut self, _: Time, _: Rank, _: Rank, _: RawFrame<'_>) -> Result<()> {
        self.received += 1;
        Ok(())
    }

    /// It sends one message at each poll, so that none shares a datagram while the grant allows more.
    fn act(&mut self, node: &mut Node) -> Result<Time> {
        let sent = &mut self.sent[node.rank];
        let due = if *sent == 0 { node.rank as Time * MILLISECOND } else { START };
        if node.rank == 0 || *sent > self.incast.messages {
            return Ok(NEVER);
        }
        if node.now < due {
            return Ok(due);
        }
        let has_left = node.send(0, 0, &[0], noise::slice(0, self.incast.message_len));
        *sent += usize::from(has_left);
        Ok(if has_left { node.now } else { NEVER })
    }

    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()> {
        bail!("rank {at} lost a session: {ended:?}")
    }

    fn check_progress(&mut self, now: Time) -> Result<()> {
        ensure!(now < 10 * SECOND, "only {} messages have come", self.received);
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.received == self.incast.senders * (self.incast.messages + 1)
    }
}
