//! This host's RDMA ports, as plain data.

use std::ffi::CStr;
use std::io;
use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use super::abi::*;
use super::library::*;
use super::{Adapter, checked, made};

const LINK_LAYER_ETHERNET: u8 = 2;
const GID_TYPE_ROCE_V2: u32 = 2;
const GRH_REQUIRED: u8 = 1;

/// One port of an RDMA device, as it was when it was queried.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VerbsPort {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    pub is_ethernet: bool,
    /// This is 0 on Ethernet.
    pub lid: u16,
    /// Packets need a global route header even within a subnet, as on Ethernet or a virtual function.
    pub needs_gids: bool,
    pub mtu: usize,
    pub longest_transfer: usize,
    pub gigabits: u32,
    pub numa_node: Option<u32>,
    /// The administrator has set this for all RoCE traffic on the port.
    pub traffic_class: Option<u8>,
    pub gids: Vec<Gid>,
    /// This is the device's folder in sysfs.
    pub folder: PathBuf,
}

impl std::fmt::Display for VerbsPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub is_roce_v2: bool,
}

/// libibverbs' list of devices.
struct Devices {
    list: NonNull<*mut ibv_device>,
    count: usize,
}

impl Devices {
    fn list() -> io::Result<Self> {
        let mut count = 0;
        let list = made(ibv_get_device_list(&mut count)?)?;
        Ok(Self { list, count: count as usize })
    }

    /// Lists by name the devices of which `is_wanted` holds.
    fn named(&self, is_wanted: fn(&ibv_device) -> bool) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list holds that many devices, each with a name, until it is dropped.
        (0..self.count).filter_map(move |index| unsafe {
            let device = *self.list.as_ptr().add(index);
            let name = CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned();
            is_wanted(&*device).then_some((name, device))
        })
    }

    /// Leaves out iWARP, usNIC and EFA, which lack InfiniBand's kinds of queue pair.
    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        self.named(|device| device.transport_type == ibv_transport_type::IBV_TRANSPORT_IB)
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        // SAFETY: a device that was opened outlives the list.
        unsafe { ibv_free_device_list(self.list.as_ptr()) };
    }
}

/// An open device.
pub(super) struct Context(pub(super) NonNull<ibv_context>);

impl Context {
    pub(super) fn open(name: &str) -> io::Result<Self> {
        let devices = Devices::list()?;
        let (_, device) = devices.iter().find(|(found, _)| found == name).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the list is still there.
        made(unsafe { ibv_open_device(device) }).map(Self)
    }

    /// Returns the device's folder in sysfs.
    fn folder(&self) -> PathBuf {
        // SAFETY: an open context keeps its device, whose path ends with a NUL.
        let path = unsafe { CStr::from_ptr((*self.0.as_ref().device).ibdev_path.as_ptr()) };
        path.to_string_lossy().into_owned().into()
    }

    pub(super) fn attributes(&self) -> io::Result<ibv_device_attr> {
        // SAFETY: the attributes are plain data.
        unsafe {
            let mut attributes = zeroed();
            checked(ibv_query_device(self.0.as_ptr(), &mut attributes)).map(|()| attributes)
        }
    }

    pub(super) fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: the attributes are plain data.
        unsafe {
            let mut attributes = zeroed();
            checked(ibv_query_port(self.0.as_ptr(), number, &mut attributes)).map(|()| attributes)
        }
    }

    /// Returns the GID entries in use, of all ports. `room` is the sum of the sizes of their tables.
    fn gids(&self, room: usize) -> io::Result<Vec<ibv_gid_entry>> {
        let mut entries = Vec::with_capacity(room);
        // SAFETY: the call fills as many entries as it returns, and no more than there is room for.
        unsafe {
            let count = ibv_query_gid_table(self.0.as_ptr(), entries.as_mut_ptr(), room);
            let count = usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?;
            entries.set_len(count.min(room));
        }
        Ok(entries)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the context holds its adapter, and so is gone.
        unsafe { ibv_close_device(self.0.as_ptr()) };
    }
}

/// Lists the devices. It fails where libibverbs or the kernel's RDMA support is missing.
pub fn device_names() -> io::Result<Vec<String>> {
    Ok(Devices::list()?.iter().map(|(name, _)| name).collect())
}

/// Names an adapter of Amazon's EFA, if there is one. No other driver leaves the type of its node unspecified.
pub(crate) fn efa_device() -> Option<String> {
    let devices = Devices::list().ok()?;
    let mut found = devices.named(|device| device.node_type == ibv_node_type::IBV_NODE_UNSPECIFIED);
    found.next().map(|(name, _)| name)
}

/// Opens a device, and describes each of its ports.
pub fn query_ports(device: &str) -> io::Result<Vec<VerbsPort>> {
    describe_ports(&Context::open(device)?, device)
}

impl Adapter {
    /// As [`query_ports`], for a device that is open. It needs no further file descriptor.
    pub(crate) fn query_ports(&self, device: &str) -> io::Result<Vec<VerbsPort>> {
        describe_ports(&self.device.context, device)
    }
}

fn describe_ports(context: &Context, device: &str) -> io::Result<Vec<VerbsPort>> {
    let numbers = 1..=context.attributes()?.phys_port_cnt;
    let ports = numbers.clone().map(|number| context.port(number)).collect::<io::Result<Vec<_>>>()?;
    let gids = context.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
    let folder = context.folder();
    let described = numbers.zip(ports).map(|(number, port)| VerbsPort {
        device: device.to_owned(),
        number,
        is_active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
        is_ethernet: port.link_layer == LINK_LAYER_ETHERNET,
        lid: if port.link_layer == LINK_LAYER_ETHERNET { 0 } else { port.lid },
        needs_gids: port.link_layer == LINK_LAYER_ETHERNET || port.flags & GRH_REQUIRED != 0,
        mtu: 128 << port.active_mtu,
        longest_transfer: port.max_msg_sz as usize,
        gigabits: sysfs_number(&folder.join(format!("ports/{number}/rate")), "").unwrap_or(0),
        numa_node: sysfs_number(&folder.join("device/numa_node"), ""),
        traffic_class: sysfs_number(&folder.join(format!("tc/{number}/traffic_class")), "Global tclass="),
        gids: gids.iter().filter(|entry| entry.port_num == u32::from(number)).filter_map(describe).collect(),
        folder: folder.clone(),
    });
    Ok(described.collect())
}

fn describe(entry: &ibv_gid_entry) -> Option<Gid> {
    // SAFETY: both members of the union are the same 16 bytes.
    let value = unsafe { entry.gid.raw }.into();
    Some(Gid {
        index: entry.gid_index.try_into().ok()?,
        value,
        is_roce_v2: entry.gid_type == GID_TYPE_ROCE_V2,
    })
}

/// Reads the whole number that follows `prefix` at the start of a file, as in `2.5 Gb/sec (1X SDR)`. The -1 of an unknown
/// NUMA node gives `None`.
fn sysfs_number<T: std::str::FromStr>(file: &Path, prefix: &str) -> Option<T> {
    let text = std::fs::read_to_string(file).ok()?;
    text.strip_prefix(prefix)?.split([' ', '.', '\n']).next()?.parse().ok()
}

pub(crate) fn own_numa_node() -> Option<u32> {
    let mut processor = 0u32;
    let mut node = 0u32;
    // SAFETY: the call writes the two numbers, and its third argument is unused.
    (unsafe { libc::syscall(libc::SYS_getcpu, &mut processor, &mut node, 0usize) } == 0).then_some(node)
}
