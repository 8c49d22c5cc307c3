//! Holds the plugin's own declarations to the headers that UCX installs.

// Only the layouts are read here; the plugin uses the rest.
#[allow(dead_code, unused_imports)]
#[path = "../../capi/uct/src/abi/mod.rs"]
mod abi;

use std::mem::offset_of;

use anyhow::Result;
use rsfab_tests::Job;

use crate::versions::Ucx;
use abi::*;

type AnyIfaceOps = IfaceOps<(), ()>;

/// Returns a line of C that compiles only if `expression` has `value`.
fn assertion(expression: &str, value: impl std::fmt::Display) -> String {
    format!("_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");\n")
}

/// Returns a C expression for a member of a structure, for `sizeof` or `__typeof__`.
fn member(structure: &str, name: &str) -> String {
    format!("(({structure} *)0)->{name}")
}

/// Returns the C type of a member whose structure has no name of its own.
fn type_of(structure: &str, name: &str) -> String {
    format!("__typeof__({})", member(structure, name))
}

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! constants {
    ($prefix:literal: $($name:ident)*) => {
        [$(assertion(concat!($prefix, stringify!($name)), $name)),*].concat()
    };
}

/// Asserts the offset and the size of each field. A field has the same name in C, unless another follows it.
macro_rules! fields {
    ($ours:ident, $theirs:expr => $($field:ident $(= $member:literal)?)*) => {{
        // This does not compile if the list leaves a field out.
        let _ = |$ours { $($field: _),* }: $ours| ();
        let mut source = String::new();
        $(
            let name = [$($member,)? stringify!($field)][0];
            let size = size_of_field(|ours: &$ours| &ours.$field);
            source += &assertion(&format!("offsetof({}, {name})", $theirs), offset_of!($ours, $field));
            source += &assertion(&format!("sizeof({})", member(&$theirs, name)), size);
        )*
        source
    }};
}

fn constants(ucx: Ucx) -> String {
    [
        constants!("UCS_": OK INPROGRESS THREAD_MODE_MULTI LOG_LEVEL_INFO SYS_DEVICE_ID_UNKNOWN),
        constants!("UCS_ERR_": NO_RESOURCE IO_ERROR NO_MEMORY INVALID_PARAM UNREACHABLE NO_DEVICE BUSY CANCELED
            UNSUPPORTED CONNECTION_RESET ENDPOINT_TIMEOUT),
        constants!("UCT_": IFACE_FLAG_AM_SHORT IFACE_FLAG_AM_BCOPY IFACE_FLAG_PENDING IFACE_FLAG_CB_SYNC
            IFACE_FLAG_ERRHANDLE_PEER_FAILURE IFACE_FLAG_CONNECT_TO_IFACE IFACE_FLAG_EVENT_SEND_COMP
            IFACE_FLAG_EVENT_RECV IFACE_FLAG_EVENT_FD FLUSH_FLAG_CANCEL DEVICE_TYPE_NET DEVICE_TYPE_SHM),
        if ucx == Ucx::Conda { constants!("UCT_": IFACE_FLAG_INTER_NODE) } else { String::new() },
        assertion("UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR", EP_PARAM_ADDRESSES),
        assertion("UCT_PROGRESS_SEND | UCT_PROGRESS_RECV", PROGRESS_SEND_AND_RECV),
        assertion("1 << UCS_MEMORY_TYPE_HOST", HOST_MEMORY),
    ]
    .concat()
}

fn sizes(ucx: Ucx) -> String {
    let worker = match ucx {
        Ucx::Debian => size_of::<<V1_13 as Layout>::Worker>(),
        Ucx::Conda => size_of::<<V1_22 as Layout>::Worker>(),
    };
    [
        assertion("sizeof(ucs_status_t)", size_of::<Status>()),
        assertion("sizeof(uct_iface_ops_t)", size_of::<AnyIfaceOps>()),
        assertion("sizeof(uct_iface_attr_t)", size_of::<IfaceAttr>()),
        assertion("sizeof(uct_md_attr_t)", size_of::<MdAttr>()),
        assertion("sizeof(uct_iov_t)", size_of::<Iov>()),
        assertion("sizeof(uct_worker_t)", worker),
    ]
    .concat()
}

fn structures() -> String {
    let caps = |name| type_of("uct_iface_attr_t", name);
    [
        fields!(AnyIfaceOps, "uct_iface_ops_t" => ep_put_short ep_put_bcopy ep_put_zcopy ep_get_short ep_get_bcopy
            ep_get_zcopy ep_am_short ep_am_short_iov ep_am_bcopy ep_am_zcopy ep_atomic_cswap64 ep_atomic_cswap32
            ep_atomic32_post ep_atomic64_post ep_atomic32_fetch ep_atomic64_fetch ep_tag_eager_short
            ep_tag_eager_bcopy ep_tag_eager_zcopy ep_tag_rndv_zcopy ep_tag_rndv_cancel ep_tag_rndv_request
            iface_tag_recv_zcopy iface_tag_recv_cancel ep_pending_add ep_pending_purge ep_flush ep_fence ep_check
            ep_create ep_connect ep_disconnect cm_ep_conn_notify ep_destroy ep_get_address ep_connect_to_ep
            iface_accept iface_reject iface_flush iface_fence iface_progress_enable iface_progress_disable
            iface_progress iface_event_fd_get iface_event_arm iface_close iface_query iface_get_device_address
            iface_get_address iface_is_reachable),
        fields!(IfaceAttr, "uct_iface_attr_t" => cap device_addr_len iface_addr_len ep_addr_len max_conn_priv
            listen_sockaddr overhead bandwidth latency priority max_num_eps dev_num_paths),
        fields!(IfaceCaps, caps("cap") => put get am tag atomic32 atomic64 flags event_flags),
        fields!(RmaCaps, caps("cap.put") => max_short max_bcopy min_zcopy max_zcopy opt_zcopy_align align_mtu max_iov),
        fields!(AmCaps, caps("cap.am") => max_short max_bcopy min_zcopy max_zcopy opt_zcopy_align align_mtu max_hdr
            max_iov),
        fields!(TagCaps, caps("cap.tag") => recv eager rndv),
        fields!(TagRecvCaps, caps("cap.tag.recv") => min_recv max_zcopy max_iov max_outstanding),
        fields!(TagEagerCaps, caps("cap.tag.eager") => max_short max_bcopy max_zcopy max_iov),
        fields!(TagRndvCaps, caps("cap.tag.rndv") => max_zcopy max_hdr max_iov),
        fields!(AtomicCaps, caps("cap.atomic32") => op_flags fop_flags),
        fields!(Bandwidth, "uct_ppn_bandwidth_t" => dedicated shared),
        fields!(LinearFunc, "ucs_linear_func_t" => c m),
        fields!(MdAttr, "uct_md_attr_t" => cap reg_cost component_name rkey_packed_size local_cpus),
        fields!(MdCaps, type_of("uct_md_attr_t", "cap") => max_alloc max_reg flags reg_mem_types detect_mem_types
            alloc_mem_types access_mem_types),
        fields!(IfaceParams, "uct_iface_params_t" => field_mask cpu_mask open_mode tl_name = "mode.device.tl_name"
            dev_name = "mode.device.dev_name"),
        fields!(EpParams, "uct_ep_params_t" => field_mask iface user_data dev_addr iface_addr),
        fields!(Iov, "uct_iov_t" => buffer length memh stride count),
        fields!(Completion, "uct_completion_t" => func count status),
        fields!(PendingRequest, "uct_pending_req_t" => func),
        fields!(ListLink, "ucs_list_link_t" => prev next),
    ]
    .concat()
}

pub(crate) fn match_the_headers(ucx: Ucx) -> Result<()> {
    let source = tempfile::Builder::new().suffix(".c").tempfile()?;
    std::fs::write(
        &source,
        ["#include <uct/api/uct.h>\n", &constants(ucx), &sizes(ucx), &structures()].concat(),
    )?;
    Job::new("cc").arg("-fsyntax-only").arg(source.path()).args(ucx.compiler_flags()?).run()?.success()?;
    Ok(())
}
