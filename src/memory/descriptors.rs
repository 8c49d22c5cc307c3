//! The application's own registrations, which it names by their descriptors.
//!
//! It has promised to leave such a region's pages as they are until it closes the region. So a registration of the whole
//! can be kept that long with no monitor, whatever kind of memory it is.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::sys::buffer::DescriptorId;

use super::store::Key;

struct Region<P> {
    pieces: Vec<Range<usize>>,
    /// There is one for each piece, adapter and access that has been asked for.
    pins: Vec<(Key, Arc<P>)>,
    /// A registration has failed, which is too slow to try for each transfer.
    has_failed: bool,
}

/// The open regions that have descriptors. `P` is a registration.
pub(super) struct Descriptors<P> {
    regions: HashMap<DescriptorId, Region<P>>,
    last_id: DescriptorId,
    pinned_bytes: usize,
}

impl<P> Default for Descriptors<P> {
    fn default() -> Self {
        Self { regions: HashMap::new(), last_id: 0, pinned_bytes: 0 }
    }
}

impl<P> Descriptors<P> {
    pub(super) fn open(&mut self, pieces: Vec<Range<usize>>) -> DescriptorId {
        self.last_id = self.last_id.wrapping_add(1);
        while self.regions.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        self.regions.insert(self.last_id, Region { pieces, pins: Vec::new(), has_failed: false });
        self.last_id
    }

    pub(super) fn close(&mut self, id: DescriptorId) {
        let pins = self.regions.remove(&id).into_iter().flat_map(|region| region.pins);
        self.pinned_bytes -= pins.map(|(key, _)| key.pages().len()).sum::<usize>();
    }

    pub(super) fn find(&self, id: DescriptorId, wanted: &Key) -> Option<Arc<P>> {
        let found = self.regions.get(&id)?.pins.iter().find(|(kept, _)| kept.covers(wanted));
        found.map(|(_, pin)| pin.clone())
    }

    /// Returns what to register for `wanted`: all of the piece that holds it, if that keeps the total within `limit`.
    ///
    /// Nothing is evicted for it, or regions that took turns would each be registered whole for every transfer.
    pub(super) fn whole_piece(&self, id: DescriptorId, wanted: &Key, limit: usize) -> Option<Key> {
        let region = self.regions.get(&id).filter(|region| !region.has_failed)?;
        let pieces = region.pieces.iter().map(|piece| Key { start: piece.start, end: piece.end, ..*wanted });
        pieces
            .filter(|whole| whole.covers(wanted))
            .find(|whole| whole.pages().len() <= limit.saturating_sub(self.pinned_bytes))
    }

    /// Takes the outcome of registering a [`Self::whole_piece`].
    pub(super) fn keep(&mut self, id: DescriptorId, whole: Key, pin: Option<Arc<P>>) {
        let Some(region) = self.regions.get_mut(&id) else { return };
        match pin {
            Some(pin) => {
                self.pinned_bytes += whole.pages().len();
                region.pins.push((whole, pin));
            }
            None => region.has_failed = true,
        }
    }

    pub(super) fn forget_adapter(&mut self, adapter: usize) {
        for region in self.regions.values_mut() {
            let pins = region.pins.extract_if(.., |(key, _)| key.adapter == adapter);
            self.pinned_bytes -= pins.map(|(key, _)| key.pages().len()).sum::<usize>();
        }
    }
}
