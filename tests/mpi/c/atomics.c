/* One-sided updates that every rank aims at the same memory at once. */
#include "check.h"

#include <stdlib.h>

enum { ROUNDS = 10, HOME = 0 };

struct cells {
    int64_t *values;
    MPI_Win window;
};

static struct cells zeroed_cells(int count) {
    struct cells cells = {.values = calloc(count, sizeof(int64_t))};
    if (!cells.values)
        fail("out of memory");
    MPI_Win_create(cells.values, count * (MPI_Aint)sizeof(int64_t), sizeof(int64_t), MPI_INFO_NULL, WORLD,
                   &cells.window);
    return cells;
}

static void close_cells(struct cells cells) {
    MPI_Win_free(&cells.window);
    free(cells.values);
}

static int64_t read_when_all_are_done(struct cells cells, int index) {
    int64_t value;
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, HOME, 0, cells.window);
    MPI_Get(&value, 1, MPI_INT64_T, HOME, index, 1, MPI_INT64_T, cells.window);
    MPI_Win_unlock(HOME, cells.window);
    return value;
}

static void accumulate_under_a_fence(int count) {
    struct cells cells = zeroed_cells(count);
    int64_t terms[count];
    for (int i = 0; i < count; i++)
        terms[i] = (int64_t)(rank + 1) * (i + 1);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, cells.window);
    for (int peer = 0; peer < ranks; peer++)
        MPI_Accumulate(terms, count, MPI_INT64_T, peer, 0, count, MPI_INT64_T, MPI_SUM, cells.window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, cells.window);
    for (int i = 0; i < count; i++)
        EXPECT_EQUAL(cells.values[i], (long)ranks * (ranks + 1) / 2 * (i + 1));
    close_cells(cells);
}

/* Fetch-and-add must hand out each number once. */
static void draw_tickets(void) {
    struct cells cells = zeroed_cells(1);
    int64_t one = 1, mine[ROUNDS], all[ROUNDS * ranks];
    MPI_Win_lock_all(0, cells.window);
    for (int i = 0; i < ROUNDS; i++)
        MPI_Fetch_and_op(&one, &mine[i], MPI_INT64_T, HOME, 0, MPI_SUM, cells.window);
    MPI_Win_unlock_all(cells.window);
    MPI_Allgather(mine, ROUNDS, MPI_INT64_T, all, ROUNDS, MPI_INT64_T, WORLD);
    for (int ticket = 0; ticket < ROUNDS * ranks; ticket++) {
        int holders = 0;
        for (int i = 0; i < ROUNDS * ranks; i++)
            holders += all[i] == ticket;
        EXPECT_EQUAL(holders, 1);
    }
    close_cells(cells);
}

/* In each round one rank wins a cell, and the others learn which. */
static void hold_elections(void) {
    struct cells cells = zeroed_cells(ROUNDS);
    int64_t vacant = 0, candidate = rank + 1, found[ROUNDS];
    MPI_Win_lock_all(0, cells.window);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Compare_and_swap(&candidate, &vacant, &found[i], MPI_INT64_T, HOME, i, cells.window);
        MPI_Win_flush(HOME, cells.window);
    }
    MPI_Win_unlock_all(cells.window);
    for (int i = 0; i < ROUNDS; i++)
        EXPECT_EQUAL(found[i] == vacant ? candidate : found[i], read_when_all_are_done(cells, i));
    close_cells(cells);
}

/* Only the lock keeps these increments from being lost. */
static void count_under_a_lock(void) {
    struct cells cells = zeroed_cells(1);
    for (int i = 0; i < ROUNDS; i++) {
        int64_t count;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, HOME, 0, cells.window);
        MPI_Get(&count, 1, MPI_INT64_T, HOME, 0, 1, MPI_INT64_T, cells.window);
        MPI_Win_flush(HOME, cells.window);
        count++;
        MPI_Put(&count, 1, MPI_INT64_T, HOME, 0, 1, MPI_INT64_T, cells.window);
        MPI_Win_unlock(HOME, cells.window);
    }
    EXPECT_EQUAL(read_when_all_are_done(cells, 0), (long)ROUNDS * ranks);
    close_cells(cells);
}

void check_atomics(void) {
    static const int counts[] = {1, 9, 5000};
    for (int i = 0; i < LENGTH(counts); i++)
        accumulate_under_a_fence(counts[i]);
    draw_tickets();
    hold_elections();
    count_under_a_lock();
}
