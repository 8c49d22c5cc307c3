#include "access.h"

#include "support.h"

#include <inttypes.h>

/* Runs the leader's windows. The follower waits for a message, which keeps its provider progressing. */
static inline void repeat(struct traffic *traffic, uint64_t count, void (*window)(struct traffic *)) {
    if (traffic->pair->rank == FOLLOWER) {
        traffic_await_signal(traffic);
        traffic->messages += count * traffic->options->window;
        return;
    }
    for (; count > 0; count--) {
        window(traffic);
        traffic->messages += traffic->options->window;
    }
    traffic_send_signal(traffic);
}

/* Both processes lay their buffers out alike. */
static size_t offset_of(const struct traffic *traffic, const void *buffer) {
    return (size_t)((const char *)buffer - traffic->memory);
}

static void copy_window(struct traffic *traffic) {
    const bool writes = traffic->options->operation == WRITE;
    for (size_t slot = 0; slot < traffic->options->window; slot++) {
        char *from = traffic_outgoing(traffic, slot);
        char *to = traffic_incoming(traffic, slot);
        backend_access(traffic->backend, writes ? WRITE : READ, writes ? from : to,
                       offset_of(traffic, writes ? to : from), traffic->size);
    }
    backend_wait(traffic->backend);
}

__attribute__((flatten)) static void run_copies(struct traffic *traffic, uint64_t count) {
    repeat(traffic, count, copy_window);
}

const struct workload rma_workload = {traffic_renew, run_copies, traffic_check};

/* Every operation adds one to the follower's counter. */
static uint64_t *counter(const struct traffic *traffic) {
    return (uint64_t *)traffic_incoming(traffic, 0);
}

/* The operand comes first, and then room for the value fetched. */
static uint64_t *terms(const struct traffic *traffic) {
    return (uint64_t *)traffic_outgoing(traffic, 0);
}

static void renew_counter(struct traffic *traffic) {
    *counter(traffic) = traffic->messages;
    terms(traffic)[0] = 1;
}

static void require_count(const struct traffic *traffic, uint64_t found) {
    if (found != traffic->messages)
        quit(STATUS_FAILED, "a counter held %" PRIu64 " after %" PRIu64 " additions", found,
             traffic->messages);
}

static void add_window(struct traffic *traffic) {
    const enum operation operation = traffic->options->operation;
    for (size_t slot = 0; slot < traffic->options->window; slot++)
        backend_access(traffic->backend, operation, terms(traffic), offset_of(traffic, counter(traffic)),
                       sizeof(uint64_t));
    backend_wait(traffic->backend);
    if (operation == FETCH_ADD)
        require_count(traffic, terms(traffic)[1]);
}

__attribute__((flatten)) static void run_additions(struct traffic *traffic, uint64_t count) {
    repeat(traffic, count, add_window);
}

static void check_counter(const struct traffic *traffic) {
    if (traffic->pair->rank == FOLLOWER)
        require_count(traffic, *counter(traffic));
}

const struct workload atomic_workload = {renew_counter, run_additions, check_counter};
