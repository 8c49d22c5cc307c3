/* Measures how far apart the two processes are. Pinning does not fix that in a virtual machine, whose CPUs
 * the host moves between cores that share a cache and cores that do not. */
#pragma once

#include "pair.h"

struct probe;

struct probe *probe_create(const struct pair *pair);

/* Returns the seconds that one cache line takes one way, or 0 among more than two processes. Both call it. */
double probe_take(struct probe *probe, const struct pair *pair);
