//! Views of bytes that Rust references must not cover, because a peer or the application may be writing them.
//! Such bytes are only ever copied, so a racing writer can spoil their value but nothing else.

use std::marker::PhantomData;
use std::ptr;

/// This says whether the processor has non-temporal stores. Without them [`SpanMut::fill_past_cache`] is a plain copy.
pub(crate) const CAN_PASS_CACHE: bool = cfg!(target_arch = "x86_64");

/// Bytes that can be copied from, like a `&[u8]` whose contents may change at any time.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Bytes that can be copied to, like a `&mut [u8]` that others may read or write at any time.
#[derive(Debug)]
pub struct SpanMut<'a>(Span<'a>);

impl<'a> Span<'a> {
    pub const EMPTY: Self = Self { start: ptr::null(), len: 0, memory: PhantomData };

    /// # Safety
    /// `len` bytes at `start` stay readable for `'a`. With a length of 0, `start` may be anything.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn start(self) -> *const u8 {
        self.start
    }

    /// Returns the first `count` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    /// Returns what follows the first `count` bytes, which may be nothing.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = self.len.min(count);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// Reads the `index`th little-endian word, which is 0 past the end.
    #[inline(always)]
    pub fn word(self, index: usize) -> u64 {
        if index >= self.len / 8 {
            return 0;
        }
        #[repr(C, packed)]
        struct Unaligned(u64);
        // SAFETY: the word lies inside the span. The read is volatile, so that what is checked is what is used.
        u64::from_le(unsafe { self.start.cast::<Unaligned>().add(index).read_volatile() }.0)
    }

    /// Starts to fetch all the span's cache lines.
    #[inline(always)]
    pub fn prefetch(self) {
        (0..self.len).step_by(64).for_each(|at| prefetch(self.start.wrapping_add(at)));
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the room was just reserved, and is filled before the length covers it.
        unsafe {
            copy(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        self.append_to(&mut bytes);
        bytes
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes readable.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> SpanMut<'a> {
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// # Safety
    /// As for [`Span::new`]; the bytes are also writable, and no Rust reference covers them.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: passed on from the caller.
        Self(unsafe { Span::new(start, len) })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        Self(self.0.take(count))
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self(self.0.skip(count))
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        SpanMut(self.0)
    }

    #[inline(always)]
    pub fn into_span(self) -> Span<'a> {
        self.0
    }

    /// Copies as much of `source` as fits, and returns how much that was.
    #[inline(always)]
    pub fn fill(&mut self, source: Span<'_>) -> usize {
        let count = self.0.len.min(source.len);
        // SAFETY: both spans hold `count` bytes, and this one is writable.
        unsafe { copy(source.start, self.0.start.cast_mut(), count) };
        count
    }

    /// As [`Self::fill`], with stores that neither fetch their lines nor leave them in the cache.
    pub fn fill_past_cache(&mut self, source: Span<'_>) -> usize {
        let count = self.0.len.min(source.len);
        let head = self.0.start.align_offset(64).min(count);
        let lines = (count - head) / 64;
        let to = self.0.start.cast_mut();
        let tail = head + 64 * lines;
        // SAFETY: both spans hold `count` bytes, this one is writable, and the lines are aligned in it.
        unsafe {
            copy(source.start, to, head);
            copy(source.start.wrapping_add(tail), to.wrapping_add(tail), count - tail);
            copy_lines_past_cache(source.start.wrapping_add(head), to.wrapping_add(head), lines);
        }
        count
    }

    /// Writes the `index`th little-endian word, unless it lies past the end.
    #[inline(always)]
    pub fn set_word(&mut self, index: usize, word: u64) {
        if index < self.0.len / 8 {
            // SAFETY: the word lies inside the span, which is writable.
            unsafe { self.0.start.cast_mut().cast::<u64>().add(index).write_unaligned(word.to_le()) };
        }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow keeps the bytes writable and other references away.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// Starts to take the cache line of `value` for writing. It is only a hint, and never faults.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(value: *const T) {
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) value.cast::<u8>(), options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) value.cast::<u8>(), options(nostack, readonly, preserves_flags));
    }
}

/// # Safety
/// As for [`copy`], with `to` on a cache line.
unsafe fn copy_lines_past_cache(from: *const u8, to: *mut u8, lines: usize) {
    // SAFETY: passed on from the caller. The fence orders these stores before later ones, as any others are.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
        for line in 0..lines {
            let parts = from.cast::<[__m128i; 4]>().add(line).read_unaligned();
            (0..4).for_each(|part| _mm_stream_si128(to.cast::<__m128i>().add(4 * line + part), parts[part]));
        }
        _mm_sfence();
    }
    // SAFETY: passed on from the caller.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        copy(from, to, 64 * lines);
    }
}

/// Starts to fetch the cache line of `value`. It is only a hint, and never faults.
#[inline(always)]
pub(crate) fn prefetch<T>(value: *const T) {
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) value.cast::<u8>(), options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) value.cast::<u8>(), options(nostack, readonly, preserves_flags));
    }
}

/// Copies as `memcpy` does, but without a call for the commonest small sizes.
///
/// # Safety
/// `count` bytes are readable at `from` and writable at `to`. Ranges that overlap get wrong bytes, and no worse.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, count: usize) {
    /// Covers one to two `T`s with two moves that may overlap.
    #[inline(always)]
    unsafe fn both_ends<T: Copy>(from: *const u8, to: *mut u8, count: usize) {
        let last = count - size_of::<T>();
        // SAFETY: the caller gives at least one `T`, so both moves lie within `count`.
        unsafe {
            let head = from.cast::<T>().read_unaligned();
            let tail = from.add(last).cast::<T>().read_unaligned();
            to.cast::<T>().write_unaligned(head);
            to.add(last).cast::<T>().write_unaligned(tail);
        }
    }
    // SAFETY: each arm stays within `count` bytes, and none touches the pointers when that is 0.
    unsafe {
        if count.wrapping_sub(8) <= 8 {
            both_ends::<u64>(from, to, count);
        } else if count > 32 {
            copy_long(from, to, count);
        } else if count > 16 {
            both_ends::<u128>(from, to, count);
        } else if count >= 4 {
            both_ends::<u32>(from, to, count);
        } else if count >= 2 {
            both_ends::<u16>(from, to, count);
        } else if count == 1 {
            to.write(from.read());
        }
    }
}

/// The C library copies from 2 KiB up with `rep movsb`, which on AMD is slow to start on lines that another core holds.
/// There a vector loop takes 15% off the latency of 4 KiB, and adds 30% to the bandwidth of 1 MiB. On Intel it costs a
/// tenth of the bandwidth. SSE4a tells them apart, since Intel has never had it.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn copy_long(from: *const u8, to: *mut u8, count: usize) {
    #[cfg(target_arch = "x86_64")]
    if count >= 2 << 10 && is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the count is over one block.
        return unsafe { copy_in_vectors(from, to, count) };
    }
    // SAFETY: passed on from the caller.
    unsafe { ptr::copy(from, to, count) }
}

/// # Safety
/// As for [`copy`], with a count of at least 128.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_in_vectors(from: *const u8, to: *mut u8, count: usize) {
    type Block = [std::arch::x86_64::__m256i; 4];
    let last = count - size_of::<Block>();
    // SAFETY: each block starts at or before `last`.
    let block = |at: usize| unsafe {
        to.add(at).cast::<Block>().write_unaligned(from.add(at).cast::<Block>().read_unaligned())
    };
    block(0);
    let mut at = size_of::<Block>() - to.addr() % 64;
    while at < last {
        block(at);
        // This keeps the compiler from turning the loop back into a call.
        std::hint::black_box(());
        at += size_of::<Block>();
    }
    block(last);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_copies_are_exact_at_every_alignment() {
        let source: Vec<u8> = (0..17_000u32).map(|index| (index % 251 + 1) as u8).collect();
        for len in [2047, 2048, 2049, 4096, 4159, 16_384, 16_385] {
            for offset in 0..130 {
                let mut target = vec![0; len + 260];
                SpanMut::from(&mut target[offset..]).fill(Span::from(&source[3..3 + len]));
                assert_eq!(target[offset..offset + len], source[3..3 + len]);
                assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
                // Not every processor chooses this loop.
                #[cfg(target_arch = "x86_64")]
                if is_x86_feature_detected!("avx") {
                    let mut in_vectors = vec![0; target.len()];
                    // SAFETY: the processor has AVX, and both slices hold `len` bytes.
                    unsafe { copy_in_vectors(source[3..].as_ptr(), in_vectors[offset..].as_mut_ptr(), len) };
                    assert_eq!(in_vectors, target);
                }
            }
        }
    }

    #[test]
    fn copies_past_the_cache_are_exact_at_every_alignment() {
        let source: Vec<u8> = (0..5000u32).map(|index| (index % 251 + 1) as u8).collect();
        for (len, offset) in [0, 1, 63, 64, 65, 1024, 4159]
            .into_iter()
            .flat_map(|len| (0..65).map(move |offset| (len, offset)))
        {
            let mut target = vec![0; len + 130];
            assert_eq!(
                SpanMut::from(&mut target[offset..]).fill_past_cache(Span::from(&source[3..3 + len])),
                len
            );
            assert_eq!(target[offset..offset + len], source[3..3 + len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }

    #[test]
    fn fill_copies_exactly_what_fits() {
        let source: Vec<u8> = (1..=80).collect();
        for room in 0..80 {
            for len in 0..80 {
                let mut target = [0; 82];
                let count = SpanMut::from(&mut target[1..=room]).fill(Span::from(&source[..len]));
                assert_eq!(count, room.min(len));
                assert_eq!(target[1..=count], source[..count]);
                assert!(target[0] == 0 && target[count + 1..].iter().all(|&byte| byte == 0));
            }
        }
    }
}
