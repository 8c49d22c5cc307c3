/* The command line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum measurement { LATENCY, RATE, BANDWIDTH, MIXED, MATCHING, MEMORY, MEASUREMENT_COUNT };

enum { MAX_WINDOW = 512, ANY_CPU = -1 };

struct options {
    enum measurement measurement;
    size_t size;
    size_t window;
    size_t posted;
    size_t unexpected;
    double seconds;
    bool ignore_bits;
    bool any_source;
    bool touch;
    bool lossy;
    int cpus[2];
    /* Both NULL to stay in the caller's. */
    const char *namespaces[2];
};

struct options options_parse(int argc, char **argv);
