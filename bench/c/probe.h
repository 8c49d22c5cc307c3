/* How far apart the two processes are. Pinning does not fix that in a virtual machine, whose CPUs the
 * host moves between cores that share a cache and cores that do not. */
#pragma once

#include "pair.h"

struct probe;

/* Before the fork. */
struct probe *probe_create(void);

/* Returns the seconds that one cache line takes one way. Both processes call it. */
double probe_take(struct probe *probe, const struct pair *pair);
