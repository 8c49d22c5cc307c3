//! How often first contacts are taken on, and by whom.
//!
//! Nothing says when a peer's queue has room, and the helper thread may wait long for a core on a full host. So polls take
//! the contacts on themselves, for as long as something comes of it.

use std::time::{Duration, Instant};

/// A round with nothing to do takes about a tenth of this.
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
/// A round in vain is followed by a pause of so many times its length.
const PAUSE_FACTOR: u32 = 8;
/// After so many ticks in vain the peers are most likely stopped, and are left to the tick.
const MOST_IDLE_TICKS: u8 = 3;
/// So many contacts within a tick or two are a *rush*, as when a job starts. A wake-up of the helper thread for
/// each greeting would then cost more than the contacts.
const RUSH: usize = 16;
/// It is over after so many rounds without a contact, since it slows every poll.
const MOST_EMPTY_ROUNDS: u8 = 64;
/// So many times the helper thread is woken for a round in vain. Hundreds of callers would otherwise starve the one
/// that they call.
const QUICK_RETRIES: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// So many ticks have come since a contact began or advanced.
    idle_ticks: u8,
    recent_contacts: usize,
    empty_rounds: u8,
    quick_retries: u32,
    next_round: Option<Instant>,
}

impl Pace {
    pub(super) fn note_contact(&mut self) {
        self.recent_contacts += 1;
        self.note_advance();
    }

    pub(super) fn note_advance(&mut self) {
        (self.idle_ticks, self.empty_rounds, self.quick_retries) = (0, 0, 0);
    }

    pub(super) fn tick(&mut self, contacts_under_way: usize) {
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        self.recent_contacts =
            if self.is_lively() { contacts_under_way.max(self.recent_contacts / 2) } else { 0 };
    }

    #[inline]
    pub(super) fn is_lively(&self) -> bool {
        self.idle_ticks < MOST_IDLE_TICKS
    }

    #[inline]
    pub(super) fn is_rush(&self) -> bool {
        self.recent_contacts >= RUSH
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.next_round.is_none_or(|next| now >= next)
    }

    pub(super) fn note_round(&mut self, start: Instant, has_advanced: bool, contacts_under_way: usize) {
        self.empty_rounds = if contacts_under_way == 0 { self.empty_rounds.saturating_add(1) } else { 0 };
        if self.empty_rounds >= MOST_EMPTY_ROUNDS {
            self.recent_contacts = 0;
        }
        let pause = if has_advanced { Duration::ZERO } else { PAUSE_FACTOR * start.elapsed() };
        self.next_round = Some(start + pause.clamp(SHORTEST_PAUSE, 100 * SHORTEST_PAUSE));
    }

    /// Returns true if the helper thread is to try again soon, in case the application stops polling.
    pub(super) fn take_quick_retry(&mut self) -> bool {
        self.quick_retries = self.quick_retries.saturating_add(1);
        self.quick_retries <= QUICK_RETRIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether there is a rush after a second of so many new contacts in each tick.
    fn is_rush_after(pace: &mut Pace, new_contacts: usize, under_way: usize) -> bool {
        for _ in 0..10 {
            pace.tick(under_way);
            (0..new_contacts).for_each(|_| pace.note_contact());
        }
        pace.is_rush()
    }

    #[test]
    fn a_rush_ends_though_callers_keep_coming_or_peers_are_stopped() {
        let pace = &mut Pace::default();
        assert!(is_rush_after(pace, 100, 0) && is_rush_after(pace, 1, 100));
        assert!(!is_rush_after(pace, 2, 0));
        assert!(is_rush_after(pace, 100, 100) && !is_rush_after(pace, 0, 100));
    }
}
