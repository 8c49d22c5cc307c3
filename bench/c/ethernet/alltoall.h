/* Has every member send one message to every other, round after round. */
#pragma once

#include "crowd.h"

struct alltoall {
    /* Member 0 sets this before it starts that round, so the others find it set when they have finished it.
     */
    _Atomic uint64_t last_round;
    /* These are member 0's timed rounds. They are valid after crowd_end. */
    uint64_t timed_rounds;
    double seconds;
};

/* Fills the hosts in turn with all the crowd's members, which take the two CPUs in turn. */
struct alltoall *alltoall_start(struct crowd *crowd);
