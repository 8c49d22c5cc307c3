//! Sends what is queued for one peer, as far as the path has room.

use crate::completion::Flags;
use crate::sys::span::Span;
use crate::transport::SystemTransport;
use crate::transport::frame::{MAX_PAYLOAD, Peer};
use crate::transport::{Host as _, Transport as _};

use super::direct::{Direct, Diversion};
use super::limits::{MESSAGE_OVERHEAD, Throttle, fits_answer_window};
use super::regions::Regions;
use super::reports::{Reports, Ticket};
use super::session::{
    Answer, Awaiting, Expected, Notice, Offer, Operation, Session, Stream, Target, Traffic,
};
use super::wire::{self, AWAITS_DELIVERY};

/// A peer that keeps up could otherwise hold the poll for a whole transfer, while nothing is received.
const BYTES_PER_TURN: usize = 256 << 10;

/// True if anything was sent or completed. `in_poll` says that nothing more is about to be posted.
pub fn advance(
    (peer, session): (Peer, &mut Session),
    transport: &mut SystemTransport,
    reports: &Reports,
    regions: &mut Regions,
    in_poll: bool,
) -> bool {
    let Some(traffic) = session.traffic.as_deref_mut() else { return false };
    let by_rdma = |direct: &mut Option<Box<Direct>>,
                   traffic: &mut Traffic,
                   transport: &SystemTransport,
                   regions: &mut Regions| {
        direct.as_mut().is_some_and(|direct| direct.advance((peer, traffic), transport, reports, regions))
    };
    // What is left to send at close is bounded, and the peer's application may not be back for hours.
    let throttled = if transport.is_closing() { Throttle::Off } else { session.throttled };
    let direct = &mut session.direct;
    let mut advanced = by_rdma(direct, traffic, transport, regions);
    let mut last_kind = 0;
    // What one turn diverts to RDMA has steps to send in another.
    loop {
        let mut turn =
            Turn { transport, reports, peer, throttled, direct, effort: 0, last_kind, has_diverted: false };
        advanced |= turn.take(traffic, regions);
        last_kind = turn.last_kind;
        if !turn.has_diverted {
            break;
        }
        by_rdma(direct, traffic, transport, regions);
    }
    if advanced {
        if in_poll { transport.flush(peer) } else { transport.end_batch(peer, last_kind) }
    }
    if (advanced || !in_poll) && (traffic.has_to_send() || !traffic.unconfirmed.is_empty()) {
        transport.await_room(peer);
    }
    session.backlogged = !(traffic.requests.items.is_empty() && traffic.notices.is_empty());
    advanced
}

/// Whether going on with the first request could add to what its receiver keeps. Only a collective's message can be
/// long enough to be worth stopping midway.
fn is_kept_by_receiver(requests: &Stream<Operation>) -> bool {
    let Operation { target, ticket, .. } = &requests.items[0];
    match target {
        Target::Member(_) => true,
        _ if requests.progress.is_some() => false,
        Target::Tag(_) => true,
        Target::Region(_) => ticket.flags.contains(Flags::DATA),
    }
}

fn has_room_for_answer(operation: &Operation, unanswered: usize) -> bool {
    let fetches = operation.atomic.as_ref().is_some_and(|atomic| atomic.inputs.is_some());
    !matches!(operation.target, Target::Region(_))
        || fits_answer_window(unanswered, if fetches { operation.buffer.len() } else { 0 })
}

struct Turn<'a> {
    transport: &'a mut SystemTransport,
    reports: &'a Reports,
    peer: Peer,
    throttled: Throttle,
    direct: &'a mut Option<Box<Direct>>,
    has_diverted: bool,
    /// Frames and payload bytes sent so far.
    effort: usize,
    last_kind: u16,
}

/// The path is full, or the turn is over.
struct Blocked;

type Sent<T = ()> = Result<T, Blocked>;

impl Turn<'_> {
    fn take(&mut self, traffic: &mut Traffic, regions: &mut Regions) -> bool {
        if !traffic.unconfirmed.is_empty() {
            let consumed = self.transport.consumed(self.peer);
            while let Some((_, ticket)) =
                traffic.unconfirmed.pop_front_if(|(mark, _)| consumed.has_reached(*mark))
            {
                self.reports.transmitted(ticket);
                self.effort += 1;
            }
        }
        if traffic.has_to_send() && self.notices(traffic).is_ok() {
            let first_went =
                if traffic.answers_first { self.answers(traffic, regions) } else { self.requests(traffic) };
            _ = if traffic.answers_first { self.requests(traffic) } else { self.answers(traffic, regions) };
            traffic.answers_first ^= first_went.is_err() && self.effort > 0;
        }
        self.effort > 0 || self.has_diverted
    }

    fn send(&mut self, kind: u16, words: &[u64], payload: Span<'_>) -> Sent {
        self.transport
            .send(self.peer, kind, words, payload)
            .then(|| (self.effort, self.last_kind) = (self.effort + 1 + payload.len(), kind))
            .ok_or(Blocked)
    }

    fn stream(&mut self, kind: u16, words: &[u64], payload: Span<'_>) -> Sent<usize> {
        if self.effort >= BYTES_PER_TURN && !self.transport.has_partial_burst(self.peer) {
            return Err(Blocked);
        }
        let len = self.transport.stream(self.peer, kind, words, payload).ok_or(Blocked)?;
        (self.effort, self.last_kind) = (self.effort + 1 + len, kind);
        Ok(len)
    }

    fn notices(&mut self, traffic: &mut Traffic) -> Sent {
        while !traffic.notices.is_empty() {
            if Diversion(self.direct, self.transport, self.peer).take_pull(traffic) {
                self.has_diverted = true;
                continue;
            }
            match &traffic.notices[0] {
                Notice::Pull { offer, filling } => {
                    self.send(wire::PULL, &[*offer, filling.wanted() as u64], Span::EMPTY)?
                }
                Notice::Throttle(throttle) => {
                    self.send(wire::THROTTLE, &[*throttle as u64], Span::EMPTY)?;
                    if *throttle == Throttle::Stop {
                        // The helper's visits are how the budget learns whether the application is waiting.
                        self.transport.wake_helper_soon();
                    }
                }
                Notice::Abandon => self.send(wire::ABANDON, &[], Span::EMPTY)?,
                Notice::Direct { kind, words, .. } => self.send(*kind, words, Span::EMPTY)?,
            }
            match traffic.notices.pop_front() {
                Some(Notice::Pull { filling, .. }) => traffic
                    .expected
                    .items
                    .push_back(Expected { len: filling.wanted(), awaiting: Awaiting::Message(filling) }),
                Some(Notice::Direct { completes: Some(ticket), .. }) => self.left(ticket, traffic),
                _ => {}
            }
        }
        Ok(())
    }

    fn requests(&mut self, traffic: &mut Traffic) -> Sent {
        while let Some(flags) = traffic.requests.items.front().map(|operation| operation.ticket.flags) {
            if self.throttled == Throttle::Stop && is_kept_by_receiver(&traffic.requests) {
                break;
            }
            if traffic.requests.progress.is_none() {
                let holds_fence = || {
                    traffic.holds_fence() || self.direct.as_ref().is_some_and(|direct| direct.holds_fence())
                };
                if flags.contains(Flags::FENCE) && holds_fence() {
                    break;
                } else if Diversion(self.direct, self.transport, self.peer).take_request(traffic) {
                    self.has_diverted = true;
                    continue;
                } else if !has_room_for_answer(&traffic.requests.items[0], traffic.expected.items.len()) {
                    break;
                }
            }
            let offer = traffic.offers.vacant_key() as u64;
            let offered = self.request(&traffic.requests.items[0], &mut traffic.requests.progress, offer)?;
            let Some(Operation { ticket, buffer, target, .. }) = traffic.requests.finish_first() else {
                break;
            };
            if buffer.is_owned() {
                traffic.injects_queued -= buffer.len() + MESSAGE_OVERHEAD;
            }
            match target {
                Target::Tag(tag) if offered => {
                    traffic.offers_made += 1;
                    traffic.offers.insert(Some(Offer { ticket, buffer, tag, serial: traffic.offers_made }));
                }
                Target::Tag(_) | Target::Member(_) => self.left(ticket, traffic),
                Target::Region(_) if ticket.flags.contains(Flags::READ) => {
                    let len = buffer.len();
                    traffic
                        .expected
                        .items
                        .push_back(Expected { awaiting: Awaiting::Read(ticket, buffer), len });
                }
                Target::Region(_) => {
                    traffic.expected.items.push_back(Expected { awaiting: Awaiting::Write(ticket), len: 0 })
                }
            }
        }
        Ok(())
    }

    /// Sends the rest of a request. True if it went as an offer, with the number `offer`.
    fn request(&mut self, operation: &Operation, progress: &mut Option<usize>, offer: u64) -> Sent<bool> {
        let Operation { ticket: Ticket { flags, .. }, data, target, ref buffer, context_index, ref atomic } =
            *operation;
        // An answer says that it was delivered, and would only wait behind a prompt acknowledgement.
        let flags = if matches!(target, Target::Region(_)) { flags - AWAITS_DELIVERY } else { flags };
        let (len, kind) = (buffer.len(), |opcode| {
            wire::kind(opcode, flags) | u16::from(context_index) << wire::CONTEXT_SHIFT
        });
        let is_offer = flags.contains(Flags::MATCH_COMPLETE)
            || !buffer.is_owned() && len > self.throttled.eager_limit(self.transport.is_on_udp(self.peer));
        if let (Some(atomic), Target::Region(remote)) = (atomic, target) {
            let words = [remote.key, remote.address, atomic.terms(len), data];
            return atomic
                .with_payload(buffer, |payload| self.send(kind(wire::ATOMIC), &words, payload))
                .map(|()| false);
        }
        let mut sent = match (*progress, target) {
            (Some(sent), _) => sent,
            (None, Target::Tag(tag)) if is_offer => {
                return self
                    .send(kind(wire::OFFER), &[tag, data, len as u64, offer], Span::EMPTY)
                    .map(|()| true);
            }
            (None, Target::Tag(tag)) => match buffer.whole() {
                Some(payload) if len <= MAX_PAYLOAD => {
                    self.send(kind(wire::SHORT), &[tag, data], payload).map(|()| len)?
                }
                _ => self.stream(kind(wire::LONG), &[tag, data, len as u64], buffer.run_at(0))?,
            },
            (None, Target::Member(heading)) => {
                self.stream(wire::COLLECTIVE, &heading.words(len), buffer.run_at(0))?
            }
            (None, Target::Region(remote)) if flags.contains(Flags::READ) => self
                .send(kind(wire::READ), &[remote.key, remote.address, len as u64], Span::EMPTY)
                .map(|()| len)?,
            (None, Target::Region(remote)) => self.stream(
                kind(wire::WRITE),
                &[remote.key, remote.address, len as u64, data],
                buffer.run_at(0),
            )?,
        };
        while sent < len {
            *progress = Some(sent);
            sent += self.stream(kind(wire::MORE), &[], buffer.run_at(sent))?;
        }
        Ok(false)
    }

    fn answers(&mut self, traffic: &mut Traffic, regions: &mut Regions) -> Sent {
        while let Some(answer) = traffic.answers.items.front_mut() {
            let sent = traffic.answers.progress.unwrap_or(0);
            let (now_sent, len) = match *answer {
                Answer::Payload { ref offer, len } => {
                    let kind = wire::kind(wire::PART, offer.ticket.flags);
                    (self.stream(kind, &[], offer.buffer.run_at(sent).take(len - sent))?, len)
                }
                Answer::Region { remote, len, .. } => {
                    match regions.open(remote, len as u64, Flags::REMOTE_READ) {
                        Ok((region, offset)) => (
                            self.stream(
                                wire::PART,
                                &[],
                                region.memory.run_at(offset + sent).take(len - sent),
                            )?,
                            len,
                        ),
                        Err(refusal) => {
                            *answer = Answer::Refused(refusal);
                            continue;
                        }
                    }
                }
                Answer::Fetched(ref fetched) => {
                    self.send(wire::PART, &[], fetched.span()).map(|()| (0, 0))?
                }
                Answer::Done(count) => self.send(wire::DONE, &[count], Span::EMPTY).map(|()| (0, 0))?,
                Answer::Refused(refusal) => {
                    self.send(wire::REFUSED, &[refusal as u64], Span::EMPTY).map(|()| (0, 0))?
                }
            };
            if sent + now_sent < len {
                traffic.answers.progress = Some(sent + now_sent);
                continue;
            }
            match traffic.answers.finish_first() {
                Some(Answer::Payload { offer, .. }) => self.left(offer.ticket, traffic),
                Some(Answer::Region { context_index, .. }) => {
                    self.reports.bindings(context_index).count(Flags::REMOTE_READ, false)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The last byte of a send is on the path.
    fn left(&mut self, ticket: Ticket, traffic: &mut Traffic) {
        if ticket.flags.intersects(AWAITS_DELIVERY) {
            traffic.unconfirmed.push_back((self.transport.sent(self.peer), ticket));
        } else {
            self.reports.transmitted(ticket);
        }
    }
}
