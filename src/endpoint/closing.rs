//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::completion::Flags;
use crate::progress::CloseStep;
use crate::sys::buffer::Buffer;
use crate::transport::CloseMode;
use crate::transport::Transport as _;
use crate::transport::frame::Peer;

use super::reports::{Reports, Ticket};
use super::session::{Answer, Awaiting, Expected, Filling, Notice, Session, Traffic};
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
        self.transport.begin_close(0);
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
    fn debts(&self) -> impl Iterator<Item = (Peer, usize)> {
        self.ledger.sessions.iter().filter_map(|(peer, session)| {
            let traffic = session.traffic.as_ref().filter(|traffic| traffic.has_to_send())?;
            Some((peer, traffic.requests.items.len()))
        })
    }

    /// Done once nothing depends on this process any more, which with `is_overdue` is now.
    pub(crate) fn continue_close(&mut self, parting: CloseMode, is_overdue: bool) -> CloseStep {
        for (peer, injects) in self.debts().filter(|(_, injects)| is_overdue && *injects > 0) {
            let peer = self.transport.describe(peer);
            log::warn!("closing an endpoint drops {injects} injected messages that {peer} has not taken");
        }
        let has_sent_all = is_overdue || self.debts().next().is_none();
        CloseStep {
            is_done: has_sent_all
                && self
                    .transport
                    .continue_close(0, crate::transport::CloseRequest { mode: parting, is_overdue }),
            has_worked: false,
            delivered: self.transport.delivered(),
        }
    }
}

/// Lets go of the memory of the sends, writes and reads that are `chosen`. Injects have their own, and go on, unless
/// they were waiting for a match and so have not completed.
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
    for inject in requests.items.iter_mut().filter(|inject| chosen(inject.ticket)) {
        inject.ticket.flags -= Flags::MATCH_COMPLETE;
    }
    for (_, offer) in &mut traffic.offers {
        offer.take_if(|offer| chosen(offer.ticket)).map(|offer| reports.resolve(offer.ticket, true));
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
