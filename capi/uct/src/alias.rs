//! The interface of a card, on a UCP worker that has the `network` device too.
//!
//! UCP makes a connection to a socket address only through a device that has the name of the card which leads there. It
//! then moves to the best device. So a card needs no port of its own, and lends its name to that of `network`.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::rc::Rc;

use rsfab::api::Signal;
use rsfab::error::{Result, catch_panic};

use crate::abi::*;
use crate::attributes::Profile;
use crate::device::Device;
use crate::estimate::Estimate;
use crate::interface::{Iface, Interface, give_descriptor};

/// Its endpoints are those of the network's interface, which also gets their messages and events. UCP always either
/// polls that or waits for it.
#[repr(C)]
pub(crate) struct Alias {
    base: UnsafeCell<MaybeUninit<BaseIface>>,
    network: Rc<Interface>,
    profile: Profile,
    /// It never fires. A program that sleeps can use only interfaces that have a descriptor.
    signal: Signal,
}

impl Alias {
    pub(crate) fn new(card: &Device, network: Rc<Interface>) -> Result<Self> {
        let profile =
            Profile { device: card.clone(), estimate: Estimate::LAST_RESORT, ..network.profile().clone() };
        Ok(Self { base: MaybeUninit::zeroed().into(), network, profile, signal: Signal::with_descriptor()? })
    }
}

impl Iface for Alias {
    /// UCP would otherwise make it a second lane for long messages.
    const HAS_RMA: bool = false;

    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn carrier(&self) -> &Interface {
        &self.network
    }

    extern "C" fn progress_enable(_: &Self, _: c_uint) {}

    extern "C" fn progress_disable(_: &Self, _: c_uint) {}

    extern "C" fn progress(_: &Self) -> c_uint {
        0
    }

    extern "C" fn event_fd_get(alias: &Self, result: &mut MaybeUninit<c_int>) -> Status {
        give_descriptor(alias.signal.descriptor(), result)
    }

    extern "C" fn event_arm(_: &Self, _: c_uint) -> Status {
        OK
    }

    unsafe extern "C" fn close(alias: *const Self) {
        // SAFETY: this takes back the count of UCX's handle.
        catch_panic((), || drop(unsafe { Rc::from_raw(alias) }));
    }
}
