/* A distributed matrix, moved between slabs of rows and of columns by MPI_Alltoallw, as a parallel FFT does.
 */
#include "check.h"

enum { ROUNDS = 100 };

/* One rank's part of the matrix, cut along one axis into a square tile for each rank. */
struct slab {
    struct buffer buffer;
    int shape[2], cut_axis, side;
};

static struct slab blank_slab(int side, int cut_axis) {
    struct slab slab = {blank(side * side * ranks), {side, side}, cut_axis, side};
    slab.shape[cut_axis] *= ranks;
    return slab;
}

static uint8_t *tile_row(struct slab slab, int tile, int row) {
    int start[2] = {row, 0};
    start[slab.cut_axis] += tile * slab.side;
    return slab.buffer.bytes + (ptrdiff_t)start[0] * slab.shape[1] + start[1];
}

static MPI_Datatype tile_type(struct slab slab, int tile) {
    int square[2] = {slab.side, slab.side}, start[2] = {0, 0};
    start[slab.cut_axis] = tile * slab.side;
    MPI_Datatype type;
    MPI_Type_create_subarray(2, slab.shape, square, start, MPI_ORDER_C, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static int row_id(int round, int receiver, int row) {
    return (row * ranks + receiver) * ROUNDS + round;
}

static void transpose(int round, int side, int cut_axis) {
    struct slab out = blank_slab(side, cut_axis), in = blank_slab(side, 1 - cut_axis);
    int ones[ranks], zeros[ranks];
    MPI_Datatype sent[ranks], received[ranks];
    for (int peer = 0; peer < ranks; peer++) {
        ones[peer] = 1;
        zeros[peer] = 0;
        sent[peer] = tile_type(out, peer);
        received[peer] = tile_type(in, peer);
        for (int row = 0; row < side; row++)
            fill(tile_row(out, peer, row), side, rank, row_id(round, peer, row));
    }

    MPI_Alltoallw(out.buffer.bytes, ones, zeros, sent, in.buffer.bytes, ones, zeros, received, WORLD);

    for (int peer = 0; peer < ranks; peer++) {
        for (int row = 0; row < side; row++)
            expect_filled(tile_row(in, peer, row), side, peer, row_id(round, rank, row));
        MPI_Type_free(&sent[peer]);
        MPI_Type_free(&received[peer]);
    }
    release(out.buffer);
    release(in.buffer);
}

void check_transposes(void) {
    static const int sides[] = {2, 7, 33, 130, 400};
    for (int round = 0; round < ROUNDS; round++)
        transpose(round, sides[round % LENGTH(sides)], round % 2);
}
