// Links and hops that differ in MTU, and say so or do not.
#include "../harness/scenario.h"

static void converse_over_mtu(int mtu) {
    configure_host("ip link set eth0 mtu %d", mtu);
    meet_and_converse((struct options){0});
}

SCENARIO(jumbo_frames_are_used, ON_TWO_HOSTS) {
    filter_arrivals("meta length > 8000", "accept");
    converse_over_mtu(9000);
    CHECK(filtered_packets() > 0);
}

// The ends agree on the smaller one at first contact, so there is no warning.
SCENARIO(mtu_9000_against_1500, ON_TWO_HOSTS) {
    converse_over_mtu(rank == 0 ? 9000 : 1500);
}

// Only the direction towards rank 1 is narrow, so only rank 0 warns.
SCENARIO(a_silent_smaller_hop, ON_TWO_HOSTS, .warns = MTU_WARNING) {
    if (rank == 1)
        filter_arrivals("meta length > 1280", "drop");
    converse_over_mtu(9000);
}

SCENARIO(a_hop_that_shrinks_in_mid_stream, ON_TWO_HOSTS, .warns = MTU_WARNING) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    if (rank == 1)
        filter_arrivals("meta length > 1280", "drop");
    barrier(node);
    converse(node, 1 - rank);
    node_leave(node);
}

SCENARIO(a_silent_hop_of_1200, ON_TWO_HOSTS, .warns = MTU_WARNING) {
    if (rank == 1)
        filter_arrivals("meta length > 1200", "drop");
    meet_and_converse((struct options){0});
}

// It is as if a narrow link lay inside the router, which refuses longer packets either way by ICMP.
static void narrow_router(enum ip_version version, int mtu) {
    // The metric of the kernel's own routes, which these replace.
    int own_metric = version == IPV4 ? 0 : 256;
    ON_HOST (ROUTER)
        for (int side = 0; side < 2; side++)
            configure_host("ip route replace %s dev side%d metric %d mtu lock %d",
                           subnet_of_side(version, side), side, own_metric, mtu);
}

static void converse_through(enum ip_version version, int hosts_mtu, int routers_mtu) {
    add_router(version, hosts_mtu);
    if (rank == 0)
        narrow_router(version, routers_mtu);
    meet_and_converse((struct options){0});
}

SCENARIO(a_router_of_1200_that_says_so, WITH_A_THIRD_HOST) {
    converse_through(IPV4, 1500, 1200);
}

SCENARIO(an_ipv6_router_of_1280_that_says_so, WITH_A_THIRD_HOST) {
    converse_through(IPV6, 9000, 1280);
}

SCENARIO(a_whole_network_of_1200_beyond_a_router, WITH_A_THIRD_HOST) {
    add_router(IPV4, 1500);
    if (rank == 1) {
        configure_host("ip link set eth0 mtu 1200");
        ON_HOST (ROUTER)
            configure_host("ip link set side1 mtu 1200");
    }
    meet_and_converse((struct options){0});
}

static void narrow_ipv4(void) {
    await_streamed(4 * MIB);
    narrow_router(IPV4, 1200);
    await_streamed(8 * MIB);
}

static void narrow_ipv6(void) {
    await_streamed(4 * MIB);
    narrow_router(IPV6, 1280);
    await_streamed(8 * MIB);
}

SCENARIO(a_router_that_shrinks_in_mid_stream, WITH_A_THIRD_HOST) {
    add_router(IPV4, 1500);
    STREAM(TWO_WAY, .events = narrow_ipv4);
}

SCENARIO(an_ipv6_router_that_shrinks_in_mid_stream, WITH_A_THIRD_HOST) {
    add_router(IPV6, 9000);
    STREAM(TWO_WAY, .events = narrow_ipv6);
}

// Probes and their answers still pass, so the peer is never silent.
SCENARIO(a_hop_too_narrow_for_any_data_is_an_error, ON_TWO_HOSTS, .setting = "FI_RSFAB_PEER_TIMEOUT=3",
         .may_warn = MTU_WARNING "|" PEER_STALLED "|" PEER_TIMED_OUT "|" PEER_DIED "|" PEER_CLOSED) {
    enum { TIMEOUT = 3, SLACK = 5 };
    struct node *node = join_and_greet((struct options){0});
    if (rank == 1)
        filter_arrivals("meta l4proto udp meta length > 450", "drop");
    barrier(node);
    if (rank == 0) {
        double started = now();
        struct transfer *out = send_to_be_delivered(node, 1, MEDIUM);
        WHILE_WAITING (!out->done) {
            collect(node);
            if (now() > started + TIMEOUT + SLACK)
                fail("the send has neither arrived nor failed");
        }
        CHECK(out->entry.cq.err);
        check_contains(out->entry.explanation, "peer ");
        finish_with_error(node, out, out->entry.cq.err);
    }
    node_leave(node);
}
