// What fi_getinfo offers, echoes and refuses.
#include <arpa/inet.h>
#include <dlfcn.h>

#include "../harness/scenario.h"

static struct fi_info *offer_for(struct fi_info *hints, uint32_t version) {
    struct fi_info *info;
    OK(fi_getinfo(version, NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
    return info;
}

static struct fi_info *usual_hints(void) {
    return hints_for((struct options){0});
}

// MPICH and Intel MPI ask without hints first, Intel MPI with version 0.0, and then use all that is listed.
SCENARIO(without_hints, .ranks = 1, .path = "none") {
    const uint64_t caps = (USUAL_CAPS & ~FI_SOURCE) | FI_SEND | FI_RECV | FI_READ | FI_WRITE |
                          FI_REMOTE_READ | FI_REMOTE_WRITE | FI_LOCAL_COMM | FI_REMOTE_COMM;
    const uint32_t versions[] = {0, FI_VERSION(1, 5), API_VERSION, fi_version()};
    for (size_t i = 0; i < COUNT(versions); i++) {
        note("version %#x", versions[i]);
        struct fi_info *info = offer_for(NULL, versions[i]);
        OK(strcmp(info->fabric_attr->prov_name, "rsfab"));
        CHECK(info->fabric_attr->name && info->domain_attr->name);
        CHECK_EQ(info->caps & caps, caps);
        CHECK_EQ(info->mode, 0);
        CHECK_EQ(info->ep_attr->type, FI_EP_RDM);
        CHECK(info->ep_attr->max_msg_size > UINT32_MAX);
        CHECK(info->ep_attr->mem_tag_format >> 63);
        CHECK_EQ(info->tx_attr->inject_size, INJECT_SIZE);
        CHECK_EQ(info->tx_attr->iov_limit, MAX_PIECES);
        CHECK_EQ(info->rx_attr->iov_limit, MAX_PIECES);
        CHECK_EQ(info->tx_attr->rma_iov_limit, 1);
        CHECK(info->tx_attr->msg_order & info->rx_attr->msg_order & FI_ORDER_SAS);
        CHECK_EQ(info->domain_attr->mr_mode, 0);
        CHECK_EQ(info->domain_attr->mr_key_size, 8);
        CHECK_EQ(info->domain_attr->cq_data_size, 8);
        CHECK_EQ(info->domain_attr->threading, FI_THREAD_SAFE);
        CHECK_EQ(info->domain_attr->resource_mgmt, FI_RM_ENABLED);
        fi_freeinfo(info);
    }
}

SCENARIO(hints_are_echoed, .ranks = 1, .path = "none") {
    struct options asked = {.threading = FI_THREAD_DOMAIN,
                            .av_type = FI_AV_MAP,
                            .without_caps = FI_RMA | FI_MSG | FI_SOURCE | FI_DIRECTED_RECV,
                            .tx_op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE,
                            .rx_op_flags = FI_COMPLETION};
    struct fi_info *hints = hints_for(asked);
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    struct fi_info *info = offer_for(hints, API_VERSION);
    CHECK_EQ(info->domain_attr->threading, asked.threading);
    CHECK_EQ(info->domain_attr->av_type, asked.av_type);
    CHECK_EQ(info->domain_attr->data_progress, FI_PROGRESS_MANUAL);
    CHECK_EQ(info->domain_attr->control_progress, FI_PROGRESS_MANUAL);
    CHECK_EQ(info->tx_attr->op_flags, asked.tx_op_flags);
    CHECK_EQ(info->rx_attr->op_flags, asked.rx_op_flags);
    CHECK_EQ(info->caps & (asked.without_caps | FI_TAGGED), FI_TAGGED);
    CHECK_EQ(info->tx_attr->caps & (FI_SEND | FI_RECV | FI_MULTI_RECV), FI_SEND);
    CHECK_EQ(info->rx_attr->caps & (FI_SEND | FI_RECV), FI_RECV);
    CHECK_EQ(info->mode, 0);
    CHECK_EQ(info->domain_attr->mr_mode, 0);
    fi_freeinfo(info);
}

static void expect_refusal(struct fi_info *hints, const char *reason) {
    char line[200];
    snprintf(line, sizeof line, "hints not met: %s", reason);
    struct fi_info *info;
    capture_stderr();
    int result = fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info);
    const char *log = captured_stderr();
    note("%s", reason);
    CHECK_EQ(result, -FI_ENODATA);
    check_contains(log, line);
    fi_freeinfo(hints);
}

#define REFUSED(attribute, value, reason)                                                                    \
    do {                                                                                                     \
        struct fi_info *hints = usual_hints();                                                               \
        hints->attribute = (value);                                                                          \
        expect_refusal(hints, reason);                                                                       \
    } while (0)

// At this log level the core has remarks of its own.
SCENARIO(unmet_hints_are_logged, .ranks = 1, .path = "none", .setting = "FI_LOG_LEVEL=warn",
         .may_warn = "^libfabric:") {
    REFUSED(tx_attr->inject_size, 99999, "tx_attr.inject_size: asked 99999, offered 4096");
    REFUSED(tx_attr->iov_limit, 9, "tx_attr.iov_limit: asked 9, offered 8");
    REFUSED(rx_attr->iov_limit, 9, "rx_attr.iov_limit: asked 9, offered 8");
    REFUSED(tx_attr->rma_iov_limit, 2, "tx_attr.rma_iov_limit: asked 2, offered 1");
    REFUSED(domain_attr->cq_data_size, 9, "domain_attr.cq_data_size: asked 9, offered 8");
    REFUSED(domain_attr->mr_key_size, 9, "domain_attr.mr_key_size: asked 9, offered 8");
    REFUSED(ep_attr->type, FI_EP_RDM + 1, "ep_attr.type: asked ");
    REFUSED(caps, FI_TAGGED | FI_HMEM, "caps: asked ");
    REFUSED(caps, FI_MSG | FI_MULTICAST, "caps: asked ");
    REFUSED(caps, FI_MSG | FI_SOURCE_ERR, "caps: asked FI_SOURCE_ERR alone");
    REFUSED(ep_attr->rx_ctx_cnt, 99999, "ep_attr.rx_ctx_cnt: asked 99999");
}

SCENARIO(other_domains_and_fabrics_are_refused, .ranks = 1, .path = "none") {
    for (int i = 0; i < 2; i++) {
        struct fi_info *hints = usual_hints(), *info;
        *(i ? &hints->domain_attr->name : &hints->fabric_attr->name) = strdup("another");
        CHECK_EQ(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info), -FI_ENODATA);
        fi_freeinfo(hints);
    }
}

// They cost time or change behaviour, and MPICH turns on whatever it is offered.
SCENARIO(some_caps_come_only_on_request, .ranks = 1, .path = "none") {
    const uint64_t each[] = {FI_COLLECTIVE,
                             FI_TRIGGER,
                             FI_RMA_EVENT,
                             FI_NAMED_RX_CTX,
                             FI_SHARED_AV,
                             FI_SOURCE,
                             FI_SOURCE | FI_SOURCE_ERR};
    uint64_t all = 0;
    for (size_t i = 0; i < COUNT(each); i++)
        all |= each[i];
    struct fi_info *info = offer_for(NULL, API_VERSION);
    CHECK_EQ(info->caps & (all | FI_ATOMIC), FI_ATOMIC);
    CHECK_EQ((info->tx_attr->caps | info->rx_attr->caps | info->domain_attr->caps) & all, 0);
    fi_freeinfo(info);
    for (size_t i = 0; i < COUNT(each); i++) {
        struct fi_info *hints = usual_hints();
        hints->caps = FI_MSG | FI_RMA | each[i];
        info = offer_for(hints, API_VERSION);
        CHECK_EQ(info->caps & (all | FI_ATOMIC), each[i]);
        CHECK_EQ((info->tx_attr->caps | info->rx_attr->caps | info->domain_attr->caps) & all, each[i]);
        fi_freeinfo(info);
    }
}

static int status_of(struct fi_info *hints, uint32_t version) {
    struct fi_info *info = NULL;
    int status = fi_getinfo(version, NULL, NULL, 0, hints, &info);
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return status;
}

static struct fi_info *hints_of_type(enum fi_ep_type type, uint64_t caps) {
    struct fi_info *hints = usual_hints();
    hints->ep_attr->type = type;
    hints->caps = caps;
    return hints;
}

SCENARIO(other_endpoint_types_come_only_by_name, .ranks = 1, .path = "none") {
    const enum fi_ep_type types[] = {FI_EP_UNSPEC, FI_EP_RDM, FI_EP_DGRAM, FI_EP_MSG};
    for (size_t i = 0; i < COUNT(types); i++) {
        struct fi_info *info = offer_for(hints_of_type(types[i], FI_MSG), API_VERSION);
        CHECK(!info->next);
        CHECK_EQ(info->ep_attr->type, types[i] == FI_EP_UNSPEC ? FI_EP_RDM : types[i]);
        CHECK_EQ(info->addr_format, types[i] == FI_EP_MSG ? FI_SOCKADDR_IN : FI_FORMAT_UNSPEC);
        fi_freeinfo(info);
    }
}

SCENARIO(datagrams_are_short_unless_more_is_asked, .ranks = 1, .path = "none") {
    const size_t asked[] = {0, 100, 8 * MIB}, granted[] = {64 * KIB, 64 * KIB, 8 * MIB};
    for (size_t i = 0; i < COUNT(asked); i++) {
        struct fi_info *hints = hints_of_type(FI_EP_DGRAM, FI_MSG);
        hints->ep_attr->max_msg_size = asked[i];
        struct fi_info *info = offer_for(hints, API_VERSION);
        CHECK_EQ(info->ep_attr->max_msg_size, granted[i]);
        fi_freeinfo(info);
    }
}

SCENARIO(connected_endpoints_lack_what_needs_an_address_vector, .ranks = 1, .path = "none") {
    const uint64_t lacking[] = {FI_COLLECTIVE, FI_NAMED_RX_CTX, FI_SOURCE | FI_SOURCE_ERR, FI_AV_USER_ID};
    for (size_t i = 0; i < COUNT(lacking); i++)
        CHECK_EQ(status_of(hints_of_type(FI_EP_MSG, FI_MSG | lacking[i]), fi_version()), -FI_ENODATA);
    struct fi_info *hints = hints_of_type(FI_EP_MSG, FI_MSG);
    hints->ep_attr->tx_ctx_cnt = 2;
    CHECK_EQ(status_of(hints, API_VERSION), -FI_ENODATA);

    struct fid listener = {.fclass = FI_CLASS_PEP};
    hints = hints_of_type(FI_EP_MSG, FI_MSG);
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    hints->handle = &listener;
    struct fi_info *info = offer_for(hints, API_VERSION);
    CHECK(info->handle == &listener);
    fi_freeinfo(info);
}

// The headers of 1.17 give three of these bits other meanings.
SCENARIO(newer_caps_need_a_newer_api, .ranks = 1, .path = "none") {
    const struct {
        uint64_t bit;
        uint32_t since;
    } caps[] = {{1ull << 45, FI_VERSION(2, 0)},
                {1ull << 46, FI_VERSION(2, 0)},
                {1ull << 48, FI_VERSION(2, 0)},
                {FI_AV_USER_ID, FI_VERSION(1, 20)}};
    for (size_t i = 0; i < COUNT(caps); i++) {
        note("capability %#llx", (unsigned long long)caps[i].bit);
        CHECK_EQ(status_of(hints_of_type(FI_EP_RDM, FI_TAGGED | caps[i].bit), FI_VERSION(1, 17)),
                 -FI_ENODATA);
        struct fi_info *info = offer_for(NULL, fi_version());
        CHECK_EQ((info->caps | info->rx_attr->caps | info->domain_attr->caps) & caps[i].bit, 0);
        fi_freeinfo(info);
        if (fi_version() < caps[i].since)
            continue;
        info = offer_for(hints_of_type(FI_EP_RDM, FI_TAGGED | caps[i].bit), caps[i].since);
        CHECK(info->caps & (info->rx_attr->caps | info->domain_attr->caps) & caps[i].bit);
        CHECK_EQ(info->caps & FI_DIRECTED_RECV, 0);
        fi_freeinfo(info);
    }
}

SCENARIO(orders_of_rma_come_only_on_request, .ranks = 1, .path = "none") {
    const uint64_t usual =
        FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    const uint64_t each[] = {0,
                             FI_ORDER_RAR,
                             FI_ORDER_RAW,
                             FI_ORDER_RAS,
                             FI_ORDER_WAR,
                             FI_ORDER_WAW,
                             FI_ORDER_WAS,
                             FI_ORDER_SAR,
                             FI_ORDER_SAW,
                             FI_ORDER_RMA_RAR,
                             FI_ORDER_RMA_RAW,
                             FI_ORDER_RMA_WAR,
                             FI_ORDER_RMA_WAW};
    for (size_t i = 0; i < 2 * COUNT(each); i++) {
        struct fi_info *hints = usual_hints();
        *(i % 2 ? &hints->rx_attr->msg_order : &hints->tx_attr->msg_order) = each[i / 2];
        struct fi_info *info = offer_for(hints, API_VERSION);
        CHECK_EQ(info->tx_attr->msg_order, usual | each[i / 2]);
        CHECK_EQ(info->rx_attr->msg_order, usual | each[i / 2]);
        fi_freeinfo(info);
    }
}

// fabtests takes a table to mean that every peer has address 0, and gives up if its prefix is turned down.
SCENARIO(open_choices_stay_open, .ranks = 1, .path = "none") {
    struct fi_info *hints = usual_hints();
    hints->domain_attr->av_type = FI_AV_UNSPEC;
    hints->mode = FI_MSG_PREFIX | FI_CONTEXT;
    struct fi_info *info = offer_for(hints, API_VERSION);
    CHECK_EQ(info->domain_attr->av_type, FI_AV_UNSPEC);
    CHECK_EQ(info->mode, FI_MSG_PREFIX);
    CHECK_EQ(info->tx_attr->mode & info->rx_attr->mode, FI_MSG_PREFIX);
    CHECK_EQ(info->ep_attr->msg_prefix_size, 0);
    fi_freeinfo(info);
}

// The headers of 1.17 lack the field, and a core copies from their callers only what those have. So this
// calls the core as a newer program would.
SCENARIO(peer_groups_are_refused, .ranks = 1, .path = "none") {
    enum { MAX_GROUP_ID_AT = 200 };
    if (fi_version() < FI_VERSION(2, 0))
        return;
    typeof(fi_getinfo) *getinfo = dlsym(RTLD_DEFAULT, "fi_getinfo");
    struct fi_info *hints = usual_hints(), *info;
    for (uint32_t asked = 0; asked <= 1; asked++) {
        memcpy((char *)hints->domain_attr + MAX_GROUP_ID_AT, &asked, sizeof asked);
        CHECK_EQ(getinfo(fi_version(), NULL, NULL, 0, hints, &info), asked ? -FI_ENODATA : 0);
        fi_freeinfo(info);
    }
    fi_freeinfo(hints);
}

// Returns the destination that a node and a service give, as in "[::1]:7", or "refused".
static const char *destination_for(const char *node, const char *service, uint64_t flags, uint32_t format) {
    static char text[80];
    note("%s", node ? node : "no node");
    struct fi_info *hints = hints_for((struct options){.addr_format = format}), *info;
    int status = fi_getinfo(API_VERSION, node, service, flags, hints, &info);
    fi_freeinfo(hints);
    if (status == -FI_ENODATA)
        return "refused";
    OK(status);
    char host[INET6_ADDRSTRLEN];
    const struct sockaddr_in *v4 = info->dest_addr;
    const struct sockaddr_in6 *v6 = info->dest_addr;
    const void *address = v4->sin_family == AF_INET ? (const void *)&v4->sin_addr : &v6->sin6_addr;
    CHECK(inet_ntop(v4->sin_family, address, host, sizeof host));
    snprintf(text, sizeof text, "[%s]:%d", host, ntohs(v4->sin_port));
    fi_freeinfo(info);
    return text;
}

SCENARIO(a_numeric_host_is_not_looked_up, .ranks = 1, .path = "none") {
    check_contains(destination_for("localhost", "7", 0, 0), "[127.0.0.1]:7");
    check_contains(destination_for("localhost", "7", FI_NUMERICHOST, 0), "refused");
    check_contains(destination_for("fi_sockaddr://localhost:7", NULL, FI_NUMERICHOST, 0), "refused");
    check_contains(destination_for("127.0.0.2", "7", FI_NUMERICHOST, 0), "[127.0.0.2]:7");
    check_contains(destination_for("::1", "7", FI_NUMERICHOST, 0), "[::1]:7");
    check_contains(destination_for(NULL, "7", FI_NUMERICHOST, 0), "[127.0.0.1]:7");
}

SCENARIO(a_node_may_be_a_whole_address, .ranks = 1, .path = "none") {
    struct node *node = OPEN_BARE(.addr_format = FI_SOCKADDR_IN);
    struct sockaddr_in name = {
        .sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = {htonl(0x7f000002)}};
    char printed[100];
    fi_av_straddr(node->av, &name, printed, &(size_t){sizeof printed});
    node_close(node);
    check_contains(destination_for(printed, NULL, 0, 0), "[127.0.0.2]:7471");
    check_contains(destination_for("fi_sockaddr_in6://[::1]:7", NULL, FI_NUMERICHOST, 0), "[::1]:7");
    check_contains(destination_for("fi_sockaddr://127.0.0.1:7?qos=3", NULL, 0, 0), "[127.0.0.1]:7");
    check_contains(destination_for(printed, "7", 0, 0), "refused");
    check_contains(destination_for(printed, NULL, 0, FI_SOCKADDR_IN6), "refused");
    check_contains(destination_for("fi_sockaddr_in://[::1]:7", NULL, 0, 0), "refused");
    check_contains(destination_for("fi_sockaddr_in://127.0.0.1:70000", NULL, 0, 0), "refused");
    check_contains(destination_for("fi_addr_psmx2://1:2", NULL, 0, 0), "refused");
}

static int status_between_hosts(void) {
    return status_of(hints_for((struct options){.with_caps = FI_REMOTE_COMM}), API_VERSION);
}

// Open MPI asks for FI_REMOTE_COMM in every job.
SCENARIO(shared_memory_alone_serves_only_a_job_on_one_host, .ranks = 1, .path = "none",
         .setting = "FI_RSFAB_PATHS=shm", .warns = "^rsfab: .*this job spans hosts, and FI_RSFAB_PATHS") {
    struct fi_info *info = offer_for(NULL, API_VERSION);
    CHECK_EQ((info->caps | info->domain_attr->caps) & (FI_LOCAL_COMM | FI_REMOTE_COMM), FI_LOCAL_COMM);
    fi_freeinfo(info);
    OK(setenv("SLURM_STEP_NUM_NODES", "1", true));
    OK(status_between_hosts());
    OK(setenv("SLURM_STEP_NUM_NODES", "2", true));
    CHECK_EQ(status_between_hosts(), -FI_ENODATA);
    OK(setenv("OMPI_COMM_WORLD_SIZE", "4", true));
    OK(setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4", true));
    OK(status_between_hosts());
    OK(setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2", true));
    CHECK_EQ(status_between_hosts(), -FI_ENODATA);
    OK(status_of(usual_hints(), API_VERSION));
}

// Older GASNet releases abort unless they get all three bits or none. The MPIs gain by the one.
SCENARIO(the_basic_mode_bits_are_split_only_for_those_who_can_take_it, ON_STANDIN, .profiles = "mlx5",
         .path = "none") {
    const uint64_t caps[] = {FI_MSG | FI_RMA, FI_RMA | FI_ATOMIC, FI_MSG | FI_TAGGED};
    for (size_t i = 0; i < COUNT(caps); i++) {
        struct fi_info *hints = hints_of_type(FI_EP_RDM, caps[i]);
        hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
        struct fi_info *info = offer_for(hints, FI_VERSION(1, 5));
        CHECK_EQ(info->domain_attr->mr_mode, i == 0 ? 0 : FI_MR_ALLOCATED);
        fi_freeinfo(info);
    }
}

static void ask_for_nothing(void) {
    OK(unsetenv("FI_PROVIDER"));
}

static struct fi_info *find_rsfab(struct fi_info *list) {
    while (list && strcmp(list->fabric_attr->prov_name, "rsfab") != 0)
        list = list->next;
    return list;
}

SCENARIO(unasked_it_leaves_no_trace, .ranks = 1, .path = "none", .prepare = ask_for_nothing) {
    struct fi_info *list = NULL;
    OK(fi_getinfo(API_VERSION, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &list));
    CHECK(find_rsfab(list));
    fi_freeinfo(list);
    size_t descriptors = open_descriptors();
    // These may keep a device open. An exclusion names nobody.
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("^verbs;^psm;^psm2;^usnic;^efa");
    list = NULL;
    int status = fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &list);
    CHECK(status == 0 || status == -FI_ENODATA);
    CHECK(!find_rsfab(list));
    CHECK_EQ(count_paths("/proc/self/task/*"), 1);
    CHECK_EQ(open_descriptors(), descriptors);
    fi_freeinfo(list);
    fi_freeinfo(hints);
}

SCENARIO(a_bad_setting_fails_the_fabric, .ranks = 1, .path = "none", .prepare = ask_for_nothing,
         .setting = "FI_RSFAB_ENABLE=ye", .warns = "FI_RSFAB_ENABLE=.ye. is not valid") {
    struct fi_info *list = offer_for(NULL, API_VERSION), *ours = find_rsfab(list);
    CHECK(ours);
    struct fid_fabric *fabric;
    CHECK_EQ(fi_fabric(ours->fabric_attr, &fabric, NULL), -FI_EINVAL);
    fi_freeinfo(list);
}
