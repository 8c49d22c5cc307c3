//! Posting a send, an RMA write or an RMA read.

use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{
    self, Direction, Flags, INJECT_LIMIT, RemoteAddress, Request, ShortMessage, Span, Transfer,
};

use super::Endpoint;
use super::descriptor::DescriptorArg;
use super::local_memory::{Bytes, Extent};
use super::transfer::{CompletionArgs, Context, FlagSource, UNMET_TRANSMIT_FLAGS, check_flags};
use crate::abi::*;
use crate::device_memory;
use crate::status::*;

/// What an operation is aimed at, within its peer.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// A message goes to a receive that matches its tag. An untagged one has tag 0.
    Tag(u64),
    Region {
        direction: Direction,
        remote: RemoteAddress,
    },
}

/// The arguments of a send, write or read, whichever of libfabric's calls they came by.
///
/// An entry point calls [`try_send`](Self::try_send), and [`post`](Self::post) if that declines. Deferred work keeps
/// the result of [`into_transfer`](Self::into_transfer) for later.
pub(super) struct TransmitArgs {
    /// These flags name the operation in its completion, as `FI_TAGGED | FI_SEND` does.
    pub(super) op_type: Flags,
    pub(super) flag_source: FlagSource,
    pub(super) local: Bytes,
    pub(super) descriptor: DescriptorArg,
    pub(super) to: fi_addr_t,
    pub(super) target: Target,
    /// This is the remote CQ data, if the call has such an argument.
    pub(super) data: Option<u64>,
    pub(super) context: Context,
}

impl TransmitArgs {
    /// Sends a short message in one piece by the fast path. If it returns false, nothing has been done.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_send(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            self.try_send_by(
                endpoint,
                #[inline(always)]
                |engine, message| engine.try_send(message),
            )
        }
    }

    /// As [`Self::try_send`], on a connected endpoint.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_send_connected(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        endpoint.is_enabled.load(Relaxed)
            && unsafe {
                self.try_send_by(
                    endpoint,
                    #[inline(always)]
                    |engine, message| engine.try_send_connected(message),
                )
            }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn try_send_by(
        self,
        endpoint: &Endpoint,
        send: impl FnOnce(&api::Endpoint, ShortMessage<'_>) -> bool,
    ) -> bool {
        // SAFETY: passed on from the caller.
        let piece = unsafe { self.local.single_piece() };
        let Target::Tag(tag) = self.target else { return false };
        let Some(Extent { start, count: len }) = piece else { return false };
        let CompletionArgs { completion, data } =
            endpoint.completion_args(self.op_type, self.flag_source, self.data, self.context);
        // SAFETY: as above.
        let payload = unsafe { Span::new(start, len) };
        let Some(engine) = endpoint.backing.get() else { return false };
        completion.allows_fast_path(len)
            && self.flag_source.unmet(UNMET_TRANSMIT_FLAGS) == 0
            && send(engine, ShortMessage { to: self.to, completion, tag, data, payload })
    }

    /// As [`Self::try_send`], but declines memory that may be on a GPU.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn try_send_from_host(self, endpoint: &Endpoint) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { endpoint.is_plain_host_memory(self.local, self.descriptor) && self.try_send(endpoint) }
    }

    /// Checks the operation and posts it, whatever its size and flags.
    ///
    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn post(self, endpoint: &Endpoint) -> Status {
        endpoint.prepare_to_post()?;
        // SAFETY: passed on from the caller.
        unsafe { endpoint.post_transfer(self.into_transfer(endpoint)?) }
    }

    /// Returns the operation as the engine takes it, without posting it.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn into_transfer(self, endpoint: &Endpoint) -> Status<Transfer> {
        check_flags(self.flag_source.unmet(UNMET_TRANSMIT_FLAGS))?;
        let CompletionArgs { completion, data } =
            endpoint.completion_args(self.op_type, self.flag_source, self.data, self.context);
        // SAFETY: passed on from the caller.
        let mut buffer = unsafe { endpoint.lend(self.local, self.descriptor) }?;
        // The engine copies an inject with the CPU, and refuses one that is too long.
        if buffer.is_on_device() && completion.flags.contains(Flags::INJECT) && buffer.len() <= INJECT_LIMIT {
            buffer = buffer.copy_to_host().map_err(device_memory::unusable)?;
        }
        let mut request = match self.target {
            Target::Tag(tag) => Request::message(completion, tag, buffer),
            Target::Region { direction, remote } => Request::rma(completion, direction, remote, buffer),
        };
        request.data = data;
        Ok(Transfer::Transmit { to: self.to, request })
    }
}
