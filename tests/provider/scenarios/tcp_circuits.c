// Bulk data that goes by TCP in place of UDP, and what becomes of it when TCP fails. Most scenarios insist on
// TCP, since a busy machine may make it the slower way.
#include <errno.h>

#include "../harness/scenario.h"

#define INSISTING .setting = "FI_RSFAB_TCP=always"
#define TCP "meta l4proto tcp"

enum { ROUNDS = 6, MOST_CIRCUITS = 16, SECONDS_TO_SHIFT = 20 };
static const size_t long_size = 3 * MIB + 17;

// For a stream's events: returns once nearly all that leaves goes by TCP, or next to nothing does.
static void await_tcp(bool is_wanted) {
    for (double started = now();;) {
        size_t before = departures_of("by_tcp").bytes;
        await_streamed(16 * MIB);
        size_t bytes = departures_of("by_tcp").bytes - before;
        if (is_wanted ? bytes > 14 * MIB : bytes < MIB)
            return;
        if (now() - started > SECONDS_TO_SHIFT)
            fail("TCP still carries %zu bytes of 16 MiB", bytes);
    }
}

static void stream_with(enum direction direction, void (*events)(void)) {
    // Without its offloads TCP is far slower than UDP.
    configure_host("ip link set eth0 gso_max_segs 1024");
    count_departures("by_tcp", TCP);
    STREAM(direction, .events = events, .longest_gap = SECONDS_TO_MOVE);
}

static void await_circuit(void) {
    await_tcp(true);
}

SCENARIO(are_taken_unasked_on_a_clear_link, ON_TWO_HOSTS, .greedy = true, .needs_real_speed = true) {
    stream_with(ONE_WAY, await_circuit);
}

static void exchange_long_messages(struct node *node, int other) {
    for (uint64_t round = 0; round < ROUNDS; round++) {
        struct transfer *out = POST(node, SEND, .peer = other, .seed = round, .size = long_size);
        RUN(node, RECEIVE, .peer = other, .seed = round, .size = long_size);
        finish(node, out);
        // The peer accepts a connection a moment after it is asked to.
        progress_for(node, 0.02);
    }
}

SCENARIO(carry_every_kind_of_transfer, ON_TWO_HOSTS, INSISTING) {
    struct node *node = JOIN();
    struct region region = region_open(node, long_size, FI_REMOTE_READ | FI_REMOTE_WRITE, 0);
    exchange_long_messages(node, 1 - rank);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        for (enum verb verb = WRITE; verb <= READ; verb++)
            RUN(node, verb, .peer = 1 - rank, .seed = round, .size = long_size);
        converse(node, 1 - rank);
    }
    barrier(node);
    region_close(region);
    const char *stats = node_leave_with_stats(node);
    CHECK(stat_of(stats, "udp", "tcp_sent_bytes") > ROUNDS * long_size);
    CHECK(stat_of(stats, "udp", "tcp_received_bytes") > ROUNDS * long_size);
}

// Nothing is written in place beyond a receive's end, or for a message that has no receive yet.
SCENARIO(carry_messages_that_have_no_place, ON_TWO_HOSTS, INSISTING) {
    struct node *node = JOIN();
    exchange_long_messages(node, 1 - rank);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        struct op op = {SEND, .peer = 1 - rank, .seed = round, .size = 200 * KIB};
        struct transfer *early = post(node, op);
        catch_up(node, 0, 1);
        catch_up(node, 1, 0);
        op.verb = RECEIVE;
        finish(node, post(node, op));
        finish(node, early);
        struct transfer *cut = POST(node, RECEIVE, .peer = 1 - rank, .size = 200 * KIB, .slack = -70001);
        barrier(node);
        RUN(node, SEND, .peer = 1 - rank, .size = 200 * KIB);
        finish(node, cut);
    }
    CHECK(stat_of(node_leave_with_stats(node), "udp", "tcp_received_bytes") > 0);
}

static void exchange_without_tcp(void) {
    struct node *node = JOIN();
    exchange_long_messages(node, 1 - rank);
    const char *stats = node_leave_with_stats(node);
    CHECK_EQ(stat_of(stats, "udp", "tcp_sent_bytes") + stat_of(stats, "udp", "tcp_received_bytes"), 0);
}

SCENARIO(can_be_forbidden_by_one_side, ON_TWO_HOSTS) {
    OK(setenv("FI_RSFAB_TCP", rank == 0 ? "always" : "no", true));
    exchange_without_tcp();
}

SCENARIO(are_done_without_where_a_firewall_drops_tcp, ON_TWO_HOSTS, INSISTING) {
    filter_arrivals(TCP, "drop");
    exchange_without_tcp();
    CHECK(filtered_packets() > 0);
}

SCENARIO(are_done_without_where_a_sandbox_refuses_them, ON_TWO_HOSTS, INSISTING) {
    deny_system_call(SYS_accept4, EPERM);
    exchange_without_tcp();
}

static const char *action;

static void block_tcp_for_a_while(void) {
    await_tcp(true);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            filter_arrivals(TCP, action);
    await_tcp(false);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            remove_filters();
    await_tcp(true);
}

SCENARIO(give_way_to_udp_when_they_stall, ON_TWO_HOSTS, INSISTING, .heavy = true) {
    action = "drop";
    stream_with(TWO_WAY, block_tcp_for_a_while);
}

SCENARIO(give_way_to_udp_when_they_are_reset, ON_TWO_HOSTS, INSISTING, .heavy = true) {
    action = "reject with tcp reset";
    stream_with(TWO_WAY, block_tcp_for_a_while);
}

static void lose_some_tcp(void) {
    await_tcp(true);
    ON_HOST (1)
        filter_arrivals(TCP " numgen random mod 100 < 5", "drop");
    await_tcp(false);
}

SCENARIO(give_way_to_udp_under_loss, ON_TWO_HOSTS, .greedy = true, .needs_real_speed = true) {
    stream_with(ONE_WAY, lose_some_tcp);
}

SCENARIO(are_closed_when_idle, ON_TWO_HOSTS, INSISTING) {
    struct node *node = join_and_greet((struct options){0});
    progress_for(node, 1);
    size_t descriptors = open_descriptors();
    exchange_long_messages(node, 1 - rank);
    for (double started = now(); open_descriptors() > descriptors; progress_for(node, 0.1))
        CHECK(now() - started < SECONDS_TO_SHIFT);
    exchange_long_messages(node, 1 - rank);
    CHECK(stat_of(node_leave_with_stats(node), "udp", "tcp_sent_bytes") > 0);
}

SCENARIO(are_limited_in_number, .ranks = MOST_CIRCUITS + 4, .ranks_per_host = MOST_CIRCUITS + 3,
         .placement = OWN_HOSTS, INSISTING, .greedy = true) {
    int hub = ranks - 1;
    struct node *node = JOIN();
    if (rank == hub)
        progress_for(node, 0.2);
    size_t descriptors = open_descriptors(), most = 0;
    for (uint64_t round = 0; round < ROUNDS; round++)
        for (int spoke = 0; spoke < hub; spoke++) {
            if (rank == hub || rank == spoke) {
                struct op op = {rank == hub ? SEND : RECEIVE, .peer = hub + spoke - rank, .size = MIB / 2};
                finish(node, post(node, op));
                op.verb = rank == hub ? RECEIVE : SEND;
                finish(node, post(node, op));
            }
            size_t count = open_descriptors();
            most = count > most ? count : most;
        }
    node_leave(node);
    // The others are an epoll set, the watch on the interfaces, a knock and the side ports.
    CHECK(rank != hub || (most > descriptors + MOST_CIRCUITS && most <= descriptors + 2 * MOST_CIRCUITS + 6));
}

SCENARIO(do_not_hide_a_death, ON_TWO_HOSTS, INSISTING, .may_warn = PEER_DIED) {
    struct node *node = JOIN();
    exchange_long_messages(node, 1 - rank);
    barrier(node);
    if (rank == 1) {
        die_after(0.05);
        for (;;)
            RUN(node, SEND, .peer = 0, .size = long_size);
    }
    struct transfer *in;
    for (;; finish(node, in)) {
        in = POST(node, RECEIVE, .peer = 1, .size = long_size);
        if (await(node, in)->cq.err != 0)
            break;
    }
    finish_with_lost_peer(node, in, FI_ECONNRESET);
    node_leave(node);
}
