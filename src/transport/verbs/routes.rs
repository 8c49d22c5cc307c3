//! Address handles: one for each remote port, however many peers are behind it.

use std::io;
use std::net::Ipv6Addr;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::sys::process::spawn_without_signals;
use crate::sys::verbs::AddressHandle;
use crate::transport::name::UdAddress;

use super::Place;

/// This is enough for a neighbour that answers. One that does not must not hold up the domain.
const PATIENCE: Duration = Duration::from_millis(2);
/// This is long enough for a first contact to settle for UDP.
const RETRY_AFTER: Duration = Duration::from_secs(3);

pub enum Handle {
    Ready(AddressHandle),
    Resolving(Receiver<io::Result<AddressHandle>>),
    FailedAt(Instant),
}

#[derive(Default)]
pub struct Handles {
    by_gid_and_lid: HashMap<(Ipv6Addr, u16), Handle>,
}

impl Handles {
    #[inline]
    pub fn get(&mut self, place: &Place, to: UdAddress) -> &Handle {
        let handle = self.by_gid_and_lid.entry((to.gid, to.lid)).or_insert_with(|| Handle::begin(place, to));
        if !matches!(handle, Handle::Ready(_)) {
            handle.renew(place, to);
        }
        handle
    }
}

impl Handle {
    fn of(made: io::Result<AddressHandle>, place: &Place, to: UdAddress) -> Self {
        let made = made.inspect_err(|error| log::info!("no route to {to} from {place}: {error}"));
        made.map_or_else(|_| Self::FailedAt(Instant::now()), Self::Ready)
    }

    #[cold]
    fn begin(place: &Place, to: UdAddress) -> Self {
        let adapter = place.adapter.clone();
        let route = place.route(to);
        if !place.port.is_ethernet {
            return Self::of(AddressHandle::new(adapter, route), place, to);
        }
        // On Ethernet the kernel resolves the neighbour first, which can block for seconds.
        let (made, making) = mpsc::channel();
        let spawned =
            spawn_without_signals("rsfab-route", move || _ = made.send(AddressHandle::new(adapter, route)));
        match spawned.map(|()| making.recv_timeout(PATIENCE)) {
            Ok(Ok(made)) => Self::of(made, place, to),
            Ok(Err(_)) => Self::Resolving(making),
            Err(error) => Self::of(Err(error), place, to),
        }
    }

    #[cold]
    fn renew(&mut self, place: &Place, to: UdAddress) {
        match self {
            Self::Resolving(making) => {
                if let Ok(made) = making.try_recv() {
                    *self = Self::of(made, place, to);
                }
            }
            Self::FailedAt(time) if time.elapsed() >= RETRY_AFTER => *self = Self::begin(place, to),
            Self::FailedAt(_) | Self::Ready(_) => {}
        }
    }
}
