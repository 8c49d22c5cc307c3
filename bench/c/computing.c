#include "computing.h"

#include "support.h"

#include <time.h>

enum { TRIALS = 9, WARM_UP_TRIALS = 2 };

static const double absence_seconds = 20e-3;
/* By then the follower has surely stopped polling. */
static const double head_start_seconds = 1e-3;
static const double step_seconds = 2e-3;

static void compute(double seconds) {
    for (double end = seconds_now() + seconds; seconds_now() < end;) {
    }
}

static void be_away(const struct traffic *traffic) {
    if (traffic->options->operation == STREAM)
        backend_send(traffic->backend, traffic_outgoing(traffic, 0), traffic->size, 0);
    compute(absence_seconds);
    traffic_await_signal(traffic);
}

static double time_operation(const struct traffic *traffic) {
    const enum operation operation = traffic->options->operation;
    char *from = traffic_outgoing(traffic, 0);
    char *to = traffic_incoming(traffic, 0);
    compute(head_start_seconds);
    double start = seconds_now();
    if (operation == STREAM)
        backend_receive(traffic->backend, to, traffic->size, 0);
    else if (operation == WRITE)
        backend_access(traffic->backend, WRITE, from, (size_t)(to - traffic->memory), traffic->size);
    else
        backend_access(traffic->backend, READ, to, (size_t)(from - traffic->memory), traffic->size);
    backend_wait(traffic->backend);
    double took = seconds_now() - start;
    traffic_send_signal(traffic);
    return took;
}

double computing_time_overlap(struct traffic *traffic) {
    double times[WARM_UP_TRIALS + TRIALS] = {0};
    traffic->sender = traffic->options->operation == WRITE ? LEADER : FOLLOWER;
    for (size_t trial = 0; trial < WARM_UP_TRIALS + TRIALS; trial++) {
        traffic_renew(traffic);
        pair_barrier(traffic->pair);
        if (traffic->pair->rank == LEADER)
            times[trial] = time_operation(traffic);
        else
            be_away(traffic);
        traffic_check(traffic);
        traffic->messages++;
    }
    return median(times + WARM_UP_TRIALS, TRIALS);
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double seconds_of_other_threads(void) {
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
}

static void take_steps(struct traffic *traffic, double seconds) {
    for (size_t steps = 1 + (size_t)(seconds / step_seconds); steps > 0; steps--) {
        compute(step_seconds);
        traffic_renew(traffic);
        traffic_run(traffic, 1);
        traffic_check(traffic);
    }
}

double computing_share_of_threads(struct traffic *traffic, double seconds) {
    take_steps(traffic, seconds / 4);
    double start = seconds_now();
    double before = seconds_of_other_threads();
    take_steps(traffic, seconds);
    return (seconds_of_other_threads() - before) / (seconds_now() - start);
}
