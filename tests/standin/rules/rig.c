#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mman.h>
#include <time.h>

enum { PATIENCE_SECONDS = 30, FIRST_PSN = 7 };

struct end a, b;

bool has_complained(const char *part) {
    const char *complaint = standin_take_complaint();
    return complaint && strstr(complaint, part);
}

void use_profile(const char *profile) {
    standin_set_adapters(0, (struct standin_adapter[]){{.profile = profile}, {.profile = profile}}, 2);
}

struct ibv_context *open_adapter(int adapter) {
    int count;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(list && adapter < count);
    struct ibv_context *context = ibv_open_device(list[adapter]);
    ibv_free_device_list(list);
    return context;
}

struct ibv_qp *create_qp(const struct end *end) {
    struct ibv_qp_init_attr wanted = {.send_cq = end->cq,
                                      .recv_cq = end->cq,
                                      .srq = end->srq,
                                      .cap = {DEPTH, DEPTH, 2, 1, end->options.max_inline},
                                      .qp_type = end->options.type};
    return ibv_create_qp(end->pd, &wanted);
}

struct end open_end(int adapter, struct options options) {
    struct end end = {options, adapter, .context = open_adapter(adapter)};
    CHECK(end.context && (end.pd = ibv_alloc_pd(end.context)));
    CHECK(end.channel = ibv_create_comp_channel(end.context));
    CHECK(end.cq =
              ibv_create_cq(end.context, options.cq_depth ? options.cq_depth : 16, NULL, end.channel, 0));
    if (options.has_srq)
        CHECK(end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}));
    CHECK(end.qp = create_qp(&end));
    end.bytes = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end.mr = ibv_reg_mr(end.pd, end.bytes, BUFFER_SIZE, FULL_ACCESS));
    return end;
}

int move_to(struct ibv_qp *qp, enum ibv_qp_state state, struct ibv_qp_attr attributes, int mask) {
    attributes.qp_state = state;
    return ibv_modify_qp(qp, &attributes, mask | IBV_QP_STATE);
}

static bool is_ethernet(int adapter) {
    return *standin_describe(DEVICE(adapter)).address;
}

int initialise(const struct end *end) {
    __be16 first;
    OK(ibv_query_pkey(end->context, 1, 0, &first));
    bool is_limited_at_0 = ntohs(first) < 0x8000;
    struct ibv_qp_attr attributes = {.pkey_index = is_limited_at_0 && !end->options.takes_first_pkey,
                                     .port_num = 1,
                                     .qkey = QKEY,
                                     .qp_access_flags = FULL_ACCESS};
    int mask = end->options.type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    return move_to(end->qp, IBV_QPS_INIT, attributes, mask | IBV_QP_PKEY_INDEX | IBV_QP_PORT);
}

static struct ibv_gid_entry ipv4_entry(int adapter) {
    struct ibv_context *context = open_adapter(adapter);
    struct ibv_gid_entry entries[16];
    struct in_addr address = {inet_addr(standin_describe(DEVICE(adapter)).address)};
    ssize_t count = ibv_query_gid_table(context, entries, COUNT(entries), 0);
    OK(ibv_close_device(context));
    for (const struct ibv_gid_entry *entry = entries; entry < entries + count; entry++)
        if (entry->gid_type == IBV_GID_TYPE_ROCE_V2 && memcmp(entry->gid.raw + 12, &address, 4) == 0)
            return *entry;
    fail("adapter %d has no GID for its address", adapter);
}

struct ibv_ah_attr route_between(int from, int to) {
    struct ibv_ah_attr route = {.dlid = standin_describe(DEVICE(to)).lid, .port_num = 1};
    route.is_global = is_ethernet(from);
    if (route.is_global)
        route.grh = (struct ibv_global_route){
            .dgid = ipv4_entry(to).gid, .sgid_index = ipv4_entry(from).gid_index, .hop_limit = 64};
    return route;
}

void connect_to(struct end *end, const struct end *other) {
    const struct options *options = &end->options;
    struct ibv_qp_attr attributes = {.ah_attr = route_between(end->adapter, other->adapter),
                                     .path_mtu = IBV_MTU_1024,
                                     .dest_qp_num = other->qp->qp_num,
                                     .rq_psn = FIRST_PSN,
                                     .sq_psn = FIRST_PSN,
                                     .max_rd_atomic = 1,
                                     .max_dest_rd_atomic = 1,
                                     .min_rnr_timer = options->rnr_timer ? options->rnr_timer : 1,
                                     .timeout = options->timeout ? options->timeout : 8,
                                     .retry_cnt = options->retry_count,
                                     .rnr_retry = options->rnr_retry};
    int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    bool is_reliable = options->type == IBV_QPT_RC;
    OK(initialise(end));
    OK(move_to(end->qp, IBV_QPS_RTR, attributes, is_reliable ? receiving : 0));
    OK(move_to(end->qp, IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN | (is_reliable ? sending : 0)));
    if (!is_reliable)
        CHECK(end->ah = ibv_create_ah(end->pd, &attributes.ah_attr));
    end->remote_qp = other->qp->qp_num;
    end->remote_key = other->mr->rkey;
    end->remote_address = (uintptr_t)other->bytes;
}

void open_both(struct options options) {
    a = open_end(0, options);
    b = open_end(1, options);
    connect_to(&a, &b);
    connect_to(&b, &a);
}

enum ibv_qp_state state_of(const struct end *end) {
    struct ibv_qp_attr attributes;
    OK(ibv_query_qp(end->qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attributes.qp_state;
}

struct ibv_send_wr *request(const struct end *end, enum ibv_wr_opcode opcode, uint32_t length) {
    static struct ibv_sge pieces[3];
    static struct ibv_send_wr wr;
    pieces[0] = (struct ibv_sge){(uintptr_t)end->bytes, length, end->mr->lkey};
    wr = (struct ibv_send_wr){
        .sg_list = pieces, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    if (end->ah) {
        wr.wr.ud.ah = end->ah;
        wr.wr.ud.remote_qpn = end->remote_qp;
        wr.wr.ud.remote_qkey = QKEY;
    } else {
        wr.wr.rdma.remote_addr = end->remote_address;
        wr.wr.rdma.rkey = end->remote_key;
    }
    return &wr;
}

int post(const struct end *end, struct ibv_send_wr *wr) {
    struct ibv_send_wr *refused = NULL;
    int error = ibv_post_send(end->qp, wr, &refused);
    CHECK(!error || refused == wr);
    return error;
}

int post_receive(const struct end *end, uint32_t length) {
    struct ibv_sge piece = {(uintptr_t)end->bytes, length, end->mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = length, .sg_list = &piece, .num_sge = 1}, *refused;
    return end->srq ? ibv_post_srq_recv(end->srq, &wr, &refused) : ibv_post_recv(end->qp, &wr, &refused);
}

double now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

struct ibv_wc await_completion(const struct end *end) {
    struct ibv_wc wc;
    for (double deadline = now() + PATIENCE_SECONDS; ibv_poll_cq(end->cq, 1, &wc) != 1; usleep(50))
        CHECK(now() < deadline);
    return wc;
}

enum ibv_wc_status run(const struct end *end, struct ibv_send_wr *wr) {
    OK(post(end, wr));
    return await_completion(end).status;
}

// The fabric delivers a datagram before it completes the send.
bool datagram_arrives(void) {
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
    struct ibv_wc wc;
    return ibv_poll_cq(b.cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
}

// The fabric runs its queues between any two calls.
void let_fabric_run(void) {
    usleep(1000);
    for (int calls = 0; calls < 8; calls++)
        standin_set(DEVICE(1), STANDIN_ROUTE_DELAY, 0);
}

bool has_no_completion(const struct end *end) {
    let_fabric_run();
    return ibv_poll_cq(end->cq, 1, &(struct ibv_wc){0}) == 0;
}

bool is_readable(int descriptor, int milliseconds) {
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, milliseconds) == 1;
}

enum ibv_event_type await_event(const struct end *end) {
    struct ibv_async_event event;
    CHECK(is_readable(end->context->async_fd, PATIENCE_SECONDS * 1000));
    OK(ibv_get_async_event(end->context, &event));
    ibv_ack_async_event(&event);
    return event.event_type;
}

bool is_all(const unsigned char *bytes, size_t length, unsigned char value) {
    return bytes[0] == value && memcmp(bytes, bytes + 1, length - 1) == 0;
}
