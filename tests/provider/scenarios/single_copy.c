// The kernel's copy from one process of a host to another: when it is used, when it is refused, and that it
// touches no memory which its owner has taken back.
#include <errno.h>
#include <sys/prctl.h>

#include "../harness/scenario.h"

#define NEIGHBOURS .ranks = 2, .placement = ONE_HOST
#define FORCED NEIGHBOURS, .setting = "FI_RSFAB_SINGLE_COPY=always"

enum { KEY = 7, SIZE = 3 * MIB + 5 };

static size_t copied_bytes(const char *stats) {
    return stat_of(stats, "shm", "single_copy_sent_bytes") +
           stat_of(stats, "shm", "single_copy_received_bytes");
}

static struct op message(uint64_t seed, size_t size) {
    return (struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = seed, .size = size};
}

SCENARIO(carries_long_messages_of_every_shape, FORCED) {
    static const size_t sizes[] = {32 * KIB, 32 * KIB + 1, LARGE, MIB, MIB + 1, SIZE};
    struct node *node = JOIN();
    size_t total = 0;
    for (size_t i = 0; i < 8 * COUNT(sizes); i++) {
        struct op send = {SEND, i & 1 ? VECTOR : PLAIN, .peer = 1, .seed = i, .size = sizes[i / 8]};
        struct op receive = {RECEIVE, i & 2 ? VECTOR : PLAIN, .peer = 0, .seed = i, .size = send.size};
        exchange(node, send, receive, i & 4 ? SENT_FIRST : POSTED_FIRST);
        total += send.size > 32 * KIB ? send.size : 0;
    }
    const char *stats = node_leave_with_stats(node);
    CHECK_EQ(stat_of(stats, "shm", rank == 0 ? "single_copy_sent_bytes" : "single_copy_received_bytes"),
             total);
    CHECK(stat_of(stats, "shm", rank == 0 ? "sent_bytes" : "received_bytes") > total);
}

SCENARIO(can_be_turned_off_by_either_side, NEIGHBOURS) {
    OK(setenv("FI_RSFAB_SINGLE_COPY", rank == 0 ? "Always" : "off", 1));
    struct node *node = join_and_greet((struct options){0});
    converse(node, 1 - rank);
    CHECK_EQ(copied_bytes(node_leave_with_stats(node)), 0);
}

// Not even the sender's helper thread runs.
SCENARIO(is_chosen_for_a_sender_that_computes, NEIGHBOURS) {
    enum { LESSONS = 6 };
    struct node *node = join_and_greet((struct options){0});
    for (uint64_t round = 0; round <= LESSONS; round++) {
        barrier(node);
        struct transfer *transfer = rank == 0 ? post(node, message(round, SIZE)) : NULL;
        if (rank == 0 && round < LESSONS) {
            sleep_for(0.02);
            give_turn(1);
        } else if (rank == 0) {
            stop_rank(0);
        } else if (round < LESSONS) {
            await_turn(node);
        } else {
            await_stop(node, 0);
        }
        finish(node, transfer ? transfer : post(node, message(round, SIZE)));
    }
    if (rank == 1)
        resume_rank(0);
    CHECK(copied_bytes(node_leave_with_stats(node)) >= SIZE);
}

// Exchanges in step turn eager, and trials of the single copy come between them. One side is late now and
// then.
SCENARIO(exchanges_keep_their_order_whichever_way_they_go, NEIGHBOURS, .needs_real_speed = true) {
    struct node *node = JOIN();
    for (uint64_t round = 0; round < 1500; round++) {
        size_t size = 32 * KIB + random_below(round % 500 < 400 ? 64 * KIB : 400 * KIB);
        if (random_below(100) == (uint64_t)rank)
            progress_for(node, 0.001);
        struct transfer *transfers[4];
        for (size_t i = 0; i < COUNT(transfers); i++)
            transfers[i] = prepare((struct op){i < 2 ? RECEIVE : SEND, .peer = 1 - rank,
                                               .seed = 2 * round + i % 2, .size = i % 2 ? TINY : size});
        for (size_t i = 0; i < COUNT(transfers); i++)
            start(node, transfers[i]);
        for (size_t i = 0; i < COUNT(transfers); i++)
            finish(node, transfers[i]);
    }
    CHECK(copied_bytes(node_leave_with_stats(node)) > 0);
}

static void write_and_read(struct node *node, uint64_t seed, size_t size) {
    RUN(node, WRITE, .peer = 1, .key = KEY, .seed = seed, .size = size);
    RUN(node, READ, .peer = 1, .key = KEY, .seed = seed, .size = size);
}

// The helper thread answers the first operations, and hands over the region's key.
SCENARIO(reaches_the_region_of_a_neighbour_that_does_not_poll, NEIGHBOURS) {
    struct node *node = JOIN();
    struct region region = region_open(node, SIZE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    barrier(node);
    if (rank == 0) {
        for (uint64_t round = 0; round < 3; round++) {
            sleep_for(0.3);
            write_and_read(node, round, SIZE);
        }
        sleep_for(0.3);
        stop_rank(1);
        write_and_read(node, 3, TINY);
        write_and_read(node, 4, SIZE);
        resume_rank(1);
        finish_with_error(node, POST(node, WRITE, .peer = 1, .key = KEY, .offset = 1, .size = SIZE),
                          FI_EACCES);
        give_turn(1);
    } else {
        await_turn(NULL);
        pattern_check(region.bytes, SIZE, payload_seed((struct op){.seed = 4}), 0);
    }
    barrier(node);
    region_close(region);
    CHECK(copied_bytes(node_leave_with_stats(node)) >= 2 * (size_t)SIZE);
}

SCENARIO(keeps_to_the_access_of_a_region, FORCED) {
    struct node *node = JOIN();
    struct region region = region_open(node, SIZE, FI_REMOTE_READ, KEY);
    pattern_fill(region.bytes, SIZE, payload_seed((struct op){0}), 0);
    barrier(node);
    for (int round = 0; rank == 0 && round < 3; round++) {
        RUN(node, READ, .peer = 1, .key = KEY, .size = SIZE);
        finish_with_error(node, POST(node, WRITE, .peer = 1, .key = KEY, .seed = 1, .size = SIZE), FI_EACCES);
    }
    barrier(node);
    pattern_check(region.bytes, SIZE, payload_seed((struct op){0}), 0);
    region_close(region);
    CHECK_EQ(copied_bytes(node_leave_with_stats(node)), 3 * (size_t)SIZE);
}

// The target does not poll after its close, so the writer hears of that only by the gate.
SCENARIO(writes_end_when_the_region_is_closed, FORCED) {
    struct node *node = JOIN();
    for (uint64_t key = 1; key <= 30; key++) {
        struct region region = region_open(node, SIZE, FI_REMOTE_WRITE, key);
        const struct op op = {WRITE, .peer = 1, .key = key, .size = SIZE};
        const double delay = 1e-6 * (double)random_below(2000);
        barrier(node);
        if (rank == 0) {
            struct transfer *out = post(node, op);
            CHECK_EQ(await(node, out)->cq.err, 0);
            give_turn(1);
            while (await(node, out)->cq.err == 0) {
                out->done = false;
                start(node, out);
            }
            finish_with_error(node, out, FI_ENOKEY);
            give_turn(1);
            region_close(region);
        } else {
            await_turn(node);
            progress_for(node, delay);
            OK(fi_close(&region.mr->fid));
            buffer_blank(&region.buffer);
            await_turn(NULL);
            blank_check(region.bytes, SIZE);
            buffer_free(&region.buffer);
        }
    }
    CHECK(copied_bytes(node_leave_with_stats(node)) >= 30 * (size_t)SIZE);
}

// Rank 1 holds an offer, and takes it up only once `withdraw` has ended the send and its buffer has been
// reused.
static void read_too_late(void (*withdraw)(struct node *, struct transfer *), int error) {
    struct node *node = join_and_greet((struct options){0});
    struct transfer *out = rank == 0 ? post(node, message(0, SIZE)) : NULL;
    catch_up(node, 0, 1);
    if (rank == 0) {
        await_stop(node, 1);
        withdraw(node, out);
        buffer_fill(&out->buffer, 1);
        resume_rank(1);
        await_turn(NULL);
        release(out);
    } else {
        struct transfer *in = prepare(message(0, SIZE));
        stop_rank(1);
        start(node, in);
        CHECK_EQ(await(node, in)->cq.err, error);
        buffer_check(&in->buffer, 0, 0);
        release(in);
        give_turn(0);
    }
    node_close(node);
}

static void close_endpoint(struct node *node, struct transfer *out) {
    (void)out;
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
}

static void time_out(struct node *node, struct transfer *out) {
    CHECK_EQ(await(node, out)->cq.err, FI_ETIMEDOUT);
}

SCENARIO(reads_nothing_after_a_close, FORCED, .may_warn = PEER_CLOSED) {
    read_too_late(close_endpoint, FI_ESHUTDOWN);
}

SCENARIO(reads_nothing_after_a_timeout, FORCED, .may_warn = PEER_TIMED_OUT "|^rsfab: " A_PEER " gave up") {
    OK(setenv("FI_RSFAB_PEER_TIMEOUT", "1", 1));
    read_too_late(time_out, FI_ECONNRESET);
}

// The sender closes while a stream of its messages is being read, and at once puts a secret into their
// buffer.
SCENARIO(a_close_waits_for_the_read_under_way, FORCED, .may_warn = PEER_CLOSED) {
    enum { MESSAGES = 100 };
    static const uint64_t secret = 0x5ec2e75ec2e75ec2;
    uint64_t *words = allocate(MIB, 1);
    for (int round = 0; round < 30; round++) {
        struct node *node = join_and_greet((struct options){0});
        memset(words, 0, MIB);
        for (int i = 0; i < MESSAGES; i++)
            OK(rank == 0 ? fi_tsend(node->ep, words, MIB, NULL, 1, 0, NULL)
                         : fi_trecv(node->ep, words, MIB, NULL, 0, 0, 0, NULL));
        struct entry entry = next_entry(node);
        if (rank == 0) {
            close_endpoint(node, NULL);
            for (size_t i = MIB / sizeof secret; i-- > 0;)
                words[i] = secret;
        }
        for (int left = MESSAGES - 1; rank == 1 && left > 0 && entry.cq.err == 0; left--)
            entry = next_entry(node);
        if (rank == 1) {
            close_endpoint(node, NULL);
            CHECK(!memmem(words, MIB, &secret, sizeof secret));
        }
        while (poll_entry(node, &entry))
            continue;
        node_leave(node);
    }
    free(words);
}

static void lose_a_side(int victim) {
    struct node *node = join_and_greet((struct options){0});
    struct transfer *transfer = prepare(message(0, 64 * MIB));
    barrier(node);
    if (rank == victim)
        die_after(0.03);
    do {
        transfer->done = false;
        start(node, transfer);
    } while (await(node, transfer)->cq.err == 0);
    finish_with_lost_peer(node, transfer, FI_ECONNRESET);
    node_close(node);
}

SCENARIO(fails_when_the_sender_is_killed, FORCED, .may_warn = PEER_DIED) {
    lose_a_side(0);
}

SCENARIO(fails_when_the_receiver_is_killed, FORCED, .may_warn = PEER_DIED) {
    lose_a_side(1);
}

// Messages go both ways, and rank 0 writes and reads. Both call `strike` while they are under way.
static void use_every_way(struct node *node, uint64_t seed, void (*strike)(void)) {
    struct transfer *in = POST(node, RECEIVE, .peer = 1 - rank, .seed = seed, .size = SIZE);
    struct transfer *out = POST(node, SEND, .peer = 1 - rank, .seed = seed, .size = SIZE);
    struct transfer *write =
        rank == 0 ? POST(node, WRITE, .peer = 1, .key = KEY, .seed = seed, .size = SIZE) : NULL;
    if (strike)
        strike();
    finish(node, in);
    finish(node, out);
    if (write) {
        finish(node, write);
        RUN(node, READ, .peer = 1, .key = KEY, .seed = seed, .size = SIZE);
    }
    barrier(node);
}

// Returns the bytes that the kernel has copied. Any warning fails the scenario.
static size_t go_on_after(void (*refuse)(void), uint64_t rounds_before) {
    struct node *node = JOIN();
    struct region region = region_open(node, SIZE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    if (refuse && rounds_before == 0)
        refuse();
    barrier(node);
    for (uint64_t round = 0; round < rounds_before + 3; round++)
        use_every_way(node, round, round > 0 && round == rounds_before ? refuse : NULL);
    region_close(region);
    return copied_bytes(node_leave_with_stats(node));
}

static void filter_calls(void) {
    deny_system_call(SYS_process_vm_readv, rank == 0 ? EPERM : ENOSYS);
    deny_system_call(SYS_process_vm_writev, EPERM);
}

// This fails the same check of ptrace's that Yama adds to, and works on a kernel without Yama.
static void forbid_tracing(void) {
    OK(prctl(PR_SET_DUMPABLE, 0));
}

SCENARIO(gives_way_under_seccomp, FORCED) {
    CHECK_EQ(go_on_after(filter_calls, 0), 0);
}

SCENARIO(gives_way_to_seccomp_in_mid_job, FORCED) {
    size_t copied = go_on_after(filter_calls, 2);
    CHECK(copied >= 8 * (size_t)SIZE && copied < 12 * (size_t)SIZE);
}

SCENARIO(gives_way_where_tracing_is_forbidden, FORCED, .unprivileged = true) {
    CHECK_EQ(go_on_after(forbid_tracing, 0), 0);
}

SCENARIO(gives_way_when_tracing_is_forbidden_in_mid_job, FORCED, .unprivileged = true) {
    OK(prctl(PR_SET_DUMPABLE, 1));
    CHECK(go_on_after(forbid_tracing, 2) < 12 * (size_t)SIZE);
}

// Each calls itself process 1, which to the other is the wrong process.
SCENARIO(gives_way_between_pid_namespaces, FORCED, .place = enter_pid_namespace) {
    CHECK_EQ(go_on_after(NULL, 0), 0);
}

static void hide_rank_zero_from_rank_one(void) {
    if (rank == 1)
        enter_pid_namespace();
}

SCENARIO(takes_the_pid_from_the_kernel, FORCED, .place = hide_rank_zero_from_rank_one) {
    CHECK_EQ(go_on_after(NULL, 0), 9 * (size_t)SIZE);
}
