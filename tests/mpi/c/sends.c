/* Each way to send, at lengths around every protocol threshold. */
#include "check.h"

#include <pthread.h>

typedef int send_function(const void *, int, MPI_Datatype, int, int, MPI_Comm);

/* Thresholds sit at powers of two, or a header's length below one. */
static void for_each_length(void (*exchange)(int length)) {
    static const int offsets[] = {-64, -40, -24, -16, -8, -1, 0, 1};
    for (int length = 0; length <= 130; length++)
        exchange(length);
    for (int power = 256; power <= 256 * KIB; power *= 2)
        for (int i = 0; i < LENGTH(offsets); i++)
            exchange(power + offsets[i]);
    exchange(MIB);
    exchange(5 * MIB + 7);
}

static int tag_for(int length) {
    return length % 32749;
}

static void pass_on(send_function *send, int length) {
    int tag = tag_for(length);
    bool sends_first = rank % 2 == 0;
    if (!sends_first)
        receive(length, previous, tag);
    struct buffer out = message(length, tag);
    send(out.bytes, length, MPI_BYTE, next, tag, WORLD);
    release(out);
    if (sends_first)
        receive(length, previous, tag);
}

static void send_blocking(int length) {
    pass_on(MPI_Send, length);
}

void check_blocking(void) {
    for_each_length(send_blocking);
}

static void send_synchronous(int length) {
    pass_on(MPI_Ssend, length);
}

static void expect_send_to_await_its_receive(int length) {
    struct buffer out = message(length, 0);
    MPI_Request request;
    int done;
    MPI_Issend(out.bytes, length, MPI_BYTE, next, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK_EQ(done, false);
    MPI_Barrier(WORLD);
    receive(length, previous, 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    release(out);
}

void check_synchronous(void) {
    for_each_length(send_synchronous);
    for (int i = 0; i < PROTOCOLS; i++)
        expect_send_to_await_its_receive(protocol_lengths[i]);
}

/* The receive is posted first, and is longer than the message. */
static void exchange(int receiver, int sender, int tag, int length) {
    struct buffer in = blank(length + 100);
    struct outbox outbox = outbox_for(1);
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(in.bytes, in.length, MPI_BYTE, sender, tag, WORLD, &request);
    post(&outbox, receiver, tag, length, length + tag);
    drain(&outbox);
    MPI_Wait(&request, &status);
    expect_envelope(&status, sender, tag, length);
    consume(in, length, sender, length + tag);
}

static void exchange_with_neighbours(int length) {
    exchange(previous, next, 0, length);
}

void check_nonblocking(void) {
    for_each_length(exchange_with_neighbours);
}

static void exchange_with_self(int length) {
    exchange(rank, rank, 0, length);
}

void check_self(void) {
    for_each_length(exchange_with_self);
}

void check_persistent(void) {
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_lengths[i];
        struct buffer in = blank(length), out = blank(length);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Recv_init(in.bytes, length, MPI_BYTE, previous, i, WORLD, &requests[0]);
        MPI_Send_init(out.bytes, length, MPI_BYTE, next, i, WORLD, &requests[1]);
        for (int round = 0; round < 4; round++) {
            fill(out.bytes, length, rank, round);
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            expect_envelope(&statuses[0], previous, i, length);
            expect_filled(in.bytes, length, previous, round);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
        release(in);
        release(out);
    }
}

static void *exchange_on_own_tag(void *tag) {
    for (int round = 0; round < 10 * PROTOCOLS; round++)
        exchange(next, previous, *(int *)tag, protocol_lengths[round % PROTOCOLS] + round);
    return NULL;
}

void check_threads(void) {
    int tags[] = {1, 2, 3};
    pthread_t threads[LENGTH(tags)];
    for (int i = 0; i < LENGTH(tags); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, exchange_on_own_tag, &tags[i]), 0);
    for (int i = 0; i < LENGTH(tags); i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
}
