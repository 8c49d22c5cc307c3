//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::completion::Flags;
use crate::path::frame::Peer;
use crate::sys::buffer::Buffer;

use super::reports::{Reports, Ticket};
use super::session::{Answer, Awaiting, Expected, Filling, Notice, Offer, Session, Traffic};
use super::wire::Refusal;
use super::{Endpoint, Ledger};

impl Endpoint {
    /// After this the endpoint touches no application memory and reports nothing.
    pub(crate) fn begin_close(&mut self) {
        let Ledger { reports, inbox, sessions, .. } = &mut self.ledger;
        *reports = Reports::default();
        inbox.all_posted().for_each(|(_, posted)| *posted = Default::default());
        sessions.iter_mut().for_each(|(_, session)| session.direct = None);
        for peer in sessions.busy_peers() {
            let traffic = sessions.activate(peer);
            withdraw_operations(traffic, reports, |_| true);
            traffic.notices.retain(|notice| !matches!(notice, Notice::Pull { .. }));
            traffic.fillings().for_each(Filling::orphan);
            let reads =
                traffic.answers.items.iter_mut().filter(|answer| matches!(answer, Answer::Region { .. }));
            reads.for_each(|answer| *answer = Answer::Refused(Refusal::Closing));
        }
        self.ledger.closing = true;
        (self.ledger.sharing, self.ledger.collectives) = Default::default();
    }

    /// As [`Self::begin_close`], for one context of a scalable endpoint.
    pub fn close_context(&mut self, context_index: u8, direction: Flags) {
        let Ledger { reports, inbox, sessions, .. } = &mut self.ledger;
        reports.bindings_mut(context_index).unbind(direction);
        let own =
            inbox.all_posted().filter(|(other, _)| *other == context_index && direction == Flags::RECEIVE);
        own.for_each(|(_, posted)| *posted = Default::default());
        for peer in sessions.busy_peers() {
            sessions.activate(peer);
            let Session { traffic: Some(traffic), direct, .. } = sessions.get(peer) else { continue };
            if direction == Flags::RECEIVE {
                direct.iter_mut().for_each(|direct| direct.orphan_receives(context_index, traffic));
                traffic
                    .fillings()
                    .filter(|filling| filling.envelope.context_index == context_index)
                    .for_each(Filling::orphan);
            } else {
                let is_own = |ticket| reports.is_from(ticket, context_index);
                direct.iter_mut().for_each(|direct| direct.give_up_if_any(is_own, traffic));
                withdraw_operations(traffic, reports, is_own);
                // A context that is opened with the same index must not hear of these.
                traffic.tickets().filter(|ticket| is_own(**ticket)).for_each(|ticket| reports.orphan(ticket));
            }
        }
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

/// Lets go of the memory of the sends, writes and reads that are `chosen`. Injects have their own, and go on.
fn withdraw_operations(traffic: &mut Traffic, reports: &Reports, chosen: impl Fn(Ticket) -> bool) {
    let withdraws = |ticket, buffer: &Buffer| {
        let is_withdrawn = !buffer.is_owned() && chosen(ticket);
        reports.resolve(ticket, is_withdrawn);
        is_withdrawn
    };
    let requests = &mut traffic.requests;
    if let Some(first) =
        requests.items.front().filter(|first| !first.buffer.is_owned() && chosen(first.ticket))
        && requests.progress.take().is_some()
    {
        traffic.notices.push_front(Notice::Abandon);
        if first.ticket.flags.contains(Flags::WRITE) {
            traffic.expected.items.push_back(Expected { awaiting: Awaiting::Write(Ticket::SILENT), len: 0 });
        }
    }
    requests.items.retain(|operation| !withdraws(operation.ticket, &operation.buffer));
    for (_, offer) in &mut traffic.offers {
        offer.take_if(|Offer { ticket, buffer, .. }| withdraws(*ticket, buffer));
    }
    for answer in &mut traffic.answers.items {
        if matches!(answer, Answer::Payload { offer, .. } if withdraws(offer.ticket, &offer.buffer)) {
            *answer = Answer::Refused(Refusal::Closing);
        }
    }
    for expected in &mut traffic.expected.items {
        if let Awaiting::Read(ticket, buffer) = &mut expected.awaiting
            && chosen(*ticket)
        {
            *buffer = Buffer::EMPTY;
        }
    }
}
