/* Streams messages without a pause from some hosts to host-a, from the warm-up until the last phase. Every
 * byte is written and checked. */
#pragma once

#include "crowd.h"

struct streams {
    size_t senders;
    _Atomic uint64_t received_bytes;
    /* A sender adds to these two, in this order, once it has stopped. */
    _Atomic uint64_t sent_bytes;
    _Atomic size_t stopped_senders;
};

/* Member 0 receives on the first CPU. Members 1 to `senders` send from the hosts with those numbers, on the
 * second. */
struct streams *streams_start(struct crowd *crowd, size_t senders);
