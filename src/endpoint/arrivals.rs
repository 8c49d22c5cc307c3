//! What an endpoint does with each frame, and with a peer's end.

use crate::completion::{Completion, Flags, NO_ADDRESS};
use crate::error::Failure;
use crate::path::frame::{Frame, Mark, Origin, Sink, Violation};
use crate::sys::span::Span;

use super::LONG_LIMIT;
use super::inbox::{Body, Envelope, Held, Inbox, Outlet};
use super::matching::Label;
use super::regions::{Regions, Remote};
use super::routes::Routes;
use super::session::{Answer, Arriving, Awaiting, Expected, Filling};
use super::wire::{self, Refusal};

type Handled = Result<(), Violation>;

const UNEXPECTED_ANSWER: Violation = Violation(&"an answer that fits no request");

pub struct Arrivals<'a> {
    pub inbox: &'a mut Inbox,
    pub outlet: Outlet<'a>,
    pub routes: &'a mut Routes,
    pub regions: &'a mut Regions,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`], as far as the endpoint serves them.
    pub remote_access: Flags,
    pub closing: bool,
}

impl Sink for Arrivals<'_> {
    #[inline(always)]
    fn frame(&mut self, from: Origin, frame: Frame<'_>) -> Handled {
        if frame.kind & wire::OPCODE != wire::SHORT {
            return self.other_frame(from, frame);
        }
        let envelope = envelope(from, &frame, frame.payload.len() as u64);
        match self.inbox.take_receive(&envelope) {
            Some(mut receive) => {
                receive.buffer.write(0, frame.payload);
                self.inbox.complete(receive, &envelope, &self.outlet);
            }
            None => self.hold_copy(from, envelope, frame.payload),
        }
        Ok(())
    }

    fn down(&mut self, from: Origin, consumed: Mark, failure: Failure) {
        self.end_session(from, consumed, failure);
    }
}

#[inline(always)]
fn envelope(from: Origin, frame: &Frame<'_>, len: u64) -> Envelope {
    let label = Label { source: from.id, tag: frame.words.word(0) };
    Envelope { label, data: frame.words.word(1), len, flags: wire::message_flags(frame.kind) }
}

impl Arrivals<'_> {
    #[inline(never)]
    fn hold_copy(&mut self, from: Origin, envelope: Envelope, payload: Span<'_>) {
        self.inbox.hold(from.peer, Held { envelope, body: Body::copy_of(payload) }, self.outlet.sessions);
    }

    #[inline(never)]
    fn other_frame(&mut self, from: Origin, frame: Frame<'_>) -> Handled {
        let word = |index| frame.words.word(index);
        let remote = || Remote { key: word(0), address: word(1) };
        match frame.kind & wire::OPCODE {
            wire::LONG => self.start_message(from, envelope(from, &frame, word(2)), frame.payload),
            wire::OFFER => {
                let body = Body::Offered { peer: from.peer, offer: word(3) };
                self.offer(from, Held { envelope: envelope(from, &frame, word(2)), body });
                Ok(())
            }
            wire::WRITE => {
                let (remote, len, data) =
                    (remote(), word(2), (frame.kind & wire::DATA != 0).then(|| word(3)));
                self.start(from, Arriving::Write { remote, len, data, refusal: None }, frame.payload)
            }
            wire::READ => {
                let (remote, len) = (remote(), word(2) as usize);
                self.answer(
                    from,
                    self.admit(Flags::REMOTE_READ)
                        .map_or_else(Answer::Refused, |()| Answer::Region { remote, len }),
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
                    Arriving::Write { .. } => self.answer(from, Answer::Refused(Refusal::Closing)),
                }
                Ok(())
            }
            wire::PULL => self.pull(from, word(0) as usize, word(1) as usize),
            wire::THROTTLE => {
                self.outlet.sessions.get(from.peer).throttled = word(0) != 0;
                Ok(())
            }
            wire::PART => self.part(from, frame.payload),
            wire::DONE => (0..word(0)).try_for_each(|_| self.write_done(from)),
            wire::REFUSED => {
                let refusal = Refusal::from_word(word(0)).ok_or(UNEXPECTED_ANSWER)?;
                let expected = self
                    .outlet
                    .sessions
                    .traffic(from.peer)
                    .expected
                    .finish_first()
                    .ok_or(UNEXPECTED_ANSWER)?;
                self.refused(from, expected.awaiting, refusal);
                Ok(())
            }
            _ => Err(Violation(&"a frame of unknown kind")),
        }
    }

    fn offer(&mut self, from: Origin, held: Held) {
        match self.inbox.take_receive(&held.envelope) {
            Some(receive) => self.inbox.deliver_held(receive, held, &mut self.outlet),
            None => self.inbox.hold(from.peer, held, self.outlet.sessions),
        }
    }

    fn start_message(&mut self, from: Origin, envelope: Envelope, payload: Span<'_>) -> Handled {
        if envelope.len > LONG_LIMIT as u64 || self.outlet.sessions.traffic(from.peer).arriving.is_some() {
            return Err(Violation(&"a message that is too long or out of turn"));
        }
        let arriving = match self.inbox.take_receive(&envelope) {
            Some(receive) => Arriving::Matched(Filling { receive, envelope }),
            None => Arriving::Unmatched(envelope, Vec::with_capacity(envelope.len as usize)),
        };
        self.advance(from, arriving, 0, payload)
    }

    fn start(&mut self, from: Origin, arriving: Arriving, payload: Span<'_>) -> Handled {
        if self.outlet.sessions.traffic(from.peer).arriving.is_some() {
            return Err(Violation(&"a request inside another"));
        }
        self.advance(from, arriving, 0, payload)
    }

    fn take_arriving(&mut self, from: Origin) -> Result<(Arriving, u64), Violation> {
        self.outlet
            .sessions
            .traffic(from.peer)
            .arriving
            .take()
            .ok_or(Violation(&"the rest of a request never begun"))
    }

    fn advance(&mut self, from: Origin, mut arriving: Arriving, received: u64, payload: Span<'_>) -> Handled {
        let len = match &arriving {
            Arriving::Matched(Filling { envelope, .. }) | Arriving::Unmatched(envelope, _) => envelope.len,
            Arriving::Write { len, .. } => *len,
        };
        if payload.len() as u64 > len - received {
            self.outlet.sessions.traffic(from.peer).arriving = Some((arriving, received));
            return Err(Violation(&"more payload than it announced"));
        }
        match &mut arriving {
            Arriving::Matched(filling) => filling.receive.buffer.write(received as usize, payload),
            Arriving::Unmatched(_, bytes) => payload.append_to(bytes),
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
        } else {
            self.finish(from, arriving);
        }
        Ok(())
    }

    fn finish(&mut self, from: Origin, arrived: Arriving) {
        match arrived {
            Arriving::Matched(Filling { receive, envelope }) => {
                self.inbox.complete(receive, &envelope, &self.outlet)
            }
            Arriving::Unmatched(envelope, bytes) => match self.inbox.take_receive(&envelope) {
                Some(mut receive) => {
                    receive.buffer.write(0, Span::from(&bytes[..]));
                    self.inbox.complete(receive, &envelope, &self.outlet);
                }
                None => self.inbox.hold(
                    from.peer,
                    Held { envelope, body: Body::Bytes(bytes) },
                    self.outlet.sessions,
                ),
            },
            Arriving::Write { refusal: Some(refusal), .. } => self.answer(from, Answer::Refused(refusal)),
            Arriving::Write { len, data, .. } => {
                if let Some(data) = data {
                    let source =
                        self.inbox.reports_source.then(|| self.outlet.addresses.find(from.id)).flatten();
                    let bare = Completion::bare(0, Flags::RMA | Flags::REMOTE_WRITE | Flags::DATA);
                    self.outlet.reports.queue_received(Completion {
                        len,
                        data,
                        source: source.unwrap_or(NO_ADDRESS),
                        ..bare
                    });
                }
                self.outlet.reports.count(Flags::REMOTE_WRITE, false);
                self.answer(from, Answer::Done(1));
            }
        }
    }

    fn admit(&self, access: Flags) -> Result<(), Refusal> {
        match (self.closing, self.remote_access.contains(access)) {
            (true, _) => Err(Refusal::Closing),
            (_, false) => Err(Refusal::Forbidden),
            _ => Ok(()),
        }
    }

    fn answer(&mut self, to: Origin, answer: Answer) {
        let answers = &mut self.outlet.sessions.activate(to.peer).answers.items;
        match (answers.back_mut(), answer) {
            (Some(Answer::Done(count)), Answer::Done(more)) => *count += more,
            (_, answer) => answers.push_back(answer),
        }
    }

    fn pull(&mut self, from: Origin, offer: usize, len: usize) -> Handled {
        let offers = &mut self.outlet.sessions.traffic(from.peer).offers;
        let answer = match offers.get_mut(offer).map(|slot| slot.take_if(|offer| len <= offer.buffer.len())) {
            Some(Some(taken)) => {
                offers.remove(offer);
                Answer::Payload { offer: taken, len }
            }
            Some(None) if self.closing => Answer::Refused(Refusal::Closing),
            _ => return Err(Violation(&"a pull of something never offered")),
        };
        self.answer(from, answer);
        Ok(())
    }

    fn part(&mut self, from: Origin, payload: Span<'_>) -> Handled {
        let expected = &mut self.outlet.sessions.traffic(from.peer).expected;
        let received = expected.progress.unwrap_or(0);
        let first = expected.items.front_mut().filter(|first| payload.len() <= first.len - received);
        let Expected { awaiting, len } = first.ok_or(UNEXPECTED_ANSWER)?;
        awaiting.buffer().ok_or(UNEXPECTED_ANSWER)?.write(received, payload);
        expected.progress = Some(received + payload.len());
        if received + payload.len() == *len {
            self.first_answered(from);
        }
        Ok(())
    }

    fn write_done(&mut self, from: Origin) -> Handled {
        match self.outlet.sessions.traffic(from.peer).expected.items.front() {
            Some(Expected { awaiting: Awaiting::Write(_), .. }) => self.first_answered(from),
            _ => return Err(UNEXPECTED_ANSWER),
        }
        Ok(())
    }

    fn first_answered(&mut self, from: Origin) {
        match self.outlet.sessions.traffic(from.peer).expected.finish_first().map(|first| first.awaiting) {
            Some(Awaiting::Message(filling)) => {
                self.inbox.complete(filling.receive, &filling.envelope, &self.outlet)
            }
            Some(Awaiting::Read(ticket, _) | Awaiting::Write(ticket)) => {
                self.outlet.reports.transmitted(ticket)
            }
            None => {}
        }
    }

    fn refused(&mut self, from: Origin, awaiting: Awaiting, refusal: Refusal) {
        let (fault, cause) = refusal.explain();
        self.fail(awaiting, &Failure::new(fault, format!("peer {:016x} {cause}", from.id)));
    }

    pub fn fail(&mut self, awaiting: Awaiting, failure: &Failure) {
        match awaiting {
            Awaiting::Message(Filling { receive, envelope }) => {
                self.inbox.fail(receive, Some(&envelope), failure.clone(), &self.outlet);
            }
            Awaiting::Read(ticket, _) | Awaiting::Write(ticket) => {
                self.outlet.reports.transmit_failed(ticket, failure)
            }
        }
    }
}
