//! `fi_collective`, and the `fid_mc` of a group.

use std::ffi::{c_int, c_void};

use rsfab::api::{
    Arithmetic, Buffer, Collective, CollectiveBuffers, CollectiveKind, CollectiveLengths, Datatype, Flags,
    GroupHandle,
};
use rsfab::error::{Error, Failure};

use super::Endpoint;
use super::local::Elements;
use super::local::Local::{Plain, Vector};
use super::transfer::Form::{self, Defaults, Flagged};
use super::transfer::{Context, Descriptor};
use crate::abi::*;
use crate::address_vector::AddressSet;
use crate::object::*;
use crate::status::*;

pub(super) static OPS: fi_ops_collective = table!(fi_ops_collective {
    barrier: barrier, broadcast: broadcast, alltoall: unsupported_transfer10, allreduce: allreduce, allgather: allgather,
    reduce_scatter: unsupported_transfer11, reduce: reduce, scatter: scatter, gather: gather, msg: by_message,
    barrier2: barrier_with_flags
} up to barrier2);

struct Group {
    endpoint: Handle<Endpoint>,
    handle: GroupHandle,
}

/// A group's address is this plus its number. The top bit sets it apart from a peer's, and the index from the
/// groups of other endpoints.
fn first_address(endpoint: &rsfab::api::Endpoint) -> fi_addr_t {
    1 << 63 | u64::from(endpoint.index()) << u32::BITS
}

impl Kind for Group {
    type Fid = fid_mc;
    const CLASS: u32 = FI_CLASS_MC;

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        self.endpoint.engine()
    }

    fn close(&self) -> Status {
        Ok(self.endpoint.backing_endpoint()?.leave(self.handle)?)
    }
}

pub(super) unsafe extern "C" fn join(
    ep: *mut fid_ep,
    address: *const c_void,
    flags: u64,
    out: *mut *mut fid_mc,
    context: Context,
) -> c_int {
    // SAFETY: the handle is open, a collective's address is that structure, and `out` is writable.
    guard(|| unsafe {
        if flags & FI_COLLECTIVE == 0 {
            return Err(UNSUPPORTED);
        }
        let endpoint = share::<Endpoint>(ep);
        let set =
            AnyHandle::new(required(address.cast::<fi_collective_addr>(), "addr")?.set.cast_mut().cast())
                .get::<AddressSet>();
        let own = endpoint.ready()?.owner().addresses.get();
        let set = set.filter(|set| own.is_some_and(|own| Handle::ptr_eq(own, &set.vector)));
        let members = set
            .ok_or_else(|| INVALID.because("a join needs a set of the endpoint's own address vector"))?
            .members()
            .clone();
        let events = endpoint.events().ok_or_else(|| {
            Errno(FI_ENOEQ as c_int)
                .because("a join needs an event queue bound to the endpoint or its domain")
        })?;
        let engine = endpoint.backing_endpoint()?;
        let handle = engine.create_group(&members)?;
        // The handle is whole before the join begins, since another thread may read the event at once.
        let fid =
            fid_mc { fid: header::<Group>(context), fi_addr: first_address(engine) + u64::from(handle.0) };
        publish(Group { endpoint: endpoint.clone(), handle }, fid, out)
            .inspect_err(|_| _ = engine.leave(handle))?;
        let subject = [out.read().addr(), context.addr(), 0];
        let report = Box::new(move |outcome: Result<(), Failure>| match outcome {
            Ok(()) => events.report(FI_JOIN_COMPLETE, subject),
            Err(failure) => events.report_failure(subject, failure.fault.into(), failure),
        });
        Ok(engine
            .join(handle, report)
            .inspect_err(|_| discard::<Group>(out.replace(std::ptr::null_mut())))?)
    })
}

/// The pattern, with its root still an address, and the size of an element.
fn pattern(
    kind: fi_collective_op,
    root: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
) -> Status<(CollectiveKind, usize)> {
    let arithmetic = || {
        Arithmetic::new(datatype, op).filter(|arithmetic| arithmetic.op.reduces()).ok_or(Errno(FI_EOPNOTSUPP))
    };
    let pattern = match kind {
        FI_BARRIER => return Ok((CollectiveKind::Barrier, 0)),
        FI_BROADCAST => CollectiveKind::Broadcast { root },
        FI_SCATTER => CollectiveKind::Scatter { root },
        FI_GATHER => CollectiveKind::Gather { root: Some(root) },
        FI_ALLGATHER => CollectiveKind::Gather { root: None },
        FI_REDUCE => CollectiveKind::Reduce { root: Some(root), arithmetic: arithmetic()? },
        FI_ALLREDUCE => CollectiveKind::Reduce { root: None, arithmetic: arithmetic()? },
        _ => return Err(UNSUPPORTED),
    };
    Ok((pattern, Datatype::ALL.get(datatype as usize).ok_or(Errno(FI_EOPNOTSUPP))?.size()))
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
        let (_, size) = pattern(kind, 0, attr.datatype, attr.op)?;
        attr.datatype_attr =
            fi_atomic_attr { count: (i32::MAX as usize).checked_div(size).unwrap_or(0), size };
        attr.max_members = u32::MAX as usize;
        Ok(())
    })
}

/// A collective as the application states it.
struct Call {
    kind: fi_collective_op,
    group: fi_addr_t,
    root: fi_addr_t,
    terms: (fi_datatype, fi_op),
    /// The elements of one member's part.
    count: usize,
    /// A plain one is as long as this member needs it to be.
    memory: [Elements; 2],
    form: Form,
    context: Context,
}

impl Call {
    fn new(kind: fi_collective_op, group: fi_addr_t, flags: u64, context: Context) -> Self {
        let (memory, form) =
            ([Plain(std::ptr::null(), 0); 2], if flags == 0 { Defaults } else { Flagged(flags) });
        Self { kind, group, root: 0, terms: (FI_VOID, FI_NOOP), count: 0, memory, form, context }
    }

    fn on(self, given: *const c_void, got: *mut c_void, count: usize, datatype: fi_datatype) -> Self {
        Self { memory: [Plain(given, 0), Plain(got, 0)], count, terms: (datatype, FI_NOOP), ..self }
    }

    fn by(self, op: fi_op) -> Self {
        Self { terms: (self.terms.0, op), ..self }
    }

    fn at(self, root: fi_addr_t) -> Self {
        Self { root, ..self }
    }

    /// # Safety
    /// The handle is open, and the memory is lent until it completes.
    unsafe fn post(self, ep: *mut fid_ep) -> isize {
        // SAFETY: passed on from the caller.
        guard_transfer(|| unsafe {
            let (endpoint, (datatype, op)) = (body::<Endpoint>(ep).ready()?, self.terms);
            let engine = endpoint.backing_endpoint()?;
            let group = u32::try_from(self.group ^ first_address(engine)).map(GroupHandle).map_err(|_| {
                INVALID.because("a collective needs the fi_mc_addr of a group that its endpoint has joined")
            })?;
            let (pattern, size) = pattern(self.kind, self.root, datatype, op).map_err(|code| {
                code.because(format_args!(
                    "collective {} has no operation {op} on datatype {datatype}",
                    self.kind
                ))
            })?;
            let (mut completion, _) =
                endpoint.terms(Flags::COLLECTIVE | Flags::SEND, self.form, None, self.context);
            if completion.flags.intersects(Flags::TRIGGER | Flags::FENCE) || endpoint.context_index() != 0 {
                return Err(BAD_FLAGS.because(
                    "a collective cannot be triggered or fenced, or use any context but the first",
                ));
            }
            completion.flags -= Flags::INJECT;
            let lend = |elements: Elements, len: usize| match elements {
                _ if len == 0 => Some(Buffer::EMPTY),
                Plain(start, _) => (!start.is_null()).then(|| Buffer::lent(start.cast_mut().cast(), len)),
                vector => vector.lend(size).ok().filter(|buffer| buffer.len() == len),
            };
            let collective =
                Collective { kind: pattern, part_len: self.count.saturating_mul(size), completion };
            Ok(engine.start_collective(
                group,
                collective,
                |CollectiveLengths { input: given, result: got }| match (
                    lend(self.memory[0], given),
                    lend(self.memory[1], got),
                ) {
                    (Some(input), Some(result)) => Ok(CollectiveBuffers { input, result }),
                    _ => Err(Error::Invalid(format!(
                        "this member of a collective must give {given} bytes and take {got}"
                    ))),
                },
            )?)
        })
    }
}

/// Defines entry points that state a collective.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $call:block)*) => {$(
        unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: the handle is open, a message is valid, and the application lends the memory.
            unsafe { $call.post(ep) }
        }
    )*};
}

calls! {
    fn barrier(group: fi_addr_t, context: Context) {
        Call::new(FI_BARRIER, group, 0, context)
    }
    fn barrier_with_flags(group: fi_addr_t, flags: u64, context: Context) {
        Call::new(FI_BARRIER, group, flags, context)
    }
    fn broadcast(both: *mut c_void, count: usize, _desc: Descriptor, group: fi_addr_t, root: fi_addr_t,
                 datatype: fi_datatype, flags: u64, context: Context) {
        Call::new(FI_BROADCAST, group, flags & !(FI_SEND | FI_RECV), context).on(both, both, count, datatype).at(root)
    }
    fn allreduce(given: *const c_void, count: usize, _given_desc: Descriptor, got: *mut c_void, _got_desc: Descriptor,
                 group: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64, context: Context) {
        Call::new(FI_ALLREDUCE, group, flags, context).on(given, got, count, datatype).by(op)
    }
    fn allgather(given: *const c_void, count: usize, _given_desc: Descriptor, got: *mut c_void, _got_desc: Descriptor,
                 group: fi_addr_t, datatype: fi_datatype, flags: u64, context: Context) {
        Call::new(FI_ALLGATHER, group, flags, context).on(given, got, count, datatype)
    }
    fn reduce(given: *const c_void, count: usize, _given_desc: Descriptor, got: *mut c_void, _got_desc: Descriptor,
              group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64, context: Context) {
        Call::new(FI_REDUCE, group, flags, context).on(given, got, count, datatype).by(op).at(root)
    }
    fn scatter(given: *const c_void, count: usize, _given_desc: Descriptor, got: *mut c_void, _got_desc: Descriptor,
               group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64, context: Context) {
        Call::new(FI_SCATTER, group, flags, context).on(given, got, count, datatype).at(root)
    }
    fn gather(given: *const c_void, count: usize, _given_desc: Descriptor, got: *mut c_void, _got_desc: Descriptor,
              group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64, context: Context) {
        Call::new(FI_GATHER, group, flags, context).on(given, got, count, datatype).at(root)
    }
    fn by_message(message: *const fi_msg_collective, results: *mut fi_ioc, _results_desc: *mut Descriptor,
                  result_count: usize, flags: u64) {
        let fi_msg_collective { msg_iov, iov_count, coll_addr, root_addr, coll, datatype, op, context, .. } = *message;
        let got = if coll == FI_BROADCAST { (msg_iov, iov_count) } else { (results.cast_const(), result_count) };
        let (part, pieces) = if coll == FI_SCATTER { got } else { (msg_iov, iov_count) };
        let count = items(part, pieces).iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.count));
        let memory = [Vector(msg_iov, iov_count), Vector(got.0, got.1)];
        Call { kind: coll, group: coll_addr, root: root_addr, terms: (datatype, op), count, memory, form: Flagged(flags), context }
    }
}
