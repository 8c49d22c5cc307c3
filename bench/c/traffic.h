/* The loops that are timed, and the buffers they move. Both processes make the same calls. */
#pragma once

#include "link.h"

struct traffic {
    struct link *link;
    const struct pair *pair;
    const struct options *options;
    /* The buffers to send from, then as many to receive into. */
    char *memory;
    size_t memory_bytes;
    size_t stride;
    /* These two may change between calls of traffic_renew; `size` only downwards. */
    size_t size;
    enum rank sender;
    /* By how many halvings a slot's size differs from the one before: zero unless the sizes are mixed. */
    size_t size_step;
    /* Which contents the buffers hold. */
    uint64_t generation;
    uint32_t tag_sequence;
    /* Those that carried a payload, in both directions, since traffic_adapt. */
    uint64_t messages;
};

/* A timed loop. `renew` comes before a phase of several runs, and `check` after it. */
struct workload {
    void (*renew)(struct traffic *traffic);
    void (*run)(struct traffic *traffic, uint64_t count);
    void (*check)(const struct traffic *traffic);
};

/* Of traffic_renew, traffic_run and traffic_check. */
extern const struct workload message_workload;

/* With memory enough for each of the plan's measurements. */
struct traffic traffic_create(struct link *link, const struct pair *pair, const struct plan *plan);

/* Before each measurement. */
void traffic_adapt(struct traffic *traffic, const struct options *options);

char *traffic_outgoing(const struct traffic *traffic, size_t slot);
char *traffic_incoming(const struct traffic *traffic, size_t slot);

/* An empty message, which says that something has ended. */
void traffic_send_signal(const struct traffic *traffic);
void traffic_await_signal(const struct traffic *traffic);

/* Fills the queues as --posted and --unexpected ask. False, in both processes, if they did not fit. */
bool traffic_park(struct traffic *traffic);

/* Receives the parked messages, which shows that they were queued. Some providers would otherwise take
 * many seconds to close. */
void traffic_unpark(const struct traffic *traffic);

/* Gives the outgoing buffers contents that no incoming buffer has yet. */
void traffic_renew(struct traffic *traffic);

uint64_t traffic_messages_per_window(const struct traffic *traffic);

double traffic_mean_size(const struct traffic *traffic);

/* Makes `count` round trips for latency, and otherwise streams `count` windows. */
void traffic_run(struct traffic *traffic, uint64_t count);

/* Fails unless every byte that the last traffic_run delivered is right. */
void traffic_check(const struct traffic *traffic);
