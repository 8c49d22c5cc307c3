// Short messages: by RC for busy peers, and otherwise by UD.
#include "../harness/scenario.h"

// Intel's adapters have no shared receive queues, and so no circuits.
#define WITH_CIRCUITS .placement = STANDIN, .profiles = "mlx5,roce,hfi1"

static void play_ping_pong(struct node *node, int other, size_t size, size_t rounds) {
    for (size_t turn = 0; turn < 2 * rounds; turn++)
        RUN(node, (turn % 2 == 0) == (rank < other) ? SEND : RECEIVE, .peer = other, .seed = turn,
            .size = size);
}

// Rank 0 and `other` play until all the messages of a game go by RC. The rest only wait.
static void await_circuit(struct node *node, int other) {
    enum { ROUNDS = 64 };
    bool is_so = false;
    WHILE_WAITING (!all_agree(node, is_so)) {
        size_t before = TOTAL(rank, rc_sends);
        if (rank == 0 || rank == other)
            play_ping_pong(node, other - rank, TINY, ROUNDS);
        is_so = (rank != 0 && rank != other) || TOTAL(rank, rc_sends) >= before + ROUNDS;
    }
}

SCENARIO(a_quiet_peer_gets_no_circuit, ON_STANDIN, .profiles = "mlx5") {
    struct node *node = JOIN();
    play_ping_pong(node, 1 - rank, TINY, 20);
    CHECK_EQ(TOTAL(rank, total_rc_qps), 0);
    node_leave(node);
}

SCENARIO(a_tiny_message_is_inline_on_a_circuit, ON_STANDIN, .profiles = "bnxt_re") {
    struct node *node = JOIN();
    await_circuit(node, 1);
    CHECK_EQ(TOTAL(rank, rc_inline_sends), TOTAL(rank, rc_sends));
    node_leave(node);
}

// The only copies are the one for resends and the one to the receive.
static void check_nothing_is_staged(struct node *node, size_t size, size_t rounds) {
    play_ping_pong(node, 1 - rank, size, rounds);
    CHECK(stat_of(node_leave_with_stats(node), "verbs", "staged_bytes") < size * rounds / 8);
}

SCENARIO(a_circuit_takes_long_datagrams_in_place, .ranks = 2, .placement = STANDIN, .profiles = "roce") {
    enum { ROUNDS = 200 };
    struct node *node = JOIN();
    await_circuit(node, 1);
    struct standin_counts before = standin_counts(rank, 0);
    check_nothing_is_staged(node, 16 * KIB, ROUNDS);
    struct standin_counts after = standin_counts(rank, 0);
    CHECK(after.rc_bytes - before.rc_bytes > 16 * KIB * ROUNDS);
    // At the port's own MTU they would be 17 for each message. Acknowledgements and probes come to a few.
    CHECK(after.rc_sends - before.rc_sends < 10 * (size_t)ROUNDS);
}

SCENARIO(ud_sends_in_place_too, ON_STANDIN, .profiles = "irdma") {
    check_nothing_is_staged(JOIN(), 16 * KIB, 200);
    CHECK_EQ(TOTAL(rank, total_rc_qps), 0);
}

SCENARIO(the_least_used_circuit_makes_way, .ranks = 4, WITH_CIRCUITS, .setting = "FI_RSFAB_RC_LIMIT=2") {
    struct node *node = JOIN();
    for (int other = 1; other < ranks; other++)
        await_circuit(node, other);
    // The first peer has lost its circuit, and can have one again.
    await_circuit(node, 1);
    WHILE_WAITING (TOTAL(rank, live_rc_qps) > 2)
        progress(node);
    CHECK(rank != 0 || TOTAL(0, total_rc_qps) >= 4);
    node_leave(node);
}

// The peer still answers hellos, which go by UD.
SCENARIO(a_circuit_that_swallows_datagrams_is_ended, ON_STANDIN, .profiles = "mlx5") {
    struct node *node = JOIN();
    await_circuit(node, 1);
    if (rank == 0)
        standin_set(device_of(0, 0), STANDIN_RC_IGNORED, true);
    play_ping_pong(node, 1 - rank, MEDIUM, 4);
    if (rank == 0)
        standin_set(device_of(0, 0), STANDIN_RC_IGNORED, false);
    await_circuit(node, 1);
    node_leave(node);
}

// Connecting a queue pair would block the application for as long as the kernel looks for the neighbour.
SCENARIO(a_circuit_waits_for_its_route, ON_STANDIN, .profiles = "roce") {
    struct node *node = JOIN();
    play_ping_pong(node, 1 - rank, TINY, 2);
    if (rank == 1)
        standin_set(device_of(1, 0), STANDIN_ROUTES_FAIL, true);
    bool has_offered = false;
    WHILE_WAITING (!all_agree(node, has_offered)) {
        for (size_t i = 0; i < 16; i++)
            RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = i, .size = MEDIUM);
        has_offered = TOTAL(0, total_rc_qps) > 0;
    }
    catch_up(node, 0, 1);
    if (rank == 1) {
        CHECK_EQ(TOTAL(1, total_rc_qps), 0);
        standin_set(device_of(1, 0), STANDIN_ROUTES_FAIL, false);
    }
    await_circuit(node, 1);
    node_leave(node);
}

// Each send is followed by a poll, so none shares a datagram while its grant allows more.
SCENARIO(tiny_messages_do_not_overrun_a_stopped_receiver, ON_STANDIN, .profiles = "mlx5",
         .setting = "FI_RSFAB_RC_LIMIT=0") {
    enum { MESSAGES = 2000 };
    struct node *node = join_and_greet((struct options){0});
    barrier(node);
    if (rank == 0) {
        stop_rank(1);
        for (size_t i = 0; i < MESSAGES; i++) {
            RUN(node, SEND, .peer = 1, .seed = i, .size = TINY);
            progress(node);
        }
        resume_rank(1);
    }
    barrier(node);
    for (size_t i = 0; rank == 1 && i < MESSAGES; i++)
        RUN(node, RECEIVE, .peer = 0, .seed = i, .size = TINY);
    CHECK_EQ(TOTAL(rank, ud_drops), 0);
    node_leave(node);
}
