// Reads the counts, the log of calls and the complaints.
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "../common/world.h"

void standin_set_rank(int rank) {
    char text[16];
    snprintf(text, sizeof text, "%d", rank);
    MUST(rank >= 0 && rank < RANKS && setenv(RANK_VARIABLE, text, true) == 0);
}

struct standin_counts standin_counts(int rank, int adapter) {
    MUST(enter_world() && rank >= 0 && rank < RANKS && adapter >= 0 && adapter < STANDIN_ADAPTERS);
    return world->ranks[rank][adapter].counts;
}

size_t standin_call_count(void) {
    MUST(enter_world());
    size_t count = world->call_count;
    return MIN(count, LOG_LENGTH);
}

const struct standin_call *standin_calls(void) {
    MUST(enter_world());
    return world->calls;
}

const char *standin_take_complaint(void) {
    MUST(enter_world());
    return atomic_exchange(&world->complaints, 0) ? world->last_complaint : NULL;
}
