/* Counts what one message asks of the RDMA adapters at both ends, and prints it as key=value fields. */
#include "backend.h"
#include "support.h"
#include "verbs_tap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: %s VARIABLE=FIRST VARIABLE=SECOND send|write|read BYTES COUNT [BYTES COUNT]...\n"
    "The two settings choose the device of each process.";

static const char *const names[TAP_COUNTS] = {[TAP_REGISTRATIONS] = "registrations",
                                              [TAP_SENDS] = "sends",
                                              [TAP_WRITES] = "writes",
                                              [TAP_READS] = "reads",
                                              [TAP_CONTROL_MESSAGES] = "control_messages",
                                              [TAP_INLINE_BYTES] = "inline_bytes",
                                              [TAP_BYTES_FROM_APPLICATION] = "bytes_from_application",
                                              [TAP_BYTES_TO_APPLICATION] = "bytes_to_application"};

enum { FIRST_SIZE_ARGUMENT = 4, DATA_TAG = 1 };

struct counting {
    struct backend *backend;
    struct pair pair;
    enum operation operation;
    /* The buffer to send from comes first, and the one to receive into `stride` bytes later. */
    char *memory;
    size_t stride;
    size_t size;
};

/* Each receive is posted before its message is sent. */
static void play_ping_pong(const struct counting *at, size_t messages) {
    const bool leads = at->pair.rank == LEADER;
    if (!leads)
        backend_receive(at->backend, at->memory + at->stride, at->size, DATA_TAG);
    pair_barrier(&at->pair);
    for (size_t left = messages / 2; left > 0; left--) {
        if (!leads)
            backend_wait(at->backend);
        if (leads || left > 1)
            backend_receive(at->backend, at->memory + at->stride, at->size, DATA_TAG);
        backend_send(at->backend, at->memory, at->size, DATA_TAG);
        if (leads || left == 1)
            backend_wait(at->backend);
    }
}

static void access_in_turn(const struct counting *at, size_t operations) {
    const bool writes = at->operation == WRITE;
    pair_barrier(&at->pair);
    for (; at->pair.rank == LEADER && operations > 0; operations--) {
        backend_access(at->backend, at->operation, at->memory + (writes ? 0 : at->stride),
                       writes ? at->stride : 0, at->size);
        backend_wait(at->backend);
    }
}

/* Adds this process's counts for a run to `sums`, with the given sign. */
static void run(const struct counting *at, size_t messages, double sign, double *sums) {
    char *incoming = at->memory + at->stride;
    memset(incoming, 0, at->size);
    for (enum tap_count count = 0; count < TAP_COUNTS; count++)
        sums[count] -= sign * tap_read(count);
    (at->operation == ROUND_TRIP ? play_ping_pong : access_in_turn)(at, messages);
    pair_barrier(&at->pair);
    for (enum tap_count count = 0; count < TAP_COUNTS; count++)
        sums[count] += sign * tap_read(count);
    const bool receives = at->operation == ROUND_TRIP || (at->operation == READ) == (at->pair.rank == LEADER);
    if (receives && memcmp(incoming, at->memory, at->size) != 0)
        quit(STATUS_FAILED, "a message of %zu bytes arrived with the wrong contents", at->size);
}

/* Whatever a run costs once drops out of the difference between a long one and a short one. */
static void measure(const struct counting *at, size_t messages) {
    double own[TAP_COUNTS] = {0};
    double peers[TAP_COUNTS];
    memset(at->memory, tap_next_payload(), at->size);
    /* This run warms up, and counts for nothing. */
    run(at, messages, 0, own);
    run(at, 2, -1, own);
    run(at, 2 + messages, 1, own);
    pair_exchange(&at->pair, own, peers, sizeof own);
    if (at->pair.rank != LEADER)
        return;
    printf("size=%zu ", at->size);
    for (enum tap_count count = 0; count < TAP_COUNTS; count++)
        printf("%s=%.4f ", names[count], (own[count] + peers[count]) / (double)messages);
    backend_describe(at->backend);
    printf("\n");
    require(fflush(stdout) == 0, "writing the result");
}

static void keep_progressing(void *backend) {
    backend_progress(backend);
}

int main(int argc, char **argv) {
    if (argc < FIRST_SIZE_ARGUMENT + 2 || argc % 2 != 0)
        quit(STATUS_USAGE, usage, argv[0]);
    const char *verb = argv[FIRST_SIZE_ARGUMENT - 1];
    struct counting at = {.operation = strcmp(verb, "write") == 0  ? WRITE
                                       : strcmp(verb, "read") == 0 ? READ
                                                                   : ROUND_TRIP};
    for (int i = FIRST_SIZE_ARGUMENT; i < argc; i += 2)
        if (strtoul(argv[i], NULL, 10) > at.stride)
            at.stride = strtoul(argv[i], NULL, 10);

    const struct plan plan = {.measurements = {{.operation = at.operation}}, .cpus = {0, 0}};
    at.backend = backend_create(plan.measurements);
    at.pair = pair_start(&plan);
    require(putenv(argv[1 + at.pair.rank]) == 0, "putenv");
    at.memory = allocate(2 * at.stride);
    char *peers_memory;
    pair_exchange(&at.pair, (void *)&at.memory, (void *)&peers_memory, sizeof at.memory);
    tap_watch(at.memory, peers_memory, 2 * at.stride);
    backend_load(at.backend);
    backend_connect(at.backend, &at.pair, at.memory, 2 * at.stride);
    at.pair.idle = keep_progressing;
    at.pair.idle_context = at.backend;

    for (int i = FIRST_SIZE_ARGUMENT; i < argc; i += 2) {
        at.size = strtoul(argv[i], NULL, 10);
        measure(&at, strtoul(argv[i + 1], NULL, 10));
    }
    at.pair.idle = NULL;
    pair_barrier(&at.pair);
    backend_close(at.backend);
    return 0;
}
