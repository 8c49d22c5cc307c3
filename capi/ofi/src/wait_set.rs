//! `fid_wait`: one wait object for several queues and counters.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use rsfab::api::locked;

use crate::abi::*;
use crate::fabric::Fabric;
use crate::object::*;
use crate::status::*;
use crate::wait::{Wait, Waitable, timeout};

/// The object behind a `fid_wait`.
///
/// A queue or a counter that is opened with `FI_WAIT_SET` shares the set's signal and adds itself as a member. It leaves
/// by being closed, which is why the members are weak references.
pub(crate) struct WaitSet {
    _fabric: Handle<Fabric>,
    pub(crate) wait: Wait,
    members: Mutex<Vec<Weak<Waitable>>>,
}

impl FidClass for WaitSet {
    type Fid = fid_wait;
    const CLASS: u32 = FI_CLASS_WAIT;

    fn is_in_own_process(&self) -> bool {
        true
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: passed on from the caller.
        unsafe { self.wait.control(command, argument) }
    }
}

impl WaitSet {
    fn members(&self) -> MutexGuard<'_, Vec<Weak<Waitable>>> {
        locked(&self.members)
    }

    pub(crate) fn add(&self, member: &Arc<Waitable>) {
        self.members().push(Arc::downgrade(member));
    }

    fn open_members(&self) -> Vec<Arc<Waitable>> {
        let mut members = self.members();
        members.retain(|member| member.strong_count() > 0);
        members.iter().filter_map(Weak::upgrade).collect()
    }

    /// Hands progress to the helper thread, and returns whether the caller may sleep. The signal must be armed.
    pub(crate) fn prepare_sleep(&self) -> Status<Readiness> {
        let members = self.open_members();
        let mut is_idle = true;
        for member in &members {
            is_idle &=
                member.prepare_sleep(|poller| poller.prepare_sleep_from_any_thread(&self.wait.signal))?;
        }
        // Every member is checked, so that this one call reports the changes of all counters.
        let ready_members = members.iter().filter(|waitable| waitable.check_ready()).count();
        Ok(if ready_members > 0 {
            Readiness::Ready
        } else if is_idle {
            Readiness::Idle
        } else {
            Readiness::Busy
        })
    }
}

/// What a thread that is about to sleep on a wait set should do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// A member has something to read.
    Ready,
    /// No member has, but an engine needs more polling first.
    Busy,
    /// The thread may sleep, and the signal will wake it.
    Idle,
}

static OPS: fi_ops_wait = table!(fi_ops_wait { wait: wait_on_set } up to wait);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the fabric is open, `attr` valid and `out` writable.
    guard(|| unsafe {
        let wait = Wait::new(required(attr, "attr")?.wait_obj, std::ptr::null_mut())?;
        let fid = fid_wait { fid: new_fid::<WaitSet>(std::ptr::null_mut()), ops: table_pointer(&OPS) };
        publish(WaitSet { _fabric: clone_handle(fabric), wait, members: Mutex::default() }, fid, out)
    })
}

unsafe extern "C" fn wait_on_set(set: *mut fid_wait, milliseconds: c_int) -> c_int {
    guard(|| {
        // SAFETY: the handle is open.
        let set = unsafe { body::<WaitSet>(set) };
        let start = Instant::now();
        loop {
            let armed = set.wait.signal.arm();
            let readiness = set.prepare_sleep()?;
            let left = timeout(milliseconds).map(|timeout| timeout.saturating_sub(start.elapsed()));
            if readiness == Readiness::Ready {
                return Ok(());
            } else if left.is_some_and(|left| left.is_zero()) {
                return Err(Errno(FI_ETIMEDOUT));
            } else if readiness == Readiness::Idle && set.wait.signal.wait(armed, left) {
                return Err(Errno(FI_EINTR));
            }
        }
    })
}
