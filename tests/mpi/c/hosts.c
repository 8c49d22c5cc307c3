/* The MPI's view of which ranks share a host, and the memory that those can share. */
#include "check.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct host {
    char name[HOST_NAME_MAX + 1];
};

/* The system's name for each rank's host, which does not depend on the MPI's view. */
static struct host *hosts;

void learn_hosts(void) {
    struct host own = {{0}};
    hosts = calloc(ranks, sizeof own);
    if (!hosts || gethostname(own.name, sizeof own.name) != 0)
        fail("cannot learn the host's name");
    MPI_Allgather(&own, sizeof own, MPI_CHAR, hosts, sizeof own, MPI_CHAR, WORLD);
}

bool is_on_this_host(int peer) {
    return strcmp(hosts[peer].name, hosts[rank].name) == 0;
}

/* Fills in the world ranks on this host, in order, and returns their number. */
static int list_neighbours(int *neighbours) {
    int count = 0;
    for (int peer = 0; peer < ranks; peer++)
        if (is_on_this_host(peer))
            neighbours[count++] = peer;
    return count;
}

MPI_Comm split_by_host_name(void) {
    int first = 0;
    while (!is_on_this_host(first))
        first++;
    MPI_Comm host;
    MPI_Comm_split(WORLD, first, rank, &host);
    return host;
}

void check_split_type(void) {
    int neighbours[ranks], members[ranks], size;
    int count = list_neighbours(neighbours);
    MPI_Comm host;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &size);
    if (size != count)
        fail("MPI_Comm_split_type gave %d of the %d ranks on this host", size, count);
    MPI_Allgather(&rank, 1, MPI_INT, members, 1, MPI_INT, host);
    for (int i = 0; i < count; i++)
        CHECK_EQ(members[i], neighbours[i]);
    MPI_Comm_free(&host);
}

static void synchronize(MPI_Win window, MPI_Comm host) {
    MPI_Win_sync(window);
    MPI_Barrier(host);
    MPI_Win_sync(window);
}

static uint8_t *segment_of(MPI_Win window, int member, int length) {
    MPI_Aint size;
    int unit;
    uint8_t *segment;
    MPI_Win_shared_query(window, member, &size, &unit, (void *)&segment);
    CHECK_EQ(size, length);
    return segment;
}

/* Each rank stores into the next one's segment, and then loads from every segment. */
void check_shared_window(void) {
    enum { SEGMENT = 12 * KIB };
    int neighbours[ranks], own_index, count;
    MPI_Comm host = split_by_host_name();
    MPI_Allgather(&rank, 1, MPI_INT, neighbours, 1, MPI_INT, host);
    MPI_Comm_size(host, &count);
    MPI_Comm_rank(host, &own_index);

    uint8_t *own_segment;
    MPI_Win window;
    MPI_Win_allocate_shared(SEGMENT, 1, MPI_INFO_NULL, host, (void *)&own_segment, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    fill(segment_of(window, (own_index + 1) % count, SEGMENT), SEGMENT, rank, 0);
    synchronize(window, host);

    /* No transport carries these bytes, so they are compared without being counted. */
    struct buffer expected = blank(SEGMENT);
    for (int writer = 0; writer < count; writer++) {
        fill(expected.bytes, SEGMENT, neighbours[writer], 0);
        if (memcmp(segment_of(window, (writer + 1) % count, SEGMENT), expected.bytes, SEGMENT) != 0)
            fail("what rank %d stored in the shared window is not there", neighbours[writer]);
    }
    CHECK_EQ(segment_of(window, own_index, SEGMENT) == own_segment, true);
    release(expected);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}
