//! Agreeing on an RC queue pair. Both sides follow the same rules, so simultaneous offers merge.

use crate::endpoint::session::Traffic;
use crate::sys::verbs::Partner;
use crate::transport::frame::Violation;

use super::transfers::Piece;
use super::{OUT_OF_TURN, Step};

/// Each costs a second of retries, so a fabric that carries only UD is not tried for every message.
const MOST_FAILURES: u8 = 3;

pub type Link = crate::transport::Link<Piece>;

#[derive(Default)]
enum State {
    #[default]
    Absent,
    Offered(Link),
    Ready(Link),
    Impossible,
}

#[derive(Default)]
pub struct Connection {
    state: State,
    partner: Option<Partner>,
    /// Since a link last worked.
    pub failures: u8,
}

impl Connection {
    pub fn is_possible(&self) -> bool {
        !matches!(self.state, State::Impossible)
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub fn link(&self) -> Option<&Link> {
        if let State::Ready(link) = &self.state { Some(link) } else { None }
    }

    pub fn ready(&mut self) -> Option<&mut Link> {
        if let State::Ready(link) = &mut self.state { Some(link) } else { None }
    }

    pub fn advance(&mut self, is_wanted: bool, open: impl FnOnce() -> Option<Link>, traffic: &mut Traffic) {
        if matches!(self.state, State::Absent) && (is_wanted || self.partner.is_some()) {
            self.state = (self.failures < MOST_FAILURES)
                .then(open)
                .flatten()
                .map_or(State::Impossible, State::Offered);
            match &self.state {
                State::Offered(link) => {
                    let Partner { queue, first_sequence, mtu, reads } = link.queue.own;
                    Step::Connect.say(traffic, &[queue, first_sequence, mtu, reads.into()].map(u64::from));
                }
                _ => Step::NoLink.say(traffic, &[]),
            }
        }
        if let (State::Offered(_), Some(partner)) = (&self.state, self.partner)
            && let State::Offered(link) = std::mem::replace(&mut self.state, State::Impossible)
        {
            let connected = link.connect(partner);
            self.state = State::Ready(link);
            if let Err(error) = connected {
                crate::warn_once!(
                    "cannot connect an RC queue pair ({error}), so large transfers may be copied. Check the link"
                );
                self.failures += 1;
                self.tear_down(traffic);
            }
        }
    }

    pub fn hear_offer(&mut self, [queue, first_sequence, mtu, reads, _]: [u64; 5]) -> Result<(), Violation> {
        let partner = Partner {
            queue: queue as u32,
            first_sequence: first_sequence as u32,
            mtu: mtu as u32,
            reads: reads as u8,
        };
        self.partner.replace(partner).map_or(Ok(()), |_| Err(OUT_OF_TURN))
    }

    /// True if the link is gone. A break may be old news, if both sides saw the failure.
    pub fn hear_end(&mut self, step: Step, queue: u64) -> bool {
        let is_current = self.partner.take_if(|partner| u64::from(partner.queue) == queue).is_some();
        if step == Step::NoLink {
            self.state = State::Impossible;
        } else if is_current && self.is_possible() {
            self.state = State::Absent;
        }
        is_current || step == Step::NoLink
    }

    /// The next transfer makes a new link.
    pub fn tear_down(&mut self, traffic: &mut Traffic) {
        self.partner = None;
        if let State::Ready(link) = std::mem::take(&mut self.state) {
            Step::Break.say(traffic, &[link.queue.own.queue.into()]);
        }
    }
}
