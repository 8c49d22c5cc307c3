/* A pair is two pinned processes, which can exchange whatever is not measured. A program is built with
 * pair_forked.c or pair_mpi.c. Under MPI there may be several followers, for collectives. */
#pragma once

#include "options.h"

#include <stddef.h>

/* The leader's clock gives the result. */
enum rank { LEADER, FOLLOWER };

struct pair {
    enum rank rank;
    /* `member` numbers this process, from 0, among `members`. */
    size_t member;
    size_t members;
    int socket;
    /* If set, this is called while an exchange waits: the other process may need this one's progress to get
     * there. */
    void (*idle)(void *context);
    void *idle_context;
};

/* Returns in each process that takes part. */
struct pair pair_start(const struct plan *plan);

void pair_finish(void);

/* Swaps `bytes` with the other process, which makes it a barrier too. */
void pair_exchange(const struct pair *pair, const void *mine, void *theirs, size_t bytes);

double pair_exchange_number(const struct pair *pair, double mine);

void pair_barrier(const struct pair *pair);

/* Returns zeroed memory that both see, even from two pretend hosts. */
void *pair_share(const struct pair *pair, size_t bytes);
