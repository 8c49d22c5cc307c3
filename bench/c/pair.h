/* Two pinned processes, and a socket between them for everything that is not measured. */
#pragma once

#include "options.h"

#include <stddef.h>

/* The leader's clock gives the result. */
enum rank { LEADER, FOLLOWER };

struct pair {
    enum rank rank;
    int socket;
    /* If set, called while an exchange waits: the other process may need this one's progress to get there. */
    void (*idle)(void *context);
    void *idle_context;
};

/* Returns in both of two new processes. The caller stays behind, and exits when they have. */
struct pair pair_start(const struct options *options);

/* Swaps `bytes` with the other process, which makes it a barrier too. */
void pair_exchange(const struct pair *pair, const void *mine, void *theirs, size_t bytes);

double pair_exchange_number(const struct pair *pair, double mine);

void pair_barrier(const struct pair *pair);
