//! The fabrics and domains that are open, which hints can name and answers point to.
//!
//! A caller may use the domain in an answer in place of opening one, as Open MPI 5 does. So an answer points only to
//! a domain that behaves as the answer says.

use std::collections::BTreeSet;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::attributes::Attributes;
use crate::abi::*;
use crate::libfabric::describe;

/// The handles are kept as addresses, and never followed: hints may name another provider's object, or a closed one.
struct Opened {
    /// A forked child cannot use what its parent has opened.
    process: u32,
    fabrics: Vec<OpenFabric>,
    domains: Vec<OpenDomain>,
    /// An answer may come back as hints after the objects that it points to have been closed.
    closed: BTreeSet<usize>,
}

impl Opened {
    const fn none(process: u32) -> Self {
        Self { process, fabrics: Vec::new(), domains: Vec::new(), closed: BTreeSet::new() }
    }
}

struct OpenFabric {
    handle: usize,
    api: u32,
}

#[derive(Clone)]
struct OpenDomain {
    handle: usize,
    fabric: usize,
    caps: u64,
    address_format: u32,
    mr_mode: i32,
    threading: fi_threading,
    progress: fi_progress,
    tclass: u32,
    key: Vec<u8>,
}

/// The objects that an answer points to. Either may be null.
pub(super) struct Instances {
    pub(super) fabric: *mut fid_fabric,
    pub(super) domain: *mut fid_domain,
}

fn opened() -> MutexGuard<'static, Opened> {
    static OPENED: Mutex<Opened> = Mutex::new(Opened::none(0));
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    let process = std::process::id();
    if opened.process != process {
        *opened = Opened::none(process);
    }
    opened
}

pub(crate) fn add_fabric(fabric: *mut fid_fabric, api: u32) {
    opened().fabrics.push(OpenFabric { handle: fabric.expose_provenance(), api });
}

pub(crate) fn remove_fabric(fabric: *mut fid_fabric) {
    let mut opened = opened();
    opened.fabrics.retain(|open| open.handle != fabric.addr());
    opened.closed.insert(fabric.addr());
}

/// `asked` is what the domain was opened with.
pub(crate) fn add_domain(domain: *mut fid_domain, fabric: *mut fid_fabric, asked: &Attributes) {
    opened().domains.push(OpenDomain {
        handle: domain.expose_provenance(),
        fabric: fabric.expose_provenance(),
        caps: asked.info.caps,
        address_format: asked.info.addr_format,
        mr_mode: asked.domain.mr_mode,
        threading: asked.domain.threading,
        progress: asked.domain.data_progress(),
        tclass: asked.domain.tclass,
        key: asked.domain_key.clone(),
    });
}

pub(crate) fn remove_domain(domain: *mut fid_domain) {
    let mut opened = opened();
    opened.domains.retain(|open| open.handle != domain.addr());
    opened.closed.insert(domain.addr());
}

impl OpenDomain {
    /// Names an attribute in which the domain falls short of `granted`.
    fn shortfall(&self, granted: &Attributes) -> Option<&'static str> {
        let domain = &granted.domain;
        let progress = domain.data_progress();
        let met = [
            ("caps", granted.info.caps & (FI_HMEM | FI_AV_USER_ID | FI_TRIGGER) & !self.caps == 0),
            ("addr_format", granted.info.addr_format == self.address_format),
            ("mr_mode", domain.mr_mode == self.mr_mode),
            ("threading", self.threading != FI_THREAD_DOMAIN || domain.threading == FI_THREAD_DOMAIN),
            ("data_progress", progress != FI_PROGRESS_AUTO || self.progress == FI_PROGRESS_AUTO),
            ("tclass", domain.tclass == self.tclass),
            ("auth_key", granted.domain_key == self.key),
        ];
        met.into_iter().find(|(_, is_met)| !is_met).map(|(attribute, _)| attribute)
    }
}

/// Checks the objects that `hints` name, and takes what they leave open from the domain among those. Returns that
/// domain's registration mode, which is no longer open to negotiation.
pub(super) fn narrow(hints: &mut Attributes) -> Result<Option<i32>, String> {
    let opened = opened();
    let (fabric, domain) = (hints.fabric.fabric.addr(), hints.domain.domain.addr());
    if opened.closed.contains(&fabric) && opened.fabrics.iter().all(|open| open.handle != fabric) {
        hints.fabric.fabric = null_mut();
    }
    if opened.closed.contains(&domain) && opened.domains.iter().all(|open| open.handle != domain) {
        hints.domain.domain = null_mut();
    }
    let (fabric, domain) = (hints.fabric.fabric.addr(), hints.domain.domain.addr());
    if fabric != 0 && opened.fabrics.iter().all(|open| open.handle != fabric) {
        return Err("fabric_attr.fabric: it is not an open fabric of rsfab".to_owned());
    } else if domain == 0 {
        return Ok(None);
    }
    let open = opened.domains.iter().find(|open| open.handle == domain).cloned();
    drop(opened);
    let open = open.ok_or("domain_attr.domain: it is not an open domain of rsfab")?;
    if ![0, open.fabric].contains(&fabric) {
        return Err(
            "domain_attr.domain: it was opened from another fabric than fabric_attr.fabric".to_owned()
        );
    }
    if open.mr_mode & !hints.domain.mr_mode & !MR_SCALABLE != 0 {
        let modes = describe(open.mr_mode as u64, FI_TYPE_MR_MODE);
        return Err(format!("domain_attr.domain: it was opened with {modes}, which mr_mode does not allow"));
    }
    let asked_or = |asked: u32, own: u32| if asked == 0 { own } else { asked };
    hints.info.addr_format = asked_or(hints.info.addr_format, open.address_format);
    hints.domain.threading = asked_or(hints.domain.threading, open.threading);
    hints.domain.set_data_progress(asked_or(hints.domain.data_progress(), open.progress));
    hints.domain.tclass = asked_or(hints.domain.tclass, open.tclass);
    if hints.domain_key.is_empty() {
        hints.domain_key = open.key;
    }
    Ok(Some(open.mr_mode))
}

/// Returns the objects that `hints` name, or else the first that can serve `granted`. It fails if the domain that they
/// name cannot.
pub(super) fn instances(api: u32, hints: &Attributes, granted: &Attributes) -> Result<Instances, String> {
    let opened = opened();
    let named = opened.domains.iter().find(|open| open.handle == hints.domain.domain.addr());
    if let Some(attribute) = named.and_then(|open| open.shortfall(granted)) {
        return Err(format!("domain_attr.domain: it was opened with another {attribute} than is asked"));
    }
    // A fabric's API version decides the layout of the entries in its queues.
    let is_suitable = |open: &&OpenFabric| match hints.fabric.fabric.addr() {
        0 => open.api == api,
        handle => open.handle == handle,
    };
    let fabrics = || opened.fabrics.iter().filter(is_suitable).map(|open| open.handle);
    let can_serve = |open: &&OpenDomain| {
        fabrics().any(|fabric| fabric == open.fabric) && open.shortfall(granted).is_none()
    };
    let domain = named.or_else(|| opened.domains.iter().find(can_serve));
    let fabric = domain.map(|open| open.fabric).or_else(|| fabrics().next());
    Ok(Instances {
        fabric: fabric.map_or(null_mut(), with_exposed_provenance_mut),
        domain: domain.map_or(null_mut(), |open| with_exposed_provenance_mut(open.handle)),
    })
}
