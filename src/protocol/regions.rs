//! Registered memory, which is all that a peer's RMA can touch.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use crate::bulk::{Access, Bulk, MOST_ROUTES, RegionScope, Registration, Usage};
use crate::completion::{Counter, Outcome};
use crate::error::{Error, Result};
use crate::sys::buffer::{Buffer, CudaError};
use crate::transport::secret::SecretTag;

use super::frame::Refusal;
use super::headers::RmaHeader;
use super::lease::{Held, Lease, Lifetime, RegionSource, SharedRegion};

/// What an application registers.
#[derive(Debug)]
pub struct RegionOptions {
    pub memory: Buffer,
    /// Peers name the first byte by this address.
    pub base: u64,
    pub access: Access,
    /// A peer must have this `auth_key`. With `None`, the peers of every endpoint are admitted.
    pub auth_key: Option<SecretTag>,
    /// The application leaves the memory mapped as it is until it closes the region.
    pub keeps_its_pages: bool,
}

impl RegionOptions {
    /// Returns the options by which a further engine serves the same region.
    pub(crate) fn lend_again(&self) -> Self {
        Self { memory: self.memory.lend_all_again(), ..*self }
    }
}

/// Memory that the application has registered, and who may do what with it.
pub(crate) struct Region {
    pub memory: Buffer,
    pub base: u64,
    pub access: Access,
    auth_key: Option<SecretTag>,
    counter: Option<Arc<Counter>>,
    /// Peers may get a key to all of it, and so reach it without this side's help.
    pub may_have_key: bool,
    pub keeps_its_pages: bool,
    /// A peer has asked for some of it before.
    was_requested: bool,
    /// Only a [`SharedRegion`] has one.
    lease: Option<Arc<Lease>>,
    /// It is made when the bulk layer first registers any of the region.
    scope: Option<Box<dyn RegionScope>>,
    registrations: Vec<WholeRegistration>,
}

/// A registration of all of a region, which lasts while some peer has its key.
struct WholeRegistration {
    access: Access,
    domains: [usize; MOST_ROUTES],
    registration: Weak<Registration>,
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region")
            .field("base", &self.base)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}

impl Region {
    fn new(options: RegionOptions, lease: Option<Arc<Lease>>) -> Self {
        let RegionOptions { memory, base, access, auth_key, keeps_its_pages } = options;
        Self {
            may_have_key: memory.whole().is_some_and(|whole| !whole.is_empty()),
            keeps_its_pages,
            memory,
            base,
            access,
            auth_key,
            counter: None,
            was_requested: false,
            lease,
            scope: None,
            registrations: Vec::new(),
        }
    }

    fn admits(&self, auth_key: SecretTag) -> bool {
        self.auth_key.is_none_or(|own| own == auth_key)
    }

    /// Whether its lifetime is [`Lifetime::OneMessage`].
    pub(crate) fn is_message(&self) -> bool {
        self.lease.is_some() && !self.keeps_its_pages
    }

    /// Notes a peer's request, and returns whether that peer should get a key. A message's buffer may be closed after one
    /// request, and taking a key to it back costs the connection.
    pub(crate) fn earns_key(&mut self, is_on_host: bool) -> bool {
        let is_reused = std::mem::replace(&mut self.was_requested, true) || !self.is_message();
        // An adapter holds on to pages, whereas the single copy goes by addresses.
        self.may_have_key && is_reused && (self.keeps_its_pages || is_on_host)
    }

    /// Returns the id of its [`RegionScope`], unless the region has just been closed.
    fn scope(&mut self, bulk: &dyn Bulk) -> Option<u64> {
        self.may_lend().then(|| self.scope.get_or_insert_with(|| bulk.new_region_scope()).id())
    }

    fn may_lend(&self) -> bool {
        self.lease.as_deref().is_none_or(Lease::lend)
    }

    /// Says how the bulk layer is to register a part of it, unless the region has just been closed.
    pub(crate) fn usage(&mut self, bulk: &dyn Bulk, access: Access) -> Option<Usage> {
        if self.is_message() && access == Access::READ {
            return self.may_lend().then_some(Usage::Send);
        }
        Some(Usage::Region { scope: self.scope(bulk)?, access })
    }

    /// Registers the whole region. The peers that the same adapters serve with the same access share the registration.
    pub(crate) fn register(&mut self, bulk: &dyn Bulk, access: Access) -> Option<Arc<Registration>> {
        self.registrations.retain(|whole| whole.registration.strong_count() > 0);
        let domains = bulk.domains();
        let existing =
            self.registrations.iter().find(|whole| whole.access == access && whole.domains == domains);
        existing.and_then(|whole| whole.registration.upgrade()).or_else(|| {
            let scope = self.scope(bulk)?;
            let registration = Arc::new(bulk.register_region(&self.memory, scope, access)?);
            self.registrations.push(WholeRegistration {
                access,
                domains,
                registration: Arc::downgrade(&registration),
            });
            Some(registration)
        })
    }
}

/// The part of a region that a peer has been let into.
pub(crate) struct RegionRange<'a> {
    pub memory: &'a mut Buffer,
    pub offset: usize,
    /// A write to it must be followed by [`Regions::count_write`].
    pub is_counted: bool,
    pub _held: Option<Held<'a>>,
}

/// The regions of a domain, by their keys. A transfer under way looks its region up for every frame, so none touches
/// a region that has been removed.
#[derive(Debug, Default)]
pub(crate) struct Regions {
    by_key: HashMap<u64, Region>,
    pub source: Option<Box<dyn RegionSource>>,
}

impl Regions {
    pub(crate) fn insert(&mut self, key: u64, options: RegionOptions) -> Result<()> {
        self.by_key.try_insert(key, Region::new(options, None)).map(drop).map_err(|_| Error::KeyInUse(key))
    }

    /// Returns a table of the same regions for a further engine.
    pub(crate) fn lend_again(&self) -> Self {
        let mut copy = Self::default();
        for (&key, region) in &self.by_key {
            let Region { base, access, auth_key, keeps_its_pages, .. } = *region;
            let memory = region.memory.lend_all_again();
            copy.by_key.insert(
                key,
                Region::new(RegionOptions { memory, base, access, auth_key, keeps_its_pages }, None),
            );
            if let Some(counter) = &region.counter {
                copy.bind_counter(key, counter.clone());
            }
        }
        copy
    }

    /// Takes a region from the source, unless it is here already. Call this for each request that names one.
    #[inline]
    pub(crate) fn adopt(&mut self, key: u64) {
        if let Some(source) = &self.source
            && !self.by_key.contains_key(&key)
            && let Some(SharedRegion { memory, lifetime, lease }) = source.adopt(key)
        {
            let (base, keeps_its_pages) = (memory.address(), lifetime == Lifetime::Lasting);
            let options =
                RegionOptions { memory, base, access: Access::all(), auth_key: None, keeps_its_pages };
            self.by_key.insert(key, Region::new(options, Some(lease)));
        }
    }

    pub(crate) fn is_message(&self, key: u64) -> bool {
        self.by_key.get(&key).is_some_and(Region::is_message)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub(crate) fn remove(&mut self, key: u64) {
        self.by_key.remove(&key);
    }

    /// Has each write counted, which the target can do only if it hears of them all.
    pub(crate) fn bind_counter(&mut self, key: u64, counter: Arc<Counter>) {
        if let Some(region) = self.by_key.get_mut(&key) {
            region.counter = Some(counter);
            region.may_have_key = false;
            region.scope = None;
        }
    }

    /// Call this when a write is cut short, or what has come of it could reach device memory at any later time.
    pub(crate) fn settle(&mut self, key: u64) {
        if let Some(region) = self.by_key.get_mut(&key) {
            _ = region.memory.settle();
        }
    }

    pub(crate) fn count_write(&self, key: u64) {
        if let Some(Region { counter: Some(counter), .. }) = self.by_key.get(&key) {
            counter.add_one(Outcome::Success);
        }
    }

    /// Returns the region, if the peers of an endpoint with `auth_key` may use it.
    pub(crate) fn get_mut(&mut self, key: u64, auth_key: SecretTag) -> Option<&mut Region> {
        self.by_key.get_mut(&key).filter(|region| region.admits(auth_key))
    }

    /// Checks the key, the bounds and the rights of a request to an endpoint with `auth_key`.
    #[inline(always)]
    pub(crate) fn open(
        &mut self,
        header: &RmaHeader,
        access: Access,
        auth_key: SecretTag,
    ) -> std::result::Result<RegionRange<'_>, Refusal> {
        let region = self.by_key.get_mut(&header.remote.key).ok_or(Refusal::UnknownKey)?;
        if !region.access.contains(access) || !region.admits(auth_key) {
            return Err(Refusal::Forbidden);
        }
        let _held =
            region.lease.as_deref().map(|lease| lease.hold().ok_or(Refusal::UnknownKey)).transpose()?;
        let offset = header.remote.address.checked_sub(region.base).ok_or(Refusal::OutOfBounds)?;
        match offset.checked_add(header.len) {
            Some(end) if end <= region.memory.len() as u64 => {
                region.memory.relocate().map_err(|error| region_failed(&error))?;
                let is_counted = region.counter.is_some();
                Ok(RegionRange { memory: &mut region.memory, offset: offset as usize, is_counted, _held })
            }
            _ => Err(Refusal::OutOfBounds),
        }
    }
}

/// A peer's read or write has no completion here, and its own says only whose memory has failed.
#[cold]
pub(super) fn region_failed(error: &CudaError) -> Refusal {
    crate::warn_once!("cannot copy the device memory of a region, so a peer's operation fails: {error}");
    Refusal::DeviceFailed
}
