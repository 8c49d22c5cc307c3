/* usage: scenarios NAME */
#include "pair.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LONG_MESSAGE = 4 << 20 };

/* Returns in the parent only, once the child has had `signal` and the error handler has run. */
static ucs_status_t lose_the_child(bool sleeps, int signal) {
    /* Between hosts, only a send shows that an idle peer is gone. */
    setenv("UCX_KEEPALIVE_INTERVAL", "0.2s", 1);
    struct side side;
    pair_start(&side, sleeps);
    pair_send_pattern(&side, 8, side.child == 0);
    pair_receive_pattern(&side, 8, side.child != 0);
    while (side.child == 0)
        pair_step(&side);
    CHECK(pair_wait(&side, ucp_ep_flush_nbx(side.ep, &(ucp_request_param_t){0})) == UCS_OK);
    CHECK(kill(side.child, signal) == 0);
    unsigned char *bytes = pattern(LONG_MESSAGE, 0);
    CHECK(pair_wait(&side, pair_send(&side, bytes, LONG_MESSAGE)) != UCS_OK);
    while (side.failure == UCS_OK)
        pair_step(&side);
    CHECK(kill(side.child, SIGKILL) == 0);
    pair_finish(&side);
    free(bytes);
    return side.failure;
}

static void a_killed_peer_reaches_the_error_handler(void) {
    CHECK(lose_the_child(false, SIGKILL) == UCS_ERR_CONNECTION_RESET);
}

static void a_killed_peer_wakes_a_sleeper(void) {
    CHECK(lose_the_child(true, SIGKILL) == UCS_ERR_CONNECTION_RESET);
}

static void a_silent_peer_times_out(void) {
    setenv("FI_RSFAB_PEER_TIMEOUT", "1s", 1);
    CHECK(lose_the_child(true, SIGSTOP) == UCS_ERR_ENDPOINT_TIMEOUT);
}

/* It never polls, so it never answers UCP's greeting, though its helper thread takes that. */
static void lose_a_child_that_never_answers(bool closes) {
    struct side side;
    if (!pair_open(&side, true)) {
        CHECK(read(side.socket, &(char){0}, 1) == 1);
        if (closes)
            ucp_worker_destroy(side.worker);
        _exit(EXIT_SUCCESS);
    }
    pair_connect(&side);
    unsigned char *bytes = pattern(LONG_MESSAGE, 0);
    ucs_status_ptr_t request = pair_send(&side, bytes, LONG_MESSAGE);
    for (int step = 0; step < 500; step++) {
        ucp_worker_progress(side.worker);
        usleep(1000);
    }
    CHECK(write(side.socket, "", 1) == 1);
    CHECK(pair_wait(&side, request) != UCS_OK);
    while (side.failure == UCS_OK)
        pair_step(&side);
    pair_finish(&side);
    free(bytes);
}

static void a_peer_dies_before_it_answers(void) {
    lose_a_child_that_never_answers(false);
}

static void a_peer_closes_before_it_answers(void) {
    lose_a_child_that_never_answers(true);
}

static void a_goodbye_taken_while_away_fails_no_close(void) {
    struct side side;
    pair_start(&side, false);
    pair_send_pattern(&side, 8, 0);
    pair_receive_pattern(&side, 8, 0);
    CHECK(pair_wait(&side, ucp_ep_flush_nbx(side.ep, &(ucp_request_param_t){0})) == UCS_OK);
    pair_meet(&side);
    if (side.child != 0) {
        CHECK(read(side.socket, &(char){0}, 1) == 0);
        usleep(500 * 1000);
    }
    CHECK(pair_wait(&side, ucp_ep_close_nbx(side.ep, &(ucp_request_param_t){0})) == UCS_OK);
    CHECK(side.failure == UCS_OK);
    ucp_worker_destroy(side.worker);
    ucp_cleanup(side.context);
}

static long peak_kilobytes(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

/* The receiver's helper thread takes messages in while it is away, but not without limit. */
static void an_absent_receiver_holds_back_its_sender(void) {
    enum { COUNT = 16000, SIZE = 4000, MOST_KILOBYTES = 24 << 10 };
    setenv("FI_RSFAB_UNEXPECTED_LIMIT", "1M", 1);
    setenv("UCX_RNDV_THRESH", "inf", 1);
    struct side side;
    pair_start(&side, true);
    pair_send_pattern(&side, 8, 0);
    pair_receive_pattern(&side, 8, 0);
    if (side.child == 0) {
        static ucs_status_ptr_t requests[COUNT];
        static unsigned char *messages[COUNT];
        for (unsigned index = 0; index < COUNT; index++)
            requests[index] = pair_send(&side, messages[index] = pattern(SIZE, index), SIZE);
        CHECK(write(side.socket, "", 1) == 1);
        for (unsigned index = 0; index < COUNT; index++) {
            CHECK(pair_wait(&side, requests[index]) == UCS_OK);
            free(messages[index]);
        }
    } else {
        long before = peak_kilobytes();
        CHECK(read(side.socket, &(char){0}, 1) == 1);
        sleep(1);
        CHECK(peak_kilobytes() - before < MOST_KILOBYTES);
        for (unsigned index = 0; index < COUNT; index++)
            pair_receive_pattern(&side, SIZE, index);
    }
    pair_finish(&side);
}

/* A send that completes at once says nothing of where its message is. */
static void completed_sends_survive_exit(void) {
    enum { COUNT = 300, SIZE = 4000 };
    setenv("UCX_RNDV_THRESH", "inf", 1);
    struct side side;
    pair_start(&side, false);
    pair_send_pattern(&side, 8, 0);
    pair_receive_pattern(&side, 8, 0);
    if (side.child == 0) {
        for (unsigned index = 0; index < COUNT; index++)
            pair_send_pattern(&side, SIZE, index);
        exit(EXIT_SUCCESS);
    }
    CHECK(read(side.socket, &(char){0}, 1) == 0);
    for (unsigned index = 0; index < COUNT; index++)
        pair_receive_pattern(&side, SIZE, index);
    /* The sender has not said goodbye, which between hosts only a send shows. */
    pair_wait(&side, pair_send(&side, "", 1));
    while (side.failure == UCS_OK)
        pair_step(&side);
    pair_finish(&side);
}

/* Pauses of all lengths race each side's falling asleep, for a message and for room. */
static void sleepers_miss_no_wake_up(void) {
    enum { ROUNDS = 600, LONGEST_PAUSE_MICROSECONDS = 300 };
    static const size_t sizes[] = {0, 8, 41, 8184, 8193, 70000, 1500000};
    struct side side;
    pair_start(&side, true);
    unsigned random = (unsigned)(side.child == 0);
    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t size = sizes[round % (round % 10 ? 6 : 7)];
        usleep((unsigned)rand_r(&random) % LONGEST_PAUSE_MICROSECONDS);
        if ((round / 3 % 2 == 0) == (side.child == 0))
            pair_send_pattern(&side, size, round);
        else
            pair_receive_pattern(&side, size, round);
    }
    pair_finish(&side);
}

/* By then UCP has the address of the memory device, and will pick it. */
static void refused_memory_falls_back(void) {
    unsetenv("FI_RSFAB_PATHS");
    struct side side;
    /* A ring is a file, and a longer one than this. */
    if (!pair_open(&side, false))
        CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 << 10, 16 << 10}) == 0);
    pair_meet(&side);
    pair_connect(&side);
    for (unsigned round = 0; round < 6; round++) {
        size_t size = round < 4 ? 8 : LONG_MESSAGE;
        if ((round % 2 == 0) == (side.child == 0))
            pair_send_pattern(&side, size, round);
        else
            pair_receive_pattern(&side, size, round);
    }
    pair_finish(&side);
}

#define SCENARIO(function)                                                                                   \
    { #function, function }

static const struct {
    const char *name;
    void (*run)(void);
} scenarios[] = {
    SCENARIO(a_killed_peer_reaches_the_error_handler),
    SCENARIO(a_killed_peer_wakes_a_sleeper),
    SCENARIO(a_peer_dies_before_it_answers),
    SCENARIO(a_peer_closes_before_it_answers),
    SCENARIO(a_goodbye_taken_while_away_fails_no_close),
    SCENARIO(a_silent_peer_times_out),
    SCENARIO(an_absent_receiver_holds_back_its_sender),
    SCENARIO(completed_sends_survive_exit),
    SCENARIO(sleepers_miss_no_wake_up),
    SCENARIO(refused_memory_falls_back),
};

int main(int argc, char **argv) {
    for (size_t index = 0; argc == 2 && index < sizeof scenarios / sizeof *scenarios; index++)
        if (strcmp(argv[1], scenarios[index].name) == 0) {
            scenarios[index].run();
            return EXIT_SUCCESS;
        }
    (void)fprintf(stderr, "no such scenario\n");
    return EXIT_FAILURE;
}
