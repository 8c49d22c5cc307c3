/* The pair is the ranks of an MPI job, which take the two CPUs in turn. */
#include "pair.h"

#include "process.h"
#include "support.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

struct pair pair_start(const struct plan *plan) {
    if (plan->namespaces[LEADER])
        quit(STATUS_USAGE, "--netns: under MPI the launcher chooses the hosts");
    int member = 0;
    int members = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &member);
    MPI_Comm_size(MPI_COMM_WORLD, &members);
    if (members < 2 || (members > 2 && options_family(plan->measurements) != COLLECTIVES))
        quit(STATUS_USAGE, "needs two ranks, or for a collective two or more");

    int turn = member % 2;
    int cpu = plan->cpus[turn] == ANY_CPU ? process_allowed_cpu(turn) : plan->cpus[turn];
    /* With no CPU to choose, the launcher has pinned the rank already. */
    if (cpu != ANY_CPU)
        process_pin(cpu);
    return (struct pair){
        .rank = member == 0 ? LEADER : FOLLOWER, .member = (size_t)member, .members = (size_t)members};
}

void pair_finish(void) {
    MPI_Finalize();
}

/* Every follower gets the leader's bytes, and the leader gets those of the first follower. */
void pair_exchange(const struct pair *pair, const void *mine, void *theirs, size_t bytes) {
    char *all = calloc(pair->members, bytes);
    if (!all)
        quit(STATUS_FAILED, "out of memory");
    MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
    memcpy(theirs, pair->rank == LEADER ? all + bytes : all, bytes);
    free(all);
}
