// The same address with other pages behind it: what a registration cache would get wrong.
#include <sys/mman.h>

#include "../harness/scenario.h"

enum { ROUNDS = 4, SIZE = 600 * KIB };

// Rank 0 sends and rank 1 receives, each from memory of the scenario's choosing.
static void move(struct node *node, char *bytes, size_t size, uint64_t seed) {
    struct transfer *transfer = prepare((struct op){rank == 0 ? SEND : RECEIVE, .peer = 1 - rank});
    if (rank == 0) {
        pattern_fill(bytes, size, seed, 0);
        OK(fi_tsend(node->ep, bytes, size, NULL, 1, 0, transfer));
    } else {
        OK(fi_trecv(node->ep, bytes, size, NULL, 0, 0, 0, transfer));
    }
    OK(await(node, transfer)->cq.err);
    pattern_check(bytes, size, seed, 0);
    release(transfer);
}

static char *map_at(char *address) {
    int placement = address ? MAP_FIXED_NOREPLACE : 0;
    char *bytes = mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes;
}

static void move_while_changing(void (*change)(char *)) {
    struct node *node = JOIN();
    char *bytes = map_at(NULL);
    for (int round = 0; round < ROUNDS; round++) {
        move(node, bytes, SIZE, round);
        change(bytes);
    }
    OK(munmap(bytes, SIZE));
    node_leave(node);
}

static void map_afresh(char *bytes) {
    OK(munmap(bytes, SIZE));
    map_at(bytes);
}

SCENARIO(unmapped_and_mapped_again, .ranks = 2) {
    move_while_changing(map_afresh);
}

static void give_pages_back(char *bytes) {
    OK(madvise(bytes, SIZE, MADV_DONTNEED));
}

SCENARIO(given_back_with_madvise, .ranks = 2) {
    move_while_changing(give_pages_back);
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

// The steps are those of RDMA: its threshold, the second and third window, and a last window that is copied.
SCENARIO(at_every_alignment_around_each_step, .ranks = 2) {
    const size_t steps[] = {256 * KIB, 264 * KIB, 512 * KIB, MIB};
    struct node *node = JOIN();
    char *bytes = aligned_alloc(4 * KIB, MIB + 12 * KIB);
    for (size_t i = 0; i < 64; i++) {
        // Each side takes every alignment within a cache line, on both sides of a page's edge.
        size_t size = steps[i % 16 < 10 ? i % 2 : 2 + i % 16 / 15] + i % 5 - 2;
        char *start = bytes + 4 * KIB - 32 + (rank == 0 ? i : i * 7 % 64);
        note("%zu bytes at %p", size, (void *)start);
        start[-1] = start[size] = '|';
        move(node, start, size, i);
        CHECK(start[-1] == '|' && start[size] == '|');
    }
    free(bytes);
    node_leave(node);
}
