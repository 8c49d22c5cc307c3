/* Which receive gets which message. */
#include "check.h"

enum { STREAM = 3 * PROTOCOLS, STREAM_TAG = 7 };

/* Longest first, so that a short message has every chance to overtake a long one. */
static int stream_length(int position) {
    return protocol_lengths[PROTOCOLS - 1 - position % PROTOCOLS];
}

static struct outbox send_stream(void) {
    struct outbox outbox = outbox_for(STREAM);
    for (int i = 0; i < STREAM; i++)
        post(&outbox, next, STREAM_TAG, stream_length(i), i);
    return outbox;
}

/* Every receive could match every message, each through another mix of wildcards: only order decides. */
static void expect_stream_in_order(bool receives_first) {
    struct buffer in[STREAM];
    MPI_Request requests[STREAM];
    struct outbox outbox;
    if (!receives_first) {
        outbox = send_stream();
        MPI_Barrier(WORLD);
    }
    for (int i = 0; i < STREAM; i++) {
        in[i] = blank(stream_length(i) + 1);
        MPI_Irecv(in[i].bytes, in[i].length, MPI_BYTE, i & 1 ? MPI_ANY_SOURCE : previous,
                  i & 2 ? MPI_ANY_TAG : STREAM_TAG, WORLD, &requests[i]);
    }
    if (receives_first) {
        MPI_Barrier(WORLD);
        outbox = send_stream();
    }
    for (int i = 0; i < STREAM; i++) {
        MPI_Status status;
        MPI_Wait(&requests[i], &status);
        expect_envelope(&status, previous, STREAM_TAG, stream_length(i));
        consume(in[i], stream_length(i), previous, i);
    }
    drain(&outbox);
}

void check_order(void) {
    expect_stream_in_order(true);
    expect_stream_in_order(false);
}

/* Everyone sends to everyone. Senders may interleave, but each one's messages stay in order. */
void check_wildcards(void) {
    enum { EACH = PROTOCOLS - 1 };
    struct outbox outbox = outbox_for(EACH * ranks);
    int received_from[ranks];
    for (int peer = 0; peer < ranks; peer++) {
        received_from[peer] = 0;
        for (int i = 0; i < EACH; i++)
            post(&outbox, peer, i, protocol_lengths[EACH - 1 - i], i * ranks + peer);
    }
    for (int count = 0; count < EACH * ranks; count++) {
        struct buffer in = blank(protocol_lengths[EACH - 1]);
        MPI_Status status;
        MPI_Recv(in.bytes, in.length, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int sender = status.MPI_SOURCE;
        if (sender < 0 || sender >= ranks || received_from[sender] == EACH)
            fail("a message came from rank %d, which has none outstanding", sender);
        int i = received_from[sender]++;
        expect_envelope(&status, sender, i, protocol_lengths[EACH - 1 - i]);
        consume(in, protocol_lengths[EACH - 1 - i], sender, i * ranks + rank);
    }
    drain(&outbox);
}

/* A wildcard receive passes over an earlier message of another communicator. Uses the highest tag too. */
void check_communicators(void) {
    MPI_Comm reversed;
    int *highest_tag, found;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &highest_tag, &found);
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_lengths[i], tag = *highest_tag;
        struct outbox outbox = outbox_for(1);
        struct buffer in = blank(length), out = message(length, 0);
        MPI_Status status;
        post(&outbox, next, tag, length, tag);
        MPI_Sendrecv(out.bytes, length, MPI_BYTE, ranks - 1 - next, tag, in.bytes, length, MPI_BYTE,
                     MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &status);
        expect_envelope(&status, ranks - 1 - previous, tag, length);
        consume(in, length, previous, 0);
        release(out);
        receive(length, previous, tag);
        drain(&outbox);
    }
    MPI_Comm_free(&reversed);
}

static int flood_length(int tag) {
    return tag % 100 == 0 ? 50 * KIB : tag % 3000;
}

/* Rank 0 lets every other rank's messages pile up, then takes them last first. */
void check_flood(void) {
    int each = 10000 / (ranks - 1);
    if (rank == 0) {
        for (int tag = each - 1; tag >= 0; tag--)
            for (int sender = 1; sender < ranks; sender++)
                receive(flood_length(tag), sender, tag);
        return;
    }
    struct outbox outbox = outbox_for(each);
    for (int tag = 0; tag < each; tag++)
        post(&outbox, 0, tag, flood_length(tag), tag);
    drain(&outbox);
}
