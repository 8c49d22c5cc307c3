/* Receives that look first, are withdrawn, or are too short. */
#include "check.h"

enum { UNUSED_TAG = 999 };

/* Each message's tag is its index in protocol_lengths. */
static struct outbox send_each_protocol(void) {
    struct outbox outbox = outbox_for(PROTOCOLS);
    for (int tag = 0; tag < PROTOCOLS; tag++)
        post(&outbox, next, tag, protocol_lengths[tag], tag);
    return outbox;
}

static void expect_nothing_waiting(int tag) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK_EQ(found, false);
}

void check_probe(void) {
    struct outbox outbox = send_each_protocol();
    for (int tag = 0; tag < PROTOCOLS; tag++) {
        MPI_Status status;
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        expect_envelope(&status, previous, tag, protocol_lengths[tag]);
        expect_nothing_waiting(UNUSED_TAG);

        int found;
        MPI_Iprobe(previous, tag, WORLD, &found, &status);
        CHECK_EQ(found, true);
        expect_envelope(&status, previous, tag, protocol_lengths[tag]);
        receive(protocol_lengths[tag], previous, tag);
    }
    expect_nothing_waiting(MPI_ANY_TAG);
    drain(&outbox);
}

/* Claims every message, which hides it from other probes, then receives them last first. */
void check_matched_probe(void) {
    struct outbox outbox = send_each_protocol();
    MPI_Message claimed[PROTOCOLS];
    MPI_Status status;
    for (int tag = 0; tag < PROTOCOLS; tag++) {
        if (tag % 2)
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &claimed[tag], &status);
        else
            for (int found = false; !found;)
                MPI_Improbe(previous, tag, WORLD, &found, &claimed[tag], &status);
        expect_envelope(&status, previous, tag, protocol_lengths[tag]);
        expect_nothing_waiting(tag);
    }
    for (int tag = PROTOCOLS - 1; tag >= 0; tag--) {
        struct buffer in = blank(protocol_lengths[tag]);
        MPI_Mrecv(in.bytes, in.length, MPI_BYTE, &claimed[tag], &status);
        expect_envelope(&status, previous, tag, in.length);
        consume(in, in.length, previous, tag);
    }
    drain(&outbox);
}

static bool cancel(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

void check_cancel(void) {
    struct buffer withdrawn[PROTOCOLS], in[PROTOCOLS];
    MPI_Request requests[PROTOCOLS];
    for (int tag = 0; tag < PROTOCOLS; tag++) {
        MPI_Request first;
        int length = protocol_lengths[tag];
        withdrawn[tag] = blank(length);
        in[tag] = blank(length);
        MPI_Irecv(withdrawn[tag].bytes, length, MPI_BYTE, tag % 2 ? previous : MPI_ANY_SOURCE, tag, WORLD,
                  &first);
        MPI_Irecv(in[tag].bytes, length, MPI_BYTE, previous, tag, WORLD, &requests[tag]);
        CHECK_EQ(cancel(&first), true);
    }
    MPI_Barrier(WORLD);

    /* These cancellations race with the messages. Either may win, but no message may be lost. */
    struct outbox outbox = send_each_protocol();
    for (int tag = 0; tag < PROTOCOLS; tag++) {
        if (cancel(&requests[tag])) {
            consume(in[tag], 0, previous, tag);
            receive(protocol_lengths[tag], previous, tag);
        } else {
            consume(in[tag], protocol_lengths[tag], previous, tag);
        }
        consume(withdrawn[tag], 0, previous, tag);
    }
    drain(&outbox);
}

/* MPI leaves the contents of a truncated receive open; its error, its bounds and later traffic are not. */
static void expect_truncation(int length, int room, bool receive_first) {
    /* An MPI that overruns the room is then caught, where a damaged heap could hang the job. */
    struct buffer in = blank(length);
    struct outbox outbox = outbox_for(2);
    MPI_Request request;
    if (receive_first)
        MPI_Irecv(in.bytes, room, MPI_BYTE, previous, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    post(&outbox, next, 0, length, 1);
    post(&outbox, next, 0, length, 0);
    if (!receive_first) {
        MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in.bytes, room, MPI_BYTE, previous, 0, WORLD, &request);
    }
    int error_class;
    MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &error_class);
    if (error_class != MPI_ERR_TRUNCATE)
        fail("receiving %d bytes into %d gave error class %d", length, room, error_class);
    expect_blank(in.bytes + room, length - room);
    receive(length, previous, 0);
    release(in);
    drain(&outbox);
}

static void cut_short(int length) {
    const int rooms[] = {1, length / 2, length - 1};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(rooms); i++) {
        expect_truncation(length, rooms[i], true);
        expect_truncation(length, rooms[i], false);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

void check_truncation(void) {
    for (int i = 1; i < PROTOCOLS - 1; i++)
        cut_short(protocol_lengths[i]);
}

void check_long_truncation(void) {
    cut_short(protocol_lengths[PROTOCOLS - 1]);
}
