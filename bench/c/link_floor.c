/* The hardware with no protocol: no tags, headers, completions or checks. A short message is one cache
 * line. A long one streams through a small staging buffer, with both cores copying at once. */
#include "link.h"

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

/* One direction. */
struct channel {
    alignas(PAGE) char staging[CHUNKS][CHUNK];
    struct line lines[LINES];
    alignas(APART) _Atomic uint64_t chunks_filled;
    alignas(APART) _Atomic uint64_t chunks_drained;
};

struct link {
    struct channel *channels;
    struct channel *out;
    struct channel *in;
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

struct link *link_create(const struct options *options) {
    if (options->posted || options->unexpected || options->idle_peers || options->measurement == MATCHING ||
        options->measurement == MEMORY || options->measurement == STARTUP)
        quit(STATUS_UNSUPPORTED, "the floor has no matching and no endpoint");
    struct link *link = allocate(sizeof *link);
    link->channels = allocate_shared(2 * sizeof *link->channels);
    return link;
}

void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes) {
    (void)memory, (void)bytes;
    link->out = &link->channels[pair->rank];
    link->in = &link->channels[!pair->rank];
}

void link_adapt(struct link *link, const struct options *options) {
    (void)link;
    if (options->both_ways)
        quit(STATUS_UNSUPPORTED, "the floor cannot receive while it sends");
}

void link_describe(const struct link *link) {
    (void)link;
    printf("provider=floor");
}

static size_t chunk_at(size_t offset, size_t size) {
    return size - offset < CHUNK ? size - offset : CHUNK;
}

static void send_line(struct link *link, const char *buffer, size_t size) {
    struct line *line = &link->out->lines[link->lines_sent % LINES];
    memcpy(line->payload, buffer, size);
    atomic_store_explicit(&line->stamp, ++link->lines_sent, memory_order_release);
}

static void receive_line(struct link *link, char *buffer, size_t size) {
    struct line *line = &link->in->lines[link->lines_received++ % LINES];
    while (atomic_load_explicit(&line->stamp, memory_order_acquire) != link->lines_received) {
    }
    memcpy(buffer, line->payload, size);
}

static void send_chunks(struct link *link, const char *buffer, size_t size) {
    struct channel *out = link->out;
    for (size_t offset = 0; offset < size; offset += CHUNK) {
        while (link->chunks_sent == link->chunks_allowed)
            link->chunks_allowed = atomic_load_explicit(&out->chunks_drained, memory_order_acquire) + CHUNKS;
        memcpy(out->staging[link->chunks_sent % CHUNKS], buffer + offset, chunk_at(offset, size));
        atomic_store_explicit(&out->chunks_filled, ++link->chunks_sent, memory_order_release);
    }
}

static void receive_chunks(struct link *link, char *buffer, size_t size) {
    struct channel *in = link->in;
    for (size_t offset = 0; offset < size; offset += CHUNK) {
        while (atomic_load_explicit(&in->chunks_filled, memory_order_acquire) == link->chunks_received) {
        }
        memcpy(buffer + offset, in->staging[link->chunks_received % CHUNKS], chunk_at(offset, size));
        atomic_store_explicit(&in->chunks_drained, ++link->chunks_received, memory_order_release);
    }
}

void link_send(struct link *link, const void *buffer, size_t size, uint64_t tag) {
    (void)tag;
    if (size <= LINE_PAYLOAD)
        send_line(link, buffer, size);
    else
        send_chunks(link, buffer, size);
}

void link_receive(struct link *link, void *buffer, size_t size, uint64_t tag) {
    (void)tag;
    link->receives[link->receive_count].buffer = buffer;
    link->receives[link->receive_count++].size = size;
}

void link_wait(struct link *link) {
    for (size_t index = 0; index < link->receive_count; index++) {
        char *buffer = link->receives[index].buffer;
        size_t size = link->receives[index].size;
        if (size <= LINE_PAYLOAD)
            receive_line(link, buffer, size);
        else
            receive_chunks(link, buffer, size);
    }
    link->receive_count = 0;
}
