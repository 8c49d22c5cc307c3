//! Holds the plugin's own declarations to the headers that UCX installs.

// Only the layouts are read here; the plugin uses the rest.
#[allow(dead_code)]
#[path = "../../capi/uct/src/abi.rs"]
mod abi;

use std::mem::offset_of;

use anyhow::Result;
use rsfab_tests::Job;

use crate::versions::Ucx;
use abi::*;

/// A C expression, and the value that the plugin has for it.
type Fact = (String, i128);

macro_rules! constants {
    ($prefix:literal: $($name:ident)*) => { vec![$((format!("{}{}", $prefix, stringify!($name)), $name as i128)),*] };
}

/// A field is named as in C unless that follows.
macro_rules! offsets {
    ($ours:ty, $theirs:literal: $($field:ident $(= $member:literal)?),*) => {
        vec![$((
            format!("offsetof({}, {})", $theirs, [$($member,)? stringify!($field)][0]),
            offset_of!($ours, $field) as i128,
        )),*]
    };
}

fn facts(ucx: Ucx) -> Vec<Fact> {
    let others = [
        ("sizeof(ucs_status_t)", size_of::<Status>()),
        ("sizeof(uct_iface_ops_t)", size_of::<IfaceOps>()),
        ("sizeof(uct_iface_attr_t)", size_of::<IfaceAttr>()),
        ("sizeof(uct_md_attr_t)", size_of::<MdAttr>()),
        ("sizeof(uct_iov_t)", size_of::<Iov>()),
        ("sizeof(uct_worker_t)", if ucx == Ucx::Debian { WORKER_SIZE_1_13 } else { WORKER_SIZE_1_22 }),
        ("UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR", EP_PARAM_ADDRESSES as usize),
        ("UCT_PROGRESS_SEND | UCT_PROGRESS_RECV", PROGRESS_SEND_AND_RECV as usize),
        ("1 << UCS_MEMORY_TYPE_HOST", HOST_MEMORY as usize),
    ];
    [
        others.map(|(text, value)| (text.to_owned(), value as i128)).into(),
        constants!("UCS_": OK INPROGRESS THREAD_MODE_MULTI LOG_LEVEL_INFO SYS_DEVICE_ID_UNKNOWN),
        constants!("UCS_ERR_": NO_RESOURCE IO_ERROR NO_MEMORY INVALID_PARAM UNREACHABLE NO_DEVICE BUSY CANCELED
            UNSUPPORTED CONNECTION_RESET ENDPOINT_TIMEOUT),
        constants!("UCT_": IFACE_FLAG_AM_SHORT IFACE_FLAG_AM_BCOPY IFACE_FLAG_PENDING IFACE_FLAG_CB_SYNC
            IFACE_FLAG_ERRHANDLE_PEER_FAILURE IFACE_FLAG_CONNECT_TO_IFACE IFACE_FLAG_EVENT_SEND_COMP
            IFACE_FLAG_EVENT_RECV IFACE_FLAG_EVENT_FD FLUSH_FLAG_CANCEL DEVICE_TYPE_NET DEVICE_TYPE_SHM),
        if ucx == Ucx::Conda { constants!("UCT_": IFACE_FLAG_INTER_NODE) } else { Vec::new() },
        offsets!(IfaceOps, "uct_iface_ops_t": ep_am_short, ep_am_short_iov, ep_am_bcopy, ep_pending_add,
            ep_pending_purge, ep_flush, ep_fence, ep_check, ep_create, ep_destroy, iface_flush, iface_fence,
            iface_progress_enable, iface_progress_disable, iface_progress, iface_event_fd_get, iface_event_arm,
            iface_close, iface_query, iface_get_device_address, iface_get_address, iface_is_reachable),
        offsets!(IfaceAttr, "uct_iface_attr_t": am_max_short = "cap.am.max_short", am_max_bcopy = "cap.am.max_bcopy",
            am_opt_zcopy_align = "cap.am.opt_zcopy_align", am_align_mtu = "cap.am.align_mtu",
            am_max_iov = "cap.am.max_iov", flags = "cap.flags", event_flags = "cap.event_flags", device_addr_len,
            iface_addr_len, overhead, dedicated_bandwidth = "bandwidth.dedicated",
            shared_bandwidth = "bandwidth.shared", latency),
        offsets!(MdAttr, "uct_md_attr_t": access_mem_types = "cap.access_mem_types", local_cpus),
        offsets!(IfaceParams, "uct_iface_params_t": dev_name = "mode.device.dev_name"),
        offsets!(EpParams, "uct_ep_params_t": iface, dev_addr, iface_addr),
        offsets!(Iov, "uct_iov_t": buffer, length, count),
        offsets!(Completion, "uct_completion_t": function = "func", count, status),
        offsets!(PendingRequest, "uct_pending_req_t": function = "func"),
    ]
    .concat()
}

pub fn match_the_headers(ucx: Ucx) -> Result<()> {
    let assertions = facts(ucx)
        .into_iter()
        .map(|(text, value)| format!("_Static_assert(({text}) == {value}, \"{text} is not {value}\");\n"));
    let source = tempfile::Builder::new().suffix(".c").tempfile()?;
    std::fs::write(&source, String::from("#include <uct/api/uct.h>\n") + &assertions.collect::<String>())?;
    Job::new("cc")
        .arg("-fsyntax-only")
        .arg(source.path())
        .args(ucx.compiler_flags()?)
        .run()?
        .success()
        .map(drop)
}
