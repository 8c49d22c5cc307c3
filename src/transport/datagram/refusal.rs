//! When ICMP's "port unreachable" may be believed.
//!
//! One such error proves nothing. Linux now and then misses a bound UDP socket while another in its hash chain connects,
//! and a firewall may reject for the moment that it reloads.

use std::time::Duration;

/// A port that is refused again this much later is closed.
pub(super) const CONFIRMATION_TIME: Duration = Duration::from_millis(500);
/// So is one whose peer stays unheard for this long. Linux sends a host only one error a second, so when many peers die
/// together most are not refused again soon.
const UNDISPUTED_TIME: Duration = Duration::from_secs(5);

/// A report that a peer's port is closed. Its holder drops it when the peer is heard.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Refusal {
    /// It counts only time in which this process ran, and so could have heard the peer.
    age: Duration,
    is_confirmed: bool,
}

impl Refusal {
    /// This is for a refusal that rsfab itself has sent, which needs no confirmation.
    pub(super) const CERTAIN: Self = Self { age: Duration::ZERO, is_confirmed: true };

    /// Takes an ICMP error, the first or a later one.
    pub(crate) fn note_error(&mut self) {
        self.is_confirmed |= self.age >= CONFIRMATION_TIME;
    }

    pub(crate) fn tick(&mut self, elapsed: Duration) {
        self.age += elapsed;
    }

    pub(crate) fn is_certain(self) -> bool {
        self.is_confirmed || self.age >= UNDISPUTED_TIME
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn errors_that_come_together_count_as_one() {
        let mut refusal = Refusal::default();
        for _ in 0..5 {
            refusal.note_error();
            refusal.tick(CONFIRMATION_TIME / 5);
            assert!(!refusal.is_certain());
        }
        refusal.note_error();
        assert!(refusal.is_certain());
    }

    #[test]
    fn one_error_is_believed_in_the_end() {
        let mut refusal = Refusal::default();
        refusal.note_error();
        refusal.tick(UNDISPUTED_TIME - CONFIRMATION_TIME);
        assert!(!refusal.is_certain());
        refusal.tick(CONFIRMATION_TIME);
        assert!(refusal.is_certain());
    }
}
