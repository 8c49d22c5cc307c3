#include "ping_pong.h"

#include "../support.h"

#include <unistd.h>

enum { PAUSE_MICROSECONDS = 1000, PINGS_PER_SECOND = 1000 * 1000 / PAUSE_MICROSECONDS };

struct ping_pong {
    /* The phases before ENDING each have room for `capacity` times. */
    size_t capacity;
    size_t counts[ENDING];
    double *times[ENDING];
};

static struct transfer transfer_of(uint64_t *word, size_t peer) {
    return (struct transfer){.buffer = (char *)word, .size = sizeof *word, .peer = peer};
}

/* Returns the seconds that it took. */
static double make_round_trip(struct member *member, uint64_t word) {
    uint64_t echoed = ~word;
    struct transfer ping = transfer_of(&word, member->number + 1);
    struct transfer pong = transfer_of(&echoed, member->number + 1);
    member_receive(member, &pong);
    const double start = seconds_now();
    member_send(member, &ping);
    member_finish(member, &pong);
    const double took = seconds_now() - start;
    member_finish(member, &ping);
    if (echoed != word)
        quit(STATUS_FAILED, "a ping came back with the wrong contents");
    member->crowd->messages += 2;
    return took;
}

static void record(struct ping_pong *ping_pong, enum phase phase, double seconds) {
    if (ping_pong->counts[phase] < ping_pong->capacity)
        ping_pong->times[phase][ping_pong->counts[phase]++] = seconds;
}

/* The first round trip makes contact, and one with a zero ends the game. */
static void ping(struct member *member, void *shared) {
    uint64_t word = 1;
    make_round_trip(member, word);
    for (enum phase first; (first = member->crowd->phase) != ENDING;) {
        const double took = make_round_trip(member, ++word);
        const enum phase last = member->crowd->phase;
        if (last == QUIET)
            record(shared, QUIET, took);
        else if (first <= TIMED && last >= TIMED)
            record(shared, TIMED, took);
        usleep(PAUSE_MICROSECONDS);
    }
    make_round_trip(member, 0);
}

static void pong(struct member *member, void *shared) {
    (void)shared;
    for (uint64_t word = 1; word != 0;) {
        struct transfer transfer = transfer_of(&word, member->number - 1);
        member_receive(member, &transfer);
        member_finish(member, &transfer);
        member_send(member, &transfer);
        member_finish(member, &transfer);
    }
}

struct ping_pong *ping_pong_start(struct crowd *crowd) {
    struct ping_pong *ping_pong = allocate_shared(sizeof *ping_pong);
    ping_pong->capacity = (size_t)((crowd->settings.seconds + 1) * PINGS_PER_SECOND);
    ping_pong->times[QUIET] = allocate_shared(ping_pong->capacity * sizeof(double));
    ping_pong->times[TIMED] = allocate_shared(ping_pong->capacity * sizeof(double));
    crowd_add(crowd, crowd->members - 2, crowd->settings.hosts - 1, 0, ping, ping_pong);
    crowd_add(crowd, crowd->members - 1, 0, 0, pong, ping_pong);
    return ping_pong;
}

struct round_trips ping_pong_summary(struct ping_pong *ping_pong, enum phase phase) {
    const size_t count = ping_pong->counts[phase];
    double *times = ping_pong->times[phase];
    if (count == 0)
        quit(STATUS_FAILED, "a phase passed without a round trip; give it more --seconds");
    double sum = 0;
    for (size_t index = 0; index < count; index++)
        sum += times[index];
    return (struct round_trips){sum / (double)count, percentile(times, count, 99)};
}
