/* Runs messages and collectives through an MPI, whose default error handler ends the job at any failure. */
#include "backend.h"

#include "support.h"

#include <mpi.h>
#include <stdio.h>

struct backend {
    int peer;
    /* A round trip uses MPI_Send and MPI_Recv, as the usual latency benchmarks do. */
    bool blocks;
    bool meets_every_peer;
    int started;
    MPI_Request requests[MAX_IN_FLIGHT];
    /* Where MPI_STATUSES_IGNORE is a constant pointer, GCC takes it for an array that is too short. */
    MPI_Status *no_statuses;
};

struct backend *backend_create(const struct options *options) {
    if (!options_are_plain(options))
        quit(STATUS_UNSUPPORTED, "only plain speeds are measured through MPI");
    struct backend *backend = allocate(sizeof *backend);
    backend->no_statuses = MPI_STATUSES_IGNORE;
    return backend;
}

void backend_connect(struct backend *backend, const struct pair *pair, void *memory, size_t bytes) {
    (void)memory, (void)bytes;
    backend->peer = pair->rank == LEADER ? FOLLOWER : LEADER;
}

void backend_adapt(struct backend *backend, const struct options *options) {
    backend->blocks = options->operation == ROUND_TRIP;
    backend->meets_every_peer = options->measurement == FIRST_CONTACT;
}

void backend_describe(const struct backend *backend) {
    (void)backend;
    printf("provider=mpi");
}

static int kind_of(uint64_t tag) {
    return (int)(tag >> TAG_KIND_SHIFT);
}

/* An empty message ends a window, and no wait need follow it. */
void backend_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag) {
    if (backend->blocks || size == 0)
        MPI_Send(buffer, (int)size, MPI_BYTE, backend->peer, kind_of(tag), MPI_COMM_WORLD);
    else
        MPI_Isend(buffer, (int)size, MPI_BYTE, backend->peer, kind_of(tag), MPI_COMM_WORLD,
                  &backend->requests[backend->started++]);
}

void backend_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag) {
    if (backend->blocks)
        MPI_Recv(buffer, (int)size, MPI_BYTE, backend->peer, kind_of(tag), MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Irecv(buffer, (int)size, MPI_BYTE, backend->peer, kind_of(tag), MPI_COMM_WORLD,
                  &backend->requests[backend->started++]);
}

void backend_wait(struct backend *backend) {
    if (backend->started > 0)
        MPI_Waitall(backend->started, backend->requests, backend->no_statuses);
    backend->started = 0;
}

/* MPI_Alltoall would forward short parts, so that most pairs never met. */
static void exchange_with_each(const struct backend *backend, const char *mine, char *result, int size) {
    int member = 0;
    int members = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &member);
    MPI_Comm_size(MPI_COMM_WORLD, &members);
    const size_t bytes = 2 * (size_t)members * sizeof(MPI_Request);
    MPI_Request *requests = allocate(bytes);
    for (int step = 0; step < members; step++) {
        const int peer = (member + step) % members;
        const size_t offset = (size_t)peer * (size_t)size;
        MPI_Irecv(result + offset, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[step]);
        MPI_Isend(mine + offset, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[members + step]);
    }
    MPI_Waitall(2 * members, requests, backend->no_statuses);
    release(requests, bytes);
}

void backend_collective(struct backend *backend, enum operation operation, const void *mine, void *result,
                        size_t size) {
    if (backend->meets_every_peer)
        exchange_with_each(backend, mine, result, (int)size);
    else if (operation == ALLREDUCE)
        MPI_Allreduce(mine, result, (int)(size / sizeof(uint64_t)), MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    else if (operation == ALLTOALL)
        MPI_Alltoall(mine, (int)size, MPI_BYTE, result, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    else
        MPI_Barrier(MPI_COMM_WORLD);
}
