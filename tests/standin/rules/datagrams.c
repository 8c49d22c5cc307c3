// What UD delivers, what it drops, and the faults of a port.
#include <arpa/inet.h>

#include "rig.h"

static struct ibv_wc exchange(void) {
    memset(a.bytes, 'a', 8);
    OK(post_receive(&b, 100));
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
    struct ibv_wc wc = await_completion(&b);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == GRH + 8 && wc.src_qp == a.qp->qp_num);
    CHECK(is_all(b.bytes + GRH, 8, 'a'));
    return wc;
}

RULE(a_lid_brings_no_header) {
    OPEN_UD();
    struct ibv_wc wc = exchange();
    CHECK(!(wc.wc_flags & IBV_WC_GRH) && wc.slid == standin_describe(DEVICE(0)).lid);
    CHECK(is_all(b.bytes, GRH, POISON));
}

RULE(ipv4_fills_half_the_header) {
    use_profile("roce");
    OPEN_UD();
    CHECK(exchange().wc_flags & IBV_WC_GRH);
    in_addr_t source = inet_addr(standin_describe(DEVICE(0)).address);
    CHECK(is_all(b.bytes, 20, POISON) && b.bytes[20] == 0x45 && memcmp(b.bytes + 32, &source, 4) == 0);
    CHECK(!ibv_create_ah(a.pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}));
    COMPLAINED("needs a global route header");
}

RULE(one_without_a_receive_or_the_qkey_is_dropped) {
    OPEN_UD();
    CHECK(!datagram_arrives());
    CHECK_EQ(standin_counts(0, 1).ud_drops, 1);
    OK(post_receive(&b, 100));
    struct ibv_send_wr *wr = request(&a, IBV_WR_SEND, 8);
    wr->wr.ud.remote_qkey++;
    OK(run(&a, wr));
    CHECK(has_no_completion(&b));
}

RULE(one_over_the_mtu_stops_the_send_queue) {
    use_profile("roce");
    OPEN_UD();
    OK(run(&a, request(&a, IBV_WR_SEND, 1024)));
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, 1025)), IBV_WC_LOC_LEN_ERR);
    COMPLAINED("exceeds the MTU");
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, 8)), IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(state_of(&a), IBV_QPS_SQE);
    OK(move_to(a.qp, IBV_QPS_RTS, (struct ibv_qp_attr){0}, 0));
    exchange();
}

RULE(a_receive_needs_room_for_the_header) {
    OPEN_UD();
    OK(post_receive(&b, GRH + 7));
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
    CHECK_EQ(await_completion(&b).status, IBV_WC_LOC_LEN_ERR);
    COMPLAINED("too short");
}

RULE(limited_members_do_not_reach_each_other) {
    OPEN_UD(.takes_first_pkey = true);
    OK(post_receive(&b, 100));
    CHECK(!datagram_arrives());
    standin_change(DEVICE(0), STANDIN_SWAP_PKEYS);
    CHECK_EQ(await_event(&a), IBV_EVENT_PKEY_CHANGE);
    CHECK(!datagram_arrives());
    standin_change(DEVICE(1), STANDIN_SWAP_PKEYS);
    CHECK(datagram_arrives());
}

static void route_again(void) {
    struct ibv_ah_attr route = route_between(0, 1);
    CHECK(a.ah = ibv_create_ah(a.pd, &route));
}

RULE(an_old_lid_leads_nowhere) {
    OPEN_UD();
    OK(post_receive(&b, 100));
    standin_change(DEVICE(1), STANDIN_NEW_LID);
    CHECK_EQ(await_event(&b), IBV_EVENT_LID_CHANGE);
    CHECK(!datagram_arrives());
    route_again();
    CHECK(datagram_arrives());
}

RULE(an_old_gid_index_leads_nowhere) {
    use_profile("roce");
    OPEN_UD();
    standin_change(DEVICE(0), STANDIN_ADD_GID);
    CHECK_EQ(await_event(&a), IBV_EVENT_GID_CHANGE);
    exchange();
    OK(post_receive(&b, 100));
    standin_change(DEVICE(0), STANDIN_MOVE_GID);
    CHECK_EQ(await_event(&a), IBV_EVENT_GID_CHANGE);
    CHECK(!datagram_arrives());
    route_again();
    CHECK(datagram_arrives());
}

RULE(a_port_that_is_down_says_so_and_a_blackout_does_not) {
    OPEN_UD();
    OK(post_receive(&b, 100));
    struct ibv_port_attr port;
    standin_set(DEVICE(1), STANDIN_PORT_DOWN, true);
    CHECK_EQ(await_event(&b), IBV_EVENT_PORT_ERR);
    CHECK(ibv_query_port(b.context, 1, &port) == 0 && port.state == IBV_PORT_DOWN && !datagram_arrives());
    standin_set(DEVICE(1), STANDIN_PORT_DOWN, false);
    CHECK_EQ(await_event(&b), IBV_EVENT_PORT_ACTIVE);
    standin_set(DEVICE(1), STANDIN_BLACKOUT, true);
    CHECK(ibv_query_port(b.context, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE && !datagram_arrives());
    standin_set(DEVICE(1), STANDIN_BLACKOUT, false);
    CHECK(datagram_arrives() && !is_readable(b.context->async_fd, 0));
}

RULE(some_are_lost_on_request) {
    OPEN_UD();
    standin_set(DEVICE(0), STANDIN_DATAGRAM_LOSS, 25);
    int arrived = 0;
    OK(post_receive(&b, 100));
    for (int i = 0; i < 200; i++)
        arrived += datagram_arrives() && post_receive(&b, 100) == 0;
    CHECK(arrived > 120 && arrived < 180);
}
