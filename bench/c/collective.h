/* Runs barriers, sums and all-to-all exchanges, one at a time. Each counts as one message. */
#pragma once

#include "traffic.h"

extern const struct workload collective_workload;
