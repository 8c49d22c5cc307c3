/* Takes one measurement between two processes, and prints it as one line of key=value fields. */
#include "support.h"
#include "timing.h"

#include <inttypes.h>
#include <stdio.h>

struct figure {
    double value;
    const char *unit;
};

/* Streams both ways at sizes from the largest down, to touch whatever a provider keeps for each of its
 * protocols. Reports the process that grew more. */
static struct figure measure_memory(struct traffic *traffic, double resident_before) {
    enum { SIZE_STEP = 16 };
    for (; traffic->size > 0; traffic->size /= SIZE_STEP)
        for (enum rank sender = LEADER; sender <= FOLLOWER; sender++) {
            traffic->sender = sender;
            time_messages(traffic, traffic->options->seconds / 8);
        }
    double mine = resident_bytes() - resident_before;
    double theirs = pair_exchange_number(traffic->pair, mine);
    return (struct figure){(mine > theirs ? mine : theirs) / (1 << 20), "MiB"};
}

static struct figure measure_speed(struct traffic *traffic) {
    double seconds = time_messages(traffic, traffic->options->seconds);
    switch (traffic->options->measurement) {
    case LATENCY:
        return (struct figure){seconds * 1e6, "us"};
    case RATE:
        return (struct figure){1e-6 / seconds, "M/s"};
    case BANDWIDTH:
        return (struct figure){(double)traffic->size * 1e-9 / seconds, "GB/s"};
    default:
        return (struct figure){seconds * 1e9, "ns"};
    }
}

static void report(const struct traffic *traffic, struct figure figure) {
    printf("value=%.5g unit=%s messages=%" PRIu64 " ", figure.value, figure.unit, traffic->messages);
    link_describe(traffic->link);
    printf("\n");
    require(fflush(stdout) == 0, "writing the result");
}

static void keep_progressing(void *link) {
    link_progress(link);
}

int main(int argc, char **argv) {
    const struct options options = options_parse(argc, argv);
    struct link *link = link_create(&options);
    struct pair pair = pair_start(options.cpus);
    struct traffic traffic = traffic_create(link, &pair, &options);

    link_load(link);
    double resident_before = options.measurement == MEMORY ? resident_bytes() : 0;
    link_connect(link, &pair, traffic.memory, traffic.memory_bytes);
    pair.idle = keep_progressing;
    pair.idle_context = link;

    bool parked = traffic_park(&traffic);
    if (parked) {
        struct figure figure = options.measurement == MEMORY ? measure_memory(&traffic, resident_before)
                                                             : measure_speed(&traffic);
        if (pair.rank == LEADER)
            report(&traffic, figure);
        traffic_unpark(&traffic);
    }

    pair_barrier(&pair);
    /* Neither closes until the other has stopped polling, and neither exits until both have closed. */
    pair.idle = NULL;
    pair_barrier(&pair);
    link_close(link);
    pair_barrier(&pair);
    if (!parked && pair.rank == LEADER)
        quit(STATUS_UNSUPPORTED, "the provider cannot queue that many entries");
    return 0;
}
