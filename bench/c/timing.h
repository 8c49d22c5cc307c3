/* Runs traffic for a given time, without a clock read or a stop message inside the loop. */
#pragma once

#include "traffic.h"

/* Warms up, runs for about `seconds`, and checks the payloads after each of the two. Returns the mean
 * seconds per message; only the leader's figure counts. */
double time_messages(struct traffic *traffic, double seconds);
