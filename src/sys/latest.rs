//! A value that is replaced now and then, and that takes one load to find.

use std::sync::{Arc, Mutex};

use super::locked;
use super::sync::Ordering::{Acquire, Release};
use super::sync::{AtomicPtr, Site};

/// The newest of some values. The older ones stay until it is dropped, since a reader may still be in one.
pub(crate) struct Latest<T> {
    newest: AtomicPtr<T>,
    /// An `Arc`, unlike a `Box`, may move while pointers to it are in use. It also makes this `Sync` only if `T` is.
    all: Mutex<Vec<Arc<T>>>,
}

impl<T> Latest<T> {
    pub(crate) fn new(value: T) -> Self {
        let value = Arc::new(value);
        Self { newest: AtomicPtr::new(Arc::as_ptr(&value).cast_mut()), all: Mutex::new(vec![value]) }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &T {
        // SAFETY: it points to one of `all`, which last as long as `self` and are never changed through this.
        unsafe { &*self.newest.load(Site::QueueGrow.order(Acquire)) }
    }

    pub(crate) fn replace(&self, value: T) {
        let value = Arc::new(value);
        let pointer = Arc::as_ptr(&value).cast_mut();
        locked(&self.all).push(value);
        self.newest.store(pointer, Site::QueueGrow.order(Release));
    }
}
