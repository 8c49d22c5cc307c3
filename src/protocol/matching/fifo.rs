//! A queue whose push the compiler inlines. `VecDeque`'s is a call that copies the entry by way of the stack, which
//! stalls behind pending stores to a ring.

#[derive(Debug)]
pub(super) struct Fifo<T> {
    /// Its length is a power of two, or 0. The cells from `first` up to `end`, both modulo that, are `Some`.
    items: Box<[Option<T>]>,
    first: usize,
    end: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Box::default(), first: 0, end: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.end - self.first
    }

    #[inline(always)]
    fn cell(&mut self, index: usize) -> Option<&mut Option<T>> {
        self.items.get_mut(index & self.items.len().wrapping_sub(1))
    }

    /// Pushes only if that needs no allocation.
    #[inline(always)]
    pub(super) fn push_if_room(&mut self, item: impl FnOnce() -> T) -> bool {
        let Some(cell @ None) = self.cell(self.end) else { return false };
        // An assignment would call the drop code of the `None`.
        std::mem::forget(cell.replace(item()));
        self.end += 1;
        true
    }

    pub(super) fn push(&mut self, item: T) {
        let len = self.len();
        if len == self.items.len() {
            let items = (0..(2 * len).max(2)).map(|_| self.pop()).collect();
            *self = Self { items, first: 0, end: len };
        }
        self.push_if_room(|| item);
    }

    /// `position` is 0, or below the length.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        self.cell(self.first + position)?.as_mut()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<T> {
        let item = self.cell(self.first)?.take()?;
        self.first += 1;
        Some(item)
    }

    /// Costs as much as `position`, which is below the length.
    pub(super) fn remove(&mut self, position: usize) -> Option<T> {
        let mask = self.items.len() - 1;
        (self.first..self.first + position)
            .rev()
            .for_each(|index| self.items.swap(index & mask, (index + 1) & mask));
        self.pop()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (self.first..self.end).filter_map(|index| self.items[index & (self.items.len() - 1)].as_ref())
    }
}
