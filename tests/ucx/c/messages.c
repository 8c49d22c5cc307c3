/* Tagged messages. */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Sends in three pieces, for which UCP has protocols of its own. */
static void send_in_pieces(struct side *side, size_t size, unsigned seed) {
    unsigned char *bytes = pattern(size, seed);
    const size_t third = size / 3;
    ucp_dt_iov_t pieces[] = {{bytes, third}, {bytes + third, third}, {bytes + 2 * third, size - 2 * third}};
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    CHECK(pair_wait(side, ucp_tag_send_nbx(side->ep, pieces, 3, TAG, &params)) == UCS_OK);
    free(bytes);
}

/* Each side sends all lengths at once, so that the path fills up and messages wait for their receives. */
SCENARIO(messages_of_every_length_arrive) {
    enum { COPIES = 4 };
    struct side side;
    pair_start(&side, false);
    unsigned char *messages[COPIES * SIZE_COUNT];
    ucs_status_ptr_t requests[COPIES * SIZE_COUNT];
    for (unsigned index = 0; index < COPIES * SIZE_COUNT; index++) {
        messages[index] = pattern(sizes[index / COPIES], index);
        requests[index] = pair_send(&side, messages[index], sizes[index / COPIES]);
    }
    for (unsigned index = 0; index < COPIES * SIZE_COUNT; index++)
        pair_receive_pattern(&side, sizes[index / COPIES], index);
    for (unsigned index = 0; index < COPIES * SIZE_COUNT; index++) {
        CHECK(pair_wait(&side, requests[index]) == UCS_OK);
        free(messages[index]);
    }
    for (unsigned index = 0; index < SIZE_COUNT; index++) {
        if (side.child == 0) {
            send_in_pieces(&side, sizes[index], index);
        } else {
            /* The helper thread takes some of them in meanwhile. */
            usleep(index % 6 == 5 ? 250 * 1000 : 0);
            pair_receive_pattern(&side, sizes[index], index);
        }
    }
    pair_finish(&side);
}

/* Prints how many bytes it has moved. */
SCENARIO(a_buffer_is_sent_again_and_again) {
    enum { ROUNDS = 20, LONGEST = 1 << 20, SHORTEST = 64 << 10 };
    struct side side;
    pair_start(&side, false);
    unsigned char *expected = pattern(LONGEST, 1), *bytes = pattern(LONGEST, side.child == 0);
    size_t moved = 0;
    for (unsigned round = 0; round < ROUNDS; round++) {
        const size_t size = round % 2 ? SHORTEST : LONGEST;
        CHECK(pair_wait(&side, side.child == 0 ? pair_send(&side, bytes, size)
                                               : pair_receive(&side, bytes, size)) == UCS_OK);
        CHECK(memcmp(bytes, expected, size) == 0);
        if (side.child != 0)
            memset(bytes, 0, size);
        moved += size;
    }
    if (side.child != 0)
        printf("bytes=%zu\n", moved);
    pair_finish(&side);
    free(bytes);
    free(expected);
}

/* UCP chooses its protocol anew for each of these flags. A rendezvous would wait for the receive, and so for
 * ever. */
SCENARIO(messages_of_16_kib_are_eager) {
    enum { SIZE = 16 << 10, KINDS = 3 };
    const uint32_t flags[KINDS] = {0, UCP_OP_ATTR_FLAG_FAST_CMPL, UCP_OP_ATTR_FLAG_MULTI_SEND};
    struct side side;
    pair_start(&side, false);
    for (unsigned kind = 0; side.child == 0 && kind < KINDS; kind++) {
        unsigned char *bytes = pattern(SIZE, kind);
        const ucp_request_param_t params = {.op_attr_mask = flags[kind]};
        CHECK(pair_wait(&side, ucp_tag_send_nbx(side.ep, bytes, SIZE, TAG, &params)) == UCS_OK);
        free(bytes);
    }
    pair_meet(&side);
    for (unsigned kind = 0; side.child != 0 && kind < KINDS; kind++)
        pair_receive_pattern(&side, SIZE, kind);
    pair_finish(&side);
}

static long peak_kilobytes(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

/* The receiver's helper thread takes messages in while it is away, but not without limit. */
SCENARIO(an_absent_receiver_holds_back_its_sender) {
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
SCENARIO(completed_sends_survive_exit) {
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
SCENARIO(sleepers_miss_no_wake_up) {
    enum { ROUNDS = 600, LONGEST_PAUSE_MICROSECONDS = 300 };
    static const size_t lengths[] = {0, 8, 41, 8184, 8193, 70000, 1500000};
    struct side side;
    pair_start(&side, true);
    unsigned random = (unsigned)(side.child == 0);
    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t size = lengths[round % (round % 10 ? 6 : 7)];
        usleep((unsigned)rand_r(&random) % LONGEST_PAUSE_MICROSECONDS);
        if ((round / 3 % 2 == 0) == (side.child == 0))
            pair_send_pattern(&side, size, round);
        else
            pair_receive_pattern(&side, size, round);
    }
    pair_finish(&side);
}

/* By then UCP has the address of the memory device, and will pick it. */
SCENARIO(refused_memory_falls_back) {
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
