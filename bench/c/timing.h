/* Runs traffic for a given time. Both processes make the same calls, and only the leader's figures count. */
#pragma once

#include "probe.h"
#include "traffic.h"

struct timing {
    double seconds_per_message;
    /* probe_take gives these just before and after the timed phase. They are zero if it took no probe. */
    double probe_before;
    double probe_after;
};

/* Warms up, runs for about `seconds` with no clock read or stop message inside the loop, and checks the
 * payloads after the warm-up and after the run. */
struct timing time_messages(struct traffic *traffic, struct probe *probe, double seconds);
