//! Regions that stay pinned, so that RMA on them needs nothing of the target: not even that it runs.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::completion::Flags;
use crate::endpoint::arrivals::Arrivals;
use crate::endpoint::regions::{Region, Regions, Remote};
use crate::endpoint::session::Traffic;
use crate::sys::verbs::Pin;
use crate::transport::frame::Origin;

use super::Step;
use super::connection::Link;
use super::loans::adapter_access;

/// One of the peer's regions.
struct Lease {
    base: u64,
    len: u64,
    address: u64,
    remote_key: u32,
    access: Flags,
}

/// All by the regions' keys.
#[derive(Default)]
pub struct Leases {
    held: HashMap<u64, Lease>,
    /// `None` until it is pinned, and if that has failed.
    given: HashMap<u64, Option<Arc<Pin>>>,
    /// With the access that the endpoint allows.
    wanted: Vec<(u64, Flags)>,
}

impl Leases {
    pub fn are_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// The address and remote key for an operation, if a lease covers it and the target need not hear of it.
    pub fn find(&self, remote: Remote, len: usize, flags: Flags) -> Option<(u64, u32)> {
        let lease = self.held.get(&remote.key)?;
        let offset = remote.address.checked_sub(lease.base)?;
        let access = if flags.contains(Flags::READ) { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        let fits = len > 0 && offset.checked_add(len as u64)? <= lease.len && lease.access.contains(access);
        (fits && !flags.intersects(Flags::DATA | Flags::INJECT | Flags::COPY))
            .then_some((lease.address.wrapping_add(offset), lease.remote_key))
    }

    pub fn accept(&mut self, [key, base, len, address, terms]: [u64; 5]) {
        let access = Flags::from_bits_truncate((terms >> 32) as u32);
        self.held.insert(key, Lease { base, len, address, remote_key: terms as u32, access });
    }

    pub fn revoke(&mut self, key: u64) {
        self.held.remove(&key);
    }

    pub fn grant(&mut self, link: &Link, regions: &mut Regions, traffic: &mut Traffic) {
        for (key, allowed) in self.wanted.drain(..) {
            let Some(region) = regions.get_mut(key) else { continue };
            let access = region.access & allowed;
            let Some(pin) = pin_whole(region, link, access) else { continue };
            let terms = u64::from(pin.remote_key()) | u64::from(access.bits()) << 32;
            Step::Lease.say(traffic, &[key, region.base, pin.size() as u64, pin.address(), terms]);
            self.given.insert(key, Some(pin));
        }
    }

    pub fn withdraw(&mut self, key: u64, traffic: &mut Traffic) {
        self.wanted.retain(|(wanted, _)| *wanted != key);
        if self.given.remove(&key).flatten().is_some() {
            Step::Revoke.say(traffic, &[key]);
        }
    }
}

/// The peers of one endpoint share a pin.
fn pin_whole(region: &mut Region, link: &Link, access: Flags) -> Option<Arc<Pin>> {
    region.pins.retain(|pin| pin.strong_count() > 0);
    let mut pins = region.pins.iter().filter_map(std::sync::Weak::upgrade);
    pins.find(|pin| Arc::ptr_eq(&pin.adapter, link.queue.adapter())).or_else(|| {
        let pin = Arc::new(link.pin(&region.memory, 0, usize::MAX, adapter_access(access))?);
        region.pins.push(Arc::downgrade(&pin));
        Some(pin)
    })
}

impl Arrivals<'_> {
    /// Leases a region to a peer that has begun to use it, unless something here must count each access.
    #[inline]
    pub(in crate::endpoint) fn consider_lease(&mut self, from: Origin<'_>, key: u64) {
        if from.may_have_bulk()
            && !self.closing
            && !self.outlet.reports.counts_remote_access()
            && self.regions.get_mut(key).is_some_and(|region| region.may_stay_pinned)
        {
            let leases = &mut self.outlet.sessions.activate_direct(from.peer).0.leases;
            if leases.given.try_insert(key, None).is_ok() {
                leases.wanted.push((key, self.remote_access));
            }
        }
    }
}
