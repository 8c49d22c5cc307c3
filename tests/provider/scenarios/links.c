// Links that lose packets or break for a while.
#include "../harness/scenario.h"

SCENARIO(a_partition_heals, ON_TWO_HOSTS) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    filter_arrivals("", "drop");
    barrier(node);
    struct transfer *out = send_to_be_delivered(node, 1 - rank, LARGE);
    struct transfer *in = POST(node, RECEIVE, .peer = 1 - rank, .size = LARGE);
    progress_for(node, 2);
    CHECK(stays_pending(node, out) && stays_pending(node, in));
    barrier(node);
    remove_filters();
    finish(node, in);
    finish(node, out);
    node_leave(node);
}

// The rank that computes makes no libfabric call until the other has finished every transfer.
static void transfer_while_computing(int computing) {
    enum { MESSAGES = 200 };
    struct transfer *transfers[MESSAGES];
    struct node *node = JOIN();
    lose_arrivals(20);
    barrier(NULL);
    for (size_t i = 0; i < MESSAGES; i++)
        transfers[i] = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = i,
                            .size = i % 2 ? TINY : SMALL, .flags = rank == 0 ? FI_TRANSMIT_COMPLETE : 0);
    if (rank == computing)
        await_turn(NULL);
    for (size_t i = 0; i < MESSAGES; i++)
        finish(node, transfers[i]);
    give_turn(computing);
    size_t resent = node_leave_with_udp_counters(node).resent_packets;
    CHECK(rank == 1 || resent > 0);
}

SCENARIO(a_computing_sender_still_resends, ON_TWO_HOSTS) {
    transfer_while_computing(0);
}

SCENARIO(a_computing_receiver_still_acknowledges, ON_TWO_HOSTS) {
    transfer_while_computing(1);
}

// Nothing is lost here, so no timer of the protocol makes up for a send that stays behind.
SCENARIO(sends_held_for_more_leave_without_a_poll, ON_TWO_HOSTS) {
    enum { MESSAGES = 5 };
    struct transfer *transfers[MESSAGES];
    struct node *node = JOIN();
    converse(node, 1 - rank);
    for (size_t round = 0; round < PROTOCOLS - 1; round++) {
        progress_for(node, 0.05);
        barrier(node);
        for (size_t i = 0; i < MESSAGES; i++)
            transfers[i] = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = i,
                                .size = protocol_sizes[round], .flags = rank == 0 ? FI_MORE : 0);
        if (rank == 0)
            await_turn(NULL);
        for (size_t i = 0; i < MESSAGES; i++)
            finish(node, transfers[i]);
        if (rank == 1)
            give_turn(0);
    }
    node_leave(node);
}

// The kind is in the low half of a datagram's second byte, which follows UDP's eight.
#define ACKNOWLEDGEMENTS "meta l4proto udp @th,76,4 1"

// Only the receiver's goodbye can tell the sender that all is well, and the first few of those are lost too.
SCENARIO(a_lost_last_acknowledgement_fails_nobody, ON_TWO_HOSTS) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    progress_for(node, 0.2);
    if (rank == 0) {
        filter_arrivals(ACKNOWLEDGEMENTS, "drop");
        filter_arrivals("meta l4proto udp numgen inc mod 1000000 < 3", "drop");
    }
    barrier(node);
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = TINY,
        .flags = rank == 0 ? FI_TRANSMIT_COMPLETE : 0);
    node_close(node);
    CHECK(rank == 1 || filtered_packets() >= 3);
}

SCENARIO(an_unanswered_goodbye_fails_nobody, ON_TWO_HOSTS) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    progress_for(node, 0.2);
    barrier(node);
    if (rank == 0)
        filter_arrivals("", "drop");
    else
        await_end(node, 0);
    double started = now();
    node_close(node);
    CHECK(now() - started < 10);
    CHECK(rank == 1 || filtered_packets() > 0);
}
