//! The entry points of `fi_atomic`, and the queries of which atomics there are.

use std::ffi::{c_int, c_void};

use rsfab::api::{
    ATOMIC_LIMIT, Arithmetic, Atomic, AtomicInputs, Buffer, Flags, Op, RemoteAddress, Request, ShortAtomic,
    Span, Transfer,
};

use super::Endpoint;
use super::descriptor::DescriptorArg::{ForEachPiece, One};
use super::local_memory::LocalMemory::{Contiguous, Vector};
use super::local_memory::{Elements, Extent};
use super::transfer::FlagSource::{Defaults, Explicit, Inject};
use super::transfer::{
    CompletionArgs, Context, Descriptor, FlagSource, NO_CONTEXT, RmaTarget, UNMET_TRANSMIT_FLAGS, check_flags,
};
use crate::abi::*;
use crate::object::body;
use crate::status::*;

pub(super) static OPS: fi_ops_atomic = table!(fi_ops_atomic {
    write: write, writev: writev, writemsg: writemsg, inject: inject, readwrite: fetch, readwritev: fetchv,
    readwritemsg: fetchmsg, compwrite: compare, compwritev: comparev, compwritemsg: comparemsg,
    writevalid: is_valid::<BASE_ATOMIC>, readwritevalid: is_valid::<FI_FETCH_ATOMIC>,
    compwritevalid: is_valid::<FI_COMPARE_ATOMIC>
} up to compwritevalid);

/// libfabric has flags for the fetch and compare families of calls, and none for that of `fi_atomic` itself.
const BASE_ATOMIC: u64 = 0;

/// Looks up an operation of `family`, which is [`BASE_ATOMIC`], `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
fn arithmetic(family: u64, datatype: fi_datatype, op: fi_op) -> Status<Arithmetic> {
    let belongs = |arithmetic: &Arithmetic| match family {
        BASE_ATOMIC => arithmetic.op.inputs() == 1,
        FI_FETCH_ATOMIC => !arithmetic.op.compares(),
        _ => arithmetic.op.compares(),
    };
    Arithmetic::new(datatype, op).filter(belongs).ok_or(Errno(FI_EOPNOTSUPP))
}

unsafe extern "C" fn is_valid<const FAMILY: u64>(
    _: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    guard(|| {
        let most = ATOMIC_LIMIT / arithmetic(FAMILY, datatype, op)?.datatype.size();
        // SAFETY: the count is null or writable.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = most;
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    guard(|| {
        let size = match flags {
            BASE_ATOMIC | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC => {
                arithmetic(flags, datatype, op)?.datatype.size()
            }
            _ if flags & FI_TAGGED != 0 => return Err(Errno(FI_EOPNOTSUPP)),
            _ => return Err(BAD_FLAGS),
        };
        // SAFETY: the attributes are null or writable.
        if let Some(attr) = unsafe { attr.as_mut() } {
            *attr = fi_atomic_attr { count: ATOMIC_LIMIT / size, size };
        }
        Ok(())
    })
}

/// The arguments of an atomic, whichever of libfabric's calls they came by.
///
/// Start with [`new`](Self::new) or [`from_message`](Self::from_message), and add the arrays of a fetch or a compare.
/// An entry point then calls [`try_atomic`](Self::try_atomic), and if that declines posts the result of
/// [`into_transfer`](Self::into_transfer).
pub(super) struct AtomicArgs {
    flag_source: FlagSource,
    operands: Elements,
    compared: Option<Elements>,
    results: Option<Elements>,
    target: RmaTarget,
    /// The remote range has this many elements. Only the calls that take a message state it.
    remote_count: Option<usize>,
    datatype: fi_datatype,
    op: fi_op,
    data: Option<u64>,
    context: Context,
}

impl AtomicArgs {
    fn new(
        flag_source: FlagSource,
        operands: Elements,
        target: RmaTarget,
        datatype: fi_datatype,
        op: fi_op,
        context: Context,
    ) -> Self {
        Self {
            flag_source,
            operands,
            compared: None,
            results: None,
            target,
            remote_count: None,
            datatype,
            op,
            data: None,
            context,
        }
    }

    /// # Safety
    /// The message is valid.
    #[inline(always)]
    pub(super) unsafe fn from_message(message: &fi_msg_atomic, flags: u64) -> Status<Self> {
        if flags & FI_TAGGED != 0 {
            return Err(Errno(FI_EOPNOTSUPP).because("this call has no atomic operation on a tagged buffer"));
        }
        // SAFETY: passed on from the caller.
        let [remote] = (unsafe { items(message.rma_iov, message.rma_iov_count) }) else {
            return Err(INVALID.because("an atomic takes one remote range"));
        };
        let operands = Vector { pieces: message.msg_iov, count: message.iov_count };
        let target = RmaTarget { peer: message.addr, address: remote.addr, key: remote.key };
        let args =
            Self::new(Explicit(flags), operands, target, message.datatype, message.op, message.context);
        Ok(Self { remote_count: Some(remote.count), data: Some(message.data), ..args })
    }

    pub(super) fn with_results(self, results: Elements) -> Self {
        Self { results: Some(results), ..self }
    }

    pub(super) fn with_compared(self, compared: Elements) -> Self {
        Self { compared: Some(compared), ..self }
    }

    /// Posts an atomic with one array of operands by the fast path. If it returns false, nothing has been done.
    ///
    /// # Safety
    /// As for [`Self::into_transfer`].
    #[inline(always)]
    unsafe fn try_atomic(&self, endpoint: &Endpoint) -> bool {
        let Some(arithmetic) = Arithmetic::new(self.datatype, self.op) else { return false };
        if arithmetic.op.inputs() != 1 || self.compared.is_some() {
            return false;
        }
        // SAFETY: passed on from the caller.
        let Some(Extent { start: operands, count }) = (unsafe { self.operands.single_piece() }) else {
            return false;
        };
        // An atomic that fetches nothing never uses the results, so its operands stand in for them.
        // SAFETY: as above.
        let Some(results) = (unsafe { self.results.unwrap_or(self.operands).single_piece() }) else {
            return false;
        };
        if results.count != count || self.remote_count.is_some_and(|remote_count| remote_count < count) {
            return false;
        }
        let Some(len) = count.checked_mul(arithmetic.datatype.size()) else { return false };
        let CompletionArgs { completion, data } =
            endpoint.completion_args(self.op_type(), self.flag_source, self.data, self.context);
        // SAFETY: as above.
        let operands = unsafe { Span::new(operands, len) };
        let results = results.start;
        // SAFETY: as above.
        let lend_results = move || unsafe { Buffer::lent(results, len) };
        let RmaTarget { peer: to, address, key } = self.target;
        let atomic = ShortAtomic {
            to,
            completion,
            remote: RemoteAddress { key, address },
            arithmetic,
            data,
            operands,
        };
        let Some(engine) =
            endpoint.backing.get().filter(|_| self.flag_source.unmet(UNMET_TRANSMIT_FLAGS) == 0)
        else {
            return false;
        };
        engine.try_atomic(atomic, lend_results)
    }

    /// Returns the flags that name the operation in its completion. An atomic that fetches counts as a read.
    #[inline(always)]
    fn op_type(&self) -> Flags {
        Flags::ATOMIC | if self.results.is_some() { Flags::READ } else { Flags::WRITE }
    }

    /// Checks the atomic, and returns it as the engine takes it.
    ///
    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn into_transfer(self, endpoint: &Endpoint) -> Status<Transfer> {
        check_flags(self.flag_source.unmet(UNMET_TRANSMIT_FLAGS))?;
        let Self { datatype, op, target: RmaTarget { peer: to, address, key }, .. } = self;
        let fetches = self.results.is_some();
        let family = if self.compared.is_some() {
            FI_COMPARE_ATOMIC
        } else if fetches {
            FI_FETCH_ATOMIC
        } else {
            BASE_ATOMIC
        };
        let arithmetic = arithmetic(family, datatype, op).map_err(|code| {
            code.because(format_args!("this call has no atomic operation {op} on datatype {datatype}"))
        })?;
        let size = arithmetic.datatype.size();
        let lend = |elements: Option<Elements>| {
            // SAFETY: passed on from the caller.
            let buffer = elements.map_or(Ok(Buffer::EMPTY), |elements| unsafe { elements.lend(size) })?;
            endpoint.domain.device_memory.refuse_for("atomics", &buffer)?;
            Status::Ok(buffer)
        };
        let mut inputs =
            [lend(Some(self.operands).filter(|_| arithmetic.op != Op::Read))?, lend(self.compared)?];
        // The request's own buffer takes the results of a fetch, and otherwise holds the operands.
        let buffer = match self.results {
            Some(_) => lend(self.results)?,
            None => std::mem::replace(&mut inputs[0], Buffer::EMPTY),
        };
        let len = buffer.len();
        if len > ATOMIC_LIMIT {
            let text = format_args!("an atomic on {len} bytes is over the limit of {ATOMIC_LIMIT}");
            return Err(Errno(FI_EMSGSIZE).because(text));
        } else if self.remote_count.is_some_and(|remote_count| remote_count < len / size)
            || fetches && inputs[..arithmetic.op.inputs()].iter().any(|input| input.len() != len)
        {
            return Err(INVALID.because("the arrays of an atomic have different counts"));
        }
        // `FI_INJECT` frees the inputs for reuse at once, while the results of a fetch stay lent.
        if fetches && endpoint.transmit.flags(self.flag_source) & FI_INJECT != 0 {
            inputs = inputs.map(|input| Buffer::owned(input.to_vec()));
        }
        let CompletionArgs { completion, data } =
            endpoint.completion_args(self.op_type(), self.flag_source, self.data, self.context);
        let [operands, compared] = inputs;
        let inputs = fetches.then(|| Box::new(AtomicInputs { operands, compared }));
        let atomic = Atomic { remote: RemoteAddress { key, address }, arithmetic, inputs };
        let mut request = Request::atomic(completion, atomic, buffer);
        request.data = data;
        Ok(Transfer::Transmit { to, request })
    }
}

/// Defines C entry points, each of which takes the endpoint and then the arguments listed.
///
/// The body of each gathers an [`AtomicArgs`]. It is evaluated again for the slow path, so that the fast path never has
/// to store the structure. One that has a fast path lists its descriptors, each with its number of pieces.
macro_rules! atomic_entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*)
       $(described by [$($descriptor:expr => $pieces:expr),*])? $args:block)*) => {$(
        unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: the handle is open, a message is valid, and the application lends the local memory.
            guard_transfer(|| unsafe {
                let endpoint = body::<Endpoint>(ep).prepare_to_post()?;
                let is_declared = || false $($(|| $descriptor.declares_device($pieces))*)?;
                if endpoint.domain.device_memory.allows_fast_path(0, is_declared) && $args.try_atomic(endpoint) {
                    return Ok(());
                }
                endpoint.post_transfer($args.into_transfer(endpoint)?)
            })
        }
    )*};
}

type Descriptors = *mut Descriptor;

atomic_entry_points! {
    fn write(start: *const c_void, count: usize, desc: Descriptor, peer: fi_addr_t, address: u64, key: u64,
             datatype: fi_datatype, op: fi_op, context: Context)
    described by [One(desc) => 1] {
        AtomicArgs::new(
            Defaults,
            Contiguous { start, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
    }
    fn writev(pieces: *const fi_ioc, desc: Descriptors, count: usize, peer: fi_addr_t, address: u64,
              key: u64, datatype: fi_datatype, op: fi_op, context: Context)
    described by [ForEachPiece(desc) => count] {
        AtomicArgs::new(
            Defaults,
            Vector { pieces, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
    }
    fn writemsg(message: *const fi_msg_atomic, flags: u64)
    described by [ForEachPiece((*message).desc) => (*message).iov_count] {
        AtomicArgs::from_message(&*message, flags)?
    }
    fn inject(start: *const c_void, count: usize, peer: fi_addr_t, address: u64, key: u64,
              datatype: fi_datatype, op: fi_op) {
        AtomicArgs::new(
            Inject,
            Contiguous { start, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            NO_CONTEXT,
        )
    }
    fn fetch(start: *const c_void, count: usize, desc: Descriptor, results: *mut c_void,
             results_desc: Descriptor, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype,
             op: fi_op, context: Context)
    described by [One(desc) => 1, One(results_desc) => 1] {
        AtomicArgs::new(
            Defaults,
            Contiguous { start, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
        .with_results(Contiguous { start: results, count })
    }
    fn fetchv(pieces: *const fi_ioc, desc: Descriptors, count: usize, results: *mut fi_ioc,
              results_desc: Descriptors, result_count: usize, peer: fi_addr_t, address: u64, key: u64,
              datatype: fi_datatype, op: fi_op, context: Context)
    described by [ForEachPiece(desc) => count, ForEachPiece(results_desc) => result_count] {
        AtomicArgs::new(
            Defaults,
            Vector { pieces, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
        .with_results(Vector { pieces: results, count: result_count })
    }
    fn fetchmsg(message: *const fi_msg_atomic, results: *mut fi_ioc, results_desc: Descriptors,
                result_count: usize, flags: u64)
    described by [ForEachPiece((*message).desc) => (*message).iov_count, ForEachPiece(results_desc) => result_count] {
        AtomicArgs::from_message(&*message, flags)?
            .with_results(Vector { pieces: results, count: result_count })
    }
    fn compare(start: *const c_void, count: usize, _desc: Descriptor, compared: *const c_void,
               _compared_desc: Descriptor, results: *mut c_void, _results_desc: Descriptor, peer: fi_addr_t,
               address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        AtomicArgs::new(
            Defaults,
            Contiguous { start, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
        .with_compared(Contiguous { start: compared, count })
        .with_results(Contiguous { start: results, count })
    }
    fn comparev(pieces: *const fi_ioc, _desc: Descriptors, count: usize, compared: *const fi_ioc,
                _compared_desc: Descriptors, compared_count: usize, results: *mut fi_ioc,
                _results_desc: Descriptors, result_count: usize, peer: fi_addr_t, address: u64, key: u64,
                datatype: fi_datatype, op: fi_op, context: Context) {
        AtomicArgs::new(
            Defaults,
            Vector { pieces, count },
            RmaTarget { peer, address, key },
            datatype,
            op,
            context,
        )
        .with_compared(Vector { pieces: compared, count: compared_count })
        .with_results(Vector { pieces: results, count: result_count })
    }
    fn comparemsg(message: *const fi_msg_atomic, compared: *const fi_ioc, _compared_desc: Descriptors,
                  compared_count: usize, results: *mut fi_ioc, _results_desc: Descriptors,
                  result_count: usize, flags: u64) {
        AtomicArgs::from_message(&*message, flags)?
            .with_compared(Vector { pieces: compared, count: compared_count })
            .with_results(Vector { pieces: results, count: result_count })
    }
}
