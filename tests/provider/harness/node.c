#include "scenario.h"

// Long enough that a lost wake-up cannot pass for a slow machine.
enum { SLEEP_LIMIT_MS = 20000 };

static void set_key(uint8_t **key, size_t *size, const char *text) {
    *key = text ? (uint8_t *)strdup(text) : NULL;
    *size = text ? strlen(text) : 0;
}

struct fi_info *hints_for(struct options options) {
    struct fi_info *hints = fi_allocinfo();
    CHECK(hints);
    hints->caps = (USUAL_CAPS | options.with_caps) & ~options.without_caps;
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = options.contexts;
    hints->domain_attr->data_progress = options.progress;
    hints->ep_attr->type = options.type ? options.type : FI_EP_RDM;
    hints->domain_attr->threading = options.threading ? options.threading : FI_THREAD_DOMAIN;
    hints->domain_attr->av_type = options.av_type ? options.av_type : FI_AV_TABLE;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | options.orders;
    hints->tx_attr->op_flags = options.tx_op_flags;
    hints->rx_attr->op_flags = options.rx_op_flags;
    hints->domain_attr->mr_mode = options.mr_mode;
    hints->addr_format = options.addr_format;
    set_key(&hints->ep_attr->auth_key, &hints->ep_attr->auth_key_size, options.auth_key);
    set_key(&hints->domain_attr->auth_key, &hints->domain_attr->auth_key_size, options.domain_auth_key);
    return hints;
}

static void bind_queue(struct node *node, uint64_t direction) {
    uint64_t selective = node->options.selective & direction ? FI_SELECTIVE_COMPLETION : 0;
    OK(fi_ep_bind(node->ep, &node->cq->fid, direction | selective));
}

void node_add_endpoint(struct node *node) {
    static const uint64_t counted[] = {
        [SENDS] = FI_SEND, [RECEIVES] = FI_RECV, [WRITES] = FI_WRITE, [READS] = FI_READ};
    OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    if (node->options.type != FI_EP_MSG)
        OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    bind_queue(node, FI_TRANSMIT);
    bind_queue(node, FI_RECV);
    for (int kind = 0; node->options.counters && kind < COUNTED_KINDS; kind++)
        OK(fi_ep_bind(node->ep, &node->counters[kind]->fid, counted[kind]));
    if (node->eq)
        OK(fi_ep_bind(node->ep, &node->eq->fid, 0));
}

static void open_endpoint(struct node *node) {
    node_add_endpoint(node);
    OK(fi_enable(node->ep));
}

struct node *node_open_bare(struct options options) {
    struct node *node = allocate(1, sizeof *node);
    node->options = options;
    struct fi_info *hints = hints_for(options);
    OK(fi_getinfo(options.api_version ? options.api_version : API_VERSION, options.host, options.port,
                  options.listens ? FI_SOURCE : 0, hints, &node->info));
    fi_freeinfo(hints);

    struct fi_av_attr av = {.type = node->info->domain_attr->av_type,
                            .rx_ctx_bits = options.rx_ctx_bits,
                            .name = options.av_name,
                            .flags = options.av_flags};
    struct fi_eq_attr eq = {.wait_obj = options.wait_obj};
    struct fi_cq_attr cq = {.size = options.cq_size,
                            .format = options.cq_format ? options.cq_format : FI_CQ_FORMAT_TAGGED,
                            .wait_obj = options.wait_obj};
    struct fi_cntr_attr counter = {.wait_obj = options.wait_obj ? options.wait_obj : FI_WAIT_UNSPEC};
    OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
    OK(fi_av_open(node->domain, &av, &node->av, NULL));
    OK(fi_cq_open(node->domain, &cq, &node->cq, NULL));
    if (options.events)
        OK(fi_eq_open(node->fabric, &eq, &node->eq, NULL));
    for (int kind = 0; options.counters && kind < COUNTED_KINDS; kind++)
        OK(fi_cntr_open(node->domain, &counter, &node->counters[kind], NULL));
    return node;
}

struct node *node_open(struct options options) {
    struct node *node = node_open_bare(options);
    open_endpoint(node);
    return node;
}

void check_no_endpoint_opens(struct options options, const char *part) {
    struct node *node = node_open_bare(options);
    struct fid_ep *ep;
    capture_stderr();
    int result = fi_endpoint(node->domain, node->info, &ep, NULL);
    check_contains(captured_stderr(), part);
    CHECK(result < 0);
    node_close(node);
}

static void check_queue_is_empty(struct node *node) {
    struct entry entry;
    if (poll_entry(node, &entry))
        fail("stray entry: context %p, flags %#lx, length %zu, error %d %s", entry.cq.op_context,
             entry.cq.flags, entry.cq.len, entry.cq.err, entry.explanation);
}

void node_close(struct node *node) {
    if (node->ep)
        OK(fi_close(&node->ep->fid));
    check_queue_is_empty(node);
    CHECK_EQ(node->anonymous, 0);
    for (int kind = 0; node->options.counters && kind < COUNTED_KINDS; kind++)
        OK(fi_close(&node->counters[kind]->fid));
    OK(fi_close(&node->av->fid));
    OK(fi_close(&node->cq->fid));
    if (node->eq) {
        uint32_t kind;
        struct fi_eq_entry event;
        CHECK_EQ(fi_eq_read(node->eq, &kind, &event, sizeof event, 0), -FI_EAGAIN);
        OK(fi_close(&node->eq->fid));
    }
    OK(fi_close(&node->domain->fid));
    OK(fi_close(&node->fabric->fid));
    fi_freeinfo(node->info);
    free(node);
}

void node_meet(struct node *node) {
    publish_name(node, rank);
    barrier(NULL);
    for (int other = 0; other < ranks; other++)
        CHECK_EQ(insert_name(node, other), other);
    barrier(NULL);
}

struct node *node_join(struct options options) {
    struct node *node = node_open(options);
    node_meet(node);
    return node;
}

void node_leave(struct node *node) {
    barrier(node);
    node_close(node);
}

const char *node_leave_with_stats(struct node *node) {
    barrier(node);
    capture_stderr();
    OK(fi_close(&node->ep->fid));
    const char *said = captured_stderr();
    fputs(said, stderr);
    node->ep = NULL;
    node_close(node);
    return said;
}

size_t stat_of(const char *stats, const char *path, const char *field) {
    // The words reach the shell as variables, so they need no quoting.
    OK(setenv("STATS", stats, true));
    OK(setenv("THIS_FILE", __FILE__, true));
    char command[256];
    snprintf(command, sizeof command,
             "printf %%s \"$STATS\" | \"${THIS_FILE%%/*}/../../../scripts/traffic\" sum %s %s 2>/dev/null",
             path, field);
    FILE *answer = popen(command, "re");
    CHECK(answer);
    size_t total;
    if (fscanf(answer, "%zu", &total) != 1)
        fail("there is no %s for %s in: %s", field, path, stats);
    OK(pclose(answer));
    return total;
}

struct fi_rsfab_counters counters_of(const struct node *node, uint32_t path) {
    struct fi_rsfab_ops_ep *ops;
    struct fi_rsfab_counters counters = {.size = sizeof counters};
    OK(fi_open_ops(&node->ep->fid, FI_RSFAB_EP_OPS, 0, (void **)&ops, NULL));
    OK(ops->counters(node->ep, path, &counters));
    return counters;
}

struct fi_rsfab_counters node_leave_with_udp_counters(struct node *node) {
    barrier(node);
    struct fi_rsfab_counters counters = counters_of(node, FI_RSFAB_PATH_UDP);
    node_close(node);
    return counters;
}

struct node *sibling_open(const struct node *node) {
    struct node *sibling = memcpy(allocate(1, sizeof *sibling), node, sizeof *sibling);
    open_endpoint(sibling);
    return sibling;
}

void sibling_close(struct node *sibling) {
    OK(fi_close(&sibling->ep->fid));
    CHECK_EQ(sibling->anonymous, 0);
    free(sibling);
}

void publish_name(const struct node *node, int slot) {
    size_t length = NAME_SIZE;
    OK(fi_getname(&node->ep->fid, name_slot(slot), &length));
}

fi_addr_t insert_name(const struct node *node, int slot) {
    fi_addr_t address;
    CHECK_EQ(fi_av_insert(node->av, name_slot(slot), 1, &address, 0, NULL), 1);
    return address;
}

void progress(struct node *node) {
    ssize_t result = node ? fi_cq_read(node->cq, NULL, 0) : 0;
    if (result != -FI_EAGAIN && result != -FI_EAVAIL)
        OK(result);
}

void progress_for(struct node *node, double seconds) {
    double end = now() + seconds;
    WHILE_WAITING (now() < end)
        progress(node);
}

void prepare_for_a_death(struct node *node) {
    struct fi_rsfab_counters verbs = counters_of(node, FI_RSFAB_PATH_VERBS);
    if (verbs.sent_messages + verbs.received_messages > 0)
        progress_for(node, 1.5);
}

// Every format is a prefix of the error entry, so a success can be read straight into one.
static bool read_entry(struct node *node, struct entry *entry, bool sleeping) {
    entry->cq = (struct fi_cq_err_entry){0};
    entry->explanation[0] = '\0';
    ssize_t result = sleeping ? fi_cq_sreadfrom(node->cq, &entry->cq, 1, &entry->source, NULL, SLEEP_LIMIT_MS)
                              : fi_cq_readfrom(node->cq, &entry->cq, 1, &entry->source);
    if (result == -FI_EAGAIN)
        return false;
    if (result != -FI_EAVAIL) {
        CHECK_EQ(result, 1);
        return true;
    }
    CHECK_EQ(fi_cq_readerr(node->cq, &entry->cq, 0), 1);
    CHECK(entry->cq.err > 0);
    snprintf(entry->explanation, sizeof entry->explanation, "%s",
             fi_cq_strerror(node->cq, entry->cq.prov_errno, entry->cq.err_data, NULL, 0));
    return true;
}

bool poll_entry(struct node *node, struct entry *entry) {
    return read_entry(node, entry, false);
}

struct entry next_entry(struct node *node) {
    struct entry entry;
    if (node->options.wait_obj == FI_WAIT_NONE)
        WHILE_WAITING (!poll_entry(node, &entry))
            continue;
    else if (!read_entry(node, &entry, true))
        fail("fi_cq_sreadfrom gave no entry");
    return entry;
}

struct fi_eq_entry next_event(struct node *node, uint32_t kind) {
    uint32_t found;
    struct fi_eq_entry event;
    ssize_t result;
    WHILE_WAITING ((result = fi_eq_read(node->eq, &found, &event, sizeof event, 0)) == -FI_EAGAIN)
        progress(node);
    CHECK_EQ(result, sizeof event);
    CHECK_EQ(found, kind);
    return event;
}

struct fid_cntr *counter_open(struct node *node) {
    struct fid_cntr *counter;
    struct fi_cntr_attr attributes = {.wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cntr_open(node->domain, &attributes, &counter, NULL));
    return counter;
}

void await_count(struct fid_cntr *counter, uint64_t count) {
    WHILE_WAITING (fi_cntr_read(counter) < count)
        continue;
    CHECK_EQ(fi_cntr_read(counter), count);
}
