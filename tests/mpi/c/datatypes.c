/* Derived types, which an MPI either packs or hands to its provider as a vector. */
#include "check.h"

struct layout {
    int blocks, block_length, gap;
};

static int offset_of(struct layout layout, int block) {
    return block * (layout.block_length + layout.gap);
}

static MPI_Datatype type_of(struct layout layout) {
    MPI_Datatype type;
    MPI_Type_vector(layout.blocks, layout.block_length, offset_of(layout, 1), MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void exchange_blocks(int blocks, int block_length, int send_gap, int receive_gap) {
    struct layout sent = {blocks, block_length, send_gap}, received = {blocks, block_length, receive_gap};
    struct buffer out = message(offset_of(sent, blocks), -1), in = blank(offset_of(received, blocks));
    MPI_Datatype send_type = type_of(sent), receive_type = type_of(received);
    MPI_Status status;
    for (int i = 0; i < blocks; i++)
        fill(out.bytes + offset_of(sent, i), block_length, rank, i);

    MPI_Sendrecv(out.bytes, 1, send_type, next, 0, in.bytes, 1, receive_type, previous, 0, WORLD, &status);

    expect_envelope(&status, previous, 0, blocks * block_length);
    for (int i = 0; i < blocks; i++) {
        expect_filled(in.bytes + offset_of(received, i), block_length, previous, i);
        expect_blank(in.bytes + offset_of(received, i) + block_length, receive_gap);
    }
    MPI_Type_free(&send_type);
    MPI_Type_free(&receive_type);
    release(in);
    release(out);
}

void check_datatypes(void) {
    /* The counts straddle the provider's limit of 8 pieces to a vector. */
    static const int block_counts[] = {2, 8, 9, 50};
    static const int block_lengths[] = {3, 500, 4 * KIB + 1, 40 * KIB};
    for (int i = 0; i < LENGTH(block_counts); i++) {
        for (int j = 0; j < LENGTH(block_lengths); j++) {
            exchange_blocks(block_counts[i], block_lengths[j], 5, 0);
            exchange_blocks(block_counts[i], block_lengths[j], 0, 13);
            exchange_blocks(block_counts[i], block_lengths[j], 5, 13);
        }
    }
}
