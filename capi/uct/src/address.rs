//! The address of an interface, and which peers it reaches.

use rsfab::api::Name;

use crate::device::Device;

/// A name starts with its magic and its wire version. The device address is just those, in every wire version. So a peer of
/// another version is refused as such, whatever its interface address is like.
pub(crate) const DEVICE_ADDRESS_LEN: usize = 4;
pub(crate) const INTERFACE_ADDRESS_LEN: usize = Name::LEN + 2;

pub(crate) const INCOMPLETE_ADDRESS: &str = "an rsfab address needs both its parts";

/// How peers reach an interface. All of it is in UCX's interface address, because for a connection to a socket address UCP
/// puts that of another transport in place of the device's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub name: Name,
    /// This says that the interface's process has the memory device too.
    pub has_memory: bool,
    pub is_memory: bool,
}

impl Address {
    pub(crate) fn device_part(&self) -> &[u8] {
        &self.name.bytes()[..DEVICE_ADDRESS_LEN]
    }

    pub(crate) fn interface_part(&self) -> Vec<u8> {
        [self.name.bytes(), &[self.has_memory.into(), self.is_memory.into()]].concat()
    }

    /// Reads a peer's address.
    ///
    /// # Safety
    /// Each pointer is null, or is to an address that UCP has for an interface of this transport.
    pub(crate) unsafe fn read_peer(&self, device: *const u8, interface: *const u8) -> Result<Self, String> {
        if device.is_null() || interface.is_null() {
            return Err(INCOMPLETE_ADDRESS.into());
        }
        let mut bytes = [0; INTERFACE_ADDRESS_LEN];
        // SAFETY: an interface address that starts as ours does is as long, and none is shorter than a device's.
        unsafe {
            if interface.cast::<[u8; DEVICE_ADDRESS_LEN]>().read() == self.device_part() {
                bytes = interface.cast::<[u8; INTERFACE_ADDRESS_LEN]>().read();
            } else {
                bytes.as_mut_ptr().copy_from(device, DEVICE_ADDRESS_LEN);
            }
        }
        let name = Name::parse(&bytes[..Name::LEN]);
        let name =
            name.inspect_err(|error| rsfab::warn_once!("{error}")).map_err(|error| error.to_string())?;
        Ok(Self { name, has_memory: bytes[Name::LEN] != 0, is_memory: bytes[Name::LEN + 1] != 0 })
    }

    /// Checks that this interface, which is on `device`, should be used for `peer`. The error is the reason why not.
    pub(crate) fn reaches(&self, device: &Device, peer: &Self) -> Result<(), String> {
        if self.is_memory != peer.is_memory {
            // The memory device has UDP too, and UCP would prefer it for its speed.
            Err("the peer's device is of the other kind".into())
        } else if *device == Device::Network
            && self.has_memory
            && peer.has_memory
            && self.name.is_neighbour_of(&peer.name)
        {
            // If both devices reached the peer, UCP would spread long messages over the two.
            Err("the memory device reaches this peer".into())
        } else if self.is_memory && !self.name.is_neighbour_of(&peer.name) {
            Err("on another host, or another user's".into())
        } else if self.name.paths_to(&peer.name).is_empty() {
            Err("no path in common".into())
        } else {
            Ok(())
        }
    }
}
