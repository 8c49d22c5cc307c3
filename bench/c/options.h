/* Parses the command line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* An operation is what gets timed. */
enum operation { ROUND_TRIP, STREAM, WRITE, READ, FETCH_ADD, ADD, BARRIER, ALLREDUCE, ALLTOALL };

/* A family is the operations that one backend can be opened for. A process can sleep until awaited messages
 * complete. Connected messages are untagged and use FI_EP_MSG, and threaded ones FI_THREAD_COMPLETION. */
enum family {
    MESSAGES,
    AWAITED_MESSAGES,
    UNTAGGED_MESSAGES,
    CONNECTED_MESSAGES,
    THREADED_MESSAGES,
    RMA,
    ATOMICS,
    COLLECTIVES,
    DEVICE_MESSAGES
};

/* A measurement is what gets reported. */
enum measurement {
    LATENCY,
    RATE,
    BANDWIDTH,
    MIXED,
    MATCHING,
    MEMORY,
    INSERT_TIME,
    INSERT_MEMORY,
    STARTUP,
    FIRST_USE,
    FIRST_CONTACT,
    OVERLAP,
    THREADS
};

enum { MAX_WINDOW = 512, MAX_MEASUREMENTS = 32, ANY_CPU = -1 };

/* The first use of a buffer is timed on so many. */
enum { FRESH_BUFFERS = 5 };

/* These are the options of one measurement. */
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
    bool unchecked;
    bool untagged;
    bool connected;
};

/* A plan's measurements follow each other on one backend, which is opened for the first. */
struct plan {
    struct options measurements[MAX_MEASUREMENTS];
    size_t count;
    double seconds;
    int cpus[2];
    /* If both are NULL, the processes stay in the caller's network namespace. */
    const char *namespaces[2];
};

struct plan options_parse(int argc, char **argv);

/* These three parse the value of one option, and end the program if it is not valid. */
size_t parse_count(const char *flag, const char *text, size_t least, size_t most);
double parse_seconds(const char *text);
void parse_cpus(char *text, int cpus[2]);

enum family options_family(const struct options *options);

/* Returns whether the measurement is a speed that needs nothing but an open backend, and leaves the backend
 * as it was. */
bool options_are_plain(const struct options *options);
