// When an operation may be reported complete, and fences.
#include "../harness/scenario.h"

enum { KEY = 9 };

// In these scenarios rank 1 is the target, and rank 0 stops it: a live process may progress without polling.
static struct node *join_and_connect(struct options options) {
    struct node *node = node_join(options);
    converse(node, 1 - rank);
    barrier(node);
    return node;
}

static void send_to_stopped_peer(struct node *node, struct op op, bool completes) {
    note("%zu bytes, flags %#lx", op.size, op.flags);
    op.peer = 1 - rank;
    if (rank == 0) {
        stop_rank(1);
        struct transfer *out = post(node, op);
        if (completes)
            finish(node, out);
        else
            CHECK(stays_pending(node, out));
        resume_rank(1);
        if (!completes)
            finish(node, out);
    } else {
        RUN(node, RECEIVE, .peer = 0, .size = op.size);
    }
    barrier(node);
}

SCENARIO(short_sends_need_no_receiver_by_default, .ranks = 2) {
    struct node *node = join_and_connect((struct options){0});
    send_to_stopped_peer(node, (struct op){.size = TINY}, true);
    send_to_stopped_peer(node, (struct op){.size = SMALL, .flags = FI_INJECT_COMPLETE}, true);
    node_leave(node);
}

SCENARIO(delivery_waits_for_the_receiver, .ranks = 2) {
    struct node *node = join_and_connect((struct options){0});
    for (size_t i = 0; i < PROTOCOLS; i++)
        send_to_stopped_peer(node, (struct op){.size = protocol_sizes[i], .flags = FI_DELIVERY_COMPLETE},
                             false);
    send_to_stopped_peer(node, (struct op){.size = TINY, .flags = FI_INJECT | FI_DELIVERY_COMPLETE}, false);
    node_leave(node);
}

SCENARIO(delivery_can_be_the_default, .ranks = 2) {
    struct node *node = join_and_connect((struct options){.tx_op_flags = FI_DELIVERY_COMPLETE});
    send_to_stopped_peer(node, (struct op){.size = TINY}, false);
    send_to_stopped_peer(node, (struct op){.size = SMALL, .form = VECTOR}, false);
    node_leave(node);
}

// MPICH's small sends would deadlock if delivery meant a match.
SCENARIO(delivery_needs_no_posted_receive, .ranks = 2) {
    struct node *node = JOIN();
    for (size_t i = 0; protocol_sizes[i] != LARGE; i++) {
        RUN(node, SEND, .peer = 1 - rank, .size = protocol_sizes[i], .flags = FI_DELIVERY_COMPLETE);
        barrier(node);
        RUN(node, RECEIVE, .peer = 1 - rank, .size = protocol_sizes[i]);
    }
    node_leave(node);
}

// What is reported transmitted no longer depends on the sender.
SCENARIO(transmitted_messages_outlive_their_sender, .ranks = 2, .may_warn = PEER_DIED) {
    struct node *node = JOIN();
    struct transfer *in[PROTOCOLS];
    for (size_t i = 0; i < PROTOCOLS; i++)
        if (rank == 0)
            in[i] = POST(node, RECEIVE, .peer = 1, .size = protocol_sizes[i]);
        else
            RUN(node, SEND, .peer = 0, .size = protocol_sizes[i], .flags = FI_TRANSMIT_COMPLETE);
    if (rank != 0)
        _exit(EXIT_SUCCESS);
    for (size_t i = 0; i < PROTOCOLS; i++)
        finish(node, in[i]);
    node_close(node);
}

SCENARIO(match_waits_for_a_receive, .ranks = 2) {
    struct node *node = JOIN();
    for (size_t i = 0; i < 2 * PROTOCOLS; i++) {
        struct op op = {SEND, .untagged = i % 2, .peer = 1, .size = protocol_sizes[i / 2],
                        .flags = FI_MATCH_COMPLETE};
        struct op receive = {RECEIVE, .untagged = op.untagged, .peer = 0, .size = op.size};
        struct transfer *out = rank == 0 ? post(node, op) : NULL;
        catch_up(node, 0, 1);
        catch_up(node, 1, 0);
        CHECK(!out || stays_pending(node, out));
        barrier(node);
        finish(node, out ? out : post(node, receive));
        exchange(node, op, receive, POSTED_FIRST);
    }
    node_leave(node);
}

SCENARIO(delivered_writes_are_in_memory, .ranks = 2) {
    struct node *node = join_and_connect((struct options){0});
    struct region region = region_open(node, LARGE, FI_REMOTE_WRITE, KEY);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {WRITE,      .peer = 1,
                        .seed = i,  .size = protocol_sizes[i],
                        .key = KEY, .flags = FI_DELIVERY_COMPLETE};
        barrier(node);
        if (rank == 0) {
            stop_rank(1);
            struct transfer *out = post(node, op);
            CHECK(stays_pending(node, out));
            resume_rank(1);
            finish(node, out);
            give_turn(1);
        } else {
            await_turn(node);
            buffer_check(&region.buffer, payload_seed(op), op.size);
        }
    }
    region_close(region);
    node_leave(node);
}

// Without the fence, the short operation would overtake the long write.
SCENARIO(fence_orders_after_long_writes, .ranks = 2) {
    struct node *node = JOIN();
    struct region region = region_open(node, 4 * MIB, FI_REMOTE_WRITE | FI_REMOTE_READ, KEY);
    for (uint64_t round = 0; round < 10; round++) {
        struct op op = {WRITE, .peer = 1, .seed = round, .size = 4 * MIB, .key = KEY};
        barrier(node);
        if (rank == 0) {
            struct transfer *out = post(node, op);
            if (round % 2)
                RUN(node, READ, .peer = 1, .seed = round, .size = op.size, .key = KEY, .flags = FI_FENCE);
            RUN(node, SEND, .peer = 1, .size = TINY, .flags = FI_FENCE);
            finish(node, out);
        } else {
            RUN(node, RECEIVE, .peer = 0, .size = TINY);
            buffer_check(&region.buffer, payload_seed(op), op.size);
        }
    }
    region_close(region);
    node_leave(node);
}

SCENARIO(fence_holds_back_what_follows, .ranks = 2) {
    struct node *node = join_and_connect((struct options){0});
    struct transfer *transfers[3];
    if (rank == 0)
        stop_rank(1);
    for (size_t i = 0; i < COUNT(transfers); i++) {
        uint64_t flags = rank == 1 ? 0 : i == 0 ? FI_DELIVERY_COMPLETE : i == 1 ? FI_FENCE : 0;
        transfers[i] =
            POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = i, .size = TINY, .flags = flags);
        CHECK(rank == 1 || stays_pending(node, transfers[i]));
    }
    if (rank == 0)
        resume_rank(1);
    for (size_t i = 0; i < COUNT(transfers); i++)
        finish(node, transfers[i]);
    node_leave(node);
}
