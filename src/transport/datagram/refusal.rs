//! When ICMP's "port unreachable" may be believed.
//!
//! One such error proves nothing. Linux now and then misses a bound UDP socket while another in its hash chain connects,
//! and a firewall may reject for the moment that it reloads.

use std::time::Duration;

/// A port that is refused again this much later is closed, if its peer has never been heard.
pub(super) const CONFIRMATION_TIME: Duration = Duration::from_millis(500);
/// An open session has more to lose, and waits for this long.
const SESSION_TIME: Duration = Duration::from_secs(3);
/// NAT refuses what belongs to a flow that it has forgotten, until the peer's next keepalive.
const TRANSLATED_TIME: Duration = Duration::from_secs(7);
/// Linux sends a host only one error a second, so of several closed ports most are not refused again soon. A refusal
/// that follows another port's within this time is therefore believed once it has stood for as long.
const RATIONED_TIME: Duration = Duration::from_secs(5);

/// A report that a peer's port is closed. Its holder drops it when the peer is heard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    patience: Duration,
    /// It counts only time in which this process ran, and so could have heard the peer.
    age: Duration,
    is_confirmed: bool,
    is_one_of_several: bool,
}

impl Refusal {
    /// This is for a refusal that rsfab itself has sent, which needs no confirmation.
    pub(super) const CERTAIN: Self = Self { is_confirmed: true, ..Self::OF_CONTACT };
    pub(crate) const OF_CONTACT: Self = Self {
        patience: CONFIRMATION_TIME,
        age: Duration::ZERO,
        is_confirmed: false,
        is_one_of_several: false,
    };

    pub(super) fn of_session(is_translated: bool) -> Self {
        Self { patience: if is_translated { TRANSLATED_TIME } else { SESSION_TIME }, ..Self::OF_CONTACT }
    }

    /// Takes an ICMP error, the first or a later one.
    pub(crate) fn note_error(&mut self, follows_another_port: bool) {
        self.is_confirmed |= self.age >= self.patience;
        self.is_one_of_several |= follows_another_port;
    }

    pub(crate) fn tick(&mut self, elapsed: Duration) {
        self.age += elapsed;
    }

    pub(crate) fn is_certain(self) -> bool {
        self.is_confirmed || self.is_one_of_several && self.age >= RATIONED_TIME.max(self.patience)
    }
}

/// The address that was last refused, and how long ago, while that is recent.
#[derive(Debug)]
pub(super) struct LastRefused<A>(Option<(A, Duration)>);

impl<A: PartialEq> LastRefused<A> {
    pub(super) const NONE: Self = Self(None);

    /// Takes an ICMP error, and returns whether it follows one for another port.
    pub(super) fn replace(&mut self, address: A) -> bool {
        let follows_another_port = self.0.as_ref().is_some_and(|(last, _)| *last != address);
        self.0 = Some((address, Duration::ZERO));
        follows_another_port
    }

    pub(super) fn tick(&mut self, elapsed: Duration) {
        self.0 = self
            .0
            .take()
            .map(|(address, age)| (address, age + elapsed))
            .filter(|(_, age)| *age < RATIONED_TIME);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn errors_that_come_together_count_as_one() {
        let mut refusal = Refusal::OF_CONTACT;
        for _ in 0..5 {
            refusal.note_error(false);
            refusal.tick(CONFIRMATION_TIME / 5);
        }
        refusal.tick(100 * RATIONED_TIME);
        assert!(!refusal.is_certain());
        refusal.note_error(false);
        assert!(refusal.is_certain());
    }

    #[test]
    fn one_of_several_needs_no_second_error() {
        let mut refusal = Refusal::OF_CONTACT;
        refusal.note_error(true);
        refusal.tick(RATIONED_TIME - CONFIRMATION_TIME);
        assert!(!refusal.is_certain());
        refusal.tick(CONFIRMATION_TIME);
        assert!(refusal.is_certain());
    }

    #[test]
    fn only_a_recent_error_for_another_port_counts() {
        let mut last = LastRefused::NONE;
        assert_eq!([1, 1, 2].map(|port| last.replace(port)), [false, false, true]);
        last.tick(RATIONED_TIME);
        assert!(!last.replace(1));
    }
}
