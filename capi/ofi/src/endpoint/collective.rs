//! The entry points of `fi_collective`, and the query of which collectives there are.

use std::ffi::{c_int, c_void};

use rsfab::api::{
    Arithmetic, Buffer, Collective, CollectiveBuffers, CollectiveKind, CollectiveLengths, Datatype, Flags,
    GroupHandle,
};
use rsfab::error::Error;

use super::Endpoint;
use super::group::group_address_base;
use super::local_memory::LocalMemory::{Contiguous, Vector};
use super::local_memory::{Elements, total_count};
use super::transfer::FlagSource::{self, Defaults, Explicit};
use super::transfer::{Context, Descriptor};
use crate::abi::*;
use crate::object::body;
use crate::status::*;

pub(super) static OPS: fi_ops_collective = table!(fi_ops_collective {
    barrier: barrier, broadcast: broadcast, alltoall: alltoall, allreduce: allreduce, allgather: allgather,
    reduce_scatter: reduce_scatter, reduce: reduce, scatter: scatter, gather: gather, msg: from_message,
    barrier2: barrier_with_flags
} up to barrier2);

/// A collective operation that the engine supports.
struct Operation {
    /// Its root is still an address of the address vector, and not yet a rank.
    kind: CollectiveKind,
    element_size: usize,
}

/// Translates libfabric's description of a collective, or says why the engine has no such operation.
fn operation(kind: fi_collective_op, root: fi_addr_t, datatype: fi_datatype, op: fi_op) -> Status<Operation> {
    let arithmetic = || {
        Arithmetic::new(datatype, op).filter(|arithmetic| arithmetic.op.reduces()).ok_or(Errno(FI_EOPNOTSUPP))
    };
    let kind = match kind {
        FI_BARRIER => return Ok(Operation { kind: CollectiveKind::Barrier, element_size: 0 }),
        FI_BROADCAST => CollectiveKind::Broadcast { root },
        FI_SCATTER => CollectiveKind::Scatter { root },
        FI_GATHER => CollectiveKind::Gather { root: Some(root) },
        FI_ALLGATHER => CollectiveKind::Gather { root: None },
        FI_REDUCE => CollectiveKind::Reduce { root: Some(root), arithmetic: arithmetic()? },
        FI_ALLREDUCE => CollectiveKind::Reduce { root: None, arithmetic: arithmetic()? },
        FI_REDUCE_SCATTER => CollectiveKind::ReduceScatter { arithmetic: arithmetic()? },
        FI_ALLTOALL => CollectiveKind::AllToAll,
        _ => return Err(UNSUPPORTED),
    };
    let datatype = Datatype::ALL.get(datatype as usize).ok_or(Errno(FI_EOPNOTSUPP))?;
    Ok(Operation { kind, element_size: datatype.size() })
}

pub(crate) unsafe extern "C" fn query(
    _: *mut fid_domain,
    kind: fi_collective_op,
    attr: *mut fi_collective_attr,
    flags: u64,
) -> c_int {
    guard(|| {
        // SAFETY: the attributes are null or writable.
        let attr = unsafe { attr.as_mut() }.filter(|attr| attr.mode == 0 && flags == 0).ok_or(INVALID)?;
        let any_root = 0;
        let size = operation(kind, any_root, attr.datatype, attr.op)?.element_size;
        attr.datatype_attr =
            fi_atomic_attr { count: (i32::MAX as usize).checked_div(size).unwrap_or(0), size };
        attr.max_members = u32::MAX as usize;
        Ok(())
    })
}

/// The arguments of a collective, whichever of libfabric's calls they came by.
///
/// Start with [`new`](Self::new), add what the call has with the `with_` methods, and [`post`](Self::post) it.
struct CollectiveArgs {
    kind: fi_collective_op,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    /// Each member's part has this many elements.
    count: usize,
    /// `count` is instead that of all the parts together, and only the engine knows how many those are.
    count_is_total: bool,
    /// The calls state no length for a contiguous buffer, so this and `result` are taken to be as long as is needed.
    input: Elements,
    result: Elements,
    flag_source: FlagSource,
    context: Context,
}

impl CollectiveArgs {
    fn new(kind: fi_collective_op, group: fi_addr_t, flags: u64, context: Context) -> Self {
        let no_buffer = Contiguous { start: std::ptr::null(), count: 0 };
        let flag_source = if flags == 0 { Defaults } else { Explicit(flags) };
        Self {
            kind,
            group,
            root: 0,
            datatype: FI_VOID,
            op: FI_NOOP,
            count: 0,
            count_is_total: false,
            input: no_buffer,
            result: no_buffer,
            flag_source,
            context,
        }
    }

    fn with_buffers(
        self,
        input: *const c_void,
        result: *mut c_void,
        count: usize,
        datatype: fi_datatype,
    ) -> Self {
        let input = Contiguous { start: input, count: 0 };
        let result = Contiguous { start: result, count: 0 };
        Self { input, result, count, datatype, ..self }
    }

    fn with_op(self, op: fi_op) -> Self {
        Self { op, ..self }
    }

    fn with_root(self, root: fi_addr_t) -> Self {
        Self { root, ..self }
    }

    /// # Safety
    /// The handle is open, and the memory is lent until the collective completes.
    unsafe fn post(self, ep: *mut fid_ep) -> isize {
        // SAFETY: passed on from the caller.
        guard_transfer(|| unsafe {
            let Self { datatype, op, count, count_is_total, .. } = self;
            let endpoint = body::<Endpoint>(ep).prepare_to_post()?;
            let engine = endpoint.backing_endpoint()?;
            let group =
                u32::try_from(self.group ^ group_address_base(engine)).map(GroupHandle).map_err(|_| {
                    INVALID
                        .because("a collective needs the fi_mc_addr of a group that its endpoint has joined")
                })?;
            let Operation { kind, element_size } =
                operation(self.kind, self.root, datatype, op).map_err(|code| {
                    code.because(format_args!(
                        "collective {} has no operation {op} on datatype {datatype}",
                        self.kind
                    ))
                })?;
            let op_type = Flags::COLLECTIVE | Flags::SEND;
            let mut completion =
                endpoint.completion_args(op_type, self.flag_source, None, self.context).completion;
            if completion.flags.intersects(Flags::TRIGGER | Flags::FENCE) || endpoint.context_index() != 0 {
                return Err(BAD_FLAGS.because(
                    "a collective cannot be triggered or fenced, or use any context but the first",
                ));
            }
            completion.flags -= Flags::INJECT;
            let lend = |elements: Elements, len: usize| match elements {
                _ if len == 0 => Some(Buffer::EMPTY),
                Contiguous { start, .. } => {
                    (!start.is_null()).then(|| Buffer::lent(start.cast_mut().cast(), len))
                }
                vector => vector.lend(element_size).ok().filter(|buffer| buffer.len() == len),
            };
            // Only the engine knows how long this member's buffers must be, which depends on its rank.
            let lend_buffers = |lengths: CollectiveLengths| match (
                lend(self.input, lengths.input),
                lend(self.result, lengths.result),
            ) {
                (Some(input), Some(result)) => {
                    for buffer in [&input, &result] {
                        endpoint.domain.device_memory.refuse_for("collectives", buffer)?;
                    }
                    Ok(CollectiveBuffers { input, result })
                }
                _ => Err(Error::Invalid(format!(
                    "this member of a collective must give {} bytes and take {}",
                    lengths.input, lengths.result
                ))),
            };
            let collective = Collective { kind, element_size, count, count_is_total, completion };
            Ok(engine.start_collective(group, collective, lend_buffers)?)
        })
    }
}

/// Defines C entry points that take the endpoint and the arguments listed, and post the body's [`CollectiveArgs`].
macro_rules! collective_entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $args:block)*) => {$(
        unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: the handle is open, a message is valid, and the application lends the memory.
            unsafe { $args.post(ep) }
        }
    )*};
}

collective_entry_points! {
    fn barrier(group: fi_addr_t, context: Context) {
        CollectiveArgs::new(FI_BARRIER, group, 0, context)
    }
    fn barrier_with_flags(group: fi_addr_t, flags: u64, context: Context) {
        CollectiveArgs::new(FI_BARRIER, group, flags, context)
    }
    fn broadcast(buffer: *mut c_void, count: usize, _desc: Descriptor, group: fi_addr_t, root: fi_addr_t,
                 datatype: fi_datatype, flags: u64, context: Context) {
        CollectiveArgs::new(FI_BROADCAST, group, flags & !(FI_SEND | FI_RECV), context)
            .with_buffers(buffer, buffer, count, datatype)
            .with_root(root)
    }
    fn allreduce(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
                 _result_desc: Descriptor, group: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64,
                 context: Context) {
        CollectiveArgs::new(FI_ALLREDUCE, group, flags, context)
            .with_buffers(input, result, count, datatype)
            .with_op(op)
    }
    fn allgather(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
                 _result_desc: Descriptor, group: fi_addr_t, datatype: fi_datatype, flags: u64,
                 context: Context) {
        CollectiveArgs::new(FI_ALLGATHER, group, flags, context).with_buffers(input, result, count, datatype)
    }
    fn alltoall(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
                _result_desc: Descriptor, group: fi_addr_t, datatype: fi_datatype, flags: u64,
                context: Context) {
        CollectiveArgs::new(FI_ALLTOALL, group, flags, context).with_buffers(input, result, count, datatype)
    }
    fn reduce_scatter(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
                      _result_desc: Descriptor, group: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64,
                      context: Context) {
        CollectiveArgs::new(FI_REDUCE_SCATTER, group, flags, context)
            .with_buffers(input, result, count, datatype)
            .with_op(op)
    }
    fn reduce(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
              _result_desc: Descriptor, group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, op: fi_op,
              flags: u64, context: Context) {
        CollectiveArgs::new(FI_REDUCE, group, flags, context)
            .with_buffers(input, result, count, datatype)
            .with_op(op)
            .with_root(root)
    }
    fn scatter(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
               _result_desc: Descriptor, group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64,
               context: Context) {
        CollectiveArgs::new(FI_SCATTER, group, flags, context)
            .with_buffers(input, result, count, datatype)
            .with_root(root)
    }
    fn gather(input: *const c_void, count: usize, _input_desc: Descriptor, result: *mut c_void,
              _result_desc: Descriptor, group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64,
              context: Context) {
        CollectiveArgs::new(FI_GATHER, group, flags, context)
            .with_buffers(input, result, count, datatype)
            .with_root(root)
    }
    fn from_message(message: *const fi_msg_collective, results: *mut fi_ioc, _results_desc: *mut Descriptor,
                    result_count: usize, flags: u64) {
        let fi_msg_collective {
            msg_iov, iov_count, coll_addr, root_addr, coll, datatype, op, context, ..
        } = *message;
        let input = Vector { pieces: msg_iov, count: iov_count };
        let result =
            if coll == FI_BROADCAST { input } else { Vector { pieces: results, count: result_count } };
        // The input of a scatter holds every member's part, so only its result tells the length of one.
        let scatters = coll == FI_SCATTER || coll == FI_REDUCE_SCATTER;
        let counted = if scatters { items(results, result_count) } else { items(msg_iov, iov_count) };
        CollectiveArgs {
            kind: coll,
            group: coll_addr,
            root: root_addr,
            datatype,
            op,
            count: total_count(counted),
            count_is_total: coll == FI_ALLTOALL,
            input,
            result,
            flag_source: Explicit(flags),
            context,
        }
    }
}
