/* Peers that die, close or fall silent. */
#include "pair.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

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
    CHECK(pair_flush(&side) == UCS_OK);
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

SCENARIO(a_killed_peer_reaches_the_error_handler) {
    CHECK(lose_the_child(false, SIGKILL) == UCS_ERR_CONNECTION_RESET);
}

SCENARIO(a_killed_peer_wakes_a_sleeper) {
    CHECK(lose_the_child(true, SIGKILL) == UCS_ERR_CONNECTION_RESET);
}

SCENARIO(a_silent_peer_times_out) {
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

SCENARIO(a_peer_dies_before_it_answers) {
    lose_a_child_that_never_answers(false);
}

SCENARIO(a_peer_closes_before_it_answers) {
    lose_a_child_that_never_answers(true);
}

SCENARIO(a_goodbye_taken_while_away_fails_no_close) {
    struct side side;
    pair_start(&side, false);
    pair_send_pattern(&side, 8, 0);
    pair_receive_pattern(&side, 8, 0);
    CHECK(pair_flush(&side) == UCS_OK);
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
