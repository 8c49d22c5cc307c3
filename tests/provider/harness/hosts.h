// The pretend hosts of scripts/two-hosts, one for each rank, and the faults that a scenario can give them.
#pragma once

#include <stddef.h>

// Moves this rank to a host. The host outlives the rank, and can then still answer with ICMP.
void enter_host(int host);
// The IPv4 address of a host's eth0, valid until the next call.
const char *address_of(int host);

// Runs shell commands on this rank's host, and fails if one does.
void configure_host(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Adds an interface that is up and has a carrier, but leads nowhere.
void add_dead_end(const char *name, const char *address);
// Replaces eth0's address by 2001:db8::N, where N is the rank plus one.
void use_only_ipv6(void);

// Applies an nftables action, such as "drop", to the matching packets that arrive on eth0.
void filter_arrivals(const char *match, const char *action);
void lose_arrivals(int percent);
// How many packets have matched a filter of this host.
size_t filtered_packets(void);
void remove_filters(void);
