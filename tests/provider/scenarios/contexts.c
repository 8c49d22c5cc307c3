// Scalable endpoints, and contexts that endpoints share.
#include <sys/mman.h>

#include "../harness/scenario.h"

enum { CONTEXTS = 3, CONTEXT_BITS = 2, KEY = 5 };

static struct node *copy_of(const struct node *node) {
    return memcpy(allocate(1, sizeof *node), node, sizeof *node);
}

// A context with a queue and a counter of its own, so that a completion in the wrong place is noticed.
static struct node *context_open(struct node *scalable, int index, uint64_t direction) {
    struct node *context = copy_of(scalable);
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED};
    OK(direction == FI_SEND ? fi_tx_context(scalable->ep, index, NULL, &context->ep, NULL)
                            : fi_rx_context(scalable->ep, index, NULL, &context->ep, NULL));
    OK(fi_cq_open(scalable->domain, &queue, &context->cq, NULL));
    context->counters[0] = counter_open(scalable);
    OK(fi_ep_bind(context->ep, &context->cq->fid, direction));
    OK(fi_ep_bind(context->ep, &context->counters[0]->fid, direction));
    OK(fi_enable(context->ep));
    return context;
}

static void context_close(struct node *context, uint64_t messages) {
    CHECK(!collect(context));
    CHECK_EQ(fi_cntr_read(context->counters[0]), messages);
    OK(fi_close(&context->ep->fid));
    OK(fi_close(&context->counters[0]->fid));
    OK(fi_close(&context->cq->fid));
    CHECK_EQ(context->anonymous, 0);
    free(context);
}

// Every transmit context sends to every receive context. The tags are alike, so only the address tells them
// apart.
static void all_to_all(struct node *node, struct node **tx, struct node **rx, struct op op,
                       enum timing timing) {
    enum { PAIRS = CONTEXTS * CONTEXTS };
    struct transfer *out[PAIRS], *in[PAIRS];
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < PAIRS; i++) {
            op.verb = step == (timing == SENT_FIRST) ? RECEIVE : SEND;
            // In opposite orders, so that one queue for all contexts would match them wrongly.
            int from = i / CONTEXTS, to = op.verb == SEND ? CONTEXTS - 1 - i % CONTEXTS : i % CONTEXTS;
            op.seed = from * CONTEXTS + to;
            op.peer = op.verb == SEND ? fi_rx_addr(1 - rank, to, CONTEXT_BITS) : (fi_addr_t)(1 - rank);
            (op.verb == SEND ? out : in)[op.seed] = post(op.verb == SEND ? tx[from] : rx[to], op);
        }
        barrier(node);
        progress_for(node, 0.002);
    }
    for (int i = 0; i < PAIRS; i++)
        finish(rx[i % CONTEXTS], in[i]);
    for (int i = 0; i < PAIRS; i++)
        finish(tx[i / CONTEXTS], out[i]);
}

SCENARIO(scalable_endpoints_keep_their_contexts_apart, .ranks = 2,
         .may_warn = "^rsfab: .*context 3 is not among") {
    struct node *node = OPEN_BARE(.with_caps = FI_NAMED_RX_CTX | FI_SOURCE, .contexts = CONTEXTS,
                                  .rx_ctx_bits = CONTEXT_BITS);
    CHECK(node->info->domain_attr->max_ep_rx_ctx >= CONTEXTS);
    OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
    OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
    struct node *tx[CONTEXTS], *rx[CONTEXTS];
    for (int i = 0; i < CONTEXTS; i++) {
        tx[i] = context_open(node, i, FI_SEND);
        rx[i] = context_open(node, i, FI_RECV);
    }
    struct fid_ep *extra;
    CHECK_EQ(fi_rx_context(node->ep, CONTEXTS, NULL, &extra, NULL), -FI_EINVAL);
    OK(fi_enable(node->ep));
    struct region region = region_open(node, MEDIUM, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    node_meet(node);
    for (size_t i = 0; i < 2 * PROTOCOLS; i++) {
        struct op op = {.size = protocol_sizes[i / 2], .untagged = i % 3 == 0};
        note("%zu bytes, timing %zu", op.size, i % 2);
        all_to_all(node, tx, rx, op, i % 2 ? SENT_FIRST : POSTED_FIRST);
    }
    for (int i = 0; i < CONTEXTS; i++) {
        int to = (i + 1) % CONTEXTS;
        struct op op = {WRITE,      .peer = fi_rx_addr(1 - rank, to, CONTEXT_BITS),
                        .seed = i,  .size = MEDIUM,
                        .key = KEY, .flags = FI_REMOTE_CQ_DATA};
        note("RMA from context %d", i);
        finish(tx[i], post(tx[i], op));
        CHECK_EQ(next_entry(rx[to]).cq.data, remote_data(op));
        barrier(node);
        RUN(tx[i], READ, .peer = op.peer, .seed = i, .size = MEDIUM, .key = KEY);
        struct transfer *in = POST(rx[i], RECEIVE, .peer = 1 - rank);
        OK(fi_cancel(&rx[i]->ep->fid, in));
        finish_with_error(rx[i], in, FI_ECANCELED);
        barrier(node);
    }
    CHECK_EQ(fi_close(&node->ep->fid), -FI_EBUSY);
    for (int i = 0; i < CONTEXTS; i++) {
        context_close(tx[i], 2 * PROTOCOLS * CONTEXTS);
        context_close(rx[i], 2 * PROTOCOLS * CONTEXTS);
    }
    region_close(region);
    node_leave(node);
}

// A closed context's receives are gone, so their buffers are the application's again. Its siblings work on.
SCENARIO(closing_a_context_drops_its_receives, .ranks = 1, .path = "self") {
    struct node *node =
        OPEN_BARE(.with_caps = FI_NAMED_RX_CTX, .contexts = CONTEXTS, .rx_ctx_bits = CONTEXT_BITS);
    OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
    OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_enable(node->ep));
    node_meet(node);
    struct node *tx = context_open(node, 1, FI_SEND);
    for (int index = 0; index < CONTEXTS; index++) {
        note("context %d", index);
        struct node *rx = context_open(node, index, FI_RECV);
        struct transfer *dropped = POST(rx, RECEIVE, .size = SMALL);
        context_close(rx, 0);
        RUN(tx, SEND, .peer = fi_rx_addr(0, index, CONTEXT_BITS), .size = SMALL);
        rx = context_open(node, index, FI_RECV);
        RUN(rx, RECEIVE, .size = SMALL);
        context_close(rx, 1);
        buffer_check(&dropped->buffer, 0, 0);
        release(dropped);
    }
    context_close(tx, CONTEXTS);
    node_leave(node);
}

// Rank 0 closes a context in mid-transfer and locks its buffer away, so that any later access is a crash. The
// context that takes its index hears nothing of that.
static void close_context_under_way(struct node *node, int index, enum verb verb, double delay) {
    const size_t size = 16 * MIB;
    uint64_t direction = verb == RECEIVE ? FI_RECV : FI_SEND;
    struct op theirs = {verb == SEND ? RECEIVE : SEND, .size = size,
                        .peer = verb == SEND ? 0 : fi_rx_addr(0, index, CONTEXT_BITS)};
    if (rank == 1) {
        struct transfer *transfer = verb == SEND || verb == RECEIVE ? post(node, theirs) : NULL;
        barrier(node);
        if (transfer && await(node, transfer)->cq.err)
            finish_with_lost_peer(node, transfer, FI_ESHUTDOWN);
        else if (transfer)
            finish(node, transfer);
        barrier(node);
        RUN(node, verb == RECEIVE ? SEND : RECEIVE, .size = LARGE, .peer = verb == RECEIVE ? theirs.peer : 0);
        return;
    }
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(bytes != MAP_FAILED);
    pattern_fill(bytes, size, payload_seed(theirs), 0);
    struct node *context = context_open(node, index, direction);
    barrier(context);
    progress_for(context, 0.01);
    OK(verb == SEND      ? fi_tsend(context->ep, bytes, size, NULL, 1, 0, NULL)
       : verb == RECEIVE ? fi_trecv(context->ep, bytes, size, NULL, 1, 0, 0, NULL)
       : verb == WRITE   ? fi_write(context->ep, bytes, size, NULL, 1, 0, KEY, NULL)
                         : fi_read(context->ep, bytes, size, NULL, 1, 0, KEY, NULL));
    if (delay > 0)
        progress_for(context, delay);
    OK(fi_close(&context->ep->fid));
    OK(mprotect(bytes, size, PROT_NONE));
    OK(fi_close(&context->counters[0]->fid));
    OK(fi_close(&context->cq->fid));
    free(context);
    context = context_open(node, index, direction);
    barrier(context);
    RUN(context, verb == RECEIVE ? RECEIVE : SEND, .peer = 1, .size = LARGE);
    context_close(context, 1);
    OK(munmap(bytes, size));
}

// Rank 0 gets a scalable endpoint, and rank 1 a plain one.
static struct node *open_scalable_on_first(uint64_t caps) {
    struct options options = {.with_caps = FI_NAMED_RX_CTX | caps, .rx_ctx_bits = CONTEXT_BITS};
    options.contexts = rank == 0 ? CONTEXTS : 0;
    struct node *node = rank == 0 ? node_open_bare(options) : node_open(options);
    if (rank == 0) {
        OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
        OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
        OK(fi_enable(node->ep));
    }
    return node;
}

SCENARIO(a_closed_contexts_buffers_are_free_at_once, .ranks = 2) {
    struct node *node = open_scalable_on_first(0);
    struct region region = region_open(node, 16 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    node_meet(node);
    // Before first contact a send has not begun, and the peer would never hear of it.
    if (rank == 0) {
        struct node *first = context_open(node, 0, FI_SEND);
        RUN(first, SEND, .peer = 1, .size = LARGE);
        context_close(first, 1);
    } else {
        RUN(node, RECEIVE, .peer = 0, .size = LARGE);
    }
    for (int i = 0; i < 16; i++) {
        note("case %d", i);
        close_context_under_way(node, i / 4 % 2, i % 4, i < 8 ? 0.0005 : 0);
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}

// Rank 0 closes a context in mid-write with the ring full, so the notice of that has to wait. Once the ring
// has room, another context fetches before any poll could send the notice.
SCENARIO(a_fetch_does_not_overtake_an_abandoned_write, .ranks = 2, .placement = ONE_HOST) {
    enum { ROUNDS = 5, FILLERS = 110, SIZE = 4 << 20 };
    struct node *node = open_scalable_on_first(FI_ATOMIC);
    struct region region = region_open(node, SIZE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    pattern_fill(region.bytes, SIZE, 1, 0);
    node_meet(node);
    barrier(node);
    struct node *first = rank == 0 ? context_open(node, 0, FI_SEND) : NULL;
    RUN(first ? first : node, first ? SEND : RECEIVE, .peer = 1 - rank, .size = LARGE);
    for (int round = 0; first && round < ROUNDS; round++) {
        struct node *second = context_open(node, 1, FI_SEND);
        stop_rank(1);
        for (int i = 0; i < FILLERS; i++)
            OK(fi_tinject(first->ep, NULL, 0, 1, 1));
        OK(fi_write(second->ep, region.bytes, SIZE, NULL, 1, 0, KEY, NULL));
        context_close(second, 0);
        progress_for(first, 0.02);
        resume_rank(1);
        sleep_for(0.01);
        uint64_t word;
        struct transfer *call = new_call();
        OK(fi_fetch_atomic(first->ep, &(uint64_t){0}, 1, NULL, &word, NULL, 1, 0, KEY, FI_UINT64, FI_SUM,
                           call));
        finish_call(first, call, FI_ATOMIC | FI_READ, 0);
        pattern_check(&word, sizeof word, 1, 0);
    }
    if (first)
        context_close(first, 1 + ROUNDS * FILLERS);
    barrier(node);
    region_close(region);
    node_leave(node);
}

// One withdrawn RTS gets its CTS and one does not. Either way its peer may then be stopped for longer than
// the timeout.
SCENARIO(nothing_waits_for_a_withdrawn_offer, .ranks = 2, .setting = "FI_RSFAB_PEER_TIMEOUT=1",
         .needs_real_speed = true) {
    struct node *node = open_scalable_on_first(0);
    node_meet(node);
    if (rank == 1) {
        RUN(node, RECEIVE, .peer = 0, .size = LARGE);
        await_turn(node);
        finish_with_lost_peer(node, POST(node, RECEIVE, .peer = 0, .tag = 1, .size = LARGE), FI_ESHUTDOWN);
        give_turn(0);
        RUN(node, RECEIVE, .any_source = true, .size = TINY);
        node_leave(node);
        return;
    }
    struct node *context = context_open(node, 0, FI_SEND);
    RUN(context, SEND, .peer = 1, .size = LARGE);
    struct transfer *withdrawn[] = {POST(context, SEND, .peer = 1, .tag = 1, .size = LARGE),
                                    POST(context, SEND, .peer = 1, .tag = 2, .size = LARGE)};
    context_close(context, 1);
    for (size_t i = 0; i < COUNT(withdrawn); i++)
        release(withdrawn[i]);
    give_turn(1);
    await_turn(node);
    progress_for(node, 0.2);
    stop_rank(1);
    progress_for(node, 3.5);
    resume_rank(1);
    context = context_open(node, 0, FI_SEND);
    RUN(context, SEND, .peer = 1, .size = TINY);
    context_close(context, 1);
    node_leave(node);
}

// Rank 0 has two endpoints on one pair of shared contexts. For rank 1 their addresses are 0 and SECOND.
enum { SECOND = 2 };

struct members {
    struct node *node, *second;
    // Posts to the shared receive context. On rank 1 all three are the same.
    struct node *pool;
    struct fid_stx *transmit;
};

static void add_member(struct members s, struct node *node) {
    node_add_endpoint(node);
    OK(fi_ep_bind(node->ep, &s.transmit->fid, 0));
    OK(fi_ep_bind(node->ep, &s.pool->ep->fid, 0));
    OK(fi_enable(node->ep));
}

static struct members share(void) {
    struct members s = {.node = rank == 0 ? OPEN_BARE(.with_caps = FI_SOURCE, .contexts = FI_SHARED_CONTEXT)
                                          : OPEN()};
    s.second = s.pool = s.node;
    if (rank == 0) {
        s.second = copy_of(s.node);
        s.pool = copy_of(s.node);
        OK(fi_stx_context(s.node->domain, s.node->info->tx_attr, &s.transmit, NULL));
        OK(fi_srx_context(s.node->domain, s.node->info->rx_attr, &s.pool->ep, NULL));
        add_member(s, s.node);
        add_member(s, s.second);
        publish_name(s.second, SECOND);
    }
    node_meet(s.node);
    CHECK_EQ(insert_name(s.node, SECOND), SECOND);
    return s;
}

static void stop_sharing(struct members s) {
    barrier(s.node);
    if (s.transmit) {
        CHECK_EQ(fi_close(&s.pool->ep->fid), -FI_EBUSY);
        CHECK_EQ(fi_close(&s.transmit->fid), -FI_EBUSY);
        sibling_close(s.second);
        OK(fi_close(&s.node->ep->fid));
        s.node->ep = NULL;
        sibling_close(s.pool);
        OK(fi_close(&s.transmit->fid));
    }
    node_close(s.node);
}

// Returns on rank 0 once all that rank 1 has sent to either endpoint has arrived.
static void catch_up_with_both(struct members s) {
    for (fi_addr_t to = 0; to <= SECOND; to += SECOND)
        RUN(s.pool, rank == 0 ? RECEIVE : SEND, .peer = rank == 0 ? 1 : to, .tag = UINT32_MAX + to);
}

SCENARIO(shared_receives_serve_either_endpoint, .ranks = 2) {
    struct members s = share();
    for (size_t i = 0; i < 4 * PROTOCOLS; i++) {
        bool sent_first = i & 1;
        fi_addr_t to = i & 2 ? SECOND : 0;
        struct op op = {
            .untagged = i % 3 == 0, .seed = i, .size = protocol_sizes[i / 4], .any_source = i % 5 < 2};
        note("case %zu", i);
        op.verb = rank == 0 ? RECEIVE : SEND;
        op.peer = rank == 0 ? 1 : to;
        bool goes_first = sent_first == (rank == 1);
        struct transfer *transfer = goes_first ? post(s.pool, op) : NULL;
        catch_up_with_both(s);
        barrier(s.node);
        finish(s.node, goes_first ? transfer : post(s.pool, op));

        // The answer comes from the endpoint that was addressed.
        if (rank == 0)
            RUN(to ? s.second : s.node, SEND, .peer = 1, .seed = i, .size = SMALL);
        else
            RUN(s.node, RECEIVE, .peer = to, .any_source = true, .seed = i, .size = SMALL);
    }
    stop_sharing(s);
}

static void peek_and_claim(struct members s, uint64_t tag, size_t size) {
    struct transfer *in =
        prepare((struct op){RECEIVE, .peer = 1, .tag = tag, .size = size, .flags = FI_PEEK | FI_CLAIM});
    start(s.pool, in);
    OK(await(s.node, in)->cq.err);
    CHECK_EQ(in->entry.cq.len, size);
    finish_with_error(s.node, POST(s.pool, RECEIVE, .peer = 1, .tag = tag, .flags = FI_PEEK), FI_ENOMSG);
    in->done = false;
    in->op.flags = FI_CLAIM;
    start(s.pool, in);
    finish(s.node, in);
}

// Half of the messages wait at the two endpoints before the buffer is posted, and half come after.
static void fill_one_buffer(struct members s) {
    enum { MESSAGES = 8, SIZE = MEDIUM };
    struct transfer *out[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        if (i == MESSAGES / 2) {
            catch_up_with_both(s);
            if (rank == 1)
                await_turn(s.node);
        }
        if (rank == 1)
            out[i] = POST(s.node, SEND, .untagged = true, .peer = i % 2 ? SECOND : 0, .seed = i, .size = SIZE,
                          .flags = FI_REMOTE_CQ_DATA);
    }
    if (rank == 1) {
        for (int i = 0; i < MESSAGES; i++)
            finish(s.node, out[i]);
        return;
    }
    size_t least = SIZE;
    OK(fi_setopt(&s.pool->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    struct buffer buffer = buffer_new(MESSAGES * SIZE + 100, 1);
    char *bytes = buffer.pieces[0].iov_base;
    OK(fi_recvmsg(s.pool->ep, &(struct fi_msg){buffer.pieces, NULL, 1, FI_ADDR_UNSPEC, &buffer, 0},
                  FI_MULTI_RECV));
    give_turn(1);
    unsigned seen = 0;
    for (int count = 1; count <= MESSAGES; count++) {
        struct entry entry = next_entry(s.node);
        OK(entry.cq.err);
        CHECK(entry.cq.op_context == &buffer && entry.cq.len == SIZE);
        CHECK_EQ(!!(entry.cq.flags & FI_MULTI_RECV), count == MESSAGES);
        struct op op = {0};
        while (remote_data(op) != entry.cq.data)
            CHECK(++op.seed < MESSAGES);
        pattern_check(entry.cq.buf, SIZE, payload_seed(op), 0);
        seen |= 1 << op.seed;
    }
    CHECK_EQ(seen, (1 << MESSAGES) - 1);
    blank_check(bytes + MESSAGES * SIZE, 100);
    buffer_free(&buffer);
}

SCENARIO(shared_receives_peek_cancel_and_take_many, .ranks = 2, .placement = ONE_HOST) {
    struct members s = share();
    if (rank == 0) {
        struct transfer *in = POST(s.pool, RECEIVE, .peer = 1, .tag = 1, .size = LARGE);
        OK(fi_cancel(&s.pool->ep->fid, in));
        finish_with_error(s.node, in, FI_ECANCELED);
    }
    barrier(s.node);
    struct transfer *out[4] = {0};
    for (size_t i = 0; rank == 1 && i < COUNT(out); i++)
        out[i] = POST(s.node, SEND, .peer = i & 2 ? SECOND : 0, .tag = i, .size = i & 1 ? LARGE : TINY);
    catch_up_with_both(s);
    for (size_t i = COUNT(out); i-- > 0;)
        if (rank == 0)
            peek_and_claim(s, i, i & 1 ? LARGE : TINY);
        else
            finish(s.node, out[i]);
    fill_one_buffer(s);
    stop_sharing(s);
}

// As on a plain endpoint, a receive that only the dead peer could fill must not wait for ever.
SCENARIO(a_shared_receive_from_a_dead_peer_fails, .ranks = 2, .placement = ONE_HOST, .may_warn = PEER_DIED) {
    struct members s = share();
    catch_up_with_both(s);
    struct transfer *in = rank == 0 ? POST(s.pool, RECEIVE, .peer = 1, .size = TINY) : NULL;
    barrier(s.node);
    if (!in) {
        kill_rank(1);
        return;
    }
    finish_with_lost_peer(s.node, in, FI_ECONNRESET);
    stop_sharing(s);
}

SCENARIO(closing_a_context_drops_its_triggered_work, .ranks = 1, .path = "self") {
    struct node *node = OPEN_BARE(.with_caps = FI_NAMED_RX_CTX | FI_TRIGGER, .contexts = CONTEXTS,
                                  .rx_ctx_bits = CONTEXT_BITS);
    OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
    OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_enable(node->ep));
    node_meet(node);
    struct fid_cntr *gate = counter_open(node);
    // The first two are closed. Were their work to run, it would be matched before that of the others.
    const struct {
        int index;
        uint64_t direction;
    } plan[] = {{0, FI_SEND}, {0, FI_RECV}, {1, FI_SEND}, {0, FI_RECV}};
    struct node *contexts[COUNT(plan)];
    struct transfer *transfers[COUNT(plan)];
    for (size_t i = 0; i < COUNT(plan); i++) {
        contexts[i] = context_open(node, plan[i].index, plan[i].direction);
        transfers[i] = prepare((struct op){plan[i].direction == FI_SEND ? SEND : RECEIVE, .seed = i / 2,
                                           .size = SMALL, .flags = FI_TRIGGER});
        transfers[i]->triggered = (struct fi_triggered_context2){.event_type = FI_TRIGGER_THRESHOLD,
                                                                 .trigger.threshold = {gate, 1}};
        start(contexts[i], transfers[i]);
        if (i < 2)
            context_close(contexts[i], 0);
    }
    OK(fi_cntr_add(gate, 1));
    for (size_t i = 2; i < COUNT(plan); i++)
        finish(contexts[i], transfers[i]);
    buffer_check(&transfers[1]->buffer, 0, 0);
    for (size_t i = 0; i < 2; i++) {
        release(transfers[i]);
        context_close(contexts[2 + i], 1);
    }
    OK(fi_close(&gate->fid));
    node_leave(node);
}
