/* A crowd is processes on the hosts of scripts/two-hosts, and the memory by which their parent directs them.
 * The parent stays beside the bridge, and reads the clock and the counts. */
#pragma once

#include "../endpoint.h"
#include "settings.h"

#include <stdatomic.h>

enum { MAX_MEMBERS = MAX_HOSTS * MAX_RANKS_PER_HOST };

/* The phases follow each other in this order. Only a ping-pong runs before WARMING. */
enum phase { STARTING, QUIET, WARMING, TIMED, ENDING };

/* Every process sees the same crowd. */
struct crowd {
    struct settings settings;
    _Atomic enum phase phase;
    size_t members;
    /* This counts the members' arrivals at all their meetings so far. */
    _Atomic size_t arrivals;
    /* This counts the messages that have gone from one host to another. */
    _Atomic uint64_t messages;
    char description[128];
    struct name names[MAX_MEMBERS];
};

/* A member is a process of the crowd that has an endpoint. Its number is also its address. */
struct member {
    struct crowd *crowd;
    size_t number;
    size_t meetings;
    struct fi_info *info;
    struct endpoint endpoint;
};

/* A send or a receive. The context comes first, so that a completion points to the whole. */
struct transfer {
    struct fi_context2 context;
    char *buffer;
    size_t size;
    size_t peer;
    uint64_t tag;
    bool is_pending;
};

typedef void role(struct member *member, void *shared);

struct crowd *crowd_create(const struct settings *settings, size_t members);

/* Forks, and returns true in the child, which is then on that host and on the first or second CPU. */
bool crowd_fork(const struct crowd *crowd, size_t host, size_t cpu);

/* Starts a member, which plays its role once all have each other's addresses. */
void crowd_add(struct crowd *crowd, size_t number, size_t host, size_t cpu, role *play, void *shared);

/* Waits until the members have each other's addresses. */
void crowd_await_start(const struct crowd *crowd);

/* Enters a phase, and stays in it for so long. Like the other waits, this fails as soon as a child has. */
void crowd_spend(struct crowd *crowd, enum phase phase, double seconds);

/* Enters the last phase, and waits until every child has exited. */
void crowd_end(struct crowd *crowd);

/* Sleeps until that phase has begun. */
void crowd_await_phase(const struct crowd *crowd, enum phase phase);

/* Prints a line of key=value fields. */
void crowd_report(const struct crowd *crowd, const char *figure, double value, const char *unit);

/* These two start a transfer, which is pending until member_progress sees its completion. */
void member_send(struct member *member, struct transfer *transfer);
void member_receive(struct member *member, struct transfer *transfer);

/* Takes some completions. If there are none, it waits for a moment in the way that the settings say. */
void member_progress(struct member *member);

void member_finish(struct member *member, const struct transfer *transfer);
