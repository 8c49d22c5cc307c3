// RDMA connections come and go, and transfers go on. Rank 0 sends or initiates.
#include "../harness/scenario.h"

#define LIMIT_REACHED "^rsfab: all [0-9] RC queue pairs.*FI_RSFAB_RC_LIMIT"
// The session then has no other path to move to.
#define VERBS_ONLY "FI_RSFAB_PATHS=verbs"

enum { KEY = 7 };

static void send_to(struct node *node, int other, size_t size) {
    if (rank == 0 || rank == other)
        RUN(node, rank == 0 ? SEND : RECEIVE, .peer = other - rank, .size = size);
}

// Both ranks see the same count, since it rises only between the posting of a message and its completion.
static void send_until_one_is_read(struct node *node, int other) {
    WHILE_WAITING ((rank == 0 || rank == other) && TOTAL(other, reads) == 0) {
        send_to(node, other, LARGE);
        sleep_for(0.02);
    }
    barrier(node);
}

// The adapter stops the rank's RC queue pairs, and flushes their work.
static void stop_queue_pairs(int other) {
    standin_raise(device_of(other, STANDIN_EVERY), IBV_EVENT_QP_ACCESS_ERR, IBV_QPT_RC);
}

SCENARIO(an_idle_connection_makes_way_for_a_busy_peer, .ranks = 4, .placement = STANDIN,
         .setting = "FI_RSFAB_RC_LIMIT=2", .may_warn = LIMIT_REACHED) {
    struct node *node = JOIN();
    for (int other = 1; other <= 2; other++)
        send_to(node, other, LARGE);
    barrier(node);
    send_until_one_is_read(node, 3);
    const char *stats = node_leave_with_stats(node);
    CHECK_EQ(stat_of(stats, "verbs", "connections"), rank == 0 ? 3 : 1);
}

// Rank 0 sees nothing of the read, and evicts the connection. That must not be left to the watchdog.
SCENARIO(stuck_work_does_not_hold_up_a_peers_eviction, .ranks = 3, .placement = STANDIN,
         .setting = "FI_RSFAB_RC_LIMIT=1", .may_warn = LIMIT_REACHED) {
    enum { WATCHDOG_SECONDS = 10 };
    struct node *node = JOIN();
    send_until_one_is_read(node, 1);
    double start = now();
    standin_set(device_of(1, STANDIN_EVERY), STANDIN_RC_IGNORED, true);
    barrier(node);
    struct transfer *stuck =
        rank == 2 ? NULL : POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = LARGE);
    catch_up(node, 0, 1);
    barrier(node);
    standin_set(device_of(1, STANDIN_EVERY), STANDIN_RC_IGNORED, false);
    CHECK(!stuck || !stuck->done);
    send_until_one_is_read(node, 2);
    if (stuck)
        finish(node, stuck);
    CHECK(now() - start < WATCHDOG_SECONDS - 1);
    node_leave(node);
}

// A connection must have been idle for a second before it goes, which only a very busy machine brings about
// here.
SCENARIO(busy_connections_are_not_evicted, .ranks = 4, .placement = STANDIN, .setting = "FI_RSFAB_RC_LIMIT=1",
         .warns = LIMIT_REACHED) {
    enum { ROUNDS = 30 };
    struct node *node = JOIN();
    double start = now();
    for (int round = 0; round < ROUNDS; round++) {
        struct transfer *sends[4] = {0};
        for (int other = 1; rank == 0 && other < ranks; other++)
            sends[other] = POST(node, SEND, .peer = other, .size = LARGE);
        for (int other = 1; rank == 0 && other < ranks; other++)
            finish(node, sends[other]);
        if (rank > 0)
            RUN(node, RECEIVE, .peer = 0, .size = LARGE);
        sleep_for(0.04);
    }
    double seconds = now() - start;
    const char *stats = node_leave_with_stats(node);
    size_t connections = stat_of(stats, "verbs", "connections");
    CHECK(rank > 0 || (connections >= 1 && (double)connections <= 1 + seconds / 2));
}

SCENARIO(rdma_is_tried_again_after_a_failure, ON_STANDIN, .setting = VERBS_ONLY,
         .warns = RDMA_NOT_CONNECTED) {
    struct node *node = JOIN();
    catch_up(node, 0, 1);
    catch_up(node, 1, 0);
    barrier(node);
    if (rank == 1)
        standin_set(device_of(1, STANDIN_EVERY), STANDIN_ROUTES_FAIL, true);
    barrier(node);
    send_to(node, 1, LARGE);
    CHECK_EQ(TOTAL(1, reads), 0);
    barrier(node);
    standin_set(EVERY_DEVICE, STANDIN_ROUTES_FAIL, false);
    send_until_one_is_read(node, 1);
    node_leave(node);
}

// The sender is stopped once it has lent the first chunk, so the connection ends in mid-message.
SCENARIO(a_message_resumes_on_the_next_connection, ON_STANDIN) {
    const size_t size = 10 * MIB;
    struct node *node = join_and_greet((struct options){0});
    struct transfer *transfer =
        prepare((struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = size});
    if (rank == 0)
        start(node, transfer);
    catch_up(node, 0, 1);
    if (rank == 1) {
        size_t before = counters_of(node, FI_RSFAB_PATH_VERBS).received_bytes;
        stop_rank(0);
        start(node, transfer);
        WHILE_WAITING (counters_of(node, FI_RSFAB_PATH_VERBS).received_bytes - before < 4 * MIB)
            progress(node);
        stop_queue_pairs(1);
        resume_rank(0);
    }
    finish(node, transfer);
    const char *stats = node_leave_with_stats(node);
    CHECK_EQ(stat_of(stats, "verbs", "connections"), 2);
    CHECK(rank == 0 || stat_of(stats, "verbs", "rdma_received_bytes") == LARGE + size);
}

// Opens a region on every rank, and has rank 0 get the key of rank 1's.
static struct region open_and_learn_key(struct node *node) {
    struct region region = region_open(node, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    barrier(node);
    if (rank == 0)
        RUN(node, WRITE, .peer = 1, .key = KEY, .size = LARGE);
    barrier(node);
    return region;
}

SCENARIO(a_connection_outlasts_a_blackout, ON_STANDIN, .setting = VERBS_ONLY) {
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct region region = open_and_learn_key(node);
    if (rank == 0) {
        standin_set(device_of(1, STANDIN_EVERY), STANDIN_BLACKOUT, true);
        struct transfer *read = POST(node, READ, .peer = 1, .key = KEY, .size = LARGE);
        progress_for(node, 2);
        CHECK(stays_pending(node, read));
        standin_set(device_of(1, STANDIN_EVERY), STANDIN_BLACKOUT, false);
        finish(node, read);
    }
    barrier(node);
    region_close(region);
    CHECK_EQ(stat_of(node_leave_with_stats(node), "verbs", "connections"), 1);
}

// The target has nothing posted, and its adapter would answer no request. Rank 0 must hear of that before its
// retries end.
SCENARIO(a_target_ends_a_connection_that_its_adapter_has_stopped, ON_STANDIN) {
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct region region = open_and_learn_key(node);
    if (rank == 0) {
        stop_queue_pairs(1);
        RUN(node, READ, .peer = 1, .key = KEY, .size = LARGE);
    }
    barrier(node);
    region_close(region);
    CHECK_EQ(stat_of(node_leave_with_stats(node), "verbs", "connections"), 2);
}

// The first write lands, but rank 0 hears nothing of that. The second goes in frames, since it is an inject.
SCENARIO(a_repeated_write_undoes_no_later_one, ON_STANDIN) {
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct region region = open_and_learn_key(node);
    struct op first = {WRITE, .peer = 1, .key = KEY, .seed = 1, .size = LARGE};
    struct op second = {WRITE,     .peer = 1,     .key = KEY,
                        .seed = 2, .size = SMALL, .flags = FI_INJECT | FI_COMPLETION};
    if (rank == 0) {
        size_t written = TOTAL(0, written_bytes);
        standin_set(device_of(0, STANDIN_EVERY), STANDIN_ACKS_LOST, true);
        struct transfer *writes[2] = {post(node, first)};
        await_turn(node);
        writes[1] = post(node, second);
        progress_for(node, 0.2);
        stop_queue_pairs(0);
        standin_set(device_of(0, STANDIN_EVERY), STANDIN_ACKS_LOST, false);
        finish(node, writes[0]);
        finish(node, writes[1]);
        CHECK_EQ(TOTAL(0, written_bytes) - written, 2 * LARGE);
    } else {
        char last[TINY];
        pattern_fill(last, TINY, payload_seed(first), LARGE - TINY);
        WHILE_WAITING (memcmp(region.bytes + LARGE - TINY, last, TINY) != 0)
            progress(node);
        give_turn(0);
    }
    barrier(node);
    if (rank == 1) {
        pattern_check(region.bytes, SMALL, payload_seed(second), 0);
        pattern_check(region.bytes + SMALL, LARGE - SMALL, payload_seed(first), SMALL);
    }
    region_close(region);
    node_leave(node);
}

// Rank 0 closes a context while the peer's read is on its way. The buffer stays registered, and the read runs
// before the receiver hears anything. It must not take the buffer's next contents for the message.
SCENARIO(a_withdrawn_send_cannot_be_read, ON_STANDIN) {
    struct node *node = rank == 0 ? OPEN_BARE(.contexts = 2) : OPEN();
    struct node context = *node;
    if (rank == 0) {
        OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
        OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
        OK(fi_tx_context(node->ep, 1, NULL, &context.ep, NULL));
        OK(fi_ep_bind(context.ep, &node->cq->fid, FI_SEND));
        OK(fi_enable(context.ep));
        OK(fi_enable(node->ep));
    }
    node_meet(node);
    send_to(rank == 0 ? &context : node, 1, LARGE);
    size_t reads = TOTAL(1, reads);
    barrier(node);
    if (rank == 0) {
        standin_set(device_of(1, STANDIN_EVERY), STANDIN_PAUSED, true);
        struct transfer *send = POST(&context, SEND, .peer = 1, .size = LARGE);
        WHILE_WAITING (TOTAL(1, reads) == reads)
            progress(node);
        standin_set(device_of(0, STANDIN_EVERY), STANDIN_PAUSED, true);
        OK(fi_close(&context.ep->fid));
        buffer_blank(&send->buffer);
        standin_set(device_of(1, STANDIN_EVERY), STANDIN_PAUSED, false);
        progress_for(node, 0.2);
        standin_set(device_of(0, STANDIN_EVERY), STANDIN_PAUSED, false);
        barrier(node);
        release(send);
    } else {
        finish_with_error(node, POST(node, RECEIVE, .peer = 0, .size = LARGE), FI_ESHUTDOWN);
        barrier(node);
    }
    node_leave(node);
}
