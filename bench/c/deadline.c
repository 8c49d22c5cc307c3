#include "deadline.h"

#include "support.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

static const double grace_seconds = 1;

struct deadline {
    /* Both processes see this. The leader sets it before it starts the last window, so the follower finds it
     * set by the time that window has arrived. */
    _Atomic uint64_t *last_window;
    stall_handler *on_stall;
    const struct traffic *traffic;
    double start;
    double end;
    _Atomic uint64_t windows_started;
};

struct deadline *deadline_create(stall_handler *on_stall) {
    struct deadline *deadline = allocate(sizeof *deadline);
    deadline->last_window = allocate_shared(sizeof *deadline->last_window);
    deadline->on_stall = on_stall;
    return deadline;
}

static double seconds_per_message(const struct deadline *deadline) {
    uint64_t messages = deadline->windows_started * traffic_messages_per_window(deadline->traffic);
    return (seconds_now() - deadline->start) / (double)messages;
}

/* The watchdog is a thread, because a provider may be stuck inside a call. */
static void *run_watchdog(void *argument) {
    const struct deadline *deadline = argument;
    double limit = deadline->end + grace_seconds;
    struct timespec wake = {.tv_sec = (time_t)limit};
    wake.tv_nsec = (long)((limit - (double)wake.tv_sec) * 1e9);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL) == EINTR) {
    }
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    deadline->on_stall(deadline->traffic, seconds_per_message(deadline));
    return NULL;
}

/* This uses empty messages, which are the least likely to stall before the watchdog has started. */
static void make_contact(struct traffic *traffic) {
    size_t size = traffic->size;
    traffic->size = 0;
    traffic_run(traffic, 1);
    traffic->size = size;
    traffic_renew(traffic);
    pair_barrier(traffic->pair);
}

static double run_windows(struct deadline *deadline, struct traffic *traffic) {
    uint64_t window = 0;
    do {
        atomic_store_explicit(&deadline->windows_started, ++window, memory_order_relaxed);
        if (traffic->pair->rank == LEADER && seconds_now() >= deadline->end)
            *deadline->last_window = window;
        traffic_run(traffic, 1);
    } while (window != *deadline->last_window);
    return seconds_per_message(deadline);
}

double deadline_time_messages(struct deadline *deadline, struct traffic *traffic, double seconds) {
    make_contact(traffic);
    deadline->traffic = traffic;
    deadline->start = seconds_now();
    deadline->end = deadline->start + seconds;

    bool leads = traffic->pair->rank == LEADER;
    pthread_t watchdog;
    if (leads && pthread_create(&watchdog, NULL, run_watchdog, deadline) != 0)
        quit(STATUS_FAILED, "cannot start a thread");
    double mean = run_windows(deadline, traffic);
    if (leads) {
        pthread_cancel(watchdog);
        pthread_join(watchdog, NULL);
    }
    traffic_check(traffic);
    return mean;
}
