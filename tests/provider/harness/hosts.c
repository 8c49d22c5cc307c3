#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>

#include "scenario.h"

#define WITH_SBIN "PATH=$PATH:/usr/sbin:/sbin; "

static _Thread_local int current_host = -1;

void configure_host(const char *format, ...) {
    // Otherwise this would be the real machine's network.
    CHECK(current_host >= 0);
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
    static _Thread_local char text[32];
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
    current_host = host;
}

int visit_host(int host) {
    int left = current_host;
    CHECK(left >= 0);
    enter_host(host);
    return left;
}

void await_running(const char *interface) {
    configure_host("timeout 20 sh -c 'until ip link show %s | grep -q \"state UP\"; do sleep 0.01; done'",
                   interface);
}

void add_dead_end(const char *name, const char *address) {
    configure_host("ip link add %1$s type veth peer name end-%1$s; ip address add %2$s dev %1$s;"
                   "ip link set end-%1$s addrgenmode none; ip link set end-%1$s arp off up",
                   name, address);
    configure_host("ip link set %1$s addrgenmode none; ip link set %1$s up", name);
    await_running(name);
}

void use_only_ipv6(void) {
    configure_host("ip -4 address flush eth0; ip address add 2001:db8::%d/64 dev eth0 nodad", rank + 1);
}

void filter_arrivals_on(const char *interface, const char *match, const char *action) {
    configure_host("nft 'add table inet filters;"
                   "add chain inet filters arrive { type filter hook input priority 0; };"
                   "add rule inet filters arrive iifname %s %s counter %s'",
                   interface, match, action);
}

void filter_arrivals(const char *match, const char *action) {
    filter_arrivals_on("eth0", match, action);
}

void filter_departures(const char *match, const char *action) {
    configure_host("nft 'add table inet filters;"
                   "add chain inet filters depart { type filter hook output priority 0; };"
                   "add rule inet filters depart oifname eth0 %s counter %s'",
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

void count_departures(const char *name, const char *match) {
    configure_host("nft 'add table inet counters; add counter inet counters %1$s;"
                   "add chain inet counters depart { type filter hook postrouting priority 0; };"
                   "add rule inet counters depart %2$s counter name %1$s'",
                   name, match);
}

struct departures departures_of(const char *name) {
    char command[160];
    snprintf(command, sizeof command, WITH_SBIN "nft list counter inet counters %s | grep packets", name);
    FILE *answer = popen(command, "re");
    CHECK(answer);
    struct departures counted;
    CHECK_EQ(fscanf(answer, " packets %zu bytes %zu", &counted.packets, &counted.bytes), 2);
    OK(pclose(answer));
    return counted;
}

size_t bytes_sent_on(const char *interface) {
    // /sys would show the real machine's interfaces.
    FILE *table = fopen("/proc/thread-self/net/dev", "re");
    CHECK(table);
    char line[512], name[32];
    size_t bytes;
    do
        CHECK(fgets(line, sizeof line, table));
    while (sscanf(line, " %31[^:]: %*u %*u %*u %*u %*u %*u %*u %*u %zu", name, &bytes) != 2 ||
           strcmp(name, interface) != 0);
    OK(fclose(table));
    return bytes;
}

void limit_rate(const char *interface, int megabits) {
    configure_host("tc qdisc add dev %s root tbf rate %dmbit burst 128kb limit 2mb", interface, megabits);
}
