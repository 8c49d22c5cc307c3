//! Transfers by RDMA. `docs/verbs.md` draws the exchanges.
//!
//! The side that has the operation does the RDMA, as a *transfer*. The other side lends it *windows* of pinned
//! memory, a few at a time, so that pinning overlaps moving; or it *leases* a whole region once, and then has nothing
//! more to do. Whatever goes wrong, the transfer is given up and starts again in frames.

mod connection;
mod leases;
mod loans;
mod transfers;

use std::collections::VecDeque;

use crate::completion::Flags;
use crate::transport::Host as _;
use crate::transport::SystemTransport;
use crate::transport::frame::{Origin, Peer, RawFrame, Violation};

use super::arrivals::Arrivals;
use super::regions::Regions;
use super::reports::{Reports, Ticket};
use super::session::{Awaiting, Filling, Notice, Operation, Target, Traffic};
use super::{INJECT_LIMIT, wire};
use connection::Connection;
use leases::Leases;
use loans::Loans;
use transfers::Transfers;

/// The most that each side pins for one peer and one direction.
const PINNED_LIMIT: usize = 8 << 20;
const STEP_SHIFT: u32 = 10;
const OUT_OF_TURN: Violation = Violation(&"an RDMA step that fits no transfer");

/// The first windows are short, so that data moves soon; later ones spread the cost of a system call.
fn window_len(offset: usize) -> usize {
    offset.clamp(256 << 10, 2 << 20)
}

/// In the high bits of a [`wire::DIRECT`] frame's kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Words: queue pair, first sequence number, MTU, reads served at once.
    Connect,
    /// There will be no queue pair in this session.
    NoLink,
    /// Words: the queue pair that the sender has destroyed.
    Break,
    /// In place of a `PULL`. Words: offer, which is the transfer's number; length.
    Invite,
    /// In place of a `WRITE`. Words: transfer, key, address, length, data.
    AskToWrite,
    /// In place of a `READ`, with the same words.
    AskToRead,
    /// The next part. Words: transfer, length, address, remote key.
    Window,
    /// Words: a transfer that must be given up.
    NoWindow,
    /// Words: a transfer whose oldest window is done.
    Passed,
    /// Words: a transfer that no longer touches its windows.
    GiveUp,
    /// Words: key, base, length, address, remote key with the access flags above it.
    Lease,
    /// Words: key.
    Revoke,
}

impl Step {
    fn of(kind: u16) -> Option<Self> {
        use Step::*;
        let all = [
            Connect, NoLink, Break, Invite, AskToWrite, AskToRead, Window, NoWindow, Passed, GiveUp, Lease,
            Revoke,
        ];
        all.get(usize::from(kind >> STEP_SHIFT)).copied()
    }

    fn kind(self) -> u16 {
        wire::DIRECT | (self as u16) << STEP_SHIFT
    }

    fn say(self, traffic: &mut Traffic, words: &[u64]) {
        say(traffic, self.kind(), words, None);
    }
}

fn say(traffic: &mut Traffic, kind: u16, words: &[u64], completes: Option<Ticket>) {
    traffic.notices.push_back(Notice::Direct { kind, words: words.iter().copied().collect(), completes });
}

/// Allocated only for a peer with which RDMA has been tried.
#[derive(Default)]
pub struct Direct {
    /// First, so that the adapter stops before any memory is unpinned.
    connection: Connection,
    transfers: Transfers,
    loans: Loans,
    leases: Leases,
}

impl std::fmt::Debug for Direct {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Direct").finish_non_exhaustive()
    }
}

/// What has been put in a frame's way to the peer, and may go by RDMA instead.
pub struct Diversion<'a>(pub &'a mut Option<Box<Direct>>, pub &'a SystemTransport, pub Peer);

impl Diversion<'_> {
    /// Injects are left out: they must outlast a close, which RDMA does not.
    fn suits(&self, flags: Flags, len: usize) -> bool {
        len > INJECT_LIMIT
            && self.1.prefers_rdma(self.2, len)
            && !flags.contains(Flags::COPY)
            && self.0.as_ref().is_none_or(|direct| direct.connection.is_possible())
    }

    /// True if it has taken the first notice.
    #[inline]
    pub fn take_pull(&mut self, traffic: &mut Traffic) -> bool {
        let suits = |notice: &mut Notice| matches!(notice, Notice::Pull { filling, .. } if self.suits(filling.receive.flags, filling.wanted()));
        let Some(Notice::Pull { offer, filling }) = traffic.notices.pop_front_if(suits) else { return false };
        self.0.get_or_insert_default().loans.invite(offer, filling, traffic);
        true
    }

    /// True if it has taken the first request, which has not been started.
    #[inline]
    pub fn take_request(&mut self, traffic: &mut Traffic) -> bool {
        let Some(&Operation {
            ticket,
            target: Target::Region(remote),
            ref buffer,
            context_index: 0,
            atomic: None,
            ..
        }) = traffic.requests.items.front()
        else {
            return false;
        };
        let leases =
            self.0.as_ref().filter(|direct| direct.connection.is_possible()).map(|direct| &direct.leases);
        let leased = leases
            .filter(|_| !buffer.is_owned())
            .and_then(|leases| leases.find(remote, buffer.len(), ticket.flags));
        if leased.is_none() && !self.suits(ticket.flags, buffer.len()) {
            return false;
        }
        let Some(operation) = traffic.requests.finish_first() else { return false };
        self.0.get_or_insert_default().transfers.start(operation, leased, traffic);
        true
    }
}

impl Direct {
    /// Whether an operation of ours is under way.
    pub fn holds_fence(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Our operations, and the matched messages, that RDMA is moving.
    pub fn under_way(
        &self,
    ) -> (impl Iterator<Item = &Operation>, impl Iterator<Item = &super::session::Filling>) {
        (self.transfers.operations(), self.loans.fillings())
    }

    /// Whether anything waits for the peer.
    pub fn is_busy(&self) -> bool {
        self.holds_fence() || !self.loans.is_empty()
    }

    /// Whether polls must advance it though no frame comes.
    pub fn needs_polling(&self) -> bool {
        self.transfers.has_windows()
            || (self.is_busy() && self.connection.is_absent())
            || self.connection.link().is_some_and(|link| !link.queue.is_idle())
    }

    /// Has the next completion wake the helper.
    pub fn arm(&self) {
        self.connection.link().into_iter().for_each(|link| link.queue.arm());
    }

    /// Lets [`Self::advance`] notice an adapter that has stalled, which the peer's signs of life would hide.
    pub fn review(&mut self) {
        self.connection.ready().into_iter().for_each(|link| link.queue.review());
    }

    /// True if anything happened.
    #[inline(never)]
    pub fn advance(
        &mut self,
        (peer, traffic): (Peer, &mut Traffic),
        transport: &SystemTransport,
        reports: &Reports,
        regions: &mut Regions,
    ) -> bool {
        let (notices, is_wanted) = (traffic.notices.len(), self.is_busy() || self.leases.are_wanted());
        self.connection.advance(is_wanted, || transport.open_link(peer), traffic);
        let mut any = false;
        if let Some(link) = self.connection.ready() {
            self.loans.lend(link, regions, traffic);
            self.leases.grant(link, regions, traffic);
            match self.transfers.advance(link, reports, traffic) {
                Ok(advanced) => {
                    any = advanced;
                    if link.queue.has_worked() {
                        self.connection.failures = 0;
                    }
                }
                Err(failed) => {
                    if !failed.is_refusal() {
                        self.connection.failures += 1;
                        let peer = transport.describe(peer);
                        crate::warn_once!(
                            "RDMA with {peer} has failed ({failed}), so the transfer is copied. Check the link"
                        );
                    }
                    self.connection.tear_down(traffic);
                    self.transfers.give_up_all(traffic);
                }
            }
        } else if !self.connection.is_possible() {
            self.transfers.give_up_all(traffic);
        }
        if any && self.needs_polling() {
            // Another thread may be asleep, and the link is armed only by dozing again.
            transport.wake_helper_soon();
        }
        any || traffic.notices.len() != notices
    }

    /// Ends the adapter's access to a region that is being closed.
    pub fn withdraw(&mut self, key: u64, traffic: &mut Traffic) {
        self.loans.withdraw(key, traffic);
        self.leases.withdraw(key, traffic);
    }

    /// Ends the adapter's access to the buffers of a receive context that is being closed.
    pub fn orphan_receives(&mut self, context_index: u8, traffic: &mut Traffic) {
        self.loans.orphan_receives(context_index, traffic);
    }

    /// Hands all our transfers back to `traffic` if one is `chosen`: only the link's end stops what has been posted.
    pub fn give_up_if_any(&mut self, chosen: impl Fn(Ticket) -> bool, traffic: &mut Traffic) {
        if self.transfers.operations().any(|operation| chosen(operation.ticket)) {
            if self.connection.link().is_some() {
                self.connection.tear_down(traffic);
            }
            self.transfers.give_up_all(traffic);
        }
    }

    /// Ends the adapter's access to all memory, and returns what had not completed.
    pub fn end(self) -> (VecDeque<Ticket>, Vec<Awaiting>) {
        drop(self.connection);
        (self.transfers.into_tickets(), self.loans.into_fillings().map(Awaiting::Message).collect())
    }
}

impl Arrivals<'_> {
    pub(super) fn direct_step(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let step = Step::of(frame.kind).ok_or(OUT_OF_TURN)?;
        let words: [u64; 5] = std::array::from_fn(|index| frame.words.word(index));
        if self.closing {
            // The peer then asks again in frames, and is told why that fails.
            if matches!(step, Step::Connect | Step::Invite | Step::AskToWrite | Step::AskToRead) {
                let traffic = self.outlet.sessions.activate(from.peer);
                if step == Step::Invite {
                    Step::GiveUp.say(traffic, &[words[0]])
                } else {
                    Step::NoLink.say(traffic, &[])
                }
            }
            return Ok(());
        }
        let asked = matches!(step, Step::AskToWrite | Step::AskToRead)
            .then(|| self.consider_ask(from, step, frame.kind, words));
        let (Direct { connection, transfers, loans, leases }, traffic) =
            self.outlet.sessions.activate_direct(from.peer);
        match step {
            Step::Connect => connection.hear_offer(words)?,
            Step::NoLink | Step::Break => {
                if connection.hear_end(step, words[0]) {
                    transfers.give_up_all(traffic);
                }
            }
            Step::Invite => transfers.accept(words[0], words[1] as usize, traffic)?,
            Step::AskToWrite | Step::AskToRead => loans.begin(asked.ok_or(OUT_OF_TURN)?, traffic),
            Step::Window => transfers.add_window(words)?,
            Step::NoWindow => transfers.abandon(words[0]),
            Step::Passed => {
                if let Some(loan) = loans.pass(words[0])? {
                    self.finish_loan(from, loan)?;
                }
            }
            Step::GiveUp => {
                if let Some(mut filling) = loans.take_back(words[0])? {
                    let Filling { receive, .. } = &mut filling;
                    receive.flags |= Flags::COPY;
                    traffic.notices.push_back(Notice::Pull { offer: words[0], filling });
                }
            }
            Step::Lease => leases.accept(words),
            Step::Revoke => leases.revoke(words[0]),
        }
        Ok(())
    }
}
