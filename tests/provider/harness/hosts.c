#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>

#include "scenario.h"

#define WITH_SBIN "PATH=$PATH:/usr/sbin:/sbin; "

// The supervisor holds these, so that a host outlives its rank and can still answer with ICMP.
static int hosts[MAX_RANKS], host_count;

static int enter_new_network(void) {
    enter_namespaces(CLONE_NEWNET);
    int network = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    CHECK(network >= 0);
    return network;
}

void configure_host(const char *format, ...) {
    // Otherwise this would be the real machine's network.
    CHECK(host_count > 0);
    char script[1024] = "set -e; " WITH_SBIN;
    size_t used = strlen(script);
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(script + used, sizeof script - used, format, arguments);
    va_end(arguments);
    CHECK(used + length < sizeof script);
    if (system(script) != 0)
        fail("this failed: %s", script);
}

const char *address_of(int host) {
    enum { PER_BLOCK = 250 };
    static char text[32];
    snprintf(text, sizeof text, "198.18.%d.%d", host / PER_BLOCK, host % PER_BLOCK + 1);
    return text;
}

// The kernel reports a link as running a moment after it is set up, and the provider skips it until then.
static void bring_up(const char *name) {
    configure_host("ip link set %1$s addrgenmode none; ip link set %1$s up;"
                   "until ip link show %1$s | grep -q 'state UP'; do sleep 0.01; done",
                   name);
}

void build_hosts(int count, bool offload) {
    int switch_network = enter_new_network();
    host_count = count;
    configure_host("ip link add switch up type bridge mcast_snooping 0");
    for (int host = 0; host < count; host++) {
        hosts[host] = enter_new_network();
        OK(setns(switch_network, CLONE_NEWNET));
        // The high index lists eth0 after the interfaces that a scenario adds.
        configure_host("ip link add port%d index %d up mtu 9000 master switch type veth "
                       "peer name eth0 index 1000 mtu 1500 %s netns /proc/%d/fd/%d",
                       host, 10 + host, offload ? "" : "gso_max_segs 1", getpid(), hosts[host]);
        OK(setns(hosts[host], CLONE_NEWNET));
        configure_host("ip link set lo up; ip address add %s/16 dev eth0", address_of(host));
        bring_up("eth0");
    }
    OK(setns(switch_network, CLONE_NEWNET));
    OK(close(switch_network));
}

void enter_host(int host) {
    OK(setns(hosts[host], CLONE_NEWNET));
    for (int other = 0; other < host_count; other++)
        OK(close(hosts[other]));
}

void add_dead_end(const char *name, const char *address) {
    configure_host("ip link add %1$s type veth peer name end-%1$s; ip address add %2$s dev %1$s;"
                   "ip link set end-%1$s arp off up",
                   name, address);
    bring_up(name);
}

void use_only_ipv6(void) {
    configure_host("ip -4 address flush eth0; ip address add 2001:db8::%d/64 dev eth0 nodad", rank + 1);
}

void filter_arrivals(const char *match, const char *action) {
    configure_host("nft 'add table inet filters;"
                   "add chain inet filters arrive { type filter hook input priority 0; };"
                   "add rule inet filters arrive iifname eth0 %s counter %s'",
                   match, action);
}

void lose_arrivals(int percent) {
    char match[64];
    snprintf(match, sizeof match, "meta l4proto udp numgen random mod 100 < %d", percent);
    filter_arrivals(match, "drop");
}

size_t filtered_packets(void) {
    FILE *counters = popen(WITH_SBIN "nft list table inet filters | grep -o 'packets [0-9]*'", "re");
    CHECK(counters);
    size_t total = 0;
    for (size_t count; fscanf(counters, " packets %zu", &count) == 1;)
        total += count;
    OK(pclose(counters));
    return total;
}

void remove_filters(void) {
    configure_host("nft delete table inet filters");
}
