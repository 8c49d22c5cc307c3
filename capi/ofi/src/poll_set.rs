//! `fid_poll`, for callers of the 1.x API.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};

use rsfab::api::{Poller, locked};

use crate::abi::*;
use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::object::*;
use crate::status::*;
use crate::wait::{WaitSource, Waitable};

struct Member {
    /// This is the address of the member's `fid`, which `_handle` keeps open.
    fid: usize,
    _handle: Arc<dyn Any + Send + Sync>,
    waitable: Waitable,
}

/// The object behind a `fid_poll`. `fi_poll` polls the domain once, and lists the members that have something to read.
pub(crate) struct PollSet {
    domain: Handle<Domain>,
    poller: Poller,
    members: Mutex<Vec<Member>>,
}

impl FidClass for PollSet {
    type Fid = fid_poll;
    const CLASS: u32 = FI_CLASS_POLL;

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
    }

    fn close(&self) -> Status {
        if self.members().is_empty() { Ok(()) } else { Err(Errno(FI_EBUSY)) }
    }
}

impl PollSet {
    fn members(&self) -> MutexGuard<'_, Vec<Member>> {
        locked(&self.members)
    }
}

static OPS: fi_ops_poll = table!(fi_ops_poll { poll: poll, poll_add: add, poll_del: remove } up to poll_del);

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    _attr: *mut fi_poll_attr,
    out: *mut *mut fid_poll,
) -> c_int {
    let fid = fid_poll { fid: new_fid::<PollSet>(std::ptr::null_mut()), ops: table_pointer(&OPS) };
    // SAFETY: the domain is open and `out` writable.
    guard(|| unsafe {
        let domain = clone_handle::<Domain>(domain);
        publish(PollSet { poller: Poller::new(&domain.engine), domain, members: Mutex::default() }, fid, out)
    })
}

unsafe extern "C" fn add(set: *mut fid_poll, fid: *mut fid, _flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the set is open.
        let set = unsafe { body::<PollSet>(set) };
        // SAFETY: so is the new member.
        let other = unsafe { AnyHandle::new(fid) };
        let member = |domain: &Handle<Domain>,
                      poller: &Arc<Poller>,
                      source,
                      handle: Arc<dyn Any + Send + Sync>| {
            let waitable = Waitable { poller: Some(poller.clone()), source };
            Arc::ptr_eq(domain, &set.domain).then_some(Member { fid: fid.addr(), _handle: handle, waitable })
        };
        let queue = other.get::<CompletionQueue>().and_then(|queue| {
            member(
                &queue.domain,
                &queue.poller,
                WaitSource::Completions(queue.entries.clone()),
                queue.clone(),
            )
        });
        let counter = other.get::<Counter>().and_then(|counter| {
            member(&counter.domain, &counter.poller, counter.wait_source(Arc::default()), counter.clone())
        });
        let member = queue
            .or(counter)
            .ok_or_else(|| INVALID.because("a poll set takes the queues and counters of its own domain"))?;
        set.members().push(member);
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid_poll, fid: *mut fid, _flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        unsafe { body::<PollSet>(set) }.members().retain(|member| member.fid != fid.addr());
        Ok(())
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, room: c_int) -> c_int {
    // SAFETY: the handle is open, each member is, and there is that room.
    guard_count(|| unsafe {
        let set = body::<PollSet>(set);
        let members = set.members();
        if set.domain.engine.has_one_shard() {
            set.poller.poll()?;
        } else {
            members
                .iter()
                .flat_map(|member| &member.waitable.poller)
                .try_for_each(|poller| poller.poll().map(drop))?;
        }
        let ready = members.iter().filter(|member| member.waitable.check_ready()).take(room.max(0) as usize);
        let mut count = 0;
        for member in ready {
            contexts.add(count).write((*(member.fid as *const fid)).context);
            count += 1;
        }
        Ok(count)
    }) as c_int
}
