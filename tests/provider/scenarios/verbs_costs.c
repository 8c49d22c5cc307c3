// What a message asks of the adapter. docs/verbs.md has the table that these bounds guard.
#include <sys/param.h>

#include "../harness/scenario.h"

enum { DATAGRAM_HEADER = 44, RECORD_HEADER = 4, MESSAGE_HEADER = 16, KEY = 7, WINDOW = 64 };

static const char *stats;

static size_t cost(const char *field) {
    return stat_of(stats, "verbs", field);
}

static void play_ping_pong(size_t size, size_t rounds) {
    struct node *node = JOIN();
    for (size_t turn = 0; turn < 2 * rounds; turn++)
        RUN(node, (int)turn % 2 == rank ? SEND : RECEIVE, .peer = 1 - rank, .seed = turn, .size = size);
    stats = node_leave_with_stats(node);
    note("%s", strstr(stats, "path=verbs"));
}

// Emulation is so slow that the timers for acknowledgements and probes fire, so those are counted apart.
SCENARIO(a_tiny_message_is_one_inline_post, ON_VERBS, .setting = "FI_RSFAB_RC_LIMIT=0") {
    enum { ROUNDS = 500, GREETINGS = 40 };
    play_ping_pong(TINY, ROUNDS);
    size_t requests = cost("work_requests"), resent = cost("resent_packets");
    size_t carried = cost("datagram_bytes") - requests * DATAGRAM_HEADER;
    size_t needed = (ROUNDS + resent) * (RECORD_HEADER + MESSAGE_HEADER + TINY);
    CHECK(carried >= needed && carried < needed + (size_t)GREETINGS * 180);
    CHECK(cost("inline_requests") + GREETINGS >= requests);
    CHECK_EQ(cost("send_posts"), requests);
    CHECK_EQ(cost("signalled_requests"), requests / 64);
    CHECK(cost("receive_posts") < 16 + 2 * requests / 16 + ROUNDS);
    CHECK_EQ(cost("registrations"), 2);
}

SCENARIO(a_large_message_is_never_copied, ON_ANY_ADAPTER) {
    enum { ROUNDS = 4 };
    play_ping_pong(MIB, ROUNDS);
    CHECK_EQ(cost("rdma_sent_bytes"), ROUNDS * MIB);
    CHECK_EQ(cost("rdma_received_bytes"), ROUNDS * MIB);
    CHECK(cost("sent_bytes") < ROUNDS * MIB + KIB);
    CHECK_EQ(cost("bounced_bytes"), 0);
    CHECK_EQ(cost("connections"), 1);
}

// Operations that rank 0 starts all at once, on buffers that every round uses again. For RMA it is one
// buffer.
struct batch {
    enum verb verb;
    size_t size, count;
    char *bytes;
};

static struct batch batch_new(enum verb verb, size_t size, size_t count) {
    return (struct batch){verb, size, count, allocate(count, size)};
}

static struct transfer *start_call(struct node *node, struct batch batch, size_t index) {
    struct transfer *call = new_call();
    char *bytes = batch.bytes + index * batch.size;
    if (batch.verb == SEND)
        OK(rank == 0 ? fi_tsend(node->ep, bytes, batch.size, NULL, 1, index, call)
                     : fi_trecv(node->ep, bytes, batch.size, NULL, 0, index, 0, call));
    else
        OK(batch.verb == WRITE ? fi_write(node->ep, bytes, batch.size, NULL, 1, 0, KEY, call)
                               : fi_read(node->ep, bytes, batch.size, NULL, 1, 0, KEY, call));
    return call;
}

static void run_batch(struct node *node, struct batch batch) {
    struct transfer *calls[WINDOW];
    for (size_t i = 0; i < batch.count; i++)
        calls[i] = start_call(node, batch, i);
    for (size_t i = 0; i < batch.count; i++) {
        CHECK_EQ(await(node, calls[i])->cq.err, 0);
        release(calls[i]);
    }
}

// Only some bytes change, since filling and checking all would take most of the time.
static void send_round(struct node *node, struct batch batch, char round, enum timing timing) {
    size_t length = batch.size * batch.count;
    for (size_t i = 0; rank == 0 && i < length; i += 4 * KIB)
        batch.bytes[i] = round;
    if (rank == (timing == SENT_FIRST))
        sleep_for(0.005);
    run_batch(node, batch);
    for (size_t i = 0; i < length; i += 4 * KIB)
        CHECK_EQ(batch.bytes[i], round);
    barrier(node);
}

// It goes by the length, since a busy peer also makes the provider register buffers of its own.
static size_t registrations_since(size_t first, size_t bytes) {
    size_t count = 0;
    for (size_t i = first; i < standin_call_count(); i++) {
        const struct standin_call *call = &standin_calls()[i];
        count += call->rank == rank && call->verb == STANDIN_REGISTER && call->bytes == bytes;
    }
    return count;
}

// The first round may cost anything that a first use does. That is a frame from each side for each chunk, and
// a few more.
static void send_again_and_again(size_t size, size_t count) {
    enum { ROUNDS = 6, CHUNK = 4 << 20 };
    note("%zu messages of %zu bytes", count, size);
    struct node *node = JOIN();
    struct batch batch = batch_new(SEND, size, count);
    size_t first = standin_call_count();
    send_round(node, batch, 1, POSTED_FIRST);
    size_t chunks = howmany(size, CHUNK), reads = TOTAL(rank, read_bytes);
    CHECK_EQ(registrations_since(first, MIN(size, CHUNK)), count * chunks);
    for (int round = 0; round < ROUNDS; round++)
        send_round(node, batch, (char)(2 + round), round % 2 ? SENT_FIRST : POSTED_FIRST);
    CHECK_EQ(registrations_since(first, MIN(size, CHUNK)), count * chunks);
    CHECK_EQ(TOTAL(rank, read_bytes) - reads, rank == 1 ? ROUNDS * count * size : 0);
    stats = node_leave_with_stats(node);
    size_t frames = cost("rdma_frames");
    CHECK(frames >= (ROUNDS + chunks - 1) * count && frames <= (ROUNDS + chunks + 1) * count + 1);
    CHECK_EQ(cost("bounced_bytes"), 0);
    free(batch.bytes);
}

SCENARIO(a_reused_buffer_costs_two_frames_and_no_registration, ON_STANDIN) {
    const size_t sizes[] = {16 * KIB + 1, 64 * KIB, MIB, 64 * MIB};
    for (size_t i = 0; i < COUNT(sizes); i++)
        send_again_and_again(sizes[i], 1);
}

SCENARIO(a_window_of_reused_buffers_costs_the_same, ON_STANDIN) {
    send_again_and_again(64 * KIB, WINDOW);
}

// Offers that are posted in a run wait for further ones, and the last of them has none to wait for.
SCENARIO(the_end_of_a_run_leaves_though_the_sender_computes, ON_STANDIN) {
    enum { MESSAGES = 21 };
    struct node *node = JOIN();
    struct batch batch = batch_new(SEND, 64 * KIB, MESSAGES);
    send_round(node, batch, 1, POSTED_FIRST);
    if (rank == 0) {
        struct transfer *calls[MESSAGES];
        for (size_t i = 0; i < MESSAGES; i++)
            calls[i] = start_call(node, batch, i);
        await_turn(NULL);
        for (size_t i = 0; i < MESSAGES; i++)
            finish_call(node, calls[i], FI_SEND | FI_TAGGED, 0);
    } else {
        run_batch(node, batch);
        give_turn(0);
    }
    node_leave(node);
    free(batch.bytes);
}

static void check_no_rdma(size_t size) {
    play_ping_pong(size, 4);
    CHECK_EQ(TOTAL(rank, remote_read.all), 0);
    CHECK_EQ(cost("rdma_frames"), 0);
    CHECK_EQ(cost("sent_bytes"), 4 * size);
}

SCENARIO(a_message_of_16_kib_needs_no_rdma, ON_STANDIN) {
    check_no_rdma(16 * KIB);
}

SCENARIO(a_registration_for_one_use_pays_from_256_kib, ON_STANDIN, .setting = "FI_RSFAB_CACHE_LIMIT=0") {
    check_no_rdma(256 * KIB - 1);
    play_ping_pong(256 * KIB, 4);
    CHECK_EQ(TOTAL(rank, remote_read.all), 4);
    CHECK_EQ(TOTAL(rank, reads), 4);
}

// Returns how many bytes the initiator has copied, once it has the region's key and has used each buffer.
static size_t copied_by_rma(size_t size) {
    enum { ROUNDS = 20 };
    note("%zu bytes", size);
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct region region = region_open(node, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    barrier(node);
    if (rank == 0) {
        RUN(node, WRITE, .peer = 1, .key = KEY, .size = MIB);
        stop_rank(1);
        for (enum verb verb = WRITE; verb <= READ; verb++) {
            struct batch batch = batch_new(verb, size, 1);
            run_batch(node, batch);
            size_t registrations = TOTAL(0, registrations);
            for (int round = 1; round < ROUNDS; round++)
                run_batch(node, batch);
            CHECK_EQ(TOTAL(0, registrations), registrations);
            free(batch.bytes);
        }
        resume_rank(1);
    }
    barrier(node);
    region_close(region);
    stats = node_leave_with_stats(node);
    CHECK(rank == 1 || cost("rdma_frames") <= 4);
    return rank == 1 ? 0 : cost("bounced_bytes") / (2 * ROUNDS);
}

SCENARIO(rma_by_key_is_copied_only_up_to_8_kib, ON_STANDIN) {
    CHECK_EQ(copied_by_rma(8 * KIB), rank == 0 ? 8 * KIB : 0);
    CHECK_EQ(copied_by_rma(8 * KIB + 1), 0);
    CHECK_EQ(copied_by_rma(MIB), 0);
}

SCENARIO(rma_by_key_copies_what_it_cannot_keep_registered, ON_STANDIN, .setting = "FI_RSFAB_CACHE_LIMIT=0") {
    CHECK_EQ(copied_by_rma(16 * KIB), rank == 0 ? 16 * KIB : 0);
}

// Checks that this rank has sent something before each of its registrations since entry `first` of the log.
static void check_sends_come_between_registrations(size_t first, size_t registrations) {
    bool has_sent = false;
    for (size_t i = first; i < standin_call_count(); i++) {
        const struct standin_call *call = &standin_calls()[i];
        if (call->rank == rank && (call->verb == STANDIN_UD_SEND || call->verb == STANDIN_RC_SEND))
            has_sent = true;
        if (call->rank == rank && call->verb == STANDIN_REGISTER && call->bytes == 4 * MIB) {
            CHECK(has_sent);
            has_sent = false;
            registrations--;
        }
    }
    CHECK_EQ(registrations, 0);
}

// With the sender stopped after its first chunk, the receiver reads that and registers for the second.
SCENARIO(a_first_transfer_pins_on_both_sides_at_once, ON_STANDIN) {
    struct node *node = join_and_greet((struct options){0});
    size_t first = standin_call_count(), read = TOTAL(1, read_bytes), pinned = TOTAL(1, registered_bytes);
    barrier(node);
    struct transfer *transfer =
        prepare((struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = 16 * MIB});
    if (rank == 0)
        start(node, transfer);
    catch_up(node, 0, 1);
    if (rank == 1) {
        stop_rank(0);
        start(node, transfer);
        WHILE_WAITING (TOTAL(1, registered_bytes) - pinned < 8 * MIB)
            progress(node);
        CHECK_EQ(TOTAL(1, read_bytes) - read, 4 * MIB);
        resume_rank(0);
    }
    finish(node, transfer);
    if (rank == 0)
        check_sends_come_between_registrations(first, 4);
    node_leave(node);
}

// The sends that nobody wants yet pin little, and the last one is received all the same.
SCENARIO(unmatched_sends_hold_up_no_other, ON_STANDIN) {
    enum { SENDS = 6, SIZE = 5 << 20 };
    struct node *node = join_and_greet((struct options){0});
    size_t registrations = TOTAL(0, remote_read.all);
    barrier(node);
    struct transfer *sends[SENDS] = {0};
    for (int i = 0; rank == 0 && i < SENDS; i++)
        sends[i] = POST(node, SEND, .peer = 1, .tag = i, .size = SIZE);
    catch_up(node, 0, 1);
    CHECK_EQ(TOTAL(0, remote_read.all) - registrations, 2);
    barrier(node);
    for (int i = SENDS - 1; i >= 0; i--)
        finish(node, rank == 0 ? sends[i] : POST(node, RECEIVE, .peer = 0, .tag = i, .size = SIZE));
    stats = node_leave_with_stats(node);
    CHECK(rank == 0 || cost("rdma_received_bytes") >= (size_t)SENDS * SIZE);
}

// Without the cache, a send has 16 MiB pinned and its first chunk, and a receive 16 MiB and its next two
// chunks.
SCENARIO(pinned_memory_is_bounded, ON_STANDIN, .setting = "FI_RSFAB_CACHE_LIMIT=0") {
    struct node *node = join_and_greet((struct options){0});
    size_t registered = TOTAL(rank, registered_bytes),
           held = TOTAL(rank, registrations) - TOTAL(rank, deregistrations);
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = 64 * MIB);
    CHECK(TOTAL(rank, registrations) - TOTAL(rank, deregistrations) <= held + 2);
    stats = node_leave_with_stats(node);
    CHECK(cost("peak_pinned_bytes") <= registered + 26 * MIB);
    CHECK_EQ(TOTAL(rank, registrations), TOTAL(rank, deregistrations));
}
