// A sender that outruns its receiver is held back, and neither of them grows without bound.
#include <poll.h>
#include <rdma/fi_collective.h>
#include <stdatomic.h>

#include "../harness/scenario.h"

#define FLOOD .ranks = 2, .heavy = true, .warns = BUDGET_WARNING
#define SMALL_FLOOD .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M", .needs_real_speed = true

enum { KEY = 7 };
static const size_t MOST_HELD = 150 * MIB, MOST_KEPT = 16 * MIB;

// On verbs a first flood also brings two pools of 4 MiB into use: the arena, and the circuits' receives.
static size_t most_kept_after_a_flood(void) {
    return MOST_KEPT + (is_on_standin() ? 8 * MIB : 0);
}

// Makes one libfabric call, for the message with this number.
typedef ssize_t (*injection)(struct node *node, uint64_t number, size_t size);

static ssize_t inject_message(struct node *node, uint64_t number, size_t size) {
    char bytes[INJECT_SIZE];
    pattern_fill(bytes, size, number, 0);
    return fi_tinject(node->ep, bytes, size, 1 - rank, number);
}

static void receive_message(struct node *node, uint64_t number, size_t size) {
    char bytes[INJECT_SIZE];
    OK(fi_trecv(node->ep, bytes, sizeof bytes, NULL, 1 - rank, number, 0, bytes));
    struct entry entry = next_entry(node);
    OK(entry.cq.err);
    CHECK_EQ(entry.cq.len, size);
    pattern_check(bytes, size, number, 0);
}

static _Atomic uint64_t *accepted(void) {
    char *slot = (char *)name_slot(ranks);
    return (_Atomic uint64_t *)(slot + -(uintptr_t)slot % sizeof(uint64_t));
}

// Injects, without ever reading a queue, until a whole second passes in which nothing is accepted.
static void inject_until_held_back(struct node *node, injection inject, size_t size) {
    uint64_t count = 0;
    size_t before = resident_data_bytes();
    for (double refused_at = 0; refused_at == 0 || now() - refused_at < 1;) {
        ssize_t result = inject(node, count, size);
        if (result == 0) {
            refused_at = 0;
            // This much would be past every bound, whichever side holds it.
            CHECK(++count * (size + 64) < MOST_HELD);
        } else {
            CHECK_EQ(result, -FI_EAGAIN);
            refused_at = refused_at == 0 ? now() : refused_at;
            sleep_for(20e-6);
        }
    }
    note("the sender has grown by %zu MiB", (resident_data_bytes() - before) / MIB);
    CHECK(resident_data_bytes() < before + MOST_KEPT);
    *accepted() = count;
}

static void check_memory_returns(struct node *node, size_t before) {
    note("a peak of %zu MiB", peak_resident_bytes() / MIB);
    CHECK(peak_resident_bytes() < MOST_HELD);
    WHILE_WAITING (resident_data_bytes() > before + most_kept_after_a_flood())
        progress(node);
}

static void flood_a_sleeper(size_t size) {
    struct node *node = join_and_greet((struct options){0});
    if (rank == 0) {
        inject_until_held_back(node, inject_message, size);
        give_turn(1);
    } else {
        size_t before = resident_data_bytes();
        await_turn(NULL);
        for (uint64_t number = 0; number < *accepted(); number++)
            receive_message(node, number, size);
        check_memory_returns(node, before);
    }
    node_leave(node);
}

SCENARIO(tiny_messages_for_a_sleeper, FLOOD) {
    flood_a_sleeper(TINY);
}

SCENARIO(full_injects_for_a_sleeper, FLOOD) {
    flood_a_sleeper(INJECT_SIZE);
}

// The wait leaves its signal armed, which must not make the receiver pass for one that is still waiting.
SCENARIO(a_wait_that_timed_out_admits_no_more, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    struct node *node = join_and_greet((struct options){.wait_obj = FI_WAIT_UNSPEC});
    if (rank == 0) {
        await_turn(node);
        inject_until_held_back(node, inject_message, TINY);
        give_turn(1);
    } else {
        struct fi_cq_tagged_entry entry;
        CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, 10), -FI_EAGAIN);
        give_turn(0);
        await_turn(NULL);
        for (uint64_t number = 0; number < *accepted(); number++)
            receive_message(node, number, TINY);
    }
    node_leave(node);
}

static void inject_all(struct node *node, uint64_t count, size_t size) {
    for (uint64_t number = 0; number < count; number++) {
        ssize_t result;
        WHILE_WAITING ((result = inject_message(node, number, size)) == -FI_EAGAIN)
            continue;
        OK(result);
    }
}

// The receiver polls after each message, and each poll could bring in many more than the one that it took.
SCENARIO(a_slow_receiver_stays_bounded, .ranks = 2, .heavy = true, .may_warn = BUDGET_WARNING) {
    enum { MESSAGES = 3000000 };
    struct node *node = join_and_greet((struct options){0});
    size_t before = resident_data_bytes();
    if (rank == 0)
        inject_all(node, MESSAGES, TINY);
    for (uint64_t number = 0; rank == 1 && number < MESSAGES; number++) {
        receive_message(node, number, TINY);
        progress(node);
    }
    check_memory_returns(node, before);
    node_leave(node);
}

// The receiver has to hold these, since it wants the last first, but the sender does not.
SCENARIO(full_injects_taken_last_first, .ranks = 2, .heavy = true, .warns = "holds 65 MiB more",
         .may_warn = BUDGET_WARNING) {
    enum { MESSAGES = 100000 };
    struct node *node = join_and_greet((struct options){0});
    size_t before = resident_data_bytes();
    if (rank == 0)
        inject_all(node, MESSAGES, INJECT_SIZE);
    for (uint64_t number = MESSAGES; rank == 1 && number-- > 0;)
        receive_message(node, number, INJECT_SIZE);
    CHECK(rank == 1 || peak_resident_bytes() < MOST_HELD);
    WHILE_WAITING (resident_data_bytes() > before + most_kept_after_a_flood())
        progress(node);
    node_leave(node);
}

enum { PAST_THE_BUDGET = 100000 };

static void take_last_first(struct options options, void (*await_last)(struct node *node)) {
    struct node *node = join_and_greet(options);
    if (rank == 0)
        inject_all(node, PAST_THE_BUDGET, TINY);
    else if (await_last)
        await_last(node);
    for (uint64_t number = PAST_THE_BUDGET; rank == 1 && number-- > 0;)
        receive_message(node, number, TINY);
    node_leave(node);
}

SCENARIO(a_later_message_reaches_a_poller, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    take_last_first((struct options){0}, NULL);
}

SCENARIO(a_later_message_reaches_a_blocking_read, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    take_last_first((struct options){.wait_obj = FI_WAIT_UNSPEC}, NULL);
}

// Every read finds the peek's entry waiting, and so never polls.
static void peek_for_last(struct node *node) {
    struct fi_context2 context;
    struct fi_msg_tagged peek = {.addr = 0, .tag = PAST_THE_BUDGET - 1, .context = &context};
    int error = FI_ENOMSG;
    WHILE_WAITING (error == FI_ENOMSG) {
        OK(fi_trecvmsg(node->ep, &peek, FI_PEEK | FI_COMPLETION));
        error = next_entry(node).cq.err;
    }
    OK(error);
}

SCENARIO(a_later_message_reaches_a_peek, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    take_last_first((struct options){0}, peek_for_last);
}

// In these rank 1 waits for something that is behind a flood, without ever reading a completion queue.
enum { AHEAD = 20000 };

static void send_ahead(struct node *node) {
    if (rank == 0)
        inject_all(node, AHEAD, TINY);
}

static void take_ahead_and_leave(struct node *node) {
    for (uint64_t number = 0; rank == 1 && number < AHEAD; number++)
        receive_message(node, number, TINY);
    barrier(node);
    node_leave(node);
}

static void await_in_memory(struct node *node, void (*wait)(struct node *node)) {
    static volatile char flag;
    send_ahead(node);
    if (rank == 0) {
        WHILE_WAITING (fi_tinject(node->ep, "!", 1, 1, AHEAD) == -FI_EAGAIN)
            continue;
        await_turn(node);
    } else {
        OK(fi_trecv(node->ep, (char *)&flag, 1, NULL, 0, AHEAD, 0, node));
        WHILE_WAITING (flag != '!')
            wait(node);
        give_turn(0);
        OK(next_entry(node).cq.err);
    }
    take_ahead_and_leave(node);
}

static void sleep_on_the_descriptor(struct node *node) {
    struct pollfd ready = {.events = POLLIN};
    OK(fi_control(&node->cq->fid, FI_GETWAIT, &ready.fd));
    struct fid *queue = &node->cq->fid;
    if (fi_trywait(node->fabric, &queue, 1) == 0)
        CHECK_EQ(poll(&ready, 1, 20000), 1);
}

SCENARIO(a_later_message_reaches_a_descriptor, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    await_in_memory(join_and_greet((struct options){.wait_obj = FI_WAIT_FD}), sleep_on_the_descriptor);
}

static void compute(struct node *node) {
    (void)node;
    sleep_for(0.01);
}

SCENARIO(a_later_message_comes_by_automatic_progress, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    await_in_memory(join_and_greet((struct options){.progress = FI_PROGRESS_AUTO}), compute);
}

SCENARIO(a_join_reaches_an_event_queue, SMALL_FLOOD, .warns = BUDGET_WARNING) {
    struct node *node = join_and_greet(
        (struct options){.with_caps = FI_COLLECTIVE, .events = true, .wait_obj = FI_WAIT_UNSPEC});
    struct fid_av_set *set;
    struct fid_mc *group;
    uint32_t kind;
    struct fi_eq_entry event;
    OK(fi_av_set(node->av, &(struct fi_av_set_attr){.count = 2, .end_addr = 1, .stride = 1}, &set, NULL));
    send_ahead(node);
    OK(fi_join_collective(node->ep, FI_ADDR_NOTAVAIL, set, 0, &group, NULL));
    CHECK_EQ(fi_eq_sread(node->eq, &kind, &event, sizeof event, 20000, 0), sizeof event);
    CHECK_EQ(kind, FI_JOIN_COMPLETE);
    OK(fi_close(&group->fid));
    OK(fi_close(&set->fid));
    take_ahead_and_leave(node);
}

// The receiver polls for seconds, as a stage of a pipeline does while the next is busy.
SCENARIO(a_wait_for_something_else_admits_little, FLOOD) {
    struct node *node = join_and_greet((struct options){0});
    atomic_bool *has_waited = (atomic_bool *)name_slot(ranks + 1);
    uint64_t count = 0;
    if (rank == 0) {
        while (!*has_waited)
            count += inject_message(node, count, INJECT_SIZE) == 0;
        *accepted() = count;
        give_turn(1);
    } else {
        // The wait starts at the limit, which a busy machine takes longer to reach.
        WHILE_WAITING (peak_resident_bytes() < 64 * MIB)
            progress_for(node, 0.01);
        progress_for(node, 3);
        *has_waited = true;
        await_turn(NULL);
        for (uint64_t number = 0; number < *accepted(); number++)
            receive_message(node, number, INJECT_SIZE);
        CHECK(peak_resident_bytes() < MOST_HELD);
    }
    node_leave(node);
}

SCENARIO(two_ranks_flood_each_other, SMALL_FLOOD, .may_warn = BUDGET_WARNING) {
    struct node *node = join_and_greet((struct options){0});
    inject_all(node, PAST_THE_BUDGET, TINY);
    for (uint64_t number = 0; number < PAST_THE_BUDGET; number++)
        receive_message(node, number, TINY);
    node_leave(node);
}

static ssize_t inject_write_with_data(struct node *node, uint64_t number, size_t size) {
    return fi_inject_writedata(node->ep, &number, size, number, 1, 0, KEY);
}

static ssize_t inject_empty_with_data(struct node *node, uint64_t number, size_t size) {
    return fi_injectdata(node->ep, NULL, size, number, 1);
}

// These need no receive of their own, and each leaves an entry in the receiver's queue.
static void flood_a_queue(injection inject, size_t size) {
    struct node *node = join_and_greet((struct options){0});
    struct region region = region_open(node, KIB, FI_REMOTE_WRITE, KEY);
    struct fi_context2 context;
    struct fi_msg many = {&(struct iovec){region.bytes, KIB}, NULL, 1, FI_ADDR_UNSPEC, &context, 0};
    OK(fi_recvmsg(node->ep, &many, FI_MULTI_RECV | FI_COMPLETION));
    barrier(node);
    if (rank == 0) {
        inject_until_held_back(node, inject, size);
        give_turn(1);
    } else {
        size_t before = resident_data_bytes();
        await_turn(NULL);
        for (uint64_t number = 0; number < *accepted(); number++)
            CHECK_EQ(next_entry(node).cq.data, number);
        check_memory_returns(node, before);
    }
    barrier(node);
    OK(fi_cancel(&node->ep->fid, &context));
    CHECK_EQ(next_entry(node).cq.err, FI_ECANCELED);
    region_close(region);
    node_leave(node);
}

SCENARIO(writes_with_data_for_a_sleeper, FLOOD) {
    flood_a_queue(inject_write_with_data, TINY);
}

SCENARIO(empty_messages_for_a_sleeper, FLOOD) {
    flood_a_queue(inject_empty_with_data, 0);
}

// The requests are tiny and the answers are not.
SCENARIO(fetches_that_outrun_their_answers, .ranks = 2, .heavy = true) {
    enum { FETCHES = 50000, SIZE = 4096 };
    struct node *node = join_and_greet((struct options){.with_caps = FI_ATOMIC});
    struct region region = region_open(node, SIZE, FI_REMOTE_READ, KEY);
    pattern_fill(region.bytes, SIZE, 1, 0);
    size_t before = resident_data_bytes();
    barrier(node);
    if (rank == 0) {
        char *results = allocate(FETCHES, SIZE);
        // With its peer stopped all the requests queue, and they then leave faster than answers can come.
        stop_rank(1);
        for (size_t i = 0; i < FETCHES; i++)
            OK(fi_fetch_atomic(node->ep, NULL, SIZE / 8, NULL, results + i * SIZE, NULL, 1, 0, KEY, FI_UINT64,
                               FI_ATOMIC_READ, NULL));
        resume_rank(1);
        for (size_t i = 0; i < FETCHES; i++) {
            OK(next_entry(node).cq.err);
            pattern_check(results + i * SIZE, SIZE, 1, 0);
        }
        free(results);
        *accepted() = FETCHES;
    } else {
        size_t most = 0;
        WHILE_WAITING (*accepted() == 0) {
            progress_for(node, 0.001);
            most = resident_data_bytes() > most ? resident_data_bytes() : most;
        }
        note("grown by %zu MiB", (most - before) / MIB);
        CHECK(most < before + MOST_KEPT);
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}
