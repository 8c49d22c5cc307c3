//! What an endpoint does with each frame, and with a peer's end.

use crate::completion::{Completion, Flags};
use crate::sys::span::Span;
use crate::transport::frame::{Origin, RawFrame, Sink, Violation};
use crate::transport::frame::{SessionEnd, SessionMerge};

use super::collective::{self, Collectives, Heading};
use super::inbox::{Body, Envelope, Held, Inbox, Receive};
use super::limits::{Throttle, UDP_LONG_LIMIT, fits_answer_window};
use super::matching::Label;
use super::outlet::{Outlet, Sources};
use super::regions::{Regions, Remote};
use super::session::{Answer, Arriving, Awaiting, Filling};
use super::shared_receives::SharedReceives;
use super::wire::{self, Refusal};
use super::{Ledger, Resources};

pub type Handled = Result<(), Violation>;

/// Takes the usual frame by the shortest way, and builds [`Arrivals`] only for the others.
pub struct Intake<'a> {
    ledger: &'a mut Ledger,
    resources: &'a mut Resources,
    /// The last frame used up the posted receives. The application is likely to post more before it polls again, which
    /// saves the messages behind it a copy and a stay in the unexpected queue.
    should_pause: bool,
}

impl Sink for Intake<'_> {
    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Handled {
        let RawFrame { kind, words, payload } = frame;
        if kind & (wire::OPCODE | wire::CONTEXT_INDEX) == wire::SHORT
            && self.ledger.sources == Sources::Hidden
            && let Some(left) = self.ledger.inbox.deliver_to_front(
                envelope(from, &frame, payload.len() as u64),
                payload,
                &self.ledger.reports.first,
            )
        {
            self.should_pause = left == 0;
            return Ok(());
        }
        self.should_pause = false;
        self.any_frame(from, kind, words, payload)
    }

    #[inline(always)]
    fn should_pause(&mut self) -> bool {
        self.should_pause
    }

    fn session_ended(&mut self, SessionEnd { peer, key, consumed, failure, .. }: SessionEnd) {
        Arrivals::new(self.ledger, self.resources).end_session(peer, key, consumed, failure);
    }

    fn session_merged(&mut self, SessionMerge { from, alias, into, key, .. }: SessionMerge) {
        Arrivals::new(self.ledger, self.resources).merge((from, alias), (into, key));
    }
}

impl<'a> Intake<'a> {
    #[inline(always)]
    pub fn new(ledger: &'a mut Ledger, resources: &'a mut Resources) -> Self {
        Self { ledger, resources, should_pause: false }
    }

    /// Takes the frame in parts, which stay in registers until this is really called.
    #[inline(never)]
    fn any_frame(&mut self, from: Origin<'_>, kind: u16, words: Span<'_>, payload: Span<'_>) -> Handled {
        Arrivals::new(self.ledger, self.resources).frame(from, RawFrame { kind, words, payload })
    }
}

pub struct Arrivals<'a> {
    pub inbox: &'a mut Inbox,
    pub outlet: Outlet<'a>,
    pub shared: Option<&'a mut SharedReceives>,
    pub collectives: &'a mut Collectives,
    pub regions: &'a mut Regions,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`], as far as the endpoint serves them.
    pub remote_access: Flags,
    pub closing: bool,
}

#[inline(always)]
fn envelope(from: Origin<'_>, frame: &RawFrame<'_>, len: u64) -> Envelope {
    let label = Label { source: from.key, tag: frame.words.word(0) };
    Envelope {
        label,
        data: frame.words.word(1),
        len,
        flags: wire::message_flags(frame.kind),
        context_index: wire::context_index(frame.kind),
    }
}

impl<'a> Arrivals<'a> {
    #[inline(always)]
    pub fn new(ledger: &'a mut Ledger, resources: &'a mut Resources) -> Self {
        let addresses = ledger.address_vector.and_then(|index| resources.address_vectors.get(index));
        let addresses = addresses.unwrap_or(&resources.no_addresses);
        Self {
            inbox: &mut ledger.inbox,
            outlet: Outlet {
                reports: &ledger.reports,
                sessions: &mut ledger.sessions,
                addresses,
                routes: &mut ledger.routes,
                shares: &resources.shares,
                sources: ledger.sources,
                forced: ledger.sharing.map_or(Flags::empty(), |sharing| sharing.forced),
            },
            shared: ledger.sharing.and_then(|sharing| resources.shared_receives.get_mut(sharing.index)),
            collectives: &mut ledger.collectives,
            regions: resources.regions.open_to(ledger.auth_key),
            remote_access: ledger.remote_access,
            closing: ledger.closing,
        }
    }

    #[inline(always)]
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Handled {
        let word = |index| frame.words.word(index);
        let remote = || Remote { key: word(0), address: word(1) };
        let context_index = wire::context_index(frame.kind);
        if self.outlet.sources == Sources::Required {
            self.outlet.routes.strangers.entry(from.key).or_insert_with(|| from.name());
        }
        match frame.kind & wire::OPCODE {
            wire::SHORT => {
                let envelope = envelope(from, &frame, frame.payload.len() as u64);
                self.short_message(from, envelope, frame.payload)
            }
            wire::LONG => self.start_message(from, envelope(from, &frame, word(2)), frame.payload),
            wire::OFFER => {
                let envelope = envelope(from, &frame, word(2));
                self.match_or_hold(Held::new(from.peer, envelope, Body::Offered(word(3))))
            }
            wire::WRITE => {
                let (remote, len, data) =
                    (remote(), word(2), (frame.kind & wire::DATA != 0).then(|| word(3)));
                self.check_request(from, 0)?;
                self.consider_lease(from, remote.key);
                self.start(
                    from,
                    Arriving::Write { remote, len, data, context_index, refusal: None },
                    frame.payload,
                )
            }
            wire::READ => {
                let (remote, len) = (remote(), word(2) as usize);
                self.check_request(from, 0)?;
                self.consider_lease(from, remote.key);
                self.answer(
                    from,
                    self.admit(Flags::REMOTE_READ).map_or_else(Answer::Refused, |()| Answer::Region {
                        remote,
                        len,
                        context_index,
                    }),
                );
                Ok(())
            }
            wire::MORE => {
                let (arriving, received) = self.take_arriving(from)?;
                self.advance(from, arriving, received, frame.payload)
            }
            wire::ABANDON => {
                match self.take_arriving(from)?.0 {
                    Arriving::Matched(filling) => {
                        self.refused(from, Awaiting::Message(filling), Refusal::Closing)
                    }
                    Arriving::Unmatched(..) => {}
                    Arriving::Collective(message) => {
                        _ = message.release(&mut self.inbox.budget, self.outlet.sessions)
                    }
                    Arriving::Write { .. } => self.answer(from, Answer::Refused(Refusal::Closing)),
                }
                Ok(())
            }
            wire::PULL => self.pull(from, word(0) as usize, word(1) as usize),
            wire::THROTTLE => {
                self.outlet.sessions.get(from.peer).throttled = Throttle::from_word(word(0));
                Ok(())
            }
            wire::PART => self.part(from, frame.payload),
            wire::DONE => (0..word(0)).try_for_each(|_| self.write_done(from)),
            wire::REFUSED => self.first_refused(from, word(0)),
            wire::ATOMIC => self.execute_atomic(from, frame),
            wire::COLLECTIVE => {
                let heading = Heading::of(std::array::from_fn(word));
                let message = collective::Message::new(from.peer, heading, word(4));
                self.start_collective(from, message, frame.payload)
            }
            wire::DIRECT | wire::DIRECT_REQUEST => self.direct_step(from, frame),
            _ => Err(Violation(&"a frame of unknown kind")),
        }
    }

    #[inline(always)]
    fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        self.inbox.take_receive(envelope, self.shared.as_deref_mut(), self.outlet.shares)
    }

    #[inline(always)]
    fn short_message(&mut self, from: Origin<'_>, envelope: Envelope, payload: Span<'_>) -> Handled {
        let Some(mut receive) = self.take_receive(&envelope) else {
            let held = Held::new(from.peer, envelope, Body::copy_of(payload));
            return self.inbox.hold(held, self.outlet.sessions);
        };
        receive.buffer.write(0, payload);
        self.outlet.complete(receive, &envelope);
        // Empty messages never use up a multi-receive buffer.
        if payload.is_empty() { self.note_completion(from, envelope.context_index) } else { Ok(()) }
    }

    fn match_or_hold(&mut self, held: Held) -> Handled {
        match self.take_receive(&held.envelope) {
            Some(receive) => {
                held.deliver(receive, &mut self.outlet);
                Ok(())
            }
            None => self.inbox.hold(held, self.outlet.sessions),
        }
    }

    fn note_completion(&mut self, from: Origin<'_>, context_index: u8) -> Handled {
        let unread = self.outlet.reports.bindings(context_index).unread();
        self.inbox.budget.note_completion(unread, from.peer, self.outlet.sessions)
    }

    /// For a request that needs an answer, with the bytes that it fetches.
    #[inline(always)]
    pub fn check_request(&mut self, from: Origin<'_>, fetched: usize) -> Handled {
        let traffic = self.outlet.sessions.traffic(from.peer);
        if traffic.arriving.is_some() {
            Err(Violation(&"a request inside another"))
        } else if !fits_answer_window(traffic.answers.items.len(), fetched) {
            Err(Violation(&"more requests than may be unanswered"))
        } else {
            Ok(())
        }
    }

    fn start_message(&mut self, from: Origin<'_>, envelope: Envelope, payload: Span<'_>) -> Handled {
        if envelope.len > UDP_LONG_LIMIT as u64 || self.outlet.sessions.traffic(from.peer).arriving.is_some()
        {
            return Err(Violation(&"a message that is too long or out of turn"));
        }
        let arriving = match self.take_receive(&envelope) {
            Some(receive) => Arriving::Matched(Filling { receive, envelope }),
            None => Arriving::Unmatched(envelope, Vec::with_capacity(envelope.len as usize)),
        };
        self.advance(from, arriving, 0, payload)
    }

    fn start(&mut self, from: Origin<'_>, arriving: Arriving, payload: Span<'_>) -> Handled {
        if self.outlet.sessions.traffic(from.peer).arriving.is_some() {
            return Err(Violation(&"a request inside another"));
        }
        self.advance(from, arriving, 0, payload)
    }

    #[inline(always)]
    fn start_collective(
        &mut self,
        from: Origin<'_>,
        mut message: collective::Message,
        payload: Span<'_>,
    ) -> Handled {
        let (budget, sessions) = (&mut self.inbox.budget, &mut *self.outlet.sessions);
        if message.len != payload.len() as u64 || sessions.traffic(from.peer).arriving.is_some() {
            return self.start(from, Arriving::Collective(message), payload);
        }
        // Charging a single frame is quicker than finding out whether a round expects it.
        let handled = message.append(payload, false, budget, sessions);
        self.collectives.hear(from.key, message, budget, sessions);
        sessions.want_attention();
        handled
    }

    fn take_arriving(&mut self, from: Origin<'_>) -> Result<(Arriving, u64), Violation> {
        self.outlet
            .sessions
            .traffic(from.peer)
            .arriving
            .take()
            .ok_or(Violation(&"the rest of a request never begun"))
    }

    fn advance(
        &mut self,
        from: Origin<'_>,
        mut arriving: Arriving,
        received: u64,
        payload: Span<'_>,
    ) -> Handled {
        let len = match &arriving {
            Arriving::Matched(Filling { envelope, .. }) | Arriving::Unmatched(envelope, _) => envelope.len,
            Arriving::Write { len, .. } => *len,
            Arriving::Collective(message) => message.len,
        };
        if payload.len() as u64 > len - received {
            self.outlet.sessions.traffic(from.peer).arriving = Some((arriving, received));
            return Err(Violation(&"more payload than it announced"));
        }
        let mut handled = Ok(());
        match &mut arriving {
            Arriving::Matched(filling) => filling.receive.buffer.write(received as usize, payload),
            Arriving::Unmatched(_, bytes) => payload.append_to(bytes),
            Arriving::Collective(message) => {
                let is_expected = self.collectives.expects(message, from.key);
                handled = message.append(payload, is_expected, &mut self.inbox.budget, self.outlet.sessions);
            }
            Arriving::Write { refusal: Some(_), .. } => {}
            Arriving::Write { remote, refusal, .. } => {
                match self
                    .admit(Flags::REMOTE_WRITE)
                    .and_then(|()| self.regions.open(*remote, len, Flags::REMOTE_WRITE))
                {
                    Ok((region, offset)) => region.memory.write(offset + received as usize, payload),
                    Err(reason) => *refusal = Some(reason),
                }
            }
        }
        let received = received + payload.len() as u64;
        if received < len {
            self.outlet.sessions.traffic(from.peer).arriving = Some((arriving, received));
            handled
        } else {
            handled.and(self.finish(from, arriving))
        }
    }

    fn finish(&mut self, from: Origin<'_>, arrived: Arriving) -> Handled {
        match arrived {
            Arriving::Matched(Filling { receive, envelope }) => self.outlet.complete(receive, &envelope),
            Arriving::Unmatched(envelope, bytes) => {
                return self.match_or_hold(Held::new(from.peer, envelope, Body::Bytes(bytes)));
            }
            Arriving::Write { refusal: Some(refusal), .. } => self.answer(from, Answer::Refused(refusal)),
            Arriving::Write { remote, len, data, context_index, .. } => {
                self.answer(from, Answer::Done(1));
                let event = (Flags::RMA | Flags::REMOTE_WRITE, context_index);
                return self.report_access(from, event, Some(remote.key), (len, data));
            }
            Arriving::Collective(message) => {
                self.collectives.hear(from.key, message, &mut self.inbox.budget, self.outlet.sessions);
                self.outlet.sessions.want_attention();
            }
        }
        Ok(())
    }

    /// Tells the application of a peer's RMA or atomic. `changed` is the key of the region, if that was written.
    #[inline(always)]
    pub fn report_access(
        &mut self,
        from: Origin<'_>,
        (event, context_index): (Flags, u8),
        changed: Option<u64>,
        (len, data): (u64, Option<u64>),
    ) -> Handled {
        let bindings = self.outlet.reports.bindings(context_index);
        if let Some(data) = data {
            let source = self.outlet.source(from.key);
            bindings.queue_received(Completion {
                len,
                data,
                source,
                ..Completion::bare(0, event | Flags::DATA)
            });
        }
        bindings.count(event, false);
        changed.into_iter().for_each(|key| self.regions.count_change(key));
        data.map_or(Ok(()), |_| self.note_completion(from, context_index))
    }

    pub fn admit(&self, access: Flags) -> Result<(), Refusal> {
        match (self.closing, self.remote_access.contains(access)) {
            (true, _) => Err(Refusal::Closing),
            (_, false) => Err(Refusal::Forbidden),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub fn answer(&mut self, to: Origin<'_>, answer: Answer) {
        let answers = &mut self.outlet.sessions.activate(to.peer).answers.items;
        match (answers.back_mut(), answer) {
            (Some(Answer::Done(count)), Answer::Done(more)) => *count += more,
            (_, answer) => answers.push_back(answer),
        }
    }

    fn pull(&mut self, from: Origin<'_>, offer: usize, len: usize) -> Handled {
        let offers = &mut self.outlet.sessions.traffic(from.peer).offers;
        let answer = match offers.get_mut(offer) {
            Some(None) => {
                offers.remove(offer);
                Answer::Refused(Refusal::Closing)
            }
            slot => {
                let taken = slot.and_then(|slot| slot.take_if(|offer| len <= offer.buffer.len()));
                let taken = taken.ok_or(Violation(&"a pull of something never offered"))?;
                offers.remove(offer);
                Answer::Payload { offer: taken, len }
            }
        };
        self.answer(from, answer);
        Ok(())
    }
}
