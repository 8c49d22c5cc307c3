/* Collectives, at lengths that make an MPI switch between its algorithms. */
#include "check.h"

static const int part_lengths[] = {1, 40, 1000, 9001, 150 * KIB};

static uint8_t *part(struct buffer buffer, int index) {
    return buffer.bytes + (ptrdiff_t)index * (buffer.length / ranks);
}

/* A part for each rank, whose id is that rank. */
static struct buffer parts_for_all(int length) {
    struct buffer out = blank(length * ranks);
    for (int peer = 0; peer < ranks; peer++)
        fill(part(out, peer), length, rank, peer);
    return out;
}

static void consume_parts_from_all(struct buffer in, int id) {
    for (int peer = 0; peer < ranks; peer++)
        expect_filled(part(in, peer), in.length / ranks, peer, id);
    release(in);
}

void check_broadcast(void) {
    for (int i = 0; i < PROTOCOLS; i++) {
        int root = i % ranks, length = protocol_lengths[i];
        struct buffer buffer = rank == root ? message(length, i) : blank(length);
        MPI_Bcast(buffer.bytes, length, MPI_BYTE, root, WORLD);
        consume(buffer, length, root, i);
    }

    struct buffer buffers[PROTOCOLS];
    MPI_Request requests[PROTOCOLS];
    for (int i = 0; i < PROTOCOLS; i++) {
        buffers[i] = rank == i % ranks ? message(protocol_lengths[i], -i) : blank(protocol_lengths[i]);
        MPI_Ibcast(buffers[i].bytes, buffers[i].length, MPI_BYTE, i % ranks, WORLD, &requests[i]);
    }
    for (int i = PROTOCOLS - 1; i >= 0; i--) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        consume(buffers[i], buffers[i].length, i % ranks, -i);
    }
}

void check_gather_scatter(void) {
    for (int i = 0; i < LENGTH(part_lengths); i++) {
        int root = i % ranks, length = part_lengths[i];
        struct buffer own = message(length, i), all = blank(length * ranks);
        MPI_Allgather(own.bytes, length, MPI_BYTE, all.bytes, length, MPI_BYTE, WORLD);
        consume_parts_from_all(all, i);

        all = blank(length * ranks);
        MPI_Gather(own.bytes, length, MPI_BYTE, all.bytes, length, MPI_BYTE, root, WORLD);
        if (rank == root)
            consume_parts_from_all(all, i);
        else
            consume(all, 0, root, i);
        release(own);

        all = parts_for_all(length);
        own = blank(length);
        MPI_Scatter(all.bytes, length, MPI_BYTE, own.bytes, length, MPI_BYTE, root, WORLD);
        consume(own, length, root, rank);
        release(all);
    }
}

/* XORs away the messages of the ranks below `end`, which leaves rank 0's if the reduction was right. */
static void consume_xor(struct buffer in, int end, int id) {
    struct buffer term = blank(in.length);
    for (int peer = 1; peer < end; peer++) {
        fill(term.bytes, term.length, peer, id);
        for (int i = 0; i < in.length; i++)
            in.bytes[i] ^= term.bytes[i];
    }
    release(term);
    consume(in, in.length, 0, id);
}

void check_reductions(void) {
    for (int i = 0; i < LENGTH(part_lengths); i++) {
        int root = i % ranks, length = part_lengths[i];
        struct buffer out = message(length, i), in = blank(length);
        MPI_Allreduce(out.bytes, in.bytes, length, MPI_BYTE, MPI_BXOR, WORLD);
        consume_xor(in, ranks, i);

        in = blank(length);
        MPI_Scan(out.bytes, in.bytes, length, MPI_BYTE, MPI_BXOR, WORLD);
        consume_xor(in, rank + 1, i);

        in = blank(length);
        MPI_Reduce(out.bytes, in.bytes, length, MPI_BYTE, MPI_BXOR, root, WORLD);
        if (rank == root)
            consume_xor(in, ranks, i);
        else
            release(in);
        release(out);

        out = parts_for_all(length);
        in = blank(length);
        MPI_Reduce_scatter_block(out.bytes, in.bytes, length, MPI_BYTE, MPI_BXOR, WORLD);
        consume_xor(in, ranks, rank);
        release(out);
    }
}

void check_alltoall(void) {
    for (int i = 0; i < LENGTH(part_lengths); i++) {
        int length = part_lengths[i];
        struct buffer out = parts_for_all(length), in = blank(length * ranks);
        MPI_Alltoall(out.bytes, length, MPI_BYTE, in.bytes, length, MPI_BYTE, WORLD);
        consume_parts_from_all(in, rank);
        release(out);
    }
}

/* Each part is picked out by a subarray type, as the transposes of parallel FFTs do it. */
void check_alltoallw(void) {
    int ones[ranks], zeros[ranks];
    MPI_Datatype types[ranks];
    for (int i = 0; i < LENGTH(part_lengths); i++) {
        int length = part_lengths[i];
        struct buffer out = parts_for_all(length), in = blank(length * ranks);
        for (int peer = 0; peer < ranks; peer++) {
            int start = peer * length;
            ones[peer] = 1;
            zeros[peer] = 0;
            MPI_Type_create_subarray(1, &out.length, &length, &start, MPI_ORDER_C, MPI_BYTE, &types[peer]);
            MPI_Type_commit(&types[peer]);
        }
        MPI_Alltoallw(out.bytes, ones, zeros, types, in.bytes, ones, zeros, types, WORLD);
        consume_parts_from_all(in, rank);
        release(out);
        for (int peer = 0; peer < ranks; peer++)
            MPI_Type_free(&types[peer]);
    }
}
