/* Derived types in each kind of send and receive, since an MPI packs and unpacks separately in each. */
#include "check.h"

enum send_call { SEND, ISSEND, PERSISTENT_SEND, SEND_CALLS };
enum receive_call { RECV, PERSISTENT_RECV, MRECV, IMRECV };

static MPI_Request start_send(enum send_call call, const void *memory, int count, MPI_Datatype type) {
    MPI_Request request;
    if (call == PERSISTENT_SEND) {
        MPI_Send_init(memory, count, type, next, 0, WORLD, &request);
        MPI_Start(&request);
    } else if (call == ISSEND) {
        MPI_Issend(memory, count, type, next, 0, WORLD, &request);
    } else {
        MPI_Isend(memory, count, type, next, 0, WORLD, &request);
    }
    return request;
}

static void finish(MPI_Request request, MPI_Status *status) {
    MPI_Wait(&request, status);
    if (request != MPI_REQUEST_NULL)
        MPI_Request_free(&request);
}

static MPI_Status receive_one(enum receive_call call, void *memory, MPI_Datatype type) {
    MPI_Status status;
    MPI_Request request;
    MPI_Message claimed;
    switch (call) {
    case RECV:
        MPI_Recv(memory, 1, type, previous, 0, WORLD, &status);
        break;
    case PERSISTENT_RECV:
        MPI_Recv_init(memory, 1, type, previous, 0, WORLD, &request);
        MPI_Start(&request);
        finish(request, &status);
        break;
    case MRECV:
        MPI_Mprobe(previous, 0, WORLD, &claimed, MPI_STATUS_IGNORE);
        MPI_Mrecv(memory, 1, type, &claimed, &status);
        break;
    case IMRECV:
        MPI_Mprobe(previous, 0, WORLD, &claimed, MPI_STATUS_IGNORE);
        MPI_Imrecv(memory, 1, type, &claimed, &request);
        finish(request, &status);
        break;
    }
    return status;
}

static void two_ints_into_a_vector(enum receive_call call) {
    const int out[] = {1, 2};
    int in[5] = {0};
    MPI_Datatype vector;
    MPI_Type_vector(2, 1, 4, MPI_INT, &vector);
    MPI_Type_commit(&vector);
    MPI_Request send = start_send(SEND, out, LENGTH(out), MPI_INT);
    receive_one(call, in, vector);
    finish(send, MPI_STATUS_IGNORE);
    if (in[0] != 1 || in[1] != 0 || in[2] != 0 || in[3] != 0 || in[4] != 2)
        fail("got %d %d %d %d %d, expected 1 0 0 0 2", in[0], in[1], in[2], in[3], in[4]);
    MPI_Type_free(&vector);
}

/* Two blocks of bytes. Without a gap the type is contiguous, which an MPI sends without packing. */
struct shape {
    int offset, block, gap;
};

static int second_block(struct shape shape) {
    return shape.offset + shape.block + shape.gap;
}

static MPI_Datatype type_of(struct shape shape) {
    const int starts[] = {shape.offset, second_block(shape)};
    MPI_Datatype type;
    MPI_Type_create_indexed_block(LENGTH(starts), shape.block, starts, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void exchange(enum send_call send_call, struct shape sent, enum receive_call receive_call,
                     struct shape received) {
    int block = sent.block;
    struct buffer out = message(second_block(sent) + block, -1), in = blank(second_block(received) + block);
    MPI_Datatype send_type = type_of(sent), receive_type = type_of(received);
    fill(out.bytes + sent.offset, block, rank, 0);
    fill(out.bytes + second_block(sent), block, rank, 1);

    MPI_Request send = start_send(send_call, out.bytes, 1, send_type);
    MPI_Status status = receive_one(receive_call, in.bytes, receive_type);
    finish(send, MPI_STATUS_IGNORE);

    expect_envelope(&status, previous, 0, 2 * block);
    expect_blank(in.bytes, received.offset);
    expect_filled(in.bytes + received.offset, block, previous, 0);
    expect_blank(in.bytes + received.offset + block, received.gap);
    expect_filled(in.bytes + second_block(received), block, previous, 1);
    MPI_Type_free(&send_type);
    MPI_Type_free(&receive_type);
    release(in);
    release(out);
}

static const int block_lengths[] = {12, 3000, 150 * KIB};

static void receive_each_shape(enum receive_call call) {
    two_ints_into_a_vector(call);
    for (int i = 0; i < LENGTH(block_lengths); i++) {
        struct shape plain = {.block = block_lengths[i]};
        exchange(SEND, plain, call, (struct shape){.block = plain.block, .gap = 13});
        exchange(SEND, plain, call, (struct shape){.block = plain.block, .offset = 7});
    }
}

void check_typed_receives(void) {
    receive_each_shape(RECV);
    receive_each_shape(PERSISTENT_RECV);
}

void check_typed_matched_receives(void) {
    receive_each_shape(MRECV);
    receive_each_shape(IMRECV);
}

void check_typed_sends(void) {
    for (enum send_call call = SEND; call < SEND_CALLS; call++) {
        for (int i = 0; i < LENGTH(block_lengths); i++) {
            struct shape plain = {.block = block_lengths[i]};
            exchange(call, (struct shape){.block = plain.block, .gap = 13}, RECV, plain);
            exchange(call, (struct shape){.block = plain.block, .offset = 7}, RECV, plain);
        }
    }
}
