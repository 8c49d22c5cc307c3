/* Put under a fence and Get under a lock. */
#include "check.h"

enum { OFFSET = 11 };

static void put_then_get(int length, int id) {
    struct buffer exposed = blank(OFFSET + length), out = message(length, id), in = blank(length);
    MPI_Win window;
    MPI_Win_create(exposed.bytes, exposed.length, 1, MPI_INFO_NULL, WORLD, &window);

    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Put(out.bytes, length, MPI_BYTE, next, OFFSET, length, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    release(out);
    expect_blank(exposed.bytes, OFFSET);
    expect_filled(exposed.bytes + OFFSET, length, previous, id);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    fill(exposed.bytes + OFFSET, length, rank, -id);
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
    MPI_Get(in.bytes, length, MPI_BYTE, next, OFFSET, length, MPI_BYTE, window);
    MPI_Win_unlock(next, window);
    consume(in, length, next, -id);

    MPI_Win_free(&window);
    release(exposed);
}

void check_one_sided(void) {
    for (int i = 1; i < PROTOCOLS; i++)
        put_then_get(protocol_lengths[i], i);
}
