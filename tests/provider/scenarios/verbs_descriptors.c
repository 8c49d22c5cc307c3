// The application's own registrations, which it names by their descriptors. Rank 0 sends, reads and writes.
#include <sys/mman.h>
#include <sys/resource.h>

#include "../harness/scenario.h"

// PART is long enough for RDMA even if it must be registered each time.
enum { KEY = 7, PART = 320 * KIB, PARTS = 4, SIZE = PARTS * PART };

// A region of a file, whose registration the cache would never keep.
struct file_region {
    int file;
    char *bytes;
    struct fid_mr *mr;
    void *descriptor;
};

static struct file_region open_file_region(struct node *node, size_t size) {
    struct file_region region = {.file = memfd_create("region", MFD_CLOEXEC)};
    OK(ftruncate(region.file, (off_t)size));
    region.bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, region.file, 0);
    OK(fi_mr_reg(node->domain, region.bytes, size, FI_SEND | FI_RECV, 0, 0, 0, &region.mr, NULL));
    region.descriptor = fi_mr_desc(region.mr);
    CHECK(region.descriptor);
    return region;
}

static void replace_pages(struct file_region region) {
    OK(ftruncate(region.file, 0));
    OK(ftruncate(region.file, SIZE));
}

// The PLAIN form takes `argument` as the descriptor, and the others as the address of one.
static void move(struct node *node, char *bytes, enum form form, void *argument) {
    static uint64_t seed;
    struct transfer *call = new_call();
    struct iovec piece = {bytes, PART};
    struct fi_msg message = {&piece, argument, 1, 1 - rank, call, 0};
    seed++;
    if (rank == 0)
        pattern_fill(bytes, PART, seed, 0);
    if (form == PLAIN)
        OK(rank == 0 ? fi_tsend(node->ep, bytes, PART, argument, 1, 0, call)
                     : fi_trecv(node->ep, bytes, PART, argument, 0, 0, 0, call));
    else if (form == VECTOR)
        OK(rank == 0 ? fi_tsendv(node->ep, &piece, argument, 1, 1, 0, call)
                     : fi_trecvv(node->ep, &piece, argument, 1, 0, 0, 0, call));
    else
        OK(rank == 0 ? fi_sendmsg(node->ep, &message, FI_COMPLETION)
                     : fi_recvmsg(node->ep, &message, FI_COMPLETION));
    OK(await(node, call)->cq.err);
    pattern_check(bytes, PART, seed, 0);
    release(call);
}

// Each part of the buffer that a message takes is still in the region.
static void move_into_one_receive(struct node *node, struct file_region region) {
    struct iovec piece = {region.bytes, 2 * (size_t)PART};
    struct fi_msg message = {&piece, &region.descriptor, 1, FI_ADDR_UNSPEC, &piece, 0};
    if (rank == 1)
        OK(fi_recvmsg(node->ep, &message, FI_MULTI_RECV | FI_COMPLETION));
    for (size_t offset = 0; offset < piece.iov_len; offset += PART) {
        if (rank == 0) {
            pattern_fill(region.bytes + offset, PART, offset, 0);
            OK(fi_send(node->ep, region.bytes + offset, PART, region.descriptor, 1, &piece));
        }
        OK(next_entry(node).cq.err);
    }
    pattern_check(region.bytes + PART, PART, PART, 0);
}

static void write_and_read_back(struct node *node, struct file_region region) {
    for (uint64_t seed = 0; seed < 2; seed++) {
        char *source = region.bytes + seed * PART, *copy = source + 2 * (size_t)PART;
        pattern_fill(source, PART, seed, 0);
        OK(fi_write(node->ep, source, PART, region.descriptor, 1, 0, KEY, source));
        OK(next_entry(node).cq.err);
        OK(fi_read(node->ep, copy, PART, region.descriptor, 1, 0, KEY, copy));
        OK(next_entry(node).cq.err);
        pattern_check(copy, PART, seed, 0);
    }
}

// Only the first message is a miss, and rank 0's first read, which needs another access.
SCENARIO(a_region_is_registered_once_for_each_access, ON_ANY_ADAPTER) {
    deny_system_call(SYS_userfaultfd, EPERM);
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct file_region local = open_file_region(node, SIZE);
    struct region remote = region_open(node, PART, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    for (size_t i = 0; i < PARTS; i++) {
        enum form form = i % INJECT;
        move(node, local.bytes + i * PART, form, form == PLAIN ? local.descriptor : &local.descriptor);
    }
    move_into_one_receive(node, local);
    if (rank == 0)
        write_and_read_back(node, local);
    barrier(node);
    OK(fi_close(&local.mr->fid));
    region_close(remote);
    const char *stats = node_leave_with_stats(node);
    if (rank == 0)
        CHECK_EQ(stat_of(stats, "verbs", "cache_misses"), 2);
    else
        CHECK(stat_of(stats, "verbs", "cache_hits") >= PARTS + 1);
}

// The pages are replaced before each move, so a registration that was kept wrongly would show.
SCENARIO(a_wrong_descriptor_is_ignored, ON_VERBS) {
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    struct file_region closed = open_file_region(node, SIZE), other = open_file_region(node, SIZE);
    for (int round = 0; round < 2; round++) {
        move(node, closed.bytes, PLAIN, closed.descriptor);
        move(node, other.bytes, PLAIN, other.descriptor);
    }
    OK(fi_close(&closed.mr->fid));
    char *unreadable = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *arguments[] = {closed.descriptor, other.descriptor, NULL, unreadable};
    for (size_t i = 0; i < 2 * COUNT(arguments); i++) {
        note("argument %zu", i);
        replace_pages(closed);
        move(node, closed.bytes, i % 2 ? MESSAGE : PLAIN, arguments[i / 2]);
    }
    OK(fi_close(&other.mr->fid));
    CHECK_EQ(stat_of(node_leave_with_stats(node), "verbs", "cache_misses"), 2 + 2 * COUNT(arguments));
}

static void limit_locked_memory(void) {
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}));
    give_up_unlimited_pinning();
}

// The region is too large to pin, so its parts go to the cache. That may take the whole limit, of which the
// datagrams have half, so it must make room as the kernel refuses more. No transfer may be copied.
SCENARIO(a_region_over_the_limit_is_left_to_the_cache, ON_ANY_ADAPTER, .place = limit_locked_memory,
         .setting = "FI_RSFAB_CACHE_LIMIT=1G") {
    enum { PARTS_IN_USE = 26 };
    struct node *node = JOIN(.mr_mode = FI_MR_ALLOCATED);
    char *bytes = allocate(16, MIB);
    struct fid_mr *mr;
    OK(fi_mr_reg(node->domain, bytes, 16 * MIB, FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL));
    for (size_t i = 0; i <= PARTS_IN_USE; i++)
        move(node, bytes + (i < PARTS_IN_USE ? i : i - 1) * PART, PLAIN, fi_mr_desc(mr));
    OK(fi_close(&mr->fid));
    CHECK_EQ(stat_of(node_leave_with_stats(node), "verbs", "cache_misses"), PARTS_IN_USE);
    free(bytes);
}
