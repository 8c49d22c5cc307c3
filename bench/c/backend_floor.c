/* Measures the hardware with no protocol: there are no tags, headers, completions or checks. A short message
 * is one cache line. A long one streams through a small staging buffer, with both cores copying at once. */
#include "backend.h"

#include "support.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { LINE = 64, LINE_PAYLOAD = LINE - sizeof(uint64_t), LINES = 1024, CHUNK = 32 * 1024, CHUNKS = 8 };

/* Processors fetch lines in pairs, so counters with different writers stay two lines apart. */
enum { APART = 2 * LINE, PAGE = 4096 };

_Static_assert((int)LINES >= (int)MAX_IN_FLIGHT, "only the reply to a window keeps lines from early reuse");

struct line {
    _Atomic uint64_t stamp;
    char payload[LINE_PAYLOAD];
};

/* Each direction has one of these. */
struct direction {
    alignas(PAGE) char staging[CHUNKS][CHUNK];
    struct line lines[LINES];
    alignas(APART) _Atomic uint64_t chunks_filled;
    alignas(APART) _Atomic uint64_t chunks_drained;
};

struct backend {
    struct direction *directions;
    struct direction *out;
    struct direction *in;
    uint64_t lines_sent;
    uint64_t lines_received;
    uint64_t chunks_sent;
    uint64_t chunks_received;
    /* Chunks up to this count are known to be free, which saves reading the other core's counter. */
    uint64_t chunks_allowed;
    size_t receive_count;
    struct {
        char *buffer;
        size_t size;
    } receives[MAX_IN_FLIGHT];
};

struct backend *backend_create(const struct options *options) {
    if (options->posted || options->unexpected || options->idle_peers || options->measurement == MATCHING ||
        options->measurement == MEMORY || options->measurement == STARTUP)
        quit(STATUS_UNSUPPORTED, "the floor has no matching and no endpoint");
    struct backend *backend = allocate(sizeof *backend);
    backend->directions = allocate_shared(2 * sizeof *backend->directions);
    return backend;
}

void backend_connect(struct backend *backend, const struct pair *pair, void *memory, size_t bytes) {
    (void)memory, (void)bytes;
    backend->out = &backend->directions[pair->rank];
    backend->in = &backend->directions[!pair->rank];
}

void backend_adapt(struct backend *backend, const struct options *options) {
    (void)backend;
    if (options->both_ways)
        quit(STATUS_UNSUPPORTED, "the floor cannot receive while it sends");
}

void backend_describe(const struct backend *backend) {
    (void)backend;
    printf("provider=floor");
}

static size_t chunk_at(size_t offset, size_t size) {
    return size - offset < CHUNK ? size - offset : CHUNK;
}

static void send_line(struct backend *backend, const char *buffer, size_t size) {
    struct line *line = &backend->out->lines[backend->lines_sent % LINES];
    memcpy(line->payload, buffer, size);
    atomic_store_explicit(&line->stamp, ++backend->lines_sent, memory_order_release);
}

static void receive_line(struct backend *backend, char *buffer, size_t size) {
    struct line *line = &backend->in->lines[backend->lines_received++ % LINES];
    while (atomic_load_explicit(&line->stamp, memory_order_acquire) != backend->lines_received) {
    }
    memcpy(buffer, line->payload, size);
}

static void send_chunks(struct backend *backend, const char *buffer, size_t size) {
    struct direction *out = backend->out;
    for (size_t offset = 0; offset < size; offset += CHUNK) {
        while (backend->chunks_sent == backend->chunks_allowed)
            backend->chunks_allowed =
                atomic_load_explicit(&out->chunks_drained, memory_order_acquire) + CHUNKS;
        memcpy(out->staging[backend->chunks_sent % CHUNKS], buffer + offset, chunk_at(offset, size));
        atomic_store_explicit(&out->chunks_filled, ++backend->chunks_sent, memory_order_release);
    }
}

static void receive_chunks(struct backend *backend, char *buffer, size_t size) {
    struct direction *in = backend->in;
    for (size_t offset = 0; offset < size; offset += CHUNK) {
        while (atomic_load_explicit(&in->chunks_filled, memory_order_acquire) == backend->chunks_received) {
        }
        memcpy(buffer + offset, in->staging[backend->chunks_received % CHUNKS], chunk_at(offset, size));
        atomic_store_explicit(&in->chunks_drained, ++backend->chunks_received, memory_order_release);
    }
}

void backend_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag) {
    (void)tag;
    if (size <= LINE_PAYLOAD)
        send_line(backend, buffer, size);
    else
        send_chunks(backend, buffer, size);
}

void backend_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag) {
    (void)tag;
    backend->receives[backend->receive_count].buffer = buffer;
    backend->receives[backend->receive_count++].size = size;
}

void backend_wait(struct backend *backend) {
    for (size_t index = 0; index < backend->receive_count; index++) {
        char *buffer = backend->receives[index].buffer;
        size_t size = backend->receives[index].size;
        if (size <= LINE_PAYLOAD)
            receive_line(backend, buffer, size);
        else
            receive_chunks(backend, buffer, size);
    }
    backend->receive_count = 0;
}
