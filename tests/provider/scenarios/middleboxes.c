// NATs and firewalls that let in only answers to flows they remember. One rank is inside, and calls first.
#include <linux/netfilter/nfnetlink.h>
#include <linux/netfilter/nfnetlink_conntrack.h>
#include <linux/netlink.h>
#include <sys/socket.h>

#include "../harness/scenario.h"

enum { MEMORY_SECONDS = 8, QUIET_SECONDS = 20 };

static int inside = 0;

static void shorten_memory(void) {
    configure_host("cd /proc/sys/net/netfilter; echo %1$d > nf_conntrack_udp_timeout;"
                   "echo %1$d > nf_conntrack_udp_timeout_stream",
                   MEMORY_SECONDS);
}

// Its one counter is of the UDP flows that it has given a port.
static void add_nat(void) {
    add_router(IPV4, 1500);
    if (rank != inside)
        return;
    ON_HOST (ROUTER) {
        configure_host(
            "nft 'add table inet filters;"
            "add chain inet filters translate { type nat hook postrouting priority 100; };"
            "add rule inet filters translate oifname side%1$d meta l4proto udp counter;"
            "add rule inet filters translate oifname side%1$d masquerade random;"
            "add chain inet filters pass { type filter hook forward priority 0; };"
            "add rule inet filters pass iifname side%1$d ct state != { established, related } drop'",
            1 - inside);
        shorten_memory();
    }
}

static size_t translated_flows(void) {
    size_t flows = 0;
    ON_HOST (ROUTER)
        flows = filtered_packets();
    return flows;
}

static void add_stateful_firewall(void) {
    if (rank != inside)
        return;
    filter_arrivals("ct state != { established, related }", "drop");
    shorten_memory();
}

// This is `conntrack --flush` on the router.
static void forget_flows(void) {
    struct {
        struct nlmsghdr header;
        struct nfgenmsg body;
    } request = {.header = {.nlmsg_len = sizeof request,
                            .nlmsg_type = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_DELETE,
                            .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK}};
    struct {
        struct nlmsghdr header;
        struct nlmsgerr body;
    } answer;
    ON_HOST (ROUTER) {
        int kernel = socket(AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER);
        CHECK(kernel >= 0);
        CHECK_EQ(send(kernel, &request, sizeof request, 0), sizeof request);
        CHECK_EQ(recv(kernel, &answer, sizeof answer, 0), sizeof answer);
        OK(answer.body.error);
        OK(close(kernel));
    }
}

// The other rank's receive names no source, so it sends nothing until the message has come.
static void speak_first(struct node *node, int speaker) {
    if (rank == speaker)
        finish(node, send_to_be_delivered(node, 1 - rank, SMALL));
    else
        RUN(node, RECEIVE, .peer = speaker, .any_source = true, .size = SMALL);
    converse(node, 1 - rank);
    barrier(node);
}

static struct node *call_from_inside(void) {
    struct node *node = JOIN();
    speak_first(node, inside);
    return node;
}

SCENARIO(a_nat_with_random_ports, WITH_A_THIRD_HOST) {
    add_nat();
    node_leave(call_from_inside());
    CHECK(translated_flows() > 0);
}

// Neither rank makes a libfabric call meanwhile.
static void speak_after_quiet(int speaker) {
    struct node *node = call_from_inside();
    sleep_for(QUIET_SECONDS);
    speak_first(node, speaker);
    node_leave(node);
}

SCENARIO(quiet_behind_a_nat_ended_from_outside, WITH_A_THIRD_HOST, .heavy = true) {
    add_nat();
    speak_after_quiet(1 - inside);
}

SCENARIO(quiet_behind_a_nat_ended_from_inside, WITH_A_THIRD_HOST, .heavy = true) {
    add_nat();
    speak_after_quiet(inside);
}

SCENARIO(quiet_behind_a_firewall_ended_from_outside, ON_TWO_HOSTS, .heavy = true) {
    add_stateful_firewall();
    speak_after_quiet(1 - inside);
}

SCENARIO(quiet_behind_a_firewall_ended_from_inside, ON_TWO_HOSTS, .heavy = true) {
    add_stateful_firewall();
    speak_after_quiet(inside);
}

SCENARIO(quiet_between_plain_hosts_costs_no_packets, ON_TWO_HOSTS, .heavy = true) {
    struct node *node = join_and_greet((struct options){0});
    sleep_for(8);
    count_departures("sent", "meta l4proto { udp, tcp }");
    sleep_for(8);
    CHECK_EQ(departures_of("sent").packets, 0);
    barrier(NULL);
    converse(node, 1 - rank);
    node_leave(node);
}

static void speak_after_forgetting(int speaker, double quiet_seconds) {
    add_nat();
    struct node *node = call_from_inside();
    sleep_for(quiet_seconds);
    size_t flows = translated_flows();
    barrier(NULL);
    if (rank == speaker)
        forget_flows();
    speak_first(node, speaker);
    CHECK(translated_flows() > flows);
    node_leave(node);
}

SCENARIO(a_nat_forgets_before_the_inside_speaks, WITH_A_THIRD_HOST, .may_warn = LINK_LOST) {
    speak_after_forgetting(inside, 1);
}

// The router refuses what comes to the old port, until a keepalive from inside shows the new one.
SCENARIO(a_nat_forgets_before_the_outside_speaks, WITH_A_THIRD_HOST, .heavy = true, .may_warn = LINK_LOST) {
    speak_after_forgetting(1 - inside, 10);
}

static void forget_in_mid_stream(void) {
    await_streamed(8 * MIB);
    size_t flows = translated_flows();
    forget_flows();
    await_streamed(8 * MIB);
    CHECK(translated_flows() > flows);
}

static void stream_through_a_forgetful_nat(enum direction direction) {
    add_nat();
    limit_rate("eth0", 200);
    struct node *node = call_from_inside();
    run_stream(node, (struct stream){direction, .events = forget_in_mid_stream});
    node_leave(node);
}

SCENARIO(a_nat_forgets_a_stream_both_ways, WITH_A_THIRD_HOST, .may_warn = LINK_LOST) {
    stream_through_a_forgetful_nat(TWO_WAY);
}

SCENARIO(a_nat_forgets_an_outward_stream, WITH_A_THIRD_HOST, .may_warn = LINK_LOST) {
    stream_through_a_forgetful_nat(ONE_WAY);
}

SCENARIO(a_nat_forgets_an_inward_stream, WITH_A_THIRD_HOST, .may_warn = LINK_LOST) {
    inside = 1;
    stream_through_a_forgetful_nat(ONE_WAY);
}
