//! The allocations whose handles one peer has been given.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use hashbrown::DefaultHashBuilder;
use lru::LruCache;

use crate::sys::cuda::{Allocation, AllocationId, IpcHandle};
use crate::sys::locked;

use super::notice::{MOST_EXPORTS, Notice};

/// The exports of all the process's connections, so that a peer in the same process can find them.
static OWN: Mutex<Vec<Weak<Export>>> = Mutex::new(Vec::new());

/// A transfer holds one of these for as long as the peer may use it.
#[derive(Debug)]
pub(super) struct Export {
    pub number: u64,
    handle: IpcHandle,
    allocation: Allocation,
}

/// Returns the allocation of a handle that this process has given out.
pub(super) fn own_allocation(handle: IpcHandle) -> Option<Allocation> {
    let export = locked(&OWN).iter().filter_map(Weak::upgrade).find(|export| export.handle == handle)?;
    Some(export.allocation.clone())
}

pub(super) struct Exports {
    by_allocation: LruCache<AllocationId, Arc<Export>, DefaultHashBuilder>,
    last_number: u64,
    /// The peer has yet to be sent these.
    pub notices: VecDeque<Notice>,
}

impl Default for Exports {
    fn default() -> Self {
        let by_allocation = LruCache::unbounded_with_hasher(DefaultHashBuilder::default());
        Self { by_allocation, last_number: 0, notices: VecDeque::new() }
    }
}

impl Exports {
    pub(super) fn find(&mut self, allocation: &Allocation) -> Option<Arc<Export>> {
        self.by_allocation.get(&allocation.id).cloned()
    }

    pub(super) fn find_or_add(&mut self, allocation: &Allocation) -> Option<Arc<Export>> {
        self.find(allocation).or_else(|| self.add(allocation))
    }

    fn add(&mut self, allocation: &Allocation) -> Option<Arc<Export>> {
        // A program that allocates for each message must not fill the GPU with what it has freed.
        self.retire_freed();
        if self.by_allocation.len() == MOST_EXPORTS {
            let mut oldest_first = self.by_allocation.iter().rev();
            let (&unused, _) = oldest_first.find(|(_, export)| Arc::strong_count(export) == 1)?;
            self.retire(unused);
        }
        // A region can outlast its memory, whose address may then be another allocation's.
        let handle = allocation.id.is_live().then(|| allocation.ipc_handle())?;
        let handle = handle.inspect_err(|error| log::info!("device memory is staged: {error}")).ok()?;
        self.last_number += 1;
        let export = Arc::new(Export { number: self.last_number, handle, allocation: allocation.clone() });
        let mut own = locked(&OWN);
        own.retain(|export| export.strong_count() > 0);
        own.push(Arc::downgrade(&export));
        self.notices.push_back(Notice { number: export.number, handle: Some(handle) });
        self.by_allocation.put(allocation.id, export.clone());
        Some(export)
    }

    fn retire(&mut self, id: AllocationId) {
        let retired = self.by_allocation.pop(&id);
        self.notices.extend(retired.map(|export| Notice { number: export.number, handle: None }));
    }

    /// Has the peer close what has been freed, which only then goes back to the GPU.
    pub(super) fn retire_freed(&mut self) {
        let freed: Vec<AllocationId> =
            self.by_allocation.iter().map(|(&id, _)| id).filter(|id| !id.is_live()).collect();
        freed.into_iter().for_each(|id| self.retire(id));
    }
}
