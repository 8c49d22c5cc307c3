/* Runs traffic for a given time. Both processes make the same calls, and only the leader's figures count. */
#pragma once

#include "probe.h"
#include "traffic.h"

struct timing {
    double seconds_per_message;
    /* From probe_take, on either side of the timed phase. Zero if not taken. */
    double probe_before;
    double probe_after;
};

/* Warms up, runs for about `seconds` with no clock read or stop message inside the loop, and checks the
 * payloads after each of the two. */
struct timing time_messages(struct traffic *traffic, struct probe *probe, double seconds);
