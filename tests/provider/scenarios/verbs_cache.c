// What the registration cache asks of the adapter. changing_memory.c has what it must never get wrong.
#include <sys/mman.h>

#include "../harness/scenario.h"

// SIZE is long enough for RDMA even if it must be registered each time.
enum { KEY = 7, SIZE = 320 * KIB, ROUNDS = 3 };

static size_t live_registrations(void) {
    return TOTAL(rank, registrations) - TOTAL(rank, deregistrations);
}

// Returns a buffer from which rank 0 has sent several times, and into which rank 1 has received.
static char *use_new_buffer(struct node *node) {
    char *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 0; round < ROUNDS; round++) {
        OK(rank == 0 ? fi_tsend(node->ep, bytes, SIZE, NULL, 1, 0, bytes)
                     : fi_trecv(node->ep, bytes, SIZE, NULL, 0, 0, 0, bytes));
        OK(next_entry(node).cq.err);
    }
    return bytes;
}

// The application makes no call after it unmaps, so the helper thread must see to it.
SCENARIO(unmapping_and_closing_both_unpin, ON_STANDIN) {
    struct node *node = JOIN();
    catch_up(node, 0, 1);
    CHECK_EQ(thread_named("rsfab-monitor"), 0);
    barrier(node);
    use_new_buffer(node);
    CHECK(thread_named("rsfab-monitor"));
    size_t before = live_registrations();
    char *bytes = use_new_buffer(node);
    CHECK_EQ(live_registrations(), before + 1);
    OK(munmap(bytes, SIZE));
    WHILE_WAITING (live_registrations() > before)
        continue;
    node_leave(node);
    CHECK_EQ(live_registrations(), 0);
}

// The region lacks FI_MR_ALLOCATED, so its registration is the cache's.
SCENARIO(only_what_a_peer_writes_is_strictly_ordered, ON_STANDIN) {
    struct node *node = JOIN();
    use_new_buffer(node);
    struct standin_counts counts = standin_counts(rank, 0);
    CHECK(rank == 1 || (counts.remote_read.all > 0 && counts.remote_read.relaxed == counts.remote_read.all));
    // One is the trial of how libibverbs treats a fork.
    CHECK_EQ(counts.local_only.relaxed, counts.local_only.all - 1);
    CHECK_EQ(counts.remote_write.all, 0);

    struct region region = region_open(node, SIZE, FI_REMOTE_WRITE, KEY);
    barrier(node);
    for (int round = 0; rank == 0 && round < ROUNDS; round++)
        RUN(node, WRITE, .peer = 1, .key = KEY, .size = SIZE, .flags = FI_DELIVERY_COMPLETE);
    catch_up(node, 0, 1);
    size_t while_open = live_registrations();
    region_close(region);
    if (rank == 1) {
        CHECK_EQ(TOTAL(rank, remote_write.all), 1);
        CHECK_EQ(TOTAL(rank, remote_write.relaxed), 0);
        CHECK_EQ(live_registrations(), while_open - 1);
    }
    node_leave(node);
}

// An offer from such memory must be taken back, which costs a round trip. The cache forgets that after a
// second.
SCENARIO(memory_that_cannot_be_kept_is_not_offered_each_time, ON_STANDIN) {
    enum { SHARED_SIZE = 24 * KIB, MESSAGES = 100 };
    struct node *node = JOIN();
    char *bytes = mmap(NULL, SHARED_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    double start = now();
    for (int round = 0; round < MESSAGES; round++) {
        pattern_fill(bytes, SHARED_SIZE, rank == 0 ? round : MESSAGES, 0);
        OK(rank == 0 ? fi_tsend(node->ep, bytes, SHARED_SIZE, NULL, 1, 0, bytes)
                     : fi_trecv(node->ep, bytes, SHARED_SIZE, NULL, 0, 0, 0, bytes));
        OK(next_entry(node).cq.err);
        pattern_check(bytes, SHARED_SIZE, round, 0);
    }
    double seconds = now() - start;
    size_t frames = stat_of(node_leave_with_stats(node), "verbs", "rdma_frames");
    CHECK((double)frames <= 8 + 4 * seconds);
}

// libibverbs then hides pinned pages from a child, so none may stay pinned.
SCENARIO(a_kernel_that_does_not_copy_on_fork_has_rdma_and_no_cache, ON_STANDIN,
         .prepare = standin_pretend_old_kernel) {
    struct node *node = JOIN();
    use_new_buffer(node);
    size_t before = live_registrations(), moved = TOTAL(1, read_bytes) + TOTAL(0, written_bytes);
    use_new_buffer(node);
    CHECK(TOTAL(1, read_bytes) + TOTAL(0, written_bytes) > moved);
    CHECK_EQ(live_registrations(), before);
    CHECK_EQ(thread_named("rsfab-monitor"), 0);
    node_leave(node);
}
