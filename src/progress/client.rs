//! What the helper thread asks of those that it works for.

use std::time::Duration;

use crate::stat;
use crate::sys::lock::LockError;

use super::CloseStep;

/// A domain or a port, as the helper thread sees it.
///
/// No method may block. One that needs the client's lock only tries it, and reports [`LockError::Busy`] if the
/// application holds it, so that one stuck client cannot hold up the others.
pub(crate) trait Client: Send + Sync {
    /// Does the client's pending work on the helper thread.
    fn background_progress(&self, application: Application) -> BackgroundOutcome;
    /// Tells the client that `membarrier` is usable. It is called at every visit from then on.
    fn barrier_ready(&self);
    /// Describes the client's endpoints, with at most `limit` operations in each list.
    fn snapshot(&self, limit: usize) -> Result<Vec<stat::Endpoint>, LockError>;
    /// Lets go of the application's memory as the process exits, and returns how long to wait for a peer.
    fn begin_exit(&self) -> Result<Duration, LockError>;
    /// Takes one step of [`linger`](super::linger) as the process exits.
    fn continue_exit(&self, is_overdue: bool) -> Result<CloseStep, LockError>;
}

/// What the helper thread knows of the application when it takes a turn at a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Application {
    /// It has polled since the last visit, so the helper thread need only handle what woke it.
    Polling,
    /// It has not polled since the last visit, so all progress is up to the helper thread.
    Away,
}

/// How the helper thread's turn at a client went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackgroundOutcome {
    /// Another thread held the lock, so the helper thread should try again soon.
    Busy,
    Done,
    /// Work was still coming when the helper thread had to let go of the lock.
    More,
}

/// A client whose lock is poisoned counts as done, since nothing more can be done for it.
impl From<Result<Self, LockError>> for BackgroundOutcome {
    fn from(visit: Result<Self, LockError>) -> Self {
        match visit {
            Ok(outcome) => outcome,
            Err(LockError::Busy) => Self::Busy,
            Err(LockError::Poisoned) => Self::Done,
        }
    }
}
