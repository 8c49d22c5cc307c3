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

pub(super) enum Handle {
    Ready(AddressHandle),
    Resolving { making: Receiver<io::Result<AddressHandle>>, tries: u8 },
    FailedAt(Instant),
}

/// The handles of one rail. Drop them only when its queue pair has no send left that could name one.
pub(super) struct Handles {
    adapter: Arc<Adapter>,
    by_gid_and_lid: HashMap<(Ipv6Addr, u16), Handle>,
}

impl Handles {
    pub(super) fn new(adapter: Arc<Adapter>) -> Self {
        Self { adapter, by_gid_and_lid: HashMap::new() }
    }

    #[inline]
    pub(super) fn get(&mut self, route: Route) -> &Handle {
        let entry = self.by_gid_and_lid.entry((route.gid, route.lid));
        let handle = entry.or_insert_with(|| Handle::begin(&self.adapter, route, 1));
        if !matches!(handle, Handle::Ready(_)) {
            handle.renew(&self.adapter, route);
        }
        handle
    }
}

impl Handle {
    fn of(made: io::Result<AddressHandle>, adapter: &Arc<Adapter>, route: Route, tries: u8) -> Self {
        match made {
            Ok(handle) => Self::Ready(handle),
            Err(_) if tries < PROMPT_TRIES => Self::begin(adapter, route, tries + 1),
            Err(error) => {
                log::info!("no route to GID {} or LID {}: {error}", route.gid.to_canonical(), route.lid);
                Self::FailedAt(Instant::now())
            }
        }
    }

    #[cold]
    fn begin(adapter: &Arc<Adapter>, route: Route, tries: u8) -> Self {
        let own = adapter.clone();
        if route.lid != 0 {
            return Self::of(AddressHandle::new(own, route), adapter, route, tries);
        }
        // On Ethernet the kernel resolves the neighbour first, which can block for seconds.
        let (made, making) = mpsc::channel();
        let spawned =
            spawn_without_signals("rsfab-route", move || _ = made.send(AddressHandle::new(own, route)));
        match spawned.map(|()| making.recv_timeout(PATIENCE)) {
            Ok(Ok(made)) => Self::of(made, adapter, route, tries),
            Ok(Err(_)) => Self::Resolving { making, tries },
            Err(error) => Self::of(Err(error), adapter, route, tries),
        }
    }

    #[cold]
    fn renew(&mut self, adapter: &Arc<Adapter>, route: Route) {
        match self {
            Self::Resolving { making, tries } => {
                if let Ok(made) = making.try_recv() {
                    *self = Self::of(made, adapter, route, *tries);
                }
            }
            Self::FailedAt(time) if time.elapsed() >= RETRY_AFTER => {
                *self = Self::begin(adapter, route, PROMPT_TRIES)
            }
            Self::FailedAt(_) | Self::Ready(_) => {}
        }
    }
}
