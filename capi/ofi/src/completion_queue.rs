//! `fid_cq`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rsfab::api::{self, Completion, Failed, Poller, Read, SleepEnd};

use crate::abi::*;
use crate::domain::Domain;
use crate::error_data::{ErrorData, ErrorDataFields, ErrorDetail, explain};
use crate::naming;
use crate::object::*;
use crate::status::*;
use crate::wait::{self, Wait, WaitSource, Waitable};

/// The object behind a `fid_cq`.
///
/// The engine pushes completions to `entries`, and the calls here copy them out in the queue's format. Each format is a
/// prefix of `fi_cq_tagged_entry`, so the calls are compiled once for each length, which is `WORDS` words of 8 bytes.
pub(crate) struct CompletionQueue {
    pub(crate) poller: Arc<Poller>,
    pub(crate) entries: Arc<api::CompletionQueue>,
    pub(crate) domain: Handle<Domain>,
    pub(crate) wait: Wait,
    error_data: ErrorData,
}

impl FidClass for CompletionQueue {
    type Fid = fid_cq;
    const CLASS: u32 = FI_CLASS_CQ;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

impl CompletionQueue {
    /// Takes up to `count` entries, having polled the domain unless that many are waiting already.
    ///
    /// # Safety
    /// As for [`Self::take`].
    #[inline(always)]
    unsafe fn poll_and_take<const WORDS: usize>(
        &self,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Status<usize> {
        if self.entries.waiting() < count || count == 0 {
            self.poller.poll()?;
        }
        // SAFETY: passed on from the caller.
        unsafe { self.take::<WORDS>(out, count, sources) }
    }

    /// Takes up to `count` entries without polling.
    ///
    /// # Safety
    /// `out` has room for `count` entries, and so has `sources` unless it is null.
    #[inline(always)]
    unsafe fn take<const WORDS: usize>(
        &self,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Status<usize> {
        let read = self.entries.read(
            count,
            #[inline(always)]
            |index, Completion { context, flags, len, buffer, data, tag, source }| {
                let words = [context, flags.bits().into(), len, buffer, data, tag];
                // SAFETY: `index` is below `count`.
                unsafe {
                    out.cast::<[u64; WORDS]>().add(index).write(std::array::from_fn(|word| words[word]));
                    if !sources.is_null() {
                        sources.add(index).write(source);
                    }
                }
            },
        );
        match read {
            Read::Entries(count) => Ok(count),
            Read::FailureNext => Err(FAILURE_AVAILABLE),
            Read::Empty if count == 0 && self.entries.waiting() > 0 => Ok(0),
            Read::Empty => Err(AGAIN),
        }
    }
}

const _: () = assert!(size_of::<fi_cq_tagged_entry>() == size_of::<[u64; 6]>());
const _: () = assert!(std::mem::offset_of!(fi_cq_tagged_entry, data) == 32);

const fn ops<const WORDS: usize>() -> fi_ops_cq {
    table!(fi_ops_cq {
        read: read::<WORDS>, readfrom: read_from::<WORDS>, readerr: read_error, sread: read_blocking::<WORDS>,
        sreadfrom: read_from_blocking::<WORDS>, signal: interrupt, strerror: explain
    } up to strerror)
}

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the domain is open.
        let domain = unsafe { clone_handle::<Domain>(domain) };
        // SAFETY: `attr` is null or valid.
        let attr = unsafe { required(attr, "attr") }?;
        let ops = match attr.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => {
                const { &ops::<{ size_of::<fi_cq_entry>() / 8 }>() }
            }
            FI_CQ_FORMAT_MSG => const { &ops::<{ size_of::<fi_cq_msg_entry>() / 8 }>() },
            FI_CQ_FORMAT_DATA => const { &ops::<{ size_of::<fi_cq_data_entry>() / 8 }>() },
            FI_CQ_FORMAT_TAGGED => const { &ops::<{ size_of::<fi_cq_tagged_entry>() / 8 }>() },
            other => return Err(INVALID.because(format_args!("{other} is not a completion queue format"))),
        };
        if attr.flags & !FI_AFFINITY != 0 {
            return Err(BAD_FLAGS);
        }
        // SAFETY: a wait set that is named is open.
        let wait = unsafe { Wait::new(attr.wait_obj, attr.wait_set) }?;
        let poller = Arc::new(Poller::new(&domain.engine));
        let entries = Arc::new(api::CompletionQueue::new(domain.readers, wait.signal.clone()));
        wait.attach(Waitable {
            poller: Some(poller.clone()),
            source: WaitSource::Completions(entries.clone()),
        });
        let queue = CompletionQueue { poller, entries, domain, wait, error_data: ErrorData::default() };
        // SAFETY: `out` is writable.
        unsafe {
            publish(queue, fid_cq { fid: new_fid::<CompletionQueue>(context), ops: table_pointer(ops) }, out)
        }
    })
}

unsafe extern "C" fn read<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the handle is open, and the arrays have room for `count` entries.
    guard_count(
        #[inline(always)]
        move || unsafe {
            body::<CompletionQueue>(cq).poll_and_take::<WORDS>(out, count, std::ptr::null_mut())
        },
    )
}

unsafe extern "C" fn read_from<const WORDS: usize>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the handle is open, and the arrays have room for `count` entries.
    guard_count(|| unsafe { body::<CompletionQueue>(cq).poll_and_take::<WORDS>(out, count, sources) })
}

unsafe extern "C" fn read_blocking<const WORDS: usize>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the same arguments.
    unsafe { read_from_blocking::<WORDS>(cq, out, count, std::ptr::null_mut(), condition, timeout) }
}

unsafe extern "C" fn read_from_blocking<const WORDS: usize>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the handle is open, and the arrays have room for `count` entries.
    guard_count(|| unsafe {
        let queue = body::<CompletionQueue>(cq);
        let is_interrupted = queue.entries.interruption();
        // A threshold is a hint by which a provider may wait longer, so it is not read.
        let outcome = queue.poller.wait(&queue.wait.signal, wait::timeout(timeout), |sleep_end| {
            let taken = queue.take::<WORDS>(out, count, sources);
            (taken != Err(AGAIN) || sleep_end == SleepEnd::Interrupted || is_interrupted()).then_some(taken)
        })?;
        outcome.unwrap_or(Err(AGAIN))
    })
}

unsafe extern "C" fn read_error(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    guard_count(|| {
        // SAFETY: the handle is open.
        let queue = unsafe { body::<CompletionQueue>(cq) };
        let Failed { completion, overflow, failure, sender } = queue.entries.read_failure().ok_or(AGAIN)?;
        let Completion { context, flags, len, buffer, data, tag, source } = completion;
        let api = queue.domain.fabric.api;
        let Errno(code) = failure.fault.into();
        // SAFETY: `out` has the fields of the caller's API version, and its `err_data` the room that it states.
        unsafe {
            out.cast::<[u64; 7]>().write([context, flags.bits().into(), len, buffer, data, tag, overflow]);
            (*out).err = code;
            (*out).prov_errno = code;
            let detail = match sender {
                Some(name) => ErrorDetail::Bytes(naming::bytes_of(&name)),
                None => ErrorDetail::Text(&failure.text),
            };
            let fields =
                ErrorDataFields { data: &raw mut (*out).err_data, size: &raw mut (*out).err_data_size };
            queue.error_data.write(api, code, detail, fields);
            if api >= version(1, 20) {
                (*out.cast::<ErrorEntryWithSource>()).src_addr = source;
            }
        }
        Ok(1)
    })
}

unsafe extern "C" fn interrupt(cq: *mut fid_cq) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        unsafe { body::<CompletionQueue>(cq) }.entries.interrupt();
        Ok(())
    })
}
