/* Holds the loops that are timed, and the buffers that they move. Both processes make the same calls. */
#pragma once

#include "backend.h"

/* This is one process's end of the traffic. Call traffic_create once, and then traffic_adapt before each
 * measurement. A window is the messages that are in flight together, and each has its own slot of memory. */
struct traffic {
    struct backend *backend;
    const struct pair *pair;
    const struct options *options;
    /* The buffers to send from come first, and then as many to receive into. */
    char *memory;
    size_t memory_bytes;
    size_t stride;
    /* The caller may change these two before traffic_renew, but may not raise `size`. */
    size_t size;
    enum rank sender;
    /* A slot's size differs from the one before by this many halvings. It is zero unless sizes are mixed. */
    size_t size_step;
    /* The buffers' contents derive from this number, so raising it gives new contents. */
    uint64_t generation;
    uint32_t tag_sequence;
    /* This counts the messages that carried a payload, in both directions, since traffic_adapt. */
    uint64_t messages;
};

/* A workload is a timed loop. `renew` comes before a phase of several runs, and `check` after it. */
struct workload {
    void (*renew)(struct traffic *traffic);
    void (*run)(struct traffic *traffic, uint64_t count);
    void (*check)(const struct traffic *traffic);
};

/* This workload consists of traffic_renew, traffic_run and traffic_check. */
extern const struct workload message_workload;

/* Allocates enough memory for each of the plan's measurements. */
struct traffic traffic_create(struct backend *backend, const struct pair *pair, const struct plan *plan);

/* Call this before each measurement. */
void traffic_adapt(struct traffic *traffic, const struct options *options);

char *traffic_outgoing(const struct traffic *traffic, size_t slot);
char *traffic_incoming(const struct traffic *traffic, size_t slot);

/* A signal is an empty message, which tells the other process that a window or a run has ended. */
void traffic_send_signal(const struct traffic *traffic);
void traffic_await_signal(const struct traffic *traffic);

/* Fills the queues as --posted and --unexpected ask, with entries that never match: they are parked.
 * Returns false, in both processes, if they did not fit. */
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
