//! Reporting receives.

use crate::completion::{Address, Completion, Failed, Flags, NO_ADDRESS};
use crate::error::{Failure, Fault};
use crate::transport::fingerprint::Fingerprint;
use crate::transport::name::PeerKey;

use super::addresses::AddressVector;
use super::inbox::{Envelope, Receive};
use super::multi_receive::Shares;
use super::reports::{Reports, Route, Ticket};
use super::routes::Routes;
use super::session::Sessions;

/// What a completion says of its sender. Either but the first costs a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sources {
    Hidden,
    Shown,
    /// A sender that is not in the address vector makes the completion an error, with its name.
    Required,
}

/// What completing a receive needs.
pub struct Outlet<'a> {
    pub reports: &'a Reports,
    pub sessions: &'a mut Sessions,
    pub addresses: &'a AddressVector,
    pub routes: &'a mut Routes,
    pub shares: &'a Shares,
    pub sources: Sources,
    /// Added to the flags of every receive, for those that were posted elsewhere.
    pub forced: Flags,
}

impl Outlet<'_> {
    pub fn address_of(&self, key: PeerKey) -> Option<Address> {
        self.routes.address_of(key, self.addresses)
    }

    /// The address that a completion shows.
    pub fn source(&self, key: PeerKey) -> Address {
        if self.sources == Sources::Hidden {
            return NO_ADDRESS;
        }
        let inserted_elsewhere =
            || self.routes.address_of(key, self.reports.mirror.as_ref()?.borrow_mut().latest());
        self.address_of(key).or_else(inserted_elsewhere).unwrap_or(NO_ADDRESS)
    }

    pub fn completion(&self, receive: &Receive, envelope: &Envelope) -> Completion {
        Completion { source: self.source(envelope.label.source), ..plain_completion(receive, envelope) }
    }

    /// Gives a completion its real context and the flag of a released buffer, and returns where it goes.
    fn settle(&self, receive: &Receive, context_index: u8, completion: &mut Completion) -> Route {
        let released = self.shares.leave(receive);
        let ticket = Ticket { context: receive.context, flags: receive.flags };
        let (context, route) = self.reports.resolve(ticket, !receive.is_multiple() || !released.is_empty());
        (completion.context, completion.flags) = (context, completion.flags | released);
        Route { context_index, ..route }
    }

    /// Reports a receive whose buffer has been filled.
    pub fn complete(&self, receive: Receive, envelope: &Envelope) {
        let (mut completion, flags) = (self.completion(&receive, envelope), receive.flags | self.forced);
        let route = self.settle(&receive, envelope.context_index, &mut completion);
        let (bindings, sender) = (self.reports.bindings(route.context_index), envelope.label.source);
        let room = if flags.contains(Flags::DISCARD) { envelope.len } else { receive.buffer.len() as u64 };
        let truncated = envelope.len > room;
        if truncated {
            let text = format!(
                "a message of {} bytes from peer {} met a receive of {room}",
                envelope.len,
                Fingerprint::of(sender)
            );
            let failed =
                Failed::new(Completion { len: room, ..completion }, Failure::new(Fault::Truncated, text));
            bindings.queue_receive_failure(Failed { overflow: envelope.len - room, ..failed });
        } else if self.sources == Sources::Required && completion.source == NO_ADDRESS {
            let failure = Failure::new(Fault::UnknownSender, "the sender is not in the address vector");
            let sender = self.routes.strangers.get(&sender).copied().map(Box::new);
            bindings.queue_receive_failure(Failed { sender, ..Failed::new(completion, failure) });
        } else if flags.contains(Flags::REPORT) {
            bindings.queue_received(completion);
        } else if completion.flags.contains(Flags::MULTI_RECEIVE) {
            bindings.queue_received(Completion::bare(completion.context, Flags::MULTI_RECEIVE));
        }
        self.reports.count_by(Flags::RECEIVE | flags & Flags::REPORT, &route, truncated);
    }

    /// Fails a receive that a message has matched.
    pub fn fail(&self, receive: Receive, envelope: &Envelope, failure: Failure) {
        self.report_failure(
            &receive,
            envelope.context_index,
            Completion { len: 0, ..self.completion(&receive, envelope) },
            failure,
        );
    }

    pub fn fail_unmatched(&self, receive: Receive, context_index: u8, failure: Failure) {
        let class = receive.flags & (Flags::MESSAGE | Flags::TAGGED) | Flags::RECEIVE;
        self.report_failure(&receive, context_index, Completion::bare(receive.context, class), failure);
    }

    fn report_failure(
        &self,
        receive: &Receive,
        context_index: u8,
        mut completion: Completion,
        failure: Failure,
    ) {
        let route = self.settle(receive, context_index, &mut completion);
        self.reports.bindings(context_index).queue_receive_failure(Failed::new(completion, failure));
        self.reports.count_by(Flags::RECEIVE | receive.flags & Flags::REPORT, &route, true);
    }
}

#[inline(always)]
pub fn plain_completion(receive: &Receive, envelope: &Envelope) -> Completion {
    let Envelope { label, data, len, flags, .. } = *envelope;
    let buffer = receive.buffer.address();
    Completion { context: receive.context, flags, len, buffer, data, tag: label.tag, source: NO_ADDRESS }
}
