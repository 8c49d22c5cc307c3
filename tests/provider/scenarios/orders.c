// The orders of RMA that an endpoint keeps on request. Rank 1 works on the memory of rank 0.
#include "../harness/scenario.h"

enum { KEY = 5, ROUNDS = 3 };
#define DATA_ORDERS (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)

static const size_t sizes[] = {2 * MIB, TINY, MEDIUM, MIB, SMALL, LARGE};

// All are posted at once on the same bytes, so each read shows which write came last before it.
SCENARIO(reads_and_writes_take_effect_as_posted, .ranks = 2, .lossy = true) {
    struct node *node = join_and_greet((struct options){.orders = DATA_ORDERS});
    struct region region = region_open(node, sizes[0], FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    barrier(node);
    for (int round = 0; rank == 1 && round < ROUNDS; round++) {
        struct transfer *transfers[3 * COUNT(sizes)], **next = transfers;
        for (size_t i = 0; i < COUNT(sizes); i++) {
            uint64_t seed = round * COUNT(sizes) + i;
            *next++ = POST(node, WRITE, .seed = seed, .size = sizes[i], .key = KEY);
            *next++ = POST(node, READ, .seed = seed, .size = TINY, .key = KEY);
            *next++ = POST(node, READ, .seed = seed, .size = sizes[i], .key = KEY);
        }
        for (size_t i = 0; i < COUNT(transfers); i++)
            finish(node, transfers[i]);
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}

SCENARIO(a_send_tells_that_a_write_has_landed, .ranks = 2) {
    struct node *node = join_and_greet((struct options){.orders = FI_ORDER_SAW});
    struct region region = region_open(node, sizes[0], FI_REMOTE_WRITE, KEY);
    for (size_t i = 0; i < ROUNDS * COUNT(sizes); i++) {
        struct op write = {WRITE, .seed = i, .size = sizes[i % COUNT(sizes)], .key = KEY};
        barrier(node);
        if (rank == 1) {
            struct transfer *written = post(node, write);
            RUN(node, SEND, .form = INJECT, .size = TINY);
            finish(node, written);
        } else {
            RUN(node, RECEIVE, .peer = 1, .size = TINY);
            pattern_check(region.bytes, write.size, payload_seed(write), 0);
        }
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}
