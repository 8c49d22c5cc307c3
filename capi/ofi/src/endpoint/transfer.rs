//! What the entry points of all data transfers share: where their flags come from, and how they are defined.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{Buffer, CompletionInfo, Flags, Transfer};

use super::descriptor::DescriptorArg;
use super::local_memory::Bytes;
use super::{Endpoint, SideFlags};
use crate::abi::*;
use crate::info::supported::COMPLETION_LEVELS;
use crate::status::*;

/// The engine acts on these flags of a transmit operation. It always meets `FI_INJECT_COMPLETE`.
const TRANSMIT_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_REMOTE_CQ_DATA
    | FI_MORE
    | FI_FENCE
    | FI_TRIGGER
    | COMPLETION_LEVELS & !FI_INJECT_COMPLETE;

/// These ask for what rsfab cannot do, so dropping them would break a promise. Flags that mean nothing to a call are ignored,
/// as other providers ignore them.
pub(super) const UNMET_TRANSMIT_FLAGS: u64 = FI_COMMIT_COMPLETE | FI_MULTICAST;

/// Refuses a call that has any `unmet` flags.
#[inline(always)]
pub(super) fn check_flags(unmet: u64) -> Status {
    if unmet == 0 { Ok(()) } else { Err(unmet_flags(unmet)) }
}

#[cold]
fn unmet_flags(unmet: u64) -> Errno {
    const NAMES: [(u64, &str); 6] = [
        (FI_COMMIT_COMPLETE, "FI_COMMIT_COMPLETE: it has no persistent memory"),
        (FI_MULTICAST, "FI_MULTICAST"),
        (FI_MULTI_RECV, "FI_MULTI_RECV on a tagged receive without the capability FI_TAGGED_MULTI_RECV"),
        (FI_PEEK, "FI_PEEK on an untagged receive"),
        (FI_CLAIM, "FI_CLAIM on an untagged receive"),
        (FI_DISCARD, "FI_DISCARD on an untagged receive"),
    ];
    let name = NAMES.iter().find(|(flag, _)| unmet & flag != 0).map_or("these flags", |(_, name)| name);
    BAD_FLAGS.because(format_args!("rsfab does not support {name}"))
}

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub(super) enum FlagSource {
    /// The call takes no flags, so the endpoint's default flags apply.
    Defaults,
    /// The call has a flags argument, as `fi_sendmsg` has.
    Explicit(u64),
    /// The call is an inject, which never reports success.
    Inject,
}

impl FlagSource {
    /// Returns those of `flags` that the call has as an argument.
    #[inline(always)]
    pub(super) fn unmet(self, flags: u64) -> u64 {
        if let Self::Explicit(given) = self { given & flags } else { 0 }
    }
}

impl SideFlags {
    /// Returns the flags that apply to a call on this side of the endpoint.
    #[inline(always)]
    pub(super) fn flags(&self, flag_source: FlagSource) -> u64 {
        match flag_source {
            FlagSource::Defaults => self.default_flags.load(Relaxed) | self.forced_flags.load(Relaxed),
            FlagSource::Explicit(flags) => flags | self.forced_flags.load(Relaxed),
            FlagSource::Inject => FI_INJECT,
        }
    }
}

/// The remote memory that an RMA or atomic call names.
#[derive(Clone, Copy)]
pub(super) struct RmaTarget {
    pub(super) peer: fi_addr_t,
    /// This is an offset into the region, or a virtual address under `FI_MR_VIRT_ADDR`.
    pub(super) address: u64,
    pub(super) key: u64,
}

/// What a transmit operation puts in the completions at its two ends.
#[derive(Clone, Copy)]
pub(super) struct CompletionArgs {
    pub(super) completion: CompletionInfo,
    /// This is the remote CQ data, or 0 if none is sent.
    pub(super) data: u64,
}

impl Endpoint {
    /// Combines a transmit call's arguments with the endpoint's flags.
    ///
    /// A call with explicit flags sends `data` only under `FI_REMOTE_CQ_DATA`. Any other sends it if it has some.
    #[inline(always)]
    pub(super) fn completion_args(
        &self,
        op_type: Flags,
        flag_source: FlagSource,
        data: Option<u64>,
        context: Context,
    ) -> CompletionArgs {
        let mut flags = op_type | engine_flags(self.transmit.flags(flag_source), TRANSMIT_FLAGS);
        if !matches!(flag_source, FlagSource::Explicit(_)) {
            flags.set(Flags::DATA, data.is_some());
        }
        if op_type.contains(Flags::READ) {
            flags -= Flags::INJECT;
        }
        CompletionArgs {
            completion: CompletionInfo { context: context as u64, flags },
            data: data.filter(|_| flags.contains(Flags::DATA)).unwrap_or(0),
        }
    }

    /// Whether a call's memory is surely in one piece of host memory, and too short to be worth checking.
    ///
    /// # Safety
    /// The arguments are those of a call.
    #[inline(always)]
    pub(super) unsafe fn is_plain_host_memory(&self, local: Bytes, descriptor: DescriptorArg) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            let is_plain =
                |len| self.domain.device_memory.allows_fast_path(len, || descriptor.declares_device(1));
            local.single_piece().is_some_and(|piece| is_plain(piece.count))
        }
    }

    /// Returns the memory of a send, receive, read or write, with what its descriptor or the CUDA driver says of it.
    ///
    /// # Safety
    /// As above, and the memory is lent until the operation completes.
    #[inline(always)]
    pub(super) unsafe fn lend(&self, local: Bytes, descriptor: DescriptorArg) -> Status<Buffer> {
        // SAFETY: passed on from the caller.
        unsafe {
            let mut buffer = local.lend(1)?;
            self.domain
                .device_memory
                .locate(&mut buffer, || descriptor.declares_device(local.piece_count()))?;
            if self.domain.keeps_its_pages() {
                descriptor.describe(&mut buffer);
            }
            Ok(buffer)
        }
    }

    /// Starts an operation, or has it wait if it carries `FI_TRIGGER`.
    ///
    /// # Safety
    /// The context of an operation with `FI_TRIGGER` is an `fi_triggered_context`.
    #[inline(always)]
    pub(super) unsafe fn post_transfer(&self, mut transfer: Transfer) -> Status {
        if transfer.flags_mut().contains(Flags::TRIGGER) {
            // SAFETY: passed on from the caller.
            return unsafe { self.post_when_triggered(transfer) };
        }
        let endpoint = self.backing_endpoint()?;
        match transfer {
            Transfer::Transmit { to, request } => Ok(endpoint.transmit(to, request)?),
            Transfer::Receive { filter, receive } => Ok(endpoint.receive(filter, receive)?),
        }
    }
}

/// Defines C entry points, each of which takes the endpoint and then the arguments listed.
///
/// The body of each gathers its arguments into a `TransmitArgs` or a `ReceiveArgs`. The entry point first calls the
/// method that `fast_path` names, which is inlined and so compiled for that call's constants. If that declines,
/// `slow_path` gathers the arguments again and posts them. It is a function of its own, so that the fast path saves no
/// registers for it.
///
/// Receives have a second set of entry points, in the module `described`, for a domain that gives descriptors. So the
/// first set need neither look at the descriptor nor keep a register for it. In the same way, sends and receives have a
/// set for a process with GPUs, and one for connected endpoints.
macro_rules! entry_points {
    (receives; $($functions:tt)*) => {
        entry_points! { fast_path: try_receive, slow_path: post_without_descriptor; $($functions)* }

        mod described {
            use super::*;

            entry_points! { fast_path: try_receive_unless_described, slow_path: post; $($functions)* }
        }

        mod receives_with_gpus {
            use super::*;

            entry_points! { fast_path: try_receive_to_host, slow_path: post; $($functions)* }
        }

        mod connected_receives {
            use super::*;

            entry_points! { fast_path: try_receive_connected, slow_path: post; $($functions)* }
        }
    };
    (sends; $($functions:tt)*) => {
        entry_points! { fast_path: try_send, slow_path: post; $($functions)* }

        mod sends_with_gpus {
            use super::*;

            entry_points! { fast_path: try_send_from_host, slow_path: post; $($functions)* }
        }

        mod connected_sends {
            use super::*;

            entry_points! { fast_path: try_send_connected, slow_path: post; $($functions)* }
        }
    };
    (fast_path: $try_post:ident, slow_path: $post:ident;
     $(fn $name:ident($($argument:ident: $type:ty),*) $args:block)*) => {$(
        pub(super) unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            use crate::object::body;
            use crate::status::{catch_panic, guard_transfer};

            #[inline(never)]
            unsafe extern "C" fn slow_path(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
                // SAFETY: the handle is open, a message is valid, and the application lends the local memory.
                guard_transfer(|| unsafe { $args.$post(body(ep)) })
            }
            // SAFETY: as above.
            unsafe {
                let done = catch_panic(false, #[inline(always)] move || $args.$try_post(body(ep)));
                if done { 0 } else { slow_path(ep $(, $argument)*) }
            }
        }
    )*};
}
pub(super) use entry_points;

/// Defines a table for each set of [`entry_points`]. Tagged and untagged messages give theirs the same names.
macro_rules! tables {
    ($type:ident) => {
        pub(super) static OPS: $type = table!($type {
            recv: recv, recvv: recvv, recvmsg: recvmsg, send: send, sendv: sendv, sendmsg: sendmsg, inject: inject,
            senddata: senddata, injectdata: injectdata
        } up to injectdata);

        /// The table for a domain that gives descriptors.
        pub(super) static DESCRIBED_OPS: $type = $type {
            recv: Some(described::recv),
            recvv: Some(described::recvv),
            recvmsg: Some(described::recvmsg),
            ..OPS
        };

        /// The table for a process with GPUs.
        pub(super) static OPS_WITH_GPUS: $type = tables!($type, receives_with_gpus, sends_with_gpus);

        /// The table for a connected endpoint in any other process.
        pub(super) static CONNECTED_OPS: $type = tables!($type, connected_receives, connected_sends);
    };
    ($type:ident, $receives:ident, $sends:ident) => {
        $type {
            recv: Some($receives::recv),
            recvv: Some($receives::recvv),
            recvmsg: Some($receives::recvmsg),
            send: Some($sends::send),
            sendv: Some($sends::sendv),
            sendmsg: Some($sends::sendmsg),
            inject: Some($sends::inject),
            senddata: Some($sends::senddata),
            injectdata: Some($sends::injectdata),
            ..OPS
        }
    };
}
pub(super) use tables;

/// Only sends, receives, reads and writes have a use for one.
pub(super) type Descriptor = *mut c_void;
pub(super) type Context = *mut c_void;
pub(super) const NO_CONTEXT: Context = std::ptr::null_mut();
