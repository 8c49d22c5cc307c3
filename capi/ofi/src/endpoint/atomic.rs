//! `fi_atomic`.

use std::ffi::{c_int, c_void};

use rsfab::api::{
    ATOMIC_LIMIT, Arithmetic, Atomic, AtomicInputs, Buffer, Flags, Op, RemoteAddress, Request, ShortAtomic,
    Span, Transfer,
};

use super::Endpoint;
use super::local::Elements;
use super::local::Local::{Plain, Vector};
use super::transfer::Form::{Defaults, Flagged, Inject};
use super::transfer::{Context, Descriptor, Form, NO_CONTEXT};
use crate::abi::*;
use crate::object::body;
use crate::status::*;

pub(super) static OPS: fi_ops_atomic = table!(fi_ops_atomic {
    write: write, writev: writev, writemsg: writemsg, inject: inject, readwrite: fetch, readwritev: fetchv,
    readwritemsg: fetchmsg, compwrite: compare, compwritev: comparev, compwritemsg: comparemsg,
    writevalid: is_valid::<0>, readwritevalid: is_valid::<FI_FETCH_ATOMIC>, compwritevalid: is_valid::<FI_COMPARE_ATOMIC>
} up to compwritevalid);

/// `family` is 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
fn arithmetic(family: u64, datatype: fi_datatype, op: fi_op) -> Status<Arithmetic> {
    let belongs = |arithmetic: &Arithmetic| match family {
        0 => arithmetic.op.inputs() == 1,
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
        unsafe { count.as_mut() }.into_iter().for_each(|count| *count = most);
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
            0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC => arithmetic(flags, datatype, op)?.datatype.size(),
            _ if flags & FI_TAGGED != 0 => return Err(Errno(FI_EOPNOTSUPP)),
            _ => return Err(BAD_FLAGS),
        };
        // SAFETY: the attributes are null or writable.
        unsafe { attr.as_mut() }
            .into_iter()
            .for_each(|attr| *attr = fi_atomic_attr { count: ATOMIC_LIMIT / size, size });
        Ok(())
    })
}

/// The peer's address in the address vector, the address in its region, and the key.
type Place = (fi_addr_t, u64, u64);

/// An atomic as the application states it.
pub(super) struct Call {
    form: Form,
    operands: Elements,
    compared: Option<Elements>,
    results: Option<Elements>,
    place: Place,
    /// Elements at that place, if the call says.
    room: Option<usize>,
    terms: (fi_datatype, fi_op),
    data: Option<u64>,
    context: Context,
}

impl Call {
    fn new(
        form: Form,
        operands: Elements,
        place: Place,
        terms: (fi_datatype, fi_op),
        context: Context,
    ) -> Self {
        Self { form, operands, compared: None, results: None, place, room: None, terms, data: None, context }
    }

    /// # Safety
    /// The message is valid.
    #[inline(always)]
    pub(super) unsafe fn of(message: &fi_msg_atomic, flags: u64) -> Status<Self> {
        if flags & FI_TAGGED != 0 {
            return Err(Errno(FI_EOPNOTSUPP).because("this call has no atomic operation on a tagged buffer"));
        }
        // SAFETY: passed on from the caller.
        let [remote] = (unsafe { items(message.rma_iov, message.rma_iov_count) }) else {
            return Err(INVALID.because("an atomic takes one remote range"));
        };
        let (operands, place) =
            (Vector(message.msg_iov, message.iov_count), (message.addr, remote.addr, remote.key));
        let call =
            Self::new(Flagged(flags), operands, place, (message.datatype, message.op), message.context);
        Ok(Self { room: Some(remote.count), data: Some(message.data), ..call })
    }

    pub(super) fn fetching(self, results: Elements) -> Self {
        Self { results: Some(results), ..self }
    }

    pub(super) fn comparing(self, compared: Elements) -> Self {
        Self { compared: Some(compared), ..self }
    }

    /// The usual case, with one array of operands. `None` if it is not that, and nothing was done.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    #[inline(always)]
    unsafe fn post_at_once(&self, endpoint: &Endpoint) -> Option<()> {
        let ((datatype, op), (to, address, key)) = (self.terms, self.place);
        let arithmetic =
            Arithmetic::new(datatype, op).filter(|it| it.op.inputs() == 1 && self.compared.is_none())?;
        // SAFETY: passed on from the caller.
        let ((operands, count), (results, room)) =
            unsafe { (self.operands.whole()?, self.results.unwrap_or(self.operands).whole()?) };
        (room == count && self.room.is_none_or(|room| room >= count)).then_some(())?;
        let len = count.checked_mul(arithmetic.datatype.size())?;
        let class = Flags::ATOMIC | if self.results.is_some() { Flags::READ } else { Flags::WRITE };
        let (completion, data) = endpoint.terms(class, self.form, self.data, self.context);
        // SAFETY: as above.
        let (operands, results) = unsafe { (Span::new(operands, len), move || Buffer::lent(results, len)) };
        let atomic = ShortAtomic {
            to,
            completion,
            remote: RemoteAddress { key, address },
            arithmetic,
            data,
            operands,
        };
        endpoint.backing_endpoint().ok()?.try_atomic(atomic, results).then_some(())
    }

    /// # Safety
    /// The local memory is lent until the operation completes.
    pub(super) unsafe fn transfer(&self, endpoint: &Endpoint) -> Status<Transfer> {
        let family =
            self.compared.map(|_| FI_COMPARE_ATOMIC).or(self.results.map(|_| FI_FETCH_ATOMIC)).unwrap_or(0);
        let ((datatype, op), (to, address, key)) = (self.terms, self.place);
        let arithmetic = arithmetic(family, datatype, op).map_err(|code| {
            code.because(format_args!("this call has no atomic operation {op} on datatype {datatype}"))
        })?;
        let size = arithmetic.datatype.size();
        let lend = |elements: Option<Elements>| {
            // SAFETY: passed on from the caller.
            elements.map_or(Ok(Buffer::EMPTY), |elements| unsafe { elements.lend(size) })
        };
        let mut inputs =
            [lend(Some(self.operands).filter(|_| arithmetic.op != Op::Read))?, lend(self.compared)?];
        let buffer = match self.results {
            Some(_) => lend(self.results)?,
            None => std::mem::replace(&mut inputs[0], Buffer::EMPTY),
        };
        let (len, fetches) = (buffer.len(), self.results.is_some());
        if len > ATOMIC_LIMIT {
            let text = format_args!("an atomic on {len} bytes is over the limit of {ATOMIC_LIMIT}");
            return Err(Errno(FI_EMSGSIZE).because(text));
        } else if self.room.is_some_and(|room| room < len / size)
            || fetches && inputs[..arithmetic.op.inputs()].iter().any(|input| input.len() != len)
        {
            return Err(INVALID.because("the arrays of an atomic have different counts"));
        }
        let class = Flags::ATOMIC | if fetches { Flags::READ } else { Flags::WRITE };
        if fetches && endpoint.transmit.flags(self.form) & FI_INJECT != 0 {
            inputs = inputs.map(|input| Buffer::owned(input.to_vec()));
        }
        let (completion, data) = endpoint.terms(class, self.form, self.data, self.context);
        let [operands, compared] = inputs;
        let inputs = fetches.then(|| Box::new(AtomicInputs { operands, compared }));
        let atomic = Atomic { remote: RemoteAddress { key, address }, arithmetic, inputs };
        let mut request = Request::atomic(completion, atomic, buffer);
        request.data = data;
        Ok(Transfer::Transmit { to, request })
    }
}

/// Defines entry points that state an atomic.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $call:block)*) => {$(
        unsafe extern "C" fn $name(ep: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: the handle is open, a message is valid, and the application lends the local memory.
            guard_transfer(|| unsafe {
                let endpoint = body::<Endpoint>(ep).ready()?;
                match $call.post_at_once(endpoint) {
                    Some(()) => Ok(()),
                    None => endpoint.launch($call.transfer(endpoint)?),
                }
            })
        }
    )*};
}

type Descriptors = *mut Descriptor;

calls! {
    fn write(start: *const c_void, count: usize, _desc: Descriptor, peer: fi_addr_t, at: u64, key: u64,
             datatype: fi_datatype, op: fi_op, context: Context) {
        Call::new(Defaults, Plain(start, count), (peer, at, key), (datatype, op), context)
    }
    fn writev(pieces: *const fi_ioc, _desc: Descriptors, count: usize, peer: fi_addr_t, at: u64, key: u64,
              datatype: fi_datatype, op: fi_op, context: Context) {
        Call::new(Defaults, Vector(pieces, count), (peer, at, key), (datatype, op), context)
    }
    fn writemsg(message: *const fi_msg_atomic, flags: u64) {
        Call::of(&*message, flags)?
    }
    fn inject(start: *const c_void, count: usize, peer: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op) {
        Call::new(Inject, Plain(start, count), (peer, at, key), (datatype, op), NO_CONTEXT)
    }
    fn fetch(start: *const c_void, count: usize, _desc: Descriptor, results: *mut c_void, _results_desc: Descriptor,
             peer: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        Call::new(Defaults, Plain(start, count), (peer, at, key), (datatype, op), context).fetching(Plain(results, count))
    }
    fn fetchv(pieces: *const fi_ioc, _desc: Descriptors, count: usize, results: *mut fi_ioc, _results_desc: Descriptors,
              result_count: usize, peer: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        Call::new(Defaults, Vector(pieces, count), (peer, at, key), (datatype, op), context)
            .fetching(Vector(results, result_count))
    }
    fn fetchmsg(message: *const fi_msg_atomic, results: *mut fi_ioc, _results_desc: Descriptors, result_count: usize, flags: u64) {
        Call::of(&*message, flags)?.fetching(Vector(results, result_count))
    }
    fn compare(start: *const c_void, count: usize, _desc: Descriptor, compared: *const c_void, _compared_desc: Descriptor,
               results: *mut c_void, _results_desc: Descriptor, peer: fi_addr_t, at: u64, key: u64, datatype: fi_datatype,
               op: fi_op, context: Context) {
        Call::new(Defaults, Plain(start, count), (peer, at, key), (datatype, op), context)
            .comparing(Plain(compared, count))
            .fetching(Plain(results, count))
    }
    fn comparev(pieces: *const fi_ioc, _desc: Descriptors, count: usize, compared: *const fi_ioc, _compared_desc: Descriptors,
                compared_count: usize, results: *mut fi_ioc, _results_desc: Descriptors, result_count: usize, peer: fi_addr_t,
                at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        Call::new(Defaults, Vector(pieces, count), (peer, at, key), (datatype, op), context)
            .comparing(Vector(compared, compared_count))
            .fetching(Vector(results, result_count))
    }
    fn comparemsg(message: *const fi_msg_atomic, compared: *const fi_ioc, _compared_desc: Descriptors, compared_count: usize,
                  results: *mut fi_ioc, _results_desc: Descriptors, result_count: usize, flags: u64) {
        Call::of(&*message, flags)?.comparing(Vector(compared, compared_count)).fetching(Vector(results, result_count))
    }
}
