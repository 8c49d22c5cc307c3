// ICMP says that a port is closed although rank 1 listens there. Linux does so now and then while other
// sockets connect, and so does a firewall while it reloads.
#include "../harness/scenario.h"

// This many seconds are more than any refusal needs to be believed.
#define LONG_AFTER 6

// Has this host refuse its next `count` datagrams, and say so each time.
static void refuse_next(int count) {
    char match[80];
    snprintf(match, sizeof match, "meta l4proto udp numgen inc mod 1000000000 < %d", count);
    configure_host("echo 0 > /proc/sys/net/ipv4/icmp_ratelimit");
    filter_arrivals(match, "reject");
}

static void converse_despite(struct node *node, int refusals) {
    if (rank == 1)
        refuse_next(refusals);
    barrier(node);
    converse(node, 1 - rank);
    CHECK(rank == 0 || filtered_packets() == (size_t)refusals);
}

SCENARIO(do_not_end_a_first_contact, ON_TWO_HOSTS) {
    struct node *node = JOIN();
    if (rank == 1)
        refuse_next(1);
    barrier(node);
    // Rank 1 says no hello of its own, so the refused datagram is rank 0's only way in.
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .any_source = true, .size = TINY);
    CHECK(rank == 0 || filtered_packets() == 1);
    node_leave(node);
}

SCENARIO(do_not_end_a_session, ON_TWO_HOSTS) {
    struct node *node = join_and_greet((struct options){0});
    converse_despite(node, 3);
    // A refusal that the peer has disproved counts neither by its age nor towards a later one.
    progress_for(node, LONG_AFTER);
    if (rank == 1)
        remove_filters();
    converse_despite(node, 1);
    node_leave(node);
}

SCENARIO(do_not_make_a_stopped_peer_dead, ON_TWO_HOSTS) {
    struct node *node = join_and_greet((struct options){0});
    if (rank == 1) {
        RUN(node, RECEIVE, .peer = 0, .size = TINY);
        CHECK_EQ(filtered_packets(), 1);
    } else {
        stop_rank(1);
        enter_host(1);
        refuse_next(1);
        enter_host(0);
        struct transfer *out = send_to_be_delivered(node, 1, TINY);
        progress_for(node, LONG_AFTER);
        resume_rank(1);
        finish(node, out);
    }
    node_leave(node);
}
