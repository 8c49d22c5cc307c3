// Counters, by themselves and bound to an endpoint.
#include "../harness/scenario.h"

SCENARIO(arithmetic_and_waiting, .ranks = 1, .path = "none") {
    struct node *node = OPEN(.counters = true);
    struct fid_cntr *counter = node->counters[SENDS];
    CHECK_EQ(fi_cntr_read(counter), 0);
    OK(fi_cntr_set(counter, 1ULL << 40));
    OK(fi_cntr_add(counter, 2));
    CHECK_EQ(fi_cntr_read(counter), (1ULL << 40) + 2);
    OK(fi_cntr_wait(counter, (1ULL << 40) + 2, 0));
    CHECK_EQ(fi_cntr_wait(counter, (1ULL << 40) + 3, 0), -FI_ETIMEDOUT);

    CHECK_EQ(fi_cntr_readerr(counter), 0);
    OK(fi_cntr_seterr(counter, 5));
    OK(fi_cntr_adderr(counter, 2));
    CHECK_EQ(fi_cntr_readerr(counter), 7);
    CHECK_EQ(fi_cntr_read(counter), (1ULL << 40) + 2);
    node_close(node);
}

SCENARIO(each_operation_counts_once, .ranks = 2) {
    struct node *node = JOIN(.counters = true);
    struct region region = region_open(node, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, 0);
    barrier(node);
    uint64_t expected[COUNTED_KINDS] = {0};
    for (size_t i = 0; i <= PROTOCOLS; i++) {
        bool inject = i == PROTOCOLS;
        struct op op = {.peer = 1 - rank, .tag = i, .size = inject ? SMALL : protocol_sizes[i]};
        struct transfer *transfers[COUNTED_KINDS];
        for (enum verb verb = SEND; verb <= READ; verb++) {
            note("verb %d, %zu bytes", verb, op.size);
            op.verb = verb;
            op.form = inject && (verb == SEND || verb == WRITE) ? INJECT : PLAIN;
            transfers[verb] = post(node, op);
            expected[verb]++;
            // A long send needs the peer's receive, and a read must see the write.
            if (verb == RECEIVE)
                await_count(node->counters[SENDS], expected[SENDS]);
            if (verb != SEND)
                await_count(node->counters[verb], expected[verb]);
        }
        for (int kind = 0; kind < COUNTED_KINDS; kind++)
            finish(node, transfers[kind]);
    }
    barrier(node);
    for (int kind = 0; kind < COUNTED_KINDS; kind++) {
        CHECK_EQ(fi_cntr_read(node->counters[kind]), expected[kind]);
        CHECK_EQ(fi_cntr_readerr(node->counters[kind]), 0);
    }
    region_close(region);
    node_leave(node);
}

SCENARIO(a_failure_counts_as_an_error_and_ends_a_wait, .ranks = 2) {
    struct node *node = JOIN(.counters = true);
    if (rank == 0) {
        await_turn(node);
        sleep_for(0.2);
        RUN(node, SEND, .peer = 1, .size = SMALL);
    } else {
        struct transfer *in = POST(node, RECEIVE, .peer = 0, .size = SMALL, .slack = -1);
        give_turn(0);
        CHECK_EQ(fi_cntr_wait(node->counters[RECEIVES], 1, 20000), -FI_EAVAIL);
        CHECK_EQ(fi_cntr_readerr(node->counters[RECEIVES]), 1);
        CHECK_EQ(fi_cntr_read(node->counters[RECEIVES]), 0);
        finish(node, in);
    }
    node_leave(node);
}
