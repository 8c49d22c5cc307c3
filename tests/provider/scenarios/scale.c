// Huge messages, long queues and many endpoints.
#include "../harness/scenario.h"

static void require_memory(void) {
    if (proc_number("/proc/meminfo", "MemAvailable", 10) * KIB < 9 * KIB * MIB)
        skip("9 GiB of free memory");
}

SCENARIO(a_message_over_four_gibibytes, .ranks = 2, .heavy = true, .greedy = true,
         .prepare = require_memory) {
    struct node *node = JOIN();
    struct transfer *transfer =
        prepare((struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = 4 * KIB * MIB + 4097});
    barrier(node);
    start(node, transfer);
    finish(node, transfer);
    node_leave(node);
}

// Message i is the stretch of one long pattern that starts at byte i, so that the sender needs little memory.
static void send_flood(struct node *node, size_t count, size_t size) {
    char *bytes = allocate(count + size, 1);
    pattern_fill(bytes, count + size, 0, 0);
    for (size_t i = 0; i < count; i++)
        OK(fi_tsend(node->ep, bytes + i, size, NULL, 1, i, NULL));
    catch_up(node, 0, 1);
    WHILE_WAITING (node->anonymous < count)
        while (collect(node))
            continue;
    node->anonymous -= count;
    free(bytes);
}

static void receive_flood(struct node *node, size_t count, size_t size, bool last_first) {
    enum { WINDOW = 250 };
    CHECK_EQ(count % WINDOW, 0);
    for (size_t done = 0; done < count; done += WINDOW) {
        struct transfer *in[WINDOW];
        for (size_t i = 0; i < WINDOW; i++)
            in[i] = POST(node, RECEIVE, .peer = 0, .tag = last_first ? count - 1 - done - i : done + i,
                         .size = size);
        for (size_t i = 0; i < WINDOW; i++) {
            const struct entry *entry = await(node, in[i]);
            OK(entry->cq.err);
            CHECK_EQ(entry->cq.len, size);
            pattern_check(in[i]->buffer.pieces[0].iov_base, size, 0, in[i]->op.tag);
            release(in[i]);
        }
    }
}

// Every message is queued before the first receive is posted.
static void flood(size_t count, size_t size, bool last_first) {
    struct node *node = JOIN();
    if (rank == 0) {
        send_flood(node, count, size);
    } else {
        catch_up(node, 0, 1);
        receive_flood(node, count, size, last_first);
    }
    node_leave(node);
}

SCENARIO(unexpected_sends_stay_within_the_budget, .ranks = 2, .heavy = true, .warns = BUDGET_WARNING) {
    flood(200000, 4 * KIB, false);
    note("peak of %zu MiB", peak_resident_bytes() / MIB);
    CHECK(rank == 0 || peak_resident_bytes() < 150 * MIB);
}

// Over UDP these leave eagerly at first, which must not bring a healthy job to the warning.
SCENARIO(long_unexpected_sends_stay_far_below_the_budget, ON_TWO_HOSTS) {
    flood(500, 200 * KIB, false);
}

SCENARIO(unexpected_messages_received_last_first, .ranks = 2, .heavy = true) {
    flood(100000, TINY, true);
}

SCENARIO(matching_goes_on_past_the_budget, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT= 64 kib",
         .warns = BUDGET_WARNING) {
    flood(2000, MEDIUM, true);
}

SCENARIO(injects_go_on_past_the_budget, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=64K",
         .warns = BUDGET_WARNING) {
    enum { MESSAGES = 500 };
    struct node *node = JOIN();
    for (size_t i = 0; rank == 0 && i < MESSAGES; i++)
        RUN(node, SEND, .form = INJECT, .peer = 1, .seed = i, .size = SMALL);
    catch_up(node, 0, 1);
    for (size_t i = 0; rank == 1 && i < MESSAGES; i++)
        RUN(node, RECEIVE, .peer = 0, .seed = i, .size = SMALL);
    node_leave(node);
}

SCENARIO(posted_receives_matched_last_first, .ranks = 2, .heavy = true) {
    enum { MESSAGES = 100000 };
    static struct transfer *in[MESSAGES];
    struct node *node = JOIN();
    for (size_t i = 0; rank == 1 && i < MESSAGES; i++)
        in[i] = POST(node, RECEIVE, .peer = 0, .tag = i << 4, .ignore = i % 2 * 0xf, .size = TINY);
    barrier(node);
    for (size_t i = MESSAGES; i-- > 0;)
        finish(node, rank == 1 ? in[i] : POST(node, SEND, .peer = 1, .tag = i << 4, .size = TINY));
    node_leave(node);
}

enum { ENDPOINTS = 300 };

// Rank 0 exchanges a message of each protocol with all the endpoints at once.
static void serve_all(struct node *node) {
    static struct transfer *transfers[2 * ENDPOINTS];
    for (size_t size = 0; size < PROTOCOLS; size++) {
        for (size_t i = 0; i < COUNT(transfers); i++)
            transfers[i] = POST(node, i % 2 ? SEND : RECEIVE, .peer = 1 + i / 2, .seed = 1 + i / 2,
                                .size = protocol_sizes[size]);
        for (size_t i = 0; i < COUNT(transfers); i++)
            finish(node, transfers[i]);
    }
}

// The endpoints are numbered from `first`, which seeds their messages.
static void call_hub(struct node **endpoints, size_t count, size_t first) {
    static struct transfer *transfers[2 * ENDPOINTS];
    for (size_t size = 0; size < PROTOCOLS; size++) {
        for (size_t i = 0; i < 2 * count; i++)
            transfers[i] = POST(endpoints[i / 2], i % 2 ? SEND : RECEIVE, .peer = 0, .seed = first + i / 2,
                                .size = protocol_sizes[size]);
        for (size_t i = 0; i < 2 * count; i++)
            finish(endpoints[0], transfers[i]);
    }
}

SCENARIO(three_hundred_endpoints_in_one_process, .ranks = 2, .greedy = true, .heavy = true,
         .unprivileged = true) {
    struct node *node = JOIN(), *endpoints[ENDPOINTS] = {node};
    for (int i = 1; rank == 1 && i < ENDPOINTS; i++) {
        endpoints[i] = sibling_open(node);
        publish_name(endpoints[i], 1 + i);
    }
    barrier(node);
    for (int slot = 2; rank == 0 && slot <= ENDPOINTS; slot++)
        CHECK_EQ(insert_name(node, slot), slot);
    if (rank == 0)
        serve_all(node);
    else
        call_hub(endpoints, ENDPOINTS, 1);
    barrier(node);
    for (int i = 1; rank == 1 && i < ENDPOINTS; i++)
        sibling_close(endpoints[i]);
    node_leave(node);
}

// libfabric is loaded before the fork, since Debian's reads all of /proc/kallsyms each time.
SCENARIO(three_hundred_processes_call_one, .ranks = 1 + ENDPOINTS, .placement = ONE_HOST, .heavy = true,
         .greedy = true, .unprivileged = true, .prepare = load_provider) {
    struct node *node = JOIN();
    if (rank == 0) {
        serve_all(node);
        // None is kept for a peer.
        WHILE_WAITING (open_descriptors() > ENDPOINTS / 10)
            progress(node);
    } else {
        call_hub(&node, 1, rank);
    }
    node_leave(node);
}

// No peer may be called silent meanwhile, and the pages of all the pairs must stay few.
SCENARIO(every_pair_of_a_full_host_meets_at_once, .ranks = 256, .placement = ONE_HOST, .path = "self,shm",
         .heavy = true, .greedy = true, .unprivileged = true, .prepare = load_provider) {
    static struct transfer *transfers[2 * MAX_RANKS];
    struct node *node = JOIN();
    const size_t before = resident_data_bytes(), tables = proc_number("/proc/self/status", "VmPTE", 10) * KIB;
    for (int i = 0; i < 2 * ranks; i++)
        transfers[i] = POST(node, i % 2 ? SEND : RECEIVE, .peer = (rank + i / 2) % ranks,
                            .seed = i % 2 ? rank : (rank + i / 2) % ranks, .size = TINY);
    for (int i = 0; i < 2 * ranks; i++)
        finish(node, transfers[i]);
    note("%zu KiB of pages and %zu KiB of page tables", (resident_data_bytes() - before) / KIB,
         (size_t)proc_number("/proc/self/status", "VmPTE", 10) - tables / KIB);
    CHECK(resident_data_bytes() - before < (size_t)ranks * 24 * KIB);
    CHECK(proc_number("/proc/self/status", "VmPTE", 10) * KIB - tables < (size_t)ranks * KIB);
    node_leave(node);
}
