/* Times round trips of 8 B between the last host and host-a, with a millisecond's pause after each. */
#pragma once

#include "crowd.h"

struct ping_pong;

/* These are in seconds. */
struct round_trips {
    double mean;
    double percentile_99;
};

/* The pair are the crowd's last two members. */
struct ping_pong *ping_pong_start(struct crowd *crowd);

/* Sums up the round trips that ended in the QUIET phase, or overlapped the TIMED one. Call this after
 * crowd_end. */
struct round_trips ping_pong_summary(struct ping_pong *ping_pong, enum phase phase);
