//! Address handles: one for each remote port, however many peers are behind it.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::sys::process::spawn_without_signals;
use crate::sys::verbs::{Adapter, AddressHandle, Route};

/// This is enough for a neighbour that answers. One that does not must not hold up the domain.
const PATIENCE: Duration = Duration::from_millis(2);
/// The kernel waits a second for a neighbour, and ARP asks again only after as long. So one lost answer fails the first
/// try, and the second follows at once.
const PROMPT_TRIES: u8 = 2;
/// This is long enough for a first contact to settle for UDP.
const RETRY_AFTER: Duration = Duration::from_secs(3);

/// Each route that is being sought has a thread. Further ones wait their turn, and so do retries from half as many.
const MOST_SEARCHES: usize = 64;

pub(super) enum Handle {
    Ready(AddressHandle),
    /// So many tries have failed, and the next has yet to begin.
    Due {
        failures: u8,
    },
    Resolving {
        making: Receiver<io::Result<AddressHandle>>,
        failures: u8,
    },
    FailedAt(Instant),
}

impl Default for Handle {
    fn default() -> Self {
        Self::Due { failures: 0 }
    }
}

/// What handles are made with.
struct Maker {
    adapter: Arc<Adapter>,
    /// Each thread holds a reference.
    searches: Arc<()>,
}

/// The handles of one rail. Drop them only when its queue pair has no send left that could name one.
pub(super) struct Handles {
    maker: Maker,
    by_gid_and_lid: HashMap<(Ipv6Addr, u16), Handle>,
    /// These are made only to have the kernel find a neighbour again.
    trials: HashMap<Ipv6Addr, Handle>,
}

impl Handles {
    pub(super) fn new(adapter: Arc<Adapter>) -> Self {
        let maker = Maker { adapter, searches: Arc::default() };
        Self { maker, by_gid_and_lid: HashMap::new(), trials: HashMap::new() }
    }

    #[inline]
    pub(super) fn get(&mut self, route: Route) -> &Handle {
        let handle = self.by_gid_and_lid.entry((route.gid, route.lid)).or_default();
        if !matches!(handle, Handle::Ready(_)) {
            self.maker.advance(handle, route);
        }
        handle
    }

    /// Whether a queue pair can be connected without a wait. The kernel looks up the neighbour for that, and an adapter's
    /// traffic does not keep it known.
    pub(super) fn is_neighbour_known(&mut self, route: Route) -> bool {
        if route.lid != 0 {
            return true;
        }
        let trial = self.trials.entry(route.gid).or_default();
        self.maker.advance(trial, route);
        matches!(trial, Handle::Ready(_)) && self.trials.remove(&route.gid).is_some()
    }
}

impl Maker {
    #[cold]
    fn advance(&self, handle: &mut Handle, route: Route) {
        loop {
            let next = match *handle {
                Handle::Due { failures } => self.begin(route, failures),
                Handle::Resolving { ref making, failures } => {
                    making.try_recv().ok().map(|made| outcome(made, route, failures))
                }
                Handle::FailedAt(time) if time.elapsed() >= RETRY_AFTER => self.begin(route, PROMPT_TRIES),
                Handle::FailedAt(_) | Handle::Ready(_) => None,
            };
            let Some(next) = next else { return };
            *handle = next;
        }
    }

    /// Returns `None` if too many routes are being sought.
    fn begin(&self, route: Route, failures: u8) -> Option<Handle> {
        let adapter = self.adapter.clone();
        if route.lid != 0 {
            return Some(outcome(AddressHandle::new(adapter, route), route, failures));
        }
        let others = Arc::strong_count(&self.searches) - 1;
        if others >= MOST_SEARCHES >> u8::from(failures > 0) {
            return None;
        }
        // On Ethernet the kernel resolves the neighbour first, which can block for seconds.
        let ((made, making), search) = (mpsc::channel(), self.searches.clone());
        let spawned = spawn_without_signals("rsfab-route", move || {
            let handle = AddressHandle::new(adapter, route);
            drop(search);
            _ = made.send(handle);
        });
        // Many routes can be dead at once, and the waits for them must not add up.
        let patience = if failures == 0 && others == 0 { PATIENCE } else { Duration::ZERO };
        Some(match spawned.map(|()| making.recv_timeout(patience)) {
            Ok(Ok(made)) => outcome(made, route, failures),
            Ok(Err(_)) => Handle::Resolving { making, failures },
            Err(error) => outcome(Err(error), route, failures),
        })
    }
}

fn outcome(made: io::Result<AddressHandle>, route: Route, failures: u8) -> Handle {
    match made {
        Ok(handle) => Handle::Ready(handle),
        Err(_) if failures + 1 < PROMPT_TRIES => Handle::Due { failures: failures + 1 },
        Err(error) => {
            log::info!("no route to GID {} or LID {}: {error}", route.gid.to_canonical(), route.lid);
            Handle::FailedAt(Instant::now())
        }
    }
}
