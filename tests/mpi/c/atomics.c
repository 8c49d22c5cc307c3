/* One-sided updates that every rank aims at the same memory at once. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 10, HOME = 0 };

/* The ranks that share the windows. An MPI chooses how to serve a window by them, and by who gave the memory.
 */
struct team {
    MPI_Comm comm;
    int rank, size;
    bool allocates;
};

struct cells {
    int64_t *values;
    MPI_Win window;
    struct team team;
};

static struct cells zeroed_cells(struct team team, int count) {
    struct cells cells = {.team = team};
    MPI_Aint length = count * (MPI_Aint)sizeof(int64_t);
    if (team.allocates) {
        MPI_Win_allocate(length, sizeof(int64_t), MPI_INFO_NULL, team.comm, (void *)&cells.values,
                         &cells.window);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, team.rank, 0, cells.window);
        memset(cells.values, 0, length);
        MPI_Win_unlock(team.rank, cells.window);
        MPI_Barrier(team.comm);
        return cells;
    }
    cells.values = calloc(count, sizeof(int64_t));
    if (!cells.values)
        fail("out of memory");
    MPI_Win_create(cells.values, length, sizeof(int64_t), MPI_INFO_NULL, team.comm, &cells.window);
    return cells;
}

static void close_cells(struct cells cells) {
    MPI_Win_free(&cells.window);
    if (!cells.team.allocates)
        free(cells.values);
}

static int64_t read_when_all_are_done(struct cells cells, int index) {
    int64_t value;
    MPI_Barrier(cells.team.comm);
    MPI_Win_lock(MPI_LOCK_SHARED, HOME, 0, cells.window);
    MPI_Get(&value, 1, MPI_INT64_T, HOME, index, 1, MPI_INT64_T, cells.window);
    MPI_Win_unlock(HOME, cells.window);
    return value;
}

static void accumulate_under_a_fence(struct team team, int count) {
    struct cells cells = zeroed_cells(team, count);
    int64_t terms[count];
    for (int i = 0; i < count; i++)
        terms[i] = (int64_t)(team.rank + 1) * (i + 1);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, cells.window);
    for (int peer = 0; peer < team.size; peer++)
        MPI_Accumulate(terms, count, MPI_INT64_T, peer, 0, count, MPI_INT64_T, MPI_SUM, cells.window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, cells.window);
    for (int i = 0; i < count; i++)
        CHECK_EQ(cells.values[i], (long)team.size * (team.size + 1) / 2 * (i + 1));
    close_cells(cells);
}

/* Fetch-and-add must hand out each number once. */
static void draw_tickets(struct team team) {
    struct cells cells = zeroed_cells(team, 1);
    int64_t one = 1, mine[ROUNDS], all[ROUNDS * team.size];
    MPI_Win_lock_all(0, cells.window);
    for (int i = 0; i < ROUNDS; i++)
        MPI_Fetch_and_op(&one, &mine[i], MPI_INT64_T, HOME, 0, MPI_SUM, cells.window);
    MPI_Win_unlock_all(cells.window);
    MPI_Allgather(mine, ROUNDS, MPI_INT64_T, all, ROUNDS, MPI_INT64_T, team.comm);
    for (int ticket = 0; ticket < ROUNDS * team.size; ticket++) {
        int holders = 0;
        for (int i = 0; i < ROUNDS * team.size; i++)
            holders += all[i] == ticket;
        CHECK_EQ(holders, 1);
    }
    close_cells(cells);
}

/* In each round one rank wins a cell, and the others learn which. */
static void hold_elections(struct team team) {
    struct cells cells = zeroed_cells(team, ROUNDS);
    int64_t vacant = 0, candidate = team.rank + 1, found[ROUNDS];
    MPI_Win_lock_all(0, cells.window);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Compare_and_swap(&candidate, &vacant, &found[i], MPI_INT64_T, HOME, i, cells.window);
        MPI_Win_flush(HOME, cells.window);
    }
    MPI_Win_unlock_all(cells.window);
    for (int i = 0; i < ROUNDS; i++)
        CHECK_EQ(found[i] == vacant ? candidate : found[i], read_when_all_are_done(cells, i));
    close_cells(cells);
}

/* Only the lock keeps these increments from being lost. */
static void count_under_a_lock(struct team team) {
    struct cells cells = zeroed_cells(team, 1);
    for (int i = 0; i < ROUNDS; i++) {
        int64_t count;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, HOME, 0, cells.window);
        MPI_Get(&count, 1, MPI_INT64_T, HOME, 0, 1, MPI_INT64_T, cells.window);
        MPI_Win_flush(HOME, cells.window);
        count++;
        MPI_Put(&count, 1, MPI_INT64_T, HOME, 0, 1, MPI_INT64_T, cells.window);
        MPI_Win_unlock(HOME, cells.window);
    }
    CHECK_EQ(read_when_all_are_done(cells, 0), (long)ROUNDS * team.size);
    close_cells(cells);
}

static void update_together(MPI_Comm comm) {
    static const int counts[] = {1, 9, 5000};
    struct team team = {.comm = comm};
    MPI_Comm_rank(comm, &team.rank);
    MPI_Comm_size(comm, &team.size);
    for (int allocates = 0; allocates < 2; allocates++) {
        team.allocates = allocates;
        for (int i = 0; i < LENGTH(counts); i++)
            accumulate_under_a_fence(team, counts[i]);
        draw_tickets(team);
        hold_elections(team);
        count_under_a_lock(team);
    }
}

void check_atomics(void) {
    update_together(WORLD);
}

void check_host_atomics(void) {
    MPI_Comm host = split_by_host_name();
    update_together(host);
    MPI_Comm_free(&host);
}
