/* Takes measurements between two processes, and prints each as one line of key=value fields. */
#include "collective.h"
#include "computing.h"
#include "deadline.h"
#include "support.h"
#include "timing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct figure {
    double value;
    const char *unit;
};

/* Streams both ways at sizes from the largest down, to touch whatever a provider keeps for each of its
 * protocols. Reports the process that grew more. */
static struct figure measure_memory(struct traffic *traffic, struct probe *probe, double seconds,
                                    double resident_before) {
    enum { SIZE_STEP = 16 };
    for (; traffic->size > 0; traffic->size /= SIZE_STEP)
        for (enum rank sender = LEADER; sender <= FOLLOWER; sender++) {
            traffic->sender = sender;
            time_messages(traffic, probe, seconds / 8);
        }
    double mine = resident_bytes() - resident_before;
    double theirs = pair_exchange_number(traffic->pair, mine);
    return (struct figure){(mine > theirs ? mine : theirs) / (1 << 20), "MiB"};
}

static void make_round_trip(struct traffic *traffic) {
    traffic_renew(traffic);
    traffic_run(traffic, 1);
    traffic_check(traffic);
}

/* Reports the cost of one address. The first round trip keeps the cost of the real peer out of the figure. */
static struct figure measure_insertion(struct traffic *traffic) {
    const double count = (double)traffic->options->addresses;
    make_round_trip(traffic);
    double before = resident_bytes();
    double seconds = backend_insert_addresses(traffic->backend, traffic->options->addresses);
    make_round_trip(traffic);
    if (traffic->options->measurement == INSERT_TIME)
        return (struct figure){seconds * 1e9 / count, "ns"};
    return (struct figure){(resident_bytes() - before) / count, "B"};
}

/* Reports the median. The traffic before it keeps first contact, and the making of connections, out of the
 * figure. */
static struct figure measure_first_use(struct traffic *traffic, struct probe *probe, double seconds) {
    time_messages(traffic, probe, seconds);
    double times[FRESH_BUFFERS];
    for (size_t index = 0; index < FRESH_BUFFERS; index++) {
        traffic->memory += 2 * traffic->stride;
        traffic_renew(traffic);
        pair_barrier(traffic->pair);
        double start = seconds_now();
        traffic_run(traffic, 1);
        times[index] = (seconds_now() - start) / 2;
        traffic_check(traffic);
    }
    return (struct figure){median(times, FRESH_BUFFERS) * 1e6, "us"};
}

/* The time ends when the last member is done. */
static struct figure measure_first_contact(struct traffic *traffic) {
    collective_workload.renew(traffic);
    pair_barrier(traffic->pair);
    double start = seconds_now();
    collective_workload.run(traffic, 1);
    pair_barrier(traffic->pair);
    double took = seconds_now() - start;
    collective_workload.check(traffic);
    return (struct figure){took * 1e3, "ms"};
}

static struct figure speed(const struct traffic *traffic, double seconds_per_message) {
    switch (traffic->options->measurement) {
    case LATENCY:
        return (struct figure){seconds_per_message * 1e6, "us"};
    case RATE:
        return (struct figure){1e-6 / seconds_per_message, "M/s"};
    case BANDWIDTH:
        return (struct figure){traffic_mean_size(traffic) * 1e-9 / seconds_per_message, "GB/s"};
    case MIXED:
        return (struct figure){traffic_mean_size(traffic) * 1e-6 / seconds_per_message, "MB/s"};
    default:
        return (struct figure){seconds_per_message * 1e9, "ns"};
    }
}

static void finish_report(const struct traffic *traffic, struct figure figure) {
    printf("value=%.5g unit=%s ", figure.value, figure.unit);
    backend_describe(traffic->backend);
    printf("\n");
    require(fflush(stdout) == 0, "writing the result");
}

static void report_stall(const struct traffic *traffic, double seconds_per_message) {
    finish_report(traffic, speed(traffic, seconds_per_message));
    /* Exit handlers would tear down the provider under the thread that is still in it. */
    _exit(STATUS_STALLED);
}

static void report(const struct traffic *traffic, struct figure figure, struct timing timing) {
    printf("messages=%" PRIu64 " ", traffic->messages);
    if (timing.probe_before > 0)
        printf("probes_us=%.3g,%.3g ", timing.probe_before * 1e6, timing.probe_after * 1e6);
    finish_report(traffic, figure);
}

/* This is what the measurements of one command share, apart from the traffic. */
struct bench {
    struct probe *probe;
    struct deadline *deadline;
    double seconds;
    /* The clock is read just before the backend is loaded. */
    double start;
    /* The resident memory is read just before the backend is connected. */
    double resident_before;
};

static void measure(struct traffic *traffic, const struct bench *bench) {
    const struct options *options = traffic->options;
    struct timing timing = {0};
    struct figure figure;
    if (options->measurement == MEMORY) {
        figure = measure_memory(traffic, bench->probe, bench->seconds, bench->resident_before);
    } else if (options->measurement == INSERT_TIME || options->measurement == INSERT_MEMORY) {
        figure = measure_insertion(traffic);
    } else if (options->measurement == STARTUP) {
        make_round_trip(traffic);
        figure = (struct figure){(seconds_now() - bench->start) * 1e3, "ms"};
    } else if (options->measurement == FIRST_USE) {
        figure = measure_first_use(traffic, bench->probe, bench->seconds);
    } else if (options->measurement == FIRST_CONTACT) {
        figure = measure_first_contact(traffic);
    } else if (options->measurement == OVERLAP) {
        figure = (struct figure){computing_time_overlap(traffic) * 1e6, "us"};
    } else if (options->measurement == THREADS) {
        figure = (struct figure){computing_share_of_threads(traffic, bench->seconds) * 100, "%"};
    } else if (options->lossy) {
        figure = speed(traffic, deadline_time_messages(bench->deadline, traffic, bench->seconds));
    } else {
        timing = time_messages(traffic, bench->probe, bench->seconds);
        figure = speed(traffic, timing.seconds_per_message);
    }
    if (traffic->pair->rank == LEADER)
        report(traffic, figure, timing);
}

static void keep_progressing(void *backend) {
    backend_progress(backend);
}

int main(int argc, char **argv) {
    const struct plan plan = options_parse(argc, argv);
    struct backend *backend = backend_create(plan.measurements);
    struct bench bench = {.deadline = deadline_create(report_stall), .seconds = plan.seconds};
    struct pair pair = pair_start(&plan);
    struct traffic traffic = traffic_create(backend, &pair, &plan);
    bench.probe = probe_create(&pair);

    bench.start = seconds_now();
    backend_load(backend);
    bench.resident_before = plan.measurements->measurement == MEMORY ? resident_bytes() : 0;
    backend_connect(backend, &pair, traffic.memory, traffic.memory_bytes);
    pair.idle = keep_progressing;
    pair.idle_context = backend;

    bool parked = true;
    for (size_t index = 0; index < plan.count; index++) {
        traffic_adapt(&traffic, &plan.measurements[index]);
        parked = traffic_park(&traffic);
        if (!parked)
            break;
        measure(&traffic, &bench);
        traffic_unpark(&traffic);
    }

    pair_barrier(&pair);
    /* Neither closes until the other has stopped polling, and neither exits until both have closed. */
    pair.idle = NULL;
    pair_barrier(&pair);
    backend_close(backend);
    pair_barrier(&pair);
    pair_finish();
    if (!parked && pair.rank == LEADER)
        quit(STATUS_UNSUPPORTED, "the provider cannot queue that many entries");
    return 0;
}
