#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>

#include "scenario.h"

#define WITH_SBIN "PATH=$PATH:/usr/sbin:/sbin; "

static bool is_on_a_pretend_host;

void configure_host(const char *format, ...) {
    // Otherwise this would be the real machine's network.
    CHECK(is_on_a_pretend_host);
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
    static char text[32];
    snprintf(text, sizeof text, "198.18.0.%d", host + 1);
    return text;
}

void enter_host(int host) {
    char path[32];
    snprintf(path, sizeof path, "/run/netns/host-%c", 'a' + host);
    int network = open(path, O_RDONLY | O_CLOEXEC);
    if (network < 0)
        fail("there is no %s: run this under scripts/two-hosts --switch --count %d", path, ranks);
    OK(setns(network, CLONE_NEWNET));
    OK(close(network));
    is_on_a_pretend_host = true;
}

void add_dead_end(const char *name, const char *address) {
    configure_host("ip link add %1$s type veth peer name end-%1$s; ip address add %2$s dev %1$s;"
                   "ip link set end-%1$s arp off up",
                   name, address);
    // The kernel reports a link as running a moment after it is set up, and the provider skips it until then.
    configure_host("ip link set %1$s addrgenmode none; ip link set %1$s up;"
                   "until ip link show %1$s | grep -q 'state UP'; do sleep 0.01; done",
                   name);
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
