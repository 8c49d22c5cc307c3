/* Memory that is taken back while a peer may still want it. */
#include "window.h"

#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_filled_with(const unsigned char *bytes, size_t size, unsigned char value) {
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* UCP then deregisters memory as soon as it is done with it. */
static void keep_no_registration(void) {
    setenv("UCX_RCACHE_ENABLE", "n", 1);
}

/* For a side whose endpoint has failed, and whose peer goes on. */
static void meet_and_finish(struct side *side) {
    pair_meet(side);
    pair_abandon(side);
    side->failure = UCS_OK;
    pair_finish(side);
}

SCENARIO(a_closed_region_is_out_of_reach) {
    keep_no_registration();
    struct side side;
    pair_start(&side, false);
    struct window window = window_open(&side, LONG_MESSAGE);
    unsigned char *bytes = pattern(LONG_MESSAGE, 1);
    /* These get the peer a key, if there is a bulk layer. */
    for (int round = 0; round < 3; round++)
        CHECK(pair_wait(&side, window_get(&side, &window, 0, bytes, LONG_MESSAGE)) == UCS_OK);
    pair_meet(&side);
    window_unmap(&side, &window);
    pair_meet(&side);
    memset(bytes, 1, LONG_MESSAGE);
    /* The child's put is one that completes at once. */
    const size_t size = side.child == 0 ? 8 : LONG_MESSAGE;
    pair_wait(&side, window_put(&side, &window, 0, bytes, size));
    while (side.failure == UCS_OK)
        pair_step(&side);
    pair_meet(&side);
    CHECK(is_filled_with(window.bytes, LONG_MESSAGE, 0));
    window_close(&side, &window);
    free(bytes);
    meet_and_finish(&side);
}

SCENARIO(a_cancelled_get_leaves_its_buffer_alone) {
    setenv("FI_RSFAB_SINGLE_COPY", "no", 1);
    struct side side;
    pair_start(&side, false);
    struct window window = window_open(&side, LONG_MESSAGE);
    CHECK(pair_flush(&side) == UCS_OK);
    pair_meet(&side);
    if (side.child != 0) {
        unsigned char *bytes = pattern(LONG_MESSAGE, 0);
        CHECK(kill(side.child, SIGSTOP) == 0 && waitpid(side.child, NULL, WUNTRACED) > 0);
        ucs_status_ptr_t get = window_get(&side, &window, 0, bytes, LONG_MESSAGE);
        window_close(&side, &window);
        pair_abandon(&side);
        CHECK(pair_wait(&side, get) == UCS_ERR_CANCELED);
        memset(bytes, 1, LONG_MESSAGE);
        CHECK(kill(side.child, SIGCONT) == 0);
        /* The answer to the get comes before this one's. */
        pair_connect(&side);
        window = window_open(&side, LONG_MESSAGE);
        unsigned char *second = pattern(LONG_MESSAGE, 0);
        CHECK(pair_wait(&side, window_get(&side, &window, 0, second, LONG_MESSAGE)) == UCS_OK);
        CHECK(is_filled_with(second, LONG_MESSAGE, 0) && is_filled_with(bytes, LONG_MESSAGE, 1));
        free(second);
        free(bytes);
        pair_meet(&side);
    } else {
        struct window second = window_open(&side, LONG_MESSAGE);
        pair_meet(&side);
        window_close(&side, &second);
    }
    window_close(&side, &window);
    meet_and_finish(&side);
}

/* The receiver would otherwise take whatever the sender has since put into the buffer. */
SCENARIO(an_abandoned_send_is_not_received) {
    struct side side;
    pair_start(&side, false);
    unsigned char *bytes = pattern(LONG_MESSAGE, 0);
    for (int round = 0; round < 3; round++)
        CHECK(pair_wait(&side, side.child == 0 ? pair_send(&side, bytes, LONG_MESSAGE)
                                               : pair_receive(&side, bytes, LONG_MESSAGE)) == UCS_OK);
    if (side.child == 0) {
        ucs_status_ptr_t request = pair_send(&side, bytes, LONG_MESSAGE);
        pair_meet(&side);
        pair_abandon(&side);
        CHECK(pair_wait(&side, request) == UCS_ERR_CANCELED);
        memset(bytes, 1, LONG_MESSAGE);
        pair_meet(&side);
    } else {
        while (!ucp_tag_probe_nb(side.worker, TAG, ~0ul, 0, &(ucp_tag_recv_info_t){0}))
            pair_step(&side);
        pair_meet(&side);
        pair_meet(&side);
        CHECK(pair_wait(&side, pair_receive(&side, bytes, LONG_MESSAGE)) != UCS_OK);
        while (side.failure == UCS_OK)
            pair_step(&side);
    }
    meet_and_finish(&side);
    free(bytes);
}

enum { SHARED_SIZE = 200000 };
static unsigned char *shared_message;

static void *exchange_on_own_worker(void *argument) {
    enum { ROUNDS = 60 };
    struct side *side = argument;
    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned char *own = round % 2 ? pattern(SHARED_SIZE, 0) : NULL;
        ucs_status_ptr_t request = pair_send(side, own ? own : shared_message, SHARED_SIZE);
        pair_receive_pattern(side, SHARED_SIZE, 0);
        CHECK(pair_wait(side, request) == UCS_OK);
        free(own);
    }
    CHECK(pair_flush(side) == UCS_OK);
    return NULL;
}

/* The handlers of two workers register and deregister memory at once, and some of that is in use by both. */
SCENARIO(threads_share_registrations) {
    /* Each freed buffer is then unmapped, and so deregistered by whichever thread comes next. */
    CHECK(mallopt(M_MMAP_THRESHOLD, SHARED_SIZE) == 1);
    struct side first;
    pair_start(&first, true);
    struct side second = first;
    pair_make_worker(&second);
    pair_connect(&second);
    shared_message = pattern(SHARED_SIZE, 0);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, exchange_on_own_worker, &second) == 0);
    exchange_on_own_worker(&first);
    CHECK(pthread_join(thread, NULL) == 0);
    pair_meet(&second);
    pair_abandon(&second);
    ucp_worker_destroy(second.worker);
    pair_finish(&first);
    free(shared_message);
}
