// The stand-in adapters, as a scenario sees them. tests/standin/standin.h has the topology, the faults and
// the counts. Without a word from the scenario, each host has one adapter of the run's profile.
#pragma once

#include "../../standin/standin.h"

#define EVERY_DEVICE ((struct standin_device){STANDIN_EVERY, STANDIN_EVERY})

// Gives every host these adapters, as in ADAPTERS({.numa_node = 0}, {.numa_node = 1, .subnet = 1}). Call it
// from the scenario's `prepare`.
#define ADAPTERS(...)                                                                                        \
    standin_set_adapters(STANDIN_EVERY, (struct standin_adapter[]){__VA_ARGS__},                             \
                         COUNT(((struct standin_adapter[]){__VA_ARGS__})))

bool is_on_standin(void);
// Names an adapter of that rank's host, or STANDIN_EVERY one.
struct standin_device device_of(int other, int adapter);
// Sums a field of struct standin_counts over a rank's adapters, as in TOTAL(rank, registrations).
#define TOTAL(other, field) total_at(other, offsetof(struct standin_counts, field))
size_t total_at(int other, size_t offset);

// The harness calls the first before it forks the ranks, and the second in each. A rank then uses no shared
// memory, unless the scenario sets FI_RSFAB_PATHS. UDP is left for it to fall back on.
void use_standin(int ranks_on_each_host);
void enter_standin_host(void);
