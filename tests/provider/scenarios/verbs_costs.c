// What a message asks of the adapter. docs/verbs.md has the table that these bounds guard.
#include "../harness/scenario.h"

enum { DATAGRAM_HEADER = 44, RECORD_HEADER = 4, MESSAGE_HEADER = 16 };

static const char *stats;

static size_t cost(const char *field) {
    return stat_of(stats, "verbs", field);
}

static void play_ping_pong(size_t size, size_t rounds) {
    struct node *node = JOIN();
    for (size_t turn = 0; turn < 2 * rounds; turn++)
        RUN(node, (int)turn % 2 == rank ? SEND : RECEIVE, .peer = 1 - rank, .seed = turn, .size = size);
    stats = node_leave_with_stats(node);
    note("%s", strstr(stats, "path=verbs"));
}

// Emulation is so slow that the timers for acknowledgements and probes fire, so those are counted apart.
SCENARIO(a_tiny_message_is_one_inline_post, ON_VERBS) {
    enum { ROUNDS = 500, GREETINGS = 40 * 180 };
    play_ping_pong(TINY, ROUNDS);
    size_t requests = cost("work_requests"), resent = cost("resent_packets");
    size_t carried = cost("datagram_bytes") - requests * DATAGRAM_HEADER;
    size_t needed = (ROUNDS + resent) * (RECORD_HEADER + MESSAGE_HEADER + TINY);
    CHECK(carried >= needed && carried < needed + GREETINGS);
    CHECK_EQ(cost("inline_requests"), requests);
    CHECK_EQ(cost("send_posts"), requests);
    CHECK_EQ(cost("signalled_requests"), requests / 64);
    CHECK(cost("receive_posts") < 16 + 2 * requests / 16 + ROUNDS);
    CHECK_EQ(cost("registrations"), 2);
}

SCENARIO(a_large_message_is_never_copied, ON_VERBS) {
    enum { ROUNDS = 8, WINDOWS = 3 };
    play_ping_pong(MIB, ROUNDS);
    CHECK_EQ(cost("rdma_sent_bytes"), ROUNDS * MIB);
    CHECK_EQ(cost("rdma_received_bytes"), ROUNDS * MIB);
    CHECK_EQ(cost("sent_bytes"), ROUNDS * MIB);
    CHECK_EQ(cost("registrations"), 2 + 2 * ROUNDS * WINDOWS);
    CHECK_EQ(cost("connections"), 1);
}

// Two pools of datagrams, and 8 MiB each way for each RC queue pair.
SCENARIO(pinned_memory_is_bounded, ON_VERBS) {
    struct node *node = JOIN();
    struct transfer *transfers[2];
    for (size_t i = 0; i < COUNT(transfers); i++)
        transfers[i] = POST(node, i % 2 ? SEND : RECEIVE, .peer = 1 - rank, .size = 24 * MIB);
    for (size_t i = 0; i < COUNT(transfers); i++)
        finish(node, transfers[i]);
    size_t pinned = proc_number("/proc/self/status", "VmPin", 10) * KIB;
    stats = node_leave_with_stats(node);
    CHECK(pinned > 0 && pinned < 6 * MIB);
    CHECK(cost("peak_pinned_bytes") <= pinned + 18 * MIB);
    CHECK_EQ(cost("rdma_sent_bytes"), 24 * MIB);
    CHECK_EQ(proc_number("/proc/self/status", "VmPin", 10), 0);
}
