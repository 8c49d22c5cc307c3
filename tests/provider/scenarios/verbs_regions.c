// RMA by RDMA. Rank 0 initiates, and rank 1 has the region.
#include "../harness/scenario.h"

enum { KEY = 7, SIZE = MIB + 5 };
#define BOTH_WAYS (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct node *join_with_fixed_pages(void) {
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    CHECK_EQ(node->info->domain_attr->mr_mode, FI_MR_ALLOCATED);
    return node;
}

static void write_and_read(struct node *node, size_t size, uint64_t seed) {
    for (enum verb verb = WRITE; rank == 0 && verb <= READ; verb++)
        RUN(node, verb, .form = seed % 2 ? VECTOR : PLAIN, .peer = 1, .key = KEY, .seed = seed, .size = size);
}

// The first access has the target send its remote key, which is there by the time that a large one has ended.
static struct region open_and_use(struct node *node, uint64_t seed) {
    struct region region = region_open(node, SIZE, BOTH_WAYS, KEY);
    barrier(node);
    write_and_read(node, SIZE, seed);
    barrier(node);
    if (rank == 1)
        pattern_check(region.bytes, SIZE, payload_seed((struct op){.seed = seed}), 0);
    barrier(node);
    return region;
}

SCENARIO(a_stopped_target_serves_an_allocated_region, ON_ANY_ADAPTER) {
    struct node *node = join_with_fixed_pages();
    struct region region = open_and_use(node, 0);
    if (rank == 0) {
        stop_rank(1);
        for (size_t i = 1; i < edge_size_count; i++)
            write_and_read(node, edge_sizes[i], i);
        write_and_read(node, SIZE, 99);
        resume_rank(1);
    }
    barrier(node);
    if (rank == 1)
        pattern_check(region.bytes, SIZE, payload_seed((struct op){.seed = 99}), 0);
    region_close(region);
    node_leave(node);
}

// Rank 0 does not poll in between, so it may still hold the old remote key.
SCENARIO(a_closed_region_is_out_of_reach, ON_ANY_ADAPTER) {
    struct node *node = join_with_fixed_pages();
    struct region region = open_and_use(node, 0);
    OK(fi_close(&region.mr->fid));
    buffer_blank(&region.buffer);
    barrier(NULL);
    if (rank == 0)
        finish_with_error(node, POST(node, WRITE, .peer = 1, .key = KEY, .size = SMALL), FI_ENOKEY);
    barrier(node);
    region_close(open_and_use(node, 2));
    blank_check(region.bytes, SIZE);
    buffer_free(&region.buffer);
    const char *stats = node_leave_with_stats(node);
    CHECK(rank == 1 || stat_of(stats, "verbs", "rdma_sent_bytes") == 2 * (size_t)SIZE);
}

SCENARIO(a_remote_key_keeps_to_the_bounds_and_the_access, ON_ANY_ADAPTER) {
    struct node *node = join_with_fixed_pages();
    struct region region = region_open(node, SIZE, FI_REMOTE_WRITE, KEY);
    barrier(node);
    if (rank == 0) {
        RUN(node, WRITE, .peer = 1, .key = KEY, .size = SIZE);
        finish_with_error(node, POST(node, READ, .peer = 1, .key = KEY, .size = SIZE), FI_EACCES);
        finish_with_error(node, POST(node, WRITE, .peer = 1, .key = KEY, .offset = 1, .size = SIZE),
                          FI_EACCES);
    }
    barrier(node);
    if (rank == 1)
        pattern_check(region.bytes, SIZE, payload_seed((struct op){0}), 0);
    region_close(region);
    node_leave(node);
}

// The chunks of such a region stay registered, and their keys valid, but only until it is closed.
SCENARIO(other_regions_are_lent_by_the_chunk, ON_STANDIN) {
    struct node *node = JOIN();
    struct region region = open_and_use(node, 0);
    size_t registrations = TOTAL(1, remote_read.all) + TOTAL(1, remote_write.all);
    barrier(node);
    write_and_read(node, SIZE, 2);
    // The target counts a read when it hears of its end, which must come before the region's.
    catch_up(node, 0, 1);
    barrier(node);
    CHECK_EQ(TOTAL(1, remote_read.all) + TOTAL(1, remote_write.all), registrations);
    size_t deregistrations = TOTAL(1, deregistrations);
    barrier(node);
    OK(fi_close(&region.mr->fid));
    CHECK(rank == 0 || TOTAL(1, deregistrations) == deregistrations + registrations);
    buffer_free(&region.buffer);
    const char *stats = node_leave_with_stats(node);
    CHECK_EQ(stat_of(stats, "verbs", "rdma_sent_bytes"), 2 * SIZE);
    CHECK_EQ(stat_of(stats, "verbs", "rdma_received_bytes"), 2 * SIZE);
}

// The delay outlasts RC's timeout, so the adapter repeats the read, and the repeats arrive once the region
// has been closed. That stops the target's queue pair, and soft-RoCE raises no event. The target must
// notice that by itself, or the next read would get no answer, and a sound link the blame.
SCENARIO(a_read_repeated_after_the_close_blames_no_link, ON_VERBS, .setting = "FI_RSFAB_PATHS=verbs") {
    struct node *node = join_with_fixed_pages();
    struct region region = open_and_use(node, 0);
    if (rank == 0) {
        configure_link("tc qdisc replace dev veth0 root netem limit 100000 delay 1500ms");
        RUN(node, READ, .peer = 1, .key = KEY, .size = SMALL);
    }
    barrier(node);
    region_close(region);
    progress_for(node, 1.5);
    if (rank == 0)
        configure_link("tc qdisc del dev veth0 root");
    barrier(node);
    RUN(node, rank == 1 ? SEND : RECEIVE, .peer = 1 - rank, .size = LARGE);
    CHECK_EQ(stat_of(node_leave_with_stats(node), "verbs", "connections"), 2);
}
