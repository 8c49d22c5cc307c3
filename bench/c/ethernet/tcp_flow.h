/* Runs one flow over plain TCP sockets from host-c to host-a, from the warm-up until the last phase. */
#pragma once

#include "crowd.h"

struct tcp_flow {
    _Atomic bool is_listening;
    _Atomic uint64_t received_bytes;
};

struct tcp_flow *tcp_flow_start(const struct crowd *crowd);
