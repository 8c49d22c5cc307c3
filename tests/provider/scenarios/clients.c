// The ways in which clients other than MPI set up, use and close an endpoint. docs/clients.md lists them.
#include "../harness/scenario.h"

enum { KEY = 0, REMOTE_ACCESS = FI_REMOTE_READ | FI_REMOTE_WRITE };

#define AS_OPENSHMEM                                                                                         \
    .with_caps = FI_ATOMIC | FI_RMA_EVENT, .progress = FI_PROGRESS_AUTO, .selective = FI_TRANSMIT | FI_RECV

// OpenSHMEM asks for no completions. It compares these counters with what it has posted.
struct context {
    struct fid_stx *shared;
    struct fid_cntr *puts, *gets;
};

static struct context bind_context(struct node *node, struct fid_ep *ep) {
    struct context context = {.puts = counter_open(node), .gets = counter_open(node)};
    OK(fi_stx_context(node->domain, NULL, &context.shared, NULL));
    OK(fi_ep_bind(ep, &context.shared->fid, 0));
    OK(fi_ep_bind(ep, &context.puts->fid, FI_WRITE));
    OK(fi_ep_bind(ep, &context.gets->fid, FI_READ));
    return context;
}

static void wait_for_exactly(struct fid_cntr *counter, uint64_t count) {
    OK(fi_cntr_wait(counter, count, 20000));
    CHECK_EQ(fi_cntr_read(counter), count);
}

// The region holds a word, a sum and then a long array.
enum { WORD_AT = 0, SUM_AT = 8, ARRAY_AT = 16, HEAP = ARRAY_AT + LARGE, PUTS = 3, GETS = 2 };

static void put_and_get(struct fid_ep *ep, struct context context, uint64_t round) {
    const fi_addr_t other = 1 - rank;
    const uint64_t one = 1;
    uint64_t word = mix(round), sum = 0;
    char *array = allocate(1, LARGE), *copy = allocate(1, HEAP);
    pattern_fill(array, LARGE, round, 0);
    OK(fi_inject_write(ep, &word, sizeof word, other, WORD_AT, KEY));
    OK(fi_inject_atomic(ep, &one, 1, other, SUM_AT, KEY, FI_UINT64, FI_SUM));
    OK(fi_write(ep, array, LARGE, NULL, other, ARRAY_AT, KEY, NULL));
    wait_for_exactly(context.puts, PUTS);
    CHECK_EQ(fi_cntr_read(context.gets), 0);

    OK(fi_read(ep, copy, HEAP, NULL, other, 0, KEY, NULL));
    OK(fi_fetch_atomic(ep, NULL, 1, NULL, &sum, NULL, other, SUM_AT, KEY, FI_UINT64, FI_ATOMIC_READ, NULL));
    wait_for_exactly(context.gets, GETS);
    OK(memcmp(copy + WORD_AT, &word, sizeof word));
    CHECK_EQ(sum, round + 1);
    pattern_check(copy + ARRAY_AT, LARGE, round, 0);
    free(array);
    free(copy);
}

static struct region heap_open(struct node *node, struct fid_cntr *arrivals) {
    struct region heap = region_open(node, HEAP, REMOTE_ACCESS, KEY);
    memset(heap.bytes, 0, HEAP);
    OK(fi_mr_bind(heap.mr, &arrivals->fid, FI_REMOTE_WRITE));
    barrier(node);
    return heap;
}

// Sandia OpenSHMEM's default context takes over the endpoint that is already enabled as the target.
SCENARIO(openshmem_binds_counters_to_an_enabled_endpoint, .ranks = 2, .lossy = true) {
    struct node *node = JOIN(AS_OPENSHMEM);
    struct fid_cntr *arrivals = counter_open(node);
    struct region heap = heap_open(node, arrivals);
    // This one ends before the counter is bound, and so is not counted.
    RUN(node, WRITE, .peer = 1 - rank, .key = KEY, .offset = WORD_AT, .size = TINY, .flags = FI_COMPLETION);
    struct context context = bind_context(node, node->ep);
    CHECK_EQ(fi_cntr_read(context.puts), 0);
    put_and_get(node->ep, context, 0);
    wait_for_exactly(arrivals, 1 + PUTS);
    barrier(node);

    // It closes the shared context while the endpoint is still open, and aborts if that fails.
    OK(fi_close(&context.shared->fid));
    region_close(heap);
    CHECK_EQ(fi_close(&context.puts->fid), -FI_EBUSY);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_close(&context.puts->fid));
    OK(fi_close(&context.gets->fid));
    OK(fi_close(&arrivals->fid));
    node_close(node);
}

// The default context's endpoint does not ask for FI_DELIVERY_COMPLETE, yet shmem_quiet takes a count to mean
// that.
SCENARIO(openshmem_takes_a_counted_put_to_have_arrived, .ranks = 2, .needs_real_speed = true) {
    struct node *node = JOIN(AS_OPENSHMEM);
    struct fid_cntr *arrivals = counter_open(node);
    struct region heap = heap_open(node, arrivals);
    struct context context = bind_context(node, node->ep);
    put_and_get(node->ep, context, 0);
    barrier(node);
    if (rank == 0) {
        const uint64_t one = 1;
        stop_rank(1);
        OK(fi_inject_write(node->ep, &one, sizeof one, 1, WORD_AT, KEY));
        OK(fi_inject_atomic(node->ep, &one, 1, 1, SUM_AT, KEY, FI_UINT64, FI_SUM));
        OK(fi_write(node->ep, &one, sizeof one, NULL, 1, ARRAY_AT, KEY, NULL));
        progress_for(node, 0.1);
        CHECK_EQ(fi_cntr_read(context.puts), PUTS);
        resume_rank(1);
        wait_for_exactly(context.puts, PUTS + PUTS);
    }
    // The target makes no call meanwhile.
    barrier(NULL);
    CHECK_EQ(fi_cntr_read(arrivals), rank == 1 ? PUTS + PUTS : PUTS);
    region_close(heap);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_close(&context.shared->fid));
    OK(fi_close(&context.puts->fid));
    OK(fi_close(&context.gets->fid));
    OK(fi_close(&arrivals->fid));
    node_close(node);
}

// Each further context is an endpoint that comes and goes, and whose name no target ever learns.
SCENARIO(openshmem_contexts_are_strangers_to_their_targets, .ranks = 2) {
    enum { ROUNDS = 4 };
    struct node *node = JOIN(AS_OPENSHMEM);
    struct fid_cntr *arrivals = counter_open(node);
    struct region heap = heap_open(node, arrivals);
    node->info->caps = node->info->tx_attr->caps = FI_RMA | FI_WRITE | FI_READ | FI_ATOMIC | FI_RECV;
    node->info->rx_attr->caps = FI_RECV;
    node->info->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    node->info->ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        struct fid_ep *ep;
        OK(fi_endpoint(node->domain, node->info, &ep, NULL));
        struct context context = bind_context(node, ep);
        OK(fi_ep_bind(ep, &node->cq->fid, FI_SELECTIVE_COMPLETION | FI_TRANSMIT | FI_RECV));
        OK(fi_ep_bind(ep, &node->av->fid, 0));
        OK(fi_enable(ep));
        put_and_get(ep, context, round);
        OK(fi_close(&ep->fid));
        OK(fi_close(&context.shared->fid));
        OK(fi_close(&context.puts->fid));
        OK(fi_close(&context.gets->fid));
    }
    wait_for_exactly(arrivals, (uint64_t)ROUNDS * PUTS);
    barrier(node);
    region_close(heap);
    OK(fi_close(&arrivals->fid));
    node_leave(node);
}

// oneCCL opens a scalable endpoint even for one worker, so its addresses have no bits for a context.
SCENARIO(oneccl_has_a_scalable_endpoint_of_one_context, .ranks = 2) {
    struct node *node =
        OPEN_BARE(.without_caps = USUAL_CAPS & ~FI_TAGGED, .contexts = 1, .progress = FI_PROGRESS_MANUAL);
    OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
    OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
    struct node tx = *node, rx = *node;
    OK(fi_rx_context(node->ep, 0, node->info->rx_attr, &rx.ep, NULL));
    OK(fi_ep_bind(rx.ep, &node->cq->fid, FI_RECV));
    OK(fi_tx_context(node->ep, 0, node->info->tx_attr, &tx.ep, NULL));
    OK(fi_ep_bind(tx.ep, &node->cq->fid, FI_SEND));
    OK(fi_enable(rx.ep));
    OK(fi_enable(tx.ep));
    OK(fi_enable(node->ep));
    node_meet(node);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {SEND, MESSAGE, .peer = 1 - rank, .tag = i, .size = protocol_sizes[i]};
        struct transfer *out = post(&tx, op);
        op.verb = RECEIVE;
        finish(&rx, post(&rx, op));
        finish(&tx, out);
    }

    // Before it closes, it looks for stray messages with a receive of one byte, and cancels that.
    struct transfer *stray = POST(&rx, RECEIVE, .any_source = true, .ignore = UINT64_MAX, .size = 1);
    OK(fi_cancel(&rx.ep->fid, stray));
    finish_with_error(&rx, stray, FI_ECANCELED);
    barrier(node);
    OK(fi_close(&rx.ep->fid));
    OK(fi_close(&tx.ep->fid));
    node_leave(node);
}

// NCCL's plugin has room for a name of 56 bytes, inserts that again for each connection, and wants to do
// without shared memory. It goes on if that option is unknown.
SCENARIO(nccl_inserts_a_short_name_for_each_connection, .ranks = 2) {
    enum { ROOM = 56, CONNECTIONS = 3, OPT_SHARED_MEMORY_PERMITTED = 11 };
    struct node *node =
        OPEN_BARE(.without_caps = USUAL_CAPS & ~(FI_TAGGED | FI_MSG), .threading = FI_THREAD_SAFE,
                  .mr_mode =
                      FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY);
    node_add_endpoint(node);
    int answer =
        fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_SHARED_MEMORY_PERMITTED, &(bool){false}, sizeof(bool));
    CHECK(answer == -FI_ENOPROTOOPT || answer == -FI_EOPNOTSUPP);
    OK(fi_enable(node->ep));
    char name[ROOM];
    OK(fi_getname(&node->ep->fid, name, &(size_t){ROOM}));
    publish_name(node, rank);
    barrier(node);
    for (uint64_t tag = 0; tag < CONNECTIONS; tag++) {
        insert_name(node, rank);
        struct transfer *out =
            POST(node, SEND, .peer = insert_name(node, 1 - rank), .tag = tag, .size = LARGE);
        RUN(node, RECEIVE, .any_source = true, .tag = tag, .size = LARGE, .slack = KIB);
        finish(node, out);
    }
    node_leave(node);
}
