//! Bounds what peers can make an endpoint keep for its application, by throttling them.
//!
//! A sender that is stopped for good could deadlock the job, since the application may be waiting for one of its later
//! messages. So the ceiling can be raised, a step at a time; `pressure` decides when.

use std::time::{Duration, Instant};

use crate::sys::process::return_free_memory;
use crate::transport::frame::{Peer, Violation};

use super::limits::{LONG_LIMIT, MESSAGE_OVERHEAD, Throttle};
use super::session::{Notice, Sessions};

/// A sender that has less than this held is not stopped, so that one flood does not hold up everybody.
const ALLOWANCE: usize = 64 << 10;
const STEP: usize = 1 << 20;
const FIRST_RAISE_WARNED_OF: usize = 64 << 20;
/// What an unread completion can cost, in a queue that doubles and keeps its outgrown rings.
const COMPLETION_COST: usize = 256;
/// Once a flood has freed this much, it goes back to the system before more is held.
const WORTH_RETURNING: usize = 16 << 20;
/// No sender has this much under way when it is told to stop, even if the notice is lost for seconds.
const MOST_OVERRUN: usize = 1 << 30;

/// The memory that a message, or a piece of one, takes up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    /// What the sender could have kept, had it offered the message.
    payload: usize,
    total: usize,
}

impl Charge {
    pub fn message(payload: usize) -> Self {
        Self { payload, total: payload + MESSAGE_OVERHEAD }
    }

    /// For bytes that cannot be offered.
    pub fn bytes(total: usize) -> Self {
        Self { payload: 0, total }
    }
}

/// One sender's part of the budget.
#[derive(Debug, Default)]
pub struct Account {
    held: usize,
    /// What has come since it was told to stop.
    overrun: usize,
    /// What it has been asked for.
    throttle: Throttle,
}

impl Account {
    pub fn is_stopped(&self) -> bool {
        self.throttle == Throttle::Stop
    }
}

#[derive(Debug)]
pub struct Budget {
    limit: usize,
    held: Charge,
    /// How far waiting has raised the ceiling.
    raised: usize,
    /// The most that any sender has been asked for.
    asked: Throttle,
    /// Since when the application has taken nothing from a stopped sender. `None` if it just has.
    waiting_since: Option<Instant>,
    /// The completions that were unread when they were last counted.
    unread: usize,
    /// A posted receive may be for a stopped sender's later message.
    pub is_later_message_wanted: bool,
    /// Much has been held since the allocator was last told to return what is free.
    has_peaked: bool,
    /// What has been released since then while senders were stopped.
    freed: usize,
    warned: bool,
    /// The next warning comes when the ceiling has been raised by more than this.
    warns_at: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            held: Charge::default(),
            raised: 0,
            asked: Throttle::Off,
            waiting_since: None,
            unread: 0,
            is_later_message_wanted: false,
            has_peaked: false,
            freed: 0,
            warned: false,
            warns_at: limit.max(FIRST_RAISE_WARNED_OF),
        }
    }

    /// Senders are stopped above this. It leaves room for the envelopes of payloads that have reached the limit.
    fn ceiling(&self) -> usize {
        self.limit.saturating_add(self.limit / 8).saturating_add(self.raised)
    }

    /// The same for unread completions. It is lower, since a queue keeps the size that it has grown to.
    fn completion_ceiling(&self) -> usize {
        (self.limit / 8).max(ALLOWANCE) + self.raised
    }

    /// Whether so many times what is held would be under both ceilings.
    fn has_room_for(&self, times: usize) -> bool {
        times * self.held.total <= self.ceiling()
            && times * self.unread * COMPLETION_COST <= self.completion_ceiling()
    }

    /// What holding `payload` bytes calls for, short of stopping.
    fn throttle_at(&self, payload: usize) -> Throttle {
        match payload {
            _ if payload > self.limit => Throttle::All,
            _ if payload > self.limit / 8 => Throttle::Long,
            _ => Throttle::Off,
        }
    }

    pub fn has_stopped_senders(&self) -> bool {
        self.asked == Throttle::Stop
    }

    pub fn hold(&mut self, charge: Charge, sender: Peer, sessions: &mut Sessions) -> Result<(), Violation> {
        self.held.payload += charge.payload;
        self.held.total += charge.total;
        let account = &mut sessions.get(sender).account;
        account.held += charge.total;
        if self.held.total <= self.limit / 8 {
            return Ok(());
        }
        if self.freed > WORTH_RETURNING {
            // What the helper thread allocated is in an arena of its own, which the application's does not reuse.
            self.return_memory();
        }
        self.has_peaked |= self.held.total > self.limit / 2;
        let wanted = match self.throttle_at(self.held.payload) {
            _ if account.is_stopped() => Throttle::Stop,
            _ if self.held.total > self.ceiling() && account.held > ALLOWANCE => Throttle::Stop,
            Throttle::Long if charge.payload <= LONG_LIMIT => Throttle::Off,
            Throttle::All if charge.payload == 0 => Throttle::Off,
            throttle => throttle,
        };
        self.tighten(wanted, charge.total, sender, sessions)
    }

    /// For a completion that used up no receive, and that left its queue with so many `unread`.
    pub fn note_completion(
        &mut self,
        unread: usize,
        sender: Peer,
        sessions: &mut Sessions,
    ) -> Result<(), Violation> {
        if unread * COMPLETION_COST <= self.completion_ceiling() {
            return Ok(());
        }
        self.unread = unread;
        self.tighten(Throttle::Stop, MESSAGE_OVERHEAD, sender, sessions)
    }

    fn tighten(
        &mut self,
        wanted: Throttle,
        added: usize,
        sender: Peer,
        sessions: &mut Sessions,
    ) -> Result<(), Violation> {
        let account = &mut sessions.get(sender).account;
        if account.is_stopped() {
            account.overrun += added;
            if account.overrun > MOST_OVERRUN {
                return Err(Violation(&"a flood that went on after it was told to stop"));
            }
        } else if wanted > account.throttle {
            ask(sender, wanted, sessions);
            self.asked = self.asked.max(wanted);
            if wanted >= Throttle::All && !std::mem::replace(&mut self.warned, true) {
                log::warn!(
                    "messages without a receive hold more than {} bytes in process {}, so senders now keep their \
                     data or wait. Post receives and read completions earlier, or raise FI_RSFAB_UNEXPECTED_LIMIT",
                    self.limit,
                    std::process::id()
                );
            }
        }
        Ok(())
    }

    /// `sender` is `None` once its session has ended.
    pub fn release(&mut self, charge: Charge, sender: Option<Peer>, sessions: &mut Sessions) {
        self.held.payload -= charge.payload;
        self.held.total -= charge.total;
        sender.into_iter().for_each(|sender| sessions.get(sender).account.held -= charge.total);
        if self.asked != Throttle::Off || self.raised > 0 {
            self.freed += if self.has_stopped_senders() { charge.total } else { 0 };
            self.loosen(sender, sessions);
        }
    }

    /// Each throttle is lifted at half the amount that brought it on.
    fn loosen(&mut self, sender: Option<Peer>, sessions: &mut Sessions) {
        self.lower_ceiling();
        let enough = self.throttle_at(2 * self.held.payload);
        if let Some(sender) = sender.filter(|&sender| sessions.get(sender).account.is_stopped()) {
            self.waiting_since = None;
            if sessions.get(sender).account.held <= ALLOWANCE / 2 {
                ask(sender, enough, sessions);
            }
        }
        if !self.has_stopped_senders() || self.has_room_for(2) {
            self.lift_to(enough, sessions);
        }
    }

    /// It stays a step above what is held, so that traffic can go on past messages that are never taken.
    fn lower_ceiling(&mut self) {
        let for_messages = (self.held.total + STEP).saturating_sub(self.limit);
        let for_completions = (self.unread * COMPLETION_COST + STEP).saturating_sub(self.limit / 8);
        self.raised = self.raised.min(for_messages.max(for_completions));
    }

    /// Due every millisecond or so while the application polls and [`Self::has_stopped_senders`]. Returns for how
    /// long it has taken nothing of theirs, since the ceiling was last raised.
    pub fn note_poll(&mut self, now: Instant, unread: usize, sessions: &mut Sessions) -> Duration {
        if unread < std::mem::replace(&mut self.unread, unread) {
            self.waiting_since = None;
        }
        self.lower_ceiling();
        if self.has_room_for(2) {
            self.lift_to(self.throttle_at(2 * self.held.payload), sessions);
        }
        now - *self.waiting_since.get_or_insert(now)
    }

    pub fn has_many_unread(&self) -> bool {
        2 * self.unread * COMPLETION_COST > self.completion_ceiling()
    }

    pub fn raise_ceiling(&mut self, sessions: &mut Sessions) {
        self.raised += STEP;
        (self.waiting_since, self.is_later_message_wanted) = (None, false);
        if self.raised > self.warns_at {
            self.warns_at *= 2;
            log::warn!(
                "process {} holds {} MiB more than FI_RSFAB_UNEXPECTED_LIMIT, because it waits for something else \
                 and takes none of those messages",
                std::process::id(),
                self.raised >> 20
            );
        }
        if self.has_room_for(1) {
            self.lift_to(self.throttle_at(2 * self.held.payload), sessions);
        }
    }

    fn lift_to(&mut self, enough: Throttle, sessions: &mut Sessions) {
        if self.asked > enough {
            self.asked = enough;
            let stricter = sessions.iter().filter(|(_, session)| session.account.throttle > enough);
            let stricter: Vec<Peer> = stricter.map(|(peer, _)| peer).collect();
            stricter.into_iter().for_each(|peer| ask(peer, enough, sessions));
        }
    }

    /// Once a flood has been taken, much of the heap is likely to be free.
    pub fn return_memory_if_drained(&mut self) {
        if self.held.total <= self.limit / 8 && std::mem::take(&mut self.has_peaked) {
            self.return_memory();
        }
    }

    #[cold]
    fn return_memory(&mut self) {
        self.freed = 0;
        return_free_memory();
    }
}

fn ask(sender: Peer, throttle: Throttle, sessions: &mut Sessions) {
    let account = &mut sessions.get(sender).account;
    (account.throttle, account.overrun) = (throttle, 0);
    // A sender that reads nothing must not make these pile up.
    let notices = &mut sessions.activate(sender).notices;
    notices.pop_back_if(|last| matches!(last, Notice::Throttle(_)));
    notices.push_back(Notice::Throttle(throttle));
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const LIMIT: usize = 8 << 20;
    const FLOODER: Peer = 0;
    const BYSTANDER: Peer = 1;

    /// Holds empty messages until the flooder is stopped, and returns how many.
    fn flood(budget: &mut Budget, sessions: &mut Sessions) -> usize {
        let mut count = 0;
        while !sessions.get(FLOODER).account.is_stopped() {
            budget.hold(Charge::message(0), FLOODER, sessions).unwrap();
            count += 1;
        }
        count
    }

    fn flooded() -> (Budget, Sessions) {
        let (mut budget, mut sessions) = (Budget::new(LIMIT), Sessions::default());
        assert_eq!(flood(&mut budget, &mut sessions), (LIMIT + LIMIT / 8) / MESSAGE_OVERHEAD + 1);
        (budget, sessions)
    }

    #[test]
    fn a_flood_does_not_stop_a_bystander() {
        let (mut budget, mut sessions) = flooded();
        for _ in 0..10_000 {
            budget.hold(Charge::message(100), BYSTANDER, &mut sessions).unwrap();
            budget.release(Charge::message(100), Some(BYSTANDER), &mut sessions);
        }
        assert!(!sessions.get(BYSTANDER).account.is_stopped());
        assert!(sessions.get(FLOODER).account.is_stopped());
    }

    #[test]
    fn each_raise_admits_one_step() {
        let (mut budget, mut sessions) = flooded();
        for _ in 0..5 {
            budget.note_poll(Instant::now(), 0, &mut sessions);
            assert_eq!(flood(&mut budget, &mut sessions), 0);
            budget.raise_ceiling(&mut sessions);
            assert_eq!(flood(&mut budget, &mut sessions) * MESSAGE_OVERHEAD, STEP);
        }
    }

    #[test]
    fn a_slow_receiver_is_not_waiting_and_admits_nothing_until_it_has_taken_half() {
        let (mut budget, mut sessions) = flooded();
        let mut now = Instant::now();
        while sessions.get(FLOODER).account.is_stopped() {
            budget.release(Charge::message(0), Some(FLOODER), &mut sessions);
            now += Duration::from_secs(1);
            assert_eq!(budget.note_poll(now, 0, &mut sessions), Duration::ZERO);
        }
        assert_eq!(budget.held.total, (LIMIT + LIMIT / 8) / 2);
    }

    #[test]
    fn a_sender_that_will_not_stop_is_cut_off() {
        let (mut budget, mut sessions) = flooded();
        let held =
            (0..2048).take_while(|_| budget.hold(Charge::bytes(1 << 20), FLOODER, &mut sessions).is_ok());
        assert_eq!(held.count() << 20, MOST_OVERRUN);
    }
}
