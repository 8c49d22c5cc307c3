/* Puts and gets. */
#include "window.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Puts a pattern at an odd offset, and gets it back. */
static void put_and_get(struct side *side, const struct window *window, size_t size, unsigned seed) {
    unsigned char *bytes = pattern(size, seed), *fetched = pattern(size, ~seed);
    CHECK(pair_wait(side, window_put(side, window, 3, bytes, size)) == UCS_OK && pair_flush(side) == UCS_OK);
    CHECK(pair_wait(side, window_get(side, window, 3, fetched, size)) == UCS_OK);
    CHECK(memcmp(fetched, bytes, size) == 0);
    free(fetched);
    free(bytes);
}

static void expect_put(const struct window *window, size_t size, unsigned seed) {
    unsigned char *expected = pattern(size, seed);
    CHECK(memcmp(window->bytes + 3, expected, size) == 0 && window->bytes[2] == 0 &&
          window->bytes[3 + size] == 0);
    free(expected);
}

SCENARIO(puts_and_gets_move_every_byte) {
    struct side side;
    pair_start(&side, false);
    struct window window = window_open(&side, LONG_MESSAGE + 4);
    for (unsigned index = 0; index < SIZE_COUNT; index++) {
        put_and_get(&side, &window, sizes[index], index);
        pair_meet(&side);
        expect_put(&window, sizes[index], index);
        pair_meet(&side);
    }
    window_close(&side, &window);
    pair_finish(&side);
}

/* The target has no endpoint, and at first makes no call at all. */
SCENARIO(a_target_need_not_poll) {
    struct side side;
    const bool is_target = pair_open(&side, false);
    side.ignores_errors = true;
    if (!is_target)
        pair_connect(&side);
    struct window window = window_open(&side, LONG_MESSAGE + 4);
    for (unsigned index = 0; index < 2 * SIZE_COUNT && !is_target; index++) {
        put_and_get(&side, &window, sizes[index % SIZE_COUNT], index);
        if (index == SIZE_COUNT)
            CHECK(write(side.socket, "", 1) == 1);
    }
    CHECK(!is_target || read(side.socket, &(char){0}, 1) == 1);
    pair_meet(&side);
    if (is_target)
        expect_put(&window, LONG_MESSAGE, 2 * SIZE_COUNT - 1);
    window_close(&side, &window);
    pair_finish(&side);
}

SCENARIO(a_fence_orders_puts_and_gets) {
    enum { ROUNDS = 8 };
    /* UCP would otherwise flush in its place. */
    setenv("UCX_FENCE_MODE", "weak", 1);
    struct side side;
    pair_start(&side, false);
    struct window window = window_open(&side, LONG_MESSAGE);
    unsigned char *fetched = pattern(LONG_MESSAGE, 0);
    for (unsigned round = 0; round < ROUNDS && side.child == 0; round++) {
        unsigned char *bytes = pattern(LONG_MESSAGE, round), last = ~bytes[LONG_MESSAGE - 1];
        ucs_status_ptr_t put = window_put(&side, &window, 0, bytes, LONG_MESSAGE);
        CHECK(ucp_worker_fence(side.worker) == UCS_OK);
        ucs_status_ptr_t get = window_get(&side, &window, 0, fetched, LONG_MESSAGE);
        CHECK(ucp_worker_fence(side.worker) == UCS_OK);
        CHECK(pair_wait(&side, window_put(&side, &window, LONG_MESSAGE - 1, &last, 1)) == UCS_OK);
        CHECK(pair_wait(&side, put) == UCS_OK && pair_wait(&side, get) == UCS_OK &&
              pair_flush(&side) == UCS_OK);
        CHECK(memcmp(fetched, bytes, LONG_MESSAGE) == 0);

        /* Here the get is not held up, so the put would otherwise pass it. */
        get = window_get(&side, &window, 0, fetched, LONG_MESSAGE);
        CHECK(ucp_worker_fence(side.worker) == UCS_OK);
        CHECK(pair_wait(&side, window_put(&side, &window, LONG_MESSAGE - 1, bytes + LONG_MESSAGE - 1, 1)) ==
              UCS_OK);
        CHECK(pair_wait(&side, get) == UCS_OK && fetched[LONG_MESSAGE - 1] == last &&
              pair_flush(&side) == UCS_OK);
        free(bytes);
    }
    pair_meet(&side);
    free(fetched);
    window_close(&side, &window);
    pair_finish(&side);
}

/* The short put is a frame, which lies unread while its target is away. The get may go by the region's key.
 */
SCENARIO(a_fence_orders_a_short_put_and_a_get) {
    enum { ROUNDS = 40, SIZE = 256 << 10, AWAY_MICROSECONDS = 20000 };
    setenv("UCX_FENCE_MODE", "weak", 1);
    struct side side;
    pair_start(&side, false);
    struct window window = window_open(&side, SIZE);
    unsigned char *fetched = pattern(SIZE, 0);
    for (unsigned char round = 1; round <= ROUNDS && side.child == 0; round++) {
        usleep(AWAY_MICROSECONDS / 4);
        /* This one deals with the last round's get, which would make the next fence wait for everything. */
        CHECK(ucp_worker_fence(side.worker) == UCS_OK);
        CHECK(pair_wait(&side, window_put(&side, &window, 0, &round, 1)) == UCS_OK);
        CHECK(ucp_worker_fence(side.worker) == UCS_OK);
        CHECK(pair_wait(&side, window_get(&side, &window, 0, fetched, SIZE)) == UCS_OK);
        CHECK(fetched[0] == round && pair_flush(&side) == UCS_OK);
    }
    while (side.child != 0 && __atomic_load_n(window.bytes, __ATOMIC_ACQUIRE) != ROUNDS) {
        ucp_worker_progress(side.worker);
        usleep(AWAY_MICROSECONDS);
    }
    pair_meet(&side);
    free(fetched);
    window_close(&side, &window);
    pair_finish(&side);
}

SCENARIO(a_put_wakes_a_sleeper) {
    enum { ROUNDS = 200, LONGEST_PAUSE_MICROSECONDS = 300 };
    struct side side;
    pair_start(&side, true);
    struct window window = window_open(&side, 1);
    unsigned random = (unsigned)(side.child == 0);
    for (unsigned round = 1; round <= ROUNDS; round++) {
        usleep((unsigned)rand_r(&random) % LONGEST_PAUSE_MICROSECONDS);
        if ((round % 2 == 0) == (side.child == 0))
            CHECK(pair_wait(&side, window_put(&side, &window, 0, &(unsigned char){(unsigned char)round},
                                              1)) == UCS_OK);
        else
            while (__atomic_load_n(window.bytes, __ATOMIC_ACQUIRE) != round)
                pair_step(&side);
    }
    pair_meet(&side);
    window_close(&side, &window);
    pair_finish(&side);
}

/* UCP registers with other flags for a program that has not asked for atomics. */
SCENARIO(a_window_is_used_again_and_again) {
    enum { ROUNDS = 200, SIZE = 64 << 10 };
    struct side side;
    pair_fork(&side, false);
    side.lacks_atomics = true;
    pair_make_context(&side);
    pair_make_worker(&side);
    pair_connect(&side);
    struct window window = window_open(&side, SIZE + 4);
    for (unsigned round = 0; side.child != 0 && round < ROUNDS; round++)
        put_and_get(&side, &window, SIZE, round);
    if (side.child != 0)
        printf("rounds=%d\n", ROUNDS);
    pair_meet(&side);
    window_close(&side, &window);
    pair_finish(&side);
}
