//! libfabric's types and constants. One binary serves every release from 1.17 on: structures only grow at the end, so
//! the face touches only fields that 1.17 has, unless the caller's API version vouches for more.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

pub(crate) use generated::*;
use rsfab::api::{Access, Datatype, Flags, Op, Span, SpanMut};

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, clippy::use_self, unsafe_op_in_unsafe_fn)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

pub(crate) const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// This and [`MR_SCALABLE`] are the memory registration modes from before 1.5, which later headers deprecate.
pub(crate) const MR_BASIC: c_int = 1;
pub(crate) const MR_SCALABLE: c_int = 2;

/// As a count of contexts, this is `FI_SHARED_CONTEXT`.
pub(crate) const SHARED_CONTEXT: usize = usize::MAX;

/// These three capabilities came with API 2.0. Earlier headers give their bits other meanings.
pub(crate) const FI_TAGGED_DIRECTED_RECV: u64 = 1 << 45;
pub(crate) const FI_TAGGED_MULTI_RECV: u64 = 1 << 46;
pub(crate) const FI_EXACT_DIRECTED_RECV: u64 = 1 << 48;
/// This is a flag of `fi_av_insert` in every release, and from API 1.20 on a capability too.
pub(crate) const FI_AV_USER_ID: u64 = 1 << 41;

/// `fi_cq_err_entry` as of API 1.20.
#[repr(C)]
pub(crate) struct ErrorEntryWithSource {
    before: [u8; offset_of!(fi_cq_err_entry, err_data_size) + size_of::<usize>()],
    pub(crate) src_addr: fi_addr_t,
}

/// `fi_domain_attr` as of API 2.0.
#[repr(C)]
pub(crate) struct DomainAttrWithGroups {
    before: [u8; offset_of!(fi_domain_attr, tclass) + size_of::<u32>()],
    max_ep_auth_key: usize,
    pub(crate) max_group_id: u32,
}

// Older and newer cores must agree with the installed headers on these sizes and offsets.
const _: () = {
    assert!(size_of::<usize>() == 8);
    assert!(size_of::<fi_info>() == 120);
    assert!(size_of::<fi_tx_attr>() == 80);
    assert!(size_of::<fi_rx_attr>() == 64);
    assert!(size_of::<fi_fabric_attr>() == 32);
    assert!(offset_of!(fi_ep_attr, auth_key) == 88);
    assert!(offset_of!(fi_domain_attr, tclass) == 184);
    assert!(offset_of!(fi_mr_attr, auth_key) == 56);
    assert!(offset_of!(ErrorEntryWithSource, src_addr) == 80);
    assert!(offset_of!(DomainAttrWithGroups, max_group_id) == 200);
};

/// Asserts that the engine's flags have libfabric's values, so that [`engine_flags`] translates them with a mask.
macro_rules! same_flags {
    ($($ours:ident = $theirs:ident),* $(,)?) => { $(const _: () = assert!(Flags::$ours.bits() as u64 == $theirs);)* };
}

same_flags! {
    MESSAGE = FI_MSG, RMA = FI_RMA, TAGGED = FI_TAGGED, READ = FI_READ, WRITE = FI_WRITE, RECEIVE = FI_RECV,
    SEND = FI_SEND, REMOTE_READ = FI_REMOTE_READ, REMOTE_WRITE = FI_REMOTE_WRITE, MULTI_RECEIVE = FI_MULTI_RECV,
    DATA = FI_REMOTE_CQ_DATA, MORE = FI_MORE, FENCE = FI_FENCE, REPORT = FI_COMPLETION, INJECT = FI_INJECT,
    TRANSMIT_COMPLETE = FI_TRANSMIT_COMPLETE, DELIVERY_COMPLETE = FI_DELIVERY_COMPLETE,
    MATCH_COMPLETE = FI_MATCH_COMPLETE, ATOMIC = FI_ATOMIC, COLLECTIVE = FI_COLLECTIVE, TRIGGER = FI_TRIGGER,
}

const _: () = assert!(
    Datatype::LongDoubleComplex as u32 == FI_LONG_DOUBLE_COMPLEX && Datatype::Uint128 as u32 == FI_UINT128
);
const _: () = assert!(Op::Read as u32 == FI_ATOMIC_READ && Op::SwapMasked as u32 == FI_MSWAP);

/// Returns those of `flags` that are in `mask` as the engine's flags. `mask` holds only flags that are named above.
#[inline(always)]
pub(crate) fn engine_flags(flags: u64, mask: u64) -> Flags {
    Flags::from_bits_retain((flags & mask) as u32)
}

/// Returns what `FI_REMOTE_READ` and `FI_REMOTE_WRITE` among `flags` allow.
pub(crate) fn remote_access(flags: u64) -> Access {
    let mut access = Access::empty();
    access.set(Access::READ, flags & FI_REMOTE_READ != 0);
    access.set(Access::WRITE, flags & FI_REMOTE_WRITE != 0);
    access
}

impl fi_domain_attr {
    pub(crate) fn data_progress(&self) -> fi_progress {
        // SAFETY: the C compiler gave the offset of this field.
        unsafe {
            std::ptr::from_ref(self)
                .byte_add(RSFAB_DATA_PROGRESS_OFFSET as usize)
                .cast::<fi_progress>()
                .read()
        }
    }

    pub(crate) fn set_data_progress(&mut self, progress: fi_progress) {
        // SAFETY: as above.
        unsafe { *std::ptr::from_mut(self).byte_add(RSFAB_DATA_PROGRESS_OFFSET as usize).cast() = progress }
    }
}

/// Makes an operation table whose entries up to `$last` are filled in. Its size says so, whatever the headers' size is.
macro_rules! table {
    ($type:ident { $($field:ident: $function:expr),* $(,)? } up to $last:ident) => {{
        // SAFETY: a table is a size and nullable function pointers.
        let mut table: $type = unsafe { std::mem::zeroed() };
        table.size = std::mem::offset_of!($type, $last) + size_of::<usize>();
        $(table.$field = Some($function);)*
        table
    }};
}
pub(crate) use table;

/// libfabric wants tables by mutable pointer, but never writes them.
pub(crate) const fn table_pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Borrows a C array. A null one is empty.
///
/// # Safety
/// `start` holds `count` items for `'a`, or `count` is 0.
#[inline(always)]
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: passed on from the caller.
    if count == 0 || start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Copies what fits of `bytes`, and returns how much that is.
///
/// # Safety
/// `target` is null, or has `room` writable bytes.
pub(crate) unsafe fn copy_out(bytes: &[u8], target: *mut c_void, room: usize) -> usize {
    // SAFETY: passed on from the caller.
    unsafe { SpanMut::new(target.cast(), if target.is_null() { 0 } else { room }) }.fill(Span::from(bytes))
}

/// Copies what fits of `text` with a closing NUL, and returns how many bytes that is.
///
/// # Safety
/// As for [`copy_out`].
pub(crate) unsafe fn copy_text_out(text: &[u8], target: *mut c_char, room: usize) -> usize {
    let cut = [&text[..text.len().min(room.saturating_sub(1))], &[0]].concat();
    // SAFETY: passed on from the caller.
    unsafe { copy_out(&cut, target.cast(), room) }
}

/// Reads a C string, replacing what is not UTF-8.
///
/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char) -> Option<std::borrow::Cow<'a, str>> {
    // SAFETY: passed on from the caller.
    (!text.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy())
}
