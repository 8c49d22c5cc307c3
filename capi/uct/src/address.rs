//! The address of an interface, and which peers it reaches.

use rsfab::api::Name;

use crate::device::Device;

/// A name's magic and version go in the device address, whose length is the same in every wire version. So a peer of
/// another version is refused as such, whatever the length of its names.
const NAME_IN_DEVICE: usize = 4;
pub(crate) const DEVICE_ADDRESS_LEN: usize = NAME_IN_DEVICE + 1;
pub(crate) const INTERFACE_ADDRESS_LEN: usize = Name::LEN - NAME_IN_DEVICE;

pub(crate) const INCOMPLETE_ADDRESS: &str = "an rsfab address needs both its parts";

/// How peers reach an interface. UCX carries it in two parts, the device's address and the interface's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub name: Name,
    /// This says that the interface's process has the memory device too.
    pub has_memory: bool,
}

impl Address {
    pub(crate) fn device_part(&self) -> Vec<u8> {
        [&self.name.bytes()[..NAME_IN_DEVICE], &[self.has_memory.into()]].concat()
    }

    pub(crate) fn interface_part(&self) -> &[u8] {
        &self.name.bytes()[NAME_IN_DEVICE..]
    }

    /// # Safety
    /// Each pointer is null, or is to an address that an interface of this transport gave out.
    pub(crate) unsafe fn read(device: *const u8, interface: *const u8) -> Result<Self, String> {
        if device.is_null() || interface.is_null() {
            return Err(INCOMPLETE_ADDRESS.into());
        }
        // SAFETY: both lengths are part of the wire format.
        let (device, interface) = unsafe {
            (
                device.cast::<[u8; DEVICE_ADDRESS_LEN]>().read(),
                interface.cast::<[u8; INTERFACE_ADDRESS_LEN]>().read(),
            )
        };
        let name = Name::parse(&[&device[..NAME_IN_DEVICE], &interface].concat());
        let name =
            name.inspect_err(|error| rsfab::warn_once!("{error}")).map_err(|error| error.to_string())?;
        Ok(Self { name, has_memory: device[NAME_IN_DEVICE] != 0 })
    }

    /// Checks that this interface, which is on `device`, should be used for `peer`. The error is the reason why not.
    pub(crate) fn reaches(&self, device: &Device, peer: &Self) -> Result<(), String> {
        if *device == Device::Network
            && self.has_memory
            && peer.has_memory
            && self.name.is_neighbour_of(&peer.name)
        {
            // If both devices reached the peer, UCP would spread long messages over the two.
            Err("the memory device reaches this peer".into())
        } else if *device == Device::Memory && !self.name.is_neighbour_of(&peer.name) {
            Err("on another host, or another user's".into())
        } else if self.name.paths_to(&peer.name).is_empty() {
            Err("no path in common".into())
        } else {
            Ok(())
        }
    }
}
