// The pretend hosts of scripts/two-hosts, one for each rank, and the faults that a scenario can give them.
#pragma once

#include <stddef.h>

// Moves this thread to a host. The host outlives the rank, and can then still answer with ICMP.
void enter_host(int host);
// Runs the next statement on another host, and comes back.
#define ON_HOST(host) for (int left = visit_host(host); left >= 0; enter_host(left), left = -1)
int visit_host(int host);
// The IPv4 address of a host's eth0, valid until the next call.
const char *address_of(int host);

// Runs shell commands on this rank's host, and fails if one does.
void configure_host(const char *format, ...) __attribute__((format(printf, 1, 2)));
// The kernel reports a link as running a moment after it is set up, and the provider skips it until then.
void await_running(const char *interface);
// Limits what an interface sends, with a queue so long that little is lost.
void limit_rate(const char *interface, int megabits);
// Adds an interface that is up and has a carrier, but leads nowhere.
void add_dead_end(const char *name, const char *address);
// Replaces eth0's address by 2001:db8::N, where N is the rank plus one.
void use_only_ipv6(void);

// Applies an nftables action, such as "drop", to the matching packets that arrive on eth0.
void filter_arrivals(const char *match, const char *action);
void filter_arrivals_on(const char *interface, const char *match, const char *action);
// The same for those about to leave by eth0. The sender of a dropped one gets EPERM.
void filter_departures(const char *match, const char *action);
void lose_arrivals(int percent);
// How many packets have matched a filter of this host.
size_t filtered_packets(void);
void remove_filters(void);

// A burst is counted before it is cut into packets, so this matches those that use segmentation offload.
#define SEGMENTED_BURSTS "meta l4proto udp meta length > 2000"

struct departures {
    size_t packets, bytes;
};
// Starts a counter of the matching packets that leave this host. It outlasts remove_filters().
void count_departures(const char *name, const char *match);
struct departures departures_of(const char *name);
size_t bytes_sent_on(const char *interface);
