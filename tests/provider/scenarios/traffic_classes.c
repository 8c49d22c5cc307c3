// The traffic class that an endpoint asks for, as its packets carry it.
#include "../harness/scenario.h"

enum { DSCP = 34 };

static struct fi_info *offer_for_classes(uint32_t transmit, uint32_t domain) {
    struct fi_info *hints = hints_for((struct options){0}), *info = NULL;
    hints->tx_attr->tclass = transmit;
    hints->domain_attr->tclass = domain;
    int status = fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info);
    CHECK(status == 0 || status == -FI_ENODATA);
    fi_freeinfo(hints);
    return info;
}

SCENARIO(are_granted_or_refused, .ranks = 1, .path = "none") {
    struct fi_info *info = offer_for_classes(FI_TC_UNSPEC, FI_TC_BULK_DATA);
    CHECK_EQ(info->domain_attr->tclass, FI_TC_BULK_DATA);
    CHECK_EQ(info->tx_attr->tclass, FI_TC_BULK_DATA);
    fi_freeinfo(info);
    info = offer_for_classes(fi_tc_dscp_set(63), FI_TC_BULK_DATA);
    CHECK_EQ(info->tx_attr->tclass, fi_tc_dscp_set(63));
    fi_freeinfo(info);
    const uint32_t unknown[] = {5, fi_tc_dscp_set(64), FI_TC_NETWORK_CTRL + 1, 1u << 31};
    for (size_t i = 0; i < COUNT(unknown); i++)
        CHECK(!offer_for_classes(unknown[i], FI_TC_UNSPEC) && !offer_for_classes(FI_TC_UNSPEC, unknown[i]));
}

// Gives the node an endpoint of this class, which is the only one that then sends.
static struct node *join_with_class(struct node *node, uint32_t tclass) {
    node->info->tx_attr->tclass = tclass;
    node_add_endpoint(node);
    OK(fi_enable(node->ep));
    node_meet(node);
    converse(node, 1 - rank);
    return node;
}

static void count(const char *name, const char *format, const char *family, int dscp) {
    char match[200];
    snprintf(match, sizeof match, format, family, dscp);
    count_departures(name, match);
}

// Both ranks send until TCP has carried some of it. The kernel's resets have no socket to take a class from.
static void check_every_packet(const char *family) {
    count("by_udp", "meta l4proto udp %1$s dscp %2$d %1$s ecn ect0", family, DSCP);
    count("by_tcp", "meta l4proto tcp meta length > 1000 %s dscp %d", family, DSCP);
    count("other_udp", "meta l4proto udp %s dscp != %d", family, DSCP);
    count("other_tcp", "tcp flags & rst == 0 %s dscp != %d", family, DSCP);
    struct node *node = join_with_class(OPEN_BARE(), fi_tc_dscp_set(DSCP));
    for (uint64_t round = 0; round < 6; round++) {
        struct transfer *out = POST(node, SEND, .peer = 1 - rank, .seed = round, .size = 3 * MIB);
        RUN(node, RECEIVE, .peer = 1 - rank, .seed = round, .size = 3 * MIB);
        finish(node, out);
        progress_for(node, 0.02);
    }
    node_leave(node);
    CHECK(departures_of("by_udp").packets > 0);
    CHECK(departures_of("by_tcp").packets > 0);
    CHECK_EQ(departures_of("other_udp").packets, 0);
    CHECK_EQ(departures_of("other_tcp").packets, 0);
}

SCENARIO(reach_udp_and_tcp, ON_TWO_HOSTS, .setting = "FI_RSFAB_TCP=always") {
    check_every_packet("ip");
}

SCENARIO(reach_udp_and_tcp_over_ipv6, ON_TWO_HOSTS, .setting = "FI_RSFAB_TCP=always") {
    use_only_ipv6();
    check_every_packet("ip6");
}

SCENARIO(differ_between_the_endpoints_of_a_domain, ON_TWO_HOSTS) {
    count("scavenger", "meta l4proto udp %s dscp %d", "ip", 8);
    count("others", "meta l4proto udp %s dscp != %d", "ip", 8);
    struct node *node = OPEN_BARE();
    struct fid_ep *usual;
    OK(fi_endpoint(node->domain, node->info, &usual, NULL));
    join_with_class(node, FI_TC_SCAVENGER);
    CHECK(departures_of("scavenger").packets > 0);
    CHECK_EQ(departures_of("others").packets, 0);
    OK(fi_close(&usual->fid));
    node_leave(node);
}

static void check_roce_class(uint32_t tclass, size_t expected) {
    node_leave(join_with_class(OPEN_BARE(), tclass));
    CHECK_EQ(TOTAL(rank, traffic_class), expected);
}

SCENARIO(reach_roce_with_its_ecn_bits, ON_STANDIN, .profiles = "roce") {
    check_roce_class(fi_tc_dscp_set(DSCP), DSCP << 2 | 2);
}

SCENARIO(a_named_class_keeps_the_lossless_class, ON_STANDIN, .profiles = "roce") {
    check_roce_class(FI_TC_BULK_DATA, 106);
}

SCENARIO(yield_to_the_setting, ON_STANDIN, .profiles = "roce", .setting = "FI_RSFAB_TRAFFIC_CLASS=104") {
    check_roce_class(fi_tc_dscp_set(DSCP), 104);
}
