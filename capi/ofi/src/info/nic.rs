//! The `fid_nic` of an `fi_info`. libfabric's core copies, prints and frees it through its table.

use std::ffi::{c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rsfab::api::host::{self, Card};
use rsfab::settings::Settings;

use super::attributes::{export_bytes, export_value};
use crate::abi::*;
use crate::status::*;

/// Finding the RDMA port opens each device, and callers ask several times in a row. So the answer is kept this long.
const RDMA_CARD_LIFE: Duration = Duration::from_secs(1);

static OPS: fi_ops = table!(fi_ops {
    close: close, bind: unsupported3, control: control, ops_open: unsupported5, tostr: append_text
} up to tostr);

/// Returns the card that an endpoint at `source` would use first, or null if there is none.
pub(super) fn export(settings: &Settings, source: Option<IpAddr>) -> *mut fid_nic {
    let Some(card) = rdma_card(settings).or_else(|| host::ip_card(settings, source)) else {
        return null_mut();
    };
    let device = fi_device_attr {
        name: export_text(Some(&card.name)),
        driver: export_text(card.driver.as_deref()),
        ..Default::default()
    };
    let mut bus = fi_bus_attr::default();
    if let Some(pci) = card.pci.filter(|_| hwloc_finds_devices()) {
        bus.bus_type = FI_BUS_PCI;
        bus.attr.pci = fi_pci_attr {
            domain_id: pci.domain,
            bus_id: pci.bus,
            device_id: pci.device,
            function_id: pci.function,
        };
    }
    let link = fi_link_attr {
        address: export_text(card.address.as_deref()),
        mtu: card.mtu,
        speed: card.megabits.unwrap_or(0) as usize * 1_000_000,
        state: FI_LINK_UP,
        network_type: export_text(card.network),
    };
    assemble(device, bus, link)
}

fn rdma_card(settings: &Settings) -> Option<Card> {
    static KEPT: Mutex<Option<(Instant, Option<Card>)>> = Mutex::new(None);
    let kept = || KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, card)) = kept().as_ref().filter(|(found, _)| found.elapsed() < RDMA_CARD_LIFE) {
        return card.clone();
    }
    let card = host::rdma_card(settings);
    *kept() = Some((Instant::now(), card.clone()));
    card
}

/// MPICH crashes on a PCI address that hwloc does not know, as when that is told to skip devices or to describe another
/// machine.
fn hwloc_finds_devices() -> bool {
    let setting = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let skips_devices = |list: String| ["pci", "linux", "io", "stop"].iter().any(|word| list.contains(word));
    !setting("HWLOC_COMPONENTS").is_some_and(skips_devices)
        && ["HWLOC_XMLFILE", "HWLOC_SYNTHETIC", "HWLOC_FSROOT"]
            .into_iter()
            .all(|name| setting(name).is_none())
}

fn export_text(text: Option<&str>) -> *mut c_char {
    text.map_or(null_mut(), |text| export_bytes(text.as_bytes()).cast())
}

/// MPICH follows the pointers to the three parts without checking them, so none is ever null.
fn assemble(device: fi_device_attr, bus: fi_bus_attr, link: fi_link_attr) -> *mut fid_nic {
    export_value(fid_nic {
        fid: fid { fclass: FI_CLASS_NIC as usize, context: null_mut(), ops: table_pointer(&OPS) },
        device_attr: export_value(device),
        bus_attr: export_value(bus),
        link_attr: export_value(link),
        prov_attr: null_mut(),
    })
}

/// A copy of a `fid_nic`'s parts, whose strings are still the original's.
struct Parts {
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
}

impl Parts {
    /// # Safety
    /// `fid` starts a valid `fid_nic`.
    unsafe fn read(fid: *const fid) -> Self {
        // SAFETY: passed on from the caller.
        unsafe {
            let nic = &*fid.cast::<fid_nic>();
            Self {
                device: nic.device_attr.as_ref().copied().unwrap_or_default(),
                bus: nic.bus_attr.as_ref().copied().unwrap_or_default(),
                link: nic.link_attr.as_ref().copied().unwrap_or_default(),
            }
        }
    }

    /// Lists those that rsfab leaves null too, since callers fill in or replace strings as they do with other providers.
    fn strings(&mut self) -> [&mut *mut c_char; 8] {
        let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } =
            &mut self.device;
        let fi_link_attr { address, network_type, .. } = &mut self.link;
        [name, device_id, device_version, vendor_id, driver, firmware, address, network_type]
    }
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: this table belongs to a `fid_nic` that owns its parts and their strings, each null or from `malloc`.
    unsafe {
        for string in Parts::read(fid).strings() {
            libc::free(string.cast());
        }
        let nic = *fid.cast::<fid_nic>();
        for block in [nic.device_attr.cast(), nic.bus_attr.cast(), nic.link_attr.cast(), fid.cast()] {
            libc::free(block);
        }
    }
    0
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    guard(|| {
        if command as u32 != FI_DUP {
            return Err(UNSUPPORTED);
        }
        // SAFETY: this table belongs to a `fid_nic`, and `FI_DUP` is given a place for a pointer to another.
        unsafe {
            let mut parts = Parts::read(fid);
            for string in parts.strings() {
                *string = export_text(text(*string).as_deref());
            }
            argument.cast::<*mut fid_nic>().write(assemble(parts.device, parts.bus, parts.link));
        }
        Ok(())
    })
}

/// Adds to the text in `buffer`, in the layout that `fi_info -v` shows for other providers.
unsafe extern "C" fn append_text(fid: *const fid, buffer: *mut c_char, room: usize) -> c_int {
    guard(|| {
        // SAFETY: this table belongs to a `fid_nic`.
        let description = unsafe { describe(&Parts::read(fid)) };
        // SAFETY: the buffer has at least `room` bytes, and starts with a string.
        unsafe {
            let used = libc::strnlen(buffer, room);
            copy_text_out(description.as_bytes(), buffer.add(used), room - used);
        }
        Ok(())
    })
}

/// # Safety
/// Each string of the parts is null or valid.
unsafe fn describe(Parts { device, bus, link }: &Parts) -> String {
    // SAFETY: passed on from the caller.
    let shown = |string: *mut c_char| unsafe { text(string) }.unwrap_or("(null)".into()).into_owned();
    let device_fields = vec![
        ("name", shown(device.name)),
        ("device_id", shown(device.device_id)),
        ("device_version", shown(device.device_version)),
        ("vendor_id", shown(device.vendor_id)),
        ("driver", shown(device.driver)),
        ("firmware", shown(device.firmware)),
    ];
    let mut bus_fields = vec![("bus_type", "FI_BUS_UNKNOWN".to_owned())];
    if bus.bus_type == FI_BUS_PCI {
        // SAFETY: the union has one member.
        let pci = unsafe { bus.attr.pci };
        bus_fields = vec![
            ("bus_type", "FI_BUS_PCI".to_owned()),
            ("fi_pci_attr", String::new()),
            ("    domain_id", pci.domain_id.to_string()),
            ("    bus_id", pci.bus_id.to_string()),
            ("    device_id", pci.device_id.to_string()),
            ("    function_id", pci.function_id.to_string()),
        ];
    }
    let state = match link.state {
        FI_LINK_UP => "FI_LINK_UP",
        FI_LINK_DOWN => "FI_LINK_DOWN",
        _ => "FI_LINK_UNKNOWN",
    };
    let link_fields = vec![
        ("address", shown(link.address)),
        ("mtu", link.mtu.to_string()),
        ("speed", link.speed.to_string()),
        ("state", state.to_owned()),
        ("network_type", shown(link.network_type)),
    ];
    let mut description = "    nic:\n".to_owned();
    for (part, fields) in
        [("fi_device_attr", device_fields), ("fi_bus_attr", bus_fields), ("fi_link_attr", link_fields)]
    {
        description += &format!("        {part}:\n");
        for (field, value) in fields {
            description += format!("            {field}: {value}").trim_end();
            description.push('\n');
        }
    }
    description
}
