// The same address with other pages behind it, which a stale registration would get wrong. Only the guest
// pins pages. There each scenario proves by the stats that the cache was in use. The cache's unit tests cover
// its bounds.
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "../harness/scenario.h"

// SIZE is long enough for RDMA even if it must be registered each time.
enum { ROUNDS = 4, PAGE = 4096, SIZE = 320 * KIB, WRITABLE = PROT_READ | PROT_WRITE };

// Rank 0 sends and rank 1 receives, each from memory of the scenario's choosing.
static void move_with(struct node *node, fi_addr_t peer, char *bytes, size_t size, uint64_t seed) {
    struct transfer *call = new_call();
    if (rank == 0) {
        pattern_fill(bytes, size, seed, 0);
        OK(fi_tsend(node->ep, bytes, size, NULL, peer, 0, call));
    } else {
        OK(fi_trecv(node->ep, bytes, size, NULL, peer, 0, 0, call));
    }
    OK(await(node, call)->cq.err);
    pattern_check(bytes, size, seed, 0);
    release(call);
}

static void move(struct node *node, char *bytes, size_t size, uint64_t seed) {
    move_with(node, 1 - rank, bytes, size, seed);
}

// Returns the seed of what it has moved, which is new each time.
static uint64_t move_anew(struct node *node, char *bytes) {
    static uint64_t seed;
    move(node, bytes, SIZE, ++seed);
    return seed;
}

// The first move has the buffer kept, and the second is a hit.
static uint64_t have_kept(struct node *node, char *bytes) {
    move_anew(node, bytes);
    return move_anew(node, bytes);
}

static size_t leave_with_hits(struct node *node) {
    return stat_of(node_leave_with_stats(node), "verbs", "cache_hits");
}

static char *map_at(char *address, size_t size, int flags, int file) {
    char *bytes = mmap(address, size, WRITABLE, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes;
}

// The kernel places nothing down here by itself, so no other thread takes the hole that a change leaves.
static char *map_apart(size_t size) {
    static uintptr_t last = (uintptr_t)64 << 30;
    last += 16 * MIB;
    return map_at((char *)last, size, MAP_PRIVATE | MAP_FIXED_NOREPLACE, -1); // NOLINT(*-no-int-to-ptr)
}

static void map_afresh(char *bytes) {
    OK(munmap(bytes, SIZE));
    map_at(bytes, SIZE, MAP_PRIVATE | MAP_FIXED_NOREPLACE, -1);
}

static void map_over_one_page(char *bytes) {
    map_at(bytes + SIZE / 2, PAGE, MAP_PRIVATE | MAP_FIXED, -1);
}

static void swap_the_halves(char *bytes) {
    char *places[] = {bytes + SIZE, bytes, bytes + SIZE / 2, bytes + SIZE};
    for (size_t i = 0; i + 1 < COUNT(places); i++)
        CHECK(mremap(places[i + 1], SIZE / 2, SIZE / 2, MREMAP_MAYMOVE | MREMAP_FIXED, places[i]) ==
              places[i]);
}

static void shrink_and_grow(char *bytes) {
    CHECK(mremap(bytes, SIZE, PAGE, 0) == bytes && mremap(bytes, PAGE, SIZE, 0) == bytes);
}

static void discard(char *bytes) {
    OK(madvise(bytes, SIZE, MADV_DONTNEED));
}

// The second call stands for a later shortage of memory.
static void discard_lazily(char *bytes) {
    OK(madvise(bytes, SIZE, MADV_FREE));
    OK(madvise(bytes, SIZE, MADV_PAGEOUT));
}

static void discard_behind_libc(char *bytes) {
    OK(syscall(SYS_madvise, bytes + SIZE - PAGE, PAGE, MADV_DONTNEED));
}

static void map_afresh_behind_libc(char *bytes) {
    OK(syscall(SYS_munmap, bytes + PAGE, SIZE - PAGE));
    CHECK(syscall(SYS_mremap, bytes, PAGE, SIZE, 0) == (long)bytes);
}

// The kernel sends no event for this.
static void attach_shared_memory(char *bytes) {
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(shmat(segment, bytes + PAGE, SHM_REMAP) == bytes + PAGE);
    OK(shmctl(segment, IPC_RMID, NULL));
}

// Nor for this, after which the next write must not be to a copy of the page.
static void protect_for_a_moment(char *bytes) {
    OK(mprotect(bytes, SIZE, PROT_READ));
    OK(mprotect(bytes, SIZE, WRITABLE));
}

static void (*const changes[])(char *) = {
    map_afresh,           map_over_one_page,    shrink_and_grow,     discard,
    discard_lazily,       swap_the_halves,      discard_behind_libc, map_afresh_behind_libc,
    attach_shared_memory, protect_for_a_moment,
};

// The first long message has the connection made.
static struct node *join_and_connect(void) {
    struct node *node = JOIN();
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = SIZE);
    return node;
}

static size_t hits_through_changes(size_t count) {
    struct node *node = join_and_connect();
    for (size_t i = 0; i < count; i++) {
        note("change %zu", i);
        char *bytes = map_apart(SIZE);
        have_kept(node, bytes);
        changes[i](bytes);
        move_anew(node, bytes);
    }
    return leave_with_hits(node);
}

SCENARIO(by_every_call_that_changes_a_mapping, ON_VERBS) {
    CHECK(hits_through_changes(COUNT(changes)) >= COUNT(changes));
}

static atomic_size_t unmappings_that_ucx_saw;

static void count_unmapping(int kind, void *event, void *argument) {
    (void)kind, (void)event, (void)argument;
    unmappings_that_ucx_saw++;
}

// UCX rewrites libc's mmap, munmap, mremap, madvise and brk, to keep a cache of its own. Its mremap
// cannot take MREMAP_FIXED, so this stops short of that change.
SCENARIO(under_the_hooks_of_ucx, ON_VERBS) {
    enum { UCM_EVENT_VM_UNMAPPED = 1 << 17, CHANGES = 5 };
    void *library = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
    if (!library)
        skip("UCX");
    int8_t (*set_handler)(int, int, void (*)(int, void *, void *), void *) =
        dlsym(library, "ucm_set_event_handler");
    CHECK(set_handler);
    OK(set_handler(UCM_EVENT_VM_UNMAPPED, 0, count_unmapping, NULL));
    size_t before = unmappings_that_ucx_saw;
    CHECK(hits_through_changes(CHANGES) >= CHANGES);
    CHECK(unmappings_that_ucx_saw >= before + CHANGES);
}

// Rank 0 has no userfaultfd, and rank 1 has turned the cache off.
SCENARIO(with_no_cache, ON_VERBS) {
    if (rank == 0)
        deny_system_call(SYS_userfaultfd, EPERM);
    else
        OK(setenv("FI_RSFAB_CACHE_LIMIT", "0", true));
    CHECK_EQ(hits_through_changes(2), 0);
}

SCENARIO(on_the_heap, ON_VERBS) {
    // This leaves malloc enough room that it does not move the break meanwhile.
    CHECK(mallopt(M_MMAP_THRESHOLD, 16 * MIB) && mallopt(M_TRIM_THRESHOLD, 64 * MIB));
    struct node *node = join_and_connect();
    free(allocate(8, MIB));
    char *top = sbrk(SIZE);
    have_kept(node, top);
    CHECK(sbrk(-SIZE) == top + SIZE && sbrk(SIZE) == top);
    move_anew(node, top);

    note("malloc_trim");
    char *bytes = allocate(1, SIZE), *above = allocate(1, SIZE);
    have_kept(node, bytes);
    free(bytes);
    malloc_trim(0);
    move_anew(node, bytes = allocate(1, SIZE));
    free(bytes);
    free(above);
    CHECK(leave_with_hits(node) >= 2);
}

// Pages that have only been read are all the kernel's zero page, until the first write.
static void move_zeros(struct node *node, char *bytes) {
    struct transfer *call = new_call();
    CHECK(bytes[0] == 0 && memcmp(bytes, bytes + 1, SIZE - 1) == 0);
    OK(rank == 0 ? fi_tsend(node->ep, bytes, SIZE, NULL, 1, 0, call)
                 : fi_trecv(node->ep, bytes, SIZE, NULL, 0, 0, 0, call));
    OK(await(node, call)->cq.err);
    release(call);
}

// Truncation takes a file's pages from every mapping of it, with no event. So the one hit is the last move's.
SCENARIO(in_truncated_files_and_untouched_pages, ON_VERBS) {
    struct node *node = join_and_connect();
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        int file = memfd_create("payload", MFD_CLOEXEC);
        OK(ftruncate(file, SIZE));
        char *bytes = map_at(NULL, SIZE, sharing, file);
        move_anew(node, bytes);
        OK(ftruncate(file, 0));
        OK(ftruncate(file, SIZE));
        move_anew(node, bytes);
    }
    char *bytes = map_apart(SIZE);
    move_zeros(node, bytes);
    move_anew(node, bytes);
    CHECK(leave_with_hits(node) >= 1);
}

// The child has the bytes, even though libibverbs has been told to hide what is pinned. What it does to them
// is its own affair, and so is its cache. The parent's first write comes while the child shares its pages.
SCENARIO(across_a_fork, ON_VERBS, .setting = "RDMAV_FORK_SAFE=1") {
    const int child_slot = ranks;
    struct node *node = join_and_connect();
    char *bytes = map_apart(SIZE);
    uint64_t seed = have_kept(node, bytes);
    pid_t child = fork();
    if (child == 0) {
        await_turn(NULL);
        pattern_check(bytes, SIZE, seed, 0);
        struct node *own = OPEN();
        publish_name(own, child_slot + rank);
        give_turn(1 - rank);
        await_turn(own);
        fi_addr_t peer = insert_name(own, child_slot + 1 - rank);
        for (int round = 0; round < ROUNDS; round++) {
            move_with(own, peer, bytes, SIZE, round);
            if (round == ROUNDS - 2)
                shrink_and_grow(bytes);
        }
        node_close(own);
        exit(EXIT_SUCCESS);
    }
    move_anew(node, bytes);
    give_turn(rank);
    await_child(child);
    move_anew(node, bytes);
    shrink_and_grow(bytes);
    move_anew(node, bytes);
    CHECK(leave_with_hits(node) >= 3);
}

static void *unmap_all_but_a_page(void *bytes) {
    OK(munmap((char *)bytes + PAGE, SIZE - PAGE));
    return NULL;
}

// The buffer's place is taken, filled and sent before the monitor has read that it was unmapped. The
// two threads have real-time priority, which keeps the monitor off the core until they sleep.
SCENARIO(unmapped_by_another_thread, ON_VERBS) {
    struct node *node = join_and_connect();
    for (int round = 0; round < ROUNDS; round++) {
        char *bytes = map_apart(SIZE);
        have_kept(node, bytes);
        OK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}));
        pthread_t thread;
        OK(pthread_create(&thread, NULL, unmap_all_but_a_page, bytes));
        while (mremap(bytes, PAGE, SIZE, 0) != bytes)
            sched_yield();
        move_anew(node, bytes);
        OK(sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0}));
        OK(pthread_join(thread, NULL));
    }
    CHECK(leave_with_hits(node) >= ROUNDS);
}

SCENARIO(reallocated, .ranks = 2) {
    struct node *node = JOIN();
    char *bytes = NULL;
    for (int round = 0; round < 2 * ROUNDS; round++) {
        size_t size = round % 2 ? SIZE / 2 : (size_t)SIZE + round * (64 * KIB + 1);
        char *moved = realloc(bytes, size);
        CHECK(moved);
        move(node, bytes = moved, size, round);
    }
    free(bytes);
    node_leave(node);
}

SCENARIO(sent_from_read_only_pages, .ranks = 2) {
    struct node *node = JOIN();
    struct transfer *transfer =
        prepare((struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = SIZE});
    int file = memfd_create("payload", MFD_CLOEXEC);
    CHECK_EQ(write(file, transfer->buffer.pieces[0].iov_base, SIZE), SIZE);
    char *bytes = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, file, 0);
    OK(rank == 0 ? fi_tsend(node->ep, bytes, SIZE, NULL, 1, 0, transfer) : submit(node, transfer));
    finish(node, transfer);
    node_leave(node);
}

// The steps are the lengths at which RDMA starts: for memory that is kept, and for any. Ranges that overlap
// by all but a few bytes must not be taken for each other.
SCENARIO(at_every_alignment_around_each_step, .ranks = 2) {
    const size_t steps[] = {16 * KIB, 256 * KIB};
    struct node *node = JOIN();
    char *bytes = aligned_alloc(4 * KIB, 268 * KIB);
    for (size_t i = 0; i < 64; i++) {
        // Each side takes every alignment within a cache line, on both sides of a page's edge.
        size_t size = steps[i % 2] + i % 5 - 2;
        char *start = bytes + 4 * KIB - 32 + (rank == 0 ? i : i * 7 % 64);
        note("%zu bytes at %p", size, (void *)start);
        start[-1] = start[size] = '|';
        move(node, start, size, i);
        CHECK(start[-1] == '|' && start[size] == '|');
    }
    free(bytes);
    node_leave(node);
}
