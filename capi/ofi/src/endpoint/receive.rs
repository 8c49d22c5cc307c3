//! Posting a receive, a peek or a claim.

use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{Buffer, Filter, Flags, NO_ADDRESS, PeekMode, Receive, Transfer};

use super::Endpoint;
use super::descriptor::DescriptorArg;
use super::local_memory::{Bytes, Extent};
use super::transfer::{Context, FlagSource, check_flags};
use crate::abi::*;
use crate::status::*;

/// A tagged receive matches the messages whose tag equals `tag` in every bit that is not in `ignore`.
#[derive(Clone, Copy, Default)]
pub(super) struct TagMatch {
    pub(super) tag: u64,
    pub(super) ignore: u64,
}

/// The arguments of a receive, whichever of libfabric's calls they came by.
///
/// An entry point calls [`try_receive`](Self::try_receive), and [`post`](Self::post) if that declines. Deferred work
/// keeps the result of [`into_transfer`](Self::into_transfer) for later.
pub(super) struct ReceiveArgs {
    pub(super) flag_source: FlagSource,
    pub(super) local: Bytes,
    pub(super) descriptor: DescriptorArg,
    pub(super) from: fi_addr_t,
    /// An untagged receive has none.
    pub(super) tag: Option<TagMatch>,
    pub(super) context: Context,
}

impl ReceiveArgs {
    /// Returns the call's `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`, or 0 for an ordinary receive.
    ///
    /// Only `fi_trecvmsg` takes them, and `FI_DISCARD` counts only beside one of the other two.
    #[inline(always)]
    fn peek_flags(&self) -> u64 {
        match self.flag_source {
            FlagSource::Explicit(flags) if self.tag.is_some() && flags & (FI_PEEK | FI_CLAIM) != 0 => {
                flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)
            }
            _ => 0,
        }
    }

    /// Returns the flags that only a tagged receive takes, if an untagged one has them.
    #[inline(always)]
    fn misplaced_flags(&self) -> u64 {
        if self.tag.is_none() { self.flag_source.unmet(FI_PEEK | FI_CLAIM | FI_DISCARD) } else { 0 }
    }

    /// Returns the flags that the engine keeps with the receive. A tagged one may yet lose `MULTI_RECEIVE`.
    #[inline(always)]
    fn flags(&self, endpoint: &Endpoint) -> Flags {
        let class = if self.tag.is_some() { Flags::TAGGED } else { Flags::MESSAGE };
        class
            | engine_flags(
                endpoint.receive.flags(self.flag_source),
                FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER,
            )
    }

    /// Returns which messages match in the first context. The source address counts only on an endpoint that has directed receives.
    #[inline(always)]
    fn filter(&self, endpoint: &Endpoint) -> Filter {
        let TagMatch { tag, ignore } = self.tag.unwrap_or_default();
        let directed = FI_DIRECTED_RECV | if self.tag.is_some() { FI_TAGGED_DIRECTED_RECV } else { 0 };
        let from = if endpoint.caps & directed != 0 { self.from } else { NO_ADDRESS };
        Filter { from, tag, ignore, context_index: 0 }
    }

    /// Posts an ordinary receive into one piece by the fast path. If it returns false, nothing has been done.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_receive(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { self.try_receive_as::<false>(endpoint) }
    }

    /// As [`Self::try_receive_unless_described`], on a connected endpoint.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_receive_connected(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        endpoint.is_enabled.load(Relaxed)
            && unsafe { self.has_no_use_for_descriptor() && self.try_receive_as::<true>(endpoint) }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn try_receive_as<const IS_CONNECTED: bool>(self, endpoint: &Endpoint) -> bool {
        if self.peek_flags() | self.misplaced_flags() != 0 {
            return false;
        }
        // SAFETY: passed on from the caller.
        let Some(Extent { start, count: len }) = (unsafe { self.local.single_piece() }) else { return false };
        let Some(engine) = endpoint.backing.get() else { return false };
        let flags = self.flags(endpoint);
        let filter = Filter { context_index: engine.context_index(), ..self.filter(endpoint) };
        let context = self.context as u64;
        // SAFETY: as above.
        let receive = move || Receive::new(unsafe { Buffer::lent(start, len) }, context, flags);
        if IS_CONNECTED {
            engine.try_receive_connected(filter, flags, receive)
        } else {
            engine.try_receive(filter, flags, receive)
        }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn has_no_use_for_descriptor(&self) -> bool {
        // SAFETY: passed on from the caller. The memory of a peek is not looked at.
        self.peek_flags() == 0
            && unsafe { self.local.single_piece() }
                .is_some_and(|piece| !self.descriptor.may_matter(piece.count))
    }

    /// As [`Self::try_receive`], but declines a receive whose descriptor may be of use.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_receive_unless_described(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { self.has_no_use_for_descriptor() && self.try_receive(endpoint) }
    }

    /// As [`Self::try_receive`], but declines memory that may be on a GPU, or is long enough for a descriptor to be of use.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_receive_to_host(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            self.peek_flags() == 0
                && endpoint.is_plain_host_memory(self.local, self.descriptor)
                && self.try_receive(endpoint)
        }
    }

    /// Checks the receive, peek or claim and posts it, to an endpoint or to a shared receive context.
    ///
    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        endpoint.prepare_to_post()?;
        let peek_flags = self.peek_flags();
        let filter = Filter { context_index: endpoint.context_index(), ..self.filter(endpoint) };
        // SAFETY: passed on from the caller.
        let receive = unsafe { self.into_receive(endpoint) }?;
        let is_ordinary = peek_flags == 0;
        if is_ordinary && !endpoint.is_shared_receive() {
            // SAFETY: passed on from the caller.
            return unsafe { endpoint.post_transfer(Transfer::Receive { filter, receive }) };
        }
        if receive.flags.contains(Flags::TRIGGER) {
            return Err(BAD_FLAGS.because("a peek, a claim or a shared receive cannot be triggered"));
        }
        let mode = if peek_flags & FI_DISCARD != 0 {
            PeekMode::Discard
        } else if peek_flags & FI_CLAIM != 0 {
            PeekMode::Claim
        } else {
            PeekMode::Leave
        };
        let is_peek = peek_flags & FI_PEEK != 0;
        let posted = match &endpoint.shared_receives {
            None if is_peek => endpoint.backing_endpoint()?.peek(filter, receive, mode),
            None => endpoint.backing_endpoint()?.receive_claimed(receive),
            Some(shared) if is_ordinary => shared.receive(filter, receive),
            Some(shared) if is_peek => shared.peek(filter, receive, mode),
            Some(shared) => shared.receive_claimed(receive),
        };
        Ok(posted?)
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn post_without_descriptor(self, endpoint: &Endpoint) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { Self { descriptor: DescriptorArg::NONE, ..self }.post(endpoint) }
    }

    /// Returns an ordinary receive as the engine takes it, without posting it.
    ///
    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn into_transfer(self, endpoint: &Endpoint) -> Status<Transfer> {
        if self.peek_flags() != 0 || endpoint.is_shared_receive() {
            return Err(UNSUPPORTED);
        }
        let filter = Filter { context_index: endpoint.context_index(), ..self.filter(endpoint) };
        // SAFETY: passed on from the caller.
        let receive = unsafe { self.into_receive(endpoint) }?;
        Ok(Transfer::Receive { filter, receive })
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn into_receive(self, endpoint: &Endpoint) -> Status<Receive> {
        let peek_flags = self.peek_flags();
        let mut flags = self.flags(endpoint);
        check_flags(self.misplaced_flags())?;
        if self.tag.is_some() && (endpoint.caps & FI_TAGGED_MULTI_RECV == 0 || peek_flags != 0) {
            // As a default flag it is meant for the untagged receives.
            check_flags(self.flag_source.unmet(FI_MULTI_RECV))?;
            flags -= Flags::MULTI_RECEIVE;
        }
        flags.set(Flags::DISCARD, peek_flags & FI_DISCARD != 0);
        // A peek and a discard deliver no data, so their buffer arguments may be anything.
        let has_buffer = peek_flags & (FI_PEEK | FI_DISCARD) == 0;
        // SAFETY: passed on from the caller.
        let lend = || unsafe { endpoint.lend(self.local, self.descriptor) };
        let buffer = if has_buffer { lend()? } else { Buffer::EMPTY };
        if flags.contains(Flags::MULTI_RECEIVE) && !buffer.is_one_piece() {
            return Err(INVALID.because("a multi-receive buffer must be in one piece"));
        }
        Ok(Receive::new(buffer, self.context as u64, flags))
    }
}
