// A host's only address changes under an open session.
#include "../harness/scenario.h"

static int moving;

static void change_address(void) {
    ON_HOST (moving)
        configure_host("ip -4 address flush eth0; ip address add 198.18.7.7/16 broadcast + dev eth0");
}

static void change_in_mid_stream(void) {
    await_streamed(8 * MIB);
    change_address();
    await_streamed(16 * MIB);
}

static void stream_while_moving(int host, enum direction direction) {
    moving = host;
    limit_rate("eth0", 200);
    STREAM(direction, .events = change_in_mid_stream, .longest_gap = SECONDS_TO_MOVE);
}

SCENARIO(of_a_sender, ON_TWO_HOSTS, .may_warn = LINK_LOST) {
    stream_while_moving(0, ONE_WAY);
}

SCENARIO(of_a_receiver, ON_TWO_HOSTS, .may_warn = LINK_LOST) {
    stream_while_moving(1, ONE_WAY);
}

SCENARIO(under_a_stream_both_ways, ON_TWO_HOSTS, .may_warn = LINK_LOST) {
    stream_while_moving(1, TWO_WAY);
}

static void change_under_a_circuit(void) {
    await_streamed(8 * MIB);
    change_address();
    count_departures("by_tcp", "meta l4proto tcp ip daddr 198.18.7.7");
    for (double changed = now(); departures_of("by_tcp").bytes < MIB; await_streamed(8 * MIB))
        CHECK(now() - changed < 20);
}

// The new address is not in the peer's name, but must not pass for one that NAT has made up.
SCENARIO(of_a_receiver_with_a_circuit, ON_TWO_HOSTS, .setting = "FI_RSFAB_TCP=always",
         .may_warn = LINK_LOST) {
    moving = 1;
    STREAM(ONE_WAY, .events = change_under_a_circuit, .longest_gap = SECONDS_TO_MOVE);
}

SCENARIO(in_quiet_before_it_sends, ON_TWO_HOSTS, .may_warn = LINK_LOST) {
    struct node *node = join_and_greet((struct options){.auth_key = "open sesame"});
    progress_for(node, 0.5);
    if (rank == moving) {
        change_address();
        double changed = now();
        finish(node, send_to_be_delivered(node, 1 - rank, SMALL));
        CHECK(now() - changed < SECONDS_TO_MOVE);
    } else {
        RUN(node, RECEIVE, .peer = moving, .any_source = true, .size = SMALL);
    }
    converse(node, 1 - rank);
    node_leave(node);
}
