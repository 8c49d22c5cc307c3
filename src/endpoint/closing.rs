//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::sys::buffer::Buffer;

use super::Endpoint;
use super::reports::{Reports, Ticket};
use super::session::{Answer, Arriving, Awaiting, Expected, Notice, Offer, Traffic};
use super::wire::Refusal;
use crate::completion::Flags;
use crate::path::frame::Peer;

impl Endpoint {
    /// After this the endpoint touches no application memory and reports nothing.
    pub(crate) fn begin_close(&mut self) {
        self.ledger.closing = true;
        self.ledger.reports = Reports::default();
        self.ledger.inbox.all_posted().for_each(|(_, posted)| *posted = Default::default());
        (self.ledger.sharing, self.ledger.collectives) = Default::default();
        self.ledger.sessions.iter_mut().for_each(|(_, session)| session.direct = None);
        let busy = self
            .ledger
            .sessions
            .iter_mut()
            .filter_map(|(peer, session)| session.traffic.is_some().then_some(peer));
        for peer in busy.collect::<Vec<Peer>>() {
            release_application_memory(self.ledger.sessions.activate(peer));
        }
    }

    /// Closes one context of a scalable endpoint. Transfers that have begun go on, unreported.
    pub fn close_context(&mut self, lane: u8, direction: Flags) {
        self.ledger.reports.lane_mut(lane).unbind(direction);
        let own =
            self.ledger.inbox.all_posted().filter(|(other, _)| *other == lane && direction == Flags::RECEIVE);
        own.for_each(|(_, posted)| *posted = Default::default());
    }

    /// For each peer that is still owed something, the number of injects among that.
    fn debts(&mut self) -> Vec<(Peer, usize)> {
        let debt = |traffic: &Traffic| {
            let pulled =
                traffic.answers.items.iter().filter(|answer| matches!(answer, Answer::Payload { .. }));
            let offered = traffic.offers.iter().filter(|(_, offer)| offer.is_some());
            let injects = traffic.requests.items.len() + pulled.count() + offered.count();
            (injects > 0 || traffic.has_to_send()).then_some(injects)
        };
        self.ledger
            .sessions
            .iter_mut()
            .filter_map(|(peer, session)| Some((peer, debt(session.traffic.as_ref()?)?)))
            .collect()
    }

    /// True once all is delivered and the goodbyes are said, which with `is_overdue` is now.
    pub(crate) fn continue_close(&mut self, is_overdue: bool) -> bool {
        let debts = self.debts();
        for &(peer, injects) in debts.iter().filter(|(_, injects)| is_overdue && *injects > 0) {
            let peer = self.transport.describe(peer);
            log::warn!("closing an endpoint drops {injects} injected messages that {peer} has not taken");
        }
        (debts.is_empty() || is_overdue) && self.transport.part(is_overdue)
    }
}

fn release_application_memory(traffic: &mut Traffic) {
    let requests = &mut traffic.requests;
    if let Some(first) = requests.items.front().filter(|first| !first.buffer.is_owned())
        && requests.progress.take().is_some()
    {
        traffic.notices.push_front(Notice::Abandon);
        if first.ticket.flags.contains(Flags::WRITE) {
            let ticket = Ticket { context: 0, flags: Flags::WRITE };
            traffic.expected.items.push_back(Expected { awaiting: Awaiting::Write(ticket), len: 0 });
        }
    }
    requests.items.retain(|operation| operation.buffer.is_owned());
    traffic.notices.retain(|notice| !matches!(notice, Notice::Pull { .. }));
    traffic.offers.iter_mut().for_each(|(_, offer)| _ = offer.take_if(|offer| !offer.buffer.is_owned()));
    for answer in &mut traffic.answers.items {
        match answer {
            Answer::Payload { offer: Offer { buffer, .. }, .. } if buffer.is_owned() => {}
            Answer::Payload { .. } | Answer::Region { .. } => *answer = Answer::Refused(Refusal::Closing),
            Answer::Fetched(_) | Answer::Done(_) | Answer::Refused(_) => {}
        }
    }
    let landings = traffic.expected.items.iter_mut().filter_map(|expected| expected.awaiting.buffer());
    landings.for_each(|buffer| *buffer = Buffer::EMPTY);
    if let Some((Arriving::Matched(filling), _)) = &mut traffic.arriving {
        filling.receive.buffer = Buffer::EMPTY;
    }
}
