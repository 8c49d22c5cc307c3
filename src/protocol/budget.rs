//! Bounds what peers can make an endpoint keep for its application, by throttling them.
//!
//! A sender that is stopped for good could deadlock the job, since the application may be waiting for one of its later
//! messages. So the ceiling can be raised, a step at a time; `pressure` decides when.

use std::time::Duration;

use hashbrown::HashSet;

use crate::transport::frame::{EndpointIndex, Peer, Violation};

use super::channel::Channels;
use super::in_flight::Control;
use super::limits::{MESSAGE_OVERHEAD, THROTTLED_EAGER_LIMIT, Throttle};

/// A sender that has less than this held is not stopped, so that one flood does not hold up everybody.
pub(super) const ALLOWANCE: usize = 64 << 10;
/// The ceiling rises by this much at a time.
const STEP: usize = 1 << 20;
const FIRST_RAISE_WARNED_OF: usize = 64 << 20;
/// An unread completion can cost this much, in a queue that doubles and keeps its outgrown rings.
const COMPLETION_COST: usize = 256;
/// Once a flood has freed this much, it goes back to the system.
const WORTH_RETURNING: usize = 16 << 20;
/// No sender has this much under way when it is told to stop, even if the throttle is delayed for seconds.
const MOST_OVERRUN: usize = 1 << 30;

/// The memory that a message, or a piece of one, takes up.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Charge {
    /// The sender could have kept this part, by using rendezvous.
    payload: usize,
    total: usize,
}

impl Charge {
    pub(super) fn message(payload: usize) -> Self {
        Self { payload, total: payload + MESSAGE_OVERHEAD }
    }

    pub(super) fn total(self) -> usize {
        self.total
    }

    /// Returns the charge for bytes that cannot go by rendezvous.
    pub(super) fn bytes(total: usize) -> Self {
        Self { payload: 0, total }
    }
}

/// One endpoint's account of the memory that it holds for its peers' traffic.
///
/// Whoever keeps something for the application calls [`Self::hold`], and [`Self::release`] with the same charge once it
/// is taken. The budget queues throttle frames on the senders' channels as the total rises and falls.
#[derive(Debug)]
pub(super) struct Budget {
    endpoint: EndpointIndex,
    limit: usize,
    held: Charge,
    /// Waiting has raised the ceiling by this much.
    raised: usize,
    /// No sender has been asked for more than this.
    strictest: Throttle,
    /// These senders have been asked for something.
    throttled: HashSet<Peer>,
    /// Since then the application has taken nothing from a stopped sender. It is `None` if it just has.
    waiting_since: Option<Duration>,
    /// So many completions were unread when they were last counted.
    unread: usize,
    /// A posted receive may be for a stopped sender's later message.
    pub is_later_message_wanted: bool,
    /// Much has been held since the heap was last trimmed.
    has_peaked: bool,
    /// This much has been released since then while senders were stopped.
    freed: usize,
    needs_trim: bool,
    /// It drops messages that would take it past the limit, and so never asks for a rendezvous.
    drops_excess: bool,
    warns_at_limit: bool,
    /// The next warning comes when the ceiling has been raised by more than this.
    warns_at: usize,
}

impl Budget {
    pub(super) fn new(endpoint: EndpointIndex, limit: usize) -> Self {
        Self {
            endpoint,
            limit,
            held: Charge::default(),
            raised: 0,
            strictest: Throttle::Off,
            throttled: HashSet::new(),
            waiting_since: None,
            unread: 0,
            is_later_message_wanted: false,
            has_peaked: false,
            freed: 0,
            needs_trim: false,
            drops_excess: false,
            warns_at_limit: true,
            warns_at: limit.max(FIRST_RAISE_WARNED_OF),
        }
    }

    /// Active messages have no rendezvous to leave room for, so their senders stop at the limit itself. Any poll takes
    /// them, so there is nothing that a warning could ask of the application.
    pub(super) fn for_active_messages(endpoint: EndpointIndex, limit: usize) -> Self {
        Self { warns_at_limit: false, ..Self::new(endpoint, limit / 9 * 8) }
    }

    /// Nobody may ever receive a repeated datagram, so a throttle would stop its sender for good.
    pub(super) fn for_datagrams(endpoint: EndpointIndex, limit: usize) -> Self {
        Self { drops_excess: true, ..Self::new(endpoint, limit) }
    }

    /// Whether a message without a receive may be kept. It says so the first time that one may not.
    pub(super) fn admits(&mut self, charge: Charge) -> bool {
        let is_dropped = self.drops_excess && self.held.total + charge.total > self.limit;
        if is_dropped && std::mem::take(&mut self.warns_at_limit) {
            log::warn!(
                "process {} drops datagrams without a receive, since it has room for only {} bytes of them. Post \
                 receives earlier, or raise FI_RSFAB_UNEXPECTED_LIMIT",
                std::process::id(),
                self.limit
            );
        }
        !is_dropped
    }

    /// Senders are stopped above this. It leaves room for the envelopes of payloads that have reached the limit.
    fn ceiling(&self) -> usize {
        // A stop is lifted at half of the ceiling, which must be above what datagrams may hold for good.
        let datagrams = if self.drops_excess { self.limit } else { 0 };
        self.limit.saturating_add(self.limit / 8).saturating_add(self.raised).saturating_add(datagrams)
    }

    /// The ceiling for unread completions is lower, since a queue keeps the size that it has grown to.
    fn completion_ceiling(&self) -> usize {
        (self.limit / 8).max(ALLOWANCE) + self.raised
    }

    /// Whether so many times what is held would be under both ceilings.
    fn has_room_for(&self, times: usize) -> bool {
        times * self.held.total <= self.ceiling()
            && times * self.unread * COMPLETION_COST <= self.completion_ceiling()
    }

    /// Returns what holding `payload` bytes calls for, short of stopping.
    fn throttle_at(&self, payload: usize) -> Throttle {
        match payload {
            _ if self.drops_excess => Throttle::Off,
            _ if payload > self.limit => Throttle::All,
            _ if payload > self.limit / 8 => Throttle::Long,
            _ => Throttle::Off,
        }
    }

    /// Returns the throttle that may stay. Each is lifted once half as much is held as brought it on.
    fn throttle_to_keep(&self) -> Throttle {
        self.throttle_at(2 * self.held.payload)
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held.total
    }

    pub(super) fn is_half_spent(&self) -> bool {
        self.held.total > self.limit / 2
    }

    pub(super) fn has_stopped_senders(&self) -> bool {
        self.strictest == Throttle::Stop
    }

    pub(super) fn hold(
        &mut self,
        charge: Charge,
        sender: Peer,
        channels: &mut Channels,
    ) -> Result<(), Violation> {
        self.held.payload += charge.payload;
        self.held.total += charge.total;
        channels.get(sender).account.held_bytes += charge.total;
        if self.held.total <= self.limit / 8 {
            return Ok(());
        }
        if self.freed > WORTH_RETURNING {
            // What the helper thread allocated is in an arena of its own, which the application's does not reuse.
            self.request_trim(channels);
        }
        self.has_peaked |= self.held.total > self.limit / 2;
        let account = &channels.get(sender).account;
        let wanted = match self.throttle_at(self.held.payload) {
            _ if account.is_stopped() => Throttle::Stop,
            _ if self.held.total > self.ceiling() && account.held_bytes > ALLOWANCE => Throttle::Stop,
            // A throttle that would not have kept this message away is of no use against its sender.
            Throttle::Long if charge.payload <= THROTTLED_EAGER_LIMIT => Throttle::Off,
            Throttle::All if charge.payload == 0 => Throttle::Off,
            throttle => throttle,
        };
        self.tighten(wanted, charge.total, sender, channels)
    }

    /// Call this for a completion that used up no receive, and that left its queue with so many `unread`.
    pub(super) fn note_completion(
        &mut self,
        unread: usize,
        sender: Peer,
        channels: &mut Channels,
    ) -> Result<(), Violation> {
        if unread * COMPLETION_COST <= self.completion_ceiling() {
            return Ok(());
        }
        self.unread = unread;
        self.tighten(Throttle::Stop, MESSAGE_OVERHEAD, sender, channels)
    }

    fn tighten(
        &mut self,
        wanted: Throttle,
        added: usize,
        sender: Peer,
        channels: &mut Channels,
    ) -> Result<(), Violation> {
        let account = &mut channels.get(sender).account;
        if account.is_stopped() {
            account.overrun += added;
            if account.overrun > MOST_OVERRUN {
                return Err(Violation(&"a flood that went on after it was told to stop"));
            }
        } else if wanted > account.throttle {
            self.ask(sender, wanted, channels);
            self.strictest = self.strictest.max(wanted);
            if wanted >= Throttle::All && std::mem::take(&mut self.warns_at_limit) {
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
    pub(super) fn release(&mut self, charge: Charge, sender: Option<Peer>, channels: &mut Channels) {
        self.held.payload -= charge.payload;
        self.held.total -= charge.total;
        if let Some(sender) = sender {
            channels.get(sender).account.held_bytes -= charge.total;
        }
        if self.has_stopped_senders() {
            self.freed += charge.total;
        }
        if self.strictest != Throttle::Off || self.raised > 0 {
            self.loosen(sender, channels);
        }
    }

    /// Call this when a session ends, before its charges are released.
    pub(super) fn forget_sender(&mut self, sender: Peer) {
        self.throttled.remove(&sender);
    }

    fn loosen(&mut self, sender: Option<Peer>, channels: &mut Channels) {
        self.lower_ceiling();
        if let Some(sender) = sender.filter(|&sender| channels.is_stopped(sender)) {
            self.waiting_since = None;
            if channels.get(sender).account.held_bytes <= ALLOWANCE / 2 {
                self.ask(sender, self.throttle_to_keep(), channels);
            }
        }
        if !self.has_stopped_senders() || self.has_room_for(2) {
            self.lift_throttles(channels);
        }
    }

    /// The ceiling stays a step above what is held, so that traffic can go on past messages that are never taken.
    fn lower_ceiling(&mut self) {
        let for_messages = (self.held.total + STEP).saturating_sub(self.limit);
        let for_completions = (self.unread * COMPLETION_COST + STEP).saturating_sub(self.limit / 8);
        self.raised = self.raised.min(for_messages.max(for_completions));
    }

    /// Call this every millisecond or so while the application polls and [`Self::has_stopped_senders`]. Returns for how
    /// long it has taken nothing of theirs, since the ceiling was last raised.
    pub(super) fn note_poll(&mut self, now: Duration, unread: usize, channels: &mut Channels) -> Duration {
        if unread < self.unread {
            self.waiting_since = None;
        }
        self.unread = unread;
        self.lower_ceiling();
        if self.has_room_for(2) {
            self.lift_throttles(channels);
        }
        now - *self.waiting_since.get_or_insert(now)
    }

    pub(super) fn has_many_unread(&self) -> bool {
        2 * self.unread * COMPLETION_COST > self.completion_ceiling()
    }

    pub(super) fn throttled_senders(&self) -> impl Iterator<Item = Peer> {
        self.throttled.iter().copied()
    }

    pub(super) fn raise_ceiling(&mut self, channels: &mut Channels) {
        self.raised += STEP;
        self.waiting_since = None;
        self.is_later_message_wanted = false;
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
            self.lift_throttles(channels);
        }
    }

    fn lift_throttles(&mut self, channels: &mut Channels) {
        let kept = self.throttle_to_keep();
        if self.strictest <= kept {
            return;
        }
        self.strictest = kept;
        let mut senders: Vec<Peer> = self.throttled_senders().collect();
        // The order of a hash table differs from run to run, and a simulation must not.
        senders.sort_unstable();
        for sender in senders {
            if channels.get(sender).account.throttle > kept {
                self.ask(sender, kept, channels);
            }
        }
    }

    fn ask(&mut self, sender: Peer, throttle: Throttle, channels: &mut Channels) {
        let account = &mut channels.get(sender).account;
        account.throttle = throttle;
        account.overrun = 0;
        if throttle == Throttle::Off {
            self.throttled.remove(&sender);
        } else {
            self.throttled.insert(sender);
        }
        // A sender that reads nothing must not make these pile up.
        let control = &mut channels.schedule(sender).control;
        control.pop_back_if(|last| matches!(last, Control::Throttle(_)));
        control.push_back(Control::Throttle(throttle));
    }

    /// Call this about once a second. Once a flood has been taken, much of the heap is likely to be free.
    pub(super) fn trim_if_drained(&mut self, channels: &mut Channels) {
        if self.held.total <= self.limit / 8 && std::mem::take(&mut self.has_peaked) {
            self.request_trim(channels);
        }
    }

    #[cold]
    fn request_trim(&mut self, channels: &mut Channels) {
        self.freed = 0;
        self.needs_trim = true;
        channels.schedule_endpoint(self.endpoint);
    }

    /// Whether the heap's free memory should now go back to the system.
    pub(super) fn take_trim_request(&mut self) -> bool {
        std::mem::take(&mut self.needs_trim)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const LIMIT: usize = 8 << 20;
    const FLOODER: Peer = 0;
    const BYSTANDER: Peer = 1;

    /// Holds empty messages until the flooder is stopped, and returns how many.
    fn flood(budget: &mut Budget, channels: &mut Channels) -> usize {
        let mut count = 0;
        while !channels.get(FLOODER).account.is_stopped() {
            budget.hold(Charge::message(0), FLOODER, channels).unwrap();
            count += 1;
        }
        count
    }

    fn flooded() -> (Budget, Channels) {
        let (mut budget, mut channels) = (Budget::new(0, LIMIT), Channels::default());
        assert_eq!(flood(&mut budget, &mut channels), (LIMIT + LIMIT / 8) / MESSAGE_OVERHEAD + 1);
        (budget, channels)
    }

    #[test]
    fn a_flood_does_not_stop_a_bystander() {
        let (mut budget, mut channels) = flooded();
        for _ in 0..10_000 {
            budget.hold(Charge::message(100), BYSTANDER, &mut channels).unwrap();
            budget.release(Charge::message(100), Some(BYSTANDER), &mut channels);
        }
        assert!(!channels.get(BYSTANDER).account.is_stopped());
        assert!(channels.get(FLOODER).account.is_stopped());
    }

    #[test]
    fn a_datagram_endpoint_stops_only_what_it_cannot_drop() {
        let (mut budget, mut channels) = (Budget::for_datagrams(0, LIMIT), Channels::default());
        while budget.admits(Charge::message(60_000)) {
            budget.hold(Charge::message(60_000), FLOODER, &mut channels).unwrap();
        }
        assert_eq!(channels.get(FLOODER).account.throttle, Throttle::Off);

        budget.note_completion(LIMIT, BYSTANDER, &mut channels).unwrap();
        assert!(channels.get(BYSTANDER).account.is_stopped());
        budget.hold(Charge::bytes(2 * LIMIT), FLOODER, &mut channels).unwrap();
        assert!(channels.get(FLOODER).account.is_stopped());

        budget.release(Charge::bytes(2 * LIMIT), Some(FLOODER), &mut channels);
        budget.note_poll(Duration::ZERO, 0, &mut channels);
        for sender in [FLOODER, BYSTANDER] {
            assert_eq!(channels.get(sender).account.throttle, Throttle::Off);
        }
    }

    #[test]
    fn each_raise_admits_one_step() {
        let (mut budget, mut channels) = flooded();
        for _ in 0..5 {
            budget.note_poll(Duration::ZERO, 0, &mut channels);
            assert_eq!(flood(&mut budget, &mut channels), 0);
            budget.raise_ceiling(&mut channels);
            assert_eq!(flood(&mut budget, &mut channels) * MESSAGE_OVERHEAD, STEP);
        }
    }

    #[test]
    fn a_slow_receiver_is_not_waiting_and_admits_nothing_until_it_has_taken_half() {
        let (mut budget, mut channels) = flooded();
        let mut now = Duration::ZERO;
        while channels.get(FLOODER).account.is_stopped() {
            budget.release(Charge::message(0), Some(FLOODER), &mut channels);
            now += Duration::from_secs(1);
            assert_eq!(budget.note_poll(now, 0, &mut channels), Duration::ZERO);
        }
        assert_eq!(budget.held.total, (LIMIT + LIMIT / 8) / 2);
    }

    #[test]
    fn a_sender_that_will_not_stop_is_cut_off() {
        let (mut budget, mut channels) = flooded();
        let held =
            (0..2048).take_while(|_| budget.hold(Charge::bytes(1 << 20), FLOODER, &mut channels).is_ok());
        assert_eq!(held.count() << 20, MOST_OVERRUN);
    }
}
