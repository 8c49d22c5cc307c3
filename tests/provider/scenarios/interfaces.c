// Hosts with more interfaces than work, and the settings that narrow the choice.
#include <netdb.h>

#include "../harness/scenario.h"
#include "../harness/wire.h"

static const struct options USUAL;

// Both hosts have an address in each subnet, so each looks like a direct link.
static void add_dead_ends(const char *prefix, int count) {
    static int subnets;
    for (int i = 0; i < count; i++) {
        char name[32], address[32];
        snprintf(name, sizeof name, "%s%d", prefix, i);
        snprintf(address, sizeof address, "198.19.%d.%d/24", subnets++, rank + 1);
        add_dead_end(name, address);
    }
}

// With the port the same too, a hello to the peer's bridge comes back to the endpoint that sent it.
SCENARIO(a_container_bridge_with_the_same_address, ON_TWO_HOSTS, .setting = "FI_RSFAB_PORTS=5000") {
    add_dead_end("docker0", "172.17.0.1/16");
    add_dead_end("unusual0", "172.18.0.1/16");
    meet_and_converse(USUAL);
}

SCENARIO(a_dead_tunnel, ON_TWO_HOSTS) {
    add_dead_ends("tun", 2);
    configure_host("ip link set tun0 arp off; ip link set end-tun1 down");
    meet_and_converse(USUAL);
}

// There are more addresses than a name holds. The eight that it does hold must leave the bridges out.
SCENARIO(many_of_them, ON_TWO_HOSTS) {
    add_dead_ends("br-", 12);
    add_dead_ends("ens", 7);
    meet_and_converse(USUAL);
}

// No name could hold all of these, and nothing but a try tells them from the one that works.
SCENARIO(one_that_works_behind_twenty_dead_ends, ON_TWO_HOSTS) {
    add_dead_ends("ens", 20);
    meet_and_converse(USUAL);
}

SCENARIO(a_default_route_behind_twenty_dead_ends, WITH_A_THIRD_HOST) {
    add_router(IPV4, 1500);
    add_dead_ends("ens", 20);
    meet_and_converse(USUAL);
}

SCENARIO(one_that_the_peer_has_no_route_to, ON_TWO_HOSTS) {
    add_dead_end("ens0", rank == 0 ? "192.0.2.1/24" : "198.51.100.1/24");
    meet_and_converse(USUAL);
}

SCENARIO(only_ipv6, ON_TWO_HOSTS) {
    use_only_ipv6();
    meet_and_converse(USUAL);
}

SCENARIO(ipv6_beside_a_dead_ipv4_network, ON_TWO_HOSTS) {
    use_only_ipv6();
    add_dead_ends("ens", 1);
    meet_and_converse(USUAL);
}

SCENARIO(ipv4_beside_a_dead_ipv6_network, ON_TWO_HOSTS) {
    add_dead_end("ens0", rank == 0 ? "2001:db8::1/64 nodad" : "2001:db8::2/64 nodad");
    meet_and_converse(USUAL);
}

static void use_only_link_local(void) {
    configure_host("ip -4 address flush eth0; ip address add fe80::%d/64 dev eth0 nodad", rank + 1);
}

SCENARIO(only_link_local, ON_TWO_HOSTS) {
    use_only_link_local();
    meet_and_converse(USUAL);
}

// All are in one subnet, and an interface's index means nothing on the other host.
SCENARIO(link_local_behind_dead_ends_of_its_kind, ON_TWO_HOSTS) {
    use_only_link_local();
    for (int i = 0; i < 3; i++) {
        char name[32], address[32];
        snprintf(name, sizeof name, "ens%d", i);
        snprintf(address, sizeof address, "fe80::%d:%d/64 nodad", i + 1, rank + 1);
        add_dead_end(name, address);
    }
    meet_and_converse(USUAL);
}

SCENARIO(link_local_beside_a_container_bridge, ON_TWO_HOSTS) {
    use_only_link_local();
    add_dead_end("docker0", "172.17.0.1/16");
    meet_and_converse(USUAL);
}

// The dead ends alone would fill the name.
SCENARIO(chosen_by_name, ON_TWO_HOSTS) {
    OK(setenv("FI_RSFAB_IFACE", rank == 0 ? "eth0" : "ib0, et*", 1));
    add_dead_ends("ens", 12);
    meet_and_converse(USUAL);
}

// Both subnets work, and the other comes first.
SCENARIO(chosen_by_subnet, ON_TWO_HOSTS, .setting = "FI_RSFAB_IFACE=192.0.2.0/24") {
    configure_host("ip address add 192.0.2.%d/24 dev eth0", rank + 1);
    filter_arrivals("meta l4proto udp ip daddr != 192.0.2.0/24", "accept");
    meet_and_converse(USUAL);
    CHECK_EQ(filtered_packets(), 0);
}

// The main table leads by eth0.
static void choose_the_second_card(bool is_routed_by_source) {
    add_card_on_the_switch("eth1");
    configure_host("ip address add 198.18.1.%d/16 broadcast + dev eth1; cd /proc/sys/net/ipv4/conf/all;"
                   "echo 1 > arp_ignore; echo 2 > arp_announce",
                   rank + 1);
    if (is_routed_by_source)
        configure_host(
            "ip route add 198.18.0.0/16 dev eth1 table 101; ip rule add from 198.18.1.%d table 101",
            rank + 1);
    count_departures("astray", "oifname eth0 meta l4proto udp");
    meet_and_converse(USUAL);
    CHECK_EQ(departures_of("astray").packets, 0);
    CHECK(bytes_sent_on("eth1") > LARGE);
}

SCENARIO(chosen_among_two_cards_routed_by_source, ON_TWO_HOSTS, .setting = "FI_RSFAB_IFACE=eth1") {
    choose_the_second_card(true);
}

// Sending from eth1's address is not enough here.
SCENARIO(chosen_among_two_cards_in_one_subnet, ON_TWO_HOSTS, .setting = "FI_RSFAB_IFACE=eth1") {
    choose_the_second_card(false);
}

// `wanted` has the address of each of this process's UDP sockets, IPv4 first, and a space after each.
static void check_listens_at(const char *wanted) {
    struct sockaddr_storage found[8];
    size_t count = bound_sockets(AF_INET, found, COUNT(found));
    count += bound_sockets(AF_INET6, found + count, COUNT(found) - count);
    char all[512] = "";
    for (size_t i = 0, used = 0; i < count; i++) {
        char text[INET6_ADDRSTRLEN];
        OK(getnameinfo((struct sockaddr *)&found[i], sizeof found[i], text, sizeof text, NULL, 0,
                       NI_NUMERICHOST));
        used += snprintf(all + used, sizeof all - used, "%s ", text);
    }
    if (strcmp(all, wanted) != 0)
        fail("listens at \"%s\", expected \"%s\"", all, wanted);
}

// Two endpoints of one host talk by UDP, at the addresses that are left to them.
static void listen_only_at(const char *choice, uint32_t addr_format, const char *wanted) {
    OK(setenv("FI_RSFAB_IFACE", choice, 1));
    OK(setenv("FI_RSFAB_PATHS", "udp", 1));
    add_dead_end("docker0", "172.17.0.1/16");
    configure_host("ip address add 2001:db8::1/64 dev eth0 nodad");
    struct node *node = JOIN(.addr_format = addr_format);
    check_listens_at(wanted);
    struct node *second = sibling_open(node);
    publish_name(second, 1);
    struct transfer *out = send_to_be_delivered(node, insert_name(node, 1), LARGE);
    RUN(second, RECEIVE, .peer = 0, .size = LARGE);
    finish(node, out);
    sibling_close(second);
    node_close(node);
}

SCENARIO(a_choice_limits_where_it_listens, .ranks = 1, .placement = OWN_HOSTS) {
    listen_only_at("eth0", FI_FORMAT_UNSPEC, "198.18.0.1 2001:db8::1 ");
}

SCENARIO(a_choice_of_loopback_listens_there_alone, .ranks = 1, .placement = OWN_HOSTS) {
    listen_only_at("127.0.0.0/8", FI_FORMAT_UNSPEC, "127.0.0.1 ");
}

SCENARIO(a_choice_limits_a_server_on_every_interface, .ranks = 1, .placement = OWN_HOSTS) {
    listen_only_at("eth0", FI_SOCKADDR_IN, "198.18.0.1 ");
}

// Rank 0 is on three networks, and each of the others on one. They meet one after another.
static void meet_on_each_chosen_network(bool is_called) {
    const char *subnets[] = {"198.18.0.0/16,192.0.2.0/24,2001:db8::/64", "198.18.0.0/16", "192.0.2.0/24",
                             "2001:db8::/64"};
    OK(setenv("FI_RSFAB_IFACE", subnets[rank], 1));
    configure_host("ip address add 192.0.2.%1$d/24 dev eth0; ip address add 2001:db8::%1$d/64 dev eth0 nodad",
                   rank + 1);
    struct node *node = JOIN();
    for (int other = 1; other < ranks; other++) {
        catch_up(node, is_called ? other : 0, is_called ? 0 : other);
        if (rank == 0 || rank == other)
            converse(node, other - rank);
        barrier(node);
    }
    node_leave(node);
}

SCENARIO(each_chosen_network_takes_calls, .ranks = 4, .placement = OWN_HOSTS) {
    meet_on_each_chosen_network(true);
}

SCENARIO(each_chosen_network_makes_calls, .ranks = 4, .placement = OWN_HOSTS) {
    meet_on_each_chosen_network(false);
}

SCENARIO(a_choice_that_matches_none_is_named, .ranks = 1, .placement = OWN_HOSTS, .path = "none",
         .setting = "FI_RSFAB_IFACE=ib0") {
    check_no_endpoint_opens(USUAL, "FI_RSFAB_IFACE");
}

SCENARIO(chosen_ports_pass_a_firewall_until_all_are_taken, ON_TWO_HOSTS,
         .setting = "FI_RSFAB_PORTS=5000-5001") {
    filter_arrivals("udp dport != 5000-5001", "drop");
    struct node *first = JOIN(), *second = JOIN();
    check_no_endpoint_opens(USUAL, "FI_RSFAB_PORTS");
    converse(first, 1 - rank);
    node_leave(first);
    converse(second, 1 - rank);
    // The first one's port is free again.
    node_close(OPEN());
    node_leave(second);
    CHECK_EQ(filtered_packets(), 0);
}
