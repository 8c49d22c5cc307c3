//! Holds the plugin's own declarations to the headers that UCX installs, and to its private ones if they are at hand.

use std::mem::offset_of;
use std::path::{Path, PathBuf};

use anyhow::Result;
use libtest_mimic::Trial;
use rsfab_tests::{Job, trial};

use crate::abi::*;
use crate::versions::Ucx;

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

/// Asserts the offset and the size of each field. A field has the same name in C, unless another follows it. Those in
/// brackets are left out.
macro_rules! fields {
    ($ours:ident, $theirs:expr => $($field:ident $(= $member:literal)?)* $([$($skipped:ident)*])?) => {{
        // This does not compile if the list leaves a field out.
        let _ = |$ours { $($field: _,)* $($($skipped: _,)*)? }: $ours| ();
        [$(field(
            &$theirs,
            [$($member,)? stringify!($field)][0],
            offset_of!($ours, $field),
            size_of_field(|ours: &$ours| &ours.$field),
        )),*].concat()
    }};
}

fn field(structure: &str, name: &str, offset: usize, size: usize) -> String {
    assertion(&format!("offsetof({structure}, {name})"), offset)
        + &assertion(&format!("sizeof({})", member(structure, name)), size)
}

/// Returns the assertions if the version has the change.
fn from(version: Version, change: Version, assertions: String) -> String {
    if version >= change { assertions } else { String::new() }
}

fn constants(version: Version) -> String {
    [
        constants!("UCS_": OK INPROGRESS THREAD_MODE_MULTI LOG_LEVEL_INFO SYS_DEVICE_ID_UNKNOWN),
        constants!("UCS_ERR_": NO_RESOURCE IO_ERROR NO_MEMORY INVALID_PARAM UNREACHABLE NO_DEVICE BUSY CANCELED
            UNSUPPORTED CONNECTION_RESET ENDPOINT_TIMEOUT),
        constants!("UCT_": IFACE_FLAG_AM_SHORT IFACE_FLAG_AM_BCOPY IFACE_FLAG_PENDING IFACE_FLAG_CB_SYNC
            IFACE_FLAG_ERRHANDLE_PEER_FAILURE IFACE_FLAG_CONNECT_TO_IFACE IFACE_FLAG_EVENT_SEND_COMP
            IFACE_FLAG_EVENT_RECV IFACE_FLAG_EVENT_FD FLUSH_FLAG_CANCEL DEVICE_TYPE_NET DEVICE_TYPE_SHM
            IFACE_FLAG_AM_ZCOPY IFACE_FLAG_PUT_SHORT IFACE_FLAG_PUT_BCOPY IFACE_FLAG_PUT_ZCOPY IFACE_FLAG_GET_BCOPY
            IFACE_FLAG_GET_ZCOPY IFACE_FLAG_ATOMIC_CPU MD_FLAG_REG MD_FLAG_NEED_RKEY MD_FLAG_INVALIDATE
            MD_MEM_FLAG_HIDE_ERRORS MD_MEM_ACCESS_REMOTE_GET MD_MEM_ACCESS_REMOTE_ATOMIC
            ATOMIC_OP_ADD ATOMIC_OP_AND ATOMIC_OP_OR ATOMIC_OP_XOR ATOMIC_OP_SWAP
            ATOMIC_OP_CSWAP),
        assertion("UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_ARG | UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_CB", IFACE_PARAM_ASYNC_EVENT),
        from(version, since::INTER_NODE, constants!("UCT_": IFACE_FLAG_INTER_NODE)),
        assertion("UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR", EP_PARAM_ADDRESSES),
        assertion("UCT_PROGRESS_SEND | UCT_PROGRESS_RECV", PROGRESS_SEND_AND_RECV),
        assertion("1 << UCS_MEMORY_TYPE_HOST", HOST_MEMORY),
    ]
    .concat()
}

fn sizes(version: Version) -> String {
    let worker = with_layout!(version, L => size_of::<<L as Layout>::Worker>());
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
            dev_name = "mode.device.dev_name" async_event_arg async_event_cb [others]),
        fields!(EpParams, "uct_ep_params_t" => field_mask iface user_data dev_addr iface_addr),
        fields!(Iov, "uct_iov_t" => buffer length memh stride count),
        fields!(Completion, "uct_completion_t" => func count status),
        fields!(PendingRequest, "uct_pending_req_t" => func),
        fields!(ListLink, "ucs_list_link_t" => prev next),
    ]
    .concat()
}

fn private_constants(version: Version) -> String {
    let reachable =
        |fields: [&str; 2]| fields.map(|name| format!("UCT_IFACE_IS_REACHABLE_FIELD_{name}")).join(" | ");
    let has = |slot| version.internal_ops().contains(&slot);
    let connected = "UCT_EP_IS_CONNECTED_FIELD_DEVICE_ADDR | UCT_EP_IS_CONNECTED_FIELD_IFACE_ADDR";
    let mut source = [
        constants!("": UCP_AM_ID_WIREUP),
        constants!("UCT_": MD_MEM_DEREG_FIELD_FLAGS MD_MEM_DEREG_FLAG_INVALIDATE PERF_ATTR_FIELD_OPERATION
            PERF_ATTR_FIELD_SEND_PRE_OVERHEAD PERF_ATTR_FIELD_BANDWIDTH EP_OP_AM_SHORT EP_OP_AM_BCOPY EP_OP_AM_ZCOPY
            EP_OP_PUT_BCOPY EP_OP_PUT_ZCOPY EP_OP_GET_BCOPY EP_OP_GET_ZCOPY),
        from(version, since::MD_V2, constants!("UCT_": MD_MEM_REG_FIELD_FLAGS)),
        from(version, since::INVALIDATE_RMA, constants!("UCT_": MD_FLAG_INVALIDATE_RMA)),
        from(version, since::PATH_BANDWIDTH, constants!("UCT_": PERF_ATTR_FIELD_PATH_BANDWIDTH)),
    ]
    .concat();
    if has(InternalOp::Reachable) {
        source += &constants!("UCT_": IFACE_IS_REACHABLE_FIELD_SCOPE IFACE_REACHABILITY_SCOPE_DEVICE);
        source += &assertion(&reachable(["DEVICE_ADDR", "IFACE_ADDR"]), PEER_FIELD_ADDRESSES);
        source += &assertion(&reachable(["INFO_STRING", "INFO_STRING_LENGTH"]), REACHABLE_FIELD_INFO);
        source +=
            &fields!(PeerAddresses, "uct_iface_is_reachable_params_t" => field_mask device_addr iface_addr);
        source += &fields!(ReachableParams, "uct_iface_is_reachable_params_t" => info_string info_string_length scope [peer]);
    }
    if has(InternalOp::Connected) {
        source += &assertion(connected, PEER_FIELD_ADDRESSES);
        source +=
            &fields!(PeerAddresses, "uct_ep_is_connected_params_t" => field_mask device_addr iface_addr);
    }
    source
}

fn private_structures(version: Version) -> String {
    let moved = with_layout!(version, L => {
        type OurComponent = Component<L>;
        type OurTl = Tl<L>;
        type OurWorker = PrivWorker<L>;
        [
            fields!(OurComponent, "uct_component_t" => name query_md_resources md_open cm_open rkey_unpack rkey_ptr
                rkey_release md_config cm_config tl_list list flags md_vfs_init [rkey_compare]),
            fields!(OurTl, "uct_tl_t" => name query_devices iface_open config list),
            fields!(OurWorker, "uct_priv_worker_t" => r#async = "async" thread_mode [public]),
            assertion("sizeof(uct_component_t)", size_of::<OurComponent>()),
        ]
        .concat()
    });
    [
        moved,
        fields!(MdOps, "uct_md_ops_t" => close query mem_alloc mem_free mem_advise mem_reg mem_dereg mem_query mkey_pack [others]),
        assertion(&format!("sizeof(uct_md_ops_t) <= {}", size_of::<MdOps>()), 1),
        fields!(BaseIface, "uct_base_iface_t" => ops = "super" internal_ops md worker am [opaque]),
        assertion("sizeof(uct_base_iface_t)", size_of::<BaseIface>()),
        assertion("sizeof(uct_iface_config_t)", size_of::<IfaceConfig>()),
        assertion("sizeof(uct_tl_device_resource_t)", size_of::<DeviceResource>()),
        fields!(DeviceResource, "uct_tl_device_resource_t" => name r#type = "type" sys_device),
        fields!(DeregParams, "uct_md_mem_dereg_params_t" => field_mask flags memh comp),
        fields!(PerfAttr, "uct_perf_attr_t" => field_mask operation local_memory_type remote_memory_type local_sys_device
            remote_sys_device send_pre_overhead send_post_overhead recv_overhead bandwidth [path_bandwidth]),
        from(version, since::PATH_BANDWIDTH, assertion("offsetof(uct_perf_attr_t, path_bandwidth)", offset_of!(PerfAttr, path_bandwidth))),
        from(version, since::MD_V2, fields!(RegParams, "uct_md_mem_reg_params_t" => field_mask flags)),
        from(version, since::MD_V2, md_attributes(version)),
    ]
    .concat()
}

fn md_attributes(version: Version) -> String {
    let mut source = fields!(MdAttrStart, "uct_md_attr_v2_t" => field_mask max_alloc max_reg flags);
    let mut offset = size_of::<MdAttrStart>();
    for types in version.memory_types() {
        let name = format!("{types:?}").replace("Nonblock", "_nonblock").to_lowercase();
        source += &field("uct_md_attr_v2_t", &format!("{name}_mem_types"), offset, size_of::<u64>());
        offset += size_of::<u64>();
    }
    let at_end = |name: &str, inside: usize| {
        assertion(&format!("offsetof(uct_md_attr_v2_t, {name})"), offset + inside)
    };
    [
        source,
        at_end("reg_cost", offset_of!(MdAttrEnd, reg_cost)),
        at_end("rkey_packed_size", offset_of!(MdAttrEnd, rkey_packed_size)),
        at_end("local_cpus", offset_of!(MdAttrEnd, local_cpus)),
        at_end("exported_mkey_packed_size", offset_of!(MdAttrEnd, exported_mkey_packed_size)),
        from(version, since::REG_ALIGNMENT, at_end("reg_alignment", offset_of!(MdAttrEnd, reg_alignment))),
        from(
            version,
            since::REQUIRED_MEM_FLAGS,
            at_end("required_mem_flags", offset_of!(MdAttrEnd, required_mem_flags)),
        ),
    ]
    .concat()
}

fn internal_operations(version: Version) -> String {
    let slots = version.internal_ops();
    let mut source = assertion("sizeof(uct_iface_internal_ops_t)", size_of::<usize>() * slots.len());
    for (index, slot) in slots.iter().enumerate() {
        let name = match slot {
            InternalOp::Query => "iface_query_v2",
            InternalOp::Estimate => "iface_estimate_perf",
            InternalOp::Refresh => "iface_vfs_refresh",
            InternalOp::Reachable => "iface_is_reachable_v2",
            InternalOp::Connected => "ep_is_connected",
            InternalOp::Other => continue,
        };
        source +=
            &assertion(&format!("offsetof(uct_iface_internal_ops_t, {name})"), size_of::<usize>() * index);
    }
    source
}

/// Asserts the parameters of the functions that have gained some.
fn signatures(version: Version) -> String {
    let since = |change, old: &'static str, new: &'static str| if version >= change { new } else { old };
    let flags = since(since::MD_V2, "unsigned", "const uct_md_mem_reg_params_t *");
    let range = since(since::MKEY_PACK_RANGE, "", "void *, size_t,");
    let params = since(since::RKEY_UNPACK_PARAMS, "", "const uct_rkey_unpack_params_t *,");
    let signatures = [
        ("md_mem_reg", format!("uct_md_h, void *, size_t, {flags}, uct_mem_h *")),
        ("md_mkey_pack", format!("uct_md_h, uct_mem_h, {range} const uct_md_mkey_pack_params_t *, void *")),
        ("component_rkey_unpack", format!("uct_component_t *, const void *, {params} uct_rkey_t *, void **")),
    ];
    signatures
        .map(|(name, ours)| {
            assertion(
                &format!("__builtin_types_compatible_p(uct_{name}_func_t, ucs_status_t (*)({ours}))"),
                1,
            )
        })
        .concat()
}

fn compile(source: &[String], flags: &[String]) -> Result<()> {
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    std::fs::write(&file, source.concat())?;
    Job::new("cc").args(["-fsyntax-only", "-D_GNU_SOURCE"]).arg(file.path()).args(flags).run()?.success()?;
    Ok(())
}

fn match_the_headers(ucx: Ucx) -> Result<()> {
    let version = Version(ucx.0);
    let start = format!(
        "#include <uct/api/uct.h>\n#include <uct/api/version.h>\n{}",
        assertion("UCT_VERNO_MINOR", ucx.0)
    );
    compile(&[start, constants(version), sizes(version), structures()], &ucx.compiler_flags()?)
}

/// The installed headers stand in for those that a build would generate.
fn match_the_source(ucx: Ucx, tree: &Path) -> Result<()> {
    let version = Version(ucx.0);
    let headers =
        ["uct/base/uct_iface.h", "uct/base/uct_md.h", "uct/api/v2/uct_v2.h", "ucp/core/ucp_types.h"];
    let start = headers.map(|header| format!("#include <{header}>\n")).concat();
    let own = [
        format!("-I{}", tree.join("src").display()),
        "-DUCS_MAX_LOG_LEVEL=UCS_LOG_LEVEL_DEBUG".into(),
        "-DENABLE_DEBUG_DATA=0".into(),
        "-w".into(),
    ];
    let source = [
        start,
        private_constants(version),
        private_structures(version),
        internal_operations(version),
        signatures(version),
    ];
    compile(&source, &[&own[..], &ucx.compiler_flags()?].concat())
}

/// No package has the private headers. `RSFAB_UCX_SOURCES` may name a folder with a source tree such as `1.22` for each.
pub(crate) fn trials(ucx: Ucx) -> impl Iterator<Item = Trial> {
    let tree =
        std::env::var_os("RSFAB_UCX_SOURCES").map(|all| PathBuf::from(all).join(format!("1.{}", ucx.0)));
    let private = tree
        .map(|tree| trial(format!("{ucx}::layouts_match_the_source"), move || match_the_source(ucx, &tree)));
    private
        .into_iter()
        .chain([trial(format!("{ucx}::layouts_match_the_headers"), move || match_the_headers(ucx))])
}
