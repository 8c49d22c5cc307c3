/* The leader works on the follower's memory, a window at a time, while the follower polls. Each operation
 * counts as one message. */
#pragma once

#include "traffic.h"

extern const struct workload rma_workload;
extern const struct workload atomic_workload;
