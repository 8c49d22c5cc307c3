//! A peer's answers to our pulls, reads and writes, which come in the order of asking.

use crate::error::Failure;
use crate::sys::span::Span;
use crate::transport::frame::{Origin, Violation};

use super::arrivals::{Arrivals, Handled};
use super::session::{Awaiting, Expected, Filling};
use super::wire::Refusal;

const UNEXPECTED_ANSWER: Violation = Violation(&"an answer that fits no request");

impl Arrivals<'_> {
    pub fn part(&mut self, from: Origin<'_>, payload: Span<'_>) -> Handled {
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

    pub fn write_done(&mut self, from: Origin<'_>) -> Handled {
        match self.outlet.sessions.traffic(from.peer).expected.items.front() {
            Some(Expected { awaiting: Awaiting::Write(_), .. }) => self.first_answered(from),
            _ => return Err(UNEXPECTED_ANSWER),
        }
        Ok(())
    }

    fn first_answered(&mut self, from: Origin<'_>) {
        match self.outlet.sessions.traffic(from.peer).expected.finish_first().map(|first| first.awaiting) {
            Some(Awaiting::Message(filling)) => self.outlet.complete(filling.receive, &filling.envelope),
            Some(Awaiting::Read(ticket, _) | Awaiting::Write(ticket)) => {
                self.outlet.reports.transmitted(ticket)
            }
            None => {}
        }
    }

    pub fn first_refused(&mut self, from: Origin<'_>, reason: u64) -> Handled {
        let refusal = Refusal::from_word(reason).ok_or(UNEXPECTED_ANSWER)?;
        let first =
            self.outlet.sessions.traffic(from.peer).expected.finish_first().ok_or(UNEXPECTED_ANSWER)?;
        self.refused(from, first.awaiting, refusal);
        Ok(())
    }

    pub fn refused(&mut self, from: Origin<'_>, awaiting: Awaiting, refusal: Refusal) {
        let (fault, cause) = refusal.explain();
        self.fail(awaiting, &Failure::new(fault, format!("{from} {cause}")));
    }

    pub fn fail(&mut self, awaiting: Awaiting, failure: &Failure) {
        match awaiting {
            Awaiting::Message(Filling { receive, envelope }) => {
                self.outlet.fail(receive, &envelope, failure.clone());
            }
            Awaiting::Read(ticket, _) | Awaiting::Write(ticket) => {
                self.outlet.reports.transmit_failed(ticket, failure)
            }
        }
    }
}
