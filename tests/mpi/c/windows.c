/* The other kinds of window and of epoch, which an MPI may give to another component than one_sided.c
 * reaches. */
#include "check.h"

enum { LENGTH_PUT = 70001 };

static MPI_Group group_of(int peer) {
    MPI_Group world, group;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &peer, &group);
    MPI_Group_free(&world);
    return group;
}

/* Puts to the next rank in a post-start-complete-wait epoch, then gets the same bytes back under a lock. */
static void put_and_get_back(MPI_Win window, const uint8_t *exposed, MPI_Aint target, int id) {
    struct buffer out = message(LENGTH_PUT, id), in = blank(LENGTH_PUT);
    MPI_Group origins = group_of(previous), targets = group_of(next);
    MPI_Win_post(origins, 0, window);
    MPI_Win_start(targets, 0, window);
    MPI_Put(out.bytes, out.length, MPI_BYTE, next, target, out.length, MPI_BYTE, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    expect_filled(exposed, LENGTH_PUT, previous, id);
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
    MPI_Get(in.bytes, in.length, MPI_BYTE, next, target, in.length, MPI_BYTE, window);
    MPI_Win_unlock(next, window);
    consume(in, LENGTH_PUT, rank, id);
    release(out);
    MPI_Group_free(&origins);
    MPI_Group_free(&targets);
    MPI_Barrier(WORLD);
}

void check_allocated_window(void) {
    uint8_t *exposed;
    MPI_Win window;
    MPI_Win_allocate(LENGTH_PUT, 1, MPI_INFO_NULL, WORLD, (void *)&exposed, &window);
    put_and_get_back(window, exposed, 0, 1);
    MPI_Win_free(&window);
}

void check_dynamic_window(void) {
    struct buffer exposed = blank(LENGTH_PUT);
    MPI_Win window;
    MPI_Aint own_address, target;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, exposed.bytes, exposed.length);
    MPI_Get_address(exposed.bytes, &own_address);
    MPI_Sendrecv(&own_address, 1, MPI_AINT, previous, 0, &target, 1, MPI_AINT, next, 0, WORLD,
                 MPI_STATUS_IGNORE);
    put_and_get_back(window, exposed.bytes, target, 2);
    MPI_Win_detach(window, exposed.bytes);
    MPI_Win_free(&window);
    release(exposed);
}
