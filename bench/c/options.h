/* The command line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* What is timed. */
enum operation { ROUND_TRIP, STREAM, WRITE, READ, FETCH_ADD, ADD, BARRIER, ALLREDUCE, ALLTOALL };

/* What a link must be opened for. */
enum family { MESSAGES, RMA, ATOMICS, COLLECTIVES };

/* What is reported. */
enum measurement { LATENCY, RATE, BANDWIDTH, MIXED, MATCHING, MEMORY, INSERT_TIME, INSERT_MEMORY, STARTUP };

enum { MAX_WINDOW = 512, MAX_MEASUREMENTS = 32, ANY_CPU = -1 };

/* Of one measurement. */
struct options {
    enum measurement measurement;
    enum operation operation;
    size_t size;
    size_t window;
    size_t posted;
    size_t unexpected;
    size_t addresses;
    size_t idle_peers;
    size_t idle_endpoints;
    bool ignore_bits;
    bool any_source;
    bool touch;
    bool both_ways;
    bool lossy;
};

/* Measurements that follow each other on one link, which the first one opens. */
struct plan {
    struct options measurements[MAX_MEASUREMENTS];
    size_t count;
    double seconds;
    int cpus[2];
    /* Both NULL to stay in the caller's. */
    const char *namespaces[2];
};

struct plan options_parse(int argc, char **argv);

enum family options_family(const struct options *options);

/* Whether it is a speed that needs nothing but an open link, and leaves the link as it was. */
bool options_are_plain(const struct options *options);
