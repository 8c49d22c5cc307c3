// Triggered operations and deferred work.
#include "../harness/scenario.h"

enum { KEY = 3, BOTH_WAYS = FI_REMOTE_READ | FI_REMOTE_WRITE };

static struct transfer *post_at(struct node *node, struct fid_cntr *counter, size_t threshold, struct op op) {
    struct transfer *transfer = prepare(op);
    transfer->triggered = (struct fi_triggered_context2){.event_type = FI_TRIGGER_THRESHOLD,
                                                         .trigger.threshold = {counter, threshold}};
    start(node, transfer);
    return transfer;
}

#define TRIGGER(node, counter, threshold, ...)                                                               \
    post_at(node, counter, threshold, (struct op){__VA_ARGS__, .flags = FI_TRIGGER})

// All have one tag, so the receives show the order in which they left: that of their seeds.
SCENARIO(fire_by_threshold_and_then_as_posted, .ranks = 2, .placement = ONE_HOST) {
    enum { SENDS_IN_ALL = 6, IN_FIRST_STEP = 4 };
    const struct {
        size_t threshold, seed;
    } plan[SENDS_IN_ALL] = {{9, 5}, {3, 1}, {5, 3}, {3, 2}, {6, 4}, {1, 0}};
    struct node *node = JOIN(.with_caps = FI_TRIGGER);
    struct fid_cntr *counter = counter_open(node);
    struct transfer *transfers[SENDS_IN_ALL];
    for (size_t i = 0; i < SENDS_IN_ALL; i++) {
        size_t seed = rank == 0 ? plan[i].seed : i, size = protocol_sizes[seed % PROTOCOLS];
        transfers[seed] =
            rank == 0 ? TRIGGER(node, counter, plan[i].threshold, SEND, .peer = 1, .seed = seed, .size = size)
                      : POST(node, RECEIVE, .peer = 0, .seed = seed, .size = size);
    }
    if (rank == 0) {
        struct transfer *doomed[] = {TRIGGER(node, counter, 2, SEND, .peer = 1),
                                     TRIGGER(node, counter, 2, RECEIVE, .peer = 1)};
        for (size_t i = 0; i < COUNT(doomed); i++) {
            OK(fi_cancel(&node->ep->fid, doomed[i]));
            finish_with_error(node, doomed[i], FI_ECANCELED);
        }
        // Unlike deferred work, these wait for successes alone.
        OK(fi_cntr_adderr(counter, 100));
    }
    for (size_t i = 0; i < SENDS_IN_ALL; i++) {
        if (i == 0 || i == IN_FIRST_STEP) {
            barrier(node);
            CHECK(stays_pending(node, transfers[i]));
            barrier(node);
            OK(i == 0 ? fi_cntr_add(counter, 5) : fi_cntr_set(counter, 9));
        }
        finish(node, transfers[i]);
    }
    // A threshold that has been reached holds nothing back, and one that never is dies with the endpoint.
    finish(node, TRIGGER(node, counter, 9, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = SMALL));
    struct transfer *never = TRIGGER(node, counter, 10, SEND, .peer = 1 - rank);
    barrier(node);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_cntr_add(counter, 1));
    progress(node);
    OK(fi_close(&counter->fid));
    node_close(node);
    release(never);
}

// Rank 1 sets up a chain and sleeps: a receive starts a write, the write a read, and the read a send. Its
// calls are the plain ones, on an alias whose flags make them triggered.
SCENARIO(chain_through_an_alias_while_asleep, .ranks = 2) {
    struct node *node = JOIN(.with_caps = FI_TRIGGER, .counters = true, .wait_obj = FI_WAIT_UNSPEC);
    struct region region = region_open(node, LARGE, BOTH_WAYS, KEY);
    struct op op = {WRITE, .size = LARGE, .key = KEY};
    barrier(node);
    if (rank == 0) {
        await_turn(node);
        blank_check(region.bytes, LARGE);
        RUN(node, SEND, .peer = 1, .size = TINY);
        RUN(node, RECEIVE, .peer = 1, .size = SMALL);
        buffer_check(&region.buffer, payload_seed(op), LARGE);
    } else {
        struct node alias = {.info = node->info, .cq = node->cq};
        OK(fi_ep_alias(node->ep, &alias.ep, FI_TRANSMIT | FI_TRIGGER | FI_DELIVERY_COMPLETE));
        struct transfer *chain[] = {
            POST(node, RECEIVE, .size = TINY), post_at(&alias, node->counters[RECEIVES], 1, op),
            post_at(&alias, node->counters[WRITES], 1, (struct op){READ, .size = LARGE, .key = KEY}),
            post_at(&alias, node->counters[READS], 1, (struct op){SEND, .size = SMALL})};
        CHECK(stays_pending(node, chain[1]));
        give_turn(0);
        OK(fi_cntr_wait(node->counters[SENDS], 1, 20000));
        for (size_t i = 0; i < COUNT(chain); i++)
            finish(node, chain[i]);
        CHECK_EQ(fi_close(&node->ep->fid), -FI_EBUSY);
        OK(fi_close(&alias.ep->fid));
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}

static int control(struct node *node, int command, struct fi_deferred_work *work) {
    return fi_control(&node->domain->fid, command, work);
}

// One counter both starts each step and counts its completion, so each rank runs the whole program
// unattended.
SCENARIO(deferred_work_of_every_type, .ranks = 2) {
    enum { WORD_KEY = KEY + 1, TAG = 77 };
    struct node *node = JOIN(.with_caps = FI_TRIGGER | FI_ATOMIC, .counters = true);
    struct fid_cntr *steps = counter_open(node), *arrivals = counter_open(node), *end = counter_open(node);
    struct region region = region_open(node, MEDIUM, BOTH_WAYS, KEY),
                  word = region_open(node, sizeof(uint64_t), BOTH_WAYS, WORD_KEY);
    memset(word.bytes, 0, sizeof(uint64_t));
    struct buffer out = buffer_new(MEDIUM, 1),
                  in[] = {buffer_new(MEDIUM, 2), buffer_new(MEDIUM, 3), buffer_new(MEDIUM, 1)};
    struct transfer *reported = new_call();
    struct fid_ep *ep = node->ep;
    fi_addr_t peer = 1 - rank;
    uint64_t five = 5, ten = 10, fetched = 0, swapped = 0;
    struct fi_ioc operand = {&five, 1}, compared = {&ten, 1}, results[] = {{&fetched, 1}, {&swapped, 1}};
    struct fi_rma_iov place = {0, MEDIUM, KEY};
    struct fi_rma_ioc word_place = {0, 1, WORD_KEY};
    struct fi_msg_atomic sum = {&operand, NULL, 1, peer, &word_place, 1, FI_UINT64, FI_SUM, NULL, 0},
                         swap = sum;
    swap.op = FI_CSWAP;
    struct fi_deferred_work program[] = {
        {.op_type = FI_OP_RECV, .op.msg = &(struct fi_op_msg){ep, {in[0].pieces, NULL, 2, peer, NULL, 0}, 0}},
        {.op_type = FI_OP_TRECV,
         .op.tagged = &(struct fi_op_tagged){ep, {in[1].pieces, NULL, 3, peer, TAG, 0, NULL, 0}, 0}},
        {.op_type = FI_OP_SEND, .op.msg = &(struct fi_op_msg){ep, {out.pieces, NULL, 1, peer, NULL, 0}, 0}},
        {.op_type = FI_OP_TSEND,
         .op.tagged = &(struct fi_op_tagged){ep, {out.pieces, NULL, 1, peer, TAG, 0, NULL, 0}, 0}},
        {.op_type = FI_OP_WRITE,
         .op.rma = &(struct fi_op_rma){ep,
                                       {out.pieces, NULL, 1, peer, &place, 1, reported, 0},
                                       FI_COMPLETION | FI_DELIVERY_COMPLETE}},
        {.op_type = FI_OP_READ,
         .op.rma = &(struct fi_op_rma){ep, {in[2].pieces, NULL, 1, peer, &place, 1, NULL, 0}, 0}},
        {.op_type = FI_OP_ATOMIC, .op.atomic = &(struct fi_op_atomic){ep, sum, 0}},
        {.op_type = FI_OP_FETCH_ATOMIC,
         .op.fetch_atomic = &(struct fi_op_fetch_atomic){ep, sum, {&results[0], NULL, 1}, 0}},
        {.op_type = FI_OP_COMPARE_ATOMIC,
         .op.compare_atomic =
             &(struct fi_op_compare_atomic){ep, swap, {&results[1], NULL, 1}, {&compared, NULL, 1}, 0}},
        {.op_type = FI_OP_CNTR_ADD, .op.cntr = &(struct fi_op_cntr){steps, 1}},
        {.op_type = FI_OP_CNTR_SET, .op.cntr = &(struct fi_op_cntr){end, 42}}};
    for (size_t i = COUNT(program); i-- > 0;) {
        bool receives = i < 2, counts = program[i].op_type >= FI_OP_CNTR_SET;
        program[i].triggering_cntr = steps;
        program[i].threshold = receives ? 1 : i - 1;
        program[i].completion_cntr = receives ? arrivals : counts ? NULL : steps;
        OK(control(node, FI_QUEUE_WORK, &program[i]));
    }
    // No buffer may have been read yet.
    CHECK(stays_pending(node, reported));
    buffer_fill(&out, rank);
    barrier(node);
    OK(fi_cntr_add(steps, 1));
    await_count(end, 42);
    await_count(steps, COUNT(program) - 2);
    await_count(arrivals, 2);
    finish_call(node, reported, FI_RMA | FI_WRITE, 0);
    barrier(node);

    // Only the write asked for the endpoint's completions.
    for (int kind = 0; kind < COUNTED_KINDS; kind++)
        CHECK_EQ(fi_cntr_read(node->counters[kind]), kind == WRITES);
    CHECK(fetched == 5 && swapped == 10);
    OK(memcmp(word.bytes, &five, sizeof five));
    buffer_check(&region.buffer, peer, MEDIUM);
    for (size_t i = 0; i < COUNT(in); i++) {
        buffer_check(&in[i], i < 2 ? 1 - rank : rank, MEDIUM);
        buffer_free(&in[i]);
    }
    buffer_free(&out);
    region_close(region);
    region_close(word);
    OK(fi_close(&steps->fid));
    OK(fi_close(&arrivals->fid));
    OK(fi_close(&end->fid));
    node_leave(node);
}

// Each piece of work adds a bit of its own to a total.
SCENARIO(deferred_work_is_cancelled_flushed_and_fails, .ranks = 1, .path = "self",
         .warns = "^rsfab: .* takes no completion counter") {
    enum { PIECES = 6 };
    struct node *node = JOIN(.with_caps = FI_TRIGGER);
    struct fid_cntr *gates[] = {counter_open(node), counter_open(node)}, *total = counter_open(node);
    struct fi_op_cntr additions[PIECES];
    struct fi_deferred_work work[PIECES];
    for (size_t i = 0; i < PIECES; i++) {
        additions[i] = (struct fi_op_cntr){total, 1 << i};
        work[i] = (struct fi_deferred_work){.threshold = i < 4 ? 2 : 3,
                                            .triggering_cntr = gates[i % 2],
                                            .op_type = FI_OP_CNTR_ADD,
                                            .op.cntr = &additions[i]};
        OK(control(node, FI_QUEUE_WORK, &work[i]));
    }
    OK(control(node, FI_CANCEL_WORK, &work[0]));
    CHECK_EQ(control(node, FI_CANCEL_WORK, &work[0]), -FI_ENOENT);
    OK(control(node, FI_FLUSH_WORK, &work[1]));
    // A failure counts towards the threshold.
    for (size_t i = 0; i < COUNT(gates); i++) {
        OK(fi_cntr_add(gates[i], 1));
        OK(fi_cntr_adderr(gates[i], 1));
    }
    await_count(total, 1 << 2);
    CHECK_EQ(control(node, FI_CANCEL_WORK, &work[2]), -FI_ENOENT);
    OK(control(node, FI_FLUSH_WORK, NULL));
    OK(fi_cntr_add(gates[0], 10));
    progress(node);
    CHECK_EQ(fi_cntr_read(total), 1 << 2);

    work[0].completion_cntr = total;
    CHECK_EQ(control(node, FI_QUEUE_WORK, &work[0]), -FI_EINVAL);

    struct transfer *call = new_call();
    struct iovec bytes = {additions, sizeof additions};
    struct fi_rma_iov nowhere = {0, sizeof additions, KEY};
    work[0].op_type = FI_OP_WRITE;
    work[0].op.rma = &(struct fi_op_rma){node->ep, {&bytes, NULL, 1, 0, &nowhere, 1, call, 0}, 0};
    OK(control(node, FI_QUEUE_WORK, &work[0]));
    finish_call(node, call, FI_RMA | FI_WRITE, FI_ENOKEY);
    CHECK_EQ(fi_cntr_readerr(total), 1);
    CHECK_EQ(fi_cntr_read(total), 1 << 2);
    OK(fi_close(&gates[0]->fid));
    OK(fi_close(&gates[1]->fid));
    OK(fi_close(&total->fid));
    node_leave(node);
}

SCENARIO(a_deferred_receive_is_cancelled_by_its_own_context_alone, .ranks = 1, .path = "none") {
    struct node *node = JOIN(.with_caps = FI_TRIGGER);
    struct fid_cntr *gate = counter_open(node);
    struct transfer *call = new_call();
    struct fi_deferred_work work = {
        .triggering_cntr = gate,
        .op_type = FI_OP_RECV,
        .op.msg = &(struct fi_op_msg){node->ep, {.addr = FI_ADDR_UNSPEC, .context = call}, FI_COMPLETION}};
    OK(control(node, FI_QUEUE_WORK, &work));
    OK(fi_cancel(&node->ep->fid, NULL));
    CHECK(stays_pending(node, call));
    OK(fi_cancel(&node->ep->fid, call));
    finish_call(node, call, FI_MSG | FI_RECV, FI_ECANCELED);
    OK(fi_close(&gate->fid));
    node_leave(node);
}
