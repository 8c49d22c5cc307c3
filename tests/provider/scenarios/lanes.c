// The lanes that an endpoint lends its peers for bulk. Rank 0 is a server, and rank 1 its last client.
#include "../harness/scenario.h"

enum { FIRST_SLEEPER = 2, LANES = 8 };

static bool is_in_pool;

static void look_for_payload(struct iovec pool, uint64_t seed) {
    uint8_t wanted[32];
    pattern_fill(wanted, sizeof wanted, seed, 0);
    is_in_pool |= memmem(pool.iov_base, pool.iov_len, wanted, sizeof wanted) != NULL;
}

// Sends rank 1 a long message, which must arrive either way.
static bool takes_a_lane(struct node *node) {
    static uint64_t seed = LANES;
    struct op op = {rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = ++seed, .size = LARGE};
    finish(node, post(node, op));
    is_in_pool = false;
    visit_segments("rsfab-pool", look_for_payload, payload_seed(op));
    return is_in_pool;
}

// Every lane goes to a peer that times out with a message in it. None may be reused while its peer could
// still wake and read it, and one must be once `end` has run.
static void lose_all_lanes(void (*end)(int other)) {
    struct node *node = JOIN();
    for (int other = 1; other < ranks; other++)
        if (rank == 0 || rank == other)
            catch_up(node, 0, other);
    barrier(node);
    if (rank >= FIRST_SLEEPER) {
        stop_rank(rank);
        RUN(node, RECEIVE, .peer = 0, .size = MEDIUM);
    } else if (rank == 1) {
        takes_a_lane(node);
        takes_a_lane(node);
    } else {
        struct transfer *out[LANES];
        for (int i = 0; i < LANES; i++) {
            await_stop(node, FIRST_SLEEPER + i);
            out[i] = send_to_be_delivered(node, FIRST_SLEEPER + i, MEDIUM);
        }
        for (int i = 0; i < LANES; i++)
            finish_with_lost_peer(node, out[i], FI_ETIMEDOUT);
        CHECK(!takes_a_lane(node));
        for (int i = 0; i < LANES; i++)
            end(FIRST_SLEEPER + i);
        progress_for(node, 1);
        CHECK(takes_a_lane(node));
    }
    node_leave(node);
}

#define WITH_SLEEPERS                                                                                        \
    .ranks = FIRST_SLEEPER + LANES, .placement = ONE_HOST, .setting = "FI_RSFAB_PEER_TIMEOUT=2",             \
    .may_warn = PEER_TIMED_OUT

SCENARIO(come_back_when_a_silent_peer_dies, WITH_SLEEPERS) {
    lose_all_lanes(kill_rank);
}

SCENARIO(come_back_when_a_silent_peer_wakes, WITH_SLEEPERS) {
    lose_all_lanes(resume_rank);
}
