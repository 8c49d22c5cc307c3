//! An endpoint of any provider, which exchanges tagged messages with one peer.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::{slice, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::abi::*;
use super::library::{Libfabric, Offer, owned};

/// At most so many operations may be started between two waits.
pub(crate) const MOST_IN_FLIGHT: usize = 128;
const COMPLETIONS_PER_READ: usize = 16;
const LONGEST_NAME: usize = 1024;
/// After so many empty polls the peer may be waiting for this core. A core of its own loses nothing by the yield.
const POLLS_BEFORE_YIELDING: u32 = 1 << 10;
const AGAIN: isize = -(FI_EAGAIN as isize);

/// Calls a function in an object's table, as the inline functions of libfabric's headers do.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $function:ident($($argument:expr),*)) => {
        (*(*$object).$($table).+).$function.context(concat!("the provider lacks ", stringify!($function)))?(
            $object.cast() $(, $argument)*
        )
    };
}

/// An operation's context. Under `FI_CONTEXT` and `FI_CONTEXT2` its first part is the provider's until it completes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Operation {
    for_provider: fi_context2,
    /// A receive must get a message of exactly this length.
    expected_len: Option<usize>,
}

/// Open it, give its name to the peer, and insert the peer's. Then start operations, and wait for them all.
///
/// Messages are ranges of the endpoint's own memory. That and the contexts are never freed, so no failure can leave a
/// provider with a dangling pointer.
pub(crate) struct Endpoint {
    library: Libfabric,
    endpoint: *mut fid_ep,
    addresses: *mut fid_av,
    queue: *mut fid_cq,
    peer: fi_addr_t,
    inject_size: usize,
    memory: *mut [u8],
    /// It is null unless the provider demands `FI_MR_LOCAL`.
    descriptor: *mut c_void,
    operations: *mut [Operation; MOST_IN_FLIGHT],
    /// These two count the operations since the last wait.
    started: usize,
    completed: usize,
    empty_polls: u32,
}

impl Endpoint {
    pub(crate) fn open(library: Libfabric, offer: &Offer, memory_len: usize) -> Result<Self> {
        let info = offer.info;
        let mut av_attributes = fi_av_attr { count: 2, ..Default::default() };
        let mut cq_attributes =
            fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, size: 2 * MOST_IN_FLIGHT, ..Default::default() };
        let mut fabric: *mut fid_fabric = null_mut();
        let mut domain: *mut fid_domain = null_mut();
        let mut addresses: *mut fid_av = null_mut();
        let mut queue: *mut fid_cq = null_mut();
        let mut endpoint: *mut fid_ep = null_mut();
        let none = null_mut();
        // SAFETY: the offer is never freed, and each object is used only after the call that made it has succeeded.
        unsafe {
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            let start = mmap_anonymous(null_mut(), memory_len, protection, MapFlags::PRIVATE)
                .context("cannot allocate the buffers")?;
            av_attributes.type_ = (*(*info).domain_attr).av_type;
            library.check("fi_fabric", (library.fabric)((*info).fabric_attr, &mut fabric, none))?;
            library.check("fi_domain", call!(fabric, ops => domain(info, &mut domain, none)))?;
            library.check(
                "fi_av_open",
                call!(domain, ops => av_open(&mut av_attributes, &mut addresses, none)),
            )?;
            library
                .check("fi_cq_open", call!(domain, ops => cq_open(&mut cq_attributes, &mut queue, none)))?;
            library.check("fi_endpoint", call!(domain, ops => endpoint(info, &mut endpoint, none)))?;
            library.check("fi_ep_bind", call!(endpoint, fid.ops => bind(addresses.cast(), 0)))?;
            let both_ways = (FI_SEND | FI_RECV).into();
            library.check("fi_ep_bind", call!(endpoint, fid.ops => bind(queue.cast(), both_ways)))?;
            library.check("fi_enable", call!(endpoint, fid.ops => control(FI_ENABLE as c_int, none)))?;

            let mode = (*(*info).domain_attr).mr_mode as u32;
            let mut region: *mut fid_mr = null_mut();
            if mode & FI_MR_LOCAL != 0 {
                let result =
                    call!(domain, mr => reg(start, memory_len, both_ways, 0, 0, 0, &mut region, none));
                library.check("fi_mr_reg", result)?;
                if mode & FI_MR_ENDPOINT != 0 {
                    library.check("fi_mr_bind", call!(region, fid.ops => bind(endpoint.cast(), 0)))?;
                    library
                        .check("fi_mr_enable", call!(region, fid.ops => control(FI_ENABLE as c_int, none)))?;
                }
            }
            Ok(Self {
                library,
                endpoint,
                addresses,
                queue,
                peer: fi_addr_t::MAX,
                inject_size: (*(*info).tx_attr).inject_size,
                memory: std::ptr::slice_from_raw_parts_mut(start.cast(), memory_len),
                descriptor: region.as_ref().map_or(none, |region| region.mem_desc),
                operations: Box::into_raw(Box::new([Operation::default(); MOST_IN_FLIGHT])),
                started: 0,
                completed: 0,
                empty_polls: 0,
            })
        }
    }

    pub(crate) fn name(&self) -> Result<Vec<u8>> {
        let mut name = vec![0_u8; LONGEST_NAME];
        let mut len = name.len();
        // SAFETY: the endpoint is open, and the buffer has the stated length.
        let result = unsafe { call!(self.endpoint, cm => getname(name.as_mut_ptr().cast(), &mut len)) };
        self.library.check("fi_getname", result)?;
        name.truncate(len);
        Ok(name)
    }

    pub(crate) fn insert_peer(&mut self, mut name: Vec<u8>) -> Result<()> {
        name.resize(LONGEST_NAME + 1, 0);
        // SAFETY: the vector is open. The padding covers a name of any length, and ends one that is a string.
        let inserted = unsafe {
            call!(self.addresses, ops => insert(name.as_ptr().cast(), 1, &mut self.peer, 0, null_mut()))
        };
        self.library.check("fi_av_insert", inserted)?;
        ensure!(inserted == 1, "fi_av_insert refused the other host's address");
        Ok(())
    }

    /// No operation may be in flight.
    pub(crate) fn memory(&mut self) -> &mut [u8] {
        assert_eq!(self.started, 0);
        // SAFETY: the mapping lasts, and the provider has completed all that it was given.
        unsafe { slice::from_raw_parts_mut(self.memory.cast(), self.memory.len()) }
    }

    fn start_of(&self, range: &Range<usize>) -> *mut c_void {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        self.memory.cast::<u8>().wrapping_add(range.start).cast()
    }

    fn next_context(&mut self, expected_len: Option<usize>) -> *mut c_void {
        // SAFETY: the index is checked, and the operation that last had this context has completed.
        let operation = unsafe {
            let operation = &raw mut (*self.operations)[self.started];
            (*operation).expected_len = expected_len;
            operation
        };
        self.started += 1;
        operation.cast()
    }

    /// Makes progress and tries again for as long as the provider is busy.
    #[inline]
    fn post(&mut self, name: &str, attempt: impl Fn(&Self) -> Result<isize>) -> Result<()> {
        loop {
            match attempt(self)? {
                0 => return Ok(()),
                AGAIN => self.poll()?,
                error => return self.library.check(name, error as c_int),
            }
        }
    }

    /// Starts a send. As an MPI would, it injects what is short enough.
    pub(crate) fn send(&mut self, range: Range<usize>, tag: u64) -> Result<()> {
        let (start, len) = (self.start_of(&range), range.len());
        if len <= self.inject_size {
            // SAFETY: the endpoint is open, and the range is inside its memory.
            return self.post("fi_tinject", |to| unsafe {
                Ok(call!(to.endpoint, tagged => inject(start, len, to.peer, tag)))
            });
        }
        let context = self.next_context(None);
        // SAFETY: as above, and the memory is not lent out again before the operation has completed.
        self.post("fi_tsend", |to| unsafe {
            Ok(call!(to.endpoint, tagged => send(start, len, to.descriptor, to.peer, tag, context)))
        })
    }

    /// Starts a receive, whose message must fill `range`.
    pub(crate) fn receive(&mut self, range: Range<usize>, tag: u64) -> Result<()> {
        const ANY_SOURCE: fi_addr_t = fi_addr_t::MAX;
        let (start, len) = (self.start_of(&range), range.len());
        let context = self.next_context(Some(len));
        // SAFETY: as for a send.
        self.post("fi_trecv", |at| unsafe {
            Ok(call!(at.endpoint, tagged => recv(start, len, at.descriptor, ANY_SOURCE, tag, 0, context)))
        })
    }

    /// Polls until every operation has completed. It has no time limit, since the parent process keeps one.
    pub(crate) fn wait(&mut self) -> Result<()> {
        while self.completed < self.started {
            self.poll()?;
        }
        ensure!(self.completed == self.started, "an operation completed twice");
        (self.started, self.completed) = (0, 0);
        Ok(())
    }

    pub(crate) fn poll(&mut self) -> Result<()> {
        let mut entries = [const { MaybeUninit::<fi_cq_tagged_entry>::uninit() }; COMPLETIONS_PER_READ];
        // SAFETY: the queue is open, and the entries have its format.
        let count = unsafe { call!(self.queue, ops => read(entries.as_mut_ptr().cast(), entries.len())) };
        if count == AGAIN || count == 0 {
            self.empty_polls = self.empty_polls.saturating_add(1);
            if self.empty_polls > POLLS_BEFORE_YIELDING {
                thread::yield_now();
            }
            return Ok(());
        } else if count == -(FI_EAVAIL as isize) {
            bail!("an operation failed: {}", self.failure()?);
        }
        self.library.check("fi_cq_read", count.min(0) as c_int)?;
        for entry in &entries[..count as usize] {
            // SAFETY: the read has filled these entries, and each has a context from `next_context`.
            let (len, expected) = unsafe {
                let entry = entry.as_ptr();
                ((*entry).len, (*(*entry).op_context.cast::<Operation>()).expected_len)
            };
            ensure!(
                expected.is_none_or(|expected| expected == len),
                "a message arrived with the wrong length"
            );
        }
        self.completed += count as usize;
        self.empty_polls = 0;
        Ok(())
    }

    /// Takes the queue's error entry, and describes it.
    fn failure(&self) -> Result<String> {
        // The second entry is room for the fields that later releases add.
        let mut entries = [fi_cq_err_entry::default(); 2];
        let mut text = [0; 256];
        // SAFETY: the queue is open, and the buffer keeps its last NUL.
        let detail = unsafe {
            let result = call!(self.queue, ops => readerr(entries.as_mut_ptr(), 0));
            self.library.check("fi_cq_readerr", result as c_int)?;
            let fi_cq_err_entry { prov_errno, err_data, .. } = entries[0];
            owned(call!(self.queue, ops => strerror(prov_errno, err_data, text.as_mut_ptr(), text.len() - 1)))
        };
        Ok(format!("{} ({detail})", self.library.error_text(entries[0].err)))
    }

    pub(crate) fn close(self) -> Result<()> {
        // SAFETY: the endpoint is open, and is not used again.
        self.library.check("fi_close", unsafe { call!(self.endpoint, fid.ops => close()) })
    }
}
