//! Address handles: one for each remote port, however many peers are behind it.

use std::io;
use std::net::Ipv6Addr;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::sys::process::spawn_without_signals;
use crate::sys::verbs::AddressHandle;
use crate::transport::name::UdAddress;

use super::Rail;

/// This is enough for a neighbour that answers. One that does not must not hold up the domain.
const PATIENCE: Duration = Duration::from_millis(2);
/// This is long enough for a first contact to settle for UDP.
const RETRY_AFTER: Duration = Duration::from_secs(3);

pub(super) enum Handle {
    Ready(AddressHandle),
    Resolving(Receiver<io::Result<AddressHandle>>),
    FailedAt(Instant),
}

#[derive(Default)]
pub(super) struct Handles {
    by_gid_and_lid: HashMap<(Ipv6Addr, u16), Handle>,
}

impl Handles {
    #[inline]
    pub(super) fn get(&mut self, rail: &Rail, to: UdAddress) -> &Handle {
        let handle = self.by_gid_and_lid.entry((to.gid, to.lid)).or_insert_with(|| Handle::begin(rail, to));
        if !matches!(handle, Handle::Ready(_)) {
            handle.renew(rail, to);
        }
        handle
    }
}

impl Handle {
    fn of(made: io::Result<AddressHandle>, rail: &Rail, to: UdAddress) -> Self {
        let made = made.inspect_err(|error| log::info!("no route to {to} from {rail}: {error}"));
        made.map_or_else(|_| Self::FailedAt(Instant::now()), Self::Ready)
    }

    #[cold]
    fn begin(rail: &Rail, to: UdAddress) -> Self {
        let adapter = rail.adapter.clone();
        let route = rail.route(to);
        if !rail.port.is_ethernet {
            return Self::of(AddressHandle::new(adapter, route), rail, to);
        }
        // On Ethernet the kernel resolves the neighbour first, which can block for seconds.
        let (made, making) = mpsc::channel();
        let spawned =
            spawn_without_signals("rsfab-route", move || _ = made.send(AddressHandle::new(adapter, route)));
        match spawned.map(|()| making.recv_timeout(PATIENCE)) {
            Ok(Ok(made)) => Self::of(made, rail, to),
            Ok(Err(_)) => Self::Resolving(making),
            Err(error) => Self::of(Err(error), rail, to),
        }
    }

    #[cold]
    fn renew(&mut self, rail: &Rail, to: UdAddress) {
        match self {
            Self::Resolving(making) => {
                if let Ok(made) = making.try_recv() {
                    *self = Self::of(made, rail, to);
                }
            }
            Self::FailedAt(time) if time.elapsed() >= RETRY_AFTER => *self = Self::begin(rail, to),
            Self::FailedAt(_) | Self::Ready(_) => {}
        }
    }
}
