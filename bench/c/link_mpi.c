/* Messages and collectives through an MPI, whose default error handler ends the job at any failure. */
#include "link.h"

#include "support.h"

#include <mpi.h>
#include <stdio.h>

struct link {
    int peer;
    /* A round trip uses MPI_Send and MPI_Recv, as the usual latency benchmarks do. */
    bool blocks;
    int started;
    MPI_Request requests[MAX_IN_FLIGHT];
    /* Where MPI_STATUSES_IGNORE is a constant pointer, GCC takes it for an array that is too short. */
    MPI_Status *no_statuses;
};

struct link *link_create(const struct options *options) {
    if (!options_are_plain(options))
        quit(STATUS_UNSUPPORTED, "only plain speeds are measured through MPI");
    struct link *link = allocate(sizeof *link);
    link->no_statuses = MPI_STATUSES_IGNORE;
    return link;
}

void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes) {
    (void)memory, (void)bytes;
    link->peer = pair->rank == LEADER ? FOLLOWER : LEADER;
}

void link_adapt(struct link *link, const struct options *options) {
    link->blocks = options->operation == ROUND_TRIP;
}

void link_describe(const struct link *link) {
    (void)link;
    printf("provider=mpi");
}

static int kind_of(uint64_t tag) {
    return (int)(tag >> TAG_KIND_SHIFT);
}

/* An empty message ends a window, and no wait need follow it. */
void link_send(struct link *link, const void *buffer, size_t size, uint64_t tag) {
    if (link->blocks || size == 0)
        MPI_Send(buffer, (int)size, MPI_BYTE, link->peer, kind_of(tag), MPI_COMM_WORLD);
    else
        MPI_Isend(buffer, (int)size, MPI_BYTE, link->peer, kind_of(tag), MPI_COMM_WORLD,
                  &link->requests[link->started++]);
}

void link_receive(struct link *link, void *buffer, size_t size, uint64_t tag) {
    if (link->blocks)
        MPI_Recv(buffer, (int)size, MPI_BYTE, link->peer, kind_of(tag), MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Irecv(buffer, (int)size, MPI_BYTE, link->peer, kind_of(tag), MPI_COMM_WORLD,
                  &link->requests[link->started++]);
}

void link_wait(struct link *link) {
    if (link->started > 0)
        MPI_Waitall(link->started, link->requests, link->no_statuses);
    link->started = 0;
}

void link_collective(struct link *link, enum operation operation, const void *mine, void *result,
                     size_t size) {
    (void)link;
    if (operation == ALLREDUCE)
        MPI_Allreduce(mine, result, (int)(size / sizeof(uint64_t)), MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    else if (operation == ALLTOALL)
        MPI_Alltoall(mine, (int)size, MPI_BYTE, result, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    else
        MPI_Barrier(MPI_COMM_WORLD);
}
