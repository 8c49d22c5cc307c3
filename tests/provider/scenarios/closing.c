// Closing an endpoint with work outstanding.
#include <sys/mman.h>

#include "../harness/scenario.h"

static void run_numbered(struct node *node, enum verb verb, size_t count) {
    for (size_t i = 0; i < count; i++)
        RUN(node, verb, .form = verb == SEND && i % 8 ? INJECT : PLAIN, .peer = 1 - rank, .seed = i,
            .size = mix(i) % (INJECT_SIZE + 1));
}

// This is the first contact too, and the receiver does not even poll until the sender has gone.
SCENARIO(one_inject_then_close, .ranks = 2) {
    struct node *node = JOIN();
    if (rank == 1)
        await_end(NULL, 0);
    RUN(node, rank == 0 ? SEND : RECEIVE, .form = rank == 0 ? INJECT : PLAIN, .peer = 1 - rank, .size = TINY);
    node_close(node);
}

SCENARIO(many_injects_then_close, .ranks = 2, .lossy = true) {
    struct node *node = JOIN();
    if (rank == 1)
        await_end(node, 0);
    run_numbered(node, rank == 0 ? SEND : RECEIVE, 2000);
    node_close(node);
}

SCENARIO(a_closed_peer_fails_what_needs_it, .ranks = 2, .may_warn = PEER_CLOSED) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    if (rank == 0) {
        struct transfer *unmatched = POST(node, SEND, .peer = 1, .size = LARGE);
        catch_up(node, 0, 1);
        finish_with_lost_peer(node, unmatched, FI_ESHUTDOWN);
        finish_with_lost_peer(node, POST(node, SEND, .peer = 1, .size = TINY), FI_ESHUTDOWN);
        finish_with_lost_peer(node, POST(node, READ, .peer = 1, .size = TINY), FI_ESHUTDOWN);
    } else {
        catch_up(node, 0, 1);
    }
    node_close(node);
}

SCENARIO(a_reopened_endpoint_is_a_new_peer, .ranks = 2) {
    struct node *node = OPEN();
    for (int round = 0; round < 20; round++) {
        struct node *current = rank == 0 ? node : OPEN();
        publish_name(current, rank);
        barrier(node);
        converse(current, insert_name(current, 1 - rank));
        barrier(current);
        if (current != node)
            node_close(current);
    }
    node_leave(node);
}

// Rank 1 closes in mid-transfer and locks its buffer away, so that any later access is a crash.
static void close_under_way(enum verb verb) {
    const size_t size = 64 * MIB;
    struct node *node = JOIN();
    struct op op = {verb == SEND ? RECEIVE : SEND, .peer = 1, .size = size};
    if (rank == 0) {
        struct transfer *transfer = post(node, op);
        catch_up(node, 0, 1);
        if (await(node, transfer)->cq.err)
            finish_with_lost_peer(node, transfer, FI_ESHUTDOWN);
        else
            finish(node, transfer);
    } else {
        void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(bytes != MAP_FAILED);
        pattern_fill(bytes, size, payload_seed(op), 0);
        catch_up(node, 0, 1);
        OK(verb == SEND ? fi_tsend(node->ep, bytes, size, NULL, 0, 0, NULL)
                        : fi_trecv(node->ep, bytes, size, NULL, 0, 0, 0, NULL));
        progress_for(node, 0.001);
        OK(fi_close(&node->ep->fid));
        node->ep = NULL;
        OK(mprotect(bytes, size, PROT_NONE));
        // The transfer may have won the race.
        collect(node);
        node->anonymous = 0;
    }
    node_leave(node);
}

SCENARIO(send_buffers_are_free_at_once, .ranks = 2, .may_warn = PEER_CLOSED) {
    close_under_way(SEND);
}

SCENARIO(receive_buffers_are_free_at_once, .ranks = 2, .may_warn = PEER_CLOSED) {
    close_under_way(RECEIVE);
}
