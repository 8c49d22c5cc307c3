/* Making messages, and checking the ones that arrive. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

/* The guard's odd length leaves every buffer unaligned. */
enum { BLANK = 0xa5, GUARD = 67 };

const int protocol_lengths[PROTOCOLS] = {0, 24, 1000, 6001, 12 * KIB + 1, 70001, LONGEST};
_Atomic long verified_bytes, remote_bytes;

static uint32_t seed_of(int sender, int id) {
    uint32_t seed = ((uint32_t)id * 4099U + (uint32_t)sender + 1U) * 0x85ebca6bU;
    return (seed ^ (seed >> 15)) * 0xc2b2ae35U;
}

/* Has no short period, so a misplaced or repeated chunk shows. */
static uint8_t byte_at(uint32_t seed, int offset) {
    uint32_t mixed = (seed + (uint32_t)offset) * 0x9e3779b1U;
    return (uint8_t)((mixed >> 24) ^ (mixed >> 11));
}

void fill(uint8_t *bytes, int length, int sender, int id) {
    uint32_t seed = seed_of(sender, id);
    for (int i = 0; i < length; i++)
        bytes[i] = byte_at(seed, i);
}

void expect_filled(const uint8_t *bytes, int length, int sender, int id) {
    uint32_t seed = seed_of(sender, id);
    for (int i = 0; i < length; i++)
        if (bytes[i] != byte_at(seed, i))
            fail("byte %d of %d in message %d from rank %d is %#x, expected %#x", i, length, id, sender,
                 bytes[i], byte_at(seed, i));
    if (sender != rank)
        verified_bytes += length;
    if (!is_on_this_host(sender))
        remote_bytes += length;
}

void expect_blank(const uint8_t *bytes, int length) {
    for (int i = 0; i < length; i++)
        if (bytes[i] != BLANK)
            fail("byte %d of %d that nothing should write to was set to %#x", i, length, bytes[i]);
}

static void *allocate(size_t size) {
    void *memory = malloc(size);
    if (!memory)
        fail("out of memory");
    return memory;
}

struct buffer blank(int length) {
    size_t size = (size_t)length + 2 * GUARD;
    uint8_t *memory = memset(allocate(size), BLANK, size);
    return (struct buffer){memory + GUARD, length};
}

struct buffer message(int length, int id) {
    struct buffer buffer = blank(length);
    fill(buffer.bytes, length, rank, id);
    return buffer;
}

void release(struct buffer buffer) {
    expect_blank(buffer.bytes - GUARD, GUARD);
    expect_blank(buffer.bytes + buffer.length, GUARD);
    /* Spoils the data for a transport that still reads it after reporting completion. */
    explicit_bzero(buffer.bytes, buffer.length);
    free(buffer.bytes - GUARD);
}

void expect_envelope(const MPI_Status *status, int sender, int tag, int length) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    if (status->MPI_SOURCE != sender || status->MPI_TAG != tag || count != length)
        fail("got %d bytes from rank %d with tag %d, expected %d from rank %d with tag %d", count,
             status->MPI_SOURCE, status->MPI_TAG, length, sender, tag);
}

void consume(struct buffer buffer, int length, int sender, int id) {
    expect_filled(buffer.bytes, length, sender, id);
    expect_blank(buffer.bytes + length, buffer.length - length);
    release(buffer);
}

void receive(int length, int sender, int tag) {
    struct buffer in = blank(length);
    MPI_Status status;
    MPI_Recv(in.bytes, length, MPI_BYTE, sender, tag, WORLD, &status);
    expect_envelope(&status, sender, tag, length);
    consume(in, length, sender, tag);
}

struct outbox outbox_for(int capacity) {
    return (struct outbox){
        .buffers = allocate(capacity * sizeof(struct buffer)),
        .requests = allocate(capacity * sizeof(MPI_Request)),
    };
}

void post(struct outbox *outbox, int receiver, int tag, int length, int id) {
    int slot = outbox->count++;
    outbox->buffers[slot] = message(length, id);
    MPI_Isend(outbox->buffers[slot].bytes, length, MPI_BYTE, receiver, tag, WORLD, &outbox->requests[slot]);
}

void drain(struct outbox *outbox) {
    for (int i = 0; i < outbox->count; i++) {
        MPI_Wait(&outbox->requests[i], MPI_STATUS_IGNORE);
        release(outbox->buffers[i]);
    }
    free(outbox->buffers);
    free(outbox->requests);
}
